"""The 2:4 sparse product."""

import numpy as np

from cubesim.catlass.problem import Buffer, Data, Problem, rebuilt_for, require, tolerance
from cubesim.engine.schedules import ceil_div
from cubesim.formats.catalog import INT8, INT32, UINT8, Format
from cubesim.hardware.chip import Chip
from cubesim.hardware.sparsity import SparseWeights, sparse_compress
from cubesim.jit.compiler import Body, kernel
from cubesim.jit.flow import Variable, loop, repeat_while, when
from cubesim.jit.memory import Pointer, local_array
from cubesim.jit.values import I64, U8, U32, Value, minimum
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
    for start in range(0, len(groups), _GROUPS_AT_ONCE):
        piece, state = groups[start : start + _GROUPS_AT_ONCE], rng.get_state()
        words = rng.randint(0, 2**32, 8 * len(piece) + 256, np.uint32)  # a group takes 5.4 on average
        used = _replay().run(words.ctypes.data, words.size, piece.ctypes.data, len(piece))
        rng.set_state(state)
        rng.randint(0, 2**32, used, np.uint32)
    return groups.reshape(n, k)


@kernel
def _replay() -> Body:
    def body(words: Value, word_count: Value, out: Value, group_count: Value) -> Value:
        used = Variable(0)

        def next_word() -> Value:
            used.value += 1
            return Pointer(words, U32)[minimum(used.value, word_count) - 1].to(I64)

        def up_to(limit: int, tries_per_word: int) -> Value:
            """NumPy masks and rejects; a one-byte draw tries each byte of a word before it takes another."""
            mask, word, tries = (1 << limit.bit_length()) - 1, Variable(next_word()), Variable(1)
            with repeat_while(lambda: (word.value & mask > limit) & (used.value < word_count)):
                word.value >>= 8
                with when(tries.value % tries_per_word == 0):
                    word.value = next_word()
                tries.value += 1
            return minimum(word.value & mask, limit)

        places = local_array(I64, 4)
        for group in loop(0, group_count):
            for i in range(4):
                places[i] = i
            for i in (3, 2, 1):
                other = up_to(i, 1)
                places[i], places[other] = places[other], places[i]
            for i in range(2):
                Pointer(out, U8)[4 * group + places[i]] = (1 + up_to(8, 4)).to(U8)
        return used.value

    return body
