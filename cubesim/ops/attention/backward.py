"""The gradients of attention, as FlashAttentionScoreGrad computes them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.blocks import Chunk, blocks, chunks, round_up
from cubesim.formats.catalog import FLOAT32, FLOAT64
from cubesim.hardware.lookup import ChipLike
from cubesim.jit.threads import abandoned, for_each
from cubesim.ops.attention import traits
from cubesim.ops.attention.backward_mistakes import backward_mistakes
from cubesim.ops.attention.backward_steps import ByQuery, Device, Exact, TorchFused, Unfused, Unlucky
from cubesim.ops.attention.expressions import gradient_expression
from cubesim.ops.attention.geometry import Sequences, Tile, by_head, shifted
from cubesim.ops.attention.heads import each_head, gradient_products
from cubesim.ops.attention.online_softmax import SPAN_SCORES
from cubesim.ops.attention.operands import Operands, check_operands
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.traits import Arguments, Roles, Route

_MOST_SUM_BYTES = 24 << 20  # for the sums of dk and dv on one thread; beyond it the keys take several passes


class AttentionGradients(NamedTuple):
    dq: Any
    dk: Any
    dv: Any


@Operator
def attention_backward(
    grad_output: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    output: Any = None,
    row_max: Any = None,
    row_sum: Any = None,
    mask: Any = None,
    bias: Any = None,
    causal: bool | str = False,
    window: tuple[int | None, int | None] | None = None,
    align: str | None = None,
    scale: float | None = None,
    scale_bias: bool = False,
    kv_lengths: Any = None,
    q_lengths: Any = None,
    layout: str = "BNSD",
    heads: int | None = None,
    kernel: str | None = "flash",
    block: int | None = None,
    zero_hidden_rows: bool | None = None,
    chip: ChipLike = "950",
) -> Call:
    """The gradients (dq, dk, dv) of `attention` with the same options.

    `output`, `row_max` and `row_sum` are what `attention(..., statistics="max_sum")` returned. Those left out come from
    a forward pass, by `kernel` and `block`.
    """
    given = locals().copy()
    like_output = {name: as_array(given[name], name) for name in ("grad_output", "output") if given[name] is not None}
    grad_output, operands = as_array(grad_output, "grad_output"), check_operands(given, **like_output)
    geometry, pipeline, chip = operands.geometry, operands.pipeline, operands.pipeline.cube.chip
    if (row_max is None) != (row_sum is None):
        raise invalid("row_max and row_sum must be given together")
    statistics = {name: as_array(given[name], name) for name in ("row_max", "row_sum") if given[name] is not None}
    for name, x in (like_output | statistics).items():
        shape = geometry.statistics_shape if name in statistics else geometry.output_shape
        if x.shape != shape or (name in statistics and format_of(x, name) not in (FLOAT32, FLOAT64)):
            dtype = "float32" if name in statistics else pipeline.format
            raise invalid(f"{name} must be {dtype} of shape {shape}, got {x.dtype} of shape {x.shape}")
    saved: list[Any] = [(like_output | statistics).get(name) for name in ("output", "row_max", "row_sum")]
    shapes = [as_array(x, "a tensor").shape for x in (q, k, v)]

    def gradients(steps: Device | Exact) -> AttentionGradients:
        forward = saved if all(x is not None for x in saved) else steps.forward()
        out, *rows = (own if x is None else x for x, own in zip(saved, forward, strict=True))
        dtype = steps.format.dtype
        # A tile of the output is read for the last time before its dq is written, so our own can make room.
        is_spare = output is None and (out.shape, out.dtype) == (shapes[0], dtype)
        results = AttentionGradients(
            out if is_spare else np.zeros(shapes[0], dtype), np.zeros(shapes[1], dtype), np.zeros(shapes[2], dtype)
        )
        by_query = ByQuery(
            *map(geometry.grouped, (grad_output, out, results.dq)), *map(geometry.grouped_statistic, rows)
        )
        dk, dv = (by_head(x, geometry.layout, geometry.key_heads) for x in results[1:])
        tasks = list(_tasks(operands))
        for_each(len(tasks), lambda index: _run_heads(steps, *tasks[index], by_query, dk, dv))
        return results

    def routes(plan: Plan, arguments: Arguments) -> Iterator[Route]:
        unlucky = Unlucky(operands, output is not None)
        yield Route("other roundings of the scores and of each row's sums", run=lambda: gradients(unlucky))
        if output is None and row_max is None:
            yield from traits.kernel_routes(operands)
            yield Route(f"separate operators in {pipeline.format}", run=lambda: gradients(Unfused(operands)))
        yield Route("torch's fused CPU kernel", run=lambda: gradients(TorchFused(operands)))

    claims = chip.attention.claim("backward_rounding"), chip.attention.claim("backward_tile")
    keys, size = max(geometry.kv_lengths, default=0), max(geometry.size, geometry.value_size)
    plan = pipeline.plan("attention_backward", shapes[0], keys, size, *claims)
    wide = (*operands.float64_names(), *(name for name, x in like_output.items() if x.dtype == np.float64))
    device = Device(operands)
    plan = replace(plan, operand_steps=dict.fromkeys(wide, pipeline.entry_steps), output_steps=device.rounding)
    return Call(
        plan,
        lambda: gradients(device),
        lambda: gradients(Exact(operands)),
        roles=Roles(outputs=AttentionGradients._fields, axes=traits.axes(geometry.layout, "position"), approximate=2),
        routes=routes,
        mistakes=partial(backward_mistakes, operands, attention_backward, device.forward),
        products=partial(gradient_products, operands, grad_output),
        expression=partial(gradient_expression, partial(each_head, operands), grad_output, shapes[0], keys),
    )


def _tasks(operands: Operands) -> Iterator[tuple[Sequences, Chunk]]:
    """Whole sequences of some key heads, so that no two tasks add to one gradient."""
    geometry, side = operands.geometry, operands.pipeline.cube.chip.attention.backward_tile
    for sequences in geometry.sequences():
        if sequences.queries and sequences.keys:
            weight = max(min(sequences.queries, side), geometry.size) * max(sequences.keys, geometry.size)
            shape = (sequences.batch.stop - sequences.batch.start, geometry.key_heads)
            yield from ((sequences, heads) for heads in chunks(shape, weight=weight, limit=SPAN_SCORES))


def _run_heads(
    steps: Device | Exact, sequences: Sequences, heads: Chunk, by_query: ByQuery, dk: np.ndarray, dv: np.ndarray
) -> None:
    geometry, (tile_queries, tile_keys) = steps.operands.geometry, steps.tile
    tiles = [
        geometry.tile(sequences, (*heads, head, queries))
        for head in blocks(geometry.group, 1)
        for queries in blocks(sequences.queries, tile_queries)
    ]
    dk, dv = (x[(*tiles[0].rows[:2], shifted(slice(0, sequences.keys), sequences.first_key))] for x in (dk, dv))
    in_place = dk.dtype == steps.sums
    key_bytes = (dk.size + dv.size) // sequences.keys * np.dtype(steps.sums).itemsize
    most_keys = sequences.keys if in_place else max(_MOST_SUM_BYTES // key_bytes, 1)
    for keys in blocks(sequences.keys, round_up(most_keys, tile_keys))[::-1]:
        gradients = dk[:, :, keys], dv[:, :, keys]
        sums = gradients if in_place else [np.zeros(x.shape, steps.sums) for x in gradients]
        for tile in tiles:
            _run_tile(steps, tile, ByQuery(*(x[tile.rows] for x in by_query)), keys, *sums)
        steps.finish(sums[0], steps.operands.scale, gradients[0])
        steps.finish(sums[1], 1.0, gradients[1])
        del sums


def _run_tile(
    steps: Device | Exact, tile: Tile, rows: ByQuery, summed: slice, key_sums: np.ndarray, value_sums: np.ndarray
) -> None:
    """Add the tile's terms for the keys `summed`. With the first of those, which come last, it also makes its dq."""
    operands, tile_keys, makes_dq = steps.operands, steps.tile[1], summed.start == 0
    q, dy = steps.operand(operands.q[tile.rows]), steps.operand(rows.grad_output)
    deltas, query_sums = steps.row_products(dy, steps.operand(rows.output)), np.zeros(q.shape, steps.sums)
    seen = tile.weighed_by(tile.queries, operands.pipeline.kernel.zero_hidden_rows)
    stop = seen.stop if makes_dq else min(seen.stop, summed.stop)
    for keys in blocks(stop, tile_keys)[max(seen.start, summed.start) // tile_keys :]:
        if abandoned():
            return
        k, v = (steps.operand(x) for x in operands.keys_and_values(tile, keys))
        weights = steps.weights(tile, keys, q, k, rows)
        p, ds = steps.factors(weights, steps.product(dy, v[:, :, None].swapaxes(-1, -2)), deltas)
        if makes_dq:
            steps.add(query_sums, steps.product(ds, k[:, :, None]))
        if keys.start < summed.stop:
            own = shifted(keys, -summed.start)
            steps.add(key_sums[:, :, None, own], steps.product(ds.swapaxes(-1, -2), q))
            steps.add(value_sums[:, :, None, own], steps.product(p.swapaxes(-1, -2), dy))
    if makes_dq:
        steps.finish(query_sums, operands.scale, rows.dq)
