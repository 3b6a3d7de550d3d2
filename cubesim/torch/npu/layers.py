"""Kernels above autograd, for the layers that torch would take apart otherwise than torch_npu does."""

from typing import Any

from torch import Tensor
from torch.library import Library

from cubesim.torch.attention import MAX_HEAD_SIZE, scaled_dot_product_attention
from cubesim.torch.npu.kernels import AUTOGRAD_KEY, KEY
from cubesim.torch.npu.state import Device


def register_layers(device: Device) -> Library:
    def attention(*args: Any, **kwargs: Any) -> Tensor:
        return scaled_dot_product_attention(
            *args, **kwargs, max_head_size=256 if device.is_compatible() else MAX_HEAD_SIZE
        )

    library = Library("aten", "IMPL")
    kernels = {
        "scaled_dot_product_attention": attention,
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
        "_has_compatible_shallow_copy_type": _can_share_data,
    }
    for name, kernel in kernels.items():
        for key in (KEY, AUTOGRAD_KEY):
            library.impl(name, kernel, key, allow_override=True)
    return library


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
