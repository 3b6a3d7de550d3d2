"""The 2:4 sparse product."""

from typing import Any

import numpy as np

from cubesim.catlass.problem import Buffer, Data, Problem, rebuilt_for, require, tolerance
from cubesim.formats.blocks import blocks, ceil_div
from cubesim.formats.catalog import INT8, INT32, UINT8, Format
from cubesim.hardware.chip import Chip
from cubesim.hardware.sparsity import SparseWeights, sparse_compress
from cubesim.jit.loops import numba_kernel, pointer, stack
from cubesim.ops.matmul.mmad import mmad
from cubesim.ops.matmul.sparse import sparse_matmul

_PATHS = {
    "a": "input/x1_gm",
    "values": "input/x2_gm",
    "index": "input/index_gm",
    "bias": "input/bias_gm",
    "golden": "output/golden",
}
_GROUPS_AT_ONCE = 1 << 16


def sparse_gemm(chip: Chip, m: int, n: int, k: int, trans_a: bool, bias: bool, txt: bool, zeros: bool) -> Problem:
    require(k % 8 == 0, f"k must be a multiple of 8, got {k}")
    stored: dict[str, tuple[Format, tuple[int, ...]]] = {
        "a": (INT8, (k, m) if trans_a else (m, k)),
        "values": (INT8, (n, k // 2)),
        "index": (UINT8, (n, k // 8) if zeros else (ceil_div(k, 64), ceil_div(n, 16), 16, 8)),
    }
    if bias:
        stored["bias"] = (INT32, (n,))
    if not zeros:
        stored["golden"] = (INT32, (m, n))
    files = {name: Buffer(*kind, f"{_PATHS[name]}.bin") for name, kind in stored.items()}

    def draw(seed: int) -> Data:
        if zeros:
            return {name: np.zeros(file.shape, file.format.dtype) for name, file in files.items()}
        rng = np.random.RandomState(seed)
        a = rng.randint(-10, 10, (m, k), np.int8)
        weights = sparse_compress(draw_weights(rng, n, k))
        data = {"a": a.T if trans_a else a, "values": weights.values, "index": weights.index_nz()}
        return data | {"bias": rng.randint(-10, 10, n, np.int32)} if bias else data

    def operands(data: Data) -> tuple[np.ndarray, SparseWeights]:
        weights = (SparseWeights if zeros else SparseWeights.from_nz)(data["values"], data["index"])
        return data["a"].T if trans_a else data["a"], weights

    def references(data: Data) -> Data:
        a, weights = operands(data)
        return {"golden": mmad(a, weights.to_dense().T, chip=chip) + data.get("bias", 0)}

    return Problem(
        draw,
        lambda data: sparse_matmul(*operands(data), data.get("bias"), chip=chip),
        references,
        (Buffer(INT32, (m, n)),),
        tolerance(k),
        files=files,
        text_copies=txt,
        other_paths=tuple(path + suffix for path in _PATHS.values() for suffix in (".bin", ".txt")),
        notes=rebuilt_for("a transposed A or a bias", trans_a or bias),
    )


def draw_weights(rng: np.random.RandomState, n: int, k: int) -> np.ndarray:
    """For each four: `choice(4, 2, replace=False)`, then `randint(1, 10, dtype=int8)` for both places.

    Three Python calls a group are slow, so a kernel replays them on the generator's raw words.
    """
    groups = np.zeros((n * k // 4, 4), np.int8)
    for part in blocks(len(groups), _GROUPS_AT_ONCE):
        piece, state = groups[part], rng.get_state()
        words = rng.randint(0, 2**32, 8 * len(piece) + 256, np.uint32)  # a group takes 5.4 on average
        used = _replay.run(words, words.size, piece, len(piece))
        rng.set_state(state)
        rng.randint(0, 2**32, used, np.uint32)
    return groups.reshape(n, k)


@numba_kernel
def _replay(address: int, word_count: int, out: int, group_count: int) -> int:
    """Gives the number of words used."""
    words, weights, places, used = pointer(address, np.uint32), pointer(out, np.int8), stack(4, np.int64), 0
    for group in range(group_count):
        for i in range(4):
            places[i] = i
        for i in range(3, 0, -1):
            other, used = _draw_up_to(i, 3 if i > 1 else 1, 1, words, used, word_count)
            places[i], places[other] = places[other], places[i]
        for i in range(2):
            value, used = _draw_up_to(8, 15, 4, words, used, word_count)
            weights[4 * group + places[i]] = 1 + value
    return used


def _draw_up_to(limit: int, mask: int, tries_per_word: int, words: Any, used: int, word_count: int) -> tuple[Any, int]:
    """NumPy masks and rejects; a one-byte draw tries each byte of a word before it takes another."""
    for position in range(used, word_count):
        for byte in range(tries_per_word):
            value = (np.int64(words[position]) >> (8 * byte)) & mask
            if value <= limit:
                return value, position + 1
    return limit, word_count
