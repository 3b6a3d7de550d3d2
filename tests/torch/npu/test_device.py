"""Installing the device cannot be undone, so each test here starts a process that holds many checks."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cubesim
from cubesim.cli import main
from cubesim.torch.npu.device import install

SCRIPT = """
import multiprocessing, sys
import torch, torch_npu

def name():
    return torch.npu.get_device_name()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(sys.argv[1:], pool.apply(name))
    import triton
    from torch_npu.contrib import transfer_to_npu
    x = torch.ones(2, 2, device="cuda")
    print((x @ x.cpu().cuda()).sin().device, torch.cuda.is_available())
    triton.runtime.jit.KernelInterface()[1]
"""


def python(*words, path=""):
    paths = os.pathsep.join(filter(None, (str(path), str(Path(cubesim.__file__).parents[1]))))
    environment = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, env=environment)


def install_a_torch_npu_that_cannot_load(folder):
    (folder / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (record := folder / "torch_npu-2.13.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: torch_npu\nVersion: 2.13.0\n")
    (record / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")


def test_the_checks_pass_under_the_plugin():
    folder = Path(__file__).with_name("on_device")
    options = "-q -p cubesim.testing.plugin --cubesim=910b -p no:cacheprovider -o python_files=check_*.py"
    run = python("-m", "pytest", *options.split(), "--confcutdir", folder, folder)
    assert run.returncode == 0, run.stdout + run.stderr
    assert re.search(r"cubesim, Ascend 910B: [1-9][\d,]* operations simulated", run.stdout)
    assert " 1 skipped" in run.stdout


def test_a_script_runs_with_its_arguments_its_children_and_an_unsupported_triton(tmp_path):
    site = tmp_path / "site"
    (site / "triton" / "runtime").mkdir(parents=True)
    (site / "triton" / "__init__.py").write_text("from triton.runtime import jit\n__version__ = '2.1.0'")
    (site / "triton" / "runtime" / "jit.py").write_text("class KernelInterface: ...")
    install_a_torch_npu_that_cannot_load(site)
    (tmp_path / "script.py").write_text(SCRIPT)
    words = ["--", "--max_steps", "3", "--chip", "x"]
    run = python("-m", "cubesim", "run", "--chip", "910b4", tmp_path / "script.py", *words, path=site)
    assert run.stdout.splitlines() == [f"{words} Ascend910B4", "npu:0 True"], run.stderr
    *_, error, summary = run.stderr.splitlines()
    assert run.returncode == 1 and "cannot use 2.1.0" in error and "runpy" not in run.stderr
    assert "1 operation simulated" in summary and summary.endswith(": sin")


def test_triage_leaves_an_installed_torch_npu_unloaded(tmp_path):
    install_a_torch_npu_that_cannot_load(tmp_path)
    run = python("-m", "cubesim", "triage", tmp_path / "dump", path=tmp_path)
    assert run.returncode == 2 and "there is no file or folder" in run.stderr


def test_the_plugin_loads_nothing_heavy():
    code = "import sys, cubesim.testing.plugin; print({'torch', 'numba', 'hypothesis'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"


def test_an_untested_torch_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.raises(cubesim.CubeSimError, match=r"cannot use 2\.99\.0"):
        install()


def test_the_option_without_a_chip_says_what_is_missing():
    run = python("-m", "pytest", "-p", "cubesim.testing.plugin", "--cubesim", __file__)
    assert run.returncode == 4 and "--cubesim=910b" in run.stderr


def test_a_missing_script_is_bad_input(capsys):
    assert main(["run", "no_such_script.py"]) == 2
    assert "no file no_such_script.py" in capsys.readouterr().err
