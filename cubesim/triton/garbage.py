"""Follow the values that a device leaves undefined, from a load to wherever they are used."""

import sys
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from cubesim.errors import CubeSimError, invalid
from cubesim.ops.compose.tape import Line

# The rewritten kernels reach the simulation through this name.
RUNTIME = "_cubesim_runtime"

_MOVES = (
    "reshape", "trans", "expand_dims", "broadcast", "splat", "unsplat", "cat", "join", "split", "flip",
    "extract_slice", "insert_slice", "extract_scalar", "gather",
)  # fmt: skip


class Garbage(NamedTuple):
    lanes: np.ndarray
    origin: str


def garbage_of(handle: Any) -> Garbage | None:
    return handle.attr.get("garbage") if type(handle) is TensorHandle else None


def mark(handle: TensorHandle, lanes: Any, origin: str) -> TensorHandle:
    if np.any(lanes):
        handle.attr["garbage"] = Garbage(np.broadcast_to(lanes, handle.data.shape), origin)
    return handle


def kernel_line() -> Line:
    """The line of the user's kernel that is running."""
    frame = sys._getframe()
    while frame.f_back and not (
        RUNTIME in frame.f_code.co_freevars and "triton/language" not in frame.f_code.co_filename
    ):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def refuse_garbage(use: str, active: np.ndarray | bool, *handles: Any) -> None:
    for handle in handles:
        if (garbage := garbage_of(handle)) and (garbage.lanes & active).any():
            raise garbage_error(use, garbage)


def garbage_error(use: str, garbage: Garbage) -> CubeSimError:
    return invalid(f"{kernel_line()} {use} garbage: {garbage.origin} may give whatever the buffer held")


def following_garbage(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """The builder's method `create_<name>`, marking the lanes of its result that depend on garbage."""
    rule = _RULES.get(name, _any_operand)

    @wraps(method)
    def following(builder: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(builder, *args, **kwargs)
        if not builder.has_garbage or not (found := next(filter(None, map(garbage_of, args)), None)):
            return result
        if name in _MOVES:
            return _moved(name, method, builder, args, result, found.origin)
        return mark(result, rule(result, *args), found.origin) if type(result) is TensorHandle else result

    return following


def lanes_of(handle: Any) -> Any:
    garbage = garbage_of(handle)
    return np.zeros(handle.data.shape, bool) if garbage is None else garbage.lanes


def _moved(name: str, method: Callable[..., Any], builder: Any, args: tuple[Any, ...], result: Any, origin: str) -> Any:
    """The same move of the marks."""
    moving = {"cat": (0, 1), "join": (0, 1), "insert_slice": (0, 1), "splat": (1,)}.get(name, (0,))
    marks = [TensorHandle(lanes_of(arg), tl.int1) if index in moving else arg for index, arg in enumerate(args)]
    moved = method(builder, *marks)
    if isinstance(result, tuple):
        return tuple(mark(part, lanes.data, origin) for part, lanes in zip(result, moved, strict=True))
    return mark(result, moved.data | (name == "gather" and lanes_of(args[1])), origin)


def _any_operand(result: TensorHandle, *args: Any) -> Any:
    """Lane by lane, unless the shapes show that the operation mixes lanes."""
    found = [garbage.lanes for garbage in map(garbage_of, args) if garbage]
    return reduce(np.logical_or, found) if all(each.shape == result.data.shape for each in found) else True


def _unless_zero(result: TensorHandle, left: TensorHandle, right: TensorHandle) -> Any:
    """An integer zero absorbs anything. A float zero does not absorb NaN."""
    return (lanes_of(left) & _may_be_set(right)) | (lanes_of(right) & _may_be_set(left))


def _unless_true(result: TensorHandle, left: TensorHandle, right: TensorHandle) -> Any:
    is_known = [~lanes_of(x) & (x.data.dtype == bool) & (x.data != 0) for x in (left, right)]
    return _any_operand(result, left, right) & ~is_known[0] & ~is_known[1]


def _selected(result: TensorHandle, condition: TensorHandle, left: TensorHandle, right: TensorHandle) -> Any:
    return lanes_of(condition) | np.where(condition.data, lanes_of(left), lanes_of(right))


def _dot(result: TensorHandle, a: TensorHandle, b: TensorHandle, start: TensorHandle, *_: Any) -> Any:
    if a.dtype.is_int():
        pairs = ((lanes_of(a), _may_be_set(b)), (_may_be_set(a), lanes_of(b)))
        return lanes_of(start) | (sum(np.matmul(*pair, dtype=np.float32) for pair in pairs) > 0)
    return lanes_of(start) | lanes_of(a).any(-1, keepdims=True) | lanes_of(b).any(-2, keepdims=True)


def _scaled_dot(result: TensorHandle, a: Any, a_scale: Any, _: Any, b: Any, b_scale: Any, *rest: Any) -> Any:
    lanes = _dot(result, TensorHandle(a.data, tl.float32, a.attr), b, rest[-1])
    for scale, axis in ((a_scale, -1), (b_scale, -2)):
        if scale is not None:
            lanes = lanes | np.expand_dims(lanes_of(scale).any(-1), axis)
    return lanes


def _counted(result: TensorHandle, x: TensorHandle, bins: int, mask: TensorHandle | None) -> Any:
    return (lanes_of(x) if mask is None else (lanes_of(x) & mask.data) | lanes_of(mask)).any()


def _may_be_set(handle: TensorHandle) -> np.ndarray:
    return lanes_of(handle) | (handle.data != 0)


_RULES: dict[str, Callable[..., Any]] = {
    "and": _unless_zero,
    "mul": _unless_zero,
    "or": _unless_true,
    "select": _selected,
    "histogram": _counted,
    "dot": _dot,
    "dot_scaled": _scaled_dot,
    "sort": lambda result, x, axis, descending: lanes_of(x).any(axis, keepdims=True),
}
