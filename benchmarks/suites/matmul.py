"""Matrix products against NumPy and torch."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.harness import Row, race
from cubesim import cast, matmul, mx_matmul, mx_quantize

SIDES = (1024, 4096)
FLOAT64, FLOAT32 = "NumPy float64", "NumPy float32"
random = np.random.default_rng(0)


def normal(*shape: int, dtype: str = "fp32") -> np.ndarray:
    return cast(random.standard_normal(shape, np.float32), dtype)


def in_float64(a: np.ndarray, b: np.ndarray) -> partial:
    return partial(np.matmul, a.astype(np.float64), b.astype(np.float64))


def group_loop(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The usual home-made model of an fp16 cube."""
    a, b, total = a.astype(np.float64), b.astype(np.float64), np.zeros((len(a), b.shape[1]), np.float32)
    for k in range(0, len(b), 16):
        total = (total + a[:, k : k + 16] @ b[k : k + 16]).astype(np.float32)
    return total.astype(np.float16)


def square_rows(side: int) -> Iterator[Row]:
    a, b, size = normal(side, side), normal(side, side), f"{side}³"
    peer = in_float64(a, b)
    for name in ("fp16", "bf16"):
        yield race(f"`matmul` {name}, {size}", partial(matmul, cast(a, name), cast(b, name)), FLOAT64, peer, 0.9)
    yield race(f"`matmul` HF32, {size}", partial(matmul, a, b, cube_math_type=3), FLOAT64, peer, 0.7)
    yield race(f"`matmul` fp32 on 910B, {size}", partial(matmul, a, b), FLOAT64, peer, 0.5)
    yield race(f"`matmul` fp32 on 950, {size}", partial(matmul, a, b, chip="950"), FLOAT32, lambda: a @ b, 0.9)
    fp8, fp4 = ((mx_quantize(a, name), mx_quantize(b, name, axis=0)) for name in ("e4m3", "e2m1"))
    yield race(f"`mx_matmul` fp8, {size}", partial(mx_matmul, *fp8), FLOAT64, peer, 0.8)
    yield race(f"`mx_matmul` fp4, {size}", partial(mx_matmul, *fp4), FLOAT32, lambda: a @ b, 1.5)
    for name, scale in (("int8", 40), ("int4", 3)):
        operands = [cast(x * scale, name) for x in (a, b)]
        int_mm = partial(torch._int_mm, *(torch.from_numpy(cast(x, "int8")) for x in operands))
        yield race(f"`matmul` {name}, {size}", partial(matmul, *operands), "`torch._int_mm`", int_mm, 1)


def fp16_rows() -> Iterator[Row]:
    a, b = normal(1024, 1024, dtype="fp16"), normal(1024, 1024, dtype="fp16")
    ours = partial(matmul, a, b)
    yield race("`matmul` fp16, 1024³", ours, "NumPy loop over K groups", partial(group_loop, a, b), 3)

    a, b = np.maximum(normal(1100, 1500), 0), normal(900, 1500).T * np.float32(0.02)
    a[:, ::97] *= 1000
    a, b = cast(a, "fp16"), cast(b, "fp16")
    yield race("`matmul` fp16, ReLU and outliers, 1100x1500x900", partial(matmul, a, b), FLOAT64, in_float64(a, b), 0.9)

    shapes = {
        "M = 1, 4096²": ((1, 4096), (4096, 4096)),
        "96 batches of 128x64x128": ((96, 128, 64), (96, 64, 128)),
        "2000 batches of 16³": ((2000, 16, 16), (2000, 16, 16)),
        "9000 batches of 4³": ((9000, 4, 4), (9000, 4, 4)),
    }
    for name, pair in shapes.items():
        a, b = (normal(*shape, dtype="fp16") for shape in pair)
        widening = lambda a=a, b=b: in_float64(a, b)()  # noqa: E731
        yield race(f"`matmul` fp16, {name}", partial(matmul, a, b), f"{FLOAT64} with `astype`", widening, 1)
    a = normal(16, 16, dtype="fp16")
    yield race("`matmul` fp16, one 16³ call", partial(matmul, a, a), "`np.matmul` fp16", partial(np.matmul, a, a), 0.33)


def language_model_rows() -> Iterator[Row]:
    """Weights stored [n, k]. The large ones do not fit any cache."""
    for name, m, n in (("bf16", 1, 49152), ("bf16", 8, 49152), ("int8", 1, 49152), ("bf16", 64, 1536)):
        a, w = cast(normal(m, 576) * 30, name), cast(normal(n, 576) * 30, name)
        work = f"`matmul` {name}, M = {m}, weights [{n}, 576]"
        yield race(work, partial(matmul, a, w.T), FLOAT64, in_float64(a, w.T), 2 if m <= 8 else 0.9)


def adversarial_rows() -> Iterator[Row]:
    side = 512
    a, b, ones = normal(side, side), normal(side, side), np.ones((side, side), np.float32)
    spread = np.exp2(random.integers(-60, 60, (2, side, side))).astype(np.float32)
    cancelling = np.tile(np.float32([2.0**100, 1, -(2.0**100), 0]), (side, side // 4))
    hidden_ties = np.tile(np.float32([2.0**-24, 2.0**-80] + [0] * 14), (side, side // 16))
    hidden_ties[:, 2] = 1
    cases = {
        "wide exponents": (a * spread[0], b * spread[1]),
        "NaN everywhere": (a * np.nan, b),
        "cancellation in every group": (cancelling, ones),
        "a hidden tie in every group": (hidden_ties, ones),
    }
    ordinary = partial(matmul, cast(a, "bf16"), cast(b, "bf16"))
    for name, operands in cases.items():
        ours = partial(matmul, *(cast(x, "bf16") for x in operands))
        yield race(f"`matmul` bf16, {name}", ours, "the same on normal data", ordinary, 0.033)


def rows() -> Iterator[Row]:
    for side in SIDES:
        yield from square_rows(side)
    yield from fp16_rows()
    yield from language_model_rows()
    yield from adversarial_rows()
