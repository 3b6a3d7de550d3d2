"""The window models in Python rationals, step by step. It shares no code with cubesim."""

import math
from dataclasses import dataclass

import numpy as np

from tests.oracles import exact as oracle
from tests.oracles.exact import TWO


@dataclass(frozen=True)
class Rule:
    group: int
    alignment_bits: int
    align: str = "truncate"
    rounding: str = "truncate"
    min_exponent: int | None = None
    late_join: bool = False
    renormalise: bool = False
    accumulator: str = "float32"
    result_bits: int | None = None
    operand_bits: int | None = None
    flush_inputs: bool = False
    flush_results: bool = False
    products_overflow: bool = False


def own_exponent(x, name):
    """A subnormal is not normalised: it keeps its format's lowest exponent."""
    return max(oracle.exponent(x), oracle.FLOATS[name][1])


def rounded(s, rule):
    """To the accumulator. Overflow gives Inf in every mode, and a zero is positive."""
    if isinstance(s, float):
        return s
    bits, lowest, largest, _ = oracle.FLOATS[rule.accumulator]
    r = s and oracle.to_multiple(
        s, TWO ** (own_exponent(s, rule.accumulator) - (rule.result_bits or bits)), rule.rounding
    )
    if abs(r) >= TWO ** (oracle.exponent(largest) + 1):
        return math.inf if r > 0 else -math.inf
    return 0.0 if rule.flush_results and abs(r) < TWO**lowest else float(r)


def aligned_sum(terms, rule):
    """`terms` are (value, exponent)."""
    exponents = [e for _, e in terms] + ([] if rule.min_exponent is None else [rule.min_exponent])
    unit = TWO ** (max(exponents, default=0) - rule.alignment_bits)
    return sum((oracle.to_multiple(t, unit, rule.align) for t, _ in terms), 0 * TWO)


def block(c, pairs, names, rule):
    products = [x * y for x, y in pairs]  # exact: operands have at most 24 bits
    if rule.products_overflow:
        products = [math.copysign(math.inf, t) if abs(t) >= 2.0**128 else t for t in products]
    fused = [] if rule.late_join else [c]
    if not all(map(math.isfinite, products + fused)):
        s = oracle.total(products + fused)
    else:
        terms = [(t, own_exponent(t, rule.accumulator)) for t in fused if t]
        for t, (x, y) in zip(products, pairs, strict=True):
            if t:
                sum_of_exponents = own_exponent(x, names[0]) + own_exponent(y, names[1])
                terms.append((t, oracle.exponent(t) if rule.renormalise else sum_of_exponents))
        s = aligned_sum(terms, rule)
    return rounded(oracle.total([c, rounded(s, rule)]) if rule.late_join else s, rule)


def entering(x, rule):
    name = oracle.format_name(x)
    if rule.operand_bits and name == "float32":
        dropped = 23 - rule.operand_bits
        x = (x.view(np.uint32) >> dropped << dropped).view(np.float32)
    values = oracle.values(x)
    return np.where(abs(values) < 2.0 ** oracle.FLOATS[name][1], 0, values) if rule.flush_inputs else values


def matmul(a, b, c, rule):
    """`c + a @ b` as float64."""
    names = oracle.format_name(a), oracle.format_name(b)
    a, b, result = entering(a, rule), entering(b, rule), oracle.values(c).copy()
    for i, j in np.ndindex(result.shape):
        pairs = list(zip(a[i].tolist(), b[:, j].tolist(), strict=True))
        for start in range(0, len(pairs), rule.group):
            result[i, j] = block(float(result[i, j]), pairs[start : start + rule.group], names, rule)
    return result
