"""Statistics of a device's outputs, which a model can match without giving any known element."""

import numpy as np

from benchmarks.recordings.recording import Recording, Sources, by_adder
from cubesim import (
    Aligned,
    Chip,
    Fused,
    MXArray,
    TwoStep,
    atomic_add,
    cast,
    get_chip,
    matmul,
    mmad,
    mx_matmul,
    reference,
)

_HALF = 4096


def _percent_differing(depth: int, chip: Chip) -> float:
    """The share of 65,536 outputs that differ from a sequential float32 sum."""
    side = 4 if depth < 256 else 32  # outputs that share a row are correlated, the more so the shorter it is
    batch = 65536 // side**2
    a, b = (
        cast(np.random.default_rng(seed).standard_normal(shape), "fp16").astype(np.float32)
        for seed, shape in enumerate([(batch, side, depth), (batch, depth, side)])
    )
    sequential = np.zeros((batch, side, side), np.float32)
    for k in range(depth):
        sequential += a[..., k, None] * b[:, None, k]
    return round(100 * float((mmad(a, b, chip=chip) != sequential).mean()), 1)


def fp32_910b(sources: Sources) -> Recording:
    """How often a 910B's fp32 matmul differs from a sequential sum (lplalbert/npu_kernel)."""

    def percents(chip: Chip) -> tuple[float, ...]:
        return tuple(_percent_differing(depth, chip) for depth in (16, 64, 256, 1024, 1600))

    models = by_adder(percents, "910b", Fused(2), Fused(8), Aligned(4))
    return Recording("% differing at K = 16, 64, 256, 1024 and 1600", (44.0, 74.2, 89.2, 95.3, 96.4), models)


def _mx_operands() -> tuple[MXArray, MXArray]:
    """The published test's seeded A and B, both with K last."""
    random = np.random.RandomState(42)

    def draw(rows: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
        elements = cast(random.uniform(1, 8, (rows, depth)), "e4m3")
        return elements, cast(random.uniform(1, 8, (rows, depth // 32)), "e8m0", rounding="away")

    b, low, high = draw(8192, 2 * _HALF), draw(1024, _HALF), draw(1024, _HALF)
    a = (np.concatenate(parts, axis=1) for parts in zip(low, high, strict=True))
    return MXArray.from_block_scales(*a), MXArray.from_block_scales(*b)


def mx_950(sources: Sources) -> Recording:
    """MX fp8 products of positive matrices on a 950, 1024 x 8192 x 8192 (a note on AlltoAllMatmulV2)."""
    a, b = _mx_operands()
    halves = [(a[:, part], b[:, part].mT) for part in (slice(_HALF), slice(_HALF, None))]
    exact_halves = [reference.mx_matmul(*half) for half in halves]  # these sums fit float64
    whole = cast(cast(sum(exact_halves), "fp32"), "bf16")
    split = atomic_add(*(cast(cast(half, "fp32"), "bf16") for half in exact_halves), chip="950")

    def counts(chip: Chip) -> tuple[int, ...]:
        ascending = mx_matmul(a, b.mT, chip=chip, out_dtype="bf16") != whole
        swapped = mx_matmul(_halves_swapped(a)[512:], _halves_swapped(b).mT, chip=chip, out_dtype="bf16") != whole[512:]
        added = atomic_add(*(mx_matmul(*half, chip=chip, out_dtype="bf16") for half in halves), chip=chip) != split
        return tuple(int(differs.sum()) for differs in (ascending[:512], ascending[512:], swapped, added))

    measure = "bf16 outputs unlike a host's: rows 0-511, rows 512-1023, those with K's halves swapped, an atomic add"
    return Recording(measure, (342, 393, 401, 115), by_adder(counts, "950", Fused(32)))


def _halves_swapped(x: MXArray) -> MXArray:
    return MXArray(np.roll(x.elements, _HALF, axis=1), np.roll(x.scales, _HALF // 64, axis=1))


def effective_bits(sources: Sources) -> Recording:
    """A 64 x 64 float32 matmul on an unnamed chip (Jittor pull request 18025). The data and the metric are guesses."""
    a, b = np.random.default_rng(0).standard_normal((2, 32, 64, 64)).astype(np.float32)
    exact = reference.matmul(a, b)

    def bits(chip: Chip) -> tuple[float, ...]:
        errors = (abs(matmul(a, b, cube_math_type=mode, chip=chip) / exact - 1) for mode in (1, 0))
        return tuple(round(-float(np.log2(np.median(error))), 2) for error in errors)

    models = by_adder(bits, "910b", Fused(2), Fused(8)) | {"the 950": lambda: bits(get_chip("950"))}
    return Recording("bits of the median relative error, in HF32 and in float32", (12.7, 23.9), models)


def bf16_error_ratio(sources: Sources) -> Recording:
    """A router's GEMM on an unnamed chip (vllm-ascend pull request 16956). The data and K are guesses."""
    random = np.random.default_rng(0)
    a, b = (cast(random.standard_normal(shape), "bf16") for shape in ((64, 7168), (7168, 256)))
    exact = reference.matmul(a, b)
    float32_error = abs(mmad(cast(a, "fp32"), cast(b, "fp32")) - exact).mean()

    def ratio(chip: Chip) -> float:
        return round(float(abs(mmad(a, b, chip=chip) - exact).mean() / float32_error), 2)

    return Recording("bf16's error over float32's", 0.585, by_adder(ratio, "910b", Aligned(16), TwoStep(16), Fused(8)))


def bf16_950(sources: Sources, runs: int = 7) -> Recording:
    """bf16 matmuls on a 950 or its simulator, 1024 x 2048 x 4096 (cann-samples). The host's order of K is a guess."""

    def counts(chip: Chip) -> tuple[int, ...]:
        random, totals = np.random.default_rng(0), np.zeros(3)
        for _ in range(runs):
            a, b = (cast(random.uniform(1, 8, shape), "bf16") for shape in ((1024, 2048), (2048, 4096)))
            device = cast(mmad(a, b, chip=chip), "bf16")
            for index, block in enumerate((256, 512, 1024)):
                host = sum(_float32_chain(a[:, k : k + block], b[k : k + block]) for k in range(0, 2048, block))
                totals[index] += np.count_nonzero(device != cast(host, "bf16"))
        return tuple(round(total / runs) for total in totals)

    measure = "outputs unlike a host's that sums K in blocks of 256, 512 or 1024, as a mean of runs"
    return Recording(measure, 114, by_adder(counts, "950", Aligned(16), TwoStep(16)))


def _float32_chain(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return mmad(a, b, chip=get_chip("950", accumulation="fma"))
