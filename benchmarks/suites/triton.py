"""Kernels like those of Triton's tutorials, simulated and on Triton's own interpreter. It needs the `triton` extra."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec

from benchmarks.harness import Row


def rows() -> Iterator[Row]:
    if find_spec("triton") is None:
        print("Triton is not installed, so its rows are left out.", file=sys.stderr)
        return
    from benchmarks.triton_kernels import races

    yield from races()
