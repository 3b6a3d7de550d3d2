"""The helpers of `torch_npu.testing`, with the vendor's names and pass marks."""

import inspect
import itertools
import os
import random
import sys
import unittest
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cubesim.torch.npu.runtime import CANN_VERSION, is_at_least_cann

Decorator = Callable[[Any], Any]


class TestCase(unittest.TestCase):
    precision, exact_dtype, maxDiff, npu_device = 1e-5, False, None, "npu:0"

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        torch.manual_seed(seed)
        random.seed(seed)

    def assertRtolEqual(
        self, x: Any, y: Any, prec: float = 1e-4, prec16: float = 1e-3, auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:  # fmt: skip
        """A fraction p of the elements may be off by more than p: absolutely, or else relatively."""
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for pair in zip(x, y, strict=False):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
        dtype = next((each.dtype for each in (x, y) if isinstance(each, Tensor)), None)
        x, y = (_as_tensor(each, dtype) for each in (x, y))
        if auto_trans_dtype:
            x = x.to(y.dtype)
        super().assertEqual((x.shape, x.dtype), (y.shape, y.dtype), message)
        if x.dtype in (torch.bfloat16, torch.bool):
            torch.testing.assert_close(x, y, rtol=prec16, atol=prec16, msg=message)
            return
        self.assertTrue(torch.equal(x.isnan(), y.isnan()), message or "NaNs are in different places")
        limit, tiny = (prec16, 6e-8) if x.dtype == torch.float16 else (prec, 1e-9)
        a, b = (each.numpy() if each.is_floating_point() else each.double().numpy() for each in (x, y))
        with np.errstate(all="ignore"):
            error = np.where(np.isnan(a), a.dtype.type(0), abs(a - b))
            relative = error / (np.maximum(abs(a), abs(b)) + tiny)
        off = min(np.count_nonzero(~(each <= limit)) for each in (error, relative))
        if off > limit * a.size:
            self.fail(message or f"result error: {off} of {a.size} differ by over {limit}, and up to {error.max():g}")

    def assertEqual(
        self, x: Any, y: Any, prec: Any = None, message: str = "", allow_inf: bool = False, exact_dtype: Any = None
    ) -> None:
        """Numbers may differ by `prec`, also inside tensors and containers."""
        if isinstance(prec, str):
            prec, message = None, prec
        prec = self.precision if prec is None else prec
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            super().assertEqual(x.keys(), y.keys(), message)
            x, y = list(x.values()), [y[key] for key in x]
        if isinstance(x, Tensor | Number) and isinstance(y, Tensor | Number):
            a, b = _as_tensor(x), _as_tensor(y)
            if isinstance(x, Tensor) and isinstance(y, Tensor):
                if self.exact_dtype if exact_dtype is None else exact_dtype:
                    super().assertEqual(a.dtype, b.dtype, message)
                b = b.to(a.dtype) if a.element_size() > 2 and a.is_floating_point() else b
            else:
                a, b = a.reshape(()), b.reshape(())
            self.assertTrue(allow_inf or not a.isinf().any(), message or "expected finite values")
            if a.shape != b.shape or a.is_floating_point() or b.is_floating_point() or not torch.equal(a, b):
                a, b = (each.to(torch.complex128 if each.is_complex() else torch.float64) for each in (a, b))
                torch.testing.assert_close(a, b, rtol=0, atol=prec, equal_nan=True, msg=message or None)
        elif all(isinstance(each, Iterable) and not isinstance(each, str | bytes | set) for each in (x, y)):
            super().assertEqual(len(x), len(y), message)
            for pair in zip(x, y, strict=True):
                self.assertEqual(*pair, prec, message, allow_inf, exact_dtype)
        else:
            super().assertEqual(x, y, message)

    def assertNotEqual(self, x: Any, y: Any, prec: Any = None, message: str = "") -> None:
        with self.assertRaises(AssertionError, msg=message or "they are equal"):
            self.assertEqual(x, y, prec)


def _as_tensor(x: Any, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(x, Tensor):
        return x.detach().cpu()
    return torch.tensor(np.array(x), dtype=dtype if isinstance(x, Sequence) else None, device="cpu")


def run_tests() -> None:
    unittest.main()


def get_npu_device() -> str:
    return "npu:0"


def _with_device_copy(x: Tensor, npu_format: int, device: Any) -> tuple[Tensor, Tensor]:
    copy = x.to(device or get_npu_device())
    return x, copy if npu_format == -1 else sys.modules["torch_npu"].npu_format_cast(copy, npu_format)


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: Any = None
) -> tuple[Tensor, Tensor]:
    """`item` is (NumPy dtype, storage format, shape). Returns equal uniform tensors on the CPU and the device."""
    dtype, npu_format, shape = item[:3]
    values = np.asarray(np.random.uniform(minValue, maxValue, shape)).astype(dtype)
    return _with_device_copy(torch.from_numpy(values), npu_format, device)


def create_dtype_tensor(
    shape: Any, dtype: torch.dtype, npu_format: int = -1, min_value: Any = -5, max_value: Any = 5,
    no_zero: bool = False, device: Any = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if dtype in (torch.float16, torch.float32):
        x = torch.from_numpy(np.random.uniform(min_value, max_value, shape)).to(dtype)
    else:
        low, high, dtype = (0, 1, dtype) if dtype == torch.bool else (min_value, max_value, torch.int32)
        x, npu_format = torch.from_numpy(np.random.randint(low, high + 1, shape)).to(dtype), -1
    return _with_device_copy(x.masked_fill(x == 0, 1) if no_zero else x, npu_format, device)


def SupportedDevices(supported_devices: Sequence[str]) -> Decorator:
    name = torch.get_device_module("npu").get_device_name()
    # "Ascend910" is a chip of its own.
    is_supported = any(name.startswith(each) for each in supported_devices if each != "Ascend910")
    return unittest.skipUnless(is_supported, f"it runs on {', '.join(supported_devices)}, and this is {name}")


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Decorator:
    return unittest.skipUnless(is_at_least_cann(base_version), f"it needs CANN {base_version}, not {CANN_VERSION}")


def skipIfUnsupportMultiNPU(npu_num: int) -> Decorator:
    return unittest.skipIf(npu_num > 1, f"it needs {npu_num} devices")


def _varying(word: str, *values: Any) -> Decorator:
    def mark(test: Any) -> Any:
        test.variations = {word: values, **getattr(test, "variations", {})}
        return test

    return mark


Dtypes, Formats = partial(_varying, "dtype"), partial(_varying, "format")


def instantiate_tests(cls: type) -> type:
    """Make a test for each combination of a method's `Dtypes` and `Formats`."""
    for name, test in list(vars(cls).items()):
        if variations := dict(sorted(getattr(test, "variations", {}).items())):
            delattr(cls, name)
            parameters = inspect.signature(test).parameters
            names = [next(each for each in parameters if word in each) for word in variations]
            device = {"device": "npu"} if "device" in parameters else {}
            for values in itertools.product(*variations.values()):
                label = "_".join((name, *(str(each).removeprefix("torch.") for each in values)))
                setattr(cls, label, _given(test, dict(zip(names, values, strict=True), **device)))
    return cls


def _given(test: Callable[..., Any], arguments: dict[str, Any]) -> Callable[..., Any]:
    return wraps(test)(lambda self: test(self, **arguments))
