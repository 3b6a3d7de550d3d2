"""Operator calls whose arrays are drawn from a seed, so that a case is a few hundred bytes wherever it runs."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from cubesim.analysis.sweep.keys import Keys
from cubesim.errors import as_integer, invalid
from cubesim.formats.arrays import allocate, check_size, is_tensor
from cubesim.formats.blocks import blocks
from cubesim.formats.catalog import FLOAT64, get_format
from cubesim.formats.convert import cast
from cubesim.formats.mx import MXArray
from cubesim.hardware.lookup import get_chip
from cubesim.hardware.sparsity import SparseWeights
from cubesim.ops.compose import as_operator

_CHUNK = 1 << 17
# The distributions of the vendor's acceptance data, by seed.
_EVEN_MIX = ("uniform", "normal")
_FULL_MIX = ("uniform", "normal", "outliers", "uniform", "normal", "outliers", "uniform", "normal", "tiny", "normal")


@dataclass(frozen=True)
class Seeded:
    """An array that is drawn when its case runs. Values are drawn in float64 and rounded once to `dtype`."""

    shape: tuple[int, ...]
    dtype: Any = "float32"

    def __post_init__(self) -> None:
        extents = self.shape if isinstance(self.shape, tuple | list) else (self.shape,)
        object.__setattr__(self, "shape", tuple(as_integer(extent, "each extent of shape", 0) for extent in extents))
        object.__setattr__(self, "dtype", get_format(self.dtype))
        check_size(self.shape, "the array")

    def draw(self, seed: int, position: int = 0) -> np.ndarray:
        """The array at this position among the seeded arrays of a case."""
        array = allocate(self.shape, self.dtype, "a seeded array")
        flat, source = array.reshape(-1), self._source(np.random.default_rng((seed, position)), seed)
        for chunk in blocks(flat.size, _CHUNK):
            flat[chunk] = cast(source(chunk.stop - chunk.start), self.dtype)
        return array

    def _source(self, random: np.random.Generator, seed: int) -> Callable[[int], np.ndarray]:
        """A function that gives the next so many values."""
        raise NotImplementedError


@dataclass(frozen=True)
class Constant(Seeded):
    """Every element is `value`."""

    value: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _is_number(self.value):
            raise invalid(f"value must be a number within float64's range, got {self.value!r:.40}")

    def _source(self, random: np.random.Generator, seed: int) -> Callable[[int], np.ndarray]:
        return lambda count: np.full(count, float(self.value))


@dataclass(frozen=True)
class Uniform(Seeded):
    """Uniform from `low` to `high`. Integers include both ends."""

    low: float = -1
    high: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        _interval((self.low, self.high), "low and high")

    def _source(self, random: np.random.Generator, seed: int) -> Callable[[int], np.ndarray]:
        if self.dtype.is_integer:
            limits = ml_dtypes.iinfo(self.dtype.dtype)
            low, high = max(math.ceil(self.low), limits.min), min(math.floor(self.high), limits.max)
            if low > high:
                raise invalid(f"{self.dtype} has no value from {self.low} to {self.high}")
            return lambda count: np.floor(random.uniform(low, high + 1, count))
        return lambda count: random.uniform(self.low, self.high, count)


@dataclass(frozen=True)
class Normal(Seeded):
    """Normal. `mean` and `std` are numbers, or (low, high) pairs from which one value is drawn for the array."""

    mean: float | tuple[float, float] = 0
    std: float | tuple[float, float] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "mean", _interval(self.mean, "mean"))
        object.__setattr__(self, "std", std := _interval(self.std, "std"))
        if std[0] < 0:
            raise invalid(f"std must not be negative, got {std[0]}")

    def _source(self, random: np.random.Generator, seed: int) -> Callable[[int], np.ndarray]:
        mean, std = random.uniform(*np.transpose((self.mean, self.std)))
        return lambda count: random.normal(mean, std, count)


@dataclass(frozen=True)
class Acceptance(Seeded):
    """The test data of the vendor's acceptance levels 0 to 2. Any ten consecutive seeds have the level's exact mix."""

    level: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        as_integer(self.level, "level", 0, 2)

    def _source(self, random: np.random.Generator, seed: int) -> Callable[[int], np.ndarray]:
        mix = _EVEN_MIX if self.level == 0 else _FULL_MIX
        kind = mix[seed % len(mix)]
        if kind in ("uniform", "tiny"):
            limit = 5 if kind == "uniform" else 0.001
            return Uniform((), FLOAT64, -limit, limit)._source(random, seed)
        normal = Normal((), FLOAT64, (-100, 100), (1, 25))._source(random, seed)

        def with_outliers(count: int) -> np.ndarray:
            values = normal(count)
            values[random.choice(count, max(1, count // 1000), replace=False)] *= 1000
            return values

        return normal if kind == "normal" else with_outliers


class Apply:
    """An argument that is `function(*args, **kwargs)`, such as `mx_quantize` of a seeded array."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs

    def value(self, seed: int) -> Any:
        args, kwargs = self._arguments(seed, itertools.count())
        return self.function(*args, **kwargs)

    def _arguments(self, seed: int, positions: Iterator[int]) -> tuple[list[Any], dict[str, Any]]:
        def made(argument: Any) -> Any:
            if isinstance(argument, Apply):
                args, kwargs = argument._arguments(seed, positions)
                return argument.function(*args, **kwargs)
            if type(argument) in (list, tuple):
                return type(argument)(map(made, argument))
            return argument.draw(seed, next(positions)) if isinstance(argument, Seeded) else argument

        return [made(each) for each in self.args], {name: made(self.kwargs[name]) for name in sorted(self.kwargs)}


class Case:
    """`op(*args, **kwargs)`, with `Uniform`, `Normal`, `Constant`, `Acceptance` or `Apply` in place of each array.

    `op` is an operator, or a function made of them.
    """

    def __init__(self, op: Any, /, *args: Any, seed: int = 0, name: str | None = None, **kwargs: Any) -> None:
        op = as_operator(op)
        try:
            op.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise invalid(f"{op.__name__}: {error}") from None
        if kwargs.get("chip") is not None:
            kwargs["chip"] = get_chip(kwargs["chip"])  # a chip file need not be on the workers
        self.op, self.args, self.kwargs = op, args, kwargs
        self.seed = as_integer(seed, "seed", 0)
        self.name = f"{op.__name__} seed {self.seed}" if name is None else str(name)
        self.description = _described(Apply(op, *args, **kwargs)), self.seed, self.name

    @property
    def key(self) -> str:
        """Tells it from every other case, as things stand now."""
        return Keys().of(self.description)

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """The call's `args` and `kwargs`, with the arrays drawn."""
        return Apply(self.op, *self.args, **self.kwargs)._arguments(self.seed, itertools.count())

    def __repr__(self) -> str:
        return f"<case {self.name}>"


def _described(argument: Any) -> Any:
    """An argument in plain containers. An array among them is refused, since it would travel with each case."""
    if isinstance(argument, Apply):
        return argument.function, _described(argument.args), _described(argument.kwargs)
    if type(argument) in (list, tuple):
        return list(map(_described, argument))
    if type(argument) is dict:
        return {name: _described(each) for name, each in argument.items()}
    if isinstance(argument, np.ndarray | MXArray | SparseWeights) or is_tensor(argument):
        raise invalid(
            f"a case cannot hold a {type(argument).__name__}; it takes seeded arrays such as Normal((64, 64), 'fp16'), "
            "or Apply with a function that makes or loads the array"
        )
    return argument


def _is_number(value: Any) -> bool:
    return isinstance(value, float | np.floating) or (isinstance(value, int | np.integer) and abs(int(value)) < 2**1023)


def _interval(value: Any, name: str) -> tuple[float, float]:
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) == 2 and all(map(_is_number, pair)):
        low, high = map(float, pair)
        if 0 <= high - low < math.inf:
            return low, high
    raise invalid(f"{name} must be finite numbers, the lower one first, got {value!r}")
