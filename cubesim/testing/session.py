"""What `cubesim run` and `pytest --cubesim` set up: the "npu" device, and Triton's simulation once it is imported."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import copy_context
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from cubesim.errors import CubeSimError
from cubesim.hardware.lookup import get_chip
from cubesim.report.display import counted

VARIABLE = "CUBESIM_SESSION"  # its arguments, for child processes
_MOST_NAMES = 5


class Session:
    def __init__(self, chip: str, masked_loads: str = "garbage") -> None:
        self._chip, self._masked_loads = get_chip(chip), masked_loads
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # or importing torch would load a real torch_npu
        from cubesim.torch.npu.device import install

        self._device = install(chip)
        os.environ[VARIABLE] = json.dumps([chip, masked_loads])
        children = str(Path(__file__).with_name("children"))
        sys.path.insert(1, children)  # multiprocessing hands on this path, and other ways of starting Python the next
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (children, os.environ.get("PYTHONPATH"))))
        self._triton: Any = None
        self._blocks, self._context = ExitStack(), copy_context()  # any thread may be the one that imports Triton
        if "triton" in sys.modules:
            self._simulate_triton()
        else:
            sys.meta_path.insert(0, _AfterImport("triton", self._simulate_triton))

    def close(self) -> None:
        self._context.run(self._blocks.close)

    def tally(self) -> dict[str, int]:
        """What has run, in a form that the tallies of several processes can be added in."""
        report = self._device.trace.report()
        launches = self._triton.launches if self._triton else 0
        in_torch = {f"torch:{name}": calls for name, calls in report.in_torch.items()}
        return {**report.counts._asdict(), "launches": launches, **in_torch}

    def summary(self, *others: dict[str, int]) -> str:
        from cubesim.torch.report import Counts

        total = sum(map(Counter, (self.tally(), *others)), Counter[str]())
        line = f"cubesim, {self._chip}: {Counts(*(total[name] for name in Counts._fields))}"
        if names := [name.removeprefix("torch:") for name, _ in total.most_common() if name.startswith("torch:")]:
            line += f": {', '.join(names[:_MOST_NAMES])}{', ...' if names[_MOST_NAMES:] else ''}"
        return f"{line}; {counted(total['launches'], 'Triton kernel')} run" if total["launches"] else line

    def _simulate_triton(self) -> None:
        try:
            import_module("cubesim.triton")
        except CubeSimError as error:  # torch imports any Triton that it finds, so only a launch is an error
            import_module("triton.runtime.jit").KernelInterface.__getitem__ = _refusing(str(error))
            return
        from cubesim.triton.simulation import simulate

        block = simulate(self._chip, masked_loads=self._masked_loads)
        self._triton = self._context.run(self._blocks.enter_context, block)


def _refusing(message: str) -> Callable[..., None]:
    def refuse(*_: Any) -> None:
        raise CubeSimError(message)

    return refuse


class _AfterImport:
    """A finder that finds nothing itself, and calls `then` once the module has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then, self._is_searching = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.origin is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._then()

            loader.exec_module = execute_and_call
        return spec
