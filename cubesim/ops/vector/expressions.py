"""An operator's formula as a graph of steps, in which `diagnose` changes one at a time.

NumPy's arithmetic on a `Term` makes another, so an elementwise reference gives its own graph. Values are float64
[rows, length] or [rows, 1], and are computed only for the few rows that are asked for.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from cubesim.formats.convert import widen
from cubesim.ops.products import gathered
from cubesim.ops.vector.rowwise import Rows

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "less_equal": "<="}


@dataclass(frozen=True, eq=False, repr=False)
class Term(NDArrayOperatorsMixin):
    """A step, or without `arguments` an operand or a number."""

    function: Callable[..., Any]
    arguments: tuple["Term", ...] = ()
    name: str = ""
    # "scale", "addend", "zero point", "epsilon", "attribute", "activation" or "mask", if it is one.
    role: str = ""
    by_rows: bool = False  # the function first takes the rows' indices

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> "Term":
        return step(ufunc, *inputs)  # `+=` makes a new term too

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> "Term":
        return step(function, *args)

    def __str__(self) -> str:
        if self.name or not self.arguments:
            return self.name or f"{self.function():g}"
        if symbol := _SYMBOLS.get(self.function.__name__):
            return f"({self.arguments[0]} {symbol} {self.arguments[1]})"
        return f"{self.function.__name__.strip('_')}({', '.join(each.text for each in self.arguments)})"

    @property
    def text(self) -> str:
        return str(self)[1:-1] if str(self).startswith("(") else str(self)

    @property
    def is_number(self) -> bool:
        return not self.arguments and not self.by_rows

    @property
    def statistic(self) -> "Statistic":
        assert isinstance(self.function, Statistic)
        return self.function

    def named(self, name: str, role: str = "") -> "Term":
        return replace(self, name=name, role=role)

    def terms(self) -> list["Term"]:
        """All that it is made of, each after its arguments, and itself last."""
        return [*dict.fromkeys(each for argument in self.arguments for each in argument.terms()), self]


@dataclass(frozen=True)
class Statistic:
    """The function of a step that takes each row to one number, or if `running` to one for each of its prefixes."""

    ufunc: np.ufunc
    divisor: int = 1
    running: bool = False

    def __call__(self, terms: np.ndarray) -> np.ndarray:
        if self.running:
            return self.ufunc.accumulate(terms, 1)
        return self.ufunc.reduce(terms, 1, keepdims=True) / self.divisor

    def of(self, terms: Term, name: str, role: str = "") -> Term:
        return Term(self, (terms,), name, role)


SUM, LARGEST, SMALLEST = Statistic(np.add), Statistic(np.maximum), Statistic(np.minimum)


def step(function: Callable[..., Any], *arguments: Any) -> Any:
    """The step, or its value if no argument is a `Term`."""
    if not any(isinstance(each, Term) for each in arguments):
        return function(*arguments)
    return Term(function, tuple(each if isinstance(each, Term) else number(each) for each in arguments))


def number(value: Any, name: str = "", role: str = "") -> Term:
    return Term(partial(np.float64, value), (), name, role)


def operand(name: str, x: np.ndarray, rows: Rows, role: str = "") -> Term:
    """`x` broadcasts to the rows' shape."""
    if not x.ndim:
        return number(widen(x), name, role or "attribute")
    view = rows.last(np.broadcast_to(x, rows.shape))[None]

    def fetch(chosen: np.ndarray) -> np.ndarray:
        return gathered(view, np.unravel_index(chosen, (1, *rows.others))).reshape(len(chosen), -1)

    return Term(fetch, (), name, role, by_rows=True)


@dataclass(frozen=True)
class Expression:
    """One result of an operator. Where it works element by element, each element is a row."""

    result: Term
    rows: Rows  # of the result
    length: int = 1  # of the longest rows on the way

    @classmethod
    def along(cls, rows: Rows, result: Term, whole: bool = True) -> "Expression":
        """For a result with `whole` rows, or else with one number for each."""
        return cls(result, rows if whole else Rows(rows.kept, rows.axes), rows.length)

    @property
    def count(self) -> int:
        return math.prod(self.rows.others)

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of flat indices."""
        shape, order = self._in_order()
        index = np.unravel_index(points, shape)
        flat = np.ravel_multi_index([index[axis] for axis in order], [shape[axis] for axis in order])
        return np.divmod(flat, self.rows.length)

    def points(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        shape, order = self._in_order()
        index = np.unravel_index(rows * self.rows.length + columns, [shape[axis] for axis in order])
        return np.asarray(np.ravel_multi_index([index[axis] for axis in np.argsort(order)], shape))

    def _in_order(self) -> tuple[tuple[int, ...], list[int]]:
        shape = self.rows.shape or (1,)
        return shape, sorted(range(len(shape)), key=lambda axis: axis in self.rows.axes)


def elementwise_expression(
    formula: Callable[..., Term], operands: Mapping[str, np.ndarray], roles: Mapping[str, str], _: str = ""
) -> Expression:
    rows = Rows(np.broadcast_shapes(*[x.shape for x in operands.values()]), ())
    return Expression(formula(*[operand(name, x, rows, roles.get(name, "")) for name, x in operands.items()]), rows)


# A term's values in place of its own. It may ask for any term's, but for that one's only through `Values.own`.
Change: TypeAlias = Callable[["Values", Term], Any]
Changes: TypeAlias = Mapping[Term, Change]


class Values:
    """The terms' values on some rows, each computed once."""

    def __init__(self, rows: np.ndarray, changes: Changes | None = None, right: "Values | None" = None) -> None:
        self.rows, self._changes, self._right = rows, changes or {}, right
        self._known: dict[Term, Any] = {}

    def __getitem__(self, term: Term) -> Any:
        if term not in self._known:
            self._known[term] = self._changes[term](self, term) if term in self._changes else self.own(term)
        return self._known[term]

    @property
    def right(self) -> "Values":
        """Those with no change."""
        return self._right or self

    def own(self, term: Term) -> Any:
        """From its arguments, which may have changed."""
        arguments = list(self.of(term.arguments))
        if self._right and all(x is y for x, y in zip(arguments, self._right.of(term.arguments), strict=True)):
            return self._right[term]
        return self.apply(term, *arguments)

    def apply(self, term: Term, *arguments: Any) -> Any:
        """Its function of other values."""
        return term.function(self.rows, *arguments) if term.by_rows else term.function(*arguments)

    def of(self, terms: tuple[Term, ...]) -> Iterator[Any]:
        return (self[each] for each in terms)

    def changed(self, changes: Changes) -> "Values":
        return Values(self.rows, changes, self.right)
