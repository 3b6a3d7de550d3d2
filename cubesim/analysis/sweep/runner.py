"""Many seeded cases, serially or on any executor, with results that survive an interruption."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import closing, nullcontext

from cubesim.analysis.predict.variants import BASELINES
from cubesim.analysis.standards.base import as_choice
from cubesim.analysis.standards.catalog import get_standard
from cubesim.analysis.sweep.cases import Case
from cubesim.analysis.sweep.evaluation import KeyedCase
from cubesim.analysis.sweep.executors import check_executor, evaluated
from cubesim.analysis.sweep.keys import Keys
from cubesim.analysis.sweep.results import RELEASE, Result, Sweep
from cubesim.analysis.sweep.results_file import appending
from cubesim.errors import invalid


def sweep(
    cases: Iterable[Case],
    *,
    executor: Executor | None = None,
    path: str | os.PathLike[str] | None = None,
    standard: str | None = None,
    baseline: str | None = None,
    on_result: Callable[[Result], object] | None = None,
    allow_skipped: bool = False,
) -> Sweep:
    """Run each case and measure its error against float64.

    A case that its operator refuses is listed as skipped, and fails the sweep unless `allow_skipped`.
    `executor` is any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`. With `path`, results are
    appended to that file as they finish, and cases that it holds from this release are not run again. `standard` also
    judges each output as `predict` does; `baseline` is "hopper" (the default), "ampere" or "fma" for a dual standard.
    `on_result` is called once for each distinct case, those from the file first.
    """
    cases = list(cases) if isinstance(cases, Iterable) else [cases]
    for index, case in enumerate(cases):
        if not isinstance(case, Case):
            raise invalid(f"cases must hold cubesim.Case values, but item {index} is a {type(case).__name__}")
    check_executor(executor)
    standard, baseline = _checked(standard, baseline)
    keyer = Keys()
    keys = [keyer.of((keyer.of(case.description), standard, baseline)) for case in cases]
    report = on_result or _ignore

    with nullcontext(((), _ignore)) if path is None else appending(path) as (stored, append):
        usable = {result.key: result for result in stored if result.release == RELEASE}
        done = {key: usable[key] for key in keys if key in usable}
        todo = {key: case for key, case in zip(keys, cases, strict=True) if key not in done}
        resumed = sum(key in done for key in keys)
        # Keys change with the release too, so its results are told by their names.
        earlier = {(result.name, result.seed) for result in stored if result.release != RELEASE}
        outdated = sum((case.name, case.seed) in earlier for case in todo.values())
        for result in done.values():
            report(result)
        pending = [KeyedCase(key, case, standard, baseline) for key, case in todo.items()]
        with closing(evaluated(pending, executor, ". With a results file, running again resumes from here")) as results:
            for result in results:
                append(result)
                done[result.key] = result
                report(result)
    return Sweep(tuple(done[key] for key in keys), standard, resumed, outdated, allow_skipped)


def _ignore(result: Result) -> None:
    pass


def _checked(standard: str | None, baseline: str | None) -> tuple[str | None, str | None]:
    """Refuses now what would otherwise skip every case."""
    if standard is None:
        if baseline is not None:
            raise invalid("baseline needs a standard that uses it, such as standard='dual'")
        return None, None
    if str(standard).strip().lower() == "all":
        raise invalid("a sweep judges by one standard, got 'all'")
    found = get_standard(standard)
    if baseline is None:
        return found.name, "hopper" if found.uses_baseline else None
    return found.name, as_choice(baseline, "baseline", BASELINES)
