"""A batched product whose output is quantised to e4m3, with one scale per matrix."""

from collections.abc import Callable

import numpy as np

from cubesim import vector
from cubesim.catlass import host
from cubesim.catlass.problem import Buffer, Data, Problem, Rule
from cubesim.formats.blocks import blocks
from cubesim.formats.catalog import BFLOAT16, E4M3, FLOAT32
from cubesim.hardware.chip import Chip
from cubesim.ops.matmul.mmad import mmad
from cubesim.ops.quant.fixpipe import fixpipe
from cubesim.ops.vector.casts import cast

Quantized = tuple[np.ndarray, np.ndarray]

_MOST_BATCHES = 65536
_ELEMENTS_AT_ONCE = 1 << 20
_LEAST_MAXIMUM = 1e-12


def quantized_output(chip: Chip, batch: int, m: int, n: int, k: int) -> Problem:
    outputs = Buffer(E4M3, (batch, m, n), "data/dst.bin"), Buffer(FLOAT32, (batch,), "data/scale.bin")
    files = {"a": Buffer(BFLOAT16, (batch, m, k), "data/a.bin"), "b": Buffer(BFLOAT16, (k, n), "data/b.bin")}

    def draw(seed: int) -> Data:
        rng = np.random.default_rng(seed)
        return {name: host.normal(rng, BFLOAT16, *file.shape, scale=2) for name, file in files.items()}

    def in_pieces(data: Data, step: Callable[[np.ndarray, np.ndarray], Quantized]) -> Quantized:
        """The float32 products of the listed case would take four times its output."""
        elements, scales = (np.empty(output.shape, output.format.dtype) for output in outputs)
        for part in blocks(batch, max(1, _ELEMENTS_AT_ONCE // (m * n))):
            elements[part], scales[part] = step(data["a"][part], data["b"])
        return elements, scales

    def device_step(a: np.ndarray, b: np.ndarray) -> Quantized:
        product = cast(fixpipe(mmad(a, b, chip=chip), BFLOAT16, chip=chip), FLOAT32)
        largest = _largest(product)
        scaled = vector.mul(product, vector.divide(E4M3.max_value, largest, chip=chip)[:, None, None], chip=chip)
        return cast(scaled, E4M3, saturate=chip.saturate), vector.divide(largest, E4M3.max_value, chip=chip)

    def golden_step(a: np.ndarray, b: np.ndarray) -> Quantized:
        return _host_quantize(host.single(cast(host.sequential_sum(a, b), BFLOAT16)))

    def references(data: Data) -> Data:
        return dict(zip(("golden", "golden_scales"), in_pieces(data, golden_step), strict=True))

    def truth(data: Data) -> Data:
        parts = in_pieces(data, lambda a, b: _host_quantize(host.sequential_sum(a, b)))
        return dict(zip(("truth", "truth_scales"), parts, strict=True))

    accepted = batch <= _MOST_BATCHES and m in (128, 256) and n == k == 128
    shapes = f"the kernel takes batch up to {_MOST_BATCHES}, m 128 or 256 and n = k = 128, got {batch} {m} {n} {k}"
    return Problem(
        draw,
        lambda data: in_pieces(data, device_step),
        references,
        outputs,
        (
            Rule("catlass_62", {}, "truth", "golden"),
            Rule("catlass_62_scales", {}, "truth_scales", "golden_scales", output=1),
        ),
        truth=truth,
        files=files | {"golden": outputs[0], "golden_scales": outputs[1]},
        refusal=None if accepted else shapes,
    )


def _largest(matrices: np.ndarray) -> np.ndarray:
    return np.abs(matrices).max((1, 2))


def _host_quantize(product: np.ndarray) -> Quantized:
    scales = np.maximum(_largest(product), _LEAST_MAXIMUM) / E4M3.max_value
    return host.nearest_code(product / scales[:, None, None], E4M3), scales
