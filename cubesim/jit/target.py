"""The CPU that kernels are compiled for."""

import os
from dataclasses import dataclass
from functools import cache

from llvmlite import binding
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from cubesim.errors import CubeSimError

_AVX2_FEATURES = frozenset({"sse4.1", "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt"})


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    feature_flags: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= self.features

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has_avx512 else 32

    def has(self, x86_feature: str) -> bool:
        """Whether an operation that every 64-bit Arm has is there."""
        return not self.is_x86 or x86_feature in self.features


@cache
def target() -> Target:
    """The host, or the subset of it that `CUBESIM_CPU` names."""
    triple = binding.get_process_triple()
    if not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise CubeSimError(f"cubesim runs on x86-64 and 64-bit Arm, not on {triple}")
    flags = binding.get_host_cpu_features()
    if __cpu_features__.get("ASIMDDP"):  # LLVM does not look for Arm's dot product
        flags["dotprod"] = True
    features = frozenset(name for name, present in flags.items() if present)
    host = Target(triple, binding.get_host_cpu_name(), features, flags.flatten())
    choices = {"host": host, "generic": Target(triple, "x86-64" if host.is_x86 else "generic", frozenset())}
    if features >= _AVX2_FEATURES:
        choices["avx2"] = Target(triple, "x86-64-v3", _AVX2_FEATURES)
        if "avxvnni" in features:
            vnni = _AVX2_FEATURES | {"avxvnni"}
            choices["avxvnni"] = Target(triple, "x86-64-v3", vnni, "+avxvnni")
    name = os.environ.get("CUBESIM_CPU") or "host"
    if name not in choices:
        raise CubeSimError(f"CUBESIM_CPU is {name!r}; this machine runs {', '.join(choices)}")
    return choices[name]
