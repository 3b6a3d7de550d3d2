"""The memory that `diagnose` and printing its report take, over that of the call's operands and results."""

import argparse
import fnmatch
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import cubesim
from cubesim import vector

random = np.random.default_rng(0)


def normal(*shape: int, dtype: str = "fp16", scale: float = 1) -> np.ndarray:
    return cubesim.cast(scale * random.standard_normal(shape, np.float32), dtype)


def int8(*shape: int) -> np.ndarray:
    return normal(*shape, dtype="int8", scale=30)


def scales(*shape: int) -> np.ndarray:
    return random.uniform(0.004, 0.016, shape).astype(np.float32)


def mx(*shape: int, axis: int) -> cubesim.MXArray:
    return cubesim.mx_quantize(normal(*shape), "mxfp8", axis=axis)


def call(op: Any, *args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    return op, args, kwargs


@cubesim.operator
def linear_gelu(x: Any, w: Any, bias: Any) -> Any:
    return vector.gelu(cubesim.linear(x, w, bias))


@cubesim.operator
def mlp(x: Any, up: Any, down: Any) -> Any:
    return cubesim.matmul(vector.swiglu(cubesim.matmul(x, up)), down)


CALLS: dict[str, Callable[[], tuple[Any, tuple[Any, ...], dict[str, Any]]]] = {
    "matmul 4096x512x4096": lambda: call(cubesim.matmul, normal(4096, 512), normal(512, 4096)),
    "matmul 2048x64x2048": lambda: call(cubesim.matmul, normal(2048, 64), normal(64, 2048)),
    "matmul 1536³": lambda: call(cubesim.matmul, normal(1536, 1536), normal(1536, 1536)),
    "matmul 8x4096x4096": lambda: call(cubesim.matmul, normal(8, 4096), normal(4096, 4096)),
    "matmul, float32": lambda: call(cubesim.matmul, normal(8, 640, 64, dtype="fp32"), normal(8, 64, 640, dtype="fp32")),
    "grouped_matmul": lambda: call(
        cubesim.grouped_matmul, normal(2048, 128), normal(4, 128, 2048), [500, 900, 1700, 2048]
    ),
    "quant_matmul": lambda: call(
        cubesim.quant_matmul, int8(2048, 256), int8(256, 2048), a_scale=scales(2048, 1), b_scale=scales(2048)
    ),
    "quant_matmul to int8": lambda: call(
        cubesim.quant_matmul,
        int8(3072, 128),
        int8(128, 3072),
        b_scale=scales(3072) / 4,
        scale_unit="fixpipe",
        out_dtype="int8",
    ),
    "addmm": lambda: call(cubesim.addmm, normal(2048), normal(2048, 64), normal(64, 2048), alpha=0.5),
    "mx_matmul": lambda: call(cubesim.mx_matmul, mx(2048, 256, axis=1), mx(256, 2048, axis=0), out_dtype="bf16"),
    "sparse_matmul": lambda: call(
        cubesim.sparse_matmul, int8(1536, 256), int8(1536, 256) * np.tile(np.int8([1, 0]), 128)
    ),
    "conv2d": lambda: call(cubesim.conv2d, normal(16, 32, 64, 64), normal(32, 32, 3, 3), padding=1),
    "conv2d, one image": lambda: call(cubesim.conv2d, normal(1, 3, 256, 256), normal(64, 3, 3, 3), padding=1),
    "conv2d, depthwise": lambda: call(
        cubesim.conv2d, normal(1, 128, 128, 128), normal(128, 1, 3, 3), padding=1, groups=128
    ),
    "conv_transpose2d": lambda: call(cubesim.conv_transpose2d, normal(8, 32, 64, 64), normal(32, 32, 2, 2), stride=2),
    "conv_backward": lambda: call(
        cubesim.conv_backward, normal(16, 32, 64, 64), normal(16, 32, 64, 64), normal(32, 32, 3, 3), padding=1
    ),
    "attention": lambda: call(cubesim.attention, *(normal(1, 32, 512, 128) for _ in "qkv")),
    "attention, causal GQA": lambda: call(
        cubesim.attention, *(normal(1, n, 1024, 128) for n in (16, 4, 4)), causal=True
    ),
    "attention, decoding": lambda: call(
        cubesim.attention, normal(4, 8, 1, 128), *(normal(4, 8, 1024, 128) for _ in "kv")
    ),
    "attention_backward": lambda: call(cubesim.attention_backward, *(normal(2, 16, 256, 128) for _ in range(4))),
    "mla": lambda: call(
        cubesim.mla,
        normal(16, 128, 512),
        normal(16, 128, 64),
        normal(32, 128, 1, 512),
        normal(32, 128, 1, 64),
        np.arange(32).reshape(16, 2),
        [250] * 16,
    ),
    "rms_norm": lambda: call(vector.rms_norm, normal(1024, 2048), normal(2048)),
    "layer_norm": lambda: call(vector.layer_norm, normal(1024, 2048), normal(2048), normal(2048), stats=True),
    "softmax": lambda: call(vector.softmax, normal(2048, 1024, dtype="bf16")),
    "sum": lambda: call(vector.sum, normal(2048, 2048), -1),
    "cumsum": lambda: call(vector.cumsum, normal(2048, 1024), -1),
    "gelu": lambda: call(vector.gelu, normal(1 << 21)),
    "add": lambda: call(vector.add, normal(1024, 2048), normal(2048)),
    "lerp": lambda: call(cubesim.lerp, *(normal(1 << 20) for _ in range(3))),
    "swiglu": lambda: call(vector.swiglu, normal(1024, 4096)),
    "rotary": lambda: call(vector.rotary, normal(1, 1024, 16, 128), normal(1, 1024, 1, 128), normal(1, 1024, 1, 128)),
    "cast": lambda: call(cubesim.cast, normal(1024, 2048, dtype="fp32"), "bf16"),
    "dynamic_quant": lambda: call(cubesim.dynamic_quant, normal(2048, 2048)),
    "MLP": lambda: call(mlp, normal(4096, 512), normal(512, 2048, scale=0.05), normal(1024, 512, scale=0.05)),
    "linear and gelu": lambda: call(linear_gelu, normal(2048, 256), normal(2048, 256, scale=0.05), normal(2048)),
}


def arrays_in(x: Any) -> list[np.ndarray]:
    if isinstance(x, tuple | list):
        return [array for each in x for array in arrays_in(each)]
    return [x.elements, x.scales] if isinstance(x, cubesim.MXArray) else [x] if isinstance(x, np.ndarray) else []


def outputs(simulated: np.ndarray, exact: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    dtype, tile = simulated.dtype, simulated.copy()
    corner = tile.reshape(-1, tile.shape[-1])[-16:, :16]
    corner[...] = normal(*corner.shape, scale=9)
    yield "simulated", simulated
    yield "rounded", cubesim.cast(exact, dtype)
    yield "wrong tile", tile
    yield "truncated", cubesim.cast(exact, dtype, rounding="truncate")
    yield "faint gain", cubesim.cast(exact * (1 + 1e-4), dtype)
    yield "noise", cubesim.cast(exact + exact.std() * normal(*exact.shape), dtype)


def ratios(name: str) -> Iterator[tuple[str, cubesim.Diagnosis, float]]:
    """Of several results, the first is the one that varies."""
    op, args, kwargs = CALLS[name]()
    result, reference = op(*args, **kwargs), op.reference(*args, **kwargs)
    size = sum(x.nbytes for x in arrays_in([args, list(kwargs.values()), result]))
    for kind, output in outputs(arrays_in(result)[0], arrays_in(reference)[0]):
        output = (output, *result[1:]) if isinstance(result, tuple) else output
        tracemalloc.start()
        diagnosis = cubesim.diagnose(output, op, *args, **kwargs)
        str(diagnosis)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        yield kind, diagnosis, peak / size


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("calls", nargs="?", default="*", help=f"a pattern for some of: {'; '.join(CALLS)}")
    for name in fnmatch.filter(CALLS, parser.parse_args().calls):
        cells = (f"{kind} {ratio:.1f} ({found.verdict})" for kind, found, ratio in ratios(name))
        print(f"{name:24}", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
