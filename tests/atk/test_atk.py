import ctypes
import importlib.util
import inspect
import json
import sys
from types import ModuleType, SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import cubesim
from cubesim import CubeSimError, aclnn, atk, get_chip, sweep
from cubesim.cli import main
from tests.atk.case_files import attr, attrs, case, one_of_each, product, tensor, write
from tests.oracles import exact as oracle

ATTRIBUTES = ("stride", "padding", "dilation", "groups", "transposed", "output_padding", "cube_math_type")


@pytest.fixture(scope="module")
def goldens(vectors):
    """Each run of the vendor's script: its record, (x, w, bias), attributes and result."""
    stored, runs = np.load(vectors / "conv_golden.npz"), []
    for record in json.loads(str(stored["cases"])):
        dtypes = {key: record[f"{'bias' if key == 'b' else key}_dtype"] for key in "xwby"}
        *operands, y = (dtype and stored[f"{record['name']}_{key}"].view(dtype) for key, dtype in dtypes.items())
        runs.append((record, operands, {name: record[name] for name in ATTRIBUTES}, y))
    assert len(runs) == 24
    return runs


def on_device(operands, attributes, chip):
    order = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    arguments = *operands, *(attributes[name] for name in order), aclnn.Output(), attributes["cube_math_type"]
    return aclnn.run.prepare("Convolution", *arguments, chip=chip)


def order_noise(operands, attributes):
    """The most that the order of a float32 sum may change."""
    return 2.0**-20 * on_device([None if x is None else abs(x) for x in operands], attributes, "950").reference()


def test_conv_golden_reproduces_the_vendors_script(goldens):
    for record, operands, attributes, y in goldens:
        before = [None if x is None else x.tobytes() for x in operands]
        result = atk.conv_golden(*operands, **attributes)
        assert before == [None if x is None else x.tobytes() for x in operands]
        assert (result.dtype, result.shape) == (y.dtype, y.shape)
        limits = ml_dtypes.finfo(y.dtype)
        ulp = np.exp2(np.floor(np.log2(np.maximum(abs(oracle.values(y)), float(limits.tiny)))) - limits.nmant)
        tolerance = 0 if record["exact"] else ulp + order_noise(operands, attributes)
        assert (abs(oracle.values(result) - oracle.values(y)) <= tolerance).all(), record["name"]


@pytest.mark.parametrize("chip", ["910b", "950"])
def test_the_device_departs_from_the_script_exactly_where_recorded(goldens, chip):
    for record, operands, attributes, y in goldens:
        device = oracle.values(on_device(operands, attributes, get_chip(chip, accumulation="exact")).run())
        if record["exact"]:
            default = oracle.values(on_device(operands, attributes, chip).run())
            assert np.array_equal(default, oracle.values(y)) == (chip in record["same_on"]), record["name"]
        elif chip in record["same_on"]:
            script = on_device([None if x is None else x.astype(np.float32) for x in operands], attributes, chip)
            once = oracle.rounded(oracle.rounded(script.reference(), "float32"), y.dtype.name)
            assert np.array_equal(device, once), record["name"]
        else:
            assert (abs(device - oracle.values(y)) > order_noise(operands, attributes)).any(), record["name"]


def test_the_scripts_quirks():
    def one(value, dtype="f4"):
        return np.full((1, 1, 1), value, dtype)

    near = 1 + 3 * 2.0**-13
    assert atk.conv_golden(one(near), one(1), one(near)[0, 0], cube_math_type=3) == 2
    assert atk.conv_golden(one(300), one(300), cube_math_type="USE_FP16") == 90000
    assert atk.conv_golden(one(2048, "f2"), one(-1, "f2"), np.float32([2049])) == 1
    assert atk.conv_golden(one(near), one(1), np.float32(5), cube_math_type=9) == near
    assert atk.conv_golden(one(near), one(1), transposed=True, cube_math_type=3) == near
    assert atk.conv_golden(one(1, "f2"), one(1), transposed=True).dtype == np.float16
    cube = np.ones((1, 1, 1, 1, 1), "f4")
    padded = atk.conv_golden(cube, cube, padding=[1, 0, 0, 2, 3, 0])
    assert (padded.shape[2:], np.argwhere(padded)[0, 2:].tolist()) == ((4, 3, 2), [3, 0, 1])
    with pytest.raises(CubeSimError, match="w must be float16"):
        atk.conv_golden(one(1), one(1, "i1"))


def command(capsys, *words):
    status = main(["atk", *map(str, words)])
    return status, *capsys.readouterr()


@pytest.mark.parametrize("chip", ["910b", "950"])
@pytest.mark.parametrize(("name", "count"), [("Convolution", 20), ("BatchMatMul", 20), ("Lerp", 30)])
def test_the_vendors_case_files_all_run(vectors, capsys, name, count, chip):
    status, out, _ = command(capsys, vectors / "atk" / f"atk_aclnn{name}.json", "--json", "--chip", chip)
    report = json.loads(out)
    assert (status, report["cases"]) == (0, count)
    assert [result["reason"] for result in report["results"] if result["metrics"] is None] == []
    for result in report["results"]:
        limit = {"float16": 2**-10, "bfloat16": 2**-8, "float32": 2**-10 if name == "BatchMatMul" else 2**-19}
        assert result["metrics"]["finite_relative_l2"] < limit[result["dtype"]], result["name"]


def test_every_operator_runs_and_is_reported(tmp_path, capsys):
    path = write(tmp_path, one_of_each())
    outcome = sweep(atk.load_cases(path))
    shapes = [(1, 3, 3, 3), (1, 4, 3, 3), (4, 3), (4, 3), (2, 4, 3), (4, 3), (3, 2), (9,)]
    assert [result.shape for result in outcome] == shapes
    assert all(0 < result.metrics.relative_l2 < 2**-8 for result in outcome)
    status, out, _ = command(capsys, path, "--standard", "mixed")
    assert (status, out.count("pass")) == (0, 8)
    assert "8 cases: 8 ran, 0 skipped, 0 failed mixed" in out
    assert max(map(len, out.splitlines())) <= 80
    assert command(capsys, path, "--standard", "equal")[0] == 1


def test_saved_tensors_reproduce_the_case(tmp_path, capsys):
    path = write(tmp_path, one_of_each())
    assert command(capsys, path, "--id", 2, 7, "--save", tmp_path / "saved")[0] == 0
    a, b, out = (np.load(tmp_path / "saved" / "2" / f"{name}.npy") for name in ("self", "mat2", "output"))
    assert -1 <= a.min() < -0.9 and 0.9 < a.max() <= 1
    oracle.assert_same(out, cubesim.matmul(a, b))
    start, out = (np.load(tmp_path / "saved" / "7" / f"{name}.npy") for name in ("selfRef", "output"))
    oracle.assert_same(out, cubesim.lerp(start, np.float16(2), 0.25))
    assert "no case with id 99" in command(capsys, path, "--id", 99)[2]


def test_cases_with_several_outputs_and_quantised_operands(tmp_path, capsys):
    absent, ones = tensor("", [], "bool"), attrs("", 1, 1)
    window = [[part | {"name": name} for part in ones] for name in ("stride", "padding", "dilation")]
    backward = case(
        0, "ConvolutionBackward", tensor("gradOutput", [1, 3, 4, 4]), tensor("input", [1, 2, 4, 4]),
        tensor("weight", [3, 2, 3, 3]), *window, attr("transposed", False, "bool"), attr("groups", 1),
        attrs("outputMask", True, True, False), attr("cubeMathType", 0),
    )  # fmt: skip
    quantized = case(
        1, "QuantMatmulV4", tensor("x1", [4, 16], "int32"), tensor("x2", [8, 16], "int32"),
        tensor("Scale", [8], "int64", [0, 1]), absent | {"name": "Offset"}, absent | {"name": "bias"},
        attr("transposeX1", False, "bool"), attr("transposeX2", True, "bool"), attr("isNz", True, "bool"),
        tensor("out", []),
    )  # fmt: skip
    outer = case(2, "Einsum", [tensor("tensors", [3]), tensor("tensors", [5])], attr("equation", "i,j->ij", "string"))
    status, out, _ = command(capsys, write(tmp_path, [backward, quantized, outer]), "--save", tmp_path, "--json")
    assert status == 0 and all(0 < each["metrics"]["relative_l2"] < 2**-10 for each in json.loads(out)["results"])
    saved = {path.relative_to(tmp_path).as_posix(): cubesim.load(path) for path in tmp_path.glob("*/*.npy")}
    assert saved["0/gradWeight.npy"].shape == (3, 2, 3, 3) and "0/gradBias.npy" not in saved
    assert (saved["1/x1.npy"].dtype.name, saved["1/scale.npy"].dtype.name) == ("int4", "uint64")
    assert np.array_equal(saved["2/output.npy"], np.outer(saved["2/tensors.0.npy"], saved["2/tensors.1.npy"]))


def test_skipped_cases_fail_a_run_unless_allowed_and_nothing_always_does(tmp_path, capsys):
    unknown = case(0, "Sort")
    assert command(capsys, write(tmp_path, [unknown, product(1)]), "--allow-skipped")[0] == 0
    for entries in ([unknown], []):
        status, out, _ = command(capsys, write(tmp_path, entries), "--allow-skipped")
        assert status == 1 and "no case ran" in out


def test_a_skipped_case_runs_when_the_limit_is_raised(tmp_path, capsys):
    words = write(tmp_path, one_of_each()), "--results", tmp_path / "run.jsonl"
    assert "2 ran, 6 skipped" in command(capsys, *words, "--max-elements", 30)[1]
    assert "8 cases (2 from the results file): 8 ran" in command(capsys, *words)[1]
    assert "8 cases (8 from the results file): 8 ran" in command(capsys, *words)[1]
    assert "8 cases: 8 ran" in command(capsys, *words, "--chip", "950")[1]


def lerp_of(first):
    return case(4, "Lerp", first, tensor("", [2]), tensor("", [2]))


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (case(0, "[bold]Softmax", {"anything": 1}), "aclnn[bold]Softmax is not among"),
        (lerp_of(tensor("", [2], "complex64")), "complex64"),
        (lerp_of(tensor("", [2], values=["-inf", "inf"])), "is unknown"),
        (lerp_of(tensor("", [2], values={"name": "cauchy"})), "cauchy"),
        (lerp_of(tensor("", [3])), "refused with status 161002"),
        (lerp_of(tensor("", [10**6] * 3)), "limit"),
        (product(0, a=(20000, 20000), b=(20000, 1), out=(20000, 1)), "oversized: 400,020,000 elements"),
        (product(0, a=(20000, 2), b=(2, 20000), out=(20000, 20000)), "oversized: 400,080,000 elements"),
        (product(0, a=(200, 200), b=(200, 200), out=(200, 200)), "oversized: 8,000,000 products"),
        (product(0, out=(3, 4)), "out must have shape"),
    ],
)
def test_skipped_cases_are_listed_with_the_reason(tmp_path, capsys, entry, reason):
    status, out, _ = command(capsys, write(tmp_path, [entry, product(9)]), "--max-products", 10**6)
    assert status == 1
    assert reason in " ".join(out.split()) and "1 ran, 1 skipped" in out


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("text", "entry 1: expected an object with 'id'"),
        ({"id": "4"}, "entry 1: 'id' must be an integer"),
        ({"id": 4, "inputs": []}, "case 4: 'aclnn_name' is missing"),
        ({"id": 4, "aclnn_name": "Mm", "inputs": {}}, "case 4: 'inputs' must be a list"),
        (case(4, "Mm", tensor("self", [2, 2])), "case 4: 'inputs' has no entry named 'mat2'"),
        (case(4, "Lerp", tensor("", [2])), "case 4: 'inputs' has 1 entries"),
        (lerp_of(3), "case 4: inputs[0]: expected an object"),
        (lerp_of(tensor("", None)), "case 4: inputs[0]: 'shape' must be a list"),
        (lerp_of(tensor("", [2.5])), "'shape' must be an integer"),
        (lerp_of(tensor("", [2], 16)), "'dtype' must be text"),
        (lerp_of(tensor("", [2], values=[1, 2, 3])), "'range_values': a range is [low, high]"),
        (lerp_of(tensor("", [2], values=[2, 1])), "'range_values': low and high"),
        (lerp_of(tensor("", [2], values="wide")), "'range_values': expected a number"),
        (lerp_of(tensor("", [2], values=10**400)), "'range_values'"),
        (lerp_of(tensor("", [2], values={"name": "nd", "mean": 0})), "'range_values': 'std' is missing"),
        (lerp_of(attr("", 1, type="matrix")), "'type' must be one of"),
    ],
)
def test_a_malformed_file_names_the_case_and_the_key(tmp_path, capsys, entry, message):
    status, out, error = command(capsys, write(tmp_path, [product(9), entry]))
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert "cases.json" in error and message in error


def test_files_as_editors_save_them(tmp_path, capsys):
    path = write(tmp_path, [product(1)])
    clean, text = command(capsys, path), json.dumps([product(1)], indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert command(capsys, path) == clean
    for content, message in ((text[:-1], "is not JSON"), ("{}", "must hold a JSON list")):
        path.write_text(content)
        assert message in command(capsys, path)[2]


@pytest.fixture
def registered(monkeypatch):
    """The plugin's classes by name, loaded against stand-ins for ATK's modules."""
    classes = {}

    class BaseApi:
        def __init__(self, task_result):
            self.device = "cpu"

    class AclnnBaseApi:
        def __init__(self, task_result, backend):
            pass

        def init_by_input_data(self, input_data):
            return [f"C {name}" for name in input_data.kwargs if name != "format"] + ["new output"], ["new output"]

    formats = SimpleNamespace(ACL_FORMAT_NCHW="nchw")
    modules = {
        "tasks.api_execute": {"register": lambda name: lambda cls: classes.setdefault(name, cls)},
        "tasks.api_execute.base_api": {"BaseApi": BaseApi},
        "tasks.api_execute.aclnn_base_api": {"AclnnBaseApi": AclnnBaseApi},
        "tasks.backends.lib_interface.acl_wrapper": {"AclFormat": formats, "TensorPtr": lambda: "null"},
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, f"atk.{name}", ModuleType(name))
        vars(sys.modules[f"atk.{name}"]).update(contents)
    spec = importlib.util.spec_from_file_location("plugin_under_test", atk.PLUGIN)
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
    for name, cls in classes.items():
        assert f'@register("{name}")' in inspect.getsource(cls)
        assert issubclass(cls, BaseApi) != issubclass(cls, AclnnBaseApi)
    return classes


def as_atk_would_pass(entry, values):
    """The `InputDataset` of a case, holding torch tensors of these values."""
    torch = pytest.importorskip("torch")
    by_name, args, kwargs = dict(zip(aclnn.parameters(values[0]), values[1:], strict=True)), [], {}
    for position, item in enumerate(entry["inputs"]):
        name = (item[0] if isinstance(item, list) else item)["name"]
        value = by_name.get(name, "NCHW") if name else values[1 + position]
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.astype(np.float32)).to(getattr(torch, value.dtype.name))
        elif value is None or isinstance(value, aclnn.Output):
            value = torch.ones(item["shape"], dtype=torch.float16)
        kwargs.update({name: value}) if name else args.append(value)
    return SimpleNamespace(args=args, kwargs=kwargs)


GOLDENS = "golden_conv golden_conv_depthwise_2d executor_matmul executor_mm executor_batch_matmul execute_addmm"


@pytest.mark.parametrize("chip", ["910b", "950"])
def test_the_plugins_goldens_are_the_simulated_device(registered, tmp_path, monkeypatch, chip):
    monkeypatch.setenv("CUBESIM_CHIP", chip)
    cases = atk.load_cases(write(tmp_path, one_of_each()))
    for name, entry, loaded in zip([*GOLDENS.split(), "cubesim_lerp"], one_of_each(), cases, strict=False):
        values, _ = loaded.arguments()
        inputs = as_atk_would_pass(entry, values)
        result, expected = registered[name](None)(inputs, with_output=True), aclnn.run(*values, chip=chip)
        assert str(result.dtype) == f"torch.{expected.dtype}"
        oracle.assert_same(result.float().numpy(), expected)
        assert "out" not in inputs.kwargs or (inputs.kwargs["out"] == 1).all()


def test_the_plugin_orders_the_device_call(registered, tmp_path):
    cases = atk.load_cases(write(tmp_path, one_of_each()))
    convolution, addmm = (as_atk_would_pass(one_of_each()[i], cases[i].arguments()[0]) for i in (0, 5))
    call = registered["aclnn_conv"](None, None)
    (*arguments, math_type), outputs = call.init_by_input_data(convolution)
    window = ["C stride", "C padding", "C dilation", "C transposed", "C outputPadding", "C groups"]
    assert (arguments, outputs) == (["C input", "C weight", "null", *window, "new output"], ["new output"])
    assert (type(math_type), call.get_format(convolution)) == (ctypes.c_int8, "nchw")
    (*arguments, math_type), outputs = registered["execute_aclnn_addmm"](None, None).init_by_input_data(addmm)
    assert (arguments, outputs) == (["C self", "C mat1", "C mat2", "C beta", "C alpha", "C out"], ["C out"])
    assert math_type.value == 1
