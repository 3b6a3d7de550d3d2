"""Compile LLVM IR, keep the machine code on disk, and load it."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding

from cubesim.atomic import atomic_write
from cubesim.jit.target import target

ENTRY = "cubesim_kernel"
_CHECKSUM_BYTES = 32

llvm_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=llvm_lock.acquire, after_in_parent=llvm_lock.release, after_in_child=llvm_lock.release)

_addresses: dict[str, int] = {}


def load(identity: str, sources: Callable[[], Sequence[str]], vectorize: bool = False) -> int:
    """The address of `ENTRY` in the first of `sources()`, which is linked with the rest.

    `identity` holds all that the sources depend on. Code is named by it, so that no edit, upgrade or change of CPU can
    find a stale entry.
    """
    identity = f"{llvmlite.__version__} {target().cpu} {target().feature_flags} {vectorize} {identity}"
    symbol = f"kernel_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    if symbol not in _addresses:
        code = _machine_code(symbol, sources, vectorize)
        with llvm_lock:
            if symbol not in _addresses:
                _engine().add_object_file(binding.ObjectFileRef.from_data(code))
                _engine().finalize_object()
                _addresses[symbol] = _engine().get_function_address(symbol)
    return _addresses[symbol]


def _target_machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu = target()
    return binding.Target.from_triple(cpu.triple).create_target_machine(cpu.cpu, cpu.feature_flags, opt=2, jit=True)


@cache
def _engine() -> binding.ExecutionEngine:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())


def _compile(sources: Sequence[str], symbol: str, vectorize: bool) -> bytes:
    machine = _target_machine()
    module, *libraries = [binding.parse_assembly(source.replace(ENTRY, symbol)) for source in sources]
    module.data_layout = str(machine.target_data)
    for library in libraries:
        module.link_in(library)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    module.verify()
    options = binding.PipelineTuningOptions(speed_level=2 if vectorize else 1)
    # Generated code is vectorised and unrolled as written; more of either only costs compile time.
    options.loop_vectorization, options.slp_vectorization, options.loop_unrolling = vectorize, False, False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _cache_directory() -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("CUBESIM_CACHE_DIR") or Path(user_cache, "cubesim"))


def _machine_code(symbol: str, sources: Callable[[], Sequence[str]], vectorize: bool) -> bytes:
    """From the cache if it is there and intact. A cache that cannot be read or written only costs time."""
    path = _cache_directory() / symbol
    with suppress(OSError):
        stored = path.read_bytes()
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(symbol.encode() + code).digest():
            return code
    modules = sources()
    with llvm_lock:
        code = _compile(modules, symbol, vectorize)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(path) as stream:
            stream.write(hashlib.sha256(symbol.encode() + code).digest() + code)
    return code
