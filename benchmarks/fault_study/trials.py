"""The outputs to judge, and the rule that says which of them differ by more than rounding."""

import csv
import importlib
import pkgutil
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

import cubesim
from benchmarks.fault_study import sets
from benchmarks.fault_study.jobs import DISTRIBUTIONS, NEW_RECIPES, RECIPES, TILINGS, Data, Job, Run

# Truncation doubles the RMS error, and a second rounding multiplies it by 1.41.
RMS_RATIO, LARGEST_RATIO = 1.8, 4
# Below this relative error, float32 sums in different orders differ by more than those ratios.
FLOOR = 2.0**-18


@dataclass(frozen=True)
class Fault:
    job: str
    name: str
    causes: frozenset[str]  # the names that would send an engineer to the right place


def _load_sets() -> Iterator[Fault]:
    for table in sorted(Path(sets.__file__).parent.glob("*/faults.csv")):
        folder = table.parent
        for module in pkgutil.iter_modules([folder]):
            importlib.import_module(f"{sets.__name__}.{folder.name}.{module.name}")
        RECIPES.update({f"{folder.name}/{name}": each for name, each in NEW_RECIPES.items()})
        NEW_RECIPES.clear()
        with table.open() as file:
            for row in csv.DictReader(file):
                yield Fault(f"{folder.name}/{row['job']}", row["fault"], frozenset(row["causes"].split()))


FAULTS = tuple(_load_sets())


def parts(output: Any) -> list[np.ndarray]:
    return [np.asarray(part) for part in (output if isinstance(output, tuple) else (output,))]


def _to_torch(x: Any) -> Any:
    if not isinstance(x, np.ndarray):
        return x
    return torch.tensor(x.astype(np.float32)).bfloat16() if x.dtype == ml_dtypes.bfloat16 else torch.tensor(x)


def _from_torch(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(_from_torch, x))
    return x.double().numpy().astype(str(x.dtype).removeprefix("torch."))


def _worse(output: np.ndarray, correct: list[np.ndarray], exact: np.ndarray) -> bool:
    finite = np.logical_and.reduce([np.isfinite(each.astype(np.float64)) for each in correct])
    if not np.isfinite(output.astype(np.float64)[finite]).all():
        return True
    errors = np.abs(np.stack([output, *correct]).astype(np.float64)[:, finite] - exact[finite])
    rms, largest, size = np.linalg.norm(errors, axis=1), errors.max(1), np.abs(exact[finite])
    return bool(
        rms[0] > max(RMS_RATIO * rms[1:].max(), FLOOR * np.linalg.norm(size))
        or largest[0] > max(LARGEST_RATIO * largest[1:].max(), FLOOR * size.max())
    )


@dataclass(frozen=True)
class Setting:
    """A job on one dtype, distribution and chip."""

    name: str
    dtype: str
    distribution: str
    chip: str
    seed: int = 0

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {self.distribution} {self.chip}"

    @cached_property
    def job(self) -> Job:
        seed = zlib.crc32(str(self).encode()) + self.seed
        return RECIPES[self.name].build(Data(self.dtype, self.distribution, self.chip, seed))

    @cached_property
    def correct(self) -> list[Any]:
        return [self.run(tiling) for tiling in TILINGS]

    @cached_property
    def reference(self) -> Any:
        return self.correct[0] if self.job.exact else self.run(Run(working=np.float64))

    def run(self, run: Run) -> Any:
        with np.errstate(all="ignore"):
            return self.job.kernel(run)

    def output(self, source: str) -> Any:
        """The output of "torch", of "tiling0" to "tiling2", or of the first tiling with the fault of that name."""
        if source == "torch":
            return _from_torch(self.job.torch(*map(_to_torch, self.job.args)))
        if source.startswith("tiling"):
            return self.correct[int(source.removeprefix("tiling"))]
        return self.run(replace(TILINGS[0], fault=source))

    def beyond_rounding(self, output: Any) -> bool:
        """Whether `output` is clearly worse than every tiling's. This uses nothing of cubesim."""
        columns = zip(parts(output), parts(self.reference), *map(parts, self.correct), strict=True)
        if self.job.exact:
            return not all(np.array_equal(np.float64(x), np.float64(exact), equal_nan=True) for x, exact, *_ in columns)
        return any(_worse(x, correct, exact) for x, exact, *correct in columns)

    def diagnose(self, output: Any) -> cubesim.Diagnosis:
        return cubesim.diagnose(self.job.wrap(output), self.job.op, *self.job.args, chip=self.chip, **self.job.options)


def settings(name: str, seed: int = 0) -> list[Setting]:
    recipe = RECIPES[name]
    return [Setting(name, *choice, seed) for choice in product(recipe.dtypes, DISTRIBUTIONS, recipe.chips)]


def correct_outputs(setting: Setting, turn: int) -> Iterator[tuple[str, Any]]:
    """The tilings take turns from setting to setting; torch runs on all."""
    for source in [f"tiling{turn % len(TILINGS)}", *(["torch"] if setting.job.torch else [])]:
        yield source, setting.output(source)


def planted(fault: Fault, choices: list[Setting]) -> Iterator[tuple[Setting, Any]]:
    """For each dtype, the fault's output on the first of the shuffled settings where it is more than rounding."""
    done = set()
    for index in np.random.default_rng(zlib.crc32(f"{fault.job} {fault.name}".encode())).permutation(len(choices)):
        setting = choices[index]
        if setting.dtype not in done and setting.beyond_rounding(output := setting.output(fault.name)):
            done.add(setting.dtype)
            yield setting, output
