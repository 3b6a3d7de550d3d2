"""What the standards are written with. `a` is the result under test, `g` the golden and `b` the baseline."""

import math
import operator
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.scan import Formula, Terms, Totals, scan
from cubesim.errors import invalid
from cubesim.formats.catalog import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64, Format
from cubesim.formats.convert import convert_value
from cubesim.formats.rounding import Conversion
from cubesim.jit.values import F64, Value, maximum, where
from cubesim.report.display import number
from cubesim.report.metrics import Metrics, is_finite, measure, ranked, ulp

RELATIVE_FLOOR = 1e-7  # added to |g| under a relative error
RATIO_NAMES = ("MARE", "MERE", "RMSE")
LEVELS = {"L0": (10, 2, 2), "L1": (5, 1.5, 1.5), "L2": (2, 1.2, 1.2)}

_KINDS = {FLOAT16: "fp16", BFLOAT16: "bf16", FLOAT32: "fp32", FLOAT64: "fp32", E4M3: "e4m3", E5M2: "e5m2"}
_RELATIONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Limits(NamedTuple):
    """The vendor's constants for one dtype."""

    relative: float
    small: float  # values under this are judged by absolute error
    small_error: float
    cancellation: float
    rtol: float
    atol: float
    cap: float
    balance: float = math.nan


LIMITS = {
    "fp16": Limits(2**-10, 2**-11, 2**-16, 2**-5, 2**-9, 2**-9, 0.1, 2**-10),
    "bf16": Limits(2**-7, 2**-8, 2**-16, 2**-3, 2**-6, 2**-6, 1, 2**-7),
    "fp32": Limits(2**-13, 2**-14, 2**-30, 2**-8, 2**-10, 2**-16, 0.01, 2**-14),
    "hf32": Limits(2**-11, 2**-12, 2**-28, 2**-8, 2**-9, 2**-10, 0.1),
    "e4m3": Limits(2**-3, 2**-4, 2**-6, 2**-1, 2**-2, 2**-4, 1),
    "e5m2": Limits(2**-2, 2**-3, 2**-5, 1, 2**-1, 2**-3, 0.1),
}


@dataclass(frozen=True, eq=False)
class ComparedCase:
    """Arrays of one shape, to be judged as `format`."""

    actual: np.ndarray
    golden: np.ndarray
    format: Format
    baseline: np.ndarray | None = None
    k: int | None = None
    hf32: bool = False
    where: np.ndarray | None = None

    @property
    def kind(self) -> str:
        """The column of the standards' tables."""
        return (
            "hf32" if self.hf32 else "integer" if self.format.is_integer else _KINDS.get(self.format, self.format.name)
        )

    @property
    def plain_kind(self) -> str:
        """The same, for standards that do not know HF32."""
        return "fp32" if self.hf32 else self.kind

    @cached_property
    def metrics(self) -> Metrics:
        return measure(self.actual, self.golden, self.format, self.where)

    @cached_property
    def gross_errors(self) -> Totals:
        """Counts as "offenders" the finite elements that no rounding explains, and ranks all by that measure."""
        return self.scan(_gross_terms, self.format, rms=self.metrics.reference_rms)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, Totals)}  # they hold kernels

    def scan(self, formula: Formula, *settings: Hashable, **parameters: float) -> Totals:
        """Reduce `formula(*settings, a, g, **parameters)`."""
        return scan(formula, (self.actual, self.golden), *settings, where=self.where, **parameters)

    def scan_three(self, formula: Formula, *settings: Hashable, **parameters: float) -> Totals:
        """Reduce `formula(*settings, a, g, b, **parameters)`. With no baseline, `b` is the golden."""
        arrays = (self.actual, self.golden, self.golden if self.baseline is None else self.baseline)
        return scan(formula, arrays, *settings, where=self.where, **parameters)


@dataclass(frozen=True)
class Check:
    """One condition of a standard. It does not hold for NaN."""

    name: str
    value: float
    relation: str
    limit: float

    @property
    def passed(self) -> bool:
        return _RELATIONS[self.relation](self.value, self.limit)

    def __str__(self) -> str:
        needs = f", needs {self.relation} {limit_text(self.limit)}" if self.limit else ""
        return f"{self.name}: {number(self.value)}{needs}"

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"passed": self.passed}


@dataclass(frozen=True)
class Ruling:
    """What a rule finds. Unless `passed` says otherwise, it passes when all checks do."""

    checks: Sequence[Check]
    totals: Totals | None = None  # its "offenders" are the vendor's error count, and its score ranks the elements
    passed: bool | None = None
    holes: Sequence[str] = ()  # they matter only on a pass
    notes: Sequence[str] = ()


def limit_text(limit: float) -> str:
    """Small powers of two as the vendor's tables write them."""
    fraction, exponent = math.frexp(limit)
    return (
        f"2^{exponent - 1}" if fraction == 0.5 and exponent < -1 else f"{limit:.3g}" if limit % 1 else f"{limit:,.0f}"
    )


def none_of(name: str, count: int) -> Check:
    return Check(name, count, "<=", 0)


def only_if(condition: object, text: str) -> list[str]:
    return [text] if condition else []


def as_limit(value: Any, name: str, default: float = math.nan) -> float:
    """A threshold, given as a number or as text such as "1e-3" or "2**-8"."""
    if value is None:
        return default
    try:
        power = re.fullmatch(r"([^*^]+)(?:\*\*|\^)\s*\(?([^()]+)\)?", value.strip()) if isinstance(value, str) else None
        limit = math.pow(float(power[1]), float(power[2])) if power else float(value)
    except (TypeError, ValueError, OverflowError):
        limit = math.nan
    if not limit >= 0:
        raise invalid(f"{name} must be a number from 0 up, such as 0.001 or '2**-8', got {value!r}")
    return limit


def as_choice(value: Any, name: str, choices: Iterable[str]) -> str:
    for choice in choices:
        if str(value).lower() == choice.lower():
            return choice
    raise invalid(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def mean(total: float, count: int) -> float:
    return total / count if count else 0.0


def three_metrics(totals: Totals, name: str, count: int) -> tuple[float, float, float]:
    """MARE (the maximum relative error), MERE (the mean) and RMSE, from `metric_terms`."""
    relative = mean(totals[f"{name}_relative"], count)
    largest = relative if math.isnan(relative) else totals[f"max_{name}"]
    return largest, relative, math.sqrt(mean(totals[f"{name}_squares"], count))


def ratio_checks(
    ours: Sequence[float],
    theirs: Sequence[float],
    floor: float | Sequence[float],
    limits: Sequence[float],
    relation: str = "<=",
) -> list[Check]:
    """The dual-benchmark test: each metric over the baseline's, or over `floor` if that is larger."""
    floors = floor if isinstance(floor, Sequence) else [floor] * len(RATIO_NAMES)
    return [
        Check(f"{name} ratio", mine / max(other, least), relation, limit)
        for name, mine, other, least, limit in zip(RATIO_NAMES, ours, theirs, floors, limits, strict=True)
    ]


def metric_terms(name: str, x: Value, g: Value, counted: Value | None = None, size: Value | None = None) -> Terms:
    """The errors of `x`, relative to `size` if that is not the usual |g| + 1e-7."""
    error = abs(x - g)
    relative = error / (abs(g) + RELATIVE_FLOOR if size is None else size)
    if counted is not None:
        error, relative = where(counted, error, 0), where(counted, relative, 0)
    return {f"max_{name}": relative, f"{name}_relative": relative, f"{name}_squares": error * error}


def balance_term(a: Value, g: Value) -> Value:
    return (a - g) / maximum(abs(g), 1)


def host_cast(x: Value, format: Format) -> Value:
    """As torch casts float64: through float32, so with two roundings."""
    if format == FLOAT64:
        return x
    return convert_value(x, (Conversion(FLOAT32), Conversion(format))).to(F64)


def _gross_terms(format: Format, a: Value, g: Value, *, rms: Value) -> Terms:
    excess = abs(a - g) / maximum(maximum(abs(g), rms) * 0.5, ulp(g, format))
    return {"offenders": is_finite(a) & is_finite(g) & (excess > 1)} | ranked(excess, a, g)
