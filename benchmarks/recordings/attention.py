"""The error figures of a seeded attention test on a 950PR, whose kernel keeps its scores in 16 bits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from benchmarks.recordings.recording import DEFAULT, Recording, Sources
from cubesim import cast, mmad, vector

_SIZE = 128  # of a head, and of a block of keys
_SCALE = _SIZE**-0.5
Blocks = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Problem:
    tokens: int
    heads: int
    key_heads: int
    keys: int
    mixed_counts: bool = False  # tokens attend to different numbers of blocks
    pattern: str = "random"
    seed: int = 2026

    def tasks(self, dtype: str) -> Iterator[tuple[np.ndarray, Blocks]]:
        """The queries of one token and key head, with their blocks of keys and values in the kernel's order."""
        generator, count = torch.Generator().manual_seed(self.seed), (self.keys + _SIZE - 1) // _SIZE
        shapes = [(self.tokens, self.heads, _SIZE), *[(count, _SIZE, self.key_heads, _SIZE)] * 2]
        q, k, v = (torch.randn(shape, generator=generator) / 4 for shape in shapes)
        k, v = k.flip(0), v.flip(0)
        if self.pattern == "equal":
            q[:], k[:] = 0, 0
        elif self.pattern == "extreme":
            q[:], k[:] = 0.25, torch.linspace(-1.5, 1.5, count).view(-1, 1, 1, 1)
        order = torch.randperm(count, generator=generator).numpy()
        q, k, v = (cast(x.numpy(), dtype) for x in (q, k, v))
        for token, head in np.ndindex(self.tokens, self.key_heads):
            task, visible = head * self.tokens + token, self.keys - self.tokens + token + 1
            chosen = np.roll(order, task)[: (1, 2, count - 1, count)[task % 4] if self.mixed_counts else count]
            blocks = [tuple(x[block, : visible - _SIZE * block, head] for x in (k, v)) for block in chosen]
            yield np.split(q[token], self.key_heads)[head], blocks


_BOTH = (Problem(1, 1, 1, 256), Problem(1, 16, 1, 2048), Problem(4, 16, 2, 1024))
_PROBLEMS = {
    "bf16": (
        *_BOTH,
        Problem(1, 16, 2, 1024),
        Problem(1, 4, 4, 512),
        Problem(12, 16, 2, 256),
        Problem(1, 128, 1, 256),
        Problem(4, 8, 1, 2033, mixed_counts=True, seed=2033),
        Problem(1, 16, 1, 2048, pattern="equal"),
        Problem(1, 16, 1, 2048, pattern="extreme"),
    ),
    "fp16": (*_BOTH, Problem(4, 8, 1, 2048, mixed_counts=True, pattern="extreme", seed=9527)),
}


def kernel(q: np.ndarray, blocks: Blocks, fixpipe_rounding: str) -> np.ndarray:
    """float16 takes its exponentials and their sums in float16, and bfloat16 in float32."""
    working = "fp16" if q.dtype == np.float16 else "fp32"
    largest, total, out = np.full((len(q), 1), -np.inf, np.float32), np.float32(0), np.float32(0)
    for k, v in blocks:
        scores = cast(mmad(q, k.T, chip="950"), q.dtype, rounding=fixpipe_rounding)
        scores = cast(vector.mul(scores, _SCALE), "fp32")
        previous, largest = largest, np.maximum(largest, scores.max(1, keepdims=True))
        p, decay = vector.exp(cast(scores - largest, working)), vector.exp(previous - largest)
        total = decay * total + vector.reduce_sum(p, keepdims=True, out_dtype="fp32")
        out = decay * out + mmad(cast(p, q.dtype, rounding="away"), v, chip="950")
    return cast(out / total, q.dtype)


def _errors(problem: Problem, dtype: str, fixpipe_rounding: str) -> tuple[float, float, float]:
    results, goldens = [], []
    for q, blocks in problem.tasks(dtype):
        results.append(torch.from_numpy(cast(kernel(q, blocks, fixpipe_rounding), "fp32")))
        q, k, v = (torch.from_numpy(cast(x, "fp32")) for x in (q, *map(np.concatenate, zip(*blocks, strict=True))))
        goldens.append(torch.softmax(q @ k.T * _SCALE, -1) @ v)
    result, golden = torch.cat(results).flatten(), torch.cat(goldens).flatten()
    error = (result - golden).abs()
    cosine = torch.cosine_similarity(result, golden, dim=0)
    return error.max().item(), error.sum().item() / golden.abs().sum().item(), cosine.item()


def attention_950(sources: Sources) -> Recording:
    """A seeded sparse attention test on a 950PR (vllm-ascend), with keys not split across cores."""

    def worst(fixpipe_rounding: str) -> tuple[str, ...]:
        figures = []
        for dtype, problems in _PROBLEMS.items():
            errors, relative, cosines = zip(*(_errors(each, dtype, fixpipe_rounding) for each in problems), strict=True)
            figures += [max(errors), max(relative), min(cosines)]
        return tuple(f"{figure:.8f}" for figure in figures)

    device = ("0.00018646", "0.00456663", "0.99999386", "0.00001946", "0.00027511", "0.99999964")
    models = {DEFAULT: partial(worst, "even"), "a truncating Fixpipe": partial(worst, "truncate")}
    return Recording("the worst error, relative L1 error and cosine, in bf16 and in fp16", device, models)
