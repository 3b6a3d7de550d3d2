"""The kernels of the Triton rows."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
import triton.language as tl

import cubesim
from benchmarks.harness import Row, race


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + lanes, tl.load(x + lanes, lanes < n) + tl.load(y + lanes, lanes < n), lanes < n)


@triton.jit
def softmax(x, out, n, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + lanes, lanes < n, -float("inf"))
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * n + lanes, powers / tl.sum(powers, 0), lanes < n)


@triton.jit
def matmul(a, b, c, n: tl.constexpr, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    rows, columns = tl.program_id(0) * BLOCK + lanes[:, None], tl.program_id(1) * BLOCK + lanes[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, n, BLOCK):
        total = tl.dot(
            tl.load(a + rows * n + k + lanes[None, :]), tl.load(b + (k + lanes[:, None]) * n + columns), total
        )
    tl.store(c + rows * n + columns, total)


def _simulated(launch: Callable[[], None]) -> None:
    with cubesim.triton.simulate():
        launch()


def races() -> Iterator[Row]:
    x, y, out = torch.randn(3, 512, 512)
    launches = {
        "add, 262,000 float32": lambda: add[(256,)](x, y, out, 262_000, 1024),
        "softmax, 256x781 float32": lambda: softmax[(256,)](x, out, 781, 1024),
        "matmul, 512³ fp16": lambda: matmul[4, 4](x.half(), y.half(), out, 512, 128),
    }
    for name, launch in launches.items():
        yield race(f"Triton {name}", partial(_simulated, launch), "Triton's interpreter", launch, 1)
