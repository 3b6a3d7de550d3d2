"""Paged multi-head latent attention, as the 910B's CATLASS kernel computes it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array
from cubesim.formats.blocks import blocks, round_up
from cubesim.formats.catalog import FLOAT16, FLOAT32, FLOAT64
from cubesim.formats.convert import convert, widen
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.threads import abandoned, for_each
from cubesim.ops.attention import traits
from cubesim.ops.attention.arguments import PageTable, as_block_table, as_counts, as_scale, common_format, each_count
from cubesim.ops.attention.expressions import attention_expression
from cubesim.ops.attention.geometry import shifted
from cubesim.ops.attention.mla_tiling import WIDE_HEADS, pieces, token_splits, uses_amla
from cubesim.ops.attention.online_softmax import OnlineSoftmax, Pipeline, set_up
from cubesim.ops.attention.reference import REFERENCE_SCORES, Formula, product, softmax_times_values
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.products import Head, Label, Storage
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector import instructions as vector
from cubesim.ops.vector.reductions import reduce_max, reduce_sum

_WIDE_BLOCK = 512
_TILE_ROWS = 256
_GATHERED_KEYS = 4096
_MOST_SPLITS = 1024
# The scale reaches the kernel through a float16 parameter, whatever the tensors' type.
_SCALE_STEPS = (Conversion(FLOAT32), Conversion(FLOAT16))
_FLOAT16_SCALE = Claim("MLA scale", "rounded to float16", Evidence.SOURCE, "CATLASS example 19")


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
    if chip.attention.latent is None or not chip.units:
        raise invalid(f"mla models the Ascend 910B's kernel, but chip is {chip}; attention runs on both")
    given = {"q": q, "q_rope": q_rope, "k": k, "k_rope": k_rope}
    arrays = {name: as_array(x, name) for name, x in given.items()}
    format = common_format(arrays)
    q, q_rope, k, k_rope = _check_shapes(arrays)
    (tokens, heads, width), table = q.shape, as_block_table(block_table)
    lengths = each_count(as_counts(kv_lengths, "kv_lengths"), "kv_lengths", len(table), 1, table.shape[1] * k.shape[1])
    counts = each_count(as_counts(q_lengths, "q_lengths"), "q_lengths", len(table), 0, max(tokens, 1), default=1)
    if sum(counts) != tokens:
        raise invalid(f"q has {tokens} tokens, but q_lengths (by default 1 per sequence) add up to {sum(counts)}")
    latent = _Latent(q, q_rope, k, k_rope, PageTable(table, lengths, *k.shape[:2]), counts, lengths)
    scale = as_scale(scale, width + q_rope.shape[-1])
    amla, splits = _tiling(heads, counts, lengths, chip, kv_splits, amla)
    block = _WIDE_BLOCK if heads == WIDE_HEADS else chip.attention.latent.block
    pipeline = set_up(chip, replace(chip.attention.latent, block=block), format, amla=amla)

    most = max((len(pieces(n, max(each))) for n, each in zip(lengths, splits, strict=True) if each), default=1)
    variant = "the AMLA variant" if amla else f"keys split over up to {most} cores" if most > 1 else "no KV split"
    claims = (_FLOAT16_SCALE, chip.claim("cores")) if kv_splits is None else (_FLOAT16_SCALE,)
    plan = pipeline.plan("mla", q.shape, max(lengths, default=0), width, *claims)
    steps = {name: pipeline.entry_steps for name, x in arrays.items() if x.dtype == np.float64}
    notes = (f"blocks of {block} keys, {variant}", *plan.notes)
    plan = replace(plan, operand_steps={**steps, "scale": _SCALE_STEPS}, notes=notes)
    reference = partial(latent.exact, scale)
    return Call(
        plan,
        lambda: latent.simulate(pipeline, scale, splits),
        reference,
        roles=Roles(summands=("k",), scales=("scale",), axes=traits.axes("TND"), approximate=2),
        routes=partial(_routes, scale, reference),
        mistakes=partial(_mistakes, latent, scale, block, reference),
        products=partial(latent.heads, scale),
        expression=partial(attention_expression, partial(latent.heads, scale), q.shape, max(lengths, default=0), True),
    )


class _Latent(NamedTuple):
    """The checked operands."""

    q: np.ndarray
    q_rope: np.ndarray
    k: np.ndarray
    k_rope: np.ndarray
    pages: PageTable
    q_lengths: tuple[int, ...]
    kv_lengths: tuple[int, ...]

    def queries(self, tokens: slice) -> np.ndarray:
        parts = self.q[tokens], self.q_rope[tokens]
        return np.concatenate(parts if self.q.dtype == self.q_rope.dtype else [widen(x) for x in parts], -1)

    def keys_and_values(self, sequence: int, keys: slice | None = None) -> tuple[np.ndarray, np.ndarray]:
        keys = keys or slice(0, self.kv_lengths[sequence])
        size, dtype = self.k.shape[-1], self.k.dtype if self.k.dtype == self.k_rope.dtype else np.float64
        joined = np.empty((keys.stop - keys.start, size + self.k_rope.shape[-1]), dtype)
        for rows in blocks(len(joined), _GATHERED_KEYS):
            for cache, columns in ((self.k, slice(size)), (self.k_rope, slice(size, None))):
                joined[rows, columns] = self.pages.gather(cache, sequence, shifted(rows, keys.start))
        return joined, joined[:, :size]

    def tokens(self, most: int) -> Iterator[tuple[int, slice, int]]:
        return _tasks([[1] * count for count in self.q_lengths], most)

    def simulate(self, pipeline: Pipeline, scale: float, splits: list[list[int]]) -> np.ndarray:
        out, scale = allocate(self.q.shape, pipeline.format), convert(np.array(scale), *_SCALE_STEPS, to=FLOAT64).item()
        tasks = list(_tasks(splits, _TILE_ROWS // out.shape[1])) if out.size else []

        def attend(sequence: int, tokens: slice, piece: slice) -> OnlineSoftmax:
            state = OnlineSoftmax(pipeline, scale, self.queries(tokens), out.shape[-1])
            for span in state.spans(piece, gathered=True):
                state.absorb(*self.keys_and_values(sequence, span))
            return state

        def run_task(index: int) -> None:
            sequence, tokens, count = tasks[index]
            states = [attend(sequence, tokens, piece) for piece in pieces(self.kv_lengths[sequence], count)]
            if abandoned():
                return
            if len(states) == 1:
                states[0].finish(out[tokens])
            else:
                out[tokens] = convert(_merge(states, pipeline.cube.chip), pipeline.softmax.result)

        for_each(len(tasks), run_task)
        return out

    @np.errstate(all="ignore")
    def exact(self, scale: float, formula: Formula = softmax_times_values) -> np.ndarray:
        out = allocate(self.q.shape, FLOAT64)
        for sequence, tasks in groupby(self.tokens(len(out)), lambda task: task[0]):
            count, ((_, tokens, _),) = self.kv_lengths[sequence], tasks
            # The true softmax can be put together from parts of the keys. A faulty one has to see them all.
            most_keys = min(count, _GATHERED_KEYS) if formula is softmax_times_values else count
            own, logs = out[tokens], np.empty((*out[tokens].shape[:2], 1))
            most_tokens = max(REFERENCE_SCORES // max(most_keys, out.shape[2]) // max(out.shape[1], 1), 1)
            for keys in blocks(count, most_keys):
                k, v = self.keys_and_values(sequence, keys)
                for rows in blocks(len(own), most_tokens):
                    values, peaks, totals = formula(product(self.queries(shifted(rows, tokens.start)), k.T) * scale, v)
                    if keys.start:
                        _join(own[rows], logs[rows], values, peaks + np.log(totals))
                    else:
                        own[rows], logs[rows] = values, peaks + np.log(totals)
        return out

    def _stored(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        k, k_rope = (widen(x[np.divmod(tokens, self.pages.page_size)]) for x in (self.k, self.k_rope))
        return np.hstack([k, k_rope]), k

    def heads(self, scale: float) -> Iterator[Head]:
        for sequence, tokens, _ in self.tokens(len(self.q)):
            length = self.kv_lengths[sequence]
            in_pages = slice(0, round_up(length, self.pages.page_size))  # with what is left in the last page
            q, keys_and_values = self.queries(tokens), partial(self.keys_and_values, sequence, in_pages)
            hidden = partial(lambda tail, _: tail[None], np.arange(in_pages.stop) >= length)
            size = self.pages.page_size
            storage = Storage(self._stored, len(self.k) * size, self.pages.starts(sequence), size)
            for head in range(q.shape[1]):
                place, label = itemgetter((tokens, head)), Label("head", f"sequence {sequence}, head {head}")
                yield Head(place, q[:, head], keys_and_values, scale, hidden, None, label, length, storage)


def _routes(scale: float, reference: traits.Reference, plan: Plan, arguments: Arguments) -> Iterator[Route]:
    yield Route("no KV split", {"kv_splits": 1, "amla": False})
    yield Route("keys split over 4 cores", {"kv_splits": 4, "amla": False})
    yield Route("the AMLA variant", {"kv_splits": None, "amla": True})
    yield from traits.formula_routes(plan.format, scale, reference)


def _mistakes(
    latent: _Latent, scale: float, block: int, reference: traits.Reference, plan: Plan, arguments: Arguments
) -> Iterator[Mistake]:
    yield Mistake("missing_step", "The rope parts are left out", {"q_rope": np.zeros_like(latent.q_rope)})
    if scale:
        unscaled = convert(widen(latent.q_rope) / scale, Conversion(plan.format))
        yield Mistake("missing_scale", "The rope parts' scores are not scaled", {"q_rope": unscaled})

    def with_rope_unpaged() -> np.ndarray:
        table, k_rope = np.atleast_2d(arguments["block_table"]), latent.k_rope.copy()
        used = np.arange(table.shape[1]) * latent.pages.page_size < np.array(latent.kv_lengths)[:, None]
        k_rope[table[used]] = latent.k_rope.take(np.flatnonzero(used), 0, mode="wrap")
        return mla.prepare(**{**arguments, "k_rope": k_rope}).run()

    yield Mistake("wrong_page", "k_rope is read in storage order, not by the block table", run=with_rope_unpaged)
    yield from traits.page_mistakes(arguments["block_table"], len(latent.k))
    yield from traits.length_mistakes(latent.kv_lengths, max(latent.kv_lengths, default=1))
    yield from traits.formula_mistakes(plan.format, scale, block, reference)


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
    heads: int, q_lengths: Sequence[int], kv_lengths: Sequence[int], chip: Chip, kv_splits: Any, amla: bool | None
) -> tuple[bool, list[list[int]]]:
    """Whether AMLA runs, and each token's split count."""
    if amla is None:
        amla = kv_splits is None and uses_amla(heads, q_lengths, chip.cores)
    if kv_splits is None and not amla:
        return False, token_splits(heads, q_lengths, kv_lengths, chip.cores)
    counts = each_count(as_counts(kv_splits, "kv_splits"), "kv_splits", len(q_lengths), 1, _MOST_SPLITS, default=1)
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


def _join(outputs: np.ndarray, logs: np.ndarray, more_outputs: np.ndarray, more_logs: np.ndarray) -> None:
    """Update exact outputs, and the logarithms of their softmax's sums, with those of more keys."""
    whole = np.logaddexp(logs, more_logs)
    outputs[...] = outputs * np.exp(logs - whole) + more_outputs * np.exp(more_logs - whole)
    logs[...] = whole


def _merge(states: list[OnlineSoftmax], chip: Chip) -> np.ndarray:
    """Weigh each piece's normalised output by its share of the whole sum, found through logarithms."""
    totals, peaks = np.stack([state.totals for state in states]), np.stack([state.peaks for state in states])
    logs = vector.add(vector.ln(totals, chip=chip), peaks, chip=chip)
    largest = reduce_max(logs, 0, chip=chip)
    spread = reduce_sum(vector.exp(vector.sub(logs, largest, chip=chip), chip=chip), 0, chip=chip)
    whole = vector.add(vector.ln(spread, chip=chip), largest, chip=chip)
    shares = vector.exp(vector.sub(logs, whole, chip=chip), chip=chip)
    outputs = vector.divide(np.stack([state.outputs for state in states]), totals, chip=chip)
    return reduce(lambda total, term: vector.add(total, term, chip=chip), vector.mul(shares, outputs, chip=chip))
