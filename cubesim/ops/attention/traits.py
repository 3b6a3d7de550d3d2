"""What the attention operators tell the analyses: their other legal routes, and their own faults."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from cubesim.formats.blocks import blocks
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format
from cubesim.formats.convert import cast, widen
from cubesim.ops.attention.operands import Operands
from cubesim.ops.attention.reference import (
    Formula,
    exponentiate,
    product,
    reference_tiles,
    softmax_times_values,
    store,
    store_scores,
    stored,
)
from cubesim.ops.plan import Operator, Plan
from cubesim.ops.traits import Arguments, Mistake, Roles, Route

# The operator's float64 reference, with another formula for its softmax.
Reference: TypeAlias = Callable[[Formula], Any]

ROLES = Roles(summands=("v",), scales=("scale",), addends=("bias",), approximate=2)
_AXIS_NAMES = {"B": "batch", "N": "head", "S": "query", "T": "token", "D": "channel", "H": "channel"}
_FINITE_MASK = -1e4


def axes(layout: str, sequence: str = "query") -> tuple[str, ...]:
    return tuple(sequence if letter == "S" else _AXIS_NAMES[letter] for letter in layout)


def formula_routes(format: Format, scale: float, reference: Reference) -> Iterator[Route]:
    """The ways of kernels that keep a whole row of scores."""

    def normalised_first(scores: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
        peaks, totals = exponentiate(scores)
        scores /= totals
        return product(store(scores, format), v), peaks, totals

    def unfused(scores: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
        return normalised_first(store_scores(scores, scale, format), v)

    run = partial(_result, format, reference)
    yield Route("probabilities kept in float32", run=partial(run, softmax_times_values))
    yield Route("probabilities normalised before they are rounded", run=partial(run, normalised_first))
    yield Route(f"scores rounded to {format}, as by separate operators", run=partial(run, unfused))


def formula_mistakes(format: Format, scale: float, block: int, reference: Reference) -> Iterator[Mistake]:
    def without_peak(scores: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
        weights = store(np.exp(scores, out=scores), FLOAT32)
        totals = stored(weights.sum(-1, keepdims=True), FLOAT32)
        return stored(product(store(weights, format), v), FLOAT32) / totals, np.zeros_like(totals), totals

    def narrow_sums(scores: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
        peak, total, output = np.full((*scores.shape[:-1], 1), -np.inf), np.zeros(1), np.zeros(1)
        for keys in blocks(scores.shape[-1], block):
            previous, peak = peak, np.maximum(peak, scores[..., keys].max(-1, keepdims=True))
            weights, decay = np.exp(scores[..., keys] - peak), np.exp(previous - peak)
            total = stored(decay * total + weights.sum(-1, keepdims=True), format)
            output = stored(decay * output + product(stored(weights, format), v[..., keys, :]), format)
        return output / total, peak, total

    def narrow_scores(narrow: Format, factor: float, scores: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
        return softmax_times_values(store(scores, narrow, factor), v)

    def narrow_weights(narrow: Format, scores: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, ...]:
        peaks, totals = exponentiate(scores)
        return product(store(scores, narrow), v) / totals, peaks, totals

    run = partial(_result, format, reference)
    yield Mistake("intermediate_overflow", "No maximum is subtracted before exp", run=partial(run, without_peak))
    for narrow in (FLOAT16, BFLOAT16):
        for before, words in ((scale or 1, "before"), (1, "after")):
            explanation = f"The scores passed through {narrow} {words} they were scaled"
            yield Mistake("output_precision", explanation, run=partial(run, partial(narrow_scores, narrow, before)))
        if narrow != format:
            explanation = f"The probabilities passed through {narrow}"
            yield Mistake("output_precision", explanation, run=partial(run, partial(narrow_weights, narrow)))
    if format != FLOAT32:
        yield Mistake("narrow_accumulator", f"The running output and sum are {format}", run=partial(run, narrow_sums))


def _result(format: Format, reference: Reference, formula: Formula) -> Any:
    result = reference(formula)
    if isinstance(result, np.ndarray):
        return cast(result, format)
    return result._make([cast(result[0], format), *(cast(x, FLOAT32) for x in result[1:])])


def page_mistakes(block_table: Any, pages: int) -> Iterator[Mistake]:
    table = np.atleast_2d(np.asarray(block_table)).astype(np.int64)
    for explanation, wrong in (
        ("The pages are read in storage order, not by the block table", np.arange(table.size).reshape(table.shape)),
        ("Each sequence's pages are taken to follow its first", table[:, :1] + np.arange(table.shape[1])),
        ("Each sequence reads its first page again and again", np.broadcast_to(table[:, :1], table.shape)),
        ("Every sequence reads the first row of the block table", np.broadcast_to(table[0], table.shape)),
        ("The block table is read one entry late", np.roll(table, -1)),
        ("The block table is read one entry early", np.roll(table, 1)),
        ("The block table is read transposed", table.reshape(table.shape[::-1]).T),
    ):
        if (wrong != table).any():
            yield Mistake("wrong_page", explanation, {"block_table": np.clip(wrong, 0, pages - 1)})
        if wrong.max(initial=0) >= pages:
            yield Mistake("wrong_page", explanation, {"block_table": wrong % pages})


def length_mistakes(lengths: tuple[int, ...], most: int) -> Iterator[Mistake]:
    for explanation, wrong in (
        ("Every sequence has the first one's number of keys", lengths[:1] * len(lengths)),
        ("Each sequence has the previous one's number of keys", lengths[-1:] + lengths[:-1]),
        ("Running totals of kv_lengths are taken for the lengths", tuple(np.cumsum(lengths).clip(0, most).tolist())),
    ):
        if wrong != lengths:
            yield Mistake("wrong_attribute", explanation, {"kv_lengths": wrong})
    if len(set(lengths)) > 1:
        longest = {"kv_lengths": (max(lengths),) * len(lengths)}
        yield Mistake("unmasked_tail", "Every sequence has the longest one's number of keys", longest)


def routes(operands: Operands, reference: Reference, plan: Plan, arguments: Arguments) -> Iterator[Route]:
    yield from kernel_routes(operands)
    yield from formula_routes(operands.pipeline.format, operands.scale, reference)


def kernel_routes(operands: Operands) -> Iterator[Route]:
    own = operands.pipeline.kernel
    if _has_hidden_rows(operands):
        result = "the mean of the values" if own.zero_hidden_rows else "zeros"
        name = f"{result} in rows with every key hidden"
        yield Route(name, {"zero_hidden_rows": not own.zero_hidden_rows}, convention=True)
    same_rows = {"zero_hidden_rows": own.zero_hidden_rows}
    for kernel in operands.pipeline.cube.chip.attention.kernels:
        if kernel.name != own.name:
            yield Route(f"the {kernel.name!r} kernel", {"kernel": kernel.name, "block": None, **same_rows})
    for block in (64, 512):
        if block != own.block and min(block, own.block) < max(operands.geometry.kv_lengths, default=0):
            yield Route(f"blocks of {block} keys", {"block": block})


def _has_hidden_rows(operands: Operands) -> bool:
    for tile in reference_tiles(operands.geometry):
        if tile.keys:
            hidden, bias = operands.hidden_and_bias(tile, slice(0, tile.keys))
            if bias is not None:
                hidden = (widen(bias) <= operands.pipeline.kernel.hidden_score) | (False if hidden is None else hidden)
            if hidden is not None and hidden.all(-1).any():
                return True
    return False


def mistakes(
    operands: Operands, reference: Reference, attention: Operator[...], plan: Plan, arguments: Arguments
) -> Iterator[Mistake]:
    geometry = operands.geometry
    if operands.pages:
        yield from page_mistakes(arguments["block_table"], len(operands.k))
    if operands.pages or geometry.layout != "TND":
        yield from length_mistakes(geometry.kv_lengths, geometry.padded_keys)
    else:
        from_start = np.concatenate([np.arange(length) for length in geometry.kv_lengths])
        if len(from_start) == len(arguments["k"]):
            misread = {name: np.asarray(arguments[name])[from_start] for name in "kv"}
            yield Mistake("wrong_offset", "Every sequence reads its keys from the first one's start", misread)
    yield from _score_mistakes(operands, arguments)
    if geometry.layout in ("BNSD", "BSND") and not operands.pages and min(geometry.q_shape[1:3]) > 1:
        yield _other_layout(attention, geometry.layout, arguments)
    yield from formula_mistakes(operands.pipeline.format, operands.scale, operands.pipeline.kernel.block, reference)


def _score_mistakes(operands: Operands, arguments: Arguments) -> Iterator[Mistake]:
    if operands.mask is not None:
        mask = np.asarray(arguments["mask"])
        if mask.ndim > 1 and mask.shape[-1] == mask.shape[-2]:
            yield Mistake("wrong_mask", "The mask is read transposed", {"mask": mask.swapaxes(-1, -2)})
        if operands.bias is None:
            added = {"mask": None, "bias": np.where(mask, np.float32(_FINITE_MASK), np.float32(0))}
            yield Mistake("wrong_mask", f"The mask adds {_FINITE_MASK:g}, which does not hide such scores", added)
    if operands.bias is not None:
        order = "after" if arguments["scale_bias"] else "before"
        changes = {"scale_bias": not arguments["scale_bias"]}
        yield Mistake("wrong_attribute", f"The bias is added {order} the scale", changes)


def _other_layout(attention: Operator[...], layout: str, arguments: Arguments) -> Mistake:
    other = "BSND" if layout == "BNSD" else "BNSD"

    def run() -> Any:
        misread = {name: arguments[name].reshape(arguments[name].swapaxes(1, 2).shape) for name in "qkv"}
        result = attention.prepare(**{**arguments, **misread, "layout": other}).run()
        output = result.output if arguments["statistics"] else result
        output = output.reshape(output.swapaxes(1, 2).shape)
        return result._replace(output=output) if arguments["statistics"] else output

    return Mistake("wrong_attribute", f"The tensors are read as {other}", run=run)
