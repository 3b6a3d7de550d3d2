"""What the tests of torch mode share. Importing it skips a module where torch is absent."""

import contextlib

import pytest

import cubesim

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
simulate = cubesim.torch.simulate

GRAD_MODES = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])


def normal(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def distance(actual, reference):
    return ((actual.double() - reference).norm() / reference.norm()).item()
