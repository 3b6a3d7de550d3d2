"""Flash attention and paged latent attention."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from cubesim.catlass import host
from cubesim.catlass.problem import Buffer, Data, Problem, Rule, golden_file, require, tolerance
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import FLOAT16, FLOAT32, INT32, INT64, UINT8, Format, get_format
from cubesim.formats.convert import cast
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import get_chip
from cubesim.ops.attention.flash import attention
from cubesim.ops.attention.mla import mla

PAGE = 128
_LATENT, _ROPE = 512, 64
_MOST_QUERIES, _MOST_KEYS = 4, 16384
_WIDEST_HEAD = 128
_HIDDEN = np.float32(-3e38)
_SCORES_AT_ONCE = 1 << 22


def _files(**stored: tuple[Format, tuple[int, ...]]) -> dict[str, Buffer]:
    return {name: Buffer(*kind, f"data/{name}.bin") for name, kind in stored.items()}


def _spans(lengths: list[int]) -> Iterator[slice]:
    """Each sequence's tokens, when they lie end to end."""
    return (slice(*ends) for ends in pairwise([0, *accumulate(lengths)]))


def _from_pages(cache: np.ndarray, pages: np.ndarray, length: int) -> np.ndarray:
    return cache[pages[: ceil_div(length, PAGE)]].reshape(-1, *cache.shape[2:])[:length]


def latent_attention(
    chip: Chip,
    batch: int,
    q_lengths: list[int],
    kv_lengths: list[int],
    heads: int,
    num_blocks: int,
    block_size: int,
    dtype: str,
) -> Problem:
    for name, lengths, low, high in (("q", q_lengths, 1, _MOST_QUERIES), ("kv", kv_lengths, PAGE, _MOST_KEYS)):
        require(len(lengths) == batch, f"{name}_lengths must have {batch} entries, as batch says, got {len(lengths)}")
        require(low <= min(lengths) <= max(lengths) <= high, f"{name}_lengths must be {low} to {high}, got {lengths}")
    require(block_size == PAGE, f"block_size must be {PAGE}, got {block_size}")
    format, tokens, pages = get_format(dtype), sum(q_lengths), ceil_div(max(kv_lengths), PAGE)
    needed = (batch - 1) * pages + ceil_div(kv_lengths[-1], PAGE)
    require(num_blocks >= needed, f"num_blocks must be at least {needed} for these lengths, got {num_blocks}")
    output = Buffer(format, (tokens, heads, _LATENT))
    counts = {"q_ntokens": [tokens], "q_seqlen": q_lengths, "kv_seqlen": kv_lengths}
    files = _files(
        q=(format, output.shape),
        q_rope=(format, (tokens, heads, _ROPE)),
        k=(format, (num_blocks, PAGE, 1, _LATENT)),
        k_rope=(format, (num_blocks, PAGE, 1, _ROPE)),
        block_table=(INT32, (batch, pages)),
        **{name: (INT32, (len(values),)) for name, values in counts.items()},
        golden=(FLOAT32, output.shape),
        cpu_low=(format, output.shape),
    )

    def draw(seed: int) -> Data:
        rng, data = np.random.RandomState(seed), {name: np.array(values, np.int32) for name, values in counts.items()}
        for name in "qk":
            whole = host.uniform(rng, format, *files[name].shape[:-1], _LATENT + _ROPE)
            data |= {name: whole[..., :_LATENT], f"{name}_rope": whole[..., _LATENT:]}
        return data | {"block_table": np.arange(batch * pages, dtype=np.int32).reshape(batch, pages)}

    def device(data: Data) -> np.ndarray:
        for name, values in counts.items():
            found = data[name].tolist()
            require(found == values, f"{files[name].path} holds {found}, but the arguments give {values}")
        q, q_rope, k, k_rope, table = (data[name] for name in ("q", "q_rope", "k", "k_rope", "block_table"))
        return mla(q, q_rope, k, k_rope, table, kv_lengths, q_lengths, chip=chip)

    def references(data: Data) -> Data:
        golden, low = np.empty(output.shape, np.float32), np.empty(output.shape, format.dtype)
        for rows, table, length in zip(_spans(q_lengths), data["block_table"], kv_lengths, strict=True):
            values, rope = (_from_pages(data[name], table, length)[:, 0] for name in ("k", "k_rope"))
            queries = np.concatenate([data["q"][rows], data["q_rope"][rows]], -1)
            scores = host.blas_product(queries, np.concatenate([values, rope], -1).T)
            weights = host.softmax(scores * (1 / math.sqrt(_LATENT + _ROPE)))
            golden[rows] = host.blas_product(weights, values)
            low[rows] = cast(host.blas_product(cast(weights, format), values), format)
        return {"golden": golden, "cpu_low": low}

    rule = Rule("catlass_metrics", {"limits": (10, 2, 2)}, baseline="cpu_low")
    return Problem(draw, device, references, (output,), (rule,), files=files)


def flash_attention(
    chip: Chip,
    batch: int,
    q_length: int,
    kv_length: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    varied: int,
    mask: int,
    paged: bool,
    dtype: str,
) -> Problem:
    require(heads % kv_heads == 0, f"heads must be a multiple of kv_heads, got {heads} and {kv_heads}")
    require(mask < 2 or q_length <= kv_length, f"mask {mask} needs q_length {q_length} <= kv_length {kv_length}")
    format = get_format(dtype)

    def files_for(q_tokens: int, kv_tokens: int, longest: int) -> dict[str, Buffer]:
        pages = ceil_div(longest, PAGE)
        cache = (format, (batch * pages, PAGE, kv_heads, head_size) if paged else (kv_tokens, kv_heads, head_size))
        return _files(
            q=(format, (q_tokens, heads, head_size)),
            k=cache,
            v=cache,
            block_table=(INT32, (batch, pages) if paged else (0,)),
            **dict.fromkeys(("q_seqlen", "kv_seqlen"), (INT64, (batch,))),
            **dict.fromkeys(("q_ntokens", "kv_ntokens"), (INT32, (1,))),
            **({"mask": (UINT8, (q_tokens, longest))} if mask else {}),
        ) | golden_file("data/golden.bin", q_tokens, heads, head_size)

    files = files_for(batch * q_length, batch * kv_length, kv_length)

    def draw(seed: int) -> Data:
        queries, keys = np.full(batch, q_length, np.int64), np.full(batch, kv_length, np.int64)
        if varied:
            lengths = np.random.default_rng(seed)
            keys = lengths.integers(1, keys + 1)
            queries = lengths.integers(1, (np.minimum(queries, keys) if mask >= 2 else queries) + 1)
        rng, actual = np.random.RandomState(seed), files_for(int(queries.sum()), int(keys.sum()), int(keys.max()))
        data = {name: host.uniform(rng, format, *actual[name].shape) for name in "qkv"}
        table = actual["block_table"].shape
        data["block_table"] = np.arange(math.prod(table), dtype=np.int32).reshape(table)
        for name, each in (("q", queries), ("kv", keys)):
            data |= {f"{name}_seqlen": each, f"{name}_ntokens": each.sum(keepdims=True, dtype=np.int32)}
        if mask:
            data["mask"] = np.zeros(actual["mask"].shape, np.uint8)
            for rows, count, length in zip(_spans(queries.tolist()), queries.tolist(), keys.tolist(), strict=True):
                data["mask"][rows, :length] = ~np.tri(count, length, 0 if mask == 1 else length - count, bool)
        return data

    def device(data: Data) -> np.ndarray:
        q = data["q"].reshape(batch, q_length, heads, head_size)
        k, v = (data[name] if paged else data[name].reshape(batch, kv_length, kv_heads, head_size) for name in "kv")
        paging: dict[str, Any] = (
            {"block_table": data["block_table"], "kv_lengths": [kv_length] * batch} if paged else {}
        )
        hidden = data["mask"].reshape(batch, 1, q_length, kv_length) if mask else None
        # The kernel asks for saturating casts.
        return attention(q, k, v, mask=hidden, **paging, layout="BSND", chip=get_chip(chip, saturate=True))

    def references(data: Data) -> Data:
        golden, lengths = np.empty(data["q"].shape, np.float32), data["kv_seqlen"].tolist()
        sequences = zip(_spans(data["q_seqlen"].tolist()), _spans(lengths), lengths, strict=True)
        for sequence, (rows, tokens, length) in enumerate(sequences):
            k, v = (
                _from_pages(data[x], data["block_table"][sequence], length) if paged else data[x][tokens] for x in "kv"
            )
            step = ceil_div(_SCORES_AT_ONCE, length * heads)
            for start in range(rows.start, rows.stop, step):
                part = slice(start, min(start + step, rows.stop))
                hidden = data["mask"][part, :length] if mask else np.uint8(0)
                golden[part] = _host_attention(data["q"][part], k, v, hidden, format)
        return {"golden": golden}

    refusal = None
    if varied or head_size > _WIDEST_HEAD:
        refusal = f"the kernel takes varied 0 and head_size up to {_WIDEST_HEAD}, got {varied} and {head_size}"
    overwrites = (
        f"With head_size under {_WIDEST_HEAD} the real kernel appears to let a head overwrite the next one; "
        "this is the intended result."
    )
    return Problem(
        draw,
        device,
        references,
        (Buffer(format, files["q"].shape),),
        tolerance(kv_length),
        files=files,
        to_stored=lambda result: result.reshape(files["q"].shape),
        from_stored=lambda output: output.reshape(batch, q_length, heads, head_size),
        other_paths=("data/mask.bin",),
        refusal=refusal,
        notes=(overwrites,) if head_size < _WIDEST_HEAD and heads > 1 else (),
    )


def _host_attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, hidden: np.ndarray | np.uint8, format: Format
) -> np.ndarray:
    """Arrays are `[tokens, heads, head_size]`. Unlike the device, the script normalises before it rounds."""
    by_kv_head = q.swapaxes(0, 1).reshape(k.shape[1], -1, len(q), q.shape[2])
    scores = host.blas_product(by_kv_head, k.transpose(1, 2, 0)[:, None])
    if format == FLOAT16:
        scores = host.single(cast(scores, format))
    weights = cast(host.softmax(scores * (1 / math.sqrt(q.shape[2])) + hidden * _HIDDEN), format)
    out = cast(host.blas_product(weights, v.swapaxes(0, 1)[:, None]), format)
    return host.single(out).reshape(q.shape[1], len(q), -1).swapaxes(0, 1)
