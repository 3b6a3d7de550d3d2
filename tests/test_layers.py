"""Imports go one way, and the core needs no extra."""

import ast
import subprocess
import sys
from pathlib import Path

import cubesim

LAYERS = [
    {"errors", "atomic", "version"},
    {"json_fields"},
    {"jit"},
    {"formats"},
    {"hardware"},
    {"engine"},
    {"ops"},
    {"layouts", "reference", "schedules", "vector"},
    {"files", "report"},
    {"analysis"},
    {"probe"},
    {"aclnn", "numba", "torch", "triton"},
    {"atk", "catlass", "testing"},
    {"cli"},
    {"__init__", "__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
PACKAGE = Path(cubesim.__file__).parent


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                top, *rest = f"{prefix}{alias.name}".split(".")
                if top == "cubesim":
                    yield rest[0] if rest and rest[0] in HEIGHT else "__init__"


def test_a_layer_imports_only_from_those_below_it():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {part}"
        for path in PACKAGE.rglob("*.py")
        for own in [path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for part in imported_parts(path)
        if part != own and HEIGHT[part] >= HEIGHT[own]
    ]
    assert not upward


def test_the_public_names_load_no_extra():
    extras = "{'torch', 'hypothesis', 'matplotlib', 'dask', 'distributed', 'safetensors'}"
    code = f"import sys; from cubesim import *; print(sorted({extras} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
