"""The files that the vendor's own generators wrote."""

import hashlib
import json

import numpy as np
import pytest

from cubesim import catlass
from cubesim.catlass.families.mx import generator_quantize
from cubesim.formats.catalog import get_format
from cubesim.formats.mx import MXArray
from tests.catlass.cases import WITH_FILES
from tests.oracles import exact as oracle

SEEDED = (19, 32, 38, 41, 49, 57)


class Folder:
    def __init__(self, vectors, number):
        self.path = vectors / "catlass" / catlass.get_example(number).name
        self.case = json.loads((self.path / "case.json").read_text())
        self.arguments, self.files = self.case["args"], self.case["files"]

    def read(self, name, root=None):
        file = self.files[name]
        return np.fromfile((root or self.path) / name, get_format(file["dtype"]).dtype).reshape(file["shape"])


def recomputed(number, folder):
    """The problem, the vendor's data, and the references that cubesim makes from the vendor's inputs."""
    problem = catlass.commands.Launch(number, folder.arguments).problem
    data = catlass.run(number, folder.arguments, dir=folder.path).data
    return problem, data, problem.references(data)


def test_every_folder_is_tested(vectors):
    assert sorted(int(path.name[:2]) for path in (vectors / "catlass").iterdir()) == list(WITH_FILES)


@pytest.mark.parametrize("number", WITH_FILES)
def test_gen_writes_the_same_files(vectors, tmp_path, number):
    folder = Folder(vectors, number)
    catlass.gen(number, folder.arguments, dir=tmp_path, seed=folder.case["seed"])
    sizes = {path.relative_to(tmp_path).as_posix(): path.stat().st_size for path in tmp_path.rglob("*.*")}
    assert sizes == {name: file["bytes"] for name, file in folder.files.items()}
    for file in catlass.commands.Launch(number, folder.arguments).problem.files.values():
        assert (file.format.name, list(file.shape)) == tuple(folder.files[file.path][key] for key in ("dtype", "shape"))
    for name, file in folder.files.items():
        if number in SEEDED and file["role"].startswith("input"):
            assert (tmp_path / name).read_bytes() == (folder.path / name).read_bytes(), name
        elif file["dtype"] != "uint8" and np.prod(file["shape"]) > 500:
            ours, theirs = (oracle.values(folder.read(name, root)) for root in (tmp_path, None))
            assert np.abs(ours).mean() == pytest.approx(np.abs(theirs).mean(), rel=0.25), name


@pytest.mark.parametrize("number", WITH_FILES)
def test_run_passes_on_the_vendors_files(vectors, number):
    folder = Folder(vectors, number)
    result = catlass.run(number, folder.arguments, dir=folder.path)
    assert result.passed
    expected = folder.case.get("specified_device_pipeline", {})
    if "worst_error_over_tolerance" in expected:
        assert result.margin == pytest.approx(expected["worst_error_over_tolerance"], abs=0.001)
    if "ratios_mare_mere_rmse" in expected:
        ratios = [check.value for check in result.judgements[0].checks]
        assert ratios == pytest.approx(expected["ratios_mare_mere_rmse"], abs=0.01)
    if "output_equals" in expected:
        assert result.output.tobytes() == (folder.path / expected["output_equals"]).read_bytes()
    if "output_bf16_sha256" in expected:
        assert hashlib.sha256(result.output.tobytes()).hexdigest() == expected["output_bf16_sha256"]


@pytest.mark.parametrize("number", [19, 24, 29, 32, 38, 41, 49, 57, 62])
def test_goldens_agree(vectors, number):
    folder = Folder(vectors, number)
    problem, data, references = recomputed(number, folder)
    for name, ours in references.items():
        stated = folder.case.get("golden_recomputed_from_inputs", {}).get(problem.files[name].path, {})
        atol = 2**-12 if number == 49 else stated.get("atol", 0)
        if (number, name) == (62, "golden"):
            distance = np.abs(ours.view(np.uint8).astype(int) - data[name].view(np.uint8))
            assert distance.max() <= 1 and distance.mean() <= 1e-4
        else:
            np.testing.assert_allclose(oracle.values(ours), oracle.values(data[name]), stated.get("rtol", 0), atol)


def mx_operands(folder, data):
    *_, m, n, k = (int(word) for word in folder.arguments[: 4 if len(folder.arguments) == 7 else 3])
    types = ["e4m3" if data[name].dtype != np.uint8 else "e2m1" for name in "ab"]
    a = MXArray.from_bytes(data["a"], data["a_scale"], types[0], (m, k))
    if data["b"].ndim == 3:
        return a, MXArray.from_bytes(data["b"][0], data["b_scale"][0], types[1], (k, n), axis=0).T
    return a, MXArray.from_bytes(data["b"], data["b_scale"], types[1], (n, k))


@pytest.mark.parametrize("number", [53, 54, 55, 59])
def test_mx_goldens_and_quantiser_agree(vectors, number):
    folder = Folder(vectors, number)
    _, data, references = recomputed(number, folder)
    a, b = mx_operands(folder, data)
    bound = 2**-21 * (np.abs(a.dequantize("float64")) @ np.abs(b.dequantize("float64")).T)
    for name, ours in references.items():
        assert (np.abs(ours - data[name]) <= bound).all(), name
    for operand in (a, b):
        again = generator_quantize(operand.dequantize(), operand.format)
        assert again.packed().tobytes() == operand.packed().tobytes()
        assert again.scales.tobytes() == operand.scales.tobytes()


@pytest.mark.parametrize(
    ("number", "sources"),
    [(53, [(10, -5), (10, -5)]), (54, [(1, 0), (1, 0)]), (55, [(1, 0), (1, 0)]), (59, [(10, 0), (1, 0)])],
)
def test_mx_files_are_identical_given_pytorchs_draws(vectors, tmp_path, monkeypatch, number, sources):
    torch = pytest.importorskip("torch")
    folder, generator = Folder(vectors, number), torch.Generator().manual_seed(number)
    asked = []

    def normal(rng, format, *shape, scale, shift):
        asked.append((scale, shift))
        return (torch.randn(shape, generator=generator) * scale + shift).numpy()

    monkeypatch.setattr(catlass.host, "normal", normal)
    catlass.gen(number, folder.arguments, dir=tmp_path)
    assert asked == sources
    for name, file in folder.files.items():
        if file["role"].startswith("input"):
            assert (tmp_path / name).read_bytes() == (folder.path / name).read_bytes(), name
