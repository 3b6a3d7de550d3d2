"""torch_npu's switches. Those that change arithmetic go into the device's settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cubesim.ops.precision import CubeMathType, get_cube_math_type
from cubesim.torch.npu.state import Device

_DEFAULTS = {
    "ALLOW_MATMUL_HF32": "disable",
    "ALLOW_CONV_HF32": "enable",
    "CUBE_MATH_TYPE": "",
    "ALLOW_INTERNAL_FORMAT": "disable",
    "jitCompile": "disable",
}
# These choose layouts, caches and logs of the graph compiler.
_WITHOUT_ARITHMETIC = ("MM_BMM_ND_ENABLE", "ACL_OP_COMPILER_CACHE_MODE", "ACL_OP_COMPILER_CACHE_DIR", "ACL_DEBUG_DIR")


class Options:
    def __init__(self, device: Device) -> None:
        self._device, self._values = device, dict(_DEFAULTS)

    def get(self, name: str) -> bytes | None:
        return self._values[name].encode() if name in self._values else None

    def is_on(self, name: str) -> bool:
        return self._values[name] == "enable"

    def switch(self, name: str, on: bool) -> None:
        self.set({name: "enable" if on else "disable"})

    def set(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if name not in (*_DEFAULTS, *_WITHOUT_ARITHMETIC) or (name, value) == ("jitCompile", "enable"):
                raise NotImplementedError(f"cubesim does not model the npu option {name}={value}")
        self._values.update({name: str(value) for name, value in values.items()})
        conv, matmul = (
            CubeMathType.USE_HF32 if self.is_on(name) else CubeMathType.KEEP_DTYPE
            for name in ("ALLOW_CONV_HF32", "ALLOW_MATMUL_HF32")
        )
        given, trace = self.cube_math_type(), self._device.trace
        trace.settings = replace(trace.settings, conv=conv, matmul=matmul if given is None else given)

    def cube_math_type(self) -> CubeMathType | None:
        return get_cube_math_type(int(value)) if (value := self._values["CUBE_MATH_TYPE"]) else None

    def namespaces(self) -> dict[str, Any]:
        """`matmul`, `conv` and `config` of torch.npu. They have no slots, so a misspelt switch is an error."""

        def switch(name: str) -> property:
            return property(lambda _: self.is_on(name), lambda _, on: self.switch(name, on))

        math_type = property(
            lambda _: self.cube_math_type(),
            lambda _, value: self.set({"CUBE_MATH_TYPE": int(get_cube_math_type(value))}),
        )
        members = {
            "matmul": {"allow_hf32": switch("ALLOW_MATMUL_HF32"), "cube_math_type": math_type},
            "conv": {"allow_hf32": switch("ALLOW_CONV_HF32")},
            "config": {"allow_internal_format": switch("ALLOW_INTERNAL_FORMAT")},
        }
        return {name: type(name, (), {"__slots__": (), **each})() for name, each in members.items()}
