"""Torch's modes belong to one thread. This notices the work that other threads do beside a `simulate` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.library import Library

_WATCHED = """
    mm bmm mv dot addmm addmv baddbmm addbmm _int_mm convolution mkldnn_rnn_layer _native_multi_head_attention
    _transformer_encoder_layer_fwd _scaled_dot_product_flash_attention_for_cpu native_layer_norm _softmax gelu silu
"""
# Every call passes this key on its way to a backend, and only functions that make tensors have a kernel there.
_KEY = DispatchKey.BackendSelect

_lock = threading.Lock()
_listeners: dict[int, Callable[[Any], None]] = {}  # by the thread whose block it is
_libraries: list[Library] = []


@contextmanager
def watching_other_threads(on_operator: Callable[[Any], None]) -> Iterator[None]:
    """Call `on_operator` with each product, norm or activation that a thread without a block runs on the CPU."""
    with _lock:
        _listeners[threading.get_ident()] = on_operator
        if not _libraries:
            _libraries.append(_register())
    try:
        yield
    finally:
        with _lock:
            del _listeners[threading.get_ident()]
            # Removing a kernel that another thread is about to enter could crash torch. Idle, it only passes calls on.
            others = (each for each in threading.enumerate() if each is not threading.current_thread())
            if not _listeners and all(each.name.startswith("cubesim") for each in others):
                _libraries.pop()._destroy()


def _register() -> Library:
    library = Library("aten", "IMPL")
    for name in _WATCHED.split():
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, each) for each in ("default", "out") if each in packet.overloads()):
            library.impl(op, partial(_pass_on, op), _KEY.name, with_keyset=True)
    return library


def _pass_on(op: Any, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    if threading.get_ident() not in _listeners and keys.has(DispatchKey.CPU):
        for listener in list(_listeners.values()):
            listener(op)
    return op.redispatch(keys.remove(_KEY), *args, **kwargs)
