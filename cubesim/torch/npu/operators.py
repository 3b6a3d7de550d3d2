"""Importing this defines the npu_* operators, with or without the device."""

from cubesim.torch.npu import attention, formats, grouped, norms, products, quantizers  # noqa: F401
from cubesim.torch.npu.definition import NPU_OPERATORS

__all__ = ["NPU_OPERATORS"]
