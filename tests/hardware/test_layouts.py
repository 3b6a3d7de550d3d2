import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cubesim
from cubesim import CubeSimError, layouts

FORMATS = {"float32": 8, "bfloat16": 16, "e5m2": 32, "hifloat8": 32, "int4": 64, "e1m2": 64}


def up(x, n):
    return -(-x // n) * n


# The offset of entry (r, c) in an R x C matrix, as CATLASS's layout classes compute it.
OFFSETS = {
    "ND": lambda r, c, R, C, C0: r * C + c,
    "transposed": lambda r, c, R, C, C0: c * R + r,
    "zN": lambda r, c, R, C, C0: c // C0 * up(R, 16) * C0 + r * C0 + c % C0,
    "nZ": lambda r, c, R, C, C0: r // C0 * up(C, 16) * C0 + c * C0 + r % C0,
    "zZ": lambda r, c, R, C, C0: r // 16 * 16 * up(C, C0) + c // C0 * 16 * C0 + r % 16 * C0 + c % C0,
    "nN": lambda r, c, R, C, C0: c // 16 * 16 * up(R, C0) + r // C0 * 16 * C0 + c % 16 * C0 + r % C0,
    "L0C": lambda r, c, R, C, C0: c // 16 * up(R, 16) * 16 + r * 16 + c % 16,
}


def random_array(shape, dtype):
    dtype = cubesim.cast(0, dtype).dtype
    return np.random.default_rng(0).integers(1, 16, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]


@given(st.sampled_from(list(OFFSETS)), st.sampled_from(list(FORMATS)), st.integers(0, 70), st.integers(0, 70))
def test_matrix_layouts_follow_the_offset_formulas(layout, dtype, rows, columns):
    x = random_array((2, rows, columns), dtype)
    stored = layouts.to_layout(x, layout)
    assert stored.shape == layouts.layout_shape(layout, x.shape, dtype)
    expected = np.zeros((2, stored.size // 2), x.dtype)
    expected[:, OFFSETS[layout](*np.indices((rows, columns)), rows, columns, FORMATS[dtype])] = x
    assert stored.tobytes() == expected.tobytes()
    back = layouts.from_layout(expected.ravel(), layout, x.shape)
    assert (back.shape, back.dtype, back.tobytes()) == (x.shape, x.dtype, x.tobytes())


def bytes_with(size, runs):
    data = bytearray(size)
    for offset, text in runs.items():
        data[offset : offset + len(bytes.fromhex(text))] = bytes.fromhex(text)
    return bytes(data)


@pytest.mark.parametrize(
    ("layout", "size", "runs"),
    [
        ("zN", 2048, {0: "0102", 32: "03", 512: "05", 1024: "04", 1536: "06"}),
        ("zZ", 2048, {0: "0102", 32: "03", 512: "04", 1024: "05", 1536: "06"}),
        ("nZ", 2048, {0: "0102", 32: "03", 512: "05", 1024: "04", 1536: "06"}),
        ("nN", 2048, {0: "0102", 32: "03", 512: "04", 1024: "05", 1536: "06"}),
        ("L0C", 1536, {0: "0102", 16: "03", 256: "05", 1024: "04", 1280: "06"}),
    ],
)
def test_literal_bytes_of_matrices(layout, size, runs):
    x = np.zeros((17, 33), np.int8)
    x[0, 0], x[0, 1], x[1, 0], x[0, 32], x[16, 0], x[16, 32] = 1, 2, 3, 4, 5, 6
    x = x.T if layout[0] == "n" else x
    assert layouts.to_layout(x, layout).tobytes() == bytes_with(size, runs)
    assert np.array_equal(layouts.from_layout(np.frombuffer(bytes_with(size, runs), np.int8), layout, x.shape), x)


@pytest.mark.parametrize(
    ("layout", "stored_shape", "runs"),
    [
        ("NC1HWC0", (17, 2, 2, 2, 32), {0: "0102", 32: "03", 64: "04", 128: "06", 256: "07", 4096: "08"}),
        ("FRACTAL_Z", (2, 2, 2, 2, 16, 32), {0: "0102", 32: "07", 512: "08", 1024: "03", 2048: "04", 4096: "06"}),
        (
            "NDC1HWC0",
            (17, 2, 2, 2, 2, 32),
            {0: "0102", 32: "03", 64: "04", 128: "06", 256: "05", 512: "07", 8192: "08"},
        ),
        (
            "FRACTAL_Z_3D",
            (2, 2, 2, 2, 2, 16, 32),
            {0: "0102", 32: "07", 512: "08", 1024: "03", 2048: "04", 4096: "06", 8192: "05"},
        ),
    ],
)
def test_literal_bytes_of_tensors(layout, stored_shape, runs):
    x = np.zeros((17, 33, 2, 2, 2), np.int8)
    x[0, 0, 0, 0, 0], x[0, 1, 0, 0, 0], x[0, 0, 0, 0, 1], x[0, 0, 0, 1, 0] = 1, 2, 3, 4
    x[0, 0, 1, 0, 0], x[0, 32, 0, 0, 0], x[1, 0, 0, 0, 0], x[16, 0, 0, 0, 0] = 5, 6, 7, 8
    x = x if "D" in layout else x[:, :, 0]
    stored = layouts.to_layout(x, layout)
    assert stored.shape == stored_shape
    assert stored.tobytes() == bytes_with(stored.size, runs)
    assert np.array_equal(layouts.from_layout(stored.ravel(), layout, x.shape), x)


def test_channels_last():
    x = np.arange(4, dtype=np.uint8).reshape(1, 2, 1, 2)
    assert layouts.to_layout(x, "NHWC").tobytes() == layouts.to_layout(x[..., None], "NDHWC").tobytes() == b"\0\2\1\3"


def test_mx_scales_in_l1_are_zz_in_pairs():
    scales = np.array([[1, 2, 3], [4, 5, 6]], np.uint8)
    assert layouts.to_layout(scales, "zZ", c0=2).tobytes() == bytes_with(64, {0: "01020405", 32: "030006"})


def test_vendor_names_differ_from_catlass_names_by_case():
    x = random_array((20, 40), "fp16")
    for name, same in {"Nz": "zN", "NZ": "zN", "fractal_nz": "zN", "Zn": "nZ", "Zz": "zZ", "Nn": "nN"}.items():
        assert layouts.to_layout(x, name).tobytes() == layouts.to_layout(x, same).tobytes()
    with pytest.raises(CubeSimError, match="ambiguous"):
        layouts.to_layout(x, "nz")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: layouts.to_layout(x, "tiled"), "layout must be one of"),
        (lambda x: layouts.to_layout(x[0], "zN"), "at least 2 axes"),
        (lambda x: layouts.to_layout(x, "NC1HWC0"), r"4 axes \(NCHW\)"),
        (lambda x: layouts.from_layout(x, "zN", (3, 5)), "takes 256 elements"),
        (lambda x: layouts.from_layout(x, "ND", (-3, 5)), "at least 0"),
        (lambda x: layouts.pack_nibbles(x), "cast it first"),
        (lambda x: layouts.pack_nibbles([8]), "-8 to 7"),
        (lambda x: layouts.unpack_nibbles(x, "int4"), "must be uint8"),
        (lambda x: layouts.unpack_nibbles(b"12", "int8"), "dtype must be int4"),
        (lambda x: layouts.unpack_nibbles(b"12", "int4", 2), "length must be at least 3"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(CubeSimError, match=message):
        call(np.ones((3, 5), np.float16))


def test_literal_nibbles():
    assert layouts.pack_nibbles(cubesim.cast([1, -6], "e2m1")).tobytes() == b"\xf2"
    assert layouts.pack_nibbles([[1, -2, -8], [7, 0, -1]]).tobytes() == b"\xe1\x08\x07\x0f"
    assert layouts.pack_nibbles([[1, -2, -8], [7, 0, -1]], axis=0).tobytes() == b"\x71\x0e\xf8"
    assert layouts.unpack_nibbles(b"\xe1\x08", "int4", 3).astype(int).tolist() == [1, -2, -8]
    assert layouts.unpack_nibbles(b"\x12", "e2m1").astype(float).tolist() == [1, 0.5]


def test_packed_fractal_int4_has_32_bytes_a_row():
    x = np.zeros((16, 128), ml_dtypes.int4)
    x[1, 2:4], x[0, 65] = (1, -1), 7
    assert layouts.pack_nibbles(layouts.to_layout(x, "zN")).tobytes() == bytes_with(1024, {33: "f1", 512: "70"})


@given(st.lists(st.sampled_from([0, 1, 2, 5, 67]), min_size=1, max_size=3), st.data())
def test_nibbles_round_trip_along_any_axis(shape, data):
    x = random_array(shape, "e1m2").T[:: data.draw(st.sampled_from([1, -1]))]
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    packed = layouts.pack_nibbles(x, axis)
    assert np.array_equal(np.moveaxis(packed & 15, axis, 0), np.moveaxis(x.view(np.uint8), axis, 0)[::2])
    assert np.array_equal(layouts.unpack_nibbles(packed, x.dtype, x.shape[axis], axis), x)
