import subprocess
import sys
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import cubesim
from cubesim import Apply, Case, Normal, sweep


@dataclass
class Scale:
    factor: float

    def apply(self, x):
        return x * self.factor

    __call__ = apply


def times(x, factor):
    return x * factor


def defined(source, name="f", **names):
    """As a script defines it before and after an edit."""
    namespace = {"__name__": "script", "cubesim": cubesim, "cache": cache} | names
    exec(source, namespace)
    return namespace[name]


def module_with(n):
    module = ModuleType("helpers")
    module.factor = n
    return module


FUNCTIONS = {
    "bound method": lambda n: Scale(n).apply,
    "callable": Scale,
    "closure": lambda n: lambda x: x * n,
    "default": lambda n: lambda x, factor=n: x * factor,
    "partial": lambda n: partial(times, factor=n),
    "array's method": lambda n: np.full(4, n, "f4").__mul__,
    "captured array": lambda n: partial(times, factor=np.where(np.arange(5000) == 2500, n, 0)),
    "constant": lambda n: defined(f"def f(x): return x * {n}"),
    "global": lambda n: defined("def f(x): return [x * N for _ in 'a'][0]", N=n),
    "callee": lambda n: defined(f"@cache\ndef g(): return f and {n}\ndef f(x): return x * g()"),
    "module": lambda n: defined("def f(x): return x * helpers.factor", helpers=module_with(n)),
    "class": lambda n: defined(f"class C:\n @property\n def n(s): return {n}\ndef f(x): return x * C().n"),
    "composition": lambda n: defined(f"@cubesim.operator\ndef f(x): return cubesim.vector.mul(x, {n}.0)"),
    "reference": lambda n: cubesim.operator(cubesim.vector.relu.__call__, reference=lambda x: x * n),
}


def keys(make):
    return [Case(cubesim.vector.relu, Apply(make(n), Normal(4))).key for n in (1, 2, 1)]


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_function_counts_by_all_that_it_does(kind):
    first, other, again = keys(FUNCTIONS[kind])
    assert first == again != other


def test_those_keys_are_the_same_in_another_process():
    code = "from tests.analysis.sweep.test_keys import *; print([keys(make)[0] for make in FUNCTIONS.values()])"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3], text=True)
    assert printed.strip() == str([keys(make)[0] for make in FUNCTIONS.values()])


def test_what_cannot_be_looked_into_shares_no_key():
    assert len(set(keys(lambda n: partial(times, factor=(each for each in [n]))))) == 3


def test_a_key_is_that_of_the_values_when_the_sweep_runs(tmp_path):
    factor = 1.0
    case = Case(lambda x: cubesim.vector.mul(x, factor), Normal(8, "fp16"))
    first = sweep([case], path=tmp_path / "results.jsonl")
    factor = 3.0
    second = sweep([case], path=tmp_path / "results.jsonl")
    assert second.resumed == 0 and first[0].digest != second[0].digest
