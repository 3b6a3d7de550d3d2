"""Lerp, the vector unit and its stock operators, Fixpipe and quantised matmul."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import cubesim
from benchmarks.harness import Row, race
from cubesim import vector

ELEMENTS = 1 << 24


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    yield from _elementwise()
    yield from _quantised()
    yield from _row_operators(4096, 4096, 2)
    yield from _row_operators(1, 4096, None)
    yield from _small_calls()


def _elementwise() -> Iterator[Row]:
    start, end, weight = torch.rand(3, ELEMENTS)
    for name, dtype in (("fp32", torch.float32), ("fp16", torch.float16), ("bf16", torch.bfloat16)):
        ends = start.to(dtype), end.to(dtype)
        for kind, w in (("scalar", 0.3), ("tensor", weight.to(dtype))):
            ours, theirs = partial(cubesim.lerp, *ends, w), partial(torch.lerp, *ends, w)
            yield race(f"`lerp` {name}, {kind} weight, 16M", ours, "`torch.lerp`", theirs, 1.5)
    for name, peer in (("exp", torch.exp), ("gelu", partial(functional.gelu, approximate="tanh"))):
        ours = partial(getattr(vector, name), start)
        yield race(f"`vector.{name}` fp32, 16M", ours, f"torch float32 {name}", partial(peer, start), None)


def _quantised() -> Iterator[Row]:
    a, b = torch.randint(-128, 128, (2, 2048, 2048), dtype=torch.int8)
    a_scale, b_scale = torch.rand(2, 2048) / 1000
    acc, half = torch._int_mm(a, b), torch.randn(1024, 2048).half()
    yield race(
        "`fixpipe` VDEQF16, 4M",
        lambda: cubesim.fixpipe(acc, "fp16", scale=b_scale),
        "torch multiply and cast",
        lambda: (acc * b_scale).half(),
        None,
    )
    yield race(
        "`quant_matmul` int8, per token and channel, 2048³",
        lambda: cubesim.quant_matmul(a, b, a_scale=a_scale, b_scale=b_scale),
        "`torch._int_mm`, then scales",
        lambda: (torch._int_mm(a, b) * b_scale * a_scale[:, None]).half(),
        None,
    )
    a_scales, b_scales = torch.rand(2048, 16), torch.rand(16, 2048)
    yield race(
        "`quant_matmul` int8, groups of 128, 2048³",
        lambda: cubesim.quant_matmul(a, b, a_scale=a_scales, b_scale=b_scales, group_size=128),
        "`torch._int_mm` and scales, group by group",
        lambda: sum(
            torch._int_mm(x, w) * torch.outer(s, t)
            for x, w, s, t in zip(a.split(128, 1), b.split(128), a_scales.T, b_scales, strict=True)
        ),
        None,
    )
    yield race(
        "`quant_matmul` W8A16, 1024x2048x2048",
        lambda: cubesim.quant_matmul(half, b, b_scale=b_scale),
        "torch float64 matmul",
        lambda: half.double() @ (b * b_scale).double(),
        None,
    )


def _row_operators(count: int, length: int, target: float | None) -> Iterator[Row]:
    x, (gamma, beta) = torch.randn(count, length).bfloat16(), torch.randn(2, length).bfloat16()
    heads = x.view(count, -1, 128)
    cos, sin = torch.randn(2, count, 1, 128).bfloat16()

    def swiglu() -> torch.Tensor:
        a, b = x.float().chunk(2, -1)
        return (functional.silu(a) * b).bfloat16()

    def rotary() -> torch.Tensor:
        a, b = (wide := heads.float()).chunk(2, -1)
        return (wide * cos.float() + torch.cat([-b, a], -1) * sin.float()).bfloat16()

    def dynamic_quant() -> tuple[torch.Tensor, torch.Tensor]:
        scales = (wide := x.float()).abs().amax(-1, keepdim=True) / 127
        return (wide / scales).round_().to(torch.int8), scales

    peers = {
        partial(vector.rms_norm, x, gamma): lambda: functional.rms_norm(x.float(), [length], gamma.float()).bfloat16(),
        partial(vector.layer_norm, x, gamma, beta): lambda: functional.layer_norm(
            x.float(), [length], gamma.float(), beta.float()
        ).bfloat16(),
        partial(vector.softmax, x): lambda: x.float().softmax(-1).bfloat16(),
        partial(vector.swiglu, x): swiglu,
        partial(vector.rotary, heads, cos, sin): rotary,
        partial(cubesim.dynamic_quant, x): dynamic_quant,
    }
    for ours, theirs in peers.items():
        yield race(f"`{ours.func.__name__}` bf16, {count}x{length}", ours, "torch float32 with casts", theirs, target)


def _small_calls() -> Iterator[Row]:
    x, square = np.ones((16, 64), np.float32), np.ones((16, 16), np.float16)
    for ours in (partial(vector.mul, x, x), partial(vector.reduce_sum, x), partial(cubesim.cast, x, "fp16")):
        yield race(f"`{ours.func.__name__}`, 16x64", ours, "`matmul` 16³", partial(cubesim.matmul, square, square), 1)
