"""Many seeded cases, serially or on any executor, with results that survive an interruption."""

import hashlib
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Executor, Future
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from cubesim.analysis.compare.comparison import compare
from cubesim.analysis.predict.variants import BASELINES, simulated_baseline
from cubesim.analysis.standards.base import as_choice
from cubesim.analysis.standards.catalog import get_standard
from cubesim.analysis.sweep.cases import Case, fingerprint
from cubesim.analysis.sweep.results import RELEASE, Result, Sweep
from cubesim.analysis.sweep.results_file import appending
from cubesim.errors import CubeSimError, invalid
from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.catalog import FLOAT32
from cubesim.ops.invocation import bind
from cubesim.report.metrics import measure

_TASKS_IN_FLIGHT = 256
_CASES_PER_TASK = 32
_PATIENCE_SECONDS = 3  # of silence, before asking whether the executor is still there
_TASK_SECONDS = 0.2  # a task hands back the cases it has not started by then


def sweep(
    cases: Iterable[Case],
    *,
    executor: Executor | None = None,
    path: str | os.PathLike[str] | None = None,
    standard: str | None = None,
    baseline: str | None = None,
    on_result: Callable[[Result], object] | None = None,
) -> Sweep:
    """Run each case and measure its error against float64. A case that its operator refuses is listed as skipped.

    `executor` is any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`. With `path`, results are
    appended to that file as they finish, and cases that it holds from this release are not run again. `standard` also
    judges each output as `compare` does; `baseline` is "hopper" (the default), "ampere" or "fma" for a dual standard.
    `on_result` is called once for each distinct case, those from the file first.
    """
    cases = list(cases) if isinstance(cases, Iterable) else [cases]
    for index, case in enumerate(cases):
        if not isinstance(case, Case):
            raise invalid(f"cases must hold cubesim.Case values, but item {index} is a {type(case).__name__}")
    if executor is not None and not isinstance(executor, Executor):
        hint = "; pass client.get_executor()" if hasattr(executor, "get_executor") else ""
        raise invalid(f"executor must be a concurrent.futures.Executor, got a {type(executor).__name__}{hint}")
    judge = _Judge.of(standard, baseline)
    keys = [judge.key(case) for case in cases]
    report = on_result or _ignore

    with nullcontext(((), _ignore)) if path is None else appending(path) as (stored, append):
        usable = {result.key: result for result in stored if result.release == RELEASE}
        done = {key: usable[key] for key in keys if key in usable}
        todo = {key: case for key, case in zip(keys, cases, strict=True) if key not in done}
        resumed, outdated = sum(key in done for key in keys), len(todo.keys() & {result.key for result in stored})
        for result in done.values():
            report(result)
        with closing(_spread(executor, judge, list(todo.values()))) as results:
            for result in results:
                append(result)
                done[result.key] = result
                report(result)
    return Sweep(tuple(done[key] for key in keys), judge.standard, resumed, outdated)


def _ignore(result: Result) -> None:
    pass


@dataclass(frozen=True)
class _Judge:
    """What is asked of every case. It travels to the workers."""

    standard: str | None
    baseline: str | None
    release: str = RELEASE

    @classmethod
    def of(cls, standard: str | None, baseline: str | None) -> "_Judge":
        """Refuses now what would otherwise skip every case."""
        if standard is None:
            if baseline is not None:
                raise invalid("baseline needs a standard that uses it, such as standard='dual'")
            return cls(None, None)
        if str(standard).strip().lower() == "all":
            raise invalid("a sweep judges by one standard, got 'all'")
        found = get_standard(standard)
        if baseline is None:
            return cls(found.name, "hopper" if found.needs_baseline else None)
        return cls(found.name, as_choice(baseline, "baseline", BASELINES))

    def key(self, case: Case) -> str:
        return fingerprint((case.key, self.standard, self.baseline))

    def evaluate(self, case: Case) -> Result:
        blank = Result(self.key(case), case.name, case.seed, standard=self.standard, baseline=self.baseline)
        try:
            return self._measured(case, blank)
        except CubeSimError as refusal:
            if isinstance(refusal.__context__, MemoryError):  # no fact about the case, so it must not be stored
                raise
            return replace(blank, reason=str(refusal))

    def evaluate_some(self, cases: list[Case]) -> list[Result]:
        """The results of as many of the first cases as fit a short time."""
        if self.release != RELEASE:
            raise CubeSimError(f"a worker has {RELEASE}, but the sweep was started with {self.release}")
        results, deadline = [], time.monotonic() + _TASK_SECONDS
        for case in cases:
            results.append(self.evaluate(case))
            if time.monotonic() > deadline:
                break
        return results

    def _measured(self, case: Case, blank: Result) -> Result:
        args, kwargs = case.arguments()
        call = case.op.prepare(*args, **kwargs)
        rerun = None if self.baseline is None else bind(case.op, tuple(args), kwargs)
        references = _arrays(call.reference())  # first, since an in-place operator changes its operand
        outputs = _arrays(call.run())
        baselines: list[Any] = [None] * len(outputs)
        if self.baseline is not None and rerun is not None:
            baselines = _arrays(simulated_baseline(rerun, self.baseline, references[0], call.plan.format)[1])
        digest, results = _digest(outputs), []
        for output, reference, baseline in zip(outputs, references, baselines, strict=True):
            format = format_of(output, "the output")
            if self.standard is None:
                found: dict[str, Any] = {"metrics": measure(output, reference)}
            else:
                dtype = "hf32" if call.plan.kind == "hf32" and format == FLOAT32 else None
                k = call.plan.depth or 1
                verdict = compare(output, reference, standard=self.standard, baseline=baseline, k=k, dtype=dtype)
                found = {"metrics": verdict.metrics, "passed": verdict.passed, "reason": verdict.reason}
            results.append(replace(blank, shape=output.shape, dtype=format.name, digest=digest, **found))
        return Sweep(tuple(results)).worst(1)[0]


@dataclass(frozen=True)
class _Task:
    """Unpickling it runs it.

    Dask waits for ever on a task that it cannot unpickle, as when a worker lacks cubesim. Sent as bytes to
    `pickle.loads`, the same task fails with its ImportError, and the scheduler needs no cubesim at all.
    """

    judge: _Judge
    cases: list[Case]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.judge.evaluate_some, (self.cases,)


def _arrays(result: Any) -> list[np.ndarray]:
    return [np.asarray(each) for each in (result if isinstance(result, tuple) else (result,)) if each is not None]


def _digest(outputs: list[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for output in outputs:
        digest.update(np.ascontiguousarray(bits_of(output)).data)
    return digest.hexdigest()[:16]


class _ExecutorGone(Exception):
    """Holds the error with which the executor refused new work."""


def _next_finished(executor: Executor, finished: SimpleQueue[Future[list[Result]]]) -> Future[list[Result]]:
    """Dask leaves futures unfinished for ever when its scheduler dies, but it does refuse new work."""
    refusal = None
    while True:
        try:
            return finished.get(timeout=_PATIENCE_SECONDS)
        except Empty:
            if refusal is not None:
                raise _ExecutorGone(refusal) from None
        try:
            executor.submit(int)
        except Exception as error:
            refusal = error


def _spread(executor: Executor | None, judge: _Judge, cases: list[Case]) -> Generator[Result, None, None]:
    """Results as they finish. A case that takes its worker down does not keep the others from running."""
    if executor is None:
        yield from map(judge.evaluate, cases)
        return
    waiting, suspects = deque(cases), deque[Case]()
    running: dict[Future[list[Result]], list[Case]] = {}
    finished: SimpleQueue[Future[list[Result]]] = SimpleQueue()
    lost: list[tuple[Case, BaseException]] = []
    try:
        while waiting or suspects or running:
            while (waiting or suspects) and len(running) < _TASKS_IN_FLIGHT:
                size = min(-(-len(waiting) // (_TASKS_IN_FLIGHT - len(running))), _CASES_PER_TASK)
                batch = [suspects.popleft()] if suspects else [waiting.popleft() for _ in range(size)]
                try:
                    future = executor.submit(pickle.loads, pickle.dumps(_Task(judge, batch)))
                except Exception as error:  # the executor itself is gone; what has finished is still collected
                    lost += [(case, error) for case in (*batch, *suspects, *waiting)]
                    waiting, suspects = deque(), deque()
                    break
                running[future] = batch
                future.add_done_callback(finished.put)
            if not running:
                break
            future = _next_finished(executor, finished)
            batch = running.pop(future)
            failure = CancelledError("its task was cancelled") if future.cancelled() else future.exception()
            if failure is None:
                waiting.extendleft(reversed(batch[len(future.result()) :]))
                yield from future.result()
            elif len(batch) > 1:
                suspects.extend(batch)
            else:
                lost.append((batch[0], failure))
    except _ExecutorGone as gone:
        lost += [(case, gone.args[0]) for case in chain(*running.values(), suspects, waiting)]
    finally:
        for future in reversed(running):  # newest first, so that none starts meanwhile
            future.cancel()
    if lost:
        case, cause = lost[0]
        raise CubeSimError(
            f"{len(lost):,} of {len(cases):,} cases did not finish; the first, {case.name!r}, ended in "
            f"{type(cause).__name__}: {str(cause)[:200]}. With a results file, running again resumes from here"
        ) from cause
