"""The `simulate` block, and the hooks that it puts into Triton."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from cubesim.errors import invalid
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.triton.garbage import garbage_error, garbage_of
from cubesim.triton.handles import values_of
from cubesim.triton.reductions import NotScalarError
from cubesim.triton.runtime import KERNEL_TYPES, RUNNING, Runtime


@dataclass(eq=False)
class Simulation:
    chip: Chip
    pads_with_zeros: bool
    launches: int = field(default=0, init=False)


# Kernels written for Triton-Ascend 3.2, a tutorial among them, look for these in `tl`.
_MOVED_TO_EXTENSION = ("compile_hint", "extract_slice", "insert_slice", "get_element", "parallel", "multibuffer")

_OWN: ContextVar[Simulation | None] = ContextVar("simulation", default=None)
_open: list[Simulation] = []
_hooks, _lock = ExitStack(), threading.Lock()


@contextmanager
def simulate(chip: ChipLike = "910b", *, masked_loads: str = "garbage") -> Iterator[Simulation]:
    """Within the block, Triton kernels run on the CPU with the chip's arithmetic.

    A masked load without `other` gives garbage, and storing that is an error. `masked_loads="zero"` is for compilers
    that fill such lanes with zeros.
    """
    if masked_loads not in ("garbage", "zero"):
        raise invalid(f"masked_loads must be 'garbage' or 'zero', got {masked_loads!r}")
    simulation = Simulation(get_chip(chip), masked_loads == "zero")
    simulation.chip.require_cube()
    with _lock:
        if not _open:
            _install(_hooks)
        _open.append(simulation)
    token = _OWN.set(simulation)
    try:
        yield simulation
    finally:
        _OWN.reset(token)
        with _lock:
            _open.remove(simulation)
            if not _open:
                _hooks.close()


def _current() -> Simulation:
    """A thread without a block of its own follows the latest that is open."""
    return _OWN.get() or _open[-1]


def _install(hooks: ExitStack) -> None:
    def hook(owner: Any, name: str, value: Any) -> None:
        hooks.enter_context(patch.object(owner, name, value, create=True))

    for kernel_type in KERNEL_TYPES:
        hook(kernel_type, "run", _launch)
        hook(kernel_type, "__call__", _call)
    hook(KernelInterface, "__getitem__", _with_grid)  # which tuners and caches around a kernel inherit too
    hook(driver, "_active", _Driver())
    extension = getattr(getattr(tl.extra, "cann", None), "extension", None)
    for name in _MOVED_TO_EXTENSION:
        if hasattr(extension, name) and not hasattr(tl, name):
            hook(tl, name, getattr(extension, name))
    hook(tl.dtype, "to_ir", lambda self, builder: self)
    for owner in (tl.tensor, tl.core.tensor_descriptor_base):
        for name, member in list(vars(owner).items()):
            if tl.core.is_builtin(member) or isinstance(member, KERNEL_TYPES):
                hook(owner, name, _method(member))
    for name in ("reduce", "associative_scan"):
        hook(tl.core, name, _method(getattr(tl.core, name)))
    hook(tl.tensor, "__bool__", lambda self: bool(_scalar(self)))
    hook(tl.tensor, "__index__", lambda self: int(_scalar(self)))
    hook(tl.tensor, "__str__", lambda self: str(values_of(self.handle)))
    hook(tl.tensor, "T", property(lambda self: _call(tl.trans, self)))


def _launch(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
    simulation = _current()
    if not warmup:
        for pre_run_hook in kernel.pre_run_hooks:
            pre_run_hook(*args, **kwargs)
        simulation.launches += 1
        Runtime(simulation.chip, simulation.pads_with_zeros).launch(kernel, grid, args, kwargs)


def _with_grid(kernel: Any, grid: Any) -> Callable[..., None]:
    return lambda *args, **kwargs: _unwrapped_launch(kernel, grid, args, kwargs)


def _unwrapped_launch(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """With no device to time them on, an autotuner's first configuration is taken."""
    while not isinstance(kernel, KERNEL_TYPES):
        named = dict(zip(kernel.arg_names, args, strict=False))
        if isinstance(kernel, Autotuner):
            configurations = getattr(kernel, "user_configs", None) or kernel.configs
            if kernel.early_config_prune:
                configurations = kernel.early_config_prune(configurations, named, **kwargs)
            if not configurations:
                raise invalid(f"{kernel.base_fn.__name__} has no configuration; automatic tiling needs a device")
            kernel.best_config = first = configurations[0]
            kwargs = kwargs | first.all_kwargs()
            if first.pre_hook:
                first.pre_hook(named | kwargs)
        for name, heuristic in getattr(kernel, "values", {}).items():
            kwargs = kwargs | {name: heuristic(named | kwargs)}
        kernel = kernel.fn
    _launch(kernel, *args, grid=grid, **kwargs)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    runtime = RUNNING.get()
    if runtime is None:
        raise invalid(f"{function.__name__} can be called only inside a kernel; launch a kernel as kernel[grid](...)")
    return runtime.call(function, *args, **kwargs)


def _method(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, _semantic: Any = None, _generator: Any = None, **kwargs: Any) -> Any:
        return _call(builtin, *args, **kwargs)

    return method


def _scalar(tensor: tl.tensor) -> Any:
    if tensor.handle.data.size != 1:
        # Triton's own code asks whether an optional tensor was given.
        if sys._getframe(2).f_globals["__name__"].startswith("triton.language"):
            return True
        raise NotScalarError(f"a condition or a bound must be a scalar, got shape {tensor.handle.data.shape}")
    if garbage := garbage_of(tensor.handle):
        raise garbage_error("branches on", garbage)
    return values_of(tensor.handle).item()


class _Driver:
    """What launchers ask of the device."""

    def __init__(self) -> None:
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def _properties(self, device: Any) -> dict[str, int]:
        cores = _current().chip.cores
        return {"num_aicore": cores, "num_vectorcore": 2 * cores}

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("npu", _current().chip.soc_name, 0)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        torch = sys.modules["torch"]
        return torch.device("npu", 0) if hasattr(torch, "npu") else torch.device("cpu")
