"""Attention, its gradients and latent attention."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import cubesim
from benchmarks.harness import Row, race

PEER = "torch float64 attention"


def rows() -> Iterator[Row]:
    for chip in ("910b", "950"):
        yield _forward(chip, (4, 4, 2048, 2048, 128), 1.75)
        yield _forward(chip, (4, 4, 2048, 2048, 128), 1.75, causal=True)
        yield _forward(chip, (9, 3, 512, 512, 64), 1.75, causal=True)
        yield _forward(chip, (32, 32, 1, 4096, 128), 2.5)
        yield _forward(chip, (32, 8, 1, 4096, 128), 2.5)
        yield _forward(chip, (9, 3, 1, 40, 64), None)
        yield _forward(chip, (9, 3, 1, 300, 64), None)
    yield _backward()
    yield _latent()


def _forward(chip: str, sizes: tuple[int, ...], target: float | None, causal: bool = False) -> Row:
    heads, key_heads, queries, keys, size = sizes
    q, (k, v) = torch.randn(1, heads, queries, size).bfloat16(), torch.randn(2, 1, key_heads, keys, size).bfloat16()
    wide = q.double(), k.double(), v.double()
    shape = f"{heads} heads on {key_heads}, {queries}x{keys}x{size}"
    return race(
        f"`attention` bf16 on the {chip}{', causal' if causal else ''}, {shape}",
        partial(cubesim.attention, q, k, v, causal=causal, chip=chip),
        PEER,
        partial(functional.scaled_dot_product_attention, *wide, is_causal=causal, enable_gqa=True),
        target,
    )


def _backward() -> Row:
    grad_output, *qkv = torch.randn(4, 1, 4, 1024, 128).bfloat16()
    options: dict[str, Any] = {"causal": True, "chip": "910b"}
    saved = cubesim.attention(*qkv, statistics="max_sum", **options)._asdict()
    wide = [x.double().requires_grad_() for x in qkv]
    output = functional.scaled_dot_product_attention(*wide, is_causal=True)
    ours = partial(cubesim.attention_backward, grad_output, *qkv, **saved, **options)
    theirs = partial(torch.autograd.grad, output, wide, grad_output.double(), retain_graph=True)
    return race("`attention_backward` bf16, causal, 4 heads, 1024x1024x128", ours, PEER, theirs, None)


def _latent() -> Row:
    queries, cache = torch.randn(4, 128, 576).half(), torch.randn(64, 128, 576).half()
    parts = (*queries.split(512, -1), *cache.split(512, -1))

    def in_torch() -> torch.Tensor:
        keys = cache.double().reshape(4, 2048, 576)
        return (queries.double() @ keys.mT / 24).softmax(-1) @ keys[..., :512]

    ours = partial(cubesim.mla, *parts, torch.arange(64).reshape(4, 16), 2048)
    return race("`mla` fp16, 4 sequences of 2048, 128 heads", ours, PEER, in_torch, None)
