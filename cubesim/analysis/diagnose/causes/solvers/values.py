"""The sums were right, and something happened to each value on the way out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.hypothesis import FITTED, Hypothesis
from cubesim.analysis.diagnose.causes.mismatch import FRACTAL, Patch, finite
from cubesim.analysis.diagnose.causes.solvers.scalings import common_ratio
from cubesim.analysis.diagnose.subject import values_at
from cubesim.formats.arrays import bits_of
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT64, FORMATS, Rounding
from cubesim.formats.convert import cast, convert, widen
from cubesim.formats.rounding import Conversion
from cubesim.ops.products import Head

ROUNDINGS = {
    Rounding.TRUNCATE: (Cause.TRUNCATED_OUTPUT, "truncated toward zero"),
    Rounding.FLOOR: (Cause.TRUNCATED_OUTPUT, "rounded down"),
    Rounding.CEIL: (Cause.TRUNCATED_OUTPUT, "rounded up"),
    Rounding.AWAY: (Cause.ROUNDING_MODE, "rounded ties away from zero"),
    Rounding.EVEN: (Cause.ROUNDING_MODE, "rounded to nearest, ties to even"),
    Rounding.ODD: (Cause.ROUNDING_MODE, "rounded to odd"),
}
_LIMITS = {limit for format in FORMATS if format.bits >= 4 for limit in (format.min_value, format.max_value)} | {-127}
_LOOKED_AT = 1 << 16
_FEWEST_VALUES, _FEWEST_ON_A_CURVE = 4, 100


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "a ReLU": lambda x: np.maximum(x, 0),
    "a ReLU6": lambda x: np.clip(x, 0, 6),
    "a GELU in its tanh form": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "a GELU in its erf form": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "a GELU in its sigmoid form": lambda x: x * _sigmoid(1.702 * x),
    "a SiLU": lambda x: x * _sigmoid(x),
    "a hard swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "a sigmoid": _sigmoid,
    "a hard sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "a tanh": np.tanh,
    "an absolute value": np.abs,
}


def fills(patch: Patch) -> Iterator[Hypothesis]:
    codes = bits_of(patch.mismatch.device).flat[patch.points[patch.wrong]]
    distinct, first, counts = np.unique(codes, return_index=True, return_counts=True)
    code, value = distinct[counts.argmax()], patch.device[patch.wrong][first[counts.argmax()]]
    usual = value == 0 or np.isnan(value) or len(set(code.tobytes())) == 1 < code.itemsize
    if np.isinf(value) or not (usual or len(np.unique(patch.expected[patch.wrong])) >= _FEWEST_VALUES):
        return
    explanation = f"The elements all hold {value:g} (0x{code:0{2 * code.itemsize}X}), as if never written"
    cause = Cause.UNWRITTEN_OUTPUT
    if np.isnan(value):
        explanation += ", or computed from padding that was never cleared"
        if padded := _scattered_over_padding(patch):
            cause, explanation = (
                padded,
                f"Whole lines are NaN, as when old data pads a sum of {patch.matrix.k} terms",
            )
    # Chance does not put a fill value in many places, however near the right ones it may be.
    freedom = -FITTED if usual and code.itemsize > 1 else FITTED
    predict = lambda _: np.array(value)  # noqa: E731
    yield Hypothesis(cause, explanation, predict, freedom=freedom, final=True, second_choice=bool(np.isnan(value)))


def overflows(patch: Patch) -> Iterator[Hypothesis]:
    """An elementwise operator gave NaN or Inf for just the operands beyond some size."""
    lost, x = ~np.isfinite(patch.device) & patch.wrong, _lone_operand(patch)
    if x is None or not lost.any():
        return
    around = Patch.lattice(patch.mismatch, patch.matrix, 128)
    points = np.append(np.flatnonzero(patch.mismatch.wrong.reshape(-1)[:_LOOKED_AT]), patch.points[lost])
    everything = values_at(x, points[~np.isfinite(values_at(patch.mismatch.device, points))])
    sizes = {"above": np.positive, "below minus": np.negative, "in size above": np.abs}
    for words, size in sizes.items():
        limit = size(everything).min()
        if (size(values_at(x, around.points))[np.isfinite(around.device)] < limit).all() and np.isfinite(
            around.device
        ).any():
            predict = partial(_lost_beyond, x, size, limit)
            explanation = (
                f"Operands {words} about {limit:.3g} gave {patch.device[lost][0]}, as when an intermediate overflows"
            )
            yield Hypothesis(Cause.INTERMEDIATE_OVERFLOW, explanation, predict, freedom=8, final=True, stated=True)
            return


def _lost_beyond(x: np.ndarray, size: np.ufunc, limit: float, patch: Patch) -> np.ndarray:
    lost = np.where(np.isfinite(patch.device), np.nan, patch.device)
    return np.where(size(values_at(x, patch.points)) >= limit, lost, patch.expected)


def _lone_operand(patch: Patch) -> np.ndarray | None:
    """The one array that an elementwise operator takes."""
    arrays = list(patch.mismatch.given(tuple(patch.mismatch.invocation.arguments)).values())
    alone = len(arrays) == 1 and arrays[0].shape == patch.mismatch.expected.shape and arrays[0].dtype != bool
    return arrays[0] if alone else None


def _scattered_over_padding(patch: Patch) -> Cause | None:
    """A NaN in an operand spoils single rows or columns. What is never written lies in blocks."""
    if not patch.matrix.form or not (getattr(patch.matrix.form, "length", 0) or patch.matrix.k) % (2 * FRACTAL):
        return None
    wrong = patch.matrix.view(patch.mismatch.wrong)
    if isinstance(patch.matrix.form, Head) and wrong[:, patch.columns].all():
        return Cause.UNMASKED_TAIL  # a weight of 0 does not hide a NaN among the values
    for lines in (wrong[:, patch.columns].all(1), wrong[patch.rows].all(0)):
        edges = 1 + np.flatnonzero(np.diff(lines))
        if np.count_nonzero(edges % 8) >= 3 and len(np.unique(np.diff(edges))) > 2:
            return Cause.K_PADDING if patch.product else Cause.UNMASKED_TAIL
    return None


def casts(patch: Patch) -> Iterator[Hypothesis]:
    """Other roundings and overflow rules."""
    format, steps = patch.mismatch.format, patch.mismatch.steps
    if format.is_integer:
        yield from _integer_casts(patch)
        return

    def by(cause: Cause, explanation: str, *others: Conversion) -> Hypothesis:
        return Hypothesis(cause, explanation, lambda patch: convert(patch.unrounded, *others, to=FLOAT64), final=True)

    extremes = ~np.isfinite(patch.device + patch.expected)[patch.wrong]
    if extremes.any():
        saturating = not steps[0].saturate
        explanation = f"Overflow {'saturates' if saturating else 'does not saturate'} at {steps[0].format.max_value:g}"
        yield by(Cause.SATURATED_OUTPUT, explanation, *(replace(step, saturate=saturating) for step in steps))
    errors = abs(patch.error[patch.wrong])
    if np.median(errors / (patch.spacing + patch.noise)[patch.wrong]) <= 2:
        for index, step in enumerate(steps):
            for mode, (cause, words) in ROUNDINGS.items():
                if mode != step.rounding:
                    others = *steps[:index], replace(step, rounding=mode), *steps[index + 1 :]
                    yield by(cause, f"The cast to {step.format} {words}", *others)
    if (
        np.median(finite(errors / abs(patch.unrounded[patch.wrong]))) > 1 / 32
        and not (patch.device[patch.wrong] == 0).all()
    ):
        return
    yield by(
        Cause.OUTPUT_PRECISION, "Subnormal results were flushed to zero", *steps[:-1], replace(steps[-1], flush=True)
    )
    if steps[0].format != format:
        yield by(Cause.OUTPUT_PRECISION, f"The result was never rounded to {steps[0].format}", *steps[1:])
    for narrow in (FLOAT16, BFLOAT16):
        if narrow != format:
            yield by(Cause.OUTPUT_PRECISION, f"The result passed through {narrow}", Conversion(narrow), *steps)
        if narrow.fraction_bits < format.fraction_bits:
            yield by(
                Cause.OUTPUT_PRECISION,
                f"The result was truncated to {narrow}",
                Conversion(narrow, Rounding.TRUNCATE),
                *steps,
            )


def _integer_casts(patch: Patch) -> Iterator[Hypothesis]:
    format = patch.mismatch.format

    def rounded(mode: Rounding, patch: Patch) -> np.ndarray:
        return widen(cast(patch.unrounded, format, rounding=mode))

    def wrapped(patch: Patch) -> np.ndarray:
        return widen(cast(patch.total if patch.product else patch.unrounded, format, saturate=False))

    if np.isin(patch.expected, (format.min_value, format.max_value)).any():
        yield Hypothesis(Cause.SATURATED_OUTPUT, f"The result wrapped round where {format} should saturate", wrapped)
    if np.array_equal(patch.unrounded, patch.expected):
        if format.bits > 16:
            explanation = "The sums wrapped round in int16"
            yield Hypothesis(
                Cause.NARROW_ACCUMULATOR, explanation, lambda patch: (patch.unrounded + 2**15) % 2**16 - 2**15
            )
        return
    for mode, (cause, words) in ROUNDINGS.items():
        if mode != Rounding.ODD:
            yield Hypothesis(cause, f"The cast to {format} {words}", partial(rounded, mode))
    yield Hypothesis(
        Cause.ROUNDING_MODE, "A half was added and the sum rounded down", lambda patch: np.floor(patch.unrounded + 0.5)
    )
    yield Hypothesis(
        Cause.ROUNDING_MODE, "A half was added and the sum truncated", lambda patch: np.trunc(patch.unrounded + 0.5)
    )
    for narrow in (FLOAT16, BFLOAT16):
        through = partial(lambda step, patch: convert(patch.unrounded, step, to=FLOAT64), Conversion(narrow))
        yield Hypothesis(Cause.OUTPUT_PRECISION, f"The result passed through {narrow}", through)
        away = partial(lambda through, patch: widen(cast(through(patch), format, rounding="away")), through)
        yield Hypothesis(Cause.ROUNDING_MODE, f"The result passed through {narrow}, and ties went away from zero", away)


def activations(patch: Patch) -> Iterator[Hypothesis]:
    """The device's values as a function of the right ones."""
    usable = patch.wrong & np.isfinite(patch.device) & ~np.isnan(patch.unrounded)
    right, device = patch.unrounded[usable], patch.device[usable]
    if not len(right):
        return
    yield from _clamps(patch, right, device)
    # A quantiser has no epilogue: what it does with negative values is its clamp.
    quantises = patch.mismatch.format.is_integer and patch.mismatch.roles.determined and not patch.matrix.form
    cause = Cause.SATURATED_OUTPUT if quantises else Cause.FUSED_ACTIVATION
    for words, function in ACTIVATIONS.items():
        if np.mean(abs(function(right[:32]) - device[:32]) <= abs(right[:32] - device[:32]) / 4) >= 0.75:
            predict = partial(lambda function, patch: function(patch.unrounded), function)
            yield Hypothesis(cause, f"The output went through {words}", predict, freedom=4, precision=2.0**-20)
    if len(right) >= _FEWEST_VALUES and (right < 0).all() and (slope := common_ratio(patch, usable)):
        explanation = f"Negative results are {slope:.8g} times what they should be, as after a leaky ReLU"
        if (Patch.lattice(patch.mismatch, patch.matrix, 32).expected > 0).any():
            yield Hypothesis(cause, explanation, partial(_leaky, slope), freedom=FITTED)


def _leaky(slope: float, patch: Patch) -> np.ndarray:
    return np.where(patch.unrounded < 0, slope, 1) * patch.unrounded


def _clamps(patch: Patch, right: np.ndarray, device: np.ndarray) -> Iterator[Hypothesis]:
    highs, lows = np.unique(device[device < right]), np.unique(device[device > right])
    if len(highs) > 1 or len(lows) > 1:
        return
    # A limit that this patch does not reach may show elsewhere.
    around = Patch.lattice(patch.mismatch, patch.matrix, 128)
    high, low = highs.max(initial=-np.inf), lows.min(initial=np.inf)
    high = high if len(highs) else _limit(around.device, around.wrong & (around.device < around.expected), np.inf)
    low = low if len(lows) else _limit(around.device, around.wrong & (around.device > around.expected), -np.inf)
    limits = [limit for limit in (low, high) if np.isfinite(limit) and limit]
    well_known = all(limit in _LIMITS for limit in limits)
    if low >= high or not limits or not (well_known or (~around.wrong).any() or len(limits) == 2):
        return  # a ReLU, or a fill value
    yield Hypothesis(
        Cause.SATURATED_OUTPUT,
        f"The output was clamped to [{low:g}, {high:g}]",
        lambda patch: np.clip(patch.unrounded, low, high),
        freedom=4 if well_known else FITTED * len(limits),
    )


def _limit(device: np.ndarray, where: np.ndarray, default: float) -> float:
    values = np.unique(device[where])
    return values[0] if len(values) == 1 else default


def other_function(patch: Patch) -> Iterator[Hypothesis]:
    """The error is a smooth function of an elementwise operator's operand, or else of the right result."""
    x, usable = _lone_operand(patch), patch.wrong & np.isfinite(patch.device)
    keys, first = np.unique((patch.expected if x is None else values_at(x, patch.points))[usable], return_index=True)
    errors, slack = patch.error[usable][first], patch.slack[usable][first]
    if len(keys) < _FEWEST_ON_A_CURVE or np.median(abs(errors) / slack) < 4:
        return
    # On a smooth curve, neighbours have much the same error, and much the same value.
    alike = abs(np.diff(errors)) <= abs(errors[1:]) / 4 + 2 * slack[1:]
    device = patch.device[usable][first]
    if (
        alike.mean() >= 0.9
        and np.percentile(abs(np.diff(device)), 75) <= np.subtract(*np.percentile(device, [75, 25])) / 8
    ):
        cause, words = (
            (Cause.WRONG_FORMULA, "its operand") if x is not None else (Cause.FUSED_ACTIVATION, "the right result")
        )
        ends = (f"{keys[at]:.4g} gives {device[at]:.4g}" for at in (0, len(keys) // 2, -1))
        explanation = f"The output is some other function of {words}: {', '.join(ends)}"
        yield Hypothesis(cause, explanation, support=f"{len(keys):,} sampled values lie on one smooth curve.")
