"""The members of `torch.npu`. Work is done when a call returns, so streams and events have nothing to order."""

import os
import time
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from cubesim.ops.precision import CubeMathType
from cubesim.torch.npu.options import Options
from cubesim.torch.npu.state import Device, check_index

CANN_VERSION = "9.0.0"


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._time = 0.0

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds of the simulation, which say nothing of a card's speed."""
        return 1000 * (end_event._time - self._time)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None: ...

    def synchronize(self) -> None: ...


class Stream(nullcontext[None]):
    npu_stream = stream_id = 0

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        super().__init__()
        check_index(device)
        self.device = torch.device("npu", 0)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None: ...

    def wait_stream(self, stream: "Stream") -> None: ...

    def synchronize(self) -> None: ...


def is_at_least_cann(version: str, module: str = "CANN") -> bool:
    """A release candidate, as in "8.1.RC1", comes before the numbered releases."""

    def key(text: str) -> list[int]:
        return [int(part) if part.isdigit() else -1 for part in text.split(".")[:3]]

    return key(CANN_VERSION) >= key(version)


def _on_the_device(device: Any = None) -> AbstractContextManager[None]:
    check_index(device)
    return nullcontext()


def memory_info(device: Any = None) -> tuple[int, int]:
    """Free and total bytes, both the host's total."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return total, total


def _autocast(enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> torch.autocast:
    return torch.autocast("npu", dtype, enabled, cache_enabled)


def amp_members() -> dict[str, Any]:
    return {
        "autocast": _autocast,
        "GradScaler": lambda *args, **kwargs: torch.amp.GradScaler("npu", *args, **kwargs),
        "custom_fwd": lambda *args, **kwargs: torch.amp.custom_fwd(*args, **kwargs, device_type="npu"),
        "custom_bwd": lambda *args: torch.amp.custom_bwd(*args, device_type="npu"),
    }


def memory_members() -> dict[str, Any]:
    """The device has no memory of its own, so none of it is ever in use."""
    counters = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    return {
        **dict.fromkeys(counters, lambda device=None: 0),
        **dict.fromkeys(("synchronize", "reset_peak_memory_stats", "reset_accumulated_memory_stats"), check_index),
        "empty_cache": lambda: None,
        "memory_stats": lambda device=None: {},
    }


def members(device: Device, options: Options) -> dict[str, Any]:
    chip, generator, stream = device.trace.settings.chip, device.generator, Stream()

    name = device.name

    def manual_seed(seed: int) -> None:
        generator.manual_seed(seed)

    def seed() -> None:
        generator.seed()

    def set_rng_state(new_state: Tensor, device: Any = "npu") -> None:
        generator.set_state(new_state)

    def use_compatible_impl(is_enable: bool) -> None:
        device.compatible = is_enable

    def properties(device: Any = None) -> SimpleNamespace:
        cores = {
            "cube_core_num": chip.cores,
            "vector_core_num": 2 * chip.cores,
            "multi_processor_count": 2 * chip.cores,
        }
        return SimpleNamespace(name=name, total_memory=memory_info()[1], **cores)

    return {
        **dict.fromkeys(("is_available", "is_initialized"), lambda: True),
        **dict.fromkeys(("_is_in_bad_fork", "is_current_stream_capturing"), lambda: False),
        **dict.fromkeys(("init", "_lazy_init"), lambda: None),
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": check_index,
        "device": _on_the_device,
        "get_device_name": lambda device_name=None: name,
        "get_device_properties": properties,
        "mem_get_info": memory_info,
        **memory_members(),
        "Stream": Stream,
        "Event": Event,
        "stream": lambda stream: nullcontext(),
        "set_stream": lambda stream: None,
        **dict.fromkeys(("current_stream", "default_stream"), lambda device=None: stream),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), manual_seed),
        **dict.fromkeys(("seed", "seed_all"), seed),
        "initial_seed": generator.initial_seed,
        "default_generators": (generator,),
        "get_rng_state": lambda device="npu": generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state()],
        "set_rng_state": set_rng_state,
        "set_rng_state_all": lambda new_states: set_rng_state(new_states[0]),
        "is_bf16_supported": lambda including_emulation=True: True,
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16, torch.float32],
        "CubeMathType": CubeMathType,
        "set_option": options.set,
        "set_compile_mode": lambda jit_compile=False: options.switch("jitCompile", jit_compile),
        "is_jit_compile_false": lambda: True,
        "are_compatible_impl_enabled": device.is_compatible,
        "use_compatible_impl": use_compatible_impl,
        **options.namespaces(),
    }
