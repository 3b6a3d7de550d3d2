"""npu_format_cast. A storage format changes no value, so here it is only a label on the storage."""

import warnings
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from torch import Tensor

from cubesim.ops.unmodelled import refuse_unless
from cubesim.torch.npu.definition import npu_operator
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering


class Format(IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33


# The blocked formats, each with the plain one that it is made from.
_BASES = {
    Format.NC1HWC0: Format.NCHW,
    Format.NC1HWC0_C04: Format.NCHW,
    Format.FRACTAL_Z: Format.NCHW,
    Format.FRACTAL_NZ: Format.ND,
    Format.NDC1HWC0: Format.NCDHW,
    Format.FRACTAL_Z_3D: Format.NCDHW,
}


@npu_operator("Tensor")
def npu_format_cast(
    settings: Settings,
    input: Tensor,
    acl_format: int,
    *,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
) -> Lowering:
    """The two dtypes only choose the size of a blocked format's blocks."""
    return Lowering((), input.clone)


npu_format_cast.derivative = lambda grad, results, given: {"input": grad}


def get_npu_format(x: Tensor) -> Format:
    return getattr(x.untyped_storage(), "npu_format", {4: Format.NCHW, 5: Format.NCDHW}.get(x.ndim, Format.ND))


def format_members(allows_blocked: Callable[[], bool]) -> dict[str, Any]:
    """For `torch_npu`. `acl_format` may also be a tensor whose format to take."""

    def cast_in_place(x: Tensor, acl_format: Any, **dtypes: Any) -> Tensor:
        acl_format = get_npu_format(acl_format) if isinstance(acl_format, Tensor) else acl_format
        refuse_unless("acl_format", acl_format, *map(int, Format))
        if acl_format in _BASES and not allows_blocked():
            warnings.warn("allow_internal_format is False, so the tensor gets a plain format", stacklevel=2)
            acl_format = _BASES[acl_format]
        x.untyped_storage().npu_format = Format(acl_format)  # type: ignore[attr-defined]
        return x

    def cast(input: Tensor, acl_format: Any, customize_dtype: Any = None, input_dtype: Any = None) -> Tensor:
        return cast_in_place(npu_format_cast(input, Format.ND), acl_format)

    casts = {"npu_format_cast": cast, "npu_format_cast_": cast_in_place}
    return {"Format": Format, "get_npu_format": get_npu_format, **casts}
