import tracemalloc

import numpy as np
import pytest

from cubesim import CubeSimError, cast, load, save
from cubesim.files import load_printed

HEADER = "[AIV Block 0] DumpTensor: desc=1, addr=0x0, data_type={}, position=UB, dump_size={}\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.txt"


@pytest.mark.parametrize("options", [{}, {"fmt": "%.4f", "header": "a, b"}, {"fmt": "%g", "delimiter": ","}])
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_what_savetxt_writes(path, options, shape):
    x = np.reshape([1.5, -2, np.inf, 0, 1024, -0.25], shape)
    np.savetxt(path, x, **options)
    assert load(path).tolist() == load(path, dtype="bf16").astype(float).tolist() == x.tolist()


def test_integers_keep_every_digit(path):
    path.write_bytes(b"\xef\xbb\xbf9007199254740993; -2.0e+00;\r\n\r\n3;\x224\x22;\r\n")
    assert load(path, dtype="int64").tolist() == [[2**53 + 1, -2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "dtype", "message"),
    [
        (b"1 2\n3\n", None, "line 2 has 1 numbers"),
        (b"1,5;2,5\n", None, "decimal commas"),
        (b"1,5\r\n-0,25\r\n3,1E-05\r\n", None, "decimal commas"),
        (b"1,,2\n3,,4\n", None, "empty field"),
        (b"# title\nx,y\n1,2\n", None, "line 2 has 'x'"),
        (b"#DIV/0!,2\n1,2\n", None, "line 1 has '#DIV/0!'"),
        (b'"1,234.5",2\n', None, "no float64 value"),
        (b"1 2.5\n", "int8", "'2.5', which is no int8 value"),
        (b"1 nan\n", "int8", "no int8 value"),
        ("1 2".encode("utf-16"), None, "UTF-8"),
        (b"\n", None, "no tensor"),
    ],
)
def test_unclear_tables_are_refused(path, text, dtype, message):
    path.write_bytes(text)
    with pytest.raises(CubeSimError, match=message):
        load(path, dtype=dtype)


def test_a_print_that_the_device_cut_short(path):
    path.write_text(HEADER.format("int16", 9) + "1,2,3,...\nWarning: the tensor data is too large.\n")
    with pytest.warns(UserWarning, match="only the first 3 values"):
        assert load(path).tolist() == [1, 2, 3]
    path.write_text(HEADER.format("int16", 9) + "1,2,3,")
    with pytest.raises(CubeSimError, match="dump_size is 9"):
        load(path)


@pytest.mark.parametrize("form", ["%.6f", "%.2f", "%g", "%.3e", "%.18e"])
@pytest.mark.parametrize("dtype", ["fp16", "fp32", "float64"])
def test_the_nearest_reading_is_the_expected_one_only_where_that_prints_the_same(path, form, dtype):
    random = np.random.default_rng(0)
    x = cast(random.standard_normal(2000) * 10.0 ** random.integers(-5, 3, 2000), dtype)
    x[:4] = 0, np.nan, np.inf, 2**-7
    np.savetxt(path, x, form)
    printed = load_printed(path, dtype=dtype)
    assert printed.nearest(x).tobytes() == x.tobytes()
    other = cast(x.astype(float) * 1.02 + 0.02, dtype)
    other[1:4] = 1, 1, np.nan
    reading = printed.nearest(other)
    assert np.isnan(reading[1]) and reading[2] == np.inf and np.isfinite(reading[3])
    assert (abs(reading[4:].astype(float) - np.loadtxt(path)[4:]) <= printed.error[4:] * 1.001 + 1e-13).all()


def test_what_save_writes_is_exact(path):
    save(path, np.float32([1.5, 2.5]))
    assert type(load_printed(path)) is np.ndarray


def test_long_texts_are_written_and_read_in_chunks(path, monkeypatch):
    monkeypatch.setattr("cubesim.files.number_text._CHUNK_BYTES", 1 << 12)
    monkeypatch.setattr("cubesim.files.dump_text._WRITTEN_AT_ONCE", 500)
    x = np.float16(np.random.default_rng(0).standard_normal((2, 20_000)))
    save(path, x[:, :9])
    load(path)  # compiles
    tracemalloc.start()
    save(path, x)
    back, peak = load(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(back, x) and peak < path.stat().st_size + x.nbytes + 200_000
