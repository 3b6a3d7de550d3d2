"""The routes and mistakes that convolutions offer to diagnose."""

import numpy as np
import pytest

from cubesim import conv2d, conv_backward, conv_transpose2d, diagnose

random = np.random.default_rng(0)
X, W = (random.standard_normal(shape).astype(np.float16) for shape in ((2, 8, 7, 7), (8, 8, 3, 3)))


def test_a_kernel_that_scatters_each_tap_in_float16_is_right():
    scattered = np.zeros((2, 8, 15, 15), np.float16)
    for i, j in np.ndindex(3, 3):
        sums = np.einsum("nchw,co->nohw", X.astype(float), W[..., i, j].astype(float))
        scattered[..., i : i + 13 : 2, j : j + 13 : 2] += sums.astype(np.float16)
    device = scattered[..., 1:-1, 1:-1]
    assert diagnose(device, conv_transpose2d, X, W, stride=2, padding=1).verdict == "rounding"
    assert diagnose(device, conv_backward, X, device, W, stride=2, padding=1, only="dx").verdict == "rounding"


@pytest.mark.parametrize(
    ("device", "options", "cause"),
    [
        (lambda: conv2d(X, W, padding=(2, 0, 2, 0)), {"padding": 1}, "wrong_padding"),
        (lambda: conv2d(np.pad(X, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge"), W), {"padding": 1}, "wrong_padding"),
        (lambda: conv2d(X, W)[..., :3, :3], {"dilation": 2}, "wrong_attribute"),
        (lambda: conv2d(X, W)[..., :3, :5], {"stride": (2, 1)}, "wrong_attribute"),
    ],
)
def test_a_misread_attribute_is_named(device, options, cause):
    assert diagnose(device(), conv2d, X, W, **options).cause == cause
