"""Spread independent pieces of work over threads."""

import _thread
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue

import numpy as np

from cubesim.errors import CubeSimError

SCRATCH_BYTES = 8 << 20
_MAX_THREADS = 1024
_HUGE_PAGE = 2 << 20


class _Running(threading.local):
    # Set while the thread runs pieces, so that work nested in a piece stays on it and stops with it.
    stop: list[bool] | None = None
    scratch: np.ndarray | None = None


_running = _Running()


def thread_count() -> int:
    """`CUBESIM_NUM_THREADS`, or else the number of CPUs that this process may use."""
    if _running.stop is not None:
        return 1
    setting = os.environ.get("CUBESIM_NUM_THREADS", "").strip()
    if not setting:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not setting.isdecimal() or not 1 <= int(setting) <= _MAX_THREADS:
        raise CubeSimError(f"CUBESIM_NUM_THREADS must be a whole number from 1 to {_MAX_THREADS}, got {setting!r}")
    return int(setting)


def abandoned() -> bool:
    """Whether another piece has failed or was interrupted, so that a long piece may stop early."""
    return bool(_running.stop)


def scratch(size: int = SCRATCH_BYTES) -> np.ndarray:
    """Working memory. Each thread keeps `SCRATCH_BYTES` of it, since fresh pages cost more than a small product."""
    if size > SCRATCH_BYTES:
        return _on_huge_pages(size)
    if _running.scratch is None:
        _running.scratch = _on_huge_pages(SCRATCH_BYTES)
    return _running.scratch


def _on_huge_pages(size: int) -> np.ndarray:
    memory = np.empty(size + _HUGE_PAGE, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :]


class _Pool:
    """Helper threads. Unlike a `ThreadPoolExecutor`, it takes no lock that Ctrl-C could leave held."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._size = 0

    def submit(self, job: Callable[[], object], copies: int) -> None:
        """Offer a job to this many helpers. They may come late or never, so the caller must not count on them."""
        with suppress(RuntimeError):  # the interpreter is shutting down, or has no thread to give
            while self._size < 2 * copies:  # as many again may be lingering in the spin pool
                _thread.start_new_thread(self._serve, ())
                self._size += 1
        for _ in range(min(copies, self._size, _MAX_THREADS - self._jobs.qsize())):
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


pool = cache(_Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)


def for_each(count: int, piece: Callable[[int], object]) -> None:
    """Run `piece(0)` to `piece(count - 1)` in any order. Ctrl-C takes effect between pieces, so keep them short."""
    helpers = min(thread_count(), count) - 1 if count > 1 else 0
    if not helpers:
        for index in range(count):
            if abandoned():
                return
            piece(index)
        return

    indices = iter(range(count))
    stop: list[bool] = []
    errors: list[BaseException] = []
    working: list[bool] = []
    left: SimpleQueue[bool] = SimpleQueue()

    def drain() -> None:
        _running.stop = stop
        try:
            for index in indices:
                if stop:
                    return
                piece(index)
        finally:
            _running.stop = None

    def assist() -> None:
        # A helper signs in by itself, since it may come late or never.
        working.append(True)
        try:
            drain()
        except BaseException as error:
            errors.append(error)
            stop.append(True)
        finally:
            working.pop()
            left.put(True)

    def wait() -> None:
        while working:  # no lock is taken here, since Ctrl-C could leave it held
            left.get()

    try:
        pool().submit(assist, helpers)
        drain()
        wait()
    finally:
        stop.append(True)
        # Helpers must not go on writing into arrays that the caller frees, even after a second Ctrl-C.
        while working:
            with suppress(KeyboardInterrupt):
                wait()
        piece = bool  # a job that is still queued must not keep the caller's arrays alive
    if errors:
        raise errors[0]
