"""How far a result is from its reference."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cubesim.engine.scan import SCORE, Terms, scan
from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import FLOAT64, Format, get_format
from cubesim.jit.values import F64, Value, constant, maximum, where
from cubesim.report.display import Table

_EXPONENT_MASK = 0x7FF << 52
_SAFE_TO_SQUARE = 400  # binary exponents
_SCALED_BY = {
    "errors": ("error_scale",),
    "sizes": ("error_scale",),
    "error_squares": ("error_scale", "error_scale"),
    "squares": ("scale", "scale"),
    "products": ("error_scale", "scale"),
}


@dataclass(frozen=True)
class Metrics:
    """The error of a result `a` against a reference `g`.

    A NaN or Inf on one side only makes `relative_l2`, `max_error` and `max_ulps` infinite, so that no limit on them
    lets it through. The other figures are over the elements that are finite on both sides.
    """

    count: int
    relative_l2: float  # |a - g| / |g|, in the 2-norm
    max_error: float
    max_ulps: float  # in units of the result format's last place at g
    mean_ulps: float
    typical_ulps: float  # the mean error over the mean ULP, which sums that cancel to near zero do not dominate
    rmse: float
    mean_error: float  # signed
    bias: float  # the best-fitting gain minus 1: negative if results are too small in magnitude
    finite_relative_l2: float
    reference_rms: float
    reference_max: float
    differing: int  # by value; NaN equals NaN
    non_finite: int  # NaN or Inf on one side, and something else on the other
    overflows: int  # of those, where g is finite
    clipped: int  # a is the format's limit, and g lies beyond it
    underflows: int  # a is 0, and g is below the normal range but not 0
    subnormals: int

    @property
    def effective_bits(self) -> float:
        """-log2 of the relative L2 error."""
        return max(0.0, -math.log2(self.relative_l2)) if self.relative_l2 else math.inf

    @property
    def bits_text(self) -> str:
        return f"{self.effective_bits:.1f}" if self.relative_l2 else "all"

    @property
    def ulps_to_show(self) -> float | None:
        """None where the error is as large as the reference, whose last place then measures nothing."""
        return self.typical_ulps if self.finite_relative_l2 < 1 else None

    def to_dict(self) -> dict[str, float]:
        return asdict(self) | {"effective_bits": self.effective_bits}


def measure(actual: Any, reference: Any, format: Any = None, where: np.ndarray | None = None) -> Metrics:
    """The error of `actual`, or of its elements `where` true. `format` gives the ULPs and the range, if not its own."""
    actual, reference = as_array(actual, "actual"), as_array(reference, "reference")
    if actual.shape != reference.shape:
        raise invalid(f"actual has shape {actual.shape}, but its reference has shape {reference.shape}")
    return _metrics(_totals(actual, reference, format, where))


class Measurement:
    """`measure`, for arrays that come in chunks."""

    def __init__(self) -> None:
        self._parts: list[dict[str, Any]] = []

    def add(self, actual: np.ndarray, reference: np.ndarray) -> None:
        self._parts.append(_totals(actual, reference, None, None))

    def metrics(self) -> Metrics:
        def joined(name: str) -> Any:
            return (max if name.startswith("max") else sum)(part[name] for part in self._parts)

        scales = {"error_scale": _scale_for(joined("max_error")), "scale": _scale_for(joined("max_reference"))}
        for part in self._parts:
            for name, factors in _SCALED_BY.items():
                for factor in factors:
                    part[name] *= scales[factor] / part[factor] if part[name] else 1
            part.update(scales)
        return _metrics({name: joined(name) for name in self._parts[0]} | scales)


def _totals(actual: np.ndarray, reference: np.ndarray, format: Any, where: np.ndarray | None) -> dict[str, Any]:
    """The sums of `_error_terms`, with the scales that keep them in range."""
    format = format_of(actual, "actual") if format is None else get_format(format, "format")

    def totals_at(**scales: float) -> dict[str, Any]:
        return scan(_error_terms, (actual, reference), format, where=where, **scales) | scales

    totals = totals_at(error_scale=1, scale=1)
    error_scale, scale = _scale_for(totals["max_error"]), _scale_for(totals["max_reference"])
    return totals if (error_scale, scale) == (1, 1) else totals_at(error_scale=error_scale, scale=scale)


def _metrics(totals: dict[str, Any]) -> Metrics:
    error_scale, scale = totals["error_scale"], totals["scale"]
    finite = totals["finite"] or 1
    error_norm, norm = math.sqrt(totals["error_squares"]), math.sqrt(totals["squares"])
    relative_l2 = ratio(error_norm, norm) * scale / error_scale
    floor = math.inf if totals["non_finite"] else 0.0
    return Metrics(
        relative_l2=max(floor, relative_l2),
        max_error=max(floor, totals["max_error"]),
        max_ulps=max(floor, totals["max_ulps"]),
        mean_ulps=totals["ulps"] / finite,
        typical_ulps=ratio(totals["sizes"], totals["units"]) / error_scale,
        rmse=error_norm / math.sqrt(finite) / error_scale,
        mean_error=totals["errors"] / finite / error_scale,
        bias=ratio(totals["products"], totals["squares"]) * scale / error_scale,
        finite_relative_l2=relative_l2,
        reference_rms=norm / math.sqrt(finite) / scale,
        reference_max=totals["max_reference"],
        **{
            name: totals[name]
            for name in ("count", "differing", "non_finite", "overflows", "clipped", "underflows", "subnormals")
        },
    )


def error_table(rows: Mapping[str, Metrics], title: str = "") -> Table:
    """The main figures of each result, after its name if there is a title."""
    columns = [title, "rel L2", "max error", "typical ULPs", "bias", "bits"]
    cells: list[list[Any]] = [
        [name, found.relative_l2, found.max_error, found.ulps_to_show, found.bias, found.bits_text]
        for name, found in rows.items()
    ]
    return Table(columns, cells) if title else Table(columns[1:], [row[1:] for row in cells], "")


def ratio(part: float, whole: float) -> float:
    """`part / whole`, with 0 / 0 as 0."""
    return part / whole if whole else part * math.inf if part else 0.0


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def same(a: Value, b: Value) -> Value:
    """Equal, or both NaN."""
    return (a == b) | ((a != a) & (b != b))


def ulp(x: Value, format: Format) -> Value:
    """The spacing of `format` at the float64 `x`, as if its exponent had no upper limit."""
    if format.is_integer:
        return constant(1, F64, x.lanes)
    power = maximum((x.bits & _EXPONENT_MASK).view(F64), 2.0**format.min_exponent)
    spacing = power * 2.0**-format.fraction_bits
    for exponent in format.taper:
        spacing = where((power > 2.0**exponent) | (power < 2.0**-exponent), spacing * 2, spacing)
    return spacing


def ranked(score: Value, a: Value, g: Value) -> Terms:
    """Rank the elements by `score`, after any unmatched NaN or Inf."""
    return {SCORE: where(same(a, g), 0, where(is_finite(a) & is_finite(g), score, math.inf))}


def _scale_for(largest: float) -> float:
    """A power of two that keeps the squares of such numbers inside float64."""
    exponent = math.frexp(largest)[1]
    return 1 if abs(exponent) < _SAFE_TO_SQUARE else math.ldexp(1, min(-exponent, FLOAT64.max_exponent))


def _error_terms(format: Format, a: Value, g: Value, *, error_scale: Value, scale: Value) -> Terms:
    finite, differing = is_finite(a) & is_finite(g), ~same(a, g)
    error, reference = where(finite, a - g, 0), where(finite, g, 0)
    unit = ulp(reference, format)
    ulps = abs(error) / unit
    scaled_error, scaled = error * error_scale, reference * scale
    normal = 0 if format.is_integer else 2.0**format.min_exponent
    low, high = format.min_value, format.max_value
    return {
        "finite": finite,
        "errors": scaled_error,
        "error_squares": scaled_error * scaled_error,
        "squares": scaled * scaled,
        "products": scaled_error * scaled,
        "sizes": abs(scaled_error),
        "units": where(finite, unit, 0),
        "ulps": ulps,
        "max_error": abs(error),
        "max_ulps": ulps,
        "max_reference": abs(reference),
        "differing": differing,
        "non_finite": differing & ~finite,
        "overflows": is_finite(g) & ~finite,
        "clipped": ((a == high) & (g > high)) | ((a == low) & (g < low)),
        "underflows": (a == 0) & (g != 0) & (abs(g) < normal),
        "subnormals": (a != 0) & (abs(a) < normal),
    }
