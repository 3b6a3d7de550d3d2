"""Sums, counts and maxima of a formula over arrays, in one threaded pass with no temporary of their size.

The order of summation depends on the shape alone, so totals have the same bits for any strides, thread count or CPU.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.blocks import Chunk, chunks
from cubesim.formats.catalog import Format
from cubesim.formats.codec import decode, storage_type
from cubesim.jit.compiler import Kernel
from cubesim.jit.flow import Variable, loop, when
from cubesim.jit.loops import address_of, call, clear_bytes, copy_bytes, numba_kernel, stack
from cubesim.jit.memory import Pointer
from cubesim.jit.records import pack
from cubesim.jit.spin_pool import ARGUMENTS, Arguments
from cubesim.jit.threads import for_each
from cubesim.jit.values import BOOL, F64, I64, Value, constant, maximum, vector, where

Terms: TypeAlias = dict[str, Value]
Formula: TypeAlias = Callable[..., Terms]

SCORE = "max_score"
_CHUNK_ELEMENTS = 1 << 18
_LANES = 8  # on every CPU, since it fixes the order of summation
_VECTOR_BYTES = 8 * _LANES
_TAIL_BYTES = ARGUMENTS * _VECTOR_BYTES


@dataclass(frozen=True)
class _Reducer:
    formula: int  # the address of its kernel
    arrays: int
    item_sizes: tuple[int, ...]


class Totals(dict[str, Any]):
    """Each term of a formula, reduced; and "count", the number of elements."""

    def __init__(self, pass_: "_Pass") -> None:
        self._pass = pass_
        self._chunks = list(chunks(pass_.shape, limit=_CHUNK_ELEMENTS)) or [()]
        self._lanes = lanes = np.zeros((len(self._chunks), len(pass_.counts), _LANES))
        for_each(len(self._chunks), lambda index: pass_.run(self._chunks[index], lanes[index]))
        sums = maxima = lanes[0].tolist()
        if len(lanes) > 1:
            with np.errstate(all="ignore"):
                sums, maxima = lanes.sum(0).tolist(), lanes.max(0).tolist()
        for (name, is_count), total, most in zip(pass_.counts.items(), _across_lanes(sums), maxima, strict=True):
            self[name] = int(total) if is_count else max(most) if name.startswith("max") else total

    def worst(self, count: int) -> list[tuple[int, ...]]:
        """The indices of the highest scores above 0: highest first, then in C order."""
        maxima = self._lanes[:, list(self._pass.counts).index(SCORE)].max(1)
        found = []
        for number in np.argsort(-maxima, kind="stable")[: min(count, np.count_nonzero(maxima))]:
            chunk = self._chunks[number]
            scores = self._pass.scores(chunk)
            origin = [axis.start for axis in chunk]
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


def summing(formula: Formula, formats: Sequence[Format], *settings: Hashable) -> Callable[..., dict[str, float]]:
    """For many small scans: the sums and counts as a function of the size and the addresses of contiguous arrays."""
    reducer, counts = _compile(formula, settings, tuple(formats), False, ())

    def run(size: int, *addresses: int) -> dict[str, float]:
        lanes = np.zeros((len(counts), _LANES))
        _reduce.run(reducer, size, None, lanes, None, *addresses)
        return dict(zip(counts, _across_lanes(lanes.tolist()), strict=True))

    return run


def _across_lanes(terms: list[list[float]]) -> list[float]:
    return [((a + b) + (c + d)) + ((e + f) + (g + h)) for a, b, c, d, e, f, g, h in terms]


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
        self._reducer, self.counts = _compile(formula, settings, formats, mask is not None, tuple(parameters))
        self._arrays = [bits_of(x) for x in arrays]
        self._parameters = np.array(list(parameters.values()), np.float64)

    def run(self, chunk: Chunk, lanes: np.ndarray, scores: np.ndarray | None = None) -> None:
        parts = [np.ascontiguousarray(x[chunk]) for x in self._arrays]
        _reduce.run(self._reducer, parts[0].size, scores, lanes, self._parameters, *parts)

    def scores(self, chunk: Chunk) -> np.ndarray:
        out = np.empty(self._arrays[0][chunk].shape)
        self.run(chunk, np.zeros((len(self.counts), _LANES)), out)
        return out


@numba_kernel
def _reduce(reducer: _Reducer, size: int, scores: int, totals: int, parameters: int, arrays: Arguments) -> None:
    """Add contiguous arrays into the totals: their whole vectors in place, then the rest from a padded copy."""
    sources, tails = stack(ARGUMENTS, np.int64), address_of(stack(_TAIL_BYTES, np.uint8))
    whole = size - size % _LANES
    for array in range(reducer.arrays):
        sources[array] = arrays[array]
    call(reducer.formula, whole, scores, totals, parameters, sources)
    clear_bytes(tails, _TAIL_BYTES)
    for array in range(reducer.arrays):
        sources[array], item_size = tails + array * _VECTOR_BYTES, reducer.item_sizes[array]
        copy_bytes(sources[array], arrays[array] + whole * item_size, (size - whole) * item_size)
    call(reducer.formula, size - whole, scores + 8 * whole if scores else 0, totals, parameters, sources)


@cache
def _compile(
    formula: Formula, settings: tuple[Hashable, ...], formats: tuple[Format, ...], masked: bool, names: tuple[str, ...]
) -> tuple[Any, dict[str, bool]]:
    """The packed `_Reducer`, and for each term whether it is a count."""
    counts: dict[str, bool] = {}

    def body(size: Value, scores: Value, totals: Value, numbers: Value, addresses: Value) -> None:
        parameters = {name: Pointer(numbers, F64)[index].splat(_LANES) for index, name in enumerate(names)}
        zero = constant(0, F64, _LANES)
        # A trial on zeros names the accumulators, and is dropped as dead code.
        trial = {"count": zero == 0} | formula(*settings, *[zero] * (len(formats) - masked), **parameters)
        counts.update({name: term.type == BOOL for name, term in trial.items()})
        stored = {name: Pointer(totals, F64) + index * _LANES for index, name in enumerate(trial)}
        accumulators = {name: Variable(place.load(_LANES)) for name, place in stored.items()}
        sources = [Pointer(Pointer(addresses, I64)[i], storage_type(format)) for i, format in enumerate(formats)]
        for start in loop(0, size, _LANES):
            codes = [(source + start).load(_LANES) for source in sources]
            values = [value.to(F64) for value in map(decode, codes, formats)]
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
        for name, place in stored.items():
            place.store(accumulators[name].value)

    item_sizes = tuple(format.dtype.itemsize for format in formats)
    return pack(_Reducer(Kernel(body, 5).address, len(formats), item_sizes)), counts
