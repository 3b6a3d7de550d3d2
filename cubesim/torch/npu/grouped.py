"""npu_grouped_matmul."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, format_of
from cubesim.formats.catalog import INT4, INT8, INT32
from cubesim.ops.matmul.grouped import grouped_matmul
from cubesim.ops.quant.stored import scale_or_words
from cubesim.ops.unmodelled import refuse_unless, refuse_unmodelled
from cubesim.torch.npu.definition import Stored, npu_operator
from cubesim.torch.npu.dtypes import elements, format_named, read
from cubesim.torch.npu.products import is_microscaled, microscaled, stored_as, written_format
from cubesim.torch.settings import Settings
from cubesim.torch.table import Lowering, OperatorCall

Tensors = list[Tensor] | None

_GROUP_TYPES = "-1 for no cut, 0 to cut the rows, or 2 to cut k"


@npu_operator("Tensor[]", on_cube=True)
def npu_grouped_matmul(
    settings: Settings, x: list[Tensor], weight: list[Tensor], *, bias: Tensors = None, scale: Tensors = None,
    offset: Tensors = None, antiquant_scale: Tensors = None, antiquant_offset: Tensors = None,
    per_token_scale: Tensors = None, group_list: Tensor | None = None, activation_input: Tensors = None,
    activation_quant_scale: Tensors = None, activation_quant_offset: Tensors = None, split_item: int | None = 0,
    group_type: int | None = None, group_list_type: int | None = 0, act_type: int | None = 0,
    tuning_config: list[int] | None = None, output_dtype: int | None = None, x_dtype: int | None = None,
    weight_dtype: int | None = None, scale_dtype: int | None = None, per_token_scale_dtype: int | None = None,
) -> Lowering:  # fmt: skip
    """`tuning_config` is a hint for speed."""
    refuse_unmodelled(
        offset=offset or None, activation_input=activation_input or None,
        activation_quant_scale=activation_quant_scale or None, activation_quant_offset=activation_quant_offset or None,
    )  # fmt: skip
    refuse_unless("act_type", act_type or 0, 0)
    refuse_unless("split_item", split_item or 0, 0, 1, 2, 3)
    if not x or not weight:
        raise invalid("x and weight must not be empty lists")
    if group_type is None and not isinstance(group_list, list):
        raise invalid(f"Requires manual passing group_type: {_GROUP_TYPES}")
    if group_type not in (None, -1, 0, 2):
        raise invalid(f"The group type must be {_GROUP_TYPES}; got {group_type}")
    a, b = [elements(each, "x", x_dtype) for each in x], [elements(each, "weight", weight_dtype) for each in weight]
    output = format_of(a[0], "x") if output_dtype is None else format_named(output_dtype, "output_dtype")
    is_stacked = len(b) == 1 and (b[0].ndim == 3 or group_type == 2)
    groups = len(b[0]) if is_stacked else len(b)
    sizes = _sizes(a, group_list, group_list_type or 0, groups)

    is_w4a8 = (format_of(a[0], "x"), format_of(b[0], "weight")) == (INT8, INT4)
    given = {
        "correction" if is_w4a8 else "bias": bias,
        "b_scale": scale or antiquant_scale,
        "b_offset": antiquant_offset,
    }
    by_group = {name: [scale_or_words(each, name) for each in tensors] for name, tensors in given.items() if tensors}
    for name, arrays in by_group.items():
        if len(arrays) != len(b):
            raise invalid(f"each list must be as long as weight, {len(b)}, but {name}'s has {len(arrays)} tensors")
    written = written_format(output, by_group["b_scale"][0]) if "b_scale" in by_group else output
    options = {"cube_math_type": settings.matmul, "chip": settings.chip, "out_dtype": written, "counts": True}
    is_mx = is_microscaled(scale[0] if scale else None, scale_dtype)

    def call(a: np.ndarray, b: np.ndarray, sizes: list[int], a_scale: Any, **others: np.ndarray) -> OperatorCall:
        operands: tuple[Any, Any] = a, b
        if is_mx:
            if group_type == 2 or not is_stacked:
                raise invalid("cubesim models microscaled groups of rows, with one weight tensor")
            operands, a_scale = (microscaled(a, a_scale, -1), microscaled(b, scale and scale[0], -2)), None
        b_scale = others.pop("b_scale", None)
        if not is_mx and b_scale is not None and output != INT32:
            others["b_scale"] = b_scale
            if b_scale.ndim == 3 and b_scale.shape[1] > 1:
                others["group_size"] = a.shape[1] // b_scale.shape[1]
        axis = "k" if group_type == 2 else "m"
        return OperatorCall(grouped_matmul, (*operands, sizes), {"a_scale": a_scale, "axis": axis, **others, **options})

    a_scale = torch.cat(per_token_scale) if per_token_scale else None
    rows = [each.reshape(-1, each.shape[-1]) for each in a]
    if is_stacked or len({each.shape for each in b}) == 1:
        stack = (lambda arrays: arrays[0]) if is_stacked else np.stack
        joined = rows[0] if len(rows) == 1 else np.concatenate(rows)
        calls = [call(joined, stack(b), sizes, a_scale, **{name: stack(each) for name, each in by_group.items()})]
    else:
        spans = [slice(*span) for span in pairwise([0, *accumulate(sizes)])]
        calls = [
            call(
                rows[at] if len(rows) > 1 else rows[0][span], b[at][None], [sizes[at]],
                None if a_scale is None else a_scale[span], **{name: each[at][None] for name, each in by_group.items()},
            )
            for at, span in enumerate(spans)
        ]  # fmt: skip

    def write(*results: Any) -> list[Tensor]:
        parts = [stored_as(output, written)(each) for each in results]
        if split_item in (2, 3):
            return [torch.cat(parts)] if len(parts) > 1 else parts
        if len(parts) == 1:
            parts = [each.clone() for each in (parts[0] if group_type == 2 else parts[0][: sum(sizes)].split(sizes))]
        return (
            [y.view(*each.shape[:-1], y.shape[-1]) for y, each in zip(parts, a, strict=True)]
            if len(a) == len(parts)
            else parts
        )

    def as_one(results: Any) -> Any:
        parts = [results] if isinstance(results, Tensor) else results
        if group_type == 2:
            return read(parts[0] if split_item in (2, 3) else torch.stack(parts), written)
        return read(torch.cat([each.flatten(0, -2) for each in parts]), written)

    return Lowering(tuple(calls), Stored(write, as_one))


npu_grouped_matmul.define("List", group_list="int[]?")


def _sizes(a: list[np.ndarray], group_list: Any, kind: int, groups: int) -> list[int]:
    """Each group's rows, or its share of k."""
    refuse_unless("group_list_type", kind, 0, 1, 2)
    if len(a) > 1 or group_list is None:
        if len(a) != groups:
            raise invalid(f"x has {len(a)} tensors for {groups} weights; to cut one tensor, give group_list")
        return [each.size // max(each.shape[-1], 1) for each in a]
    listed = as_array(group_list, "group_list")
    if listed.dtype != np.int64 or listed.ndim != (2 if kind == 2 else 1):
        raise invalid(f"group_list must be an int64 list, got {listed.dtype} of shape {listed.shape}")
    if kind == 2:
        used = listed[listed[:, 1] != 0]
        if (np.diff(used[:, 0], prepend=-1, append=groups) <= 0).any():
            raise invalid(f"cubesim models a group_list whose groups rise from 0 to below {groups}")
        listed = np.zeros(groups, np.int64)
        listed[used[:, 0]] = used[:, 1]
    sizes = listed if kind else np.diff(listed, prepend=0)
    if (sizes < 0).any():
        raise invalid("group_list must hold ends that do not decrease; for counts, pass group_list_type=1")
    return sizes.tolist()
