"""Above autograd, where layers are still whole: linear layers, attention, autocast, and shortcuts for speed.

While any function mode is active, torch also leaves the fused paths of MultiheadAttention and TransformerEncoder.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch._C import (
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    _pop_torch_dispatch_stack,
    _push_on_torch_dispatch_stack,
)
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.nn import Parameter, functional
from torch.overrides import TorchFunctionMode, redispatch_function

from cubesim.torch.attention import scaled_dot_product_attention
from cubesim.torch.autocast import cast_floats, following_the_npu
from cubesim.torch.dispatch import Dispatcher
from cubesim.torch.routes import is_exact
from cubesim.torch.shortcuts import AS_OPERATOR, VIEWS, are_plain, is_one_product, is_view
from cubesim.torch.tensors import is_dense

# Python functions that run layers: a backward pass does so when it recomputes a checkpoint.
_RUN_LAYERS = {functional.multi_head_attention_forward, Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# An exported model calls the aten spellings.
_aten = torch.ops.aten
_LINEARS = {functional.linear, _aten.linear.default}
_ATTENTIONS = {functional.scaled_dot_product_attention, _aten.scaled_dot_product_attention.default}
_MATMULS = {torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__, _aten.matmul.default, _aten.mm.default}
_ADDMMS = {torch.addmm, Tensor.addmm, _aten.addmm.default}
_LAYERS = _RUN_LAYERS | _LINEARS | _ATTENTIONS | _MATMULS | _ADDMMS | {torch.lstm}

# Without a float64 run or saturation, the dispatcher would only hand these back to torch.
_COPIES = {getattr(Tensor, name) for name in ("reshape", "contiguous", "__getitem__", "to", "float", "type_as", "neg")}
_ARITHMETIC = {getattr(Tensor, name): name for name in ("add", "sub", "mul", "pow")}
_EXACT = {*_COPIES, torch.cat, *_ARITHMETIC}
_SHORTCUTS = {*_EXACT, *AS_OPERATOR, *VIEWS}


class Layers(TorchFunctionMode):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher, self._trace = dispatcher, dispatcher.trace
        self._exact = set() if dispatcher.needs_exact_operators() else _EXACT
        self._quantises = self._trace.settings.quantisation is not None
        self._weights: WeakSet[UntypedStorage] = WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LAYERS:
            return self._layer(func, types, args, kwargs)
        if self._quantises and args and type(args[0]) is Parameter and is_dense(args[0]):
            self._weights.add(args[0].untyped_storage())  # to know its views: under inference_mode they have no base
        if torch.is_autocast_enabled("cpu"):
            return _call(func, args, kwargs)
        if func not in _SHORTCUTS or "out" in kwargs or not _can_skip_dispatcher():
            return func(*args, **kwargs)
        if func in VIEWS:
            return _unseen(func, args, kwargs)
        if func in self._exact:
            name = _ARITHMETIC.get(func)
            if name is None or (not kwargs and len(args) == 2 and is_exact(name, args, kwargs)):
                result = _unseen(func, args, kwargs)
                if name and result.is_floating_point():
                    self._trace.exact += 1
                return result
        if func in AS_OPERATOR and not _len_torch_function_stack() and (call := AS_OPERATOR[func](*args, **kwargs)):
            return _unseen(self._dispatcher.run, call, {})
        return _unseen(func, args, kwargs) if is_view(func, args) else func(*args, **kwargs)

    def _layer(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _LINEARS or func in _ATTENTIONS:
            if any(each is not Tensor for each in types):
                return NotImplemented  # a subclass, such as a lazy mask or a quantised weight, knows what it stands for
            return self._linear(*args, **kwargs) if func in _LINEARS else self._attention(func, args, kwargs)
        if func is torch.lstm:
            with _without_onednn():
                return _call(func, args, kwargs)
        if func in _RUN_LAYERS:
            with self:
                return redispatch_function(func, types, args, kwargs)
        # Linear layers that are written out, such as GPT-2's.
        if func in _MATMULS and len(args) == 2 and not kwargs and self._is_weight(args[1]):
            return self._linear(args[0], args[1].T) if self._quantises else self._as("linear", _call, func, args, {})
        if func in _ADDMMS and len(args) == 3 and not kwargs and self._is_weight(args[2]) and args[0].dim() == 1:
            return self._linear(args[1], args[2].T, args[0]) if args[1].dim() == 2 else func(*args)
        return _call(func, args, kwargs)

    def _attention(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if not all(map(is_dense, args[:3])):
            return _call(func, args, kwargs)
        if not torch.is_autocast_enabled("cpu"):
            return self._as("attention", scaled_dot_product_attention, *args, **kwargs, run=self._run)
        args, kwargs = cast_floats(torch.get_autocast_dtype("cpu"), "cpu", (args, kwargs))
        with torch.autocast("cpu", enabled=False):
            return self._attention(func, args, kwargs)

    def _run(self, op: Any, args: Any) -> Any:
        if _can_skip_dispatcher() and not _len_torch_function_stack() and are_plain(args[:3]):
            return _unseen(self._dispatcher.run, (op, args, {}), {})
        return op(*args)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not input.ndim or weight.ndim != 2:
            return _call(functional.linear, (input, weight, bias), {})
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            input, bias = cast_floats(dtype, "cpu", (input, bias))
            with torch.autocast("cpu", enabled=False):
                return self._linear(input, self._cast_weight(weight, dtype), bias)
        role = self._trace.linear_role()
        if _can_skip_dispatcher() and is_one_product(input, weight, bias):
            return _unseen(self._as, (role, self._dispatcher.run_linear, input, weight, bias), {})
        if bias is not None and bias.shape != weight.shape[:1]:
            product = self._linear(input, weight)
            return product + bias.to(product.dtype).expand_as(product)
        # For a strided input, torch rounds the product and then adds the bias, on the NPU too.
        strided = role == "linear" and bias is not None and not input.is_contiguous()
        if strided or input.ndim == 2 or not is_dense(input):
            return self._as(role, functional.linear, input, weight, bias)
        rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
        return self._as(role, functional.linear, rows, weight, bias).view(*input.shape[:-1], len(weight))

    def _cast_weight(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if type(weight) is Parameter and weight.dtype != dtype and is_dense(weight) and not torch.is_grad_enabled():
            return self._dispatcher.weights.get(weight, dtype, lambda: cast_floats(dtype, "cpu", weight))
        return cast_floats(dtype, "cpu", weight)

    def _is_weight(self, x: Any) -> bool:
        if not isinstance(x, Tensor) or x.dim() != 2 or not is_dense(x):
            return False
        return isinstance(x, Parameter) or (torch._C._has_storage(x) and x.untyped_storage() in self._weights)

    def _as(self, role: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self._dispatcher.role = self._dispatcher.role, role
        try:
            return function(*args, **kwargs)
        finally:
            self._dispatcher.role = outer


def _can_skip_dispatcher() -> bool:
    """Not while it has to tell which module made each autograd node, or another mode must see every operator.

    Nor under `torch.compile`, which would compile whatever runs outside it.
    """
    return not torch.is_grad_enabled() and _len_torch_dispatch_stack() == 1 and not get_eval_frame_callback()


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.is_autocast_enabled("cpu"):
        return func(*args, **kwargs)
    with following_the_npu():
        return func(*args, **kwargs)


def _unseen(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """A call whose operators do not come to the dispatcher."""
    mode = _pop_torch_dispatch_stack(None)
    try:
        return function(*args, **kwargs)
    finally:
        _push_on_torch_dispatch_stack(mode)


@contextmanager
def _without_onednn() -> Iterator[None]:
    """oneDNN runs a whole LSTM layer as one operator."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)
