"""Paged multi-head latent attention, as the 910B's CATLASS kernel computes it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np

from cubesim.engine.softmax import Softmax
from cubesim.engine.vector_math import vector_unit
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array, bits_of
from cubesim.formats.catalog import FLOAT16, FLOAT32, FLOAT64
from cubesim.formats.convert import convert, widen
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.chips import ASCEND_910B
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.threads import abandoned, for_each
from cubesim.ops.attention.mla_tiling import PAGE, WIDE_HEADS, pieces, token_splits, uses_amla
from cubesim.ops.attention.online_softmax import OnlineSoftmax, reference_attention, reference_rows, softmax_plan
from cubesim.ops.attention.paged import PageTable, as_counts, as_scale, common_format
from cubesim.ops.plan import Call, Operator
from cubesim.ops.vector import instructions as vector
from cubesim.ops.vector.call import in_float64

_WIDE_BLOCK = 512
_TILE_ROWS = 256
_MOST_SPLITS = 1024
# The scale reaches the kernel through a float16 parameter, whatever the tensors' type.
_SCALE_STEPS = (Conversion(FLOAT32), Conversion(FLOAT16))
_PIPELINE = Claim("MLA pipeline", "online softmax with a float16 scale", Evidence.SOURCE, "CATLASS example 19")


@Operator
def mla(
    q: Any,
    q_rope: Any,
    k: Any,
    k_rope: Any,
    block_table: Any,
    kv_lengths: Any,
    q_lengths: Any = None,
    *,
    scale: float | None = None,
    kv_splits: Any = None,
    amla: bool | None = None,
    chip: ChipLike = "910b",
) -> Call:
    """Attention of `[q, q_rope]` to the keys `[k, k_rope]`, whose `k` part is also the value. There is no mask.

    `q` is [tokens, heads, size]: each sequence's `q_lengths` tokens (by default one), end to end. `k` is
    [pages, page_size, size], with or without an axis of one head before the last. The result is shaped like `q`.

    By default the kernel's own tiling rule, with the chip's core count, decides how many cores share a sequence's
    keys and whether the AMLA variant runs. `kv_splits` (one count, or one per sequence) and `amla` override it.
    """
    chip = get_chip(chip)
    if chip.arch != ASCEND_910B.arch:
        raise invalid(f"mla models the Ascend 910B's kernel, but chip is {chip}; attention models the 950's")
    given = {"q": q, "q_rope": q_rope, "k": k, "k_rope": k_rope}
    arrays = {name: as_array(x, name) for name, x in given.items()}
    format = common_format(arrays)
    q, q_rope, k, k_rope = _check_shapes(arrays)
    (tokens, heads, width), table = q.shape, PageTable(block_table, kv_lengths, *k.shape[:2])
    counts = as_counts(1 if q_lengths is None else q_lengths, "q_lengths", len(table.lengths), 0, max(tokens, 1))
    if sum(counts) != tokens:
        raise invalid(f"q has {tokens} tokens, but q_lengths (by default 1 per sequence) add up to {sum(counts)}")
    scale64 = as_scale(scale, width + q_rope.shape[-1])
    amla, splits = _tiling(heads, counts, table.lengths, chip, kv_splits, amla)
    block = _WIDE_BLOCK if heads == WIDE_HEADS else PAGE
    softmax = Softmax(vector_unit(chip), chip.cast(format), -math.inf, amla)

    most = max((len(pieces(n, max(each))) for n, each in zip(table.lengths, splits, strict=True) if each), default=1)
    variant = "the AMLA variant" if amla else f"keys split over up to {most} cores" if most > 1 else "no KV split"
    claims = (_PIPELINE, chip.claim("cores")) if kv_splits is None else (_PIPELINE,)
    plan = softmax_plan("mla", chip, q.shape, softmax, max(table.lengths, default=0), block, *claims)
    plan = replace(plan, operand_steps={"scale": _SCALE_STEPS}, notes=(f"blocks of {block} keys, {variant}",))

    def queries(rows: slice) -> np.ndarray:
        return _join(q[rows], q_rope[rows])

    def keys(sequence: int, span: slice) -> np.ndarray:
        return _join(table.gather(k, sequence, span), table.gather(k_rope, sequence, span))

    def run() -> np.ndarray:
        out, scale32 = allocate(q.shape, format), convert(scale64, *_SCALE_STEPS, to=FLOAT32)
        tasks = list(_tasks(splits, _TILE_ROWS // heads)) if out.size else []

        def attend(sequence: int, rows: slice, piece: slice) -> OnlineSoftmax:
            state = OnlineSoftmax(softmax, chip, block, scale32, queries(rows), width)
            for span in state.spans(piece.start, piece.stop):
                joined = keys(sequence, span)
                state.absorb(joined, joined[:, :width])
            return state

        def run_task(index: int) -> None:
            sequence, rows, count = tasks[index]
            states = [attend(sequence, rows, piece) for piece in pieces(table.lengths[sequence], count)]
            if len(states) == 1:
                states[0].finish(out[rows])
            elif not abandoned():
                out[rows] = convert(_merge(states, chip), softmax.weights)

        for_each(len(tasks), run_task)
        return out

    def reference() -> np.ndarray:
        out = allocate(q.shape, FLOAT64)
        step = reference_rows(max(table.lengths, default=1)) // max(heads, 1)
        for sequence, tasks in groupby(_tasks([[1] * count for count in counts], step), lambda task: task[0]):
            joined = widen(keys(sequence, slice(0, table.lengths[sequence])))
            for _, rows, _ in tasks:
                out[rows] = reference_attention(queries(rows), joined, joined[:, :width], scale64.item())
        return out

    return Call(plan, run, lambda: in_float64(reference))


def _check_shapes(arrays: dict[str, np.ndarray]) -> tuple[np.ndarray, ...]:
    """The four tensors, the caches without their head axis."""
    shapes = ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
    q, q_rope, *caches = arrays.values()
    k, k_rope = (x[:, :, 0] if x.ndim == 4 and x.shape[2] == 1 else x for x in caches)
    if any(x.ndim != 3 for x in (q, q_rope, k, k_rope)) or not q.shape[-1]:
        raise invalid(f"q must be [tokens, heads, size] and k [pages, page_size, size] of one head, got {shapes}")
    if (q_rope.shape[:2], k_rope.shape[:2], k.shape[2], k_rope.shape[2]) != (
        q.shape[:2],
        k.shape[:2],
        q.shape[2],
        q_rope.shape[2],
    ):
        raise invalid(f"each rope part must match its tensor but for its size, and k's sizes must be q's; got {shapes}")
    return q, q_rope, k, k_rope


def _tiling(
    heads: int, q_lengths: list[int], kv_lengths: list[int], chip: Chip, kv_splits: Any, amla: bool | None
) -> tuple[bool, list[list[int]]]:
    """Whether AMLA runs, and each token's split count."""
    if amla is None:
        amla = kv_splits is None and uses_amla(heads, q_lengths, chip.cores)
    if kv_splits is None and not amla:
        return False, token_splits(heads, q_lengths, kv_lengths, chip.cores)
    counts = as_counts(1 if kv_splits is None else kv_splits, "kv_splits", len(q_lengths), 1, _MOST_SPLITS)
    if amla and max(counts, default=1) > 1:
        raise invalid(f"the AMLA variant splits no keys, but kv_splits asks for {max(counts)} pieces")
    return bool(amla), [[count] * tokens for count, tokens in zip(counts, q_lengths, strict=True)]


def _tasks(splits: list[list[int]], most_tokens: int) -> Iterator[tuple[int, slice, int]]:
    """(sequence, tokens, split count) for runs of tokens that meet the same pieces of keys."""
    start, step = 0, max(most_tokens, 1)
    for sequence, counts in enumerate(splits):
        for count, run in groupby(counts):
            stop = start + len(list(run))
            yield from ((sequence, slice(first, min(first + step, stop)), count) for first in range(start, stop, step))
            start = stop


def _merge(states: list[OnlineSoftmax], chip: Chip) -> np.ndarray:
    """Weigh each piece's normalised output by its share of the whole sum, found through logarithms."""
    totals, peaks = np.stack([state.totals for state in states]), np.stack([state.peaks for state in states])
    logs = vector.add(vector.ln(totals, chip=chip), peaks, chip=chip)
    largest = vector.reduce_max(logs, 0, chip=chip)
    spread = vector.reduce_sum(vector.exp(vector.sub(logs, largest, chip=chip), chip=chip), 0, chip=chip)
    whole = vector.add(vector.ln(spread, chip=chip), largest, chip=chip)
    shares = vector.exp(vector.sub(logs, whole, chip=chip), chip=chip)
    outputs = vector.divide(np.stack([state.outputs for state in states]), totals, chip=chip)
    return reduce(lambda total, term: vector.add(total, term, chip=chip), vector.mul(shares, outputs, chip=chip))


def _join(x: np.ndarray, rope: np.ndarray) -> np.ndarray:
    return np.concatenate([bits_of(x), bits_of(rope)], -1).view(x.dtype)
