"""The reference stays in float64 wherever a function keeps its arrays, and in torch too."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import cubesim
from cubesim import CubeSimError, matmul, mmad
from tests.ops.compose import helper
from tests.ops.compose.test_composition import PRODUCT, A, B, assert_float64

BITS = B.view(np.uint16)
TENSORS = torch.from_numpy(A), torch.from_numpy(B)


@dataclass(slots=True)
class Layer:
    weight: np.ndarray

    def __call__(self, a, b):
        out = np.empty((24, 16), np.float16)
        out.flat[:] = self.product(a).ravel()
        return out

    def product(self, a):
        return matmul(a, self.weight / 3) * 3


class Child(Layer):
    def product(self, a):
        assert isinstance(a, np.ndarray) and isinstance(self, Layer)
        return (helper.tiled(a, self.weight / 3) * 3 + super().product(a)) / 2


def importing(a, b):
    import numpy

    out = numpy.zeros((24, 16), numpy.float16)
    out[:] = mmad(a, b)
    copied = copy.copy(out)
    copied *= 2
    return out


def summing_codes(a, b):
    (left, left_scales), (right, right_scales) = cubesim.dynamic_quant(a), cubesim.dynamic_quant(b.T)
    tile, total = np.empty((24, 8), np.int8), np.zeros((24, 16), np.int32)
    for k in range(0, 40, 8):
        tile[:] = left[:, k : k + 8]
        total[:] += mmad(tile, right.T[k : k + 8])
    return total.astype(np.int64) * left_scales[:, None] * right_scales


def with_python_numbers(a, b):
    product = matmul(a, b)
    scale = math.sqrt(max(float(product.max()), 1e-6)) + 1 / product.min().item()
    return cubesim.vector.mul(product / scale, scale).astype(float)


def in_torch(a, b):
    total = torch.zeros(24, 16, dtype=a.dtype, device=a.device)
    for k in range(0, a.size(1), 8):
        total[:8] += mmad(a[:8, k : k + 8], b[k : k + 8])
        total[8:].add_(mmad(a[8:, k : k + 8], b[k : k + 8]).half())
    largest = total.abs().max(dim=1, keepdim=True).values
    return torch.cat((total / largest).chunk(2)).to(torch.bfloat16) * largest


def check(function, arguments, expected):
    report = cubesim.predict(function, *arguments)
    assert_float64(np.asarray(report.reference), expected)
    assert np.array_equal(report.output, function(*arguments))


@pytest.mark.parametrize(
    "function",
    [
        Layer(B),
        Child(B).__call__,
        importing,
        summing_codes,
        with_python_numbers,
        lambda a, b: cubesim.operator(helper.tiled)(a, b),
        lambda a, b: Layer(b)(a, None),
        lambda a, b: matmul(a, B / 3) * 3,
        lambda a, b, weights={"w": B}: matmul(a, weights["w"] / 3) * 3,
        lambda a, b, stored=BITS: matmul(a, stored.view(np.float16)),
        lambda a, b: np.float16(mmad(a, b)) * np.float16(0.3) / 0.3,
        lambda a, b: np.sum([mmad(a[:, :8], b[:8]), mmad(a[:, 8:], b[8:])], axis=0),
        lambda a, b: mmad(a, b) * np.sqrt(np.arange(1, 17, dtype=np.int8)) / np.arange(1, 17) ** 0.5,
    ],
)
def test_arrays_that_a_function_captures_or_makes_are_followed(function):
    check(function, (A, B), PRODUCT)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (in_torch, PRODUCT),
        (lambda a, b: matmul(a, b)[:16].transpose(0, 1), PRODUCT[:16].T),
        (lambda a, b: matmul(a, b).float().var(1), PRODUCT.var(1, ddof=1)),
        (lambda a, b: matmul(a, TENSORS[1] / 3) * (torch.arange(16) / 7), PRODUCT / 3 * np.arange(16) / 7),
        (lambda a, b: torch.from_numpy(matmul(a.numpy().transpose(0, 1), b.numpy())) * torch.tensor(0.1), PRODUCT / 10),
    ],
)
def test_tensors_keep_torchs_meanings(function, expected):
    check(function, TENSORS, expected)


def test_a_launcher_with_a_reference_can_be_a_step():
    @cubesim.operator(reference=torch.mm)
    def launcher(a, b):
        assert a.dtype == torch.float16 and a.data_ptr()
        return matmul(a, b)

    check(lambda a, b: launcher(a / 3, b).float() * 3, TENSORS, PRODUCT)


@pytest.mark.parametrize(("op", "words"), [(torch.matmul, "function of them"), (A, "got an array")])
def test_what_is_no_function_of_operators_is_refused(op, words):
    with pytest.raises(CubeSimError, match=words):
        cubesim.predict(op, A, B)


def test_a_function_that_acts_otherwise_when_followed_is_refused():
    with pytest.raises(CubeSimError, match="another result"):
        cubesim.predict(lambda a, b: matmul(a, b if type(b) is np.ndarray else -b), A, B)


def test_only_the_tensors_among_the_arguments_are_tensors():
    check(lambda a, b: matmul(a.transpose(0, 1), b.T.transpose(0, 1)), (A, TENSORS[1]), PRODUCT)


def test_an_array_that_the_function_caches_can_be_used_later():
    cache = {}

    def scaled(a, b):
        return mmad(a, b) * cache.setdefault("ones", np.ones(16, np.float32))

    for _ in range(2):
        check(scaled, (A, B), PRODUCT)


@pytest.mark.parametrize(
    "function", [lambda a, b: matmul(a.mul_(2), b), lambda a, b: torch.neg(matmul(a, b), out=torch.empty(24, 16))]
)
def test_a_write_that_torch_would_hide_is_refused(function):
    before = A.copy()
    with pytest.raises(CubeSimError, match=f"line {function.__code__.co_firstlineno}"):
        cubesim.predict(function, *TENSORS)
    assert np.array_equal(A, before)


def test_what_an_empty_buffer_held_is_no_overflow():
    def buffered(a, b):
        out = np.empty((24, 16), np.float16)
        out[:] = mmad(a, b)
        return out

    report = cubesim.predict(buffered, A, B)
    np.full((24, 16), np.inf, np.float16)  # freed at once, for `empty` to find
    assert not any(row.overflows for row in report.ranges)
    assert not any("empty" in stage.how for stage in report.budget)
