"""The modules `torch_npu` and `torch.npu`, put together from their members."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from cubesim.torch.npu import contrib, runtime, testing
from cubesim.torch.npu.dtypes import TYPE_CONSTANTS
from cubesim.torch.npu.formats import format_members
from cubesim.torch.npu.operators import NPU_OPERATORS
from cubesim.torch.npu.options import Options
from cubesim.torch.npu.state import Device
from cubesim.version import __version__

_TESTING = {
    "testcase": "TestCase run_tests",
    "common_utils": "create_common_tensor create_dtype_tensor get_npu_device SupportedDevices SkipIfNotGteCANNVersion",
    "common_distributed": "skipIfUnsupportMultiNPU",
    "decorator": "Dtypes Formats instantiate_tests",
}


def add_module(name: str, members: dict[str, Any]) -> ModuleType:
    """Make it importable. Asking it for anything else is an error that names what is missing."""

    def missing(attribute: str) -> Any:
        raise AttributeError(f"cubesim does not model {name}.{attribute}")

    module = sys.modules[name] = ModuleType(name)
    vars(module).update(__spec__=ModuleSpec(name, None, is_package=True), __path__=[], __getattr__=missing)
    vars(module).update(members)
    parent, _, last = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], last, module)
    return module


def add_torch_npu(device: Device) -> ModuleType:
    """Returns `torch_npu.npu`."""
    options = Options(device)
    version = f"{torch.__version__.partition('+')[0]}+cubesim.{__version__}"
    formats = format_members(lambda: options.is_on("ALLOW_INTERNAL_FORMAT"))
    add_module("torch_npu", {"__version__": version, **TYPE_CONSTANTS, **NPU_OPERATORS, **formats})
    members = runtime.members(device, options)
    npu = add_module("torch_npu.npu", members)
    cann = {"get_cann_version": lambda module="CANN": runtime.CANN_VERSION}
    devices = {name: members[name] for name in ("set_device", "current_device", "device_count", "synchronize")}
    add_module("torch_npu.npu.utils", {"_is_gte_cann_version": runtime.is_at_least_cann, **cann, **devices})
    add_module("torch_npu.npu.amp", runtime.amp_members())
    add_module("torch_npu.utils", cann)
    add_module("torch_npu._C", {"_npu_getOption": options.get, "_npu_setOption": options.set})
    add_module("torch_npu.contrib", {"__path__": list(contrib.__path__)})
    add_module("torch_npu.testing", {})
    for name, helpers in _TESTING.items():
        add_module(f"torch_npu.testing.{name}", {each: getattr(testing, each) for each in helpers.split()})
    return npu
