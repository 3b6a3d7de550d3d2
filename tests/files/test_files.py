import json
import os
import subprocess
import sys
import tracemalloc
import warnings
import zipfile
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cubesim import CubeSimError, cast, layouts, load, save
from cubesim.cli.tensors import is_random, parse_shape, read_tensor
from cubesim.files.msprobe import find_dumps, read_dump
from cubesim.formats.catalog import FORMATS

X = np.arange(24, dtype=np.float16).reshape(4, 6) / 4
LACKING = {
    "x.safetensors": ("hifloat8", "float4_e1m2", "int4"),
    "x.pt": ("hifloat8", "float4_e1m2", "int4"),
}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def write(name, content):
    with open(name, "wb") as stream:
        stream.write(content.encode() if isinstance(content, str) else content)
    return name


def content_of(name):
    with open(name, "rb") as stream:
        return stream.read()


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def sample(format, shape=(4, 6)):
    return cast(np.random.default_rng(0).standard_normal(shape[::-1]).T * 3, format)


@pytest.mark.parametrize("name", ["x.bin", "x.npy", "x.npz", "x.safetensors", "x.pt", "x.txt"])
def test_every_format_round_trips(name):
    if name == "x.pt":
        pytest.importorskip("torch")
    for x in [*map(sample, FORMATS), X > 2]:
        if (x.dtype.names or [x.dtype.name])[0] in LACKING.get(name, ()):
            with pytest.raises(CubeSimError, match=r"has no \w+ type; use .npy"):
                save(name, x)
            continue
        save(name, x)
        assert_identical(load(name, dtype=x.dtype, shape=x.shape) if name == "x.bin" else load(name), x)


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.pt", "x.bin"])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_tensors(name, shape):
    if name == "x.pt":
        pytest.importorskip("torch")
    x = np.ones(shape, ml_dtypes.bfloat16)
    save(name, x)
    assert_identical(load(name, dtype="bf16", shape=shape), x)


@pytest.mark.parametrize("layout", ["transposed", "zN", "nZ", "zZ", "nN", "NC1HWC0", "FRACTAL_Z"])
@pytest.mark.parametrize("format", ["bf16", "int4"])
def test_raw_layouts(layout, format):
    x = sample(format, (2, 3, 19, 5))
    save("x.bin", x, layout=layout)
    stored = layouts.to_layout(x, layout)
    assert content_of("x.bin") == (layouts.pack_nibbles(stored) if format == "int4" else stored).tobytes()
    assert_identical(load("x.bin", dtype=format, shape=x.shape, layout=layout), x)


def test_a_block_length_other_than_32_bytes():
    x = sample("fp32", (2, 24, 3, 5))
    save("x.bin", x, layout="NC1HWC0", c0=16)
    padded = np.pad(x, ((0, 0), (0, 8), (0, 0), (0, 0)))
    assert content_of("x.bin") == padded.reshape(2, 2, 16, 3, 5).transpose(0, 1, 3, 4, 2).tobytes()
    assert_identical(load("x.bin", dtype="fp32", shape=x.shape, layout="NC1HWC0", c0=16), x)
    assert_identical(read_tensor("x.bin:fp32:NC1HWC0:c0=16", shape=x.shape), x)
    with pytest.raises(CubeSimError, match="would fit c0 16"):
        load("x.bin", dtype="fp32", shape=x.shape, layout="NC1HWC0")


def test_a_shape_regroups_axes_but_never_passes_for_a_transpose():
    save("x.npy", X)
    for shape in ((24,), (2, 2, 6), (4, 1, 6)):
        assert_identical(load("x.npy", shape=shape), X.reshape(shape))
    assert_identical(load("x.npy", shape=(6, 4), layout="transposed"), X.T)
    for shape in ((6, 4), (1, 6, 4)):
        with pytest.raises(CubeSimError, match=r"has shape \(4, 6\)"):
            load("x.npy", shape=shape)


def test_raw_nibbles_are_packed_unless_the_size_says_otherwise():
    assert load(write("x.bin", b"\xf2\x03"), dtype="e2m1").astype(float).tolist() == [1, -6, 1.5, 0]
    assert load(write("x.bin", b"\xe1\x08\x07\x0f"), dtype="int4", shape=(2, 3)).tolist() == [[1, -2, -8], [7, 0, -1]]
    assert load(write("x.bin", b"\x02\x0f"), dtype="e2m1", shape=2).astype(float).tolist() == [1, -6]
    assert load(write("y.bin", b"\x02\xff"), dtype="int4", shape=2).tolist() == [2, -1]
    with pytest.raises(CubeSimError, match=r"one float4_e2m1fn element each or two"):
        load("x.bin", dtype="e2m1")
    with pytest.raises(CubeSimError, match=r"would fit .* shape \(4,\)"):
        load("y.bin", dtype="e2m1", shape=2)


@pytest.mark.parametrize(
    ("size", "arguments", "message"),
    [
        (96, {}, r"x.bin: raw data \(96 bytes\) does not say its type"),
        (96, {"dtype": "fp16", "shape": (4, 6)}, r"fit dtype float32 or int32; or shape \(8, 6\) or \(4, 12\)"),
        (512, {"dtype": "fp16", "shape": (4, 6)}, "layout zN or nZ"),
        (47, {"dtype": "fp16", "shape": (4, 6)}, "is it truncated"),
        (0, {"dtype": "fp16", "shape": (4, 6)}, "it is empty"),
        (48, {"dtype": "fp16", "shape": (4, 6), "c0": 16}, "c0 is for blocked layouts"),
        (47, {"dtype": "fp16"}, "not a whole number"),
        (512, {"dtype": "fp16", "layout": "zN"}, "give the logical shape"),
        (48, {"dtype": "fp16", "key": "w"}, "one tensor with no name"),
    ],
)
def test_raw_refusals_say_what_would_fit(size, arguments, message):
    with pytest.raises(CubeSimError, match=message):
        load(write("x.bin", bytes(size)), **arguments)


def test_files_that_numpy_wrote():
    for format in ("bf16", "e5m2"):
        np.save("x.npy", sample(format))
        assert_identical(load("x.npy"), sample(format))
    for format in ("e4m3", "e8m0", "e2m1", "int4"):
        np.savez_compressed("x.npz", w=sample(format), other=X)
        assert_identical(load("x.npz", key="w", dtype=format), sample(format))
        with pytest.raises(CubeSimError, match="did not record the one-byte type"):
            load("x.npz", key="w")
    np.save("x.npy", np.asfortranarray(X.astype(">f2")))
    assert_identical(load("x.npy"), X)


def test_numpy_reads_what_is_saved():
    save("x.npz", {"a": X, "b/c": sample("e5m2")})
    assert_identical(np.load("x.npz")["a"], X)
    assert_identical(np.load("x.npz")["b/c"].view(ml_dtypes.float8_e5m2), sample("e5m2"))


def test_dtype_relabels_bits_but_never_converts():
    for container in (np.uint16, np.int16):
        np.save("x.npy", sample("bf16").view(container))
        assert_identical(load("x.npy", dtype="bf16"), sample("bf16"))
    for held, asked in (("fp16", "bf16"), ("fp32", "fp16"), ("int32", "fp32")):
        save("x.npy", sample(held))
        with pytest.raises(CubeSimError, match="never converts"):
            load("x.npy", dtype=asked)


def test_keys():
    save("x.npz", {"fc.weight": X, "fc.bias": X[0]})
    with pytest.raises(CubeSimError, match=r"give a key; it holds 2 tensors: 'fc\.weight', 'fc\.bias'"):
        load("x.npz")
    with pytest.raises(CubeSimError, match=r"'fc\.wieght' is not there.*'fc\.weight'"):
        load("x.npz", key="fc.wieght")


def test_pickled_objects_are_refused(torch):
    np.save("x.npy", np.array([{}], object))
    with pytest.raises(CubeSimError, match="pickled Python objects"):
        load("x.npy")
    torch.save({"w": torch.ones(2), "extra": Fraction(1, 2)}, "x.pt")
    with pytest.raises(CubeSimError, match=r"fractions\.Fraction"):
        load("x.pt", key="w")


def test_files_that_torch_wrote(torch):
    w = torch.arange(24.0).reshape(4, 6).bfloat16()
    fp4 = torch.tensor([[0xF2]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    torch.save({"model": {"w": torch.nn.Parameter(w[1:, ::2].T)}, "step": 3, "more": [fp4]}, "model.bin")
    assert load("model.bin", key="model.w").astype(float).tolist() == w[1:, ::2].T.tolist()
    assert load("model.bin", key="more.0").astype(float).tolist() == [[1, -6]]
    save("x.pt", w)
    assert torch.equal(torch.load("x.pt"), w)


def test_safetensors_agrees_with_its_library(torch):
    library = pytest.importorskip("safetensors.torch")
    codes = torch.tensor([[0xF2, 0x38]], dtype=torch.uint8)
    types = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu, "e2m1": torch.float4_e2m1fn_x2}
    library.save_file({"u8": codes} | {k: codes.clone().view(t) for k, t in types.items()}, "x.safetensors", {"a": "b"})
    arrays = {key: load("x.safetensors", key=key) for key in types}
    assert arrays["e4m3"].astype(float).tolist() == [[-160, 1]]
    assert arrays["e2m1"].astype(float).tolist() == [[1, -6, 0, 1.5]]
    assert_identical(load("x.safetensors", key="u8", dtype="e2m1"), arrays["e2m1"])
    assert_identical(load("x.safetensors", key="u8", dtype="e8m0"), arrays["e8m0"])
    save("y.safetensors", arrays | {"transposed": X.T})
    back = library.load_file("y.safetensors")
    assert back["transposed"].tolist() == X.T.tolist()
    assert all(back[k].dtype == t and torch.equal(back[k].view(torch.uint8), codes) for k, t in types.items())


def test_atb():
    header = "$Version=1.0\n$Object.Count=1\nformat={}\ndtype=1\ndims={}\n$End=1\n"
    assert_identical(load(write("x.bin", header.format(2, "4,6").encode() + X.tobytes())), X)
    fractal = layouts.to_layout(X, "zN").tobytes()
    assert_identical(load(write("x.bin", header.format(29, "4,6").encode() + fractal)), X)
    write("x.bin", header.format(29, "1,1,16,16").encode() + fractal)
    assert_identical(load("x.bin", shape=(4, 6)), X)
    with pytest.raises(CubeSimError, match="give the logical shape"):
        load("x.bin")
    for layout in ("ND", "zN"):
        save("x.bin", sample("bf16"), form="atb", layout=layout)
        assert_identical(load("x.bin"), sample("bf16"))


LOG = """[INFO] 12:00:01 launching kernel [3]
DumpHead: AIV-0, CoreType=AIV, block dim=2
DumpTensor: desc=5, addr=0x1f00, data_type=float16, position=UB, dump_size=4
[1.500000, -0.333252,
 inf, -0.000000]
DumpTensor: desc=7, addr=12c0, data_type=DT_INT32, position=GM
[[1,2,3],
[4,5,-6]]
DumpTensor: desc=5, addr=0x1f00, data_type=half, position=UB, dump_size=3
shape is [2, 2], dumpSize is 3, data is not enough.
[[1.000000,2.000000],
[3.000000,-]]
[INFO] done, 精度 ok
"""


@pytest.mark.parametrize("text", [LOG, "\ufeff" + LOG.replace("\n", "\r\n"), "\ufeff" + LOG[LOG.index("DumpTensor") :]])
def test_dump_text_among_log_lines(text):
    write("x.log", text)
    assert_identical(load("x.log", key="5.0"), np.float16([1.5, -1 / 3, np.inf, -0.0]))
    assert_identical(load("x.log", key=7), np.int32([[1, 2, 3], [4, 5, -6]]))
    assert_identical(load("x.log", key="5.1"), np.float16([[1, 2], [3, np.nan]]))
    with pytest.raises(CubeSimError, match=r"'5\.0', '5\.1'"):
        load("x.log", key=5)


def dump(dtype, body, size=""):
    return write("x.txt", f"DumpTensor: desc=1, addr=0, data_type={dtype}, position=UB{size}\n{body}\n")


@pytest.mark.parametrize(("format", "exact_from"), [("float16", 2**-9), ("bfloat16", 2**-12)])
def test_six_decimals_restore_large_values_and_warn_of_small_ones(format, exact_from):
    x = np.arange(0x7C00, dtype=np.uint16).view(cast(0, format).dtype)
    x = x[x.astype(float) >= exact_from]
    with warnings.catch_warnings(action="error"):
        assert_identical(load(dump(format, f"[{', '.join(f'{v:f}' for v in x.astype(float))}]")), x)
    with pytest.warns(UserWarning, match="1 of 2"):
        load(dump(format, "[0.000100, 1.000000]"))


def test_missing_integers_are_left_out():
    assert load(dump("int8", "[[1,2],[3,-]]")).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("float", "[1.0, 2.0"), "without its closing bracket"),
        (("float", "[1.0, ..., 2.0]"), "line 2 has '...'"),
        (("float", "[[1.0], [1.0, 2.0]]"), "rows differ"),
        (("float", "[1.0, [2.0]]"), "mixes values and rows"),
        (("float", "[1.0]", ", dump_size=2"), "dump_size is 2"),
        (("float", "[" * 99), "nested more than"),
        (("float", "done"), "no list of values"),
        (("int8", "[128]"), "no int8 value"),
        (("complex64", "[1]"), "data_type is 'complex64'"),
    ],
)
def test_bad_dump_text(arguments, message):
    with pytest.raises(CubeSimError, match=message):
        load(dump(*arguments))


def write_msprobe_dump():
    os.makedirs("dump_tensor_data", exist_ok=True)
    np.save("dump_tensor_data/mm.0.forward.input.0.npy", X.astype(np.float32))
    tensor = {"type": "mindspore.Tensor", "dtype": "BFloat16", "shape": [4, 6]}
    call = {
        "input_args": [tensor | {"data_name": "mm.0.forward.input.0.npy"}, {"type": "int", "value": 1}],
        "input_kwargs": {"bias": tensor},
        "output": [tensor | {"data_name": "mm.0.forward.output.0.pt", "dtype": "torch.float16"}],
    }
    return write("dump.json", json.dumps({"task": "tensor", "data": {"mm.0.forward": call}}))


def test_msprobe_dump(torch):
    write_msprobe_dump()
    assert_identical(load("dump.json", key="mm.0.forward.input.0"), cast(X, "bf16"))
    assert_identical(load("dump.json", key="mm.0.forward.input.0.npy"), cast(X, "bf16"))
    with pytest.raises(CubeSimError, match="statistics mode"):
        load("dump.json", key="mm.0.forward.kwargs.bias")
    with pytest.raises(CubeSimError, match="which is not there"):
        load("dump.json", key="mm.0.forward.output.0")
    torch.save(torch.from_numpy(X), "dump_tensor_data/mm.0.forward.output.0.pt")
    assert_identical(load("dump.json", key="mm.0.forward.output.0"), X)


def test_a_real_dump_is_read_call_by_call(vectors, torch):
    (path,) = find_dumps(vectors / "msprobe_dump")
    dump = read_dump(path)
    conv = dump["Functional.conv2d.0.forward"]
    assert conv.parts["input"][3:] == [[4, 4], [0, 0], [1, 1], 1] and dump.modules[conv.name].startswith("Module.patch")
    assert dump["Functional.scaled_dot_product_attention.0.forward"].parts["kwargs"] == {"is_causal": True}
    tensors = [tensor for call in dump.values() for tensor in call.tensors().values()]
    assert {tensor.file_name for tensor in tensors} == set(os.listdir(path.parent / "dump_tensor_data"))
    for tensor in tensors:
        assert float(tensor.load().max()) == tensor.statistics["Max"]
    name = "Module.qkv.Linear.parameters_grad.0.weight"
    assert_identical(load(path, key=name), load(path.parent / "dump_tensor_data" / f"{name}.pt"))


def test_dumps_are_found_in_the_order_of_steps_and_ranks():
    folders = ["step2/rank0", "step10/rank2", "step10/rank10"]
    for folder in folders:
        os.makedirs(folder)
        write(f"{folder}/dump.json", "{}")
    assert [path.parent.as_posix() for path in find_dumps(".")] == folders


def traced_peak(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["x.bin", "x.npy", "x.npz", "x.safetensors", "x.pt"])
def test_an_array_follows_its_file_only_if_mapped(name):
    if name == "x.pt":
        pytest.importorskip("torch")
    x = np.arange(5 << 20, dtype=np.int32).reshape(5, -1)
    save(name, x)
    options = {"dtype": "int32", "shape": x.shape}
    own, mapped = load(name, **options), load(name, mmap=True, **options)
    assert traced_peak(lambda: load(name, mmap=True, **options)) < 1 << 20 and np.array_equal(mapped, x)
    with open(name, "r+b") as stream:
        stream.write(bytes(x.nbytes))
    assert not np.array_equal(mapped, x)
    os.truncate(name, 0)
    assert np.array_equal(own, x) and own.flags.writeable


@pytest.mark.parametrize("name", ["x.npz", "x.safetensors"])
def test_only_the_tensor_asked_for_is_read(name):
    save(name, {"large": np.zeros(1 << 22, np.int8), "small": X})
    assert traced_peak(lambda: load(name, key="small")) < 1 << 20


@pytest.mark.parametrize("name", ["x.bin", "x.npy", "x.npz", "x.safetensors", "x.pt", "x.txt"])
@pytest.mark.parametrize("size", [3000, 300_000])
def test_a_full_disk_raises_and_keeps_the_old_file(name, size):
    resource = pytest.importorskip("resource")
    if name == "x.pt":
        pytest.importorskip("torch")
    save(name, X)
    before, limits = content_of(name), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            save(name, np.ones(size, np.float16))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(), content_of(name)) == ([name], before)


@pytest.mark.parametrize("name", ["x.bin", "x.npy", "x.safetensors", "x.pt", "x.txt", "dump.json"])
def test_a_git_lfs_pointer_is_named(name):
    write(name, f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 99\n")
    with pytest.raises(CubeSimError, match="git lfs pull"):
        load(name, dtype="uint8")


def test_eight_nibbles_to_an_int32():
    save("x.npy", np.uint32([[0xFEDCBA98, 0x10], [0x76543210, 0]]).view(np.int32))
    rows = [[-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, *[0] * 6], [*range(8), *[0] * 8]]
    assert load("x.npy", dtype="int4").tolist() == load("x.npy", dtype="int4", shape=(2, 16)).tolist() == rows
    with pytest.raises(CubeSimError, match="would fit shape"):
        load("x.npy", dtype="int4", shape=(2, 2))
    save("x.npy", np.int32([[-3, 7]]))
    with pytest.raises(CubeSimError, match="each or eight"):
        load("x.npy", dtype="int4")


def test_atb_types_and_stubs():
    for x in (*map(sample, ("uint8", "uint64", "int16", "e4m3", "e5m2", "e8m0", "hifloat8")), X):
        save("first.bin", x, form="atb")
        assert_identical(load("first.bin"), x)
    write("again.bin", "$Version=1.0\n$Object.Count=0\nformat=2\ndtype=1\ndims=4,6\ndata=first.bin\n$End=1\n")
    assert_identical(load("again.bin"), X)
    os.remove("first.bin")
    with pytest.raises(CubeSimError, match=r"stub for the same tensor in 'first\.bin'"):
        load("again.bin")


def test_sizes_in_headers_are_checked_against_the_file():
    with open("x.npy", "wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f8", "fortran_order": False, "shape": (1 << 33,)})
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("x.npy")
    write("x.safetensors", (1 << 40).to_bytes(8, "little") + b"{}")
    write("x.bin", "format=2\ndtype=0\ndims=65536,65536\n$End=1\n")
    for name in ("x.npy", "x.npz", "x.safetensors", "x.bin"):
        with pytest.raises(CubeSimError, match="truncated or corrupt"):
            load(name)


def intact_file(kind):
    """The name and key of a small file of this kind."""
    if kind == "json":
        return write_msprobe_dump(), "mm.0.forward.input.0"
    if kind == "log":
        return write("x.log", LOG[: LOG.index("-6]]") + 4]), 7
    if kind == "deflated":
        np.savez_compressed("x.npz", w=X)
        return "x.npz", None
    if kind == "pt":
        pytest.importorskip("torch")
    name = "x.bin" if kind == "atb" else f"x.{kind}"
    save(name, X, form=kind)
    return name, None


KINDS = ["npy", "npz", "deflated", "safetensors", "pt", "atb", "log", "json"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_truncation_is_refused(kind):
    name, key = intact_file(kind)
    for length in reversed(range(os.path.getsize(name))):
        os.truncate(name, length)
        with pytest.raises(CubeSimError, match=f"^{name}: "):
            load(name, key=key)


@pytest.mark.parametrize("kind", KINDS)
def test_corruption_gives_an_array_or_one_clear_line_in_bounded_memory(kind):
    name, key = intact_file(kind)
    intact = content_of(name)
    load(name, key=key)
    patches = st.binary(max_size=4) | st.sampled_from(
        [b"\xff" * 4, b"\xff" * 8, b"9" * 11, b"-", b"[", b"]", b'"', b"0"]
    )

    def attempt():
        try:
            assert load(name, key=key).nbytes <= 1 << 20
        except CubeSimError as error:
            assert str(error).startswith(f"{name}: ") and len(str(error)) < 700 and "\n" not in str(error)

    @settings(max_examples=3 * settings().max_examples)
    @given(st.lists(st.tuples(st.integers(0, len(intact)), patches, st.booleans()), min_size=1, max_size=3))
    def check(edits):
        content = bytearray(intact)
        for at, patch, inserts in edits:
            content[at : at if inserts else at + len(patch)] = patch
        write(name, content)
        assert traced_peak(attempt) < 1 << 25

    check()


def test_a_refused_save_keeps_the_old_file():
    save("x.safetensors", X)
    with pytest.raises(CubeSimError, match="no hifloat8"):
        save("x.safetensors", {"a": X, "b": cast(X, "hifloat8")})
    assert os.listdir() == ["x.safetensors"]
    assert_identical(load("x.safetensors"), X)


def test_unknown_suffixes_and_folders_are_refused():
    with pytest.raises(CubeSimError, match="give a form"):
        load(write("x.xls", "1,2\n"), dtype="fp16")
    assert load("x.xls", dtype="uint8", form="raw").tobytes() == b"1,2\n"
    with pytest.raises(CubeSimError, match="not a regular file"):
        load(".")


def test_only_pt_files_need_torch():
    save("x.safetensors", X)
    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("x/data.pkl", "")
    script = "import sys, cubesim; sys.modules.update(torch=None, safetensors=None)\n"
    script += "cubesim.load('x.safetensors'); cubesim.load('x.pt')"
    assert "pip install torch" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_shape_arguments_give_seeded_data():
    assert parse_shape("8x64") == parse_shape("8,64") == parse_shape("(8, 64)") == parse_shape("8×64") == (8, 64)
    assert_identical(read_tensor("3x4", seed=(1, 2)), np.random.default_rng((1, 2)).standard_normal((3, 4), np.float32))
    assert_identical(read_tensor("3x4:bf16", dtype="fp16"), cast(read_tensor("3x4"), "bf16"))
    assert set(read_tensor("999", dtype="int4").tolist()) == set(range(-8, 8))
    assert is_random("64") and not is_random(write("64", b""))


def test_file_arguments_and_their_fallbacks():
    save("a:b.bin", X, layout="zN")
    for text in ("a:b.bin:fp16:4x6:zN", "a:b.bin:layout=zN:shape=4,6:half"):
        assert_identical(read_tensor(text, dtype="fp32", shape=(1,)), X)
    assert_identical(read_tensor("a:b.bin:zN", dtype="fp16", shape=(4, 6)), X)
    save("x.npz", {"w": X, "flat": X.ravel(), "bits": sample("bf16").view(np.uint16), "int": sample("int32")})
    assert_identical(read_tensor("x.npz:w", dtype="bf16", shape=(6, 4)), X)
    assert_identical(read_tensor("x.npz:flat", shape=(4, 6)), X)
    save("x.npy", X, layout="zN")
    assert_identical(read_tensor("x.npy:zN", shape=(4, 6)), X)
    assert_identical(read_tensor("x.npz:bits", dtype="bf16"), sample("bf16"))
    assert_identical(read_tensor("x.npz:int", dtype="fp32"), sample("int32"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8x", "neither a file nor a shape"),
        ("absent.npy:fp16", "'absent.npy' is neither"),
        ("99999x99999x99999", "limit"),
        ("4x4:fp17", "none of cubesim's formats"),
        ("x.bin", "as in x.bin:DTYPE:SHAPE:LAYOUT"),
        ("x.bin:fp16:bf16", "dtype is given twice"),
        ("x.bin:fp17", "'fp17'"),
        ("x.bin:fp16:4x6:zN:c0=two", "c0 must be an integer"),
    ],
)
def test_bad_tensor_arguments(text, message):
    save("x.bin", X)
    with pytest.raises(CubeSimError, match=message):
        read_tensor(text)
