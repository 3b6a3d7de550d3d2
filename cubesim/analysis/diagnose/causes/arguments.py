"""Hypotheses that the device computed correctly, but with other settings or operands than were meant."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.case import LERP_OPERANDS, DiagnosedCase, Hypothesis, Outcome, seen
from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.mismatch import Scene
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Rounding
from cubesim.formats.convert import cast, convert, widen
from cubesim.formats.mx import MXArray
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chips import ASCEND_910B, ASCEND_950
from cubesim.hardware.layouts import from_layout, layout_shape, to_layout
from cubesim.hardware.lookup import get_chip
from cubesim.hardware.sparsity import SparseWeights
from cubesim.ops.plan import Plan

TILES = (16, 32, 64, 128, 256, 512)
_MATH_TYPES = {0: "0 (KEEP_DTYPE)", 3: "3 (USE_HF32), or 1", 2: "2 (USE_FP16)"}
_HF32_RULES = {
    Rounding.EVEN: "rounded to HF32 with ties to even",
    Rounding.AWAY: "rounded to HF32 with ties away from zero",
    Rounding.TRUNCATE: "truncated to HF32",
}
_MOST_BIAS_COPIES = 64


def other_settings(scene: Scene) -> Iterator[Hypothesis]:
    """Each mix of cube_math_type, chip and HF32 rule that gives other numbers, the fewest changes first."""
    case, own = scene.case, scene.case.plan.chip
    if "chip" not in case.arguments:
        return
    math_types = [None, *_MATH_TYPES] if "cube_math_type" in case.arguments else [None]
    chips = [None, *(chip for chip in (ASCEND_910B, ASCEND_950) if chip.arch != own.arch)]
    mixes = itertools.product(math_types, chips, [None, *_HF32_RULES] if case.factors else [None])
    tried = {_arithmetic(case.plan)}
    for math_type, chip, rule in sorted(mixes, key=lambda mix: -mix.count(None)):
        changes: dict[str, Any] = {"chip": get_chip(chip or own, hf32_rounding=rule)}
        if math_type is not None:
            changes["cube_math_type"] = math_type
        try:
            plan = case.prepare(changes).plan
        except CubeSimError:
            continue
        if _arithmetic(plan) in tried:
            continue
        tried.add(_arithmetic(plan))
        clauses = {
            Cause.CUBE_MATH_TYPE: math_type is not None and f"with cube_math_type {_MATH_TYPES[math_type]}",
            Cause.CHIP: chip and f"as on an {chip}",
            Cause.HF32_RULE: rule and f"with operands {_HF32_RULES[rule]}",
        }
        cause = next(cause for cause, clause in clauses.items() if clause)
        story = f"The output was computed {', '.join(str(clause) for clause in clauses.values() if clause)}"
        yield Hypothesis(cause, story, changes)
        if rule is Rounding.TRUNCATE and case.addend and case.arguments[case.addend].dtype == np.float32:
            bias = convert(case.arguments[case.addend], plan.chip.hf32(rule), to=FLOAT32)
            story += ", the bias too, as the vendor's convolution golden does"
            yield Hypothesis(cause, story, changes | {case.addend: bias})


def _arithmetic(plan: Plan) -> Any:
    vector_unit = None if plan.accumulation and plan.kind else plan.chip.arch
    return tuple(plan.operand_steps.items()), plan.output_steps, vector_unit


def other_precisions(scene: Scene) -> Iterator[Hypothesis]:
    case = scene.case
    operands = {name: case.arguments[name] for name in case.factors}
    if not operands or any(getattr(x, "dtype", None) not in (FLOAT32.dtype, FLOAT16.dtype) for x in operands.values()):
        return
    format = min((format_of(x, name) for name, x in operands.items()), key=lambda format: format.bits)
    steps = {
        "Subnormal operands were flushed to zero": Conversion(format, flush=True),
        "The operands were rounded to bfloat16": Conversion(BFLOAT16),
        "The operands were rounded to float16": Conversion(FLOAT16),
    }
    for story, step in steps.items():
        changes = {name: cast(convert(x, step, to=FLOAT32), x.dtype) for name, x in operands.items()}
        yield Hypothesis(Cause.OPERAND_PRECISION, story, changes)


def other_biases(scene: Scene) -> Iterator[Hypothesis]:
    case, name = scene.case, scene.case.addend
    if name is None:
        return
    bias = np.asarray(case.arguments[name])
    label, absent = "The bias" if name == "bias" else f"The addend {name}", {name: np.zeros_like(bias)}
    yield Hypothesis(Cause.MISSING_BIAS, f"{label} is missing", absent)
    for copies in {2, _bias_copies(scene)}:
        story = f"{label} was added {'twice' if copies == 2 else f'{copies} times'}"
        # The cast of the multiple could round it, or overflow where the accumulator does not.
        predict = partial(repeated, scene, absent, copies)
        yield Hypothesis(Cause.DOUBLED_BIAS, story, predict=predict, freedom=0 if copies == 2 else 6)
    if bias.ndim != 1:
        return
    for tile in TILES:
        if tile < len(bias):
            story = f"Every tile of {tile} took its bias from bias[0:{tile}]"
            yield Hypothesis(Cause.MISPLACED_BIAS, story, {name: np.resize(bias[:tile], len(bias))})
    if not case.has_centre:
        return
    values = widen(bias).reshape(-1, *[1] * case.image_rank)
    shape = scene.device.shape
    if values.ndim == 1 and len(shape) > 1 and shape[-2] <= shape[-1]:
        moved = values[: shape[-2], None] - values
        story = "The bias was added by row instead of by column"
        yield Hypothesis(Cause.MISPLACED_BIAS, story, predict=lambda: scene.with_centre(scene.expected.centre + moved))
    if scene.expected.steps:
        story = f"The bias was added after the sum was rounded to {scene.format}"
        yield Hypothesis(
            Cause.LATE_BIAS, story, predict=lambda: scene.with_centre(widen(case.outcome(absent).output) + values)
        )


def repeated(scene: Scene, absent: dict[str, Any], copies: int) -> Outcome:
    """The outcome if the part that the changes `absent` take away came `copies` times."""
    centre = widen(scene.expected.centre)
    return scene.with_centre(centre + (copies - 1) * (centre - widen(scene.case.outcome(absent).centre)))


def _bias_copies(scene: Scene) -> int:
    if scene.products is None or not len(sample := scene.sample.finite.affordable(scene.products.depth, 32)):
        return 2
    copies = 1 + np.median((sample.device - sample.centre) / scene.products.at(sample.points, {})[1])
    return round(copies) if 2 < copies < _MOST_BIAS_COPIES else 2


def layouts_for(x: np.ndarray, role: str) -> dict[str, bool]:
    """The layouts that a "matrix", "image" or "filter" could be mistaken for, and whether each is blocked."""
    if role == "matrix":
        names = {"transposed": False, "zN": True, "nZ": True, "zZ": True, "nN": True, "L0C": True}
        return names if x.ndim > 1 else {}
    blocked = {"image": ("NC1HWC0", "NDC1HWC0"), "filter": ("FRACTAL_Z", "FRACTAL_Z_3D")}[role]
    return {"NDHWC": False, blocked[1]: True} if x.ndim == 5 else {"NHWC": False, blocked[0]: True}


def stored_as(layout: str, x: np.ndarray, c0: int | None = None) -> np.ndarray:
    """What a row-major reader sees in a buffer that holds `x` in `layout`."""
    return to_layout(_with_axes(x, layout), layout, c0=c0).reshape(-1)[: x.size].reshape(x.shape)


def read_as(layout: str, x: np.ndarray) -> np.ndarray:
    """What a reader of `layout` sees in a buffer that holds `x` row-major, with zeros beyond it."""
    shape = _with_axes(x, layout).shape
    buffer = np.zeros(layout_shape(layout, shape, x.dtype), x.dtype)
    buffer.reshape(-1)[: x.size] = x.reshape(-1)
    return from_layout(buffer, layout, shape).reshape(x.shape)


def _with_axes(x: np.ndarray, layout: str) -> np.ndarray:
    """A 1-D convolution is a 2-D one of height 1."""
    return x[:, :, None] if x.ndim == 3 and layout in ("NHWC", "NC1HWC0", "FRACTAL_Z") else x


def _buffers(case: DiagnosedCase) -> Iterator[tuple[str, np.ndarray, Callable[[np.ndarray], dict[str, Any]]]]:
    """Each factor's elements, and the changes that put others in their place."""
    for name in case.factors:
        operand = case.arguments[name]
        field = {MXArray: "elements", SparseWeights: "values"}.get(type(operand))
        yield name, getattr(operand, field) if field else operand, partial(_with_elements, name, operand, field)


def _with_elements(name: str, operand: Any, field: str | None, elements: np.ndarray) -> dict[str, Any]:
    return {name: replace(operand, **{field: elements}) if field else elements}


def other_layouts(scene: Scene) -> Iterator[Hypothesis]:
    for name, x, change in _buffers(scene.case):
        role = {"x": "image", "grad_output": "image", "w": "filter"}.get(name, "matrix")
        if x.ndim < (2 if role == "matrix" else 3) or not x.size or not np.ptp(bits_of(x)):
            continue
        for layout, blocked in layouts_for(x, role).items():
            cause = Cause.FRACTAL_OPERAND if blocked else Cause.TRANSPOSED_OPERAND
            plain, other = ("row-major", layout) if role == "matrix" else ("channels-first", layout)
            other = "column-major" if layout == "transposed" else other
            yield Hypothesis(cause, f"Operand {name} was stored {other} but read {plain}", change(stored_as(layout, x)))
            yield Hypothesis(cause, f"Operand {name} was stored {plain} but read {other}", change(read_as(layout, x)))
        if role == "filter":
            taps = tuple(range(2, x.ndim))
            variants = {
                "had its two channel axes exchanged": x.swapaxes(0, 1).reshape(x.shape),
                "was stored with its taps first, as HWIO": x.transpose(*taps, 1, 0).reshape(x.shape),
                "had its taps transposed": x.swapaxes(-1, max(2, x.ndim - 2)).reshape(x.shape),
                "had its taps reversed": np.flip(x, taps),
            }
            for words, variant in variants.items():
                yield Hypothesis(Cause.TRANSPOSED_OPERAND, f"The filter {words}", change(variant))


def swapped_nibbles(scene: Scene) -> Iterator[Hypothesis]:
    options: list[list[tuple[str, dict[str, Any]]]] = []
    for name, x, change in _buffers(scene.case):
        format, swaps = format_of(x, name), []
        if format.bits == 4:
            axes = {"along its rows": -1, "down its columns": -2}
            swaps = [(f"{name} ({way})", change(_swap_pairs(x, axis))) for way, axis in axes.items() if -axis <= x.ndim]
        options.append([("", {}), *swaps])
    for choice in itertools.product(*options):
        if names := " and ".join(label for label, _ in choice if label):
            changes = {name: value for _, change in choice for name, value in change.items()}
            yield Hypothesis(Cause.SWAPPED_NIBBLES, f"The two nibbles of each byte were swapped in {names}", changes)


def _swap_pairs(x: np.ndarray, axis: int) -> np.ndarray:
    """An odd last element trades places with the zero beside it."""
    length = x.shape[axis]
    padded = np.pad(np.moveaxis(bits_of(x), axis, -1), [(0, 0)] * (x.ndim - 1) + [(0, length % 2)])
    return np.moveaxis(padded[..., np.arange(length) ^ 1], -1, axis).view(x.dtype)


def shifted_scales(scene: Scene) -> Iterator[Hypothesis]:
    operands = {name: x for name in scene.case.factors if isinstance(x := scene.case.arguments[name], MXArray)}
    variants = {name: dict(_scale_variants(x)) for name, x in operands.items()}
    for names in [*([name] for name in operands), *([list(operands)] if len(operands) > 1 else [])]:
        for words in variants[names[0]]:
            if all(words in variants[name] for name in names):
                story = f"The MX scales of {' and '.join(names)} were {words[0]}"
                yield Hypothesis(Cause.SHIFTED_MX_SCALES, story, {name: variants[name][words] for name in names})


def _scale_variants(x: MXArray) -> Iterator[tuple[tuple[str, str], MXArray]]:
    """By what happened to them, and what came in at the edge."""
    stored, scales = bits_of(x.scales), x.block_scales()
    blocks = np.arange(-(-x.shape[x.axis] // x.block_size))

    def by_block(values: np.ndarray) -> MXArray:
        return MXArray.from_block_scales(x.elements, values, x.axis, x.block_size)

    for shift in (1, -1, 2, -2):
        amount = f"{abs(shift)} block{'s' * (abs(shift) > 1)} too {'late' if shift > 0 else 'early'} along K"
        for edge, picks in {
            "wrap": (blocks + shift) % len(blocks),
            "clamp": np.clip(blocks + shift, 0, len(blocks) - 1),
            "spare": (blocks + shift) % scales.shape[x.axis],
        }.items():
            yield (f"read {amount}", edge), by_block(scales.take(picks, x.axis))
        beyond = ((blocks + shift < 0) | (blocks + shift >= len(blocks))).reshape(-1, *[1] * (x.ndim - 1 - x.axis))
        for fill in (0, 127):
            filled = np.where(beyond, np.uint8(fill), scales.take(blocks + shift, x.axis, mode="clip"))
            yield (f"read {amount}", str(fill)), by_block(filled)
        amount = f"{abs(shift)} byte{'s' * (abs(shift) > 1)} too {'far' if shift > 0 else 'early'}"
        yield (f"read from an address {amount}", ""), replace(x, scales=np.roll(stored, -shift))
    yield ("swapped within each pair", ""), replace(x, scales=stored[..., ::-1])
    yield ("all read from the first block", ""), by_block(scales.take(0 * blocks, x.axis))
    yield ("stored one per block but read in pairs", ""), replace(x, scales=scales.reshape(stored.shape))
    yield ("stored in pairs but read one per block", ""), by_block(stored.reshape(scales.shape))
    if x.ndim > 1:
        across = x.ndim - 1 if x.axis == x.ndim - 2 else x.ndim - 2
        for shift in (1, -1):
            story = f"taken from the {'next' if shift > 0 else 'previous'} {'column' if across > x.axis else 'row'}"
            yield (story, ""), replace(x, scales=np.roll(stored, -shift, across))
        yield ("stored transposed", ""), replace(x, scales=stored.swapaxes(-2, -3).reshape(stored.shape))


def other_lerps(scene: Scene) -> Iterator[Hypothesis]:
    case = scene.case
    if not case.is_lerp:
        return
    story = "The operands start and end were exchanged, or the weight was 1 - weight"
    yield Hypothesis(Cause.SWAPPED_OPERANDS, story, {"start": case.arguments["end"], "end": case.arguments["start"]})
    for name in LERP_OPERANDS:
        x = case.arguments[name]
        if np.ndim(x) > 1:
            for direction in (stored_as, read_as):
                yield Hypothesis(
                    Cause.TRANSPOSED_OPERAND, f"Operand {name} was transposed", {name: direction("transposed", x)}
                )
    if steps := scene.expected.steps[:1]:

        def narrow(switch: float) -> Outcome:
            start, end, weight = (
                seen(np.asarray(case.arguments[name]), case.plan.operand_steps[name]) for name in LERP_OPERANDS
            )
            rounded = lambda x: widen(convert(np.asarray(x), *steps))  # noqa: E731
            difference = rounded(end - start)
            near, far = start + rounded(weight * difference), end - rounded(rounded(1 - weight) * difference)
            return scene.with_centre(np.where(weight < switch, near, far))

        for switch, words in ((0.5, "as in the vendor's high_performance mode"), (np.inf, "always going from start")):
            story = f"Every step was rounded to {steps[0].format}, {words}"
            yield Hypothesis(Cause.OUTPUT_PRECISION, story, predict=partial(narrow, switch))
