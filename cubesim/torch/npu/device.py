"""Installing the "npu" device, which lasts as long as the process."""

import sys
from functools import partial

import torch
from torch.utils import backend_registration

from cubesim.errors import CubeSimError
from cubesim.hardware.lookup import ChipLike, soc_name
from cubesim.torch.autocast import register_autocast
from cubesim.torch.dispatch import Dispatcher
from cubesim.torch.npu import repairs, runtime
from cubesim.torch.npu.definition import NpuOperator
from cubesim.torch.npu.kernels import detour, register_kernels
from cubesim.torch.npu.layers import register_layers
from cubesim.torch.npu.standin import add_torch_npu
from cubesim.torch.npu.state import Device
from cubesim.torch.settings import Settings

TESTED_RELEASES = ("2.13", "2.14")

_installed: list[Device] = []
_libraries: list[torch.library.Library] = []


def install(chip: ChipLike = "910b") -> Device:
    """Give torch an "npu" device with this chip's arithmetic, and stand in for torch_npu."""
    settings = Settings.parse(chip)
    settings.chip.require_cube()
    if _installed:
        if (present := _installed[0].chip) != settings.chip:
            raise CubeSimError(f"this process already simulates an {present}, and cannot change its chip")
        return _installed[0]
    _check_torch()
    device = Device(settings, soc_name(chip))
    NpuOperator.usual_settings = lambda: device.trace.settings
    torch.utils.rename_privateuse1_backend("npu")
    backend_registration._setup_privateuseone_for_python_backend("npu", add_torch_npu(device))
    _libraries.append(register_layers(device))
    _libraries.extend(register_kernels(device))
    _libraries.extend(register_autocast(torch._C._dispatch_key_parse("AutocastPrivateUse1"), "npu"))
    Dispatcher.detour = partial(detour, device)
    torch.backends.mha.set_fastpath_enabled(False)  # it would hide a Transformer layer's products
    vars(torch.accelerator).update(runtime.memory_members(), get_memory_info=runtime.memory_info)
    repairs.repair_storages()
    repairs.repair_pinned_memory()
    repairs.repair_generators()
    repairs.repair_compile()
    repairs.repair_printing()
    repairs.repair_distributed()
    _installed.append(device)
    return device


def _check_torch() -> None:
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_RELEASES:
        tested = " or ".join(TESTED_RELEASES)
        raise CubeSimError(
            f"the npu device stands on private parts of torch {tested}, and cannot use {torch.__version__}: "
            f"pip install 'torch=={TESTED_RELEASES[-1]}.*'"
        )
    if "torch_npu" in sys.modules or torch._C._get_privateuse1_backend_name() != "privateuseone":
        raise CubeSimError(
            "torch has already loaded a real device's plugin, such as torch_npu: set TORCH_DEVICE_BACKEND_AUTOLOAD=0, "
            "and import no such plugin before cubesim's"
        )
