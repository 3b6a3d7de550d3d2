"""Simulated devices for the probe kit. They see only the kit's files, as a user's own kernel would."""

import itertools
import json
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np

import cubesim
from cubesim import Aligned, Exact, Fused, MXArray, TwoStep, Window
from cubesim.formats.arrays import to_tensor
from cubesim.formats.catalog import get_format
from cubesim.probe import runner
from cubesim.probe.kinds import KINDS
from cubesim.testing.samples import sample

MODES = ("even", "away", "truncate", "floor", "ceil")


def product(chip, kind, a, b):
    if isinstance(a, MXArray):
        return cubesim.mx_matmul(a, b.T, chip=chip)
    return cubesim.mmad(a, b.T, chip=chip, hf32=kind == "hf32")


def manifest(folder):
    return json.loads((folder / "probes.json").read_text())["sets"]


def read_operand(folder, entry, side):
    shape = entry["m" if side == "a" else "n"], entry["k"]
    path = folder / "inputs" / f"{entry['name']}.{side}.bin"
    if not entry["kind"].startswith("mx"):
        return cubesim.load(path, dtype=entry[side], shape=shape, form="raw")
    scales = np.fromfile(path.with_name(f"{entry['name']}.{side}_scales.bin"), np.uint8)
    return MXArray.from_bytes(np.fromfile(path, np.uint8), scales, entry[side], shape)


def run_kit(folder, chip, narrow=False, kinds=None, multiply=product):
    """Write raw results: float32, or with `narrow` the type of 16-bit operands."""
    for entry in manifest(folder):
        if entry["role"] != "conv" and entry["kind"] in (kinds or KINDS):
            d = multiply(chip, entry["kind"], read_operand(folder, entry, "a"), read_operand(folder, entry, "b"))
            dtype = entry["a"] if narrow and entry["kind"] in ("fp16", "bf16") else "float32"
            cubesim.cast(d, dtype, saturate=chip.saturate).tofile(folder / "results" / f"{entry['name']}.bin")


def draw_model(rng, kind):
    longest = KINDS[kind].max_group
    groups = [32, 64, 128, 256] if kind == "mxfp4" else [n for n in (1, 2, 3, 4, 6, 8, 16, 32, 64, 128) if n <= longest]
    switches = {name: rng.random() < 0.3 for name in ("flush_inputs", "flush_results", "products_overflow")}
    rule = rng.choice([Fused, TwoStep, Aligned] * 2 + [Exact] + [Window] * (0 if kind.startswith("mx") else 8))
    if rule is Exact:
        return Exact(**switches)
    if rule is not Window:
        return rule(rng.choice(groups), rng.choice(MODES), **switches)
    half = kind in ("fp16", "fp8") and rng.random() < 0.2
    return Window(
        rng.choice([n for n in groups if n > 2]),
        rng.choice([13, 16, 20, 22, 23, 24, 25, 26, 28, 32, 35]),
        rng.choice(MODES),
        rng.choice(MODES),
        min_exponent=rng.choice([None, (-20 if half else -132) + rng.randint(-3, 2)]),
        late_join=rng.random() < 0.4,
        renormalise=rng.random() < 0.4,
        accumulator="float16" if half else "float32",
        result_bits=None if half else rng.choice([None, None, None, 13, 20]),
        operand_bits=rng.choice([None, None, 10]) if kind in ("fp32", "hf32") else None,
        **switches,
    )


def draw_device(seed):
    """An operand kind, and a chip with a random adder for it."""
    rng = random.Random(seed)
    kind = list(KINDS)[seed % len(KINDS)]
    chip = cubesim.get_chip(
        "950",
        accumulation={kind: draw_model(rng, kind)},
        hf32_rounding=rng.choice(MODES[:3]),
        saturate=rng.random() < 0.2,
    )
    return kind, replace(chip, hf32_fraction_bits=rng.choice([7, 10, 11, 12]))


def fresh_operands(kind, extremes=True):
    """Data that the fit has not seen, from another generator than the kit's."""
    formats = KINDS[kind].a, KINDS[kind].b
    styles = ("normal", "positive", "ties", "integers", *(("wide", "subnormal", "extreme") if extremes else ()))
    for seed, (style, depth) in enumerate(itertools.product(styles, (32, 320) if extremes else (320,))):
        a, b = (sample(style, format, (64, depth), 2 * seed + side) for side, format in enumerate(formats))
        if kind.startswith("mx"):
            scales = np.random.default_rng(seed).integers(115, 140, (2, 64, depth // 32), np.uint8)
            a, b = (MXArray.from_block_scales(*pair) for pair in zip((a, b), scales, strict=True))
        yield style, a, b


class SimulatedNpu:
    """torch and torch_npu as the runner uses them, with cubesim's operators in place of the device."""

    __version__ = "simulated"
    hifloat8, float4_e2m1fn_x2, float8_e8m0fnu = "hifloat8", "e2m1", "e8m0"

    def __init__(self, torch, chip, name):
        self._torch, self._chip, self.utils = torch, chip, None
        self.npu = SimpleNamespace(matmul=SimpleNamespace(), conv=SimpleNamespace(), get_device_name=lambda _: name)
        self.nn = SimpleNamespace(functional=SimpleNamespace(pad=torch.nn.functional.pad, conv2d=self._conv2d))

    def __getattr__(self, name):
        return getattr(self._torch, name)

    def record(self, folder):
        modules = SimpleNamespace(import_module=lambda _: self)
        with mock.patch.object(runner, "importlib", modules):
            runner.record(folder, runner.Device("npu"), folder / "recording.npz")

    def device(self, name):
        return type("Place", (str,), {"type": name})("cpu")

    def mm(self, a, b):
        return cubesim.matmul(a, b, cube_math_type=3 * self.npu.matmul.allow_hf32, chip=self._chip)

    def _conv2d(self, x, w, padding):
        return cubesim.conv2d(x, w, padding=padding, cube_math_type=3 * self.npu.conv.allow_hf32, chip=self._chip)

    def npu_quant_matmul(self, a, b, scale, *, output_dtype, pertoken_scale=None, x1_dtype=None, **options):
        a, b = (x.view(self._torch.uint8).numpy().view(get_format(x1_dtype or x.dtype).dtype) for x in (a, b.t()))
        if pertoken_scale is not None:
            depth = 64 * len(scale)
            a, b = (
                MXArray.from_bytes(x.view(np.uint8), scales.numpy(), x.dtype, (len(x), depth))
                for x, scales in ((a, pertoken_scale), (b, scale.transpose(0, 1)))
            )
        return to_tensor(cubesim.cast(product(self._chip, None, a, b), output_dtype, saturate=self._chip.saturate))
