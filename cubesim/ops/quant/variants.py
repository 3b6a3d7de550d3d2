"""Other ways to a quantised product, right and wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cubesim.errors import CubeSimError
from cubesim.formats.arrays import as_array
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16
from cubesim.formats.convert import cast, widen
from cubesim.ops.plan import Operator, Plan
from cubesim.ops.quant.operands import Operands, holds_words
from cubesim.ops.quant.pipeline import reference
from cubesim.ops.traits import Arguments, Mistake, Route

KERNELS = {
    "stock": "the stock operator's kernel",
    "catlass": "as CATLASS's kernels",
    "expanded": "a expanded into digits",
}


def other_kernels(operator: Operator[...], plan: Plan, arguments: Arguments) -> Iterator[Route]:
    """For an operator that takes `kernel`. The expansions count only where the stock operator would choose them."""
    if plan.format.bits == 32 and plan.format.is_integer:
        return
    seen = {plan.notes}
    for kernel in ("stock", "catlass"):
        try:
            notes = operator.plan(**{**arguments, "kernel": kernel}).notes
        except CubeSimError:
            continue
        if notes not in seen:
            seen.add(notes)
            yield Route(KERNELS[kernel], {"kernel": kernel})
    yield Route("dequantised exactly, then rounded", run=lambda: cast(operator.reference(**arguments), plan.format))


def scale_mistakes(operands: Operands, plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    scales = {name: each.values for name, each in operands.scales.items()}
    if "b_offset" in scales:
        offset = widen(as_array(arguments["b_offset"], "b_offset"))
        yield Mistake("wrong_zero_point", "The weights' offset is missing", {"b_offset": 0 * offset})
        yield Mistake("wrong_zero_point", "The weights' offset was subtracted, not added", {"b_offset": -offset})
        b = operands.b
        if b.dtype == np.int8 and b.ndim == 2 and offset.size in (1, b.shape[1]) and not operands.group_size:
            wrapped = {"b": b + cast(offset.reshape(-1), INT8), "b_offset": 0 * offset}
            yield Mistake(
                "intermediate_overflow", "The weights' offset was added in int8, which wrapped round", wrapped
            )
        if "b_scale" in scales:
            late = _divided(offset, widen(as_array(arguments["b_scale"], "b_scale")))
            yield Mistake("wrong_zero_point", "The weights' offset was added after the scale", {"b_offset": late})
    if "a_scale" in scales and "b_scale" in scales:
        exchanged = {"a_scale": arguments["b_scale"], "b_scale": arguments["a_scale"]}
        yield Mistake("swapped_operands", "The scales of a and b were exchanged", exchanged)
    if operands.group_size:
        groups = ceil_div(len(operands.groups()), 2)
        wider = {name: _first_groups(x, name, groups) for name, x in scales.items()}
        changes = {**wider, "group_size": 2 * operands.group_size}
        changes["block_size"] = arguments["block_size"] or operands.group_size
        yield Mistake("wrong_attribute", f"Each scale served {2 * operands.group_size} values of K", changes)
    elif scales and operands.a.itemsize == 1 and not any(holds_words(x.dtype) for x in scales.values()):
        yield from _misordered_steps(operands, plan)


def _misordered_steps(operands: Operands, plan: Plan) -> Iterator[Mistake]:
    if operands.bias is not None and operands.has_integer_bias:
        late = cast(operands.bias, FLOAT32)
        yield Mistake("misplaced_bias", "The int32 bias was added after the scales instead of before", {"bias": late})
    elif operands.bias is not None:
        for early in (("b_scale", "a_scale"), *[("a_scale",)] * (len(operands.scales) > 1)):
            explanation = f"The bias was added before {'the scales' if early[1:] else early[0]} instead of after"
            yield Mistake("misplaced_bias", explanation, run=partial(_reordered, operands, plan, np.asarray, early))
    narrowings: dict[tuple[str, str], Callable[[np.ndarray], np.ndarray]] = {
        ("intermediate_overflow", "were cast to float16"): partial(cast, dtype=FLOAT16),
        ("intermediate_overflow", "wrapped round in int16"): partial(cast, dtype=INT16, saturate=False),
        ("intermediate_overflow", "saturated in int16"): partial(cast, dtype=INT16),
        ("output_precision", "were rounded to bfloat16"): partial(cast, dtype=BFLOAT16),
    }
    for (cause, words), narrow in narrowings.items():
        run = partial(_reordered, operands, plan, narrow, ())
        yield Mistake(cause, f"The sums {words} before they were scaled", run=run)


def _reordered(
    operands: Operands, plan: Plan, narrow: Callable[..., np.ndarray], on_bias: tuple[str, ...]
) -> np.ndarray:
    """The result if the sums are narrowed first, and these scales multiply a float bias too."""
    whole, start = tuple(slice(0, extent) for extent in operands.shape), operands.bias
    values = widen(narrow(reference(replace(operands, bias=start if operands.has_integer_bias else None, scales={}))))
    bias = widen(operands.addend(whole))
    with np.errstate(all="ignore"):
        for name in ("b_scale", "a_scale"):
            scale = widen(operands.scale(name, whole))
            values, bias = values * scale, bias * scale if name in on_bias else bias
        return cast(values + bias, plan.format)


def _divided(offset: np.ndarray, scale: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(all="ignore"):
            return offset / scale
    except ValueError:  # they have different granularities
        return offset


def _first_groups(values: np.ndarray, name: str, groups: int) -> np.ndarray:
    return values[..., :groups, :].swapaxes(-1, -2) if name == "a_scale" else values[..., :groups, :]
