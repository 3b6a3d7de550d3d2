import numpy as np
import pytest
import torch
import torch_npu
from torch_npu.testing import testcase
from torch_npu.testing.common_utils import SkipIfNotGteCANNVersion, SupportedDevices, create_common_tensor
from torch_npu.testing.decorator import Dtypes, instantiate_tests

import cubesim


def test_an_operator_runs_on_the_device_and_is_judged_there():
    x, gamma = torch.randn(4, 64).half().npu().requires_grad_(), torch.rand(64).half().npu()
    y, rstd = torch.ops.npu.npu_rms_norm(x, gamma)
    y.sum().backward()
    assert y.is_npu and x.grad.is_npu
    assert cubesim.diagnose((y, rstd), torch_npu.npu_rms_norm, x, gamma).verdict == "exact"
    assert cubesim.diagnose(y * 1.1, torch_npu.npu_rms_norm, x, gamma).verdict == "bug"
    with pytest.raises(NotImplementedError, match="CPU"):
        torch_npu.npu_swiglu(x.detach().cpu())


def test_inference_attention_writes_to_given_tensors():
    q, options = torch.randn(1, 2, 3, 16).half().npu(), {"num_heads": 2, "input_layout": "BNSD"}
    out = [torch.empty_like(q), torch.empty(1).npu()]
    torch_npu.npu_fused_infer_attention_score.out(q, q, q, **options, out=out)
    assert torch.equal(out[0], torch_npu.npu_fused_infer_attention_score(q, q, q, **options)[0])


def test_a_blocked_format_is_a_label(monkeypatch):
    x = torch.randn(16, 16).npu()
    with pytest.warns(UserWarning, match="allow_internal_format"):
        assert torch_npu.get_npu_format(torch_npu.npu_format_cast(x, 29)) == 2
    monkeypatch.setattr(torch.npu.config, "allow_internal_format", True)
    y = torch_npu.npu_format_cast(x, 29)
    assert (torch_npu.get_npu_format(y), torch_npu.get_npu_format(x)) == (29, 2) and torch.equal(x, y)


@instantiate_tests
class TestHelpers(testcase.TestCase):
    @Dtypes(torch.float16, torch.float32)
    def test_a_fraction_of_outliers_is_allowed(self, dtype):
        x, allowed = torch.ones(10_000, dtype=dtype), 10 if dtype == torch.float16 else 1
        y = x.index_fill(0, torch.arange(allowed), 2)
        self.assertRtolEqual(x, y.npu())
        for wrong in (
            y.index_fill(0, torch.tensor(99), 2),
            x.double(),
            x[None],
            x.index_fill(0, torch.tensor(0), np.nan),
        ):
            self.assertRaises(AssertionError, self.assertRtolEqual, x, wrong)

    @SupportedDevices(["Ascend910B"])
    @SkipIfNotGteCANNVersion("8.1.RC1")
    def test_equality_has_a_tolerance(self):
        on_cpu, on_npu = create_common_tensor([np.float32, 2, (3,)], 0, 1)
        self.assertEqual({"x": [on_cpu, 1]}, {"x": [on_npu + 1e-6, 1]})
        self.assertNotEqual(on_cpu, on_npu + 1e-4)

    @SupportedDevices(["Ascend950", "Ascend910"])
    def test_another_chips_test_is_skipped(self):
        self.fail()
