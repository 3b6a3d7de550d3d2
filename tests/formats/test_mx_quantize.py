import dataclasses
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cubesim
from cubesim import CubeSimError, MXArray, mx_quantize
from tests.oracles import exact as oracle
from tests.oracles import mx as oracle_mx

pytestmark = pytest.mark.bits

BF16 = ml_dtypes.bfloat16
SOURCES = {"bf16": BF16, "fp16": np.float16, "fp32": np.float32}
E4M3, E5M2, E2M1, E1M2 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float4_e1m2"
SETTINGS = [
    *((name, {"scale_alg": alg}) for name in (E4M3, E5M2) for alg in (0, 1)),
    (E4M3, {"scale_alg": 1, "max_low_bound": 0.3}),
    *((name, {"rounding": mode}) for name in (E2M1, E1M2) for mode in ("even", "away", "floor")),
    *((E2M1, {"scale_alg": 2, "dst_type_max": top}) for top in (0, 6, 7, 6.5, 12)),
]


def raw(x):
    return x.view(np.uint8)


def block(*leading, dtype=np.float32):
    return np.array([*leading, *[0] * (32 - len(leading))]).astype(dtype)


def assert_follows_oracle(x, name, **settings):
    result = mx_quantize(x, name, **settings)
    elements, scales = oracle_mx.quantize(x, name, **settings)
    np.testing.assert_array_equal(raw(result.scales), scales, strict=True)
    assert result.scales.flags.c_contiguous
    oracle.assert_same(result.elements, elements)


def hard_blocks(dtype):
    """Rows of 32 whose largest values sit at and beside every threshold of the scale rules, with ties below them."""
    info, random = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    powers = [info.minexp - 3, info.minexp, info.minexp + 1, info.minexp + 2, info.minexp + 7, 0, info.maxexp - 1]
    unsigned = f"u{info.bits // 8}"
    tops = np.outer(2.0 ** np.array(powers), [1, 1.5, 1.625, 1.75]).astype(dtype).view(unsigned).ravel()
    tops = np.concatenate([tops - 1, tops, tops + 1, tops + 5]).view(dtype)
    steps = random.integers(-64, 65, (len(tops), 32)) * 2.0 ** -random.choice([6, 6, 9, 15, 22], (len(tops), 32))
    rows = (2.0 ** np.floor(np.log2(oracle.values(tops)))[:, None] * steps).astype(dtype)
    rows[:, 3] = -info.smallest_subnormal
    rows[:, 4] = -(2.0**-9) * (oracle.values(tops) > 1)  # its product underflows in bf16 but not in float32
    rows[np.arange(len(tops)), random.integers(5, 32, len(tops))] = tops
    specials = [block(*row, dtype=dtype) for row in ([], [-0.0], [1, np.nan], [-1, np.inf], [-np.inf], [-info.max, 1])]
    return np.concatenate([rows, specials])


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
@pytest.mark.parametrize("source", SOURCES)
def test_every_setting_follows_the_oracle_on_hard_blocks(source, name, settings):
    x = hard_blocks(SOURCES[source])
    assert_follows_oracle(x, name, **settings)
    if source == "bf16":
        along, across = mx_quantize(x, name, **settings), mx_quantize(x.T.copy(), name, axis=0, **settings).T
        assert np.array_equal(raw(along.elements), raw(across.elements))
        assert np.array_equal(raw(along.scales), raw(across.scales))


@given(st.data())
def test_any_shape_axis_block_size_and_strides(data):
    shape = data.draw(
        st.lists(st.sampled_from([1, 2, 3, 17, 33, 70]), min_size=1, max_size=3).filter(lambda s: np.prod(s) < 4000)
    )
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    x = (random.standard_normal(shape) * 2.0 ** random.integers(-9, 9, shape)).astype(np.float16)
    x = x.transpose(data.draw(st.permutations(range(x.ndim))))[:: data.draw(st.sampled_from([1, -1, 2]))]
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    assert_follows_oracle(x, E4M3, axis=axis, block_size=data.draw(st.sampled_from([32, 96, 1024])))


def test_pieces_and_tiles_of_a_large_array_join_up():
    x = np.random.default_rng(1).standard_normal((301, 2055)).astype(np.float16)
    for axis in (0, 1):
        one, other = mx_quantize(x, E4M3, axis=axis), mx_quantize(np.asfortranarray(x), E4M3, axis=axis)
        assert np.array_equal(raw(one.elements), raw(other.elements))
        assert np.array_equal(raw(one.scales), raw(other.scales))


def test_vendor_vectors(vectors):
    data = np.load(vectors / "mx_quant.npz")
    cases = json.loads(str(data["cases"]))
    assert len(cases) == 40
    for i, case in enumerate(cases):
        x = data[case["x"]].view(SOURCES[case["dtype"]])
        name = {35: E5M2, 36: E4M3, 40: E2M1, 41: E1M2}[case["dst_type"]]
        result = mx_quantize(
            x,
            name,
            axis=case["axis"],
            block_size=case["blocksize"],
            scale_alg=case["scale_alg"],
            rounding=case["round_mode"],
        )
        np.testing.assert_array_equal(raw(result.scales), data[f"scale_{i}"], str(case), strict=True)
        np.testing.assert_array_equal(raw(result.elements) != data[f"y_{i}"], data[f"differs_{i}"], str(case))


@pytest.mark.parametrize(
    ("first", "name", "settings", "scale", "codes"),
    [
        (7, E2M1, {}, 127, "07 04 0C 00 08 0A"),
        (7, E2M1, {"scale_alg": 2, "dst_type_max": 7}, 127, "07 04 0C 00 08 0A"),
        (7, E2M1, {"rounding": "round"}, 127, "07 05 0D 01 08 0B"),
        (7, E2M1, {"rounding": "floor"}, 127, "07 04 0D 00 09 0B"),
        (7, E2M1, {"scale_alg": 2}, 128, "06 02 0A 00 08 09"),
        (7.5, E4M3, {}, 121, "7E 72 F2 58 D5 EA"),
        (7.5, E4M3, {"scale_alg": 1}, 122, "77 6A EA 50 CD E2"),
    ],
)
def test_worked_block(first, name, settings, scale, codes):
    result = mx_quantize(block(first, 2.5, -2.5, 0.25, -0.2, -1.25, dtype=BF16), name, **settings)
    assert result.scales.tobytes() == bytes([scale, 0])
    assert result.elements[:6].tobytes() == bytes.fromhex(codes)


@pytest.mark.parametrize(
    ("x", "name", "scale_alg", "scale", "value"),
    [([1024 - 2**-14], E2M1, 0, 134, 768), ([500, 1], E4M3, 0, 127, 448), ([500, 1], E4M3, 1, 128, 512)],
)
def test_largest_value_of_a_block(x, name, scale_alg, scale, value):
    result = mx_quantize(block(*x), name, scale_alg=scale_alg)
    assert (raw(result.scales)[0, 0], result.dequantize()[0]) == (scale, value)


def test_ragged_length_pads_three_scales_to_four():
    result = mx_quantize(np.ones((1, 72)), "e4m3")
    assert raw(result.scales).tolist() == [[[119, 119], [119, 0]]]
    assert result.block_scales().tolist() == [[119, 119, 119]]
    assert result.paired_scales().tolist() == [[119, 119, 119, 0]]
    assert result.dequantize().sum() == 72


def test_packed_bytes_hold_the_even_element_low():
    assert mx_quantize(block(1, -6), "e2m1").packed().tobytes() == b"\xf2" + bytes(15)


def test_ends_of_the_scale_range():
    ones = np.ones((3, 1)).astype(ml_dtypes.float8_e4m3fn) * ml_dtypes.float8_e4m3fn(2)
    array = MXArray(ones, [[[0, 0]], [[255, 0]], [[254, 0]]])
    oracle.assert_same(array.dequantize(), [[2.0**-126], [np.nan], [np.inf]])
    oracle.assert_same(array.dequantize("float64"), [[2.0**-126], [np.nan], [2.0**128]])


@pytest.mark.parametrize("name", [E4M3, E5M2, E2M1, E1M2])
@pytest.mark.parametrize("axis", [0, 1])
def test_own_bytes_round_trip_and_dequantise_exactly(name, axis):
    shape, random = (67, 35), np.random.default_rng(2)
    data = random.integers(0, 256, (67, 18 if "4_" in name else 35), np.uint8)
    scales = random.integers(0, 256, (2, 35, 2) if axis == 0 else (67, 1, 2), np.uint8)
    array = MXArray.from_bytes(data.tobytes(), scales.tobytes(), name, shape, axis=axis)
    assert np.array_equal(array.packed()[:, :17], data[:, :17])
    rows, columns = np.indices(shape)
    picked = scales[rows // 64, columns, rows // 32 % 2] if axis == 0 else scales[rows, 0, columns // 32]
    exact = oracle.values(array.elements) * np.where(picked == 255, np.nan, 2.0 ** (picked - 127.0))
    oracle.assert_same(array.dequantize("float64"), exact)
    oracle.assert_same(array.dequantize("bf16"), oracle.rounded(exact, "bfloat16"))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x.mT,
        lambda x: x.swapaxes(0, 1),
        lambda x: x.transpose(2, 0, 1),
        lambda x: x[1],
        lambda x: x[None, :, None, :, -1],
        lambda x: x[..., ::-2],
        lambda x: x[:, 64:70, ...],
        lambda x: x[np.int64(0), ..., 128:, :],
        lambda x: x[:, 5:5],
    ],
)
def test_views_keep_scales_with_their_elements(view):
    random = np.random.default_rng(3)
    array = mx_quantize((2.0 ** random.uniform(-12, 12, (3, 150, 4))).astype(np.float16), E4M3, axis=1)
    oracle.assert_same(view(array).dequantize(), view(array.dequantize()))


@pytest.mark.parametrize("index", [(0, 1), (0, slice(32, None)), (0, slice(None, None, 2)), [0, 1], True])
def test_views_that_would_cut_a_pair_are_refused(index):
    with pytest.raises(CubeSimError, match=r"block axis|indexed by"):
        mx_quantize(np.ones((2, 128)), E4M3)[index]


@pytest.mark.parametrize(
    ("shape", "axis", "scales"), [((0, 32), 1, (0, 1, 2)), ((4, 0), 1, (4, 0, 2)), ((4, 0), 0, (1, 0, 2))]
)
def test_empty_arrays(shape, axis, scales):
    array = mx_quantize(np.ones(shape, np.float16), E2M1, axis=axis)
    assert (array.scales.shape, array.dequantize().shape, array.packed().size) == (scales, shape, 0)


def test_record_is_frozen_pickles_and_is_no_plain_array():
    array = mx_quantize(block(1, 2, 3), E1M2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        array.axis = 1
    oracle.assert_same(pickle.loads(pickle.dumps(array)).dequantize(), array.dequantize())
    with pytest.raises(CubeSimError, match="dequantize"):
        cubesim.cast(array, "fp16")


@pytest.mark.parametrize(
    ("shape", "source", "name", "settings", "message"),
    [
        ((32,), np.int32, E4M3, {}, "x must be float16"),
        ((), BF16, E4M3, {}, "1 to 7 axes"),
        ((1,) * 8, BF16, E4M3, {}, "1 to 7 axes"),
        ((32,), BF16, "hifloat8", {}, "dtype must be one of"),
        ((32,), BF16, E4M3, {"axis": 1}, "axis must be at most 0"),
        ((32,), BF16, E4M3, {"rounding": "floor"}, "rounding must be even for"),
        ((32,), BF16, E2M1, {"rounding": "ceil"}, "even or away or floor"),
        ((32, 3), BF16, E2M1, {"axis": 0}, "even length"),
        ((32,), BF16, E4M3, {"block_size": 48}, "multiple of 32"),
        ((32,), BF16, E4M3, {"block_size": 1056}, "at most 1024"),
        ((64,), np.float32, E4M3, {"block_size": 64}, "float32 x needs"),
        ((31,), np.float32, E4M3, {}, "float32 x needs"),
        ((32,), BF16, E4M3, {"scale_alg": 2}, "scale_alg must be 0 or 1"),
        ((32,), BF16, E1M2, {"scale_alg": 1}, "scale_alg must be 0 for"),
        ((64,), BF16, E2M1, {"scale_alg": 2, "block_size": 64}, "with scale_alg 2"),
        ((32,), BF16, E2M1, {"scale_alg": 2, "dst_type_max": 5}, "dst_type_max"),
        ((32,), BF16, E4M3, {"dst_type_max": 6}, "dst_type_max"),
        ((32,), BF16, E4M3, {"max_low_bound": 1}, "unless scale_alg is 1"),
        ((32,), BF16, E4M3, {"scale_alg": 1, "max_low_bound": np.nan}, "max_low_bound"),
    ],
)
def test_what_the_operator_refuses(shape, source, name, settings, message):
    with pytest.raises(CubeSimError, match=message) as refusal:
        mx_quantize(np.ones(shape, source), name, **settings)
    assert refusal.value.status == 161002


def test_wrong_buffers_are_refused_with_the_right_size():
    with pytest.raises(CubeSimError, match=r"scales must have shape \(2, 1, 2\)"):
        MXArray(np.ones((2, 64), ml_dtypes.float8_e5m2), np.zeros((2, 2), np.uint8))
    with pytest.raises(CubeSimError, match="scales must be uint8 or float8_e8m0fnu, got float32"):
        MXArray(np.ones(64, ml_dtypes.float8_e5m2), np.ones((1, 2), np.float32))
    with pytest.raises(CubeSimError, match="data must be 64 bytes"):
        MXArray.from_bytes(bytes(128), bytes(4), "e2m1", (2, 64))
    with pytest.raises(CubeSimError, match="too few"):
        MXArray.from_block_scales(np.ones(64, ml_dtypes.float8_e5m2), [127])


def test_mx_names_mean_their_usual_elements():
    x = np.ones(32, np.float32)
    assert [mx_quantize(x, name).dtype.name for name in ("mxfp8", "MXFP4")] == ["float8_e4m3fn", "float4_e2m1fn"]
    with pytest.raises(CubeSimError, match="float4_e1m2, mxfp8, mxfp4, got mxfp6"):
        mx_quantize(x, "mxfp6")
