"""Window models against an exact oracle, and against MMA-Sim's outputs."""

import os
import random
from dataclasses import asdict, replace

import ml_dtypes
import numpy as np
import pytest

import cubesim
from cubesim import Window, mmad
from tests.oracles import exact as oracle
from tests.oracles import window as oracle_window
from tests.oracles.window import Rule

pytestmark = pytest.mark.bits

MODES = ("even", "away", "truncate", "floor", "ceil")
F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
PAIRS = (("fp16", F16, F16), ("bf16", BF16, BF16), ("fp32", F32, F32), ("fp8", E4M3, E5M2), ("bf16", BF16, BF16))
DRAWS = 400 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 25

# The published parameters, written out apart from cubesim's own table.
PUBLISHED = {
    "ampere_f16": ("fp16", F16, Rule(8, 24, min_exponent=-132)),
    "ampere_bf16": ("bf16", BF16, Rule(8, 24, min_exponent=-132)),
    "ampere_tf32": ("hf32", F32, Rule(4, 24, min_exponent=-132, operand_bits=10)),
    "hopper_f16": ("fp16", F16, Rule(16, 25, min_exponent=-133)),
    "hopper_bf16": ("bf16", BF16, Rule(16, 25, min_exponent=-133)),
    "hopper_tf32": ("hf32", F32, Rule(8, 25, min_exponent=-133, operand_bits=10)),
    "hopper_e4m3": ("fp8", E4M3, Rule(32, 13, min_exponent=-133, result_bits=13)),
    "hopper_f16_acc16": ("fp16", F16, Rule(16, 25, rounding="even", min_exponent=-21, accumulator="float16")),
}


def chip_with(kind, rule):
    return cubesim.get_chip("950", accumulation={kind: Window(**asdict(rule))})


def published_set(vectors, name):
    _, dtype, rule = PUBLISHED[name]
    with np.load(vectors / "mma_sim.npz") as stored:
        a, b, c, d = (stored[f"{name}_{part}"] for part in "abcd")
    return a.view(dtype), b.view(dtype), c.view(rule.accumulator), d


@pytest.mark.parametrize("name", PUBLISHED)
def test_mma_sim_outputs_bit_for_bit(vectors, name):
    kind, _, rule = PUBLISHED[name]
    a, b, c, d = published_set(vectors, name)
    chip = chip_with(kind, rule) if "acc16" in name else cubesim.get_chip("950", accumulation=name.split("_")[0])
    result = mmad(a, b, c, chip=chip, hf32=kind == "hf32")
    assert result.dtype == rule.accumulator
    np.testing.assert_array_equal(result.view(d.dtype), d)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_oracle_agrees_with_mma_sim(vectors, name):
    a, b, c, d = published_set(vectors, name)
    for tile in range(len(d)):
        result = oracle_window.matmul(a[tile, :2], b[tile], c[tile, :2], PUBLISHED[name][2])
        oracle.assert_same(result, d[tile, :2].view(c.dtype))


@pytest.mark.parametrize("base", ["910b", "950"])
def test_a_gpu_cuts_its_operands_whatever_chip_it_stands_in(base):
    x = np.array([[2 - 2.0**-20, 1 + 3 * 2.0**-11]], F32)
    chip = cubesim.get_chip(base, accumulation="hopper")
    expected = [[2 - 2.0**-10, 1 + 2.0**-10]]
    oracle.assert_same(mmad(x, np.eye(2, dtype=F32), chip=chip, hf32=True), expected)
    oracle.assert_same(cubesim.matmul(x, np.eye(2, dtype=F32), chip=chip, cube_math_type=3), expected)


def draw_rule(seed, kind):
    rng = random.Random(seed)
    half = kind in ("fp16", "fp8") and rng.random() < 0.4
    group = rng.choice([1, 2, 3, 4, 8, 16, 32])
    return Rule(
        group,
        rng.choice([3, 13, 22, 23, 24, 25, 35, 50 - group.bit_length()]),
        MODES[seed // 5 % 5],
        MODES[(seed + seed // 5) % 5],
        min_exponent=rng.choice([None, -21 if half else -133, -3]),
        accumulator="float16" if half else "float32",
        result_bits=rng.choice([None, None, 7 if half else 13]),
        operand_bits=rng.choice([None, 10]),
        **{
            name: rng.random() < 0.4
            for name in ("late_join", "renormalise", "flush_inputs", "flush_results", "products_overflow")
        },
    )


def problems(rng, dtypes, accumulator, shape):
    """Each is a call of its own, so that ordinary values meet the quick kernel and the rest the general one."""
    m, k, n = shape
    infos = [ml_dtypes.finfo(dtype) for dtype in (*dtypes, accumulator)]

    def arrays(centres, spread, significands=None, zeros=0.1):
        for info, size, centre in zip(infos, ((m, k), (k, n), (m, n)), centres, strict=True):
            x = rng.uniform(1, 2, size) if significands is None else rng.choice(significands, size)
            x = np.minimum(np.ldexp(x, centre + rng.integers(-spread, spread + 1, size)), float(info.max))
            yield cubesim.cast(x * rng.choice([-1, 1], size) * (rng.random(size) > zeros), info.dtype)

    out = infos[2]
    yield tuple(arrays((0, 0, 0), 2))
    yield tuple(arrays((-2, -2, 0), 7))
    yield tuple(arrays((-2, -2, 0), 7, [1, 1.5], zeros=0.6))  # ties
    a, b, c = arrays((0, 0, -20), 5)
    pairs = k // 2 * 2
    a[:, 1:pairs:2], b[1:pairs:2] = a[:, :pairs:2], -b[:pairs:2]
    yield a, b, c
    yield tuple(arrays((infos[0].minexp - 1, infos[1].maxexp // 2, out.minexp), 3))  # subnormal operands
    for below in (1, out.nmant // 2 + 1):  # subnormal results, and results that vanish
        yield tuple(arrays((out.minexp // 2 - below, out.minexp // 2 - below, out.minexp - 2 * below), 3, zeros=0.5))
    yield tuple(arrays((out.maxexp // 2 - 2, out.maxexp // 2 - 2, out.maxexp - 2), 2, zeros=0.7))  # overflow
    a, b, c = arrays((0, 0, 0), 2)
    a[0, 0], b[-1, 1], b[0, 2], c[1, 1], c[1, 2], c[2, 3] = np.nan, np.inf, -np.inf, np.inf, np.nan, -0.0
    yield a, b, c


@pytest.mark.parametrize("seed", range(DRAWS))
def test_the_family_against_the_oracle(seed):
    kind, *dtypes = PAIRS[seed % len(PAIRS)]
    rule = draw_rule(seed, kind)
    shape = (7, 19, 4) if seed % 3 else (3, 37, 9)
    for a, b, c in problems(np.random.default_rng(seed), dtypes, rule.accumulator, shape):
        oracle.assert_same(mmad(a, b, c, chip=chip_with(kind, rule)), oracle_window.matmul(a, b, c, rule))


@pytest.mark.parametrize(
    ("change", "products", "plain", "changed"),
    [
        ({"flush_inputs": True}, [(2.0**-127, 2.0**100)], 2.0**-27, 0),
        ({"flush_results": True}, [(2.0**-70, 2.0**-70)], 2.0**-140, 0),
        ({"products_overflow": True}, [(2.0**65, 2.0**65), (-(2.0**65), 2.0**65)], 0, np.nan),
        ({"renormalise": True}, [(1.5, 1.5), (2.0**-25, 1), (-1.5, 1.5)], 2.0**-25, 0),
        ({"late_join": True}, [(2.0**-28, 1), *[(0, 0)] * 15, (2.0**30, 1), (-(2.0**30), 1)], 0, 2.0**-28),
        ({"min_exponent": None}, [(2.0**-74, 2.0**-74), (-(2.0**-80), 2.0**-79)], 2.0**-148, 2.0**-149),
    ],
)
def test_each_switch_on_a_worked_case(change, products, plain, changed):
    hopper = PUBLISHED["hopper_bf16"][2]
    a, b = np.array(products).T.astype(BF16)
    for rule, expected in ((hopper, plain), (replace(hopper, **change), changed)):
        oracle.assert_same(mmad(a[None], b[:, None], chip=chip_with("bf16", rule)), [[float(expected)]])


def test_overflow_gives_inf_although_the_rounding_is_toward_zero():
    x = np.array([[2.0**64]], BF16)
    assert mmad(x, x, chip=cubesim.get_chip(accumulation="hopper")) == np.inf


def test_a_product_of_many_tiles_and_k_blocks():
    rng = np.random.default_rng(0)
    a, b, c = (rng.standard_normal(shape).astype(F16) for shape in ((101, 1100), (1100, 530), (101, 530)))
    result = mmad(a, b, c, chip=cubesim.get_chip(accumulation="hopper"))
    rows, columns = [0, 47, 100], [0, 511, 529]
    expected = oracle_window.matmul(a[rows], b[:, columns], c[rows][:, columns], PUBLISHED["hopper_f16"][2])
    oracle.assert_same(result[rows][:, columns], expected)
