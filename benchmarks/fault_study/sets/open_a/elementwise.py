"""Instructions, activations, swiglu, rotary and lerp."""

import math
from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.fault_study.jobs import Data, Job, Run, garbage, recipe
from cubesim import vector

SHAPE = (36, 250)
TILE = 2048


def stream(run: Run, out: np.ndarray) -> np.ndarray:
    """The results as they reach memory, a tile at a time."""
    flat = out.flatten()
    if run.fault == "tail_not_written":
        flat[flat.size // 16 * 16 :] = 0
    if run.fault == "tile_copied_out_early":
        flat[3 * TILE : 3 * TILE + 256] = flat[TILE : TILE + 256]
    if run.fault == "offset_wraps_at_16_bits":
        flat[2**16 :] = flat[: flat.size - 2**16]
    if run.fault == "repeat_count_overflows":
        flat[255 * 64 : 2**15] = 0
    if run.fault == "scratch_overlaps_output":
        flat[TILE : TILE + 8] = garbage(8)
    return flat.reshape(out.shape)


def silu(x: np.ndarray) -> np.ndarray:
    return x / (1 + np.exp(-x))


def gelu(x: np.ndarray, cubic: float = 0.044715) -> np.ndarray:
    return x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + cubic * x * x * x)))


def erf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf)(x).astype(x.dtype)


# The operator's name: its formula, torch's kernel and the number of operands.
EXACT = {
    "add": (np.add, torch.add, 2),
    "sub": (np.subtract, torch.sub, 2),
    "mul": (np.multiply, torch.mul, 2),
    "maximum": (np.maximum, torch.maximum, 2),
    "minimum": (np.minimum, torch.minimum, 2),
    "clip": (np.clip, torch.clip, 3),
    "abs": (np.abs, torch.abs, 1),
    "neg": (np.negative, torch.neg, 1),
    "round": (np.rint, torch.round, 1),
    "relu": (lambda x: np.maximum(x, 0), torch.relu, 1),
}
ROUNDED = {
    "mul_add": (lambda a, b, c: a * b + c, lambda a, b, c: torch.addcmul(c, a, b), 3),
    "divide": (np.divide, torch.divide, 2),
    "reciprocal": (np.reciprocal, torch.reciprocal, 1),
    "sqrt": (np.sqrt, torch.sqrt, 1),
    "rsqrt": (lambda x: 1 / np.sqrt(x), torch.rsqrt, 1),
    "exp": (np.exp, torch.exp, 1),
    "exp2": (np.exp2, torch.exp2, 1),
    "ln": (np.log, torch.log, 1),
    "log2": (np.log2, torch.log2, 1),
    "leaky_relu": (lambda x: np.where(x < 0, x * 0.01, x), functional.leaky_relu, 1),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), torch.sigmoid, 1),
    "silu": (silu, functional.silu, 1),
    "gelu": (gelu, partial(functional.gelu, approximate="tanh"), 1),
    "tanh": (np.tanh, torch.tanh, 1),
    "erf": (erf, torch.erf, 1),
}
WRONG_FORMULAS: dict[str, Callable] = {
    "second_operand_broadcast": lambda x, y: x + y[0],
    "ties_away": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "divide_by_estimate": lambda x, y: x * (1 / y).astype(ml_dtypes.bfloat16).astype(x.dtype),
    "gelu_by_sigmoid": lambda x: x / (1 + np.exp(-1.702 * x)),
    "gelu_by_erf": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_constant_mistyped": partial(gelu, cubic=0.04715),
    "tanh_overflows": lambda x: (np.exp(2 * x) - 1) / (np.exp(2 * x) + 1),
    "slope_wrong": lambda x: np.where(x < 0, x * 0.1, x),
    "sigmoid_in_fp16": lambda x: (1 / (1 + np.exp(-x.astype(np.float16)))).astype(x.dtype),
}


def _elementwise(data: Data, name: str) -> Job:
    formula, by_torch, count = (EXACT | ROUNDED)[name]
    operands = tuple(data.floats(count, *SHAPE, scale=2))
    if name in ("sqrt", "rsqrt", "ln", "log2"):
        operands = (np.abs(operands[0]),)
    if name == "clip":
        operands = (operands[0], -np.abs(operands[1]), np.abs(operands[2]))

    def kernel(run: Run) -> np.ndarray:
        return run.store(stream(run, WRONG_FORMULAS.get(run.fault, formula)(*map(run.wide, operands))), data.dtype)

    return Job(getattr(vector, name), operands, kernel, by_torch, exact=name in EXACT)


for name in EXACT | ROUNDED:
    recipe("elementwise", name=name)(partial(_elementwise, name=name))


@recipe("elementwise")
def where(data: Data) -> Job:
    args = (data.random.random(SHAPE) < 0.5, *data.floats(2, *SHAPE))
    return Job(vector.where, args, lambda run: np.where(*args), torch.where, exact=True)


@recipe("elementwise")
def lerp(data: Data) -> Job:
    (start, end), weight = data.floats(2, *SHAPE), data.random.random(SHAPE).astype(data.dtype)

    def kernel(run: Run) -> np.ndarray:
        a, b, w = map(run.wide, (end, start, weight) if run.fault == "ends_swapped" else (start, end, weight))
        if run.fault == "weight_offset_missing":
            w = np.resize(w.ravel()[:TILE], SHAPE)
        out = a + w * (b - a) if run.descending else np.where(w < 0.5, a + w * (b - a), b - (1 - w) * (b - a))
        return run.store(out, data.dtype)

    return Job(cubesim.lerp, (start, end, weight), kernel, torch.lerp)


@recipe("swiglu, rotary")
def swiglu(data: Data) -> Job:
    x = data.floats(136, 1024, scale=2)

    def kernel(run: Run) -> np.ndarray:
        gate, up = np.split(run.wide(x), 2, -1)
        if run.fault == "halves_swapped":
            gate, up = up, gate
        if run.fault == "gate_interleaved":
            gate, up = run.wide(x[:, ::2]), run.wide(x[:, 1::2])
        if run.fault == "clamp_left_on":
            gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
        return run.store(stream(run, (gelu if run.fault == "wrong_activation" else silu)(gate) * up), data.dtype)

    return Job(vector.swiglu, (x,), kernel, lambda x: functional.silu(x[:, :512]) * x[:, 512:])


def _rotary(data: Data, mode: str) -> Job:
    x = data.floats(2, 24, 4, 64)
    angles = (np.arange(24) + np.array([[0], [100]]))[..., None, None] * 1e4 ** -(np.arange(32) / 32)
    angles = np.tile(angles, 2) if mode == "half" else angles.repeat(2, -1)
    cos, sin = np.cos(angles).astype(data.dtype), np.sin(angles).astype(data.dtype)
    lane = np.arange(64)
    partners = {"half": (lane ^ 32, np.where(lane < 32, -1, 1)), "interleave": (lane ^ 1, np.where(lane % 2, 1, -1))}

    def kernel(run: Run) -> np.ndarray:
        wide, tables = run.wide(x), run.wide([cos, sin])
        partner, sign = partners["interleave" if run.fault == "pairs_for_halves" else mode]
        if run.fault == "first_batchs_angles":
            tables = tables[:, :1]
        if run.fault == "position_off_by_one":
            tables = np.roll(tables, -1, 2)
        if run.fault == "tables_in_bf16":
            tables = run.rounded(tables, ml_dtypes.bfloat16)
        if run.fault == "rotation_reversed":
            sign = -sign
        out = wide * tables[0] + wide[..., partner] * run.wide(sign) * tables[1]
        if run.fault == "second_half_not_stored":
            out[..., 32:] = wide[..., 32:]
        return run.store(out, data.dtype)

    def by_torch(x, cos, sin):
        partner, sign = map(torch.from_numpy, partners[mode])
        return x * cos + x[..., partner] * sign * sin

    return Job(vector.rotary, (x, cos, sin), kernel, by_torch, {"mode": mode})


recipe("swiglu, rotary", name="rotary")(partial(_rotary, mode="half"))
recipe("swiglu, rotary", name="rotary_interleaved")(partial(_rotary, mode="interleave"))
