"""What the one simulated device holds: its settings, its counts and its random numbers."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from cubesim.torch.dispatch import Dispatcher
from cubesim.torch.report import ComputedBy
from cubesim.torch.settings import Settings
from cubesim.torch.trace import Trace

# A card draws other numbers than the CPU from the same seed, and a test must not pass for the lack of that.
_SEED_MASK = 0x5EED_CA2D


class _Trace(Trace):
    def add_skipped(self, operation: str, reason: str, module: str | None = None) -> None:
        if not operation.startswith("aten._fused_adam"):  # elementwise work, which trainers choose by default
            raise NotImplementedError(f"the simulated npu cannot run {operation}: {reason}. Run it on CPU tensors")
        self.add(operation.removeprefix("aten._"), ComputedBy.TORCH, [], None)


class _PerThread(threading.local):
    def __init__(self, trace: Trace) -> None:
        self.dispatcher = Dispatcher(trace)


class DeviceGenerator(torch.Generator):
    """A CPU generator that passes for one of the device."""

    def __new__(cls) -> "DeviceGenerator":
        return super().__new__(cls)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("npu", 0)

    def manual_seed(self, seed: int) -> "DeviceGenerator":
        super().manual_seed(int(seed) ^ _SEED_MASK)
        return self

    def initial_seed(self) -> int:
        return super().initial_seed() ^ _SEED_MASK

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceGenerator, (), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


class Device:
    def __init__(self, settings: Settings, name: str) -> None:
        self.trace: Trace = _Trace(settings, measures=False)
        self.thread = _PerThread(self.trace)
        self.generator = DeviceGenerator().manual_seed(torch.initial_seed())
        self.name = name
        self.compatible: bool | None = None  # None leaves it to the environment
        self.chip = settings.chip
        self._compatible_chip = replace(self.chip, vector=replace(self.chip.vector, gelu_ignores_approximate=False))
        self._drawing = threading.RLock()

    def is_compatible(self) -> bool:
        """Whether torch_npu's compatible mode is on. Scripts set its variable after the device has been installed."""
        return os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1" if self.compatible is None else self.compatible

    def follow_compatible_mode(self) -> None:
        chip = self._compatible_chip if self.is_compatible() else self.chip
        self.trace.settings = replace(self.trace.settings, chip=chip)

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Lend the device's random state to a CPU kernel that takes no generator."""
        with self._drawing:
            state = torch.get_rng_state()
            torch.set_rng_state(self.generator.get_state())
            try:
                yield
            finally:
                self.generator.set_state(torch.get_rng_state())
                torch.set_rng_state(state)


def check_index(device: Any = None) -> None:
    """Refuse any device but the first, given as torch's functions take it."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index > 0:
        raise RuntimeError(f"there is no npu:{index}: cubesim simulates one device")
