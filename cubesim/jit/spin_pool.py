"""Spread the pieces of a kernel call over threads.

Waking a thread and passing the GIL around takes about 0.1 ms, which is most of a small convolution. So after a short
call, helpers linger in machine code for a moment, watching a mailbox, and the next call finds them ready.
"""

import os
import threading
from collections import namedtuple
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from cubesim.jit import flow
from cubesim.jit.compiler import Kernel
from cubesim.jit.loops import Inline, call, numba_kernel, pointer
from cubesim.jit.memory import Pointer
from cubesim.jit.threads import for_each, pool, scratch
from cubesim.jit.values import I32, I64, Value, intrinsic

ARGUMENTS = 14
_UNCLAIMED, _FINISHED, _COUNT, _KERNEL, _FIRST_ARGUMENT = range(5)  # the mailbox's words
_IDLE_LOOKS = 1500  # a few tenths of a millisecond

# The last parameter of a numba kernel that takes any number of words.
Arguments: Any = namedtuple("Arguments", [f"word{i}" for i in range(ARGUMENTS)])  # type: ignore[misc]
Arguments.__annotations__ = dict.fromkeys(Arguments._fields, int)


def spread(kernel: Kernel, pieces: int, threads: int, *arguments: Any, brief: bool = True) -> None:
    """Run `kernel(piece, scratch, *arguments)` for each piece, with the address of the thread's own `scratch()`.

    Ctrl-C has to wait for all of a `brief` call, and otherwise for one piece.
    """
    if len(arguments) > ARGUMENTS:
        raise TypeError(f"a kernel's pieces take at most {ARGUMENTS} arguments, got {len(arguments)}")
    if brief and (threads == 1 or pieces == 1):
        if pieces == 1:
            kernel.run(0, scratch(), *arguments)
        else:
            _in_turn.run(scratch(), pieces, kernel.address, *arguments)
    elif brief and os.name == "posix" and not (spin_pool := _spin_pool()).in_use.locked():
        spin_pool.run(kernel, pieces, min(threads, pieces), arguments)
    else:
        for_each(pieces, lambda piece: kernel.run(piece, scratch(), *arguments))


class _SpinPool:
    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self._mailbox = np.zeros(_FIRST_ARGUMENT + ARGUMENTS, np.int64)
        self._lingering: list[None] = []
        self._wanted = 0

    def run(self, kernel: Kernel, pieces: int, threads: int, arguments: tuple[Any, ...]) -> None:
        serve = _serve.run  # compiled here, so that no helper has to
        with self.in_use:
            self._wanted = threads - 1
            if (missing := self._wanted - len(self._lingering)) > 0:
                pool().submit(self._linger, missing)
            serve(self._mailbox, scratch(), pieces, kernel.address, *arguments)

    def _linger(self) -> None:
        if len(self._lingering) < self._wanted:
            self._lingering.append(None)
            try:
                with suppress(MemoryError):  # no room for its scratch memory: the others do the work
                    _serve.run(self._mailbox, scratch())
            finally:
                self._lingering.pop()


_spin_pool = cache(_SpinPool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_spin_pool.cache_clear)


@numba_kernel
def _in_turn(scratch: int, pieces: int, kernel: int, arguments: Arguments) -> None:
    for piece in range(pieces):
        call(kernel, piece, scratch, arguments)


@numba_kernel
def _serve(mailbox: int, scratch: int, pieces: int, kernel: int, arguments: Arguments) -> None:
    """The caller posts its pieces and works until all are finished. A helper posts none, and works until it is idle."""
    words = pointer(mailbox, np.int64)
    if pieces:
        words[_FINISHED], words[_COUNT], words[_KERNEL] = 0, pieces, kernel
        for i in range(ARGUMENTS):
            words[_FIRST_ARGUMENT + i] = arguments[i]
        _atomic_add(mailbox, _UNCLAIMED, pieces)
    idle_looks = 0
    while _atomic_load(mailbox, _FINISHED) < pieces if pieces else idle_looks < _IDLE_LOOKS:
        unclaimed = _atomic_load(mailbox, _UNCLAIMED)
        if unclaimed == 0:
            _yield_the_cpu()
            idle_looks += 1
        elif _compare_and_swap(mailbox, _UNCLAIMED, unclaimed, unclaimed - 1):
            # Read only now: the claim keeps this call from ending, and so the mailbox from changing.
            _call_posted(mailbox, words[_COUNT] - unclaimed, scratch)
            _atomic_add(mailbox, _FINISHED, 1)
            idle_looks = 0


@Inline
def _call_posted(mailbox: Value, piece: Value, scratch: Value) -> None:
    words = Pointer(mailbox, I64)
    flow.call(words[_KERNEL], piece, scratch, *[words[_FIRST_ARGUMENT + i] for i in range(ARGUMENTS)])


@Inline
def _atomic_load(mailbox: Value, word: Value) -> Value:
    return (Pointer(mailbox, I64) + word).load_atomic()


@Inline
def _atomic_add(mailbox: Value, word: Value, amount: Value) -> None:
    (Pointer(mailbox, I64) + word).atomic_add(amount)


@Inline
def _compare_and_swap(mailbox: Value, word: Value, expected: Value, new: Value) -> Value:
    return (Pointer(mailbox, I64) + word).compare_and_swap(expected, new)


@Inline
def _yield_the_cpu() -> None:
    intrinsic("sched_yield", I32, 1)
