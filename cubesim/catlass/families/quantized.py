"""Single products of narrow operands: fp8, int4 and int8 with scales."""

from functools import partial

import numpy as np

from cubesim import vector
from cubesim.catlass import host
from cubesim.catlass.fills import UNIT, WITHIN_5, Rand
from cubesim.catlass.problem import Buffer, Data, Problem, Rule, golden_file, rebuilt_for, require, tolerance
from cubesim.engine.schedules import Slices
from cubesim.errors import invalid
from cubesim.formats.arrays import bits_of
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import BFLOAT16, E4M3, FLOAT16, FLOAT32, INT4, INT8, UINT8, UINT64
from cubesim.formats.convert import cast
from cubesim.formats.nibbles import pack_nibbles, unpack_nibbles
from cubesim.hardware.chip import Chip
from cubesim.hardware.layouts import from_layout, layout_shape, to_layout
from cubesim.ops.matmul.mmad import mmad
from cubesim.ops.quant.fixpipe import fixpipe
from cubesim.ops.quant.matmul import quant_matmul

_BLOCK = 128
# The scale modes for which the dequantising binary has a kernel, with whether it may take a bias.
_KERNELS = {
    ("per_token", "per_tensor"): (False, True),
    ("per_token", "per_channel"): (False, True),
    ("default", "per_channel"): (False, True),
    ("per_tensor", "per_channel"): (False,),
    ("default", "per_tensor"): (True,),
}


def widened_fp8(chip: Chip, m: int, n: int, k: int, trans_a: bool, trans_b: bool) -> Problem:
    """The 910B has no fp8, so the vector unit makes fp16 of each byte. That takes NaN to 480 and -0 to +0."""
    files = {
        "a": Buffer(E4M3, (k, m) if trans_a else (m, k), "input/a_8.bin"),
        "b": Buffer(E4M3, (n, k) if trans_b else (k, n), "input/b_8.bin"),
    }

    def draw(seed: int) -> Data:
        rng = np.random.default_rng(seed)
        a, b = host.normal(rng, E4M3, m, k), host.normal(rng, E4M3, k, n)
        return dict(zip("ab", transposed({"a": a, "b": b}), strict=True))

    def transposed(data: Data) -> tuple[np.ndarray, np.ndarray]:
        return data["a"].T if trans_a else data["a"], data["b"].T if trans_b else data["b"]

    def device(data: Data) -> np.ndarray:
        codes = np.arange(256, dtype=np.uint16)
        shifted = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16)
        halves = vector.add(vector.mul(shifted, 256, chip=chip), 0, chip=chip)
        a, b = (halves[bits_of(x)] for x in transposed(data))
        return fixpipe(mmad(a, b, chip=chip, schedule=Slices(1024)), FLOAT16, chip=chip)

    return Problem(
        draw,
        device,
        lambda data: {"golden": host.blas_product(*transposed(data))},
        (Buffer(FLOAT16, (m, n)),),
        tolerance(k),
        files=files | golden_file("output/expected_data.bin", m, n),
        notes=rebuilt_for("transposed files", trans_a or trans_b),
    )


def w4a8(chip: Chip, m: int, n: int, k: int, *, scale: float) -> Problem:
    files = {
        "a": Buffer(INT8, (m, k), "data/inputA.dat"),
        "b": Buffer(UINT8, (k, ceil_div(n, 2)), "data/inputB.dat"),
        "rounded": Buffer(FLOAT16, (m, n), "data/inputC.dat", optional=True),
    }

    def draw(seed: int) -> Data:
        rng = np.random.RandomState(seed)
        a, b = (host.drawn(partial(rng.randint, -8, 8, dtype=np.int8), INT8, *shape) for shape in ((m, k), (k, n)))
        return {"a": a, "b": pack_nibbles(b)}

    def device(data: Data) -> np.ndarray:
        b = unpack_nibbles(data["b"], INT4, n)
        return quant_matmul(data["a"], b, b_scale=scale, scale_unit="fixpipe", chip=chip)

    def references(data: Data) -> Data:
        golden = scale * host.integer_product(data["a"], cast(unpack_nibbles(data["b"], INT4, n), INT8))
        return {"golden": golden, "rounded": cast(golden, FLOAT16)}

    files |= golden_file("data/expected.dat", m, n)
    return Problem(draw, device, references, (Buffer(FLOAT16, (m, n)),), tolerance(k), files=files)


def w4a4(chip: Chip, m: int, n: int, k: int, trans_b: bool = False) -> Problem:
    layout, k_step, n_step = ("nZ", 64, 16) if trans_b else ("zN", 16, 64)
    require(
        k % k_step == n % n_step == 0,
        f"k must be a multiple of {k_step} and n of {n_step} for B in {layout}, got {k} and {n}",
    )
    files = {
        "a": Buffer(UINT8, (m, k // 2), "data/inputA.dat"),
        "b": Buffer(UINT8, (*layout_shape(layout, (k, n), INT4)[:-1], 32), "data/inputB.dat"),
        "channel_scales": Buffer(UINT64, (n,), "data/inputScale.dat"),
        "token_scales": Buffer(FLOAT32, (m,), "data/inputPerTokenScale.dat"),
    }

    def draw(seed: int) -> Data:
        rng = np.random.RandomState(seed)
        a, b = (host.drawn(partial(rng.randint, -8, 8), INT4, *shape) for shape in ((m, k), (k, n)))
        channel, token = (cast(rng.normal(0, 0.01, count), FLOAT32) for count in (n, m))
        packed = {"a": pack_nibbles(a), "b": pack_nibbles(to_layout(b, layout))}
        return packed | {"channel_scales": bits_of(channel).astype(np.uint64), "token_scales": token}

    def operands(data: Data) -> tuple[np.ndarray, np.ndarray]:
        return unpack_nibbles(data["a"], INT4), from_layout(unpack_nibbles(data["b"], INT4), layout, (k, n))

    def device(data: Data) -> np.ndarray:
        token, channel = data["token_scales"], data["channel_scales"]
        return quant_matmul(*operands(data), a_scale=token, b_scale=channel, chip=chip, out_dtype=BFLOAT16)

    def references(data: Data) -> Data:
        rounded = host.single(cast(host.integer_product(*operands(data)), FLOAT16))
        channel = data["channel_scales"].astype(np.uint32).view(np.float32)
        return {"golden": rounded * channel * data["token_scales"][:, None]}

    return Problem(
        draw,
        device,
        references,
        (Buffer(BFLOAT16, (m, n)),),
        (Rule("catlass_bf16", {"k": k}),),
        files=files | golden_file("data/expected.dat", m, n),
        notes=rebuilt_for("B in nZ", trans_b),
    )


def full_dequant(chip: Chip, shape: list[int], x1_quant_mode: str, x2_quant_mode: str, has_bias: bool) -> Problem:
    require(len(shape) == 3, f'--shape must be "m n k", got {len(shape)} numbers')
    m, n, k = shape
    if has_bias not in _KERNELS.get((x1_quant_mode, x2_quant_mode), ()):
        known = ", ".join(" + ".join(modes) for modes, biases in _KERNELS.items() if has_bias in biases)
        bias = "with" if has_bias else "without"
        raise invalid(f"{bias} a bias, the binary takes the modes {known}; got {x1_quant_mode} + {x2_quant_mode}")
    vectors = {
        "bias": n if has_bias else 0,
        "x1_scale": {"per_token": m, "per_tensor": 1}.get(x1_quant_mode, 0),
        "x2_scale": {"per_channel": n, "per_tensor": 1}[x2_quant_mode],
    }
    files = {"a": Buffer(INT8, (m, k), "input/x1.bin"), "b": Buffer(INT8, (k, n), "input/x2.bin")}
    files |= {name: Buffer(FLOAT32, (count,), f"input/{name}.bin") for name, count in vectors.items() if count}

    def draw(seed: int) -> Data:
        rng = np.random.default_rng(seed)
        scale, whole = partial(rng.uniform, -0.01, 0.01), partial(rng.integers, -127, 128)
        return {
            name: host.drawn(scale if name.endswith("scale") else whole, file.format, *file.shape)
            for name, file in files.items()
        }

    def device(data: Data) -> np.ndarray:
        a, b, bias = data["a"], data["b"], data.get("bias")
        return quant_matmul(a, b, bias, a_scale=data.get("x1_scale"), b_scale=data["x2_scale"], chip=chip)

    def references(data: Data) -> Data:
        scaled = host.integer_product(data["a"], data["b"]) * data["x2_scale"]
        if "x1_scale" in data:
            scaled *= data["x1_scale"][:, None]
        return {"golden": scaled + data["bias"] if has_bias else scaled}

    return Problem(
        draw,
        device,
        references,
        (Buffer(FLOAT16, (m, n)),),
        tolerance(k),
        files=files | golden_file("output/golden_o.bin", m, n),
        other_paths=tuple(f"input/{name}.bin" for name in vectors),
    )


def block_dequant(chip: Chip, m: int, n: int, k: int) -> Problem:
    def draw(seed: int) -> Data:
        rand = Rand(seed)
        return {
            "a": rand.fill(WITHIN_5, INT8, m, k),
            "b": rand.fill(WITHIN_5, INT8, k, n),
            "a_scale": rand.fill(UNIT, FLOAT32, m, ceil_div(k, _BLOCK)),
            "b_scale": rand.fill(UNIT, FLOAT32, ceil_div(k, _BLOCK), ceil_div(n, _BLOCK)),
        }

    def device(data: Data) -> np.ndarray:
        a, b = data["a"], data["b"]
        return quant_matmul(a, b, a_scale=data["a_scale"], b_scale=data["b_scale"], group_size=_BLOCK, chip=chip)

    def references(data: Data) -> Data:
        # The host scales every product by itself, so this is no matrix product.
        a, b, b_scale = host.single(data["a"]), host.single(data["b"]), data["b_scale"].repeat(_BLOCK, 1)[:, :n]
        total = np.zeros((m, n), np.float32)
        for i in range(k):
            total += a[:, i, None] * b[i] * data["a_scale"][:, i // _BLOCK, None] * b_scale[i // _BLOCK]
        return {"golden": total}

    return Problem(draw, device, references, (Buffer(FLOAT16, (m, n)),), tolerance(k))
