"""Fixpipe's modes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cubesim.engine.fixpipe import SHIFTED_RANGE, Stages, write_out
from cubesim.errors import invalid
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import (
    BFLOAT16,
    E4M3,
    FLOAT16,
    FLOAT32,
    HIFLOAT8,
    INT8,
    INT32,
    UINT8,
    Format,
    Rounding,
    get_format,
)
from cubesim.formats.convert import allocate_like, cast, convert, widen
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import launched
from cubesim.ops.quant.param import SHORT_SCALE_STEPS, are_signed, as_words, pack_quant_param, unpack
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.call import (
    as_number,
    elementwise_reference,
    operand_steps,
    vector_chip,
)


@dataclass(frozen=True)
class Mode:
    """One of the vendor's quantisation modes. A scaled mode has a twin, prefixed V, with one word per column."""

    name: str
    source: Format
    target: Format
    scaled: bool = True
    any_float: bool = False  # only for chips with `fixpipe_scales_any_float`
    rounding: Rounding = Rounding.EVEN


MODES = (
    Mode("NoQuant", FLOAT32, FLOAT32, scaled=False),
    Mode("NoQuant", INT32, INT32, scaled=False),
    Mode("F322F16", FLOAT32, FLOAT16, scaled=False),
    Mode("F322BF16", FLOAT32, BFLOAT16, scaled=False),
    Mode("DEQF16", INT32, FLOAT16),
    Mode("REQ8", INT32, INT8),
    Mode("REQ8", INT32, UINT8),
    Mode("QF322B8_PRE", FLOAT32, INT8),
    Mode("QF322B8_PRE", FLOAT32, UINT8),
    Mode("QS322BF16_PRE", INT32, BFLOAT16, any_float=True),
    Mode("QF322F16_PRE", FLOAT32, FLOAT16, any_float=True),
    Mode("QF322BF16_PRE", FLOAT32, BFLOAT16, any_float=True),
    Mode("QF322F32_PRE", FLOAT32, FLOAT32, any_float=True),
    Mode("QF322FP8_PRE", FLOAT32, E4M3, any_float=True),
    Mode("QF322HIF8_PRE", FLOAT32, HIFLOAT8, any_float=True, rounding=Rounding.AWAY),
    Mode("QF322HIF8_PRE_HYBRID", FLOAT32, HIFLOAT8, any_float=True, rounding=Rounding.HYBRID),
)

_FIXPIPE_ROLES = Roles(summands=("acc",), scales=("scale",), determined=True)
_SCALE_CLAIMS = (
    Claim("Fixpipe scale", "10 fraction bits, the rest ignored", Evidence.DOCUMENTED),
    Claim("Fixpipe product", "rounded to float32 before the cast", Evidence.GOLDEN, "its true width is unpublished"),
)
_CAST = Claim("Fixpipe cast", "one rounding", Evidence.DOCUMENTED)
_LEAKY = Claim("Fixpipe slope", "a second scale of 10 fraction bits", Evidence.ASSUMED)


@Operator
def fixpipe(
    acc: Any,
    out_dtype: Any = None,
    *,
    mode: str | None = None,
    scale: Any = None,
    offset: Any = None,
    param: Any = None,
    relu: bool = False,
    negative_slope: float = 0.0,
    clip: float | None = None,
    chip: ChipLike = "910b",
) -> Call:
    """Write float32 or int32 accumulators out as Fixpipe does.

    Name the result by `out_dtype` or by the vendor's `mode` ("DEQF16", "VREQ8", ...). Give `scale` and `offset`, or
    the words of `pack_quant_param` as `param`: one, or one per column. ReLU, leaky with a `negative_slope`, acts
    before the offset. `clip` is an upper limit on the result.
    """
    acc, chip = as_array(acc, "acc"), vector_chip(chip)
    source = launched(format_of(acc, "acc"))
    if source not in (FLOAT32, INT32):
        raise invalid(f"acc must be float32 or int32, as the cube leaves it, got {source}")
    if param is not None and (scale is not None or offset is not None):
        raise invalid("param already holds the scale and offset; pass either param or those")
    slope = as_number(negative_slope, "negative_slope")
    target = None if out_dtype is None else get_format(out_dtype, "out_dtype")
    scaled = scale is not None or offset is not None or param is not None
    choices = _modes(source, target, mode, scaled, chip)
    if param is None:
        words = as_array(pack_quant_param(1 if scale is None else scale, offset, signed=target != UINT8), "scale")
    else:
        words = as_words(param, "param")
    _check_words(words, "scale or offset" if param is None else "param", acc.shape, mode)
    chosen = _by_sign(choices, words)
    format = chosen.target
    if offset is not None and format not in (INT8, UINT8):
        raise invalid(f"offset applies only to int8 and uint8 output, not to {format}")
    if slope and format == INT32:
        raise invalid("negative_slope needs a scale, which int32 output does not have")

    stages = unpack(words)
    stages = Stages(
        stages.shift if source == INT32 and chip.fixpipe_shifts else None,
        stages.scale if chosen.scaled or slope else None,
        cast(slope, FLOAT32) if slope else None,
        stages.offset if format in (INT8, UINT8) else None,
        None if clip is None else cast(_as_limit(clip), format, saturate=format.inf_code is None),
    )
    relu = bool(relu or slope)
    steps = {"acc": operand_steps(acc, "acc", source)}
    if scale is not None:
        steps["scale"] = SHORT_SCALE_STEPS
    casts = () if format.is_integer or format == FLOAT32 else (chip.cast(format, chosen.rounding),)
    claims = (*(_SCALE_CLAIMS if chosen.scaled else (_CAST,)), *([_LEAKY] if slope else []), chip.claim("saturate"))
    notes = (f"Fixpipe mode {'V' if words.size > 1 else ''}{chosen.name}",)
    plan = Plan(
        "fixpipe", chip, acc.shape, format, steps, casts, roundings=int(chosen.scaled), claims=claims, notes=notes
    )

    def run(casts: tuple[Conversion, ...] = casts, format: Format = format) -> np.ndarray:
        accumulators = cast(acc, source) if steps["acc"] else acc
        return write_out(accumulators, stages, relu, casts, allocate_like(acc, format))

    def reference() -> np.ndarray:
        options = {
            "scale": scale,
            "offset": offset,
            "param": param,
            "relu": relu,
            "negative_slope": slope,
            "clip": clip,
        }
        return unrounded_fixpipe(acc, format, shifts=stages.shift is not None, **options)

    def rounded_once() -> np.ndarray:
        return convert(widen(acc) * stages.scale, *casts, to=format)

    def routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
        if chosen.scaled and casts and not relu and clip is None and stages.shift is None:
            yield Route("the product not rounded to float32", run=rounded_once)

    accumulators = partial(run, (), FLOAT32) if casts and clip is None else None
    return Call(plan, run, reference, accumulators, _FIXPIPE_ROLES, routes, _fixpipe_mistakes)


def unrounded_fixpipe(
    acc: Any,
    out_dtype: Any = None,
    *,
    mode: str | None = None,
    scale: Any = None,
    offset: Any = None,
    param: Any = None,
    relu: bool = False,
    negative_slope: Any = 0.0,
    clip: float | None = None,
    shifts: bool = False,
    chip: ChipLike = "910b",
) -> np.ndarray:
    """Fixpipe's stages in float64, for accumulators of any dtype. Parameters that come unpacked are not rounded."""
    words = None if param is None else as_words(param, "param")
    stages = Stages(scale=scale, offset=offset) if words is None else unpack(words)
    if out_dtype is None and mode is not None and str(mode).upper().removeprefix("V") in ("REQ8", "QF322B8_PRE"):
        out_dtype = INT8 if words is None or are_signed(words).all() else UINT8
    format = FLOAT32 if out_dtype is None else get_format(out_dtype, "out_dtype")

    def formula(x: np.ndarray, shift: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
        if shifts:
            x = np.where(shift, np.clip(x / 2**shift, *SHIFTED_RANGE), x)
        if relu or negative_slope:
            x = np.where(x <= 0, x * negative_slope + 0, x)
        x = x * scale
        if format in (INT8, UINT8):
            x = np.clip(x + offset, format.min_value, format.max_value)
        return x if clip is None else np.minimum(x, _as_limit(clip))

    defaults = ((stages.shift, 0.0), (stages.scale, 1.0), (stages.offset, 0.0))
    parameters = [as_array(default if x is None else x, "a parameter") for x, default in defaults]
    return elementwise_reference(formula, as_array(acc, "acc"), *parameters)


fixpipe.unquantized = unrounded_fixpipe


def _fixpipe_mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    if arguments["relu"] or arguments["negative_slope"]:
        yield Mistake("missing_activation", "The ReLU was not applied", {"relu": False, "negative_slope": 0.0})
    if arguments["offset"] is not None:
        yield Mistake("wrong_zero_point", "The offset is missing", {"offset": np.zeros(())})
        negated = -widen(as_array(arguments["offset"], "offset"))
        yield Mistake("wrong_zero_point", "The offset was subtracted instead of added", {"offset": negated})
    if arguments["scale"] is not None and (scale := as_array(arguments["scale"], "scale")).size > 1:
        yield Mistake("misplaced_scale", "Every column took the first scale", {"scale": scale.flat[0]})


def _modes(source: Format, target: Format | None, name: Any, scaled: bool, chip: Chip) -> list[Mode]:
    """The modes that fit the request: one, or the int8 and uint8 forms of one."""
    offered = [mode for mode in MODES if chip.fixpipe_scales_any_float or not mode.any_float]
    fitting = [mode for mode in offered if mode.source == source and mode.scaled >= scaled]
    accepted = f"{chip} writes {source} {'with a scale ' if scaled else ''}as"
    if name is not None:
        word = str(name).upper()
        named = [mode for mode in fitting if word in (mode.name.upper(), mode.scaled and f"V{mode.name}")]
        if not named:
            raise invalid(f"mode is {name!r}; {accepted} {', '.join(dict.fromkeys(mode.name for mode in fitting))}")
        fitting, accepted = named, f"mode {name} writes"
    elif target is None and not scaled:
        target = source
    found = [mode for mode in fitting if mode.target == target or (target is None and name is not None)]
    if not found:
        raise invalid(f"out_dtype is {target}; {accepted} {', '.join(dict.fromkeys(str(m.target) for m in fitting))}")
    return [mode for mode in found if mode.name == found[0].name]


def _by_sign(choices: list[Mode], words: np.ndarray) -> Mode:
    if choices[0].target not in (INT8, UINT8):
        return choices[0]
    for mode in choices:
        if (are_signed(words) == mode.target.signed).all():
            return mode
    wanted = f"{choices[0].target} output" if len(choices) == 1 else "one output type"
    raise invalid(f"bit 46 of param (1 for int8, 0 for uint8) must choose {wanted} in every word; see `signed`")


def _check_words(words: np.ndarray, name: str, shape: tuple[int, ...], mode: str | None) -> None:
    check_broadcasts_to(words.shape, name, shape)
    if words.ndim > 1 and words.shape[-2] != 1:
        raise invalid(f"{name} has shape {words.shape}; Fixpipe takes one value, or one per column, but not per row")
    if mode is not None and words.size > 1 and not str(mode).upper().startswith("V"):
        raise invalid(f"mode {mode} takes one {name}, got {words.size}; V{mode} takes one per column")


def _as_limit(clip: Any) -> np.ndarray:
    limit = as_number(clip, "clip")
    if np.isnan(limit):
        raise invalid("clip must not be NaN")
    return limit
