"""Run cubesim's probes on this machine's accelerator, and record the bits that come back.

Needs Python 3.8 or later, NumPy and torch (with torch_npu for an NPU), but not cubesim.
Afterwards, run `cubesim probe fit` on this folder, or on the recording alone.
"""

from __future__ import annotations

import argparse
import datetime
import importlib
import importlib.util
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import numpy as np

MANIFEST, RECORDING = "probes.json", "recording.npz"
RECORDING_FORMAT, RECORDING_VERSION = "cubesim-probe-recording", 1

# Libraries read these once, and each of them would change the arithmetic behind torch's switches.
_OVERRIDES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "ONEDNN_DEFAULT_FPMATH_MODE")


class Unsupported(Exception):
    """The device has no such product."""


class Device:
    def __init__(self, name: str | None) -> None:
        self.torch: Any = importlib.import_module("torch")
        self.torch_npu: Any = None
        # An installed torch_npu that cannot start is an error: falling back would record the CPU as if it were an NPU.
        if (name or "").startswith("npu") or (name is None and importlib.util.find_spec("torch_npu")):
            self.torch_npu = importlib.import_module("torch_npu")
        self.place = self.torch.device(
            name or ("npu" if self.torch_npu else "cuda" if self.torch.cuda.is_available() else "cpu")
        )
        self.type = self.place.type
        if self.type not in ("npu", "cuda", "cpu"):
            raise ValueError(f"--device must be npu, cuda or cpu, with an optional :N, got {name}")
        self.torch.ones(1).to(self.place).cpu()
        if self.type == "cuda":
            self.torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
            self.torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def describe(self) -> dict[str, Any]:
        torch = self.torch
        versions = {"python": platform.python_version(), "numpy": np.__version__, "torch": str(torch.__version__)}
        name = f"{platform.machine()} CPU"
        if self.type != "cpu":
            name = getattr(torch, self.type).get_device_name(self.place)
        if self.type == "cuda":
            versions["cuda"] = str(torch.version.cuda)
        if self.type == "npu":
            versions["torch_npu"] = str(self.torch_npu.__version__)
            get_cann_version = getattr(self.torch_npu.utils, "get_cann_version", None)
            versions["cann"] = str(get_cann_version() if get_cann_version else "unknown")
        return {"type": self.type, "name": name, "versions": versions}

    def run(self, entry: dict[str, Any], inputs: dict[str, np.ndarray]) -> tuple[np.ndarray, str]:
        """The bytes of `a @ b.T`, and their dtype."""
        torch = self.torch
        self._allow_hf32(entry["kind"] == "hf32")
        tensors = {part: torch.from_numpy(x) for part, x in inputs.items()}
        for side, rows in (("a", entry["m"]), ("b", entry["n"])):
            tensors[side] = tensors[side].reshape(rows, -1)
            if entry[side] not in ("hifloat8", "float4_e2m1fn"):
                tensors[side] = tensors[side].view(getattr(torch, entry[side]))
        tensors = {part: x.to(self.place) for part, x in tensors.items()}
        if entry["role"] == "conv":
            d = self._convolve(**tensors)
        elif tensors["a"].element_size() > 1:
            d = self._multiply(**tensors)
        else:
            d = self._multiply_bytes(entry["kind"], **tensors)
        return d.cpu().contiguous().view(torch.uint8).numpy().ravel(), str(d.dtype).replace("torch.", "")

    def _allow_hf32(self, allowed: bool) -> None:
        torch = self.torch
        if self.type == "npu":
            torch.npu.matmul.allow_hf32 = torch.npu.conv.allow_hf32 = allowed
        elif self.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
        elif allowed:
            raise Unsupported("a CPU has no HF32")

    def _multiply(self, a: Any, b: Any) -> Any:
        b = b.t().contiguous()
        # Not on an NPU, where an overload that torch_npu lacks may quietly run on the CPU.
        if self.type == "cuda" and a.element_size() == 2:
            try:
                return self.torch.mm(a, b, out_dtype=self.torch.float32)
            except (TypeError, RuntimeError):  # an older torch or GPU
                pass
        return self.torch.mm(a, b)

    def _convolve(self, a: Any, b: Any) -> Any:
        """The same product as a 3x3 convolution with one live tap. A 1x1 one could be turned into a matmul."""
        weight = self.torch.nn.functional.pad(b[:, :, None, None], (1, 1, 1, 1))
        x = a.t().contiguous().reshape(1, a.shape[1], 8, -1)
        return self.torch.nn.functional.conv2d(x, weight, padding=1).reshape(len(b), len(a)).t()

    def _multiply_bytes(self, kind: str, a: Any, b: Any, a_scales: Any = None, b_scales: Any = None) -> Any:
        torch, npu = self.torch, self.torch_npu
        one = torch.ones(1).to(self.place)
        if self.type != "npu":
            if kind != "fp8":
                raise Unsupported(f"this runner has no {kind} product for {self.type}")
            return torch._scaled_mm(a, b.t(), scale_a=one[0], scale_b=one[0], out_dtype=torch.float32)
        if "910" in torch.npu.get_device_name(self.place).replace("910_95", "950"):
            raise Unsupported(f"this chip has no {kind} products")
        options: dict[str, Any] = {"output_dtype": torch.bfloat16}
        if a.dtype == torch.uint8:
            options["x1_dtype"] = options["x2_dtype"] = npu.hifloat8 if kind == "hifloat8" else npu.float4_e2m1fn_x2
        if a_scales is None:
            return npu.npu_quant_matmul(a, b.t(), one, **options)
        options.update(scale_dtype=npu.float8_e8m0fnu, pertoken_scale_dtype=npu.float8_e8m0fnu, group_sizes=[1, 1, 32])
        b_scales = b_scales.reshape(len(b), -1, 2).transpose(0, 1)
        return npu.npu_quant_matmul(a, b.t(), b_scales, pertoken_scale=a_scales.reshape(len(a), -1, 2), **options)


def read_inputs(folder: Path, entry: dict[str, Any]) -> dict[str, np.ndarray]:
    inputs = {}
    for part, size in entry["bytes"].items():
        path = folder / "inputs" / f"{entry['name']}.{part}.bin"
        inputs[part] = np.fromfile(path, np.uint8)
        if inputs[part].size != size:
            raise ValueError(f"{path} has {inputs[part].size} bytes instead of {size}; copy the kit again")
    return inputs


def record(folder: Path, device: Device, output: Path) -> None:
    manifest = json.loads((folder / MANIFEST).read_bytes())
    header = {
        "format": RECORDING_FORMAT,
        "version": RECORDING_VERSION,
        "date": datetime.datetime.now().astimezone().date().isoformat(),
        "device": device.describe(),
        "environment": {name: os.environ[name] for name in _OVERRIDES if name in os.environ},
    }
    print(f"Probing {header['device']['name']}")  # type: ignore[index]
    arrays: dict[str, Any] = {}
    sets, skipped = [], {}
    for entry in manifest["sets"]:
        name, inputs = entry["name"], read_inputs(folder, entry)
        try:
            d, dtype = device.run(entry, inputs)
        except Exception as error:  # whatever a library refuses, the other sets are still worth having
            skipped[name] = " ".join(str(error).split())[:300] or type(error).__name__
            continue
        sets.append({**entry, "d": dtype})
        arrays.update({f"{name}.{part}": x for part, x in {**inputs, "d": d}.items()})
    for kind in dict.fromkeys(entry["kind"] for entry in manifest["sets"]):
        reasons = [reason for name, reason in skipped.items() if name.startswith(f"{kind}_")]
        done = sum(entry["kind"] == kind for entry in sets)
        print(f"  {kind:8}  {done} sets" + (f", {len(reasons)} skipped: {reasons[0]}" if reasons else ""))
    if not sets:
        raise ValueError("the device ran none of the sets")
    arrays["header"] = np.frombuffer(json.dumps({**header, "sets": sets, "skipped": skipped}).encode(), np.uint8)
    scratch = output.with_name(f".{output.name}.{os.getpid()}.tmp")
    try:
        with scratch.open("wb") as stream:
            np.savez_compressed(stream, **arrays)
        scratch.replace(output)
    finally:
        scratch.unlink(missing_ok=True)
    print(f"Wrote {output}")


def main() -> int:
    folder = Path(__file__).parent
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="npu, cuda or cpu, with an optional :N (default: the first there is)")
    parser.add_argument("--output", type=Path, default=folder / RECORDING, help=f"default: {RECORDING} in the kit")
    arguments = parser.parse_args()
    try:
        if arguments.output.exists():
            raise ValueError(f"{arguments.output} exists; remove it, or name another file with --output")
        if not arguments.output.parent.is_dir():
            raise ValueError(f"--output names a file in {arguments.output.parent}, which is not a folder")
        record(folder, Device(arguments.device), arguments.output)
    except (ValueError, OSError, ImportError, RuntimeError, AssertionError) as error:  # torch asserts that it has CUDA
        print("run.py:", " ".join(str(error).split()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
