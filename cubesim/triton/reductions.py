"""`tl.reduce` as a tree of adjacent pairs, and `tl.associative_scan` from first to last. Both orders are assumed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from cubesim import vector
from cubesim.formats.catalog import FLOAT32
from cubesim.formats.convert import cast, widen
from cubesim.triton.garbage import garbage_of, lanes_of, mark
from cubesim.triton.handles import handle_of, tensor_of, values_of

Handles = Sequence[TensorHandle]

_EXTREMES = {"_elementwise_max": np.fmax, "_elementwise_min": np.fmin, "_elementwise_max_propagate_nan": np.maximum}


class NotScalarError(ValueError):
    """A whole block was used as the condition of a branch."""


def reduce(runtime: Any, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
    handles, shape = _handles(input)
    axis = tl.core._unwrap_if_constexpr(axis)
    kept = [1 if axis is None or index == axis % len(shape) else extent for index, extent in enumerate(shape)]
    left = () if axis is None else tuple(np.delete(shape, axis).tolist())
    rows = [_moved(x, lambda data: data.reshape(-1) if axis is None else np.moveaxis(data, axis, -1)) for x in handles]
    name = _standard_name(combine_fn)
    results: Handles
    if name in _EXTREMES or name == "_sum_combine":
        values = values_of(rows[0])
        if name in _EXTREMES or not _is_narrow_float(rows[0]):
            total = _EXTREMES.get(name, np.add).reduce(values, -1, values.dtype, keepdims=True)
        else:
            options = {"keepdims": True, "chip": runtime.builder.chip, "out_dtype": values.dtype}
            total = vector.reduce_sum(widen(values, FLOAT32), **options)
        results = [_marked(total, rows[0], lambda lanes: lanes.any(-1, keepdims=True))]
    else:
        results = _in_float32(name, rows, lambda rows: _tree(runtime, combine_fn, rows))
    result_shape = tuple(kept) if keep_dims else left
    return _like(input, [_moved(x, lambda data: data.reshape(result_shape or 1)) for x in results], result_shape)


def associative_scan(runtime: Any, input: Any, axis: Any, combine_fn: Any, reverse: Any = False) -> Any:
    handles, shape = _handles(input)
    axis, step = tl.core._unwrap_if_constexpr(axis), -1 if reverse else 1
    rows = [_moved(x, lambda data: np.moveaxis(data, axis, -1)[..., ::step]) for x in handles]
    name = _standard_name(combine_fn)
    results: Handles
    if name == "_sum_combine":
        values = values_of(rows[0])
        if _is_narrow_float(rows[0]):
            totals = vector.cumsum(widen(values, FLOAT32), chip=runtime.builder.chip, out_dtype=values.dtype)
        else:
            totals = np.cumsum(values, -1, values.dtype)
        results = [_marked(totals, rows[0], lambda lanes: np.logical_or.accumulate(lanes, -1))]
    else:
        results = _in_float32(name, rows, lambda rows: _chain(runtime, combine_fn, rows))
    return _like(input, [_moved(x, lambda data: np.moveaxis(data[..., ::step], -1, axis)) for x in results], shape)


def flip(x: tl.tensor, dim: Any = None) -> tl.tensor:
    (handle,), shape = _handles(x)
    axis = tl.core._unwrap_if_constexpr(dim)
    return tensor_of(_moved(handle, lambda data: np.flip(data, -1 if axis is None else axis)), shape)


def _tree(runtime: Any, combine_fn: Any, rows: Handles) -> Handles:
    while (length := rows[0].data.shape[-1]) > 1:
        even = length - length % 2
        pairs = _combined(runtime, combine_fn, _part(rows, np.s_[:even:2]), _part(rows, np.s_[1:even:2]))
        rows = _joined([pairs, _part(rows, np.s_[even:])])
    return rows


def _chain(runtime: Any, combine_fn: Any, rows: Handles) -> Handles:
    totals = [_part(rows, np.s_[:1])]
    for index in range(1, rows[0].data.shape[-1]):
        totals.append(_combined(runtime, combine_fn, totals[-1], _part(rows, np.s_[index : index + 1])))
    return _joined(totals)


def _combined(runtime: Any, combine_fn: Any, left: Handles, right: Handles) -> Handles:
    """On whole blocks, or on one element at a time if the function branches."""
    shape = left[0].data.shape
    flat = [_moved(x, np.ravel) for x in (*left, *right)]
    try:
        results = _applied(runtime, combine_fn, flat)
    except NotScalarError:
        indices = range(flat[0].data.size)
        results = _joined([_applied(runtime, combine_fn, _part(flat, np.s_[i : i + 1])) for i in indices])
    return [_moved(x, lambda data: data.reshape(shape)) for x in results]


def _applied(runtime: Any, combine_fn: Any, operands: Handles) -> Handles:
    length = operands[0].data.size
    results = runtime.call(combine_fn, *(tensor_of(x, (length,) if length > 1 else ()) for x in operands))
    results = results if isinstance(results, tuple | tl.tuple) else (results,)
    typed = (
        runtime.semantic.cast(runtime.semantic.to_tensor(x), y.dtype) for x, y in zip(results, operands, strict=False)
    )
    return [_moved(x.handle, lambda data: np.broadcast_to(data, length)) for x in typed]


def _in_float32(name: str, rows: Handles, combine: Callable[[Handles], Handles]) -> Handles:
    """Products of 16-bit values, like their sums, run in float32."""
    first = rows[0]
    if name != "_prod_combine" or not _is_narrow_float(first):
        return combine(rows)
    (product,) = combine([TensorHandle(widen(values_of(first), FLOAT32), tl.float32, first.attr)])
    return [
        TensorHandle(handle_of(cast(product.data, values_of(first).dtype), first.dtype).data, first.dtype, product.attr)
    ]


def _standard_name(function: Any) -> str:
    return function.fn.__name__ if function.fn.__module__ == tl.standard.__name__ else ""


def _is_narrow_float(handle: TensorHandle) -> bool:
    return handle.dtype.is_floating() and not handle.dtype.is_fp64()


def _handles(input: Any) -> tuple[Handles, tuple[int, ...]]:
    tensors = [input] if isinstance(input, tl.tensor) else list(input)
    return [TensorHandle(x.handle.data, x.dtype, x.handle.attr) for x in tensors], tensors[0].handle.data.shape


def _like(input: Any, handles: Handles, shape: tuple[int, ...]) -> Any:
    tensors = tuple(tensor_of(x, shape) for x in handles)
    return tensors[0] if isinstance(input, tl.tensor) else tensors


def _marked(values: np.ndarray, source: TensorHandle, spread: Callable[[np.ndarray], Any]) -> TensorHandle:
    result, garbage = handle_of(values, source.dtype), garbage_of(source)
    return mark(result, spread(garbage.lanes), garbage.origin) if garbage else result


def _moved(handle: TensorHandle, move: Callable[[np.ndarray], np.ndarray]) -> TensorHandle:
    return _marked(move(values_of(handle)), handle, move)


def _part(rows: Handles, columns: slice) -> Handles:
    return [_moved(x, lambda data: data[..., columns]) for x in rows]


def _joined(parts: Sequence[Handles]) -> Handles:
    joined = []
    for same in zip(*parts, strict=True):
        handle = TensorHandle(np.concatenate([x.data for x in same], -1), same[0].dtype)
        if garbage := next(filter(None, map(garbage_of, same)), None):
            mark(handle, np.concatenate([lanes_of(x) for x in same], -1), garbage.origin)
        joined.append(handle)
    return joined
