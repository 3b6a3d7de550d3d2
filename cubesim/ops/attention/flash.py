"""Flash attention, as the vendor's kernels compute it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.vector_math import VectorUnit, apply
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, bits_of
from cubesim.formats.blocks import blocks, round_up
from cubesim.formats.catalog import FLOAT32
from cubesim.hardware.lookup import ChipLike
from cubesim.hardware.stock.attention import Kernel
from cubesim.jit.threads import abandoned, for_each, thread_count
from cubesim.jit.values import Value
from cubesim.ops.attention import traits
from cubesim.ops.attention.expressions import attention_expression
from cubesim.ops.attention.geometry import Geometry, Tile
from cubesim.ops.attention.heads import each_head
from cubesim.ops.attention.online_softmax import GATHERED_ELEMENTS, SPAN_SCORES, OnlineSoftmax, Pipeline
from cubesim.ops.attention.operands import Operands, check_operands
from cubesim.ops.attention.reference import Formula, exact_attention, softmax_times_values
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.traits import Roles
from cubesim.ops.vector.expressions import Expression

_TILE_ROWS = 512  # each tile packs the keys anew
_FEWEST_SHARED_ROWS = 96
_MOST_SCORES = 1 << 20  # of one block


class WithMaxAndSum(NamedTuple):
    output: Any
    row_max: Any
    row_sum: Any


class WithLogSumExp(NamedTuple):
    output: Any
    lse: Any


_OUTPUTS = {None: (), "max_sum": WithMaxAndSum._fields, "lse": WithLogSumExp._fields}


@Operator
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    causal: bool | str = False,
    window: tuple[int | None, int | None] | None = None,
    align: str | None = None,
    scale: float | None = None,
    scale_bias: bool = False,
    block_table: Any = None,
    kv_lengths: Any = None,
    q_lengths: Any = None,
    layout: str = "BNSD",
    heads: int | None = None,
    kernel: str | None = None,
    block: int | None = None,
    zero_hidden_rows: bool | None = None,
    high_performance: bool = False,
    statistics: str | None = None,
    chip: ChipLike = "950",
) -> Call:
    """`softmax(scale * q @ k.T + bias) @ v` in float16, bfloat16 or float32, by an online softmax over blocks of keys.

    `kernel` is "flash" (FlashAttentionScore, the 910B's default), "infer" (FusedInferAttentionScore) or "catlass" (the
    950's default). `block` overrides its keys per block. `high_performance` is the vendor's `inner_precise=1`.

    `layout` is "BNSD", [batch, heads, sequence, size], or "BSND"; "BSH" or "SBH", with `heads`; or "TND", with the
    sequences end to end. `q_lengths` and `kv_lengths` are each sequence's own. Consecutive query heads share a key head
    if there are fewer of those. With a `block_table`, k and v are [pages, page_size, heads, size].

    `mask` and `bias` broadcast to [batch, heads, queries, keys]; non-zero *hides* a key, the opposite of torch.
    `causal=True` aligns the first query with the first key, and `causal="bottom_right"` the last with the last.
    `window=(before, after)` leaves each query so many keys around its own; without `causal`, that is counted from the
    bottom right unless `align="top_left"`. `scale_bias` adds the bias before the scale. `zero_hidden_rows` says
    whether a query with every key hidden gives 0.

    `statistics="max_sum"` returns (output, row_max, row_sum), and "lse" returns (output, lse).
    """
    operands = check_operands(locals())
    if not isinstance(statistics, str | None) or statistics not in _OUTPUTS:
        raise invalid(f"statistics must be None, 'max_sum' or 'lse', got {statistics!r}")
    plan, roles = _plan(operands.geometry, operands.pipeline, operands.float64_names(), statistics)

    def run() -> Any:
        results = simulate(operands, statistics is not None)
        if statistics == "lse":
            unit = operands.pipeline.softmax.unit
            return WithLogSumExp(results[0], apply(_log_sum_exp, unit, results[1:], results[1]))
        return WithMaxAndSum(*results) if statistics else results[0]

    def reference(formula: Formula = softmax_times_values) -> Any:
        output, row_max, row_sum = exact_attention(operands, formula)
        if statistics == "lse":
            with np.errstate(all="ignore"):
                return WithLogSumExp(output, np.log(row_sum) + row_max)
        return WithMaxAndSum(output, row_max, row_sum) if statistics else output

    return Call(
        plan,
        run,
        reference,
        roles=roles,
        routes=partial(traits.routes, operands, reference),
        mistakes=partial(traits.mistakes, operands, reference, attention),
        products=partial(each_head, operands),
        expression=partial(_expression, operands),
    )


@lru_cache(maxsize=256)
def _plan(geometry: Geometry, pipeline: Pipeline, wide: tuple[str, ...], statistics: str | None) -> tuple[Plan, Roles]:
    keys, size = max(geometry.kv_lengths, default=0), max(geometry.size, geometry.value_size)
    plan = pipeline.plan("attention", geometry.output_shape, keys, size)
    plan = replace(plan, operand_steps=dict.fromkeys(wide, pipeline.entry_steps))
    axes = traits.axes(geometry.layout)
    return plan, replace(traits.ROLES, outputs=_OUTPUTS[statistics], axes=axes, working=pipeline.kernel.working)


def _expression(operands: Operands, result: str) -> Expression | None:
    geometry = operands.geometry
    keys, in_order = max(geometry.kv_lengths, default=0), geometry.layout in ("BNSD", "TND")
    return attention_expression(partial(each_head, operands), geometry.output_shape, keys, in_order, result)


def _log_sum_exp(unit: VectorUnit, row_max: Value, row_sum: Value) -> Value:
    return unit.add(unit.ln(row_sum), row_max)


def simulate(operands: Operands, with_statistics: bool) -> list[np.ndarray]:
    """The output, and if asked each row's maximum and sum."""
    geometry, pipeline = operands.geometry, operands.pipeline
    results = [allocate(geometry.output_shape, pipeline.format)]
    if with_statistics:
        results += [allocate(geometry.statistics_shape, FLOAT32) for _ in range(2)]
    out, statistics = geometry.grouped(results[0]), [geometry.grouped_statistic(x) for x in results[1:]]
    few_rows = math.prod(out.shape[:-1]) < 2 * _FEWEST_SHARED_ROWS
    tiles = _tiles(geometry, pipeline, 1 if few_rows else thread_count())
    finite: dict[tuple[int, ...], bool] = {}

    def has_finite_values(tile: Tile) -> bool:
        heads = tile.position[0].start, tile.position[0].stop, tile.position[1].start, tile.position[1].stop
        if heads not in finite:
            finite[heads] = _has_finite_values(operands, tile)
        return finite[heads]

    def run_tile(index: int) -> None:
        tile, keys = tiles[index]
        if keys.start == keys.stop:
            for x, value in zip((out, *statistics), (0, pipeline.kernel.hidden_score, math.inf), strict=False):
                x[tile.rows] = value
        elif state := _attend(operands, tile, keys, has_finite_values):
            state.finish(out[tile.rows])
            if statistics:
                state.save_statistics(*(x[tile.rows] for x in statistics))

    for_each(len(tiles), run_tile)
    return results


def _attend(
    operands: Operands, tile: Tile, keys: slice, has_finite_values: Callable[[Tile], bool]
) -> OnlineSoftmax | None:
    """The state after these keys, or None if the call was abandoned."""
    state = OnlineSoftmax(operands.pipeline, operands.scale, operands.q[tile.rows], operands.geometry.value_size)

    def absorb(start: int, stop: int) -> None:
        for span in state.spans(slice(start, stop), gathered=operands.pages is not None):
            band = tile.first_seen - span.start, tile.last_seen - span.start
            state.absorb(*operands.keys_and_values(tile, span), *operands.mask_and_bias(tile, span), band)

    hidden_from = _first_of_hidden_blocks(operands, tile, keys)
    absorb(keys.start, hidden_from)
    if hidden_from < keys.stop and not (has_finite_values(tile) and state.absorb_hidden()):
        absorb(hidden_from, keys.stop)
    return None if abandoned() else state


def _first_of_hidden_blocks(operands: Operands, tile: Tile, keys: slice) -> int:
    """Where the blocks at the end begin that hold no key for any query of the tile."""
    kernel = operands.pipeline.kernel
    if keys.stop - keys.start <= kernel.block or kernel.adds_hidden_score:  # which lets a hidden NaN through
        return keys.stop
    stop = max(tile.seen_by(tile.queries).stop, keys.start)
    mask = operands.mask_and_bias(tile, slice(keys.start, stop))[0]
    if mask is not None and mask.shape[-1] > 1:
        seen = np.flatnonzero(~mask.all(axis=(0, 1, 2, 3)))
        stop = keys.start + int(seen[-1]) + 1 if seen.size else keys.start
    return min(keys.start + round_up(stop - keys.start, kernel.block), keys.stop)


def _has_finite_values(operands: Operands, tile: Tile) -> bool:
    pipeline, size = operands.pipeline, operands.geometry.value_size * math.prod(tile.extents[:2])
    for keys in blocks(tile.keys, max(GATHERED_ELEMENTS // size, 1)):
        codes = bits_of(pipeline.rounded(operands.keys_and_values(tile, keys)[1]))
        if (codes << 1).max() >> 1 >= pipeline.format.inf_code:
            return False
    return True


@lru_cache(maxsize=64)
def _tiles(geometry: Geometry, pipeline: Pipeline, threads: int) -> list[tuple[Tile, slice]]:
    """Each with the keys that it visits, the longest first."""
    kernel, size, tiles = pipeline.kernel, max(geometry.size, geometry.value_size), []
    share = max(geometry.heads * sum(geometry.q_lengths) // threads, _FEWEST_SHARED_ROWS)
    for sequences in geometry.sequences():
        block = min(max(sequences.keys, 1), kernel.block)
        most_heads = GATHERED_ELEMENTS // (block * size) if geometry.page_size else math.inf
        most_rows = min(max(_TILE_ROWS, SPAN_SCORES // max(sequences.keys, size)), _MOST_SCORES // block, share)
        for tile in geometry.tiles(sequences, kernel.query_tile, most_heads, most_rows):
            tiles.append((tile, _visited(kernel, tile, sequences.queries)))
    return sorted(tiles, key=lambda each: each[1].start - each[1].stop)


def _visited(kernel: Kernel, tile: Tile, queries: int) -> slice:
    """The keys that the kernel walks for its own tile of queries, in which ours lies."""
    first = tile.queries.start - tile.queries.start % kernel.query_tile
    seen = tile.weighed_by(slice(first, min(first + kernel.query_tile, queries)), kernel.zero_hidden_rows)
    start = seen.start - seen.start % kernel.block if kernel.aligns_first_block else seen.start
    return slice(start, seen.stop if kernel.stops_at_last_seen else tile.keys)
