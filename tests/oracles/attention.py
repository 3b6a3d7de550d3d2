"""The attention kernels, one Python float at a time. It shares no code with cubesim."""

import math
from dataclasses import dataclass, replace
from functools import reduce

from tests.oracles import exact
from tests.oracles.vector import Unit, f32, from_bits, to_bits

FLT_MAX = from_bits(0x7F7FFFFF)


def runs_of(p, length=64):
    return [p[i : i + length] for i in range(0, len(p), length)]


def sum_by_runs(unit, p, block):
    return unit.tree(p) if len(p) in (256, 512) else reduce(unit.add, map(unit.tree, runs_of(p)))


def sum_by_lanes(unit, p, block):
    runs = runs_of(p) if len(p) < 512 else [[unit.tree(eight) for eight in runs_of(p[:512], 8)], *runs_of(p[512:])]
    return unit.tree(reduce(unit.add, [run[lane] for run in runs if lane < len(run)]) for lane in range(len(runs[0])))


def sum_by_lanes_or_halves(unit, p, block):
    if len(p) != 1024:
        return sum_by_lanes(unit, p, block)
    trees = [unit.tree(run) for run in runs_of(p)]
    return unit.tree(map(unit.add, trees[:8], trees[8:]))


def sum_by_quarters(unit, p, block):
    q0, q1, q2, q3 = (reduce(unit.add, quarter) for quarter in runs_of(p + [0.0] * (block - len(p)), block // 4))
    return unit.add(unit.add(q0, q2), unit.add(q1, q3))


def sum_by_wide_lanes(unit, p, block):
    columns = zip(*runs_of(p + [0.0] * (-len(p) % 128), 128), strict=True)
    return unit.tree(unit.tree(column) if len(p) == 512 else reduce(unit.add, column) for column in columns)


@dataclass(frozen=True)
class Kernel:
    chip: str
    block: int
    total: object
    hidden: float = -FLT_MAX
    adds_hidden: bool = False
    weights: str = "away"
    result: str = "away"
    working: str = "float32"
    catlass: bool = False  # pads with hidden scores, fuses the total's update, and does not zero hidden rows

    def but(self, **changes):
        return replace(self, **changes)


FLASH_910B = Kernel("910b", 1024, sum_by_lanes)
FLASH_950 = Kernel("950", 128, sum_by_runs)
INFER_GENERAL = Kernel("910b", 512, sum_by_lanes, f32(-1e12))
INFER_TND = Kernel("910b", 512, sum_by_runs, f32(-3e38), True, "even", "even")
CATLASS = Kernel("950", 128, sum_by_runs, f32(-3e38), catlass=True)


def dot(chip, format, a, b):
    return exact.dot(a, b, group=16 if format != "float32" else 4 if chip == "910b" else 1)


def scores(kernel, format, q, keys, hidden, scale, bias=None, scale_bias=False):
    unit, result = Unit(kernel.chip, kernel.working), []
    for j, key in enumerate(keys):
        s = unit.round(dot(kernel.chip, format, q, key))
        if bias is None:
            s = unit.mul(s, unit.round(f32(scale)))
        else:
            s = unit.mul(unit.add(s, bias[j]), f32(scale)) if scale_bias else unit.add(unit.mul(s, f32(scale)), bias[j])
            s = max(s, kernel.hidden)
        result.append(s if not hidden[j] else unit.add(s, kernel.hidden) if kernel.adds_hidden else kernel.hidden)
    return result


def attention_row(kernel, format, all_scores, values):
    """One query's output, maximum and sum."""
    unit, peak, total, output = Unit(kernel.chip, kernel.working), None, None, None
    for s, these in zip(runs_of(all_scores, kernel.block), runs_of(values, kernel.block), strict=True):
        s = s + [kernel.hidden] * (-len(s) % 64 if kernel.catlass else 0)
        new_peak = reduce(unit.maximum, s if peak is None else [*s, peak])
        p = [unit.exp(unit.sub(x, new_peak)) for x in s]
        mass = kernel.total(unit, p, kernel.block)
        u = _weighted(kernel.chip, format, [exact.round_to(x, format, kernel.weights) for x in p[: len(these)]], these)
        u = [unit.round(x) for x in u]
        if peak is None:
            total, output = mass, u
        else:
            decay = unit.exp(unit.sub(peak, new_peak))
            total = unit.mul_add(decay, total, mass) if kernel.catlass else unit.add(unit.mul(decay, total), mass)
            output = [unit.add(unit.mul(decay, o), x) for o, x in zip(output, u, strict=True)]
        peak = new_peak
    if peak == kernel.hidden and not kernel.catlass:
        return [0.0] * len(output), peak, math.inf
    return [exact.round_to(unit.divide(o, total), format, kernel.result) for o in output], peak, total


def _weighted(chip, format, weights, values):
    return [dot(chip, format, weights, column) for column in zip(*values, strict=True)]


def attention_gradients(chip, format, scale, heads, keys, values):
    """dq by head, dk and dv. Each of `heads` lists its queries' (q, dy, output, scores, maximum, sum)."""
    unit = Unit(chip)

    def tiled(weights, operands):
        """Each tile's product in a new accumulator; the tiles are added to zeros."""
        products = [_weighted(chip, format, *tile) for tile in zip(weights, operands, strict=True)]
        return [reduce(unit.add, column, 0.0) for column in zip(*products, strict=True)]

    def away(row, factor=1.0):
        return [exact.round_to(unit.mul(x, f32(factor)), format, "away") for x in row]

    def tiles_by_query(field):
        return [tile for head in rows for tile in runs_of([field(row) for row in head], 512)]

    rows = []
    for head in heads:
        rows.append([])
        for q, dy, output, s, peak, total in head:
            delta = unit.tree(map(unit.mul, dy, output))
            p = [unit.divide(unit.exp(unit.sub(x, peak)), total) for x in s]
            ds = [unit.mul(unit.sub(dot(chip, format, dy, v), delta), w) for v, w in zip(values, p, strict=True)]
            rows[-1].append({"q": q, "dy": dy, "p": away(p), "ds": away(ds)})
    dq = [[away(tiled(runs_of(row["ds"], 512), runs_of(keys, 512)), scale) for row in head] for head in rows]
    qs, dys = tiles_by_query(lambda row: row["q"]), tiles_by_query(lambda row: row["dy"])
    dk = [away(tiled(tiles_by_query(lambda row, j=j: row["ds"][j]), qs), scale) for j in range(len(keys))]
    dv = [away(tiled(tiles_by_query(lambda row, j=j: row["p"][j]), dys)) for j in range(len(keys))]
    return dq, dk, dv


def _away(x):
    return float(exact.to_multiple(x, 1, "away"))


def _mla_piece(q, keys, width, scale, format, block, amla):
    unit, kappa = Unit("910b"), f32(math.log(2))
    iota = unit.divide(1.0, kappa)
    peak = total = output = power = residue = None
    gamma = 1.0
    for start in range(0, len(keys), block):
        these = keys[start : start + block]
        s = [unit.mul(exact.dot(q, key, group=16), exact.round_to(f32(scale), "float16")) for key in these]
        new_peak = max(s if peak is None else [*s, peak])
        p = [unit.exp(unit.sub(x, new_peak)) for x in s]
        sums = [unit.tree(p[i : i + 64]) for i in range(0, len(p), 64)]
        mass = unit.tree(p) if len(p) in (256, 512) else reduce(unit.add, sums)
        if amla:
            new_power = _away(unit.mul(new_peak, -iota))
            g = unit.exp(unit.mul(unit.add(new_power, unit.mul(new_peak, iota)), kappa))
            gamma = exact.round_to(g, format, "away" if format == "bfloat16" else "even")
        o = _weighted(
            "910b", format, [exact.round_to(unit.mul(x, gamma), format) for x in p], [key[:width] for key in these]
        )
        if peak is None:
            total, output, residue = mass, o, 1.0
        else:
            decay = unit.exp(unit.sub(peak, new_peak))
            total = unit.mul_add(decay, total, mass)
            if amla:
                previous, residue = residue, unit.divide(g, gamma)
                step = unit.add(unit.mul(unit.sub(unit.divide(previous, residue), 1.0), 1.5), f32(1e-6))
                step = _away(unit.mul(unit.add(step, max(new_power - power, -30.0)), 2.0**23))
                output = [from_bits(to_bits(x) + int(step)) for x in output]
            else:
                output = [unit.mul(x, decay) for x in output]
            output = [unit.add(x, y) for x, y in zip(output, o, strict=True)]
        peak, power = new_peak, new_power if amla else None
    if amla:
        output = [x if abs(x) <= 1e10 else 0.0 for x in output]
    return [unit.divide(x, unit.mul(total, gamma)) for x in output], unit.add(unit.ln(total), peak)


def mla_row(q, keys, width, scale, format, *, block=128, splits=1, amla=False):
    """One head of one token of the 910B's kernel."""
    unit, size = Unit("910b"), 128 * math.ceil(math.ceil(len(keys) / 128) / splits)
    parts = [_mla_piece(q, keys[i : i + size], width, scale, format, block, amla) for i in range(0, len(keys), size)]
    outputs, logs = zip(*parts, strict=True)
    whole = unit.add(unit.ln(unit.tree(unit.exp(unit.sub(x, max(logs))) for x in logs)), max(logs))
    shares = [unit.exp(unit.sub(x, whole)) for x in logs]
    merged = [reduce(unit.add, map(unit.mul, shares, column)) for column in zip(*outputs, strict=True)]
    return [exact.round_to(x, format) for x in merged]
