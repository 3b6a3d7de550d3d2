"""An operator's output as plain matrix products in float64, so that `diagnose` can solve for what a device did.

`Call.products` yields one `Product`, or for attention one `Head`, for each matrix of the output. They hold views and
closures: nothing is computed until a few rows and columns are asked for.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from cubesim.engine.arithmetic import REFERENCE
from cubesim.engine.dense import multiply
from cubesim.formats.arrays import bits_of
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import FLOAT64
from cubesim.formats.convert import convert, widen
from cubesim.formats.mx import MXArray
from cubesim.formats.rounding import Conversion

_FEW_PRODUCTS = 1 << 17

# From a C-ordered array of the output's shape to a view, never a copy, of one matrix in it.
Place: TypeAlias = Callable[[np.ndarray], np.ndarray]
# From indices of rows, or of columns, to their float64 values [indices, k].
Lines: TypeAlias = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Label:
    """Which matrix of the output this is."""

    kind: str = "batch"  # or "expert", "head", "image"
    text: str = ""  # such as "batch 3"; empty if it is the only one


@dataclass(frozen=True)
class Product:
    """`left @ right.T + addend`, with every scale multiplied in."""

    place: Place
    k: int
    left: Lines
    right: Lines
    addend: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None  # by rows and columns; it may broadcast
    label: Label = Label()
    k_axes: tuple[tuple[str, int], ...] = ()  # if K is two axes, their names and extents, the outer first
    result: int = 0  # which of the operator's several results it lies in

    def inside(self, index: Any, label: Label) -> Self:
        """The same product, of a call whose output is `output[index]` of a larger one."""
        return replace(self, place=lambda output: self.place(output[index]), label=label)


class Storage(NamedTuple):
    """A key head's tokens of all the sequences, where those lie in pages or end to end."""

    keys_and_values: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # by token
    tokens: int
    starts: np.ndarray  # the first token of this sequence, or of each of its pages
    page_size: int | None = None


@dataclass(frozen=True)
class Head:
    """`softmax(scale * q @ k.T + bias) @ v` over the keys that are not hidden."""

    place: Place
    q: np.ndarray  # [queries, size]
    # Both [keys, size]. Keys that lie in memory past the sequence's end are included, and hidden.
    keys_and_values: Callable[[], tuple[np.ndarray, np.ndarray]]
    scale: float
    hidden: Callable[[np.ndarray], np.ndarray | None]  # by query indices; it broadcasts to [indices, keys]
    bias: Callable[[np.ndarray], np.ndarray] | None = None  # likewise
    label: Label = Label("head")
    length: int | None = None  # of the sequence, if keys lie past it
    storage: Storage | None = None

    def scores(self, rows: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
        """[rows, keys] before the bias and the mask, with the head's own keys or others."""
        return self.scale * dots(gathered(self.q, rows), widen(self.keys_and_values()[0] if keys is None else keys))

    def softmax(self, scores: np.ndarray, rows: np.ndarray, hidden: np.ndarray | None = None) -> np.ndarray:
        """The weights under the head's own mask or another. A row with every key hidden has none."""
        hidden = self.hidden(rows) if hidden is None else hidden
        scores = scores if self.bias is None else scores + widen(np.asarray(self.bias(rows)))
        scores = scores if hidden is None else np.where(hidden, -np.inf, scores)
        top = scores.max(1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(np.isfinite(top), top, 0))
        return weights / np.maximum(weights.sum(1, keepdims=True), 1)

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return self.softmax(self.scores(rows), rows)

    def values(self, columns: np.ndarray) -> np.ndarray:
        """[columns, keys]."""
        return gathered(self.keys_and_values()[1].T, columns)


class Factor(NamedTuple):
    """An operand as [..., rows or columns, k], whose values are `(codes + offset) * scale`.

    Scales and offsets are [..., blocks, groups]: `shared` says how many rows, and how much of K, share a value.
    An axis of extent 1 broadcasts.
    """

    codes: np.ndarray
    steps: tuple[Conversion, ...] = ()
    scale: np.ndarray | None = None
    offset: np.ndarray | None = None
    shared: tuple[int, int] = (1, 1)

    @classmethod
    def of_mx(cls, x: MXArray) -> "Factor":
        """`x` has its blocks along its last axis."""
        return cls(x.elements, scale=x.block_scales().view(x.scales.dtype), shared=(1, x.block_size))

    def lines(self, batch: tuple[int, ...], index: tuple[int, ...], chosen: np.ndarray) -> np.ndarray:
        values = gathered(_matrix(self.codes, batch, index), chosen, self.steps)
        for numbers, apply in ((self.offset, np.add), (self.scale, np.multiply)):
            if numbers is not None:
                numbers = _matrix(numbers, batch, index)
                numbers = gathered(numbers, np.minimum(chosen // self.shared[0], len(numbers) - 1))
                if 1 < numbers.shape[1] != values.shape[1]:
                    groups = ceil_div(values.shape[1], self.shared[1])
                    numbers = numbers[:, :groups].repeat(self.shared[1], 1)[:, : values.shape[1]]
                values = apply(values, numbers)
        return values


def matrix_products(
    a: Factor, b: Factor, addend: np.ndarray | None = None, *, alpha: float = 1, beta: float = 1, scaled: bool = False
) -> Iterator[Product]:
    """`alpha * a @ b.T + beta * addend` for each batch. A `scaled` addend is multiplied by the factors' scales too."""
    batch = np.broadcast_shapes(a.codes.shape[:-2], b.codes.shape[:-2])
    (m, k), n = a.codes.shape[-2:], b.codes.shape[-2]

    def place(index: tuple[int, ...], output: np.ndarray) -> np.ndarray:
        return output.reshape(*batch, m, n)[index]

    def left(index: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
        return alpha * a.lines(batch, index, rows)

    def added(index: tuple[int, ...], rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        values = beta * gathered(np.broadcast_to(addend, (*batch, m, n))[index], np.ix_(rows, columns))  # type: ignore[arg-type]
        if scaled:
            values *= _scales(a, batch, index, rows) * _scales(b, batch, index, columns).T
        return values

    for index in np.ndindex(batch):
        yield Product(
            partial(place, index),
            k,
            partial(left, index),
            partial(b.lines, batch, index),
            partial(added, index) if addend is not None and beta else None,
            Label("batch", f"batch {', '.join(map(str, index))}" if index else ""),
        )


def of_result(products: Callable[[], Iterable[Product | Head]], position: int) -> Iterator[Product | Head]:
    return (each for each in products() if position == (each.result if isinstance(each, Product) else 0))


def dots(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b.T` for float64 matrices, or stacks of them. BLAS's threads stall small products on a busy machine."""
    if a.size * b.shape[-2] <= _FEW_PRODUCTS or min(a.shape[-2], b.shape[-2]) == 1:
        return np.einsum("...ik,...jk->...ij", a, b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return multiply(REFERENCE, a, b.swapaxes(-1, -2), None, np.empty((*batch, a.shape[-2], b.shape[-2])))


def gathered(x: np.ndarray, index: Any, steps: tuple[Conversion, ...] = ()) -> np.ndarray:
    """`x[index]` in float64, after the roundings `steps`."""
    return convert(bits_of(x)[index].view(x.dtype), *steps, to=FLOAT64)


def _matrix(x: np.ndarray, batch: tuple[int, ...], index: tuple[int, ...]) -> np.ndarray:
    x = np.atleast_2d(x)
    return np.broadcast_to(x, (*batch, *x.shape[-2:]))[index]


def _scales(factor: Factor, batch: tuple[int, ...], index: tuple[int, ...], chosen: np.ndarray) -> np.ndarray:
    ones = np.broadcast_to(np.float32(1), (factor.codes.shape[-2], 1))
    return Factor(ones, scale=factor.scale, shared=factor.shared).lines(batch, index, chosen)
