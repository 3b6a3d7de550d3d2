"""Each combination of source, target, rounding and saturation is a kernel of its own, so the quick profile takes
every pair of target and rounding and rotates the rest. HYPOTHESIS_PROFILE=long takes them all."""

import itertools
import json
import math
import os
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cubesim
from cubesim import CubeSimError, cast, to_hf32
from cubesim.formats.catalog import FORMATS
from tests.oracles import cast as oracle_cast
from tests.oracles import exact as oracle
from tests.oracles.cast import NARROW, every_code
from tests.oracles.exact import assert_same

pytestmark = [pytest.mark.bits, pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")]

MODES = ("even", "away", "floor", "ceil", "truncate", "odd")
INTEGERS = ("int4", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
E8M0 = "float8_e8m0fnu"


def combinations(first, second, *others):
    """Every pair of `first` and `second`, each with one combination of the others, or with all in a long run."""
    rest = list(itertools.product(*others))
    every = os.environ.get("HYPOTHESIS_PROFILE") == "long"
    return [
        (a, b, *more)
        for (i, a), (j, b) in itertools.product(enumerate(first), enumerate(second))
        for more in (rest if every else [rest[(i + j) % len(rest)]])
    ]


def beside(points, dtype):
    """The points and their two neighbours in `dtype`, with both signs, and the type's own extremes."""
    points, info = np.asarray(points).astype(dtype), np.finfo(dtype)
    extremes = np.array([info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan], dtype)
    sizes = np.concatenate([points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf)), extremes])
    signalling = (extremes[3:4].view(f"u{info.bits // 8}") + 1).view(dtype)
    return np.concatenate([sizes, -sizes, signalling])


def codes_and_ties(name, dtype):
    rungs, _ = oracle_cast.ladder(name)
    return beside(np.concatenate([rungs, (rungs[:-1] + rungs[1:]) / 2]), dtype)


def limits(name):
    info = ml_dtypes.iinfo(getattr(ml_dtypes, name, name))
    return int(info.min), int(info.max)


def edge_integers(name):
    """Powers of two, ties of every float format at each of them, and their neighbours."""
    low, high = limits(name)
    ties = {
        (2**keep * 2 + step) << power >> keep
        for power in range(64)
        for keep in (1, 3, 4, 8, 11, 24, 53)
        for step in (0, 1, 3)
    }
    near = {sign * (tie + step) for tie in ties for step in (-1, 0, 1) for sign in (1, -1)}
    return np.array(sorted(n for n in near | {0, low, high} if low <= n <= high), getattr(ml_dtypes, name, name))


@pytest.mark.parametrize("name", NARROW)
def test_the_array_oracle_is_the_rational_one(name):
    x = codes_and_ties(name, np.float64)
    rungs, _ = oracle_cast.ladder(name)
    ends = x[~(abs(x) > rungs[2]) | (abs(x) >= rungs[-3])]
    x = np.concatenate([np.random.default_rng(0).choice(x, 100), ends])
    for mode, saturate in itertools.product(MODES, (False, True)):
        assert_same(oracle_cast.rounded(x, name, mode, saturate), oracle.rounded(x, name, mode, saturate))


@pytest.mark.parametrize("name", [*NARROW, E8M0, *INTEGERS[:5]])
def test_every_code_widens_exactly_and_comes_back(name):
    x = every_code(name)
    wide = cast(x, "float32")
    assert_same(wide, x)
    assert_same(cast(x, "float64"), x)
    numbers = ~np.isnan(wide)
    assert cast(wide, name)[numbers].tobytes() == x[numbers].tobytes()


@pytest.mark.parametrize(("name", "mode", "saturate"), list(itertools.product(NARROW, MODES, (False, True))))
def test_both_sides_of_every_tie_from_float32(name, mode, saturate):
    x = codes_and_ties(name, np.float32)
    assert_same(cast(x, name, rounding=mode, saturate=saturate), oracle_cast.rounded(x, name, mode, saturate))


@pytest.mark.parametrize(("name", "mode", "saturate"), combinations(NARROW, MODES, (False, True)))
def test_both_sides_of_every_tie_from_float64(name, mode, saturate):
    x = codes_and_ties(name, np.float64)
    assert_same(cast(x, name, rounding=mode, saturate=saturate), oracle_cast.rounded(x, name, mode, saturate))


@pytest.mark.parametrize(
    ("source", "name", "saturate", "mode"), combinations([*NARROW, E8M0, "int16"], NARROW, (False, True), MODES)
)
def test_every_narrow_code_to_every_narrow_format(source, name, saturate, mode):
    x = every_code(source)
    assert_same(cast(x, name, rounding=mode, saturate=saturate), oracle_cast.rounded(x, name, mode, saturate))


@pytest.mark.parametrize("mode", MODES)
def test_float64_to_float32(mode):
    codes = [
        exponent << 23 | fraction for exponent in (0, 1, 2, 127, 254) for fraction in (0, 1, 2, 2**23 - 2, 2**23 - 1)
    ]
    low, high = (np.minimum(oracle.values((np.uint32(codes) + step).view(np.float32)), 2.0**128) for step in (0, 1))
    x = beside(np.concatenate([low, (low + high) / 2, high]), np.float64)
    assert_same(cast(x, "float32", rounding=mode, saturate=True), oracle.rounded(x, "float32", mode))


@pytest.mark.parametrize(
    ("name", "mode", "source"),
    combinations(("float64", "float32", "bfloat16", "float16"), MODES, ("int64", "uint64", "int32", "uint32")),
)
def test_wide_integers_round_once(name, mode, source):
    x = edge_integers(source)
    assert_same(cast(x, name, rounding=mode), [oracle.round_to(n, name, mode) for n in x.tolist()])


@pytest.mark.parametrize(
    ("name", "mode", "source", "saturate"),
    combinations(INTEGERS, MODES, (np.float32, np.float64, np.float16), (True, False)),
)
def test_floats_to_integers(name, mode, source, saturate):
    powers = 2.0 ** np.array([3, 7, 8, 10, 15, 16, 23, 24, 31, 32, 52, 53, 63, 64, 65, 70])
    x = beside(
        [0, 0.25, 0.5, 1, 1.5, 2.5, *(powers[:, None] + [-1.5, -1, -0.5, 0, 0.5, 1]).flat, *powers * 1.5], source
    )
    expected = [oracle_cast.to_integer(v, *limits(name), mode, saturate) for v in x.tolist()]
    assert cast(x, name, rounding=mode, saturate=saturate).tolist() == expected


@pytest.mark.parametrize("source", ["float16", "bfloat16"])
def test_every_16_bit_float_to_int32(source):
    x = every_code(source)
    expected = np.clip(np.nan_to_num(np.rint(oracle.values(x))), *limits("int32"))
    assert np.array_equal(cast(x, "int32"), expected)


@pytest.mark.parametrize(("source", "saturate", "name"), combinations(INTEGERS, (True, False), INTEGERS[::-1]))
def test_integers_to_integers(source, saturate, name):
    x = edge_integers(source)
    result = cast(x, name, saturate=saturate)
    assert result.tolist() == [oracle_cast.to_integer(n, *limits(name), "even", saturate) for n in x.tolist()]
    assert name != "int4" or result.view(np.uint8).max() < 16


@pytest.mark.parametrize("source", [np.float16, np.float32])
def test_hybrid_rounding(source):
    if source == np.float16:
        x = every_code("float16")[np.r_[0:2048, 2048:65536:7]]
    else:
        fractions = [0, 1, 0x200, 0x3FFF, 0x4000, 0x80801, 0x102040, 0x102041, 0x2AAAAA, 0x400000, 0x7FFF00, 0x7FFFFF]
        fractions += np.random.default_rng(0).integers(0, 2**23, 12).tolist()
        x = np.uint32([s << 31 | e << 23 | f for s in (0, 1) for e in (0, *range(101, 145)) for f in fractions]).view(
            source
        )
    x = x[np.isfinite(x)]
    expected = [oracle_cast.hybrid(v, bits) for v, bits in zip(x, x.view(f"u{x.itemsize}").tolist(), strict=True)]
    assert_same(cast(x, "hifloat8", rounding="hybrid"), expected)
    assert_same(cast(source([np.inf, -np.inf, np.nan]), "hifloat8", rounding="hybrid"), [np.inf, -np.inf, np.nan])


def test_e8m0_takes_the_exponent_field():
    x = every_code("bfloat16")
    field = x.view(np.uint16) >> 7 & 0xFF
    assert np.array_equal(cast(x, "e8m0").view(np.uint8), np.where(np.isinf(oracle.values(x)), 254, field))
    assert_same(cast(np.uint8([0, 255]).view(ml_dtypes.float8_e8m0fnu), "float32"), [2.0**-127, np.nan])


@pytest.mark.parametrize(("mode", "source"), list(itertools.product(MODES, (np.float32, np.float64))))
def test_e8m0_in_every_mode(mode, source):
    x = beside(np.outer(2.0 ** np.array([-129, -128, -127, -126, -125, 0, 1, 126, 127]), [1, 1.5]).ravel(), source)
    x = x[np.isfinite(x)]

    def code(value):
        power = oracle.exponent(value)
        up = oracle.goes_up(mode, abs(Fraction(value)) / oracle.TWO**power - 1, (power + 127) % 2 == 1, value < 0)
        return min(max(power + 127 + up, 0), 254)

    assert cast(x, "e8m0", rounding=mode).view(np.uint8).tolist() == [code(v) for v in x.tolist()]


@pytest.mark.parametrize(("chip", "bits"), [("910b", 11), ("950", 10)])
@pytest.mark.parametrize("mode", ["even", "away", "truncate"])
def test_hf32(chip, bits, mode):
    unit = 1 << (23 - bits)
    tails = [
        kept * unit + low
        for kept in (0, 1, 2, 2**bits - 1)
        for low in (0, 1, unit // 2 - 1, unit // 2, unit // 2 + 1, unit - 1)
    ]
    x = np.uint32([s << 31 | e << 23 | tail for s in (0, 1) for e in (0, 1, 127, 254, 255) for tail in tails]).view(
        np.float32
    )
    result = to_hf32(x, chip=chip, rounding=mode)
    assert_same(result, oracle.rounded(x, "float32", mode, fraction_bits=bits))
    assert result[~np.isfinite(x)].tobytes() == x[~np.isfinite(x)].tobytes()


def test_hf32_examples():
    x = 1 + 3 * 2**-13
    assert (to_hf32(x), to_hf32(x, rounding="truncate"), to_hf32(x, chip="950")) == (1.00048828125, 1, 1)
    assert to_hf32(1 + 2**-12 + 2**-40) == 1  # float64 is rounded to float32 first, as a host does
    flushing = cubesim.get_chip("910b", hf32_flushes_subnormals=True)
    assert_same(to_hf32(np.float32([-(2.0**-130), 2.0**-126]), chip=flushing), [-0.0, 2.0**-126])


@pytest.mark.parametrize(
    ("x", "name", "settings", "expected"),
    [
        (np.float32([65519, 65520]), "fp16", {}, [65504, math.inf]),
        (np.float32([4 - 2**-11]), "half", {}, [4]),
        (np.float32([257, 259]), "BF16", {}, [256, 260]),
        ([2 + 2**-7 + 2**-35], "bf16", {}, [2.015625]),
        (np.float32([0.5 - 2**-25, 8388609]), "int32", {"rounding": "away"}, [0, 8388609]),
        (np.float32([464, 480]), "e4m3", {}, [448, math.nan]),
        (np.float32([464, 480]), "e4m3", {"saturate": True}, [448, 448]),
        (np.float32([1.0625, -0.0, 40960]), "hifloat8", {}, [1.125, 0, math.inf]),
    ],
)
def test_cases_that_other_tools_got_wrong(x, name, settings, expected):
    assert_same(cast(x, name, **settings), expected)


def test_documented_examples(vectors):
    examples = {
        each["id"]: each for each in json.loads((vectors / "documented_examples.json").read_text("utf-8"))["examples"]
    }
    names = {"i4": "int4", "i8": "int8", "u8": "uint8", "i16": "int16", "i32": "int32", "i64": "int64"}

    def run(case, **settings):
        x = float(case["x"]) if isinstance(case["x"], str) else case["x"]
        source, name = (names.get(case[end], case[end]) for end in ("src", "dst"))
        if source == name:  # the vendor's fp32 to fp32 rounds to a whole number
            return cast(cast(np.float32(x), "int32", **settings), name)
        return cast(cast(x, source), name, **settings)

    ceil = examples["cast_ceil_f16_i32"]
    x = np.uint16([int(word, 16) for word in ceil["src"]["hex"].split()]).view(np.float16)
    assert cast(x, "int32", rounding="CAST_CEIL").tolist() == ceil["out"]["values"]
    for case in examples["cast_rounding"]["cases"]:
        for mode, expected in case["out"].items():
            assert_same(run(case, rounding=f"CAST_{mode}"), expected)
    for case in examples["cast_specials"]["cases"]:
        assert_same(run(case), float(case["inf_nan"]))
        assert_same(run(case, saturate=True), float(case["saturate"]))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "float4_e2m1fn"])
def test_gfloat_agrees(name):
    gfloat, formats = pytest.importorskip("gfloat"), pytest.importorskip("gfloat.formats")
    info = getattr(
        formats, "format_info_" + {"float16": "binary16", "bfloat16": "bfloat16"}.get(name, f"ocp_{name[7:11]}")
    )
    modes = ("TiesToEven", "TiesToAway", "TowardNegative", "TowardPositive", "TowardZero")
    x = codes_and_ties(name, np.float32)
    x = x[np.isfinite(x)]  # gfloat keeps NaN when saturating
    for (mode, theirs), saturate in itertools.product(zip(MODES, modes, strict=False), {name == "float4_e2m1fn", True}):
        expected = gfloat.round_ndarray(info, x.astype(np.float64), gfloat.RoundMode[theirs], saturate)
        assert_same(cast(x, name, rounding=mode, saturate=saturate), expected)


@pytest.mark.parametrize("name", ["hifloat8", "float4_e1m2"])
def test_en_dtypes_agrees(name):
    theirs = getattr(pytest.importorskip("en_dtypes"), name)
    x = codes_and_ties(name, np.float32)
    x[np.isnan(x)] = np.nan  # en_dtypes takes a negative NaN to -0
    assert_same(cast(x, name), x.astype(theirs).astype(np.float32))
    codes = every_code(name).view(np.uint8).view(theirs)
    assert_same(cast(codes, "float32"), codes.astype(np.float32))


@given(st.lists(st.sampled_from([0, 1, 3, 16, 37]), max_size=3), st.data())
def test_any_strides_and_byte_order(shape, data):
    x = np.asarray(np.random.default_rng(0).standard_normal(shape), data.draw(st.sampled_from(["<f4", ">f4", ">f8"])))
    x = x[(*(slice(None, None, data.draw(st.sampled_from([1, -1, 2]))) for _ in shape), ...)]
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))
    x = np.broadcast_to(x, data.draw(st.sampled_from([(), (2,)])) + x.shape)  # read-only too
    assert_same(cast(x, "float16"), x.astype(np.float16))


def test_unaligned_input_in_many_pieces():
    x = np.zeros(4 * 700_001 + 1, np.uint8)[1:].view(np.float32)
    x[:] = np.random.default_rng(0).standard_normal(x.size)
    assert_same(cast(x, "float16"), x.astype(np.float16))


def test_torch_tensors_come_back_as_tensors():
    torch = pytest.importorskip("torch")
    x = torch.tensor([[1.0, 257.0], [-3.0, 500.0]], requires_grad=True).T
    narrow = cast(x, torch.bfloat16)
    assert (narrow.dtype, narrow.tolist()) == (torch.bfloat16, [[1, -3], [256, 500]])
    assert cast(cast(narrow, "e4m3", saturate=True), "fp32").tolist() == [[1, -3], [256, 448]]
    assert torch.equal(to_hf32(x), x)


def test_flush_to_zero_set_by_another_library_changes_nothing():
    torch = pytest.importorskip("torch")
    tiny = np.arange(1 << 19, dtype=np.uint32).view(np.float32)
    wide = tiny.astype(np.float64)
    calls = [
        lambda: cast(tiny, "float64"),
        lambda: cast(wide, "float32"),
        lambda: cast(wide, "bf16"),
        lambda: to_hf32(wide),
    ]
    before = [call().tobytes() for call in calls]
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU has no flush-to-zero")
    try:
        assert not (tiny[1:9] * np.float32(2)).any()
        after = [call().tobytes() for call in calls]
    finally:
        torch.set_flush_denormal(False)
    assert after == before
    assert before[:2] == [wide.tobytes(), tiny.tobytes()]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cast(1.0, "fp12"), "none of cubesim's formats"),
        (lambda: cast(1j, "fp16"), "the dtype of x is 'complex128'"),
        (lambda: cast(None, "fp16"), "x is required"),
        (lambda: cast(1.0, "fp16", rounding="nearest"), "rounding must be one of"),
        (lambda: cast(np.float32(1), "fp16", rounding="hybrid"), "hybrid rounding takes"),
        (lambda: to_hf32(1.0, rounding="floor"), "even, away or truncate"),
        (lambda: to_hf32(1), "must hold floats"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call()


def test_the_documented_table_is_the_catalog():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "formats.md").read_text("utf-8")
    for format in (each for each in FORMATS if not each.is_integer):
        largest = f"{format.max_value:g}" if format.max_value < 1e5 else f"{format.max_value:.3g}"
        specials = ("no" if code is None else "yes" for code in (format.inf_code, format.nan_code))
        cells = (format.bits, format.fraction_bits, largest, f"2^{math.log2(format.smallest):.0f}", *specials)
        assert f"| `{format.name}` | `{format.aliases[0]}` | {' | '.join(map(str, cells))} |" in page
