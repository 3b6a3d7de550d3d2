"""Cases spread over an executor whose workers, or whose scheduler, may die."""

import pickle
import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import CancelledError, Executor, Future
from dataclasses import dataclass
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from cubesim.analysis.sweep.results import RELEASE
from cubesim.errors import CubeSimError, invalid
from cubesim.formats.blocks import ceil_div

_TASKS_IN_FLIGHT = 256
_CASES_PER_TASK = 32
_PATIENCE_SECONDS = 3  # of silence, before asking whether the executor is still there
_TASK_SECONDS = 0.2  # a task hands back the cases it has not started by then


class Job(Protocol):
    """A sweep's case, or a call of a dump."""

    @property
    def name(self) -> str: ...

    def evaluate(self) -> Any: ...


@dataclass(frozen=True)
class _Task:
    """Unpickling it runs it.

    Dask waits for ever on a task that it cannot unpickle, as when a worker lacks cubesim. Sent as bytes to
    `pickle.loads`, the same task fails with its ImportError, and the scheduler needs no cubesim at all.
    """

    cases: list[Job]

    def __reduce__(self) -> tuple[Any, ...]:
        return _evaluate_some, (self.cases, RELEASE)


def _evaluate_some(cases: list[Job], release: str) -> list[Any]:
    """The results of as many of the first cases as fit a short time."""
    if release != RELEASE:
        raise CubeSimError(f"a worker has {RELEASE}, but the work was started with {release}")
    results, deadline = [], time.monotonic() + _TASK_SECONDS
    for case in cases:
        results.append(case.evaluate())
        if time.monotonic() > deadline:
            break
    return results


class _ExecutorGone(Exception):
    """Holds the error with which the executor refused new work."""


def _next_finished(executor: Executor, finished: SimpleQueue[Future[list[Any]]]) -> Future[list[Any]]:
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


def check_executor(executor: Any) -> None:
    if executor is not None and not isinstance(executor, Executor):
        hint = "; pass client.get_executor()" if hasattr(executor, "get_executor") else ""
        raise invalid(f"executor must be a concurrent.futures.Executor, got a {type(executor).__name__}{hint}")


def evaluated(jobs: Sequence[Job], executor: Executor | None, advice: str = "") -> Generator[Any, None, None]:
    """`advice` ends the error that is raised if the executor loses some."""
    return _spread(executor, jobs, advice) if executor else (job.evaluate() for job in jobs)


def _spread(executor: Executor, cases: Sequence[Job], advice: str) -> Generator[Any, None, None]:
    """Results as they finish. A case that takes its worker down does not keep the others from running."""
    from numba import cloudpickle  # sends lambdas, closures and a script's own functions by value

    waiting, suspects = deque(cases), deque[Job]()
    running: dict[Future[list[Any]], list[Job]] = {}
    finished: SimpleQueue[Future[list[Any]]] = SimpleQueue()
    lost: list[tuple[Job, BaseException]] = []
    try:
        while waiting or suspects or running:
            while (waiting or suspects) and len(running) < _TASKS_IN_FLIGHT:
                size = min(ceil_div(len(waiting), _TASKS_IN_FLIGHT - len(running)), _CASES_PER_TASK)
                batch = [suspects.popleft()] if suspects else [waiting.popleft() for _ in range(size)]
                try:
                    future = executor.submit(pickle.loads, cloudpickle.dumps(_Task(batch)))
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
        first, cause = lost[0]
        raise CubeSimError(
            f"{len(lost):,} of {len(cases):,} cases did not finish; the first, {first.name!r}, ended in "
            f"{type(cause).__name__}: {str(cause)[:200]}{advice}"
        ) from cause
