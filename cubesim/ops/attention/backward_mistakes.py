"""The faults that are particular to the gradients of attention."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format
from cubesim.formats.convert import cast, widen
from cubesim.ops.attention.geometry import Band, by_head
from cubesim.ops.attention.operands import Operands
from cubesim.ops.plan import Operator, Plan
from cubesim.ops.traits import Arguments, Mistake


def backward_mistakes(
    operands: Operands, backward: Operator[...], forward: Callable[[], Any], plan: Plan, arguments: Arguments
) -> Iterator[Mistake]:
    geometry, band = operands.geometry, operands.geometry.band

    def changed(**changes: Any) -> Any:
        return backward.prepare(**{**arguments, **changes}).run()

    def times(factor: float) -> Any:
        right = changed()
        return right._replace(
            **{name: cast(widen(getattr(right, name)) * factor, operands.pipeline.format) for name in ("dq", "dk")}
        )

    def exchanged() -> Any:
        right = changed()
        return right._replace(dk=right.dv, dv=right.dk)

    def of_member(member: int) -> Any:
        """The gradients from one of each key head's query heads."""
        grad_output = np.array(arguments["grad_output"])
        geometry.grouped(grad_output)[:, :, np.arange(geometry.group) != member] = 0
        return changed(grad_output=grad_output)

    def last_head_only() -> Any:
        return of_member(geometry.group - 1)._replace(dq=changed().dq)

    def added_by_remainder() -> Any:
        right, count = changed(), geometry.key_heads
        sums = [np.zeros(x.shape, np.float32) for x in right[1:]]
        for member in range(geometry.group):
            for total, x in zip(sums, of_member(member)[1:], strict=True):
                targets, parts = (by_head(each, geometry.layout, count) for each in (total, x))
                for head in range(count):
                    targets[:, (head * geometry.group + member) % count] += widen(parts[:, head], FLOAT32)
        return right._make([right.dq, *(cast(total, right.dk.dtype) for total in sums)])

    def by_remainder(given: Arguments) -> Any:
        """The query heads are put in the order in which the usual rule gives them those key heads."""

        def moved(x: Any, shape: tuple[int, int]) -> np.ndarray:
            out = np.empty_like(x := np.asarray(x), order="C")
            view = geometry.grouped if x.shape != geometry.statistics_shape else geometry.grouped_statistic
            view(out)[:] = view(x).reshape(len(view(x)), *shape, -1).swapaxes(1, 2).reshape(view(x).shape)
            return out

        by_query = {name: arguments[name] for name in ("grad_output", "q")} | dict(given)
        others = {
            name: x if x is None else moved(x, (geometry.group, geometry.key_heads)) for name, x in by_query.items()
        }
        result = changed(**others)
        return result._replace(dq=moved(result.dq, (geometry.key_heads, geometry.group)))

    def with_output_transposed(axes: tuple[int, int], stored: bool) -> Any:
        output = saved["output"]
        other = output.swapaxes(*axes)
        return changed(
            **saved | {"output": other.reshape(output.shape) if stored else output.reshape(other.shape).swapaxes(*axes)}
        )

    def with_log_sum_exp(format: Format) -> Any:
        lse = cast(cast(widen(saved["row_max"]) + np.log(widen(saved["row_sum"])), format), FLOAT32)
        return changed(**saved | {"row_max": lse, "row_sum": np.ones_like(lse)})

    def with_first_row_sums(size: int) -> np.ndarray:
        """An output whose products with grad_output add up, in each tile's rows, to those of the first tile."""
        output = np.array(widen(saved["output"], FLOAT32))
        dy, rows = geometry.grouped(widen(np.asarray(arguments["grad_output"]), FLOAT32)), geometry.grouped(output)
        sums = (dy * rows).sum(-1, keepdims=True)
        rows += dy * (sums.take(np.arange(sums.shape[3]) % size, 3) - sums) / (dy * dy).sum(-1, keepdims=True)
        return cast(output, saved["output"].dtype)

    def with_old_keys(size: int, start: int, with_values: bool) -> Any:
        """The rest of the last block holds what the block at `start` left there."""
        along, length = geometry.layout.index("S"), geometry.padded_keys
        order = np.append(np.arange(length), start + np.arange(length % size, size))
        k, v = (np.asarray(arguments[name]).take(order, along) for name in "kv")
        if not with_values:
            v.swapaxes(0, along)[length:] = 0
        dq, *others = result = changed(**saved, k=k, v=v)
        return result._make([dq, *(x.take(order[:length], along) for x in others)])

    if operands.mask is not None:
        yield Mistake("mask_ignored", "The mask is not applied", {"mask": None})
    if band != Band():
        yield Mistake("mask_ignored", "The causal mask or window is not applied", {"causal": False, "window": None})
        corner, other = ("bottom_right", "top_left") if band.bottom_right else ("top_left", "bottom_right")
        sides = {"causal": False, "window": band[:2]}
        yield Mistake("mask_misaligned", f"The mask lies at the {other.replace('_', ' ')}", {**sides, "align": other})
        for shift, word in ((1, "late"), (-1, "early")):
            moved = {"causal": False, "window": (band.before - shift, band.after + shift), "align": corner}
            yield Mistake("mask_misaligned", f"The mask lies one key {word}", moved)
    saved = dict(zip(("output", "row_max", "row_sum"), forward(), strict=True))
    if operands.mask is not None or band != Band():
        unmasked = {**saved, "mask": None, "causal": False, "window": None}
        yield Mistake("mask_ignored", "The scores are recomputed without the mask of the forward pass", unmasked)
    if band != Band():
        for shift, word in ((1, "late"), (-1, "early")):
            moved = {"causal": False, "window": (band.before - shift, band.after + shift), "align": corner}
            yield Mistake("mask_misaligned", f"The mask lies one key {word} in the backward pass", saved | moved)
        explanation = "The mask lies at the other corner in the backward pass"
        yield Mistake("mask_misaligned", explanation, {**saved, **sides, "align": other})
    if operands.bias is not None:
        yield Mistake("missing_bias", "The scores are recomputed without the bias", saved | {"bias": None})
    yield Mistake("missing_scale", "The scores are recomputed without the scale", saved | {"scale": 1.0})
    if np.shape(arguments["k"]) == np.shape(arguments["v"]):
        yield Mistake("swapped_operands", "dk and dv are exchanged", run=exchanged)
    for format in (FLOAT16, BFLOAT16):
        run = partial(with_log_sum_exp, format)
        yield Mistake("operand_precision", f"The log-sum-exp is saved in {format}", run=run)
    axis = 0 if geometry.layout == "TND" else -1
    queries = np.arange(saved["row_max"].shape[axis])
    for size in (size for size in (16, 32, 64, 128, 256) if size < len(queries)):
        misread = {name: saved[name].take(queries % size, axis) for name in ("row_max", "row_sum")}
        explanation = f"Every tile of {size} queries reads the first's statistics"
        yield Mistake("wrong_offset", explanation, saved | misread)
        yield Mistake("wrong_offset", explanation, saved | misread | {"output": with_first_row_sums(size)})
    if operands.scale not in (0, 1):
        yield Mistake(
            "missing_scale", "dq and dk are not multiplied by the scale", run=partial(times, 1 / operands.scale)
        )
        yield Mistake("wrong_scale", "dq and dk are multiplied by the scale twice", run=partial(times, operands.scale))
    for axes in (
        itertools.combinations(range(1, len(geometry.output_shape)), 2) if geometry.layout != "TND" else [(0, 1)]
    ):
        for stored, words in ((True, "stored"), (False, "read")):
            explanation = f"The saved output is {words} with its axes {axes[0]} and {axes[1]} exchanged"
            yield Mistake("wrong_stride", explanation, run=partial(with_output_transposed, axes, stored))
    no_output = {"output": np.zeros_like(arguments["grad_output"])}
    yield Mistake("missing_step", "The row sums of grad_output * output are not subtracted", no_output)
    sees_all = operands.mask is None and operands.bias is None and band == Band()
    if sees_all and "S" in geometry.layout and arguments.get("kv_lengths") is None:
        length = geometry.padded_keys
        for size in (size for size in (64, 128) if size < length and length % size):
            for start, with_values in itertools.product({0, length // size * size - size}, (False, True)):
                old = f"{'keys and values' if with_values else 'keys'} {start + length % size}:{start + size}"
                explanation = f"The last block of {size} is not masked, and still holds {old}"
                yield Mistake("unmasked_tail", explanation, run=partial(with_old_keys, size, start, with_values))
    if geometry.group > 1:
        yield Mistake(
            "lost_addend", "dk and dv hold only the last of the query heads that share them", run=last_head_only
        )
    if geometry.group > 1 < geometry.key_heads:
        for given, words in ((saved, "in the backward pass"), (dict.fromkeys(saved), "in both passes")):
            explanation = f"Query heads find their key head by the remainder, not the quotient, {words}"
            yield Mistake("wrong_head", explanation, run=partial(by_remainder, given))
        explanation = "Each query head adds to the dk and dv of the key head at its remainder, not its quotient"
        yield Mistake("wrong_head", explanation, run=added_by_remainder)
