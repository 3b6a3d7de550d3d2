"""Sums, counts and maxima of a formula over arrays, in one threaded pass with no temporary of their size.

The order of summation depends on the shape alone, so totals have the same bits for any strides, thread count or CPU.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.catalog import Format
from cubesim.formats.codec import decode, storage_type
from cubesim.jit.compiler import Kernel
from cubesim.jit.flow import Variable, loop, when
from cubesim.jit.memory import Pointer, local_array
from cubesim.jit.threads import for_each
from cubesim.jit.values import BOOL, F64, I64, Value, constant, maximum, vector, where

Terms: TypeAlias = dict[str, Value]
Formula: TypeAlias = Callable[..., Terms]
Block: TypeAlias = tuple[slice, ...]

SCORE = "max_score"
_BLOCK_ELEMENTS = 1 << 18
_LANES = 8  # on every CPU, since it fixes the order of summation


def blocks(shape: tuple[int, ...], limit: int = _BLOCK_ELEMENTS) -> Iterator[Block]:
    """Slices of the leading axes that cover `shape` in C order, each of at most `limit` elements."""
    if math.prod(shape) <= limit:
        yield ()
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    step = limit // math.prod(shape[axis + 1 :])
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        yield (*(slice(index, index + 1) for index in outer), slice(start, start + step))


class Totals(dict[str, Any]):
    """Each term of a formula, reduced; and "count", the number of elements."""

    def __init__(self, pass_: "_Pass") -> None:
        self._pass = pass_
        self._blocks = list(blocks(pass_.shape))
        self._lanes = lanes = np.empty((len(self._blocks), len(pass_.counts), _LANES))
        for_each(len(self._blocks), lambda index: pass_.run(self._blocks[index], lanes[index]))
        sums = maxima = lanes[0].tolist()
        if len(lanes) > 1:
            with np.errstate(all="ignore"):
                sums, maxima = lanes.sum(0).tolist(), lanes.max(0).tolist()
        for (name, is_count), (a, b, c, d, e, f, g, h), most in zip(pass_.counts.items(), sums, maxima, strict=True):
            total = ((a + b) + (c + d)) + ((e + f) + (g + h))
            self[name] = int(total) if is_count else max(most) if name.startswith("max") else total

    def worst(self, count: int) -> list[tuple[int, ...]]:
        """The indices of the highest scores above 0: highest first, then in C order."""
        maxima = self._lanes[:, list(self._pass.counts).index(SCORE)].max(1)
        found = []
        for number in np.argsort(-maxima, kind="stable")[: min(count, np.count_nonzero(maxima))]:
            block = self._blocks[number]
            scores = self._pass.scores(block)
            origin = [axis.start for axis in block] + [0] * (scores.ndim - len(block))
            for _ in range(count):
                index = np.unravel_index(scores.argmax(), scores.shape)
                if scores[index] > 0:
                    found.append(
                        (-scores[index], tuple(int(i + start) for i, start in zip(index, origin, strict=True)))
                    )
                scores[index] = 0
        return [index for _, index in sorted(found)[:count]]


def scan(
    formula: Formula,
    arrays: Sequence[np.ndarray],
    *settings: Hashable,
    where: np.ndarray | None = None,
    **parameters: float,
) -> Totals:
    """Reduce the terms of `formula(*settings, *arrays, **parameters)` over arrays of one shape, or `where` true.

    The formula gets float64 vectors and returns a vector by name. Booleans are counted; names that start with "max"
    take the maximum, from 0 and ignoring NaN; the rest are summed. It is compiled once per settings and dtypes, so it
    must be a module-level function. A term named "max_score" ranks the elements for `Totals.worst`.
    """
    return Totals(_Pass(formula, arrays, settings, where, parameters))


def scores(formula: Formula, arrays: Sequence[np.ndarray], *settings: Hashable, **parameters: float) -> np.ndarray:
    """The formula's "max_score" for every element, with NaN as 0."""
    return _Pass(formula, arrays, settings, None, parameters).scores(())


class _Pass:
    def __init__(
        self,
        formula: Formula,
        arrays: Sequence[np.ndarray],
        settings: tuple[Hashable, ...],
        mask: np.ndarray | None,
        parameters: dict[str, float],
    ) -> None:
        self.shape = arrays[0].shape
        if any(x.shape != self.shape for x in arrays):
            raise ValueError(f"cannot scan shapes {[x.shape for x in arrays]} together")
        if mask is not None:
            arrays = [*arrays, np.broadcast_to(mask.view(np.uint8), self.shape)]
        formats = tuple([format_of(x, "an array") for x in arrays])
        self._kernel, self.counts = _compile(formula, settings, formats, mask is not None, tuple(parameters))
        self._arrays = [bits_of(x) for x in arrays]
        self._parameters = np.array(list(parameters.values()), np.float64)

    def run(self, block: Block, lanes: np.ndarray, scores_address: int = 0) -> None:
        parts = [np.ascontiguousarray(x[block]) for x in self._arrays]
        self._kernel.run(parts[0].size, scores_address, *[x.ctypes.data for x in (lanes, self._parameters, *parts)])

    def scores(self, block: Block) -> np.ndarray:
        out = np.empty(self._arrays[0][block].shape)
        self.run(block, np.empty((len(self.counts), _LANES)), out.ctypes.data)
        return out


@cache
def _compile(
    formula: Formula, settings: tuple[Hashable, ...], formats: tuple[Format, ...], masked: bool, names: tuple[str, ...]
) -> tuple[Kernel, dict[str, bool]]:
    """The kernel, and for each term whether it is a count."""
    counts: dict[str, bool] = {}

    def body(size: Value, scores: Value, totals: Value, numbers: Value, *addresses: Value) -> None:
        parameters = {name: Pointer(numbers, F64)[index].splat(_LANES) for index, name in enumerate(names)}
        zero = constant(0, F64, _LANES)
        # A trial on zeros names the accumulators, and is dropped as dead code.
        trial = {"count": zero == 0} | formula(*settings, *[zero] * (len(formats) - masked), **parameters)
        counts.update({name: term.type == BOOL for name, term in trial.items()})
        accumulators = {name: Variable(zero) for name in trial}

        whole = size - size % _LANES
        sources = [Pointer(address, storage_type(format)) for address, format in zip(addresses, formats, strict=True)]
        tails = [_padded_copy(source + whole, size - whole) for source in sources]
        for start in loop(0, size, _LANES):
            values = [
                decode(
                    Pointer(where(start < whole, (source + start).address, tail.address), source.type).load(_LANES),
                    format,
                ).to(F64)
                for source, tail, format in zip(sources, tails, formats, strict=True)
            ]
            inside = valid = vector(range(_LANES), I64) < size - start
            if masked:
                valid &= values.pop() != 0
            terms = {"count": valid} | formula(*settings, *values, **parameters)
            for name, term in terms.items():
                total = accumulators[name]
                if counts[name]:
                    total.value = where(valid & term, total.value + 1, total.value)
                else:
                    joined = maximum(term, total.value) if name.startswith("max") else total.value + term
                    total.value = where(valid, joined, total.value)
            if SCORE in terms:
                with when(scores != 0, likely=False):
                    (Pointer(scores, F64) + start).store(where(valid, maximum(terms[SCORE], 0), 0), inside)
        for index, total in enumerate(accumulators.values()):
            (Pointer(totals, F64) + index * _LANES).store(total.value)

    return Kernel(body, 4 + len(formats)), counts


def _padded_copy(source: Pointer, count: Value) -> Pointer:
    copy = local_array(source.type, _LANES)
    copy.store(constant(0, source.type, _LANES))
    for index in loop(0, count):
        copy[index] = source[index]
    return copy
