import hashlib
import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cubesim import CubeSimError, cast, fixpipe, pack_quant_param, quant_matmul
from tests.oracles import exact as oracle
from tests.oracles.vector import DTYPES, Unit, each, f32, generators

pytestmark = pytest.mark.bits

INT4, UNIT = ml_dtypes.int4, Unit("910b")
pairs = st.sampled_from([(np.int8, np.int8), (np.int8, INT4), (INT4, INT4)])
sizes = st.tuples(st.integers(1, 5), st.integers(1, 90), st.integers(1, 19))
halves = st.sampled_from(["float16", "bfloat16"])
A, B = np.ones((2, 8), np.int8), np.ones((8, 3), np.int8)


def integers(rng, shape, dtype=np.int8):
    info = ml_dtypes.iinfo(dtype)
    return rng.integers(info.min, info.max + 1, shape).astype(np.int8).astype(dtype)


def scales(rng, shape):
    return None if shape is None else rng.uniform(-0.1, 0.1, shape).astype(np.float32)


def spread(values, rows, columns, shape):
    return values.repeat(rows, 0).repeat(columns, 1)[: shape[0], : shape[1]]


@given(generators, pairs, sizes, halves, st.data())
def test_scales_apply_channel_first_then_token_then_bias(rng, pair, size, format, data):
    m, k, n = size
    a, b = integers(rng, (m, k), pair[0]), integers(rng, (k, n), pair[1])
    a_scale = scales(rng, data.draw(st.sampled_from([None, (), (m,), (m, 1)])))
    b_scale = scales(rng, data.draw(st.sampled_from([None, (1,), (n,), (1, n)])))
    start, addend = rng.integers(-(2**31), 2**31, n, np.int32) >> 6, scales(rng, n)
    bias = data.draw(st.sampled_from([None, start, addend]))
    expected = each(f32, oracle.integer_matmul(a, b, start if bias is start else 0))
    for scale in (b_scale, None if a_scale is None else a_scale.reshape(-1, 1)):
        expected = expected if scale is None else each(UNIT.mul, expected, scale)
    expected = each(UNIT.add, expected, addend) if bias is addend else expected
    options = {"a_scale": a_scale, "b_scale": b_scale, "out_dtype": format}
    oracle.assert_same(quant_matmul(a, b, bias, **options), oracle.rounded(expected, format))
    oracle.assert_same(quant_matmul.prepare(a, b, bias, **options).accumulators(), expected)
    np.testing.assert_allclose(quant_matmul.reference(a, b, bias, **options), expected, 1e-6, 1e-7)


@given(generators, sizes, st.sampled_from([7, 32]), st.sampled_from([1, 4]), st.booleans())
def test_group_scales_multiply_each_other_first(rng, size, group, block, a_in_blocks):
    m, k, n = size
    k += group
    a, b, groups, rows = integers(rng, (m, k)), integers(rng, (k, n)), -(-k // group), block if a_in_blocks else 1
    a_scale, b_scale = scales(rng, (-(-m // rows), groups)), scales(rng, (groups, -(-n // block)))
    by_row, by_column = spread(a_scale, rows, 1, (m, groups)), spread(b_scale, 1, block, (groups, n))
    expected = None
    for i in range(groups):
        acc = oracle.integer_matmul(a[:, i * group :][:, :group], b[i * group :][:group])
        term = each(UNIT.mul, acc, each(UNIT.mul, by_row[:, i, None], by_column[i]))
        expected = each(UNIT.add, expected, term) if i else term
    options = {"a_scale": a_scale, "b_scale": b_scale, "group_size": group, "block_size": block, "chip": "950"}
    oracle.assert_same(quant_matmul(a, b, **options, out_dtype="fp32"), expected)
    np.testing.assert_allclose(quant_matmul.reference(a, b, **options), expected, 1e-5, 1e-3)


@given(generators, pairs, sizes, st.booleans(), st.booleans())
def test_fixpipe_scales_are_short_and_stop_at_float16(rng, pair, size, packed, per_token):
    m, k, n = size
    a, b, b_scale = integers(rng, (m, k), pair[0]), integers(rng, (k, n), pair[1]), scales(rng, n)
    short = oracle.rounded(b_scale, "float32", "truncate", fraction_bits=10)
    expected = oracle.rounded(each(UNIT.mul, oracle.integer_matmul(a, b), short), "float16")
    options = {"b_scale": pack_quant_param(b_scale)} if packed else {"b_scale": b_scale, "scale_unit": "fixpipe"}
    if per_token:
        options |= {"a_scale": scales(rng, m), "out_dtype": "bf16"}
        expected = oracle.rounded(each(UNIT.mul, expected, options["a_scale"][:, None]), "bfloat16")
    oracle.assert_same(quant_matmul(a, b, **options), expected)
    np.testing.assert_allclose(quant_matmul.reference(a, b, **options), expected, 2**-7, 1e-6)


@given(generators, halves, st.sampled_from([np.int8, INT4]), sizes, st.sampled_from([None, 24]), st.booleans())
def test_weights_are_dequantised_in_the_activations_type(rng, format, dtype, size, group, with_offset):
    m, k, n = size
    a, b, bias = rng.standard_normal((m, k)).astype(DTYPES[format]), integers(rng, (k, n), dtype), scales(rng, n)
    scale, offset = scales(rng, (2, -(-k // (group or k)), n))
    unit, weights = Unit("910b", "float32" if format == "bfloat16" else format), oracle.values(b)
    if with_offset:
        weights = each(unit.add, weights, oracle.rounded(spread(offset, group or k, 1, b.shape), format))
    weights = each(unit.mul, weights, oracle.rounded(spread(scale, group or k, 1, b.shape), format))
    expected = oracle.matmul(a, oracle.rounded(weights, format), bias, group=16)
    options = {"b_scale": scale, "b_offset": offset if with_offset else None, "group_size": group}
    call = quant_matmul.prepare(a, b, bias, **options)
    oracle.assert_same(call.run(), oracle.rounded(expected, format))
    oracle.assert_same(quant_matmul(a, b, bias, **options, out_dtype="fp32"), expected)
    assert (np.abs(call.reference() - expected) <= 2**-6 * np.abs(oracle.values(a)) @ np.abs(weights) + 1e-3).all()


def test_without_scales_the_saturating_accumulator_comes_out():
    result = quant_matmul(A, B, np.array([2**31 - 3, 0, -9], np.int32))
    assert result.dtype == np.int32 and result[0].tolist() == [2**31 - 1, 8, -1]


def test_requantising_to_int8():
    rng = np.random.default_rng(0)
    a, b, words = integers(rng, (9, 40)), integers(rng, (40, 6)), pack_quant_param(scales(rng, 6) / 30, range(6))
    assert np.array_equal(
        quant_matmul(a, b, b_scale=words, out_dtype="int8"), fixpipe(quant_matmul(a, b), "int8", param=words)
    )


def test_8_bit_floats_take_the_same_scales():
    rng = np.random.default_rng(0)
    a, b, scale = cast(rng.standard_normal((3, 70)), "e4m3"), cast(rng.standard_normal((70, 4)), "e5m2"), scales(rng, 4)
    expected = each(UNIT.mul, oracle.matmul(a, b, group=32, step=oracle.aligned), scale)
    oracle.assert_same(quant_matmul(a, b, b_scale=scale, chip="950", out_dtype="fp32"), expected)


@pytest.mark.parametrize("kind", ["vector", "fixpipe", "groups", "weights"])
def test_batches_and_tiles_change_no_bit(kind, monkeypatch):
    rng = np.random.default_rng(0)
    a, b, bias = integers(rng, (3, 11, 40)), integers(rng, (40, 13)), scales(rng, 13)
    a = a.astype(np.float16) if kind == "weights" else a
    batched = {"b_scale": scales(rng, (3, 3, 4) if kind in ("groups", "weights") else (3, 1, 13))}
    batched |= {} if kind == "weights" else {"a_scale": scales(rng, (3, 11, 3) if kind == "groups" else (3, 11))}
    options = {"scale_unit": kind} if kind in ("vector", "fixpipe") else {"group_size": 16, "block_size": 4}
    expected = [quant_matmul(a[i], b, bias, **options, **{name: x[i] for name, x in batched.items()}) for i in range(3)]
    oracle.assert_same(quant_matmul(a, b, bias, **options, **batched), expected)
    monkeypatch.setattr("cubesim.formats.blocks.CHUNK_ELEMENTS", 60)
    oracle.assert_same(quant_matmul(a, b, bias, **options, **batched), expected)


def test_a_batch_shares_its_weights(monkeypatch):
    rng = np.random.default_rng(0)
    a, b, bias = rng.standard_normal((3, 2, 5, 20)).astype(np.float16), integers(rng, (7, 20)).T, scales(rng, (5, 7))
    expected = [[quant_matmul(matrix, b, bias, b_scale=0.5) for matrix in row] for row in a]
    monkeypatch.setattr("cubesim.formats.blocks.CHUNK_ELEMENTS", 1)
    oracle.assert_same(quant_matmul(a, b, bias, b_scale=0.5), expected)


def test_empty_products():
    assert quant_matmul(A[:0], B, b_scale=0.5).shape == (0, 3)
    for a in (A, A.astype(np.float16)):
        assert quant_matmul(a[:, :0], B[:0], [1.0, 2, 3], b_scale=0.5).tolist() == [[1, 2, 3]] * 2


def test_the_w4a4_vector(vectors):
    folder = vectors / "catlass" / "38_w4a4_matmul_per_token_per_channel_dequant"

    def read(name, dtype):
        return np.fromfile(folder / "data" / f"input{name}.dat", dtype)

    def nibbles(name):
        signed = read(name, np.int8)
        return np.stack([signed << 4 >> 4, signed >> 4], -1).astype(INT4)

    a, b = nibbles("A").reshape(21, 208), nibbles("B").reshape(2, 208, 64).swapaxes(0, 1).reshape(208, 128)
    result = quant_matmul(a, b, a_scale=read("PerTokenScale", "f4"), b_scale=read("Scale", "u8"), out_dtype="bf16")
    case = json.loads((folder / "case.json").read_bytes())
    assert hashlib.sha256(result.tobytes()).hexdigest() == case["specified_device_pipeline"]["output_bf16_sha256"]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((A.astype(np.float32), B), {}, "a is float32 and b is int8"),
        ((A.astype(INT4), B.astype(INT4)), {"chip": "950"}, "int4"),
        ((A, B.T), {}, "K = 8"),
        ((A, B), {"a_scale": np.ones(3)}, r"a_scale has shape \(3,\)"),
        ((A, B), {"b_scale": np.ones((2, 3))}, "need group_size"),
        ((A, B), {"b_scale": np.ones((3, 3)), "group_size": 4}, r"\(2, 3\)"),
        ((A, B), {"b_scale": np.ones(2), "group_size": 4, "block_size": 2}, r"b_scale has shape \(2,\)"),
        ((A, B), {"b_scale": np.ones((5, 1, 3))}, "batch of b_scale"),
        ((A, B), {"b_scale": np.ones((2, 3)), "group_size": 4, "scale_unit": "fixpipe"}, "along K"),
        ((A, B), {"b_scale": [1, 2, 3]}, "64-bit integers"),
        ((A, B), {"b_scale": 1.0, "scale_unit": "fixpipe", "out_dtype": "bf16"}, "out_dtype is bfloat16"),
        ((A, B), {"a_scale": 1.0, "out_dtype": "int8"}, "out_dtype"),
        ((A, B), {"b_offset": 1.0}, "b_offset needs"),
        ((A, B), {"scale_unit": "cube"}, "scale_unit"),
        ((A, B, [1, 2, 3]), {}, "bias must be int32"),
        ((A, B, np.ones(2)), {}, "bias has shape"),
        ((A.astype(np.float16), B), {"a_scale": 1.0}, "only b is scaled"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(CubeSimError, match=message):
        quant_matmul(*arguments, **options)
