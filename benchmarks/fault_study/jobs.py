"""What the study's kernels are made of: input data, a way to run, and the job that ties a kernel to its operator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}
NARROW = ("fp16", "bf16")
DISTRIBUTIONS = ("normal", "positive", "outlier")
CHIPS = ("910b", "950")


class Data:
    """Seeded inputs of one dtype and distribution."""

    def __init__(self, dtype: str, distribution: str, chip: str, seed: int) -> None:
        self.dtype, self.distribution, self.chip = DTYPES[dtype], distribution, chip
        self.random = np.random.default_rng(seed)

    def floats(self, *shape: int, scale: float = 1, dtype: Any = None) -> np.ndarray:
        values = self.random.standard_normal(shape)
        if self.distribution == "positive":
            values = self.random.uniform(0.01, 2, shape)
        if self.distribution == "outlier":
            values[self.random.random(shape) < 0.005] *= 20
        return (values * scale).astype(dtype or self.dtype)

    def integers(self, *shape: int, bits: int = 8) -> np.ndarray:
        top = 2 ** (bits - 1)
        return np.clip(np.rint(self.floats(*shape, scale=top / 3, dtype=np.float64)), -top, top - 1).astype(np.int8)

    def scales(self, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        return self.random.uniform(0.004, 0.016, shape).astype(dtype)


def spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def garbage(*shape: int) -> np.ndarray:
    """What an earlier kernel left in a buffer."""
    return np.random.default_rng(99).standard_normal(shape, np.float32)


def cut(x: np.ndarray, fraction_bits: int, nearest: bool = False) -> np.ndarray:
    """Normal float32 values with fewer fraction bits: truncated, or rounded with ties away."""
    unit = 1 << (23 - fraction_bits)
    bits = np.asarray(x, np.float32).view(np.uint32) + np.uint32(unit // 2 if nearest else 0)
    return (bits & ~np.uint32(unit - 1)).view(np.float32)


@dataclass(frozen=True)
class Run:
    """One legal tiling, with at most one fault. In float64 nothing is rounded, which gives the study's reference."""

    tile_m: int = 64
    tile_n: int = 128
    k_block: int = 64
    descending: bool = False
    splits: int = 1
    fault: str | None = None
    working: Any = np.float32

    def wide(self, x: Any) -> np.ndarray:
        return np.array(x).astype(self.working)

    def store(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        if self.working is np.float64:
            return x
        if self.fault == "store_truncates":
            x = cut(x, ml_dtypes.finfo(dtype).nmant) if dtype != np.float32 else x
        return x.astype(dtype)

    def rounded(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        """An intermediate that passes through `dtype`."""
        return x if self.working is np.float64 else self.wide(x.astype(dtype))

    def blocks(self, length: int) -> list[slice]:
        blocks = spans(length, self.k_block)
        return blocks[::-1] if self.descending else blocks

    def sum(self, x: np.ndarray) -> np.ndarray:
        """The sum along the last axis, which is kept."""
        blocks = self.blocks(x.shape[-1])
        if self.fault == "sum_drops_tail":
            blocks = blocks[:-1]
        if self.fault == "sum_repeats_block":
            blocks = [*blocks, blocks[-2]]
        if self.fault == "sum_drops_element":
            x = x[..., :-1]
        total = np.zeros((*x.shape[:-1], 1), x.dtype)
        for block in blocks:
            total += x[..., block].sum(-1, keepdims=True)
            if self.fault == "sum_in_bf16":
                total = self.rounded(total, ml_dtypes.bfloat16)
        if self.fault == "sum_reads_padding":  # the tail is read to a whole 32 bytes, into the next row
            total += np.roll(x, -1, 0)[..., : -x.shape[-1] % 16].sum(-1, keepdims=True)
        return total


TILINGS = (Run(), Run(48, 80, 128, descending=True), Run(128, 256, 32, splits=4))


@dataclass(frozen=True)
class Job:
    """A call of an operator, with the study's kernel for it and torch's, which takes `args` as tensors."""

    op: Any
    args: tuple
    kernel: Callable[[Run], Any]
    torch: Callable[..., Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    exact: bool = False  # only one result is right
    wrap: Callable[[Any], Any] = lambda output: output  # from the kernel's arrays to what the operator returns


@dataclass(frozen=True)
class Recipe:
    family: str
    build: Callable[[Data], Job]
    dtypes: tuple[str, ...]
    chips: tuple[str, ...]


RECIPES: dict[str, Recipe] = {}  # by "SET/JOB"
NEW_RECIPES: dict[str, Recipe] = {}  # those of the set that is being imported


def recipe(family: str, dtypes: tuple = tuple(DTYPES), chips: tuple = CHIPS, name: str | None = None) -> Callable:
    """Register a function that builds a job from data."""

    def register(build: Callable[[Data], Job]) -> Callable[[Data], Job]:
        NEW_RECIPES[name or build.__name__] = Recipe(family, build, dtypes, chips)
        return build

    return register
