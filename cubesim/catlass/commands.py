"""Generate, run, check and test."""

import fnmatch
import os
import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from cubesim.catlass.arguments import parse
from cubesim.catlass.files import check_file, read_file, read_outputs, write_files, write_outputs
from cubesim.catlass.judging import agreement, diagnosed, judge
from cubesim.catlass.problem import Data, Problem, require
from cubesim.catlass.results import Result, Suite
from cubesim.catlass.table import EXAMPLES, Example, get_example
from cubesim.errors import as_integer, invalid
from cubesim.hardware.lookup import ChipLike, get_chip

ExampleLike: TypeAlias = Example | str | int
Arguments: TypeAlias = str | Iterable[Any]
Location: TypeAlias = str | os.PathLike[str]
ListedCase: TypeAlias = tuple[Example, str]

# What an unseeded `rand()` starts from, and the seed of the two generators that fix one.
DEFAULT_SEED = 1
_FAILS_TOO = "The simulated output fails too, so suspect the files, the arguments or the rule before the device."


def examples(chip: ChipLike | None = None, pattern: str | int | None = None) -> list[Example]:
    """The examples for this chip that match `pattern`: a number, part of a name, or either with `*` and `?`.

    Several patterns may be separated by commas.
    """
    words = str("" if pattern is None else pattern).lower().replace(",", " ").split() or [""]
    for word in words:
        require(any(_matches(example, word) for example in EXAMPLES), f"there is no CATLASS example matching {word!r}")
    arch = None if chip is None else get_chip(chip).arch
    found = [
        example
        for example in EXAMPLES
        if arch in (None, get_chip(example.chip).arch) and any(_matches(example, word) for word in words)
    ]
    wanted = ("" if chip is None else f" for {get_chip(chip)}") + (f" matching {pattern!r}" if any(words) else "")
    require(found, f"there is no CATLASS example{wanted}")
    return found


def gen(
    example: ExampleLike, arguments: Arguments = (), *, dir: Location | None = None, seed: int = DEFAULT_SEED
) -> list[Path]:
    """Write the files of the example's generator under `dir`, and return their paths.

    Files that the same generator writes under other arguments are removed.
    """
    launch = Launch(example, arguments)
    problem = launch.problem
    require(problem.files, f"{launch.example.name} has no generator: its binary makes its own data, and so does `run`")
    root = Path(launch.directory(dir) or ".")
    require(root.is_dir() or not root.exists(), f"{root} is not a directory")
    data = launch.generate(seed)
    arrays = {root / file.path: data[name] for name, file in problem.files.items()}
    texts = {path.with_suffix(".txt"): array for path, array in arrays.items() if problem.text_copies}
    write_files(arrays | texts, texts, stale=[root / path for path in problem.other_paths])
    return [*arrays, *texts]


def run(
    example: ExampleLike,
    arguments: Arguments = (),
    *,
    dir: Location | None = None,
    output: Location | None = None,
    seed: int = DEFAULT_SEED,
    chip: ChipLike | None = None,
) -> Result:
    """Simulate the example's kernel and judge it by the example's own rule.

    An example with a generator reads its files under `dir`, or without one makes the same data in memory from `seed`.
    The simulated output is saved to `output`, if given.
    """
    launch = Launch(example, arguments, chip)
    directory = launch.directory(dir)
    data = launch.load(directory, seed)
    simulated = launch.simulate(data)
    if output is not None:
        own_files = [Path(directory, file.path) for file in launch.problem.files.values()] if directory else []
        write_outputs(Path(output), simulated, protected=own_files)
    return launch.result(simulated, simulated, data)


def check(
    example: ExampleLike,
    arguments: Arguments = (),
    *,
    output: Any,
    dir: Location | None = None,
    seed: int | None = None,
    chip: ChipLike | None = None,
) -> Result:
    """Judge a device's `output`, a file or an array, by the example's rule, and diagnose it.

    An example with a generator reads its files under `dir`, by default the working directory; with a `seed` and no
    `dir` it makes them again in memory.
    """
    launch = Launch(example, arguments, chip)
    outputs = read_outputs(output, launch.problem.outputs)
    data = launch.load(launch.directory(dir) or ("." if seed is None else None), DEFAULT_SEED if seed is None else seed)
    simulated = launch.simulate(data)
    result = launch.result(outputs, simulated, data)
    doubts = () if result or launch.result(simulated, simulated, data) else (_FAILS_TOO,)
    found = agreement(outputs, simulated, launch.problem.compared(data))
    diagnosis = diagnosed(launch.example.name, launch.problem, outputs, simulated, data)
    return replace(result, agreement=found, diagnosis=diagnosis, notes=result.notes + doubts)


def test(
    chip: ChipLike | None = None,
    pattern: str | int | None = None,
    *,
    progress: Callable[[Sequence[ListedCase]], Iterable[ListedCase]] = iter,
) -> Suite:
    """Run the vendor's test list, or its part for this chip and pattern. `progress` wraps the cases, as tqdm would."""
    chosen = examples(chip, pattern)
    cases = [(each, words) for each in [each for each in chosen if each.listed] or chosen for words in each.cases]
    return Suite(tuple(replace(run(*case, chip=chip), output=None, data={}) for case in progress(cases)))


test.__test__ = False  # type: ignore[attr-defined]  # pytest must not collect it from a module that imports it


def _matches(example: Example, word: str) -> bool:
    number, _, rest = word.partition("_")
    if number.isdecimal() and example.number != int(number):
        return False
    return fnmatch.fnmatchcase(example.name.lower(), f"*{rest if number.isdecimal() else word}*")


class Launch:
    """An example with its chip and arguments, checked."""

    def __init__(self, example: ExampleLike, arguments: Arguments, chip: ChipLike | None = None) -> None:
        self._start = time.perf_counter()
        self.example = example = get_example(example)
        own = get_chip(example.chip)
        self.chip = own if chip is None else get_chip(chip)
        require(self.chip.arch == own.arch, f"{example.name} is written for {own}, got chip {self.chip}")
        values, self.words = parse(example.arguments, _words(arguments), shlex.split(example.cases[0]))
        for name, limit in example.most:
            require(values[name] <= limit, f"{name} must be at most {limit} for {example.name}, got {values[name]}")
        self.problem: Problem = example.family(self.chip, **values)

    def directory(self, given: Location | None) -> Path | None:
        root = self.problem.data_root
        if given is not None and root is not None:
            require(Path(given) == Path(root), f"--data-root is {root}, but the directory is {given}")
        chosen = given if root is None else root
        return None if chosen is None else Path(chosen)

    def generate(self, seed: int) -> Data:
        return self._with_references(self.problem.draw(as_integer(seed, "seed", 0, 2**32 - 1)))

    def load(self, directory: Location | None, seed: int) -> Data:
        """All that the kernel and the rules read."""
        require(not self.problem.refusal, f"{self.example.name}: {self.problem.refusal}")
        data = self._read(Path(directory)) if directory and self.problem.files else self.generate(seed)
        return data | self.problem.truth(data)

    def simulate(self, data: Data) -> tuple[np.ndarray, ...]:
        made = self.problem.device(data)
        return made if isinstance(made, tuple) else (self.problem.to_stored(made),)

    def result(self, outputs: Sequence[np.ndarray], simulated: tuple[np.ndarray, ...], data: Data) -> Result:
        return Result(
            self.example.name,
            shlex.join(self.words),
            self.chip.name,
            self.problem.any_rule,
            *judge(self.problem, outputs, data),
            seconds=time.perf_counter() - self._start,
            output=simulated if len(simulated) > 1 else simulated[0],
            data=data,
        )

    def _read(self, root: Path) -> Data:
        files = {
            name: each for name, each in self.problem.files.items() if not each.optional or (root / each.path).exists()
        }
        for file in files.values():
            check_file(root / file.path, file)
        data = {name: read_file(root / file.path, file) for name, file in files.items()}
        return data if "golden" in data else self._with_references(data)

    def _with_references(self, data: Data) -> Data:
        # A user's files may hold NaN or overflow, which the verdict reports.
        with np.errstate(all="ignore"):
            return self.problem.references(data) | data


def _words(arguments: Arguments) -> list[str]:
    try:
        if isinstance(arguments, str):
            return shlex.split(arguments)
        return [",".join(map(str, word)) if isinstance(word, list | tuple) else str(word) for word in arguments]
    except (ValueError, TypeError) as error:
        raise invalid(f"arguments must be a command line or a list of its words, got {arguments!r}: {error}") from None
