"""`diagnose` on correct outputs, against the operator alone."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import cubesim
from benchmarks.harness import Row, race


def rows() -> Iterator[Row]:
    random = np.random.default_rng(0)

    def normal(dtype: str, *shape: int) -> np.ndarray:
        return cubesim.cast(random.standard_normal(shape, np.float32), dtype)

    calls = {
        "fp16 matmul 1024³": (cubesim.matmul, (normal("fp16", 1024, 1024), normal("fp16", 1024, 1024)), {}),
        "HF32 conv2d 8x64x56x56, 3x3": (
            cubesim.conv2d,
            (normal("fp32", 8, 64, 56, 56), normal("fp32", 64, 64, 3, 3)),
            {"padding": 1, "cube_math_type": 3},
        ),
        "fp16 matmul 1x4096x4096": (cubesim.matmul, (normal("fp16", 1, 4096), normal("fp16", 4096, 4096)), {}),
        "fp16 matmul 128³": (cubesim.matmul, (normal("fp16", 128, 128), normal("fp16", 128, 128)), {}),
        "bf16 attention 8x512x128": (cubesim.attention, tuple(normal("bf16", 1, 8, 512, 128) for _ in "qkv"), {}),
        "bf16 rms_norm 1024x4096": (cubesim.vector.rms_norm, (normal("bf16", 1024, 4096), normal("bf16", 4096)), {}),
        "fp16 lerp, 4M elements": (cubesim.lerp, tuple(normal("fp16", 1 << 22) for _ in range(3)), {}),
    }
    for work, (op, args, kwargs) in calls.items():
        simulated = op(*args, **kwargs)
        rounded = cubesim.cast(op.reference(*args, **kwargs), simulated.dtype)
        other = (
            cubesim.get_chip("950") if op.plan(*args, **kwargs).kind is None else cubesim.get_chip(accumulation="fma")
        )
        outputs = {
            "exact": simulated,
            "other arithmetic": op(*args, **kwargs | {"chip": other}),
            "float64, rounded": rounded,
        }
        for verdict, output in outputs.items():
            ours = partial(cubesim.diagnose, output, op, *args, **kwargs)
            if not ours().passed:
                raise AssertionError(f"the {verdict} output of {work} does not pass")
            yield race(f"`diagnose`, {verdict}: {work}", ours, "the operator", partial(op, *args, **kwargs), 0.25)
