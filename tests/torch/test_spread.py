"""How far legal choices move a model."""

import json

import pytest

import cubesim
from tests.torch.common import F, distance, nn, normal, torch


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(16, 256), nn.Linear(256, 12)

    def forward(self, x):
        return {"loss": x.sum(), "logits": self.down_proj(self.up_proj(x).relu())}


@torch.no_grad()
def test_tensor_parallelism_rounds_each_ranks_share():
    model, x = Tiny().bfloat16(), normal(200, 16, dtype=torch.bfloat16)
    found = cubesim.torch.spread(model, x)
    hidden = cubesim.matmul(x, model.up_proj.weight.T, model.up_proj.bias).relu()
    w, bias = model.down_proj.weight.T, model.down_proj.bias
    whole = cubesim.matmul(hidden, w, bias).double()
    halves = (cubesim.matmul(hidden[:, :128], w[:128]) + cubesim.matmul(hidden[:, 128:], w[128:]) + bias).double()
    gaps = (whole.log_softmax(1) - halves.log_softmax(1))[range(200), whole.argmax(1)].abs()
    changed = (whole.argmax(1) != halves.argmax(1)).double().mean()
    rows = {row.choice: row[1:] for row in found.rows}
    expected = distance(halves, whole), (halves - whole).abs().max(), gaps.max(), gaps.mean(), changed
    assert rows["tensor parallel over 2"] == pytest.approx(tuple(map(float, expected)))
    assert found.largest.relative_l2 == found.rows[0].relative_l2 == rows["tensor parallel over 8"][0]
    assert "tensor parallel over 8" in str(found) and max(map(len, str(found).splitlines())) <= 80
    assert json.loads(json.dumps(found.to_dict()))["largest"]["max_error"] == found.largest.max_error


def test_orders_of_k_and_adders_are_the_operators_own():
    a, b = normal(8, 300), normal(300, 8)
    rows = {row.choice: row for row in cubesim.torch.spread(torch.mm, a, b).rows}
    default = cubesim.matmul(a, b).double()
    split = cubesim.matmul(a, b, schedule=cubesim.schedules.SplitK(2, tile=(128, 256, 64)))
    gpu = cubesim.matmul(a, b, chip=cubesim.get_chip("910b", accumulation="fma"))
    assert 0 < rows["K split in 2"].relative_l2 == pytest.approx(distance(split, default))
    assert 0 < rows["Hopper GPU"].relative_l2 == pytest.approx(distance(gpu, default))
    assert not any("parallel" in name for name in rows)


def test_random_numbers_are_the_same_in_every_run():
    assert cubesim.torch.spread(lambda x: F.dropout(x), normal(50)).largest.max_error == 0


@pytest.mark.parametrize(
    ("function", "message"), [(lambda x: x.add_(1), "two runs"), (torch.argmax, "must return a float tensor")]
)
def test_a_function_that_cannot_be_compared_is_refused(function, message):
    with pytest.raises(cubesim.CubeSimError, match=message):
        cubesim.torch.spread(function, normal(4))
