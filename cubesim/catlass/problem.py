"""What a family makes of an example's arguments."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.catalog import FLOAT32, Format

MAX_ELEMENTS = 1 << 31

# An example's inputs and references by name, each as the host stores it.
Data: TypeAlias = dict[str, np.ndarray]


def check_elements(shape: tuple[int, ...], name: str) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise invalid(f"{name} would have shape {shape}; the limit for an example's arrays is 2^31 elements")


def require(condition: object, message: str) -> None:
    if not condition:
        raise invalid(message)


@dataclass(frozen=True)
class Buffer:
    """An array as the device stores it. Generators' files have a `path`, relative to the example's directory."""

    format: Format
    shape: tuple[int, ...]
    path: str = ""
    optional: bool = False  # the binary does not read this file, so it may be missing

    def __post_init__(self) -> None:
        check_elements(self.shape, self.path or "the output")

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.format.dtype.itemsize


@dataclass(frozen=True)
class Rule:
    """One call of `compare`: an output against the references that `golden` and `baseline` name."""

    standard: str
    options: Mapping[str, Any] | Callable[[Data], Mapping[str, Any]] = field(default_factory=dict)
    golden: str = "golden"
    baseline: str | None = None
    output: int = 0
    upstream: bool = True  # False for a check that cubesim adds
    needs: str = ""  # why the rule cannot be applied when its golden is missing


def tolerance(count: int) -> tuple[Rule, ...]:
    """The rule of most examples. `count` is what the binary passes as the length of the sum."""
    return (Rule("catlass", {"k": count}),)


@dataclass(frozen=True)
class Problem:
    """One case of an example, checked and ready."""

    draw: Callable[[int], Data]  # the inputs, from a seed
    device: Callable[[Data], Any]  # the kernel: a composition that gives an array for each of `outputs`
    references: Callable[[Data], Data]  # the goldens, from the inputs
    outputs: tuple[Buffer, ...]
    rules: tuple[Rule, ...]
    truth: Callable[[Data], Data] = lambda data: {}  # finer references that the rules need and no file holds
    any_rule: bool = False  # one passing rule is enough
    # For a kernel whose output lies in another layout than `device` gives: the way there, and the way back.
    to_stored: Callable[[np.ndarray], np.ndarray] = lambda result: result
    from_stored: Callable[[np.ndarray], np.ndarray] = lambda output: output
    compared: Callable[[Data], np.ndarray | None] = lambda data: None  # a mask, if the binary skips some outputs
    files: Mapping[str, Buffer] = field(default_factory=dict)
    text_copies: bool = False  # each file is also written as text
    other_paths: tuple[str, ...] = ()  # what the generator writes under other arguments
    data_root: str | None = None
    refusal: str | None = None  # why the binary refuses a case that the generator accepts
    notes: tuple[str, ...] = ()


def golden_file(path: str, *shape: int) -> dict[str, Buffer]:
    return {"golden": Buffer(FLOAT32, shape, path)}


def rebuilt_for(what: str, needed: object) -> tuple[str, ...]:
    """The note for files that the stock binary would misread."""
    return (f"The stock binary cannot read {what}; this simulates one rebuilt for that.",) if needed else ()
