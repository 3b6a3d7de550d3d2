"""The 950's MX quantiser, one block at a time in exact arithmetic."""

import math
from fractions import Fraction

import numpy as np

from tests.oracles import exact as oracle


def _fields(value):
    """The biased exponent and the fraction of a float32 magnitude."""
    if value < 2.0**-126:
        return 0, int(Fraction(value) * 2**149)
    power = oracle.exponent(value)
    return power + 127, int(Fraction(value) / oracle.TWO**power * 2**23) - 2**23


def _scale(amax, source, name, scale_alg, dst_type_max, max_low_bound):
    """The scale byte, and whether the multiplier is zero."""
    largest = oracle.FLOATS[name][2]
    if scale_alg == 0:
        byte = max(_fields(amax)[0] - oracle.exponent(largest), 0)
        return byte, byte == 0
    if scale_alg == 2 and dst_type_max in (0, 6, 7):
        exponent, fraction = _fields(oracle.round_to(amax, "bfloat16", "even" if source == "float16" else "truncate"))
        doubles = 1 + fraction / 2**23 > (1.75 if dst_type_max == 7 else 1.5)
        byte = exponent + doubles - 2 if exponent >= 2 else 0
        return byte, byte == 0
    if amax == 0:
        return 0, True
    largest = largest if scale_alg == 1 else Fraction(oracle.round_to(dst_type_max, "float32"))
    bounded = Fraction(max(amax, oracle.round_to(max_low_bound, "float32")))
    exponent, fraction = _fields(
        oracle.round_to(bounded * Fraction(oracle.round_to(1 / largest, "float32")), "float32")
    )
    up = (0 < exponent < 254 and fraction > 0) or (scale_alg == 1 and exponent == 0 and fraction > 2**22)
    return exponent + up, False


def quantize_block(block, source, name, scale_alg=0, rounding="even", dst_type_max=0, max_low_bound=0):
    """The scale byte and the elements' values."""
    if not all(map(math.isfinite, block)):
        return 255, [0.0] * len(block)
    byte, vanishes = _scale(max(map(abs, block)), source, name, scale_alg, dst_type_max, max_low_bound)
    multiplier = 0.0 if vanishes else 2.0 ** (127 - byte)
    product_format = "float32"
    if source == "bfloat16" or (source == "float16" and rounding == "floor"):
        product_format, block = "bfloat16", [oracle.round_to(x, "bfloat16", "floor") for x in block]
    products = [oracle.round_to(x * multiplier, product_format) for x in block]
    return byte, [oracle.round_to(product, name, rounding, saturate=True) for product in products]


def quantize(x, name, axis=-1, block_size=32, **settings):
    """The elements as float64 and the scale bytes in the paired layout."""
    rows = np.moveaxis(oracle.values(x), axis, -1)
    elements = np.empty(rows.shape)
    scales = np.zeros((*rows.shape[:-1], -(-rows.shape[-1] // (2 * block_size)), 2), np.uint8)
    for row in np.ndindex(rows.shape[:-1]):
        for block, start in enumerate(range(0, rows.shape[-1], block_size)):
            at = (*row, slice(start, start + block_size))
            scales[(*row, *divmod(block, 2))], elements[at] = quantize_block(
                rows[at].tolist(), x.dtype.name, name, **settings
            )
    return np.moveaxis(elements, -1, axis), np.moveaxis(scales, -2, axis % x.ndim)
