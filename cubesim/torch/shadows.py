"""The same program in float64, run in step with the simulated one.

Each storage that the program writes floats to has a float64 twin, so views and in-place operators need no care of their
own. Integers, masks, random numbers and branches are the simulated run's.
"""

import re
from collections.abc import Callable
from functools import cache
from operator import add, mul, sub
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from cubesim.torch.distances import Unrounded
from cubesim.torch.routes import Route, is_exact, name_of
from cubesim.torch.tensors import FLOATS, SEQUENCES, is_dense, map_leaves, tensors_in, written_tensors

_KNOWN_NAMESPACES = ("aten", "prims", "cubesim")
_READS_NO_VALUES = re.compile(r"^aten\.(new_.*|.*_like|_unsafe_view|set_|resize_.*)$")
# The float64 run's version of each dtype that it follows.
_WIDE = {
    dtype: torch.complex128 if dtype.is_complex else torch.float64
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and (dtype.is_complex or dtype.is_floating_point)
    if dtype != torch.float4_e2m1fn_x2
}
_ARITHMETIC = {"add": add, "sub": sub, "mul": mul}
_LOOKUPS = {"aten.embedding", "aten.index", "aten.index_select", "aten.gather"}


class _Twin(NamedTuple):
    value: Tensor  # on the float64 storage
    dtype: torch.dtype  # of the simulated elements, or of their real parts


class Shadows:
    def __init__(self) -> None:
        self._twins: WeakKeyDictionary[UntypedStorage, _Twin] = WeakKeyDictionary()
        self.restarts: dict[str, None] = {}  # the operators that float64 could not follow, in order

    def find(self, x: Tensor) -> Tensor | None:
        """The float64 value of `x`, as a view of its twin, if that differs from `x` itself."""
        if not _is_followed(x) or (twin := self._twins.get(storage := x.untyped_storage())) is None:
            return None
        (value, dtype), wide = twin, _WIDE[x.dtype]
        if dtype != x.dtype.to_real() or value.untyped_storage().nbytes() != 8 * (storage.nbytes() // dtype.itemsize):
            return None
        view = value if value.dtype is wide else torch.empty(0, dtype=wide).set_(value.untyped_storage())
        if (layout := _layout(x)) != _layout(view):
            view = view.as_strided(*layout)
        view = view.conj() if x.is_conj() else view
        return view._neg_view() if x.is_neg() else view

    def substitute(self, args: tuple[Any, ...]) -> list[Any] | None:
        """The arguments of a product in the float64 run, or None if they are the same."""
        views = [self.find(x) if isinstance(x, Tensor) else None for x in args]
        if all(view is None for view in views):
            return None
        return [x if view is None else view for x, view in zip(args, views, strict=True)]

    def attach(self, x: Tensor, value: Tensor) -> None:
        """Make `value` the float64 value of the new tensor `x`."""
        if not _is_followed(x):
            return
        fits = (value.stride(), value.storage_offset(), _capacity(value)) == (x.stride(), 0, _capacity(x))
        if fits and not x.storage_offset() and not x.is_conj() and not value.is_conj() and not value.is_neg():
            self._twins[x.untyped_storage()] = _Twin(value, x.dtype.to_real())
        else:
            self._start(x).copy_(value)

    def unrounded(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
        """What `func` gives in float64 on these very operands, or None if the float64 run has the same ones."""
        if not _may_run_twice(func) or not any(map(self._has_twin, tensors_in((*args, *kwargs.values())))):
            return None
        wide_args, wide_kwargs = map_leaves(_wide_copy, args), kwargs and map_leaves(_wide_copy, kwargs)
        try:
            result = func(*wide_args, **wide_kwargs)
        except RuntimeError:  # it has no float64 kernel, or the call is wrong and is about to fail
            return None
        return written_tensors(func, wide_args, wide_kwargs) if result is None else tensors_in([result])

    def follow(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compute: Callable[[], Any] | None = None
    ) -> Any:
        """Run one of torch's operators in both programs. Returns the simulated result, which `compute` may give."""
        if _computes_nothing(func):
            return func(*args, **kwargs)
        if _makes_one_tensor(func) and any(map(_is_followed, tensors_in(args))):  # so no memory is shared or written to
            result = func(*args, **kwargs) if compute is None else compute()
            lost = _is_followed(result) and not self._repeat(func, self._widen_all(args, kwargs), {0: result})
            if lost and any(map(self._has_twin, tensors_in(args))):
                self.restarts[name_of(func)] = None
            return result
        if name_of(func) in _LOOKUPS and not kwargs and _is_followed(args[0]) and self.find(args[0]) is None:
            # A few rows of an exact table are exact, and the whole table in float64 could take gigabytes.
            result = func(*args)
            self._start(result)
            return result
        written = written_tensors(func, args, kwargs)
        inputs = [x for x in tensors_in((*args, *kwargs.values())) if _is_followed(x)]
        repeats = bool(inputs) and _may_run_twice(func) and all(map(_is_followed, written))
        for x in written if repeats else ():
            self._start(x)
        # An `out=` tensor may be resized, so take the views first.
        wide = self._widen_all(args, kwargs) if written and repeats else None

        result = func(*args, **kwargs) if compute is None else compute()
        known = {id(x.untyped_storage()) for x in inputs}
        outputs = enumerate(tensors_in([result]))
        fresh = {at: x for at, x in outputs if _is_followed(x) and id(x.untyped_storage()) not in known}
        if not (fresh or written) or (repeats and self._repeat(func, wide or self._widen_all(args, kwargs), fresh)):
            return result
        loses_error = any(self.find(x) is not None for x in inputs if all(x is not each for each in written))
        if loses_error and (fresh or any(map(_is_followed, written))):
            self.restarts[name_of(func)] = None
        self._restart(written)
        return result

    def _repeat(self, func: Any, arguments: Any, fresh: dict[int, Tensor]) -> bool:
        """Run `func` in float64, and say whether that gave the new tensors a value."""
        try:
            values = tensors_in([func(*arguments[0], **arguments[1])])
        except RuntimeError:  # it has no float64 kernel
            return False
        for at, x in fresh.items():
            if values[at].shape != x.shape or values[at].dtype is not _WIDE[x.dtype]:
                return False
        for at, x in fresh.items():
            self.attach(x, values[at])
        return True

    def _has_twin(self, x: Tensor) -> bool:
        return _is_followed(x) and x.untyped_storage() in self._twins

    def _start(self, x: Tensor) -> Tensor:
        """The view of `x`'s twin, which starts as a copy of the whole storage if there is none."""
        view = self.find(x)
        if view is None:
            whole = torch.empty(0, dtype=x.dtype.to_real()).set_(x.untyped_storage())
            self._twins[x.untyped_storage()] = _Twin(whole.to(torch.float64, copy=True), whole.dtype)
            return self._start(x)
        return view

    def _restart(self, written: list[Tensor]) -> None:
        """Take what the simulated program has just written as exact."""
        for x in filter(is_dense, written):
            if (view := self.find(x)) is not None:
                view.copy_(x)
            else:
                self._twins.pop(x.untyped_storage(), None)

    def _widen_all(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return list(map(self._widen, args)), kwargs and {key: self._widen(x) for key, x in kwargs.items()}

    def _widen(self, x: Any) -> Any:
        """An argument in the float64 run, never on its own memory."""
        if isinstance(x, Tensor):
            view = self.find(x)
            return _wide_copy(x) if view is None else view
        return list(map(self._widen, x)) if isinstance(x, SEQUENCES) else _wide_copy(x)


def unrounded_in_the_scan(route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
    """The local reference of a cast, add or multiply of float tensors, which needs no float64 copies."""
    if route.mutates:
        return None
    if route.name == "_to_copy":
        found = Unrounded(args)
    elif route.name == "pow" and is_exact("pow", args, kwargs):
        found = Unrounded((args[0], args[0]), mul)
    elif route.name in _ARITHMETIC and len(args) == 2 and not kwargs:
        found = Unrounded(args, _ARITHMETIC[route.name])
    else:
        return None
    for x in found.operands:
        if not isinstance(x, Tensor) or x.dtype not in FLOATS or not _is_followed(x):
            return None
    return [found]


def _wide_copy(x: Any) -> Any:
    """A tensor or dtype in float64. Anything else stays as it is."""
    if not isinstance(x, Tensor):
        return _WIDE.get(x, x) if isinstance(x, torch.dtype) else x
    if not _is_followed(x):
        return x
    return x.double() if x.dtype in FLOATS else x.to(_WIDE[x.dtype], copy=True)  # the first is parsed much faster


def _is_followed(x: Tensor) -> bool:
    return x.dtype in _WIDE and is_dense(x) and not x._is_zerotensor()


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset()


def _capacity(x: Tensor) -> int:
    return x.untyped_storage().nbytes() // x.dtype.to_real().itemsize


@cache
def _computes_nothing(func: Any) -> bool:
    if func.namespace not in _KNOWN_NAMESPACES:
        return False
    return func.is_view or torch.Tag.inplace_view in func.tags or bool(_READS_NO_VALUES.match(name_of(func)))


@cache
def _makes_one_tensor(func: Any) -> bool:
    if func.namespace != "aten" or not _may_run_twice(func) or name_of(func) in _LOOKUPS or func._schema.is_mutable:
        return False
    return [str(each.type) for each in func._schema.returns] == ["Tensor"]


@cache
def _may_run_twice(func: Any) -> bool:
    return func.namespace in _KNOWN_NAMESPACES and torch.Tag.nondeterministic_seeded not in func.tags
