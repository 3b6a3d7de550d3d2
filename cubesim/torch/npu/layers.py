"""Kernels above autograd, for the layers that torch would take apart otherwise than torch_npu does."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _len_torch_dispatch_stack
from torch.library import Library

from cubesim.torch.attention import MAX_HEAD_SIZE, scaled_dot_product_attention
from cubesim.torch.npu.definition import uncompiled
from cubesim.torch.npu.kernels import AUTOGRAD_KEY, KEY, on_the_host
from cubesim.torch.npu.memory import NPU, plain_to_device, to_host
from cubesim.torch.npu.state import Device
from cubesim.torch.shortcuts import is_one_product

_CONVOLUTIONS = """
    _conv_depthwise2d conv_depthwise3d _slow_conv2d_forward slow_conv3d_forward slow_conv_transpose2d
    slow_conv_transpose3d slow_conv_dilated2d slow_conv_dilated3d _nnpack_spatial_convolution
    _conv_depthwise2d.out slow_conv_transpose2d.out slow_conv_transpose3d.out
"""


def register_layers(device: Device) -> Library:
    def attention(*args: Any, **kwargs: Any) -> Tensor:
        return scaled_dot_product_attention(
            *args, **kwargs, max_head_size=256 if device.is_compatible() else MAX_HEAD_SIZE
        )

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """One call in place of five, where nothing watches those."""
        operands = (input, weight) if bias is None else (input, weight, bias)
        is_plain = all(map(_is_unwatched, operands)) and not _len_torch_dispatch_stack()
        if is_plain and input.ndim and weight.ndim == 2 and input.shape[-1] == weight.shape[1]:
            aliases = to_host(input), to_host(weight), None if bias is None else to_host(bias)
            if is_one_product(*aliases):
                return plain_to_device(on_the_host(device.thread.dispatcher.run_linear, *aliases))
        return torch.ops.aten.linear.default._op_dk(DispatchKey.CompositeImplicitAutograd, input, weight, bias)

    library = Library("aten", "IMPL")
    kernels: dict[str, Any] = {
        **{name: partial(_as_convolution, name.partition(".")[0]) for name in _CONVOLUTIONS.split()},
        "linear": linear,
        "scaled_dot_product_attention": attention,
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
        "_has_compatible_shallow_copy_type": _can_share_data,
    }
    for name, kernel in kernels.items():
        for key in (KEY, AUTOGRAD_KEY):
            library.impl(name, uncompiled(kernel), key, allow_override=True)
    return library


def _is_unwatched(x: Tensor) -> bool:
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    return type(x) in (Tensor, torch.nn.Parameter) and x.device == NPU and not is_recorded and torch._C._has_storage(x)


def _as_convolution(name: str, *args: Any, out: Tensor | None = None) -> Tensor:
    """torch_npu sends the CPU's and CUDA's own convolutions to aclnnConvolution."""
    parameters = getattr(torch.ops.aten, name).default._schema.arguments
    given = {each.name: args[at] if at < len(args) else each.default_value for at, each in enumerate(parameters)}
    (x, weight), groups = args[:2], args[0].shape[1] if "depthwise" in name else 1
    geometry = given["stride"], given["padding"], given.get("dilation", [1])
    rest = "transpose" in name, given.get("output_padding", [0]), groups
    is_batch = x.ndim == weight.ndim
    y = torch.convolution(x if is_batch else x[None], weight, given["bias"], *geometry, *rest)
    y = y if is_batch else y[0]
    return y if out is None else out.resize_(y.shape).copy_(y)


def _can_share_data(x: Tensor, y: Tensor) -> bool:
    """Otherwise `Module.to` replaces each Parameter, and loses ties and hooks."""
    return not (x.is_meta or y.is_meta) and x.layout == y.layout


def _with_bias(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    gates = _with_bias(from_input, input_bias) + _with_bias(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    x_reset, x_update, x_new = _with_bias(from_input, input_bias).chunk(3, 1)
    h_reset, h_update, h_new = _with_bias(from_hidden, hidden_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (hidden - new) * (x_update + h_update).sigmoid() + new, hidden.new_empty(0)
