"""Products of microscaled (MX) operands."""

import os
from dataclasses import dataclass

import numpy as np

from cubesim.catlass import host
from cubesim.catlass.problem import Buffer, Data, Problem, Rule, golden_file, rebuilt_for, require, tolerance
from cubesim.formats.arrays import allocate, bits_of
from cubesim.formats.blocks import blocks, ceil_div, in_blocks
from cubesim.formats.catalog import BFLOAT16, E4M3, E8M0, FLOAT32, UINT8, Format, get_format
from cubesim.formats.convert import cast
from cubesim.formats.mx import BLOCK_SIZE, MXArray
from cubesim.hardware.chip import Chip
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.report.metrics import measure

_UNIT_SCALE = 127
_NEGLIGIBLE = 1e-12


def generator_quantize(x: np.ndarray, format: Format, native: bool = False) -> MXArray:
    """Quantise the rows of float32 `x` as the generators do, which is not as the device does."""
    rows, k = x.shape
    elements, scales = allocate(x.shape, format), allocate((rows, ceil_div(k, BLOCK_SIZE)), UINT8)
    for part in blocks(rows, ceil_div(host.ELEMENTS_AT_ONCE, k)):
        runs = in_blocks(x[part], BLOCK_SIZE)
        largest = np.abs(runs).max(-1)
        exponents = np.where(largest < _NEGLIGIBLE, 0, np.frexp(largest)[1] - 1 - format.max_exponent)
        scaled = (runs * np.ldexp(np.float32(1), -exponents)[..., None]).reshape(len(runs), -1)[:, :k]
        elements[part] = cast(scaled, format, saturate=True) if native else host.nearest_code(scaled, format)
        scales[part] = exponents + _UNIT_SCALE
    return MXArray.from_block_scales(elements, scales, pad=_UNIT_SCALE)


@dataclass(frozen=True)
class Source:
    """A generator's `scale * normal + shift`, quantised to `format`."""

    format: Format
    scale: float = 1
    shift: float = 0

    def draw(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return host.normal(rng, FLOAT32, *shape, scale=self.scale, shift=self.shift)


@dataclass(frozen=True)
class _Operand:
    """The two files of A or B. Its arrays come and go as `[..., rows, k]`, however the files order them."""

    name: str
    format: Format
    shape: tuple[int, ...]
    k_first: bool

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.k_first else self.shape

    def files(self, folder: str, bits: int = 8) -> dict[str, Buffer]:
        *stack, rows, k = self.shape
        *outer, last = self._stored_shape
        pairs = ceil_div(k, 2 * BLOCK_SIZE)
        format, width = (UINT8, ceil_div(last, 2)) if self.format.bits == 4 else (self.format, last)
        scales = (*stack, pairs, rows, 2) if self.k_first else (*stack, rows, pairs, 2)
        return {
            self.name: Buffer(format, (*outer, width), f"{folder}/{self.name}_{bits}.bin"),
            f"{self.name}_scale": Buffer(E8M0, scales, f"{folder}/{self.name}_scale.bin"),
        }

    def store(self, array: MXArray) -> Data:
        """A single matrix is repeated for every group."""
        array = array.mT if self.k_first else array
        elements = array.packed() if self.format.bits == 4 else array.elements
        parts = {self.name: elements, f"{self.name}_scale": array.scales}
        return {name: np.broadcast_to(part, self.shape[:-2] + part.shape) for name, part in parts.items()}

    def load(self, data: Data) -> MXArray:
        parts = bits_of(data[self.name]), data[f"{self.name}_scale"]
        array = MXArray.from_bytes(*parts, self.format, self._stored_shape, axis=-2 if self.k_first else -1)
        return array.mT if self.k_first else array


def mx_gemm(
    chip: Chip,
    m: int,
    n: int,
    k: int,
    trans_a: bool,
    trans_b: bool,
    data_root: str | None = None,
    *,
    sources: tuple[Source, Source],
    has_native_backend: bool = False,
) -> Problem:
    mixed = sources[0].format != sources[1].format
    require(not (mixed and trans_a), "trans_a must be 0: upstream's generator would transpose A's scales but not A")
    a, b = _Operand("a", sources[0].format, (m, k), trans_a), _Operand("b", sources[1].format, (n, k), not trans_b)
    files = a.files("data/input") | b.files("data/input", 4 if mixed else 8)

    def draw(seed: int) -> Data:
        rng = np.random.default_rng(seed)
        native = has_native_backend and os.environ.get("GEN_DATA_QUANT_BACKEND", "").strip().lower() == "native"
        left, right = sources[0].draw(rng, m, k), sources[1].draw(rng, k, n).T
        return a.store(generator_quantize(left, a.format, native)) | b.store(
            generator_quantize(right, b.format, native)
        )

    return Problem(
        draw,
        lambda data: mx_matmul(a.load(data), b.load(data).mT, chip=chip),
        lambda data: {"golden": host.blas_product(a.load(data).dequantize(), b.load(data).mT.dequantize())},
        (Buffer(FLOAT32, (m, n)),),
        tolerance(k),
        files=files | golden_file("data/golden/expected_data.bin", m, n),
        data_root=data_root,
        notes=rebuilt_for("files other than trans_a 0, trans_b 1", trans_a or not trans_b),
    )


def _close_to_golden(data: Data) -> dict[str, float]:
    """Twice bfloat16's rounding, and room for float32's where a sum cancels."""
    return {"rtol": 2**-7, "atol": 2**-12 * measure(data["golden"], data["golden"]).reference_rms, "error_tol": 0}


def _as_scales(x: np.ndarray) -> np.ndarray:
    """Upstream converts its decoded fp4 operands to the scales' format, which drops their signs."""
    return host.single(cast(np.maximum(np.abs(x), np.float32(2.0**-126)), E8M0, rounding="away"))


def grouped_mx_gemm(chip: Chip, groups: int, m: int, n: int, k: int, trans_b: bool, quant_type: str) -> Problem:
    require(m % groups == 0, f"m must be a multiple of groups, got {m} and {groups}")
    format = get_format(quant_type)
    source = Source(format, 10 if format == E4M3 else 1)
    a, b = _Operand("a", format, (m, k), False), _Operand("b", format, (groups, n, k), not trans_b)
    # Upstream's script holds both references in memory while it launches the binary; here they must outlive it.
    kept = {
        "golden": Buffer(FLOAT32, (m, n), "reference/golden.bin", optional=True),
        "truth": Buffer(FLOAT32, (m, n), "reference/upgrade.bin", optional=True),
    }

    def draw(seed: int) -> Data:
        rng = np.random.default_rng(seed)
        left, right = source.draw(rng, m, k), source.draw(rng, k, n)
        data = a.store(generator_quantize(left, format)) | b.store(generator_quantize(right.T, format))
        return data | {"truth": host.blas_product(left, right)} if format.bits == 8 else data

    def device(data: Data) -> np.ndarray:
        left, right, rows = a.load(data), b.load(data).mT, m // groups
        parts = [
            mx_matmul(left[group * rows : (group + 1) * rows], right[group], chip=chip, out_dtype=BFLOAT16)
            for group in range(groups)
        ]
        return np.concatenate(parts).astype(np.float32)

    def references(data: Data) -> Data:
        operands = a.load(data).dequantize().reshape(groups, -1, k), b.load(data).mT.dequantize()
        found = {"golden": host.blas_product(*operands).reshape(m, n)}
        if format.bits == 4:
            powers = (host.piecewise(_as_scales, x, out=x) for x in operands)
            found["truth"] = host.blas_product(*powers).reshape(m, n)
        return found

    missing = "the unquantised operands, which only reference/upgrade.bin from `cubesim catlass gen` records"
    rules = (
        Rule("catlass_55", {"dtype": "bfloat16"}, "truth", "golden", needs=missing),
        # That rule passes an output of zeros (fp4), or one that is 5% too large (fp8).
        Rule("verify_result", _close_to_golden, upstream=False),
    )
    files = a.files("data") | b.files("data") | kept
    return Problem(draw, device, references, (Buffer(FLOAT32, (m, n)),), rules, files=files)
