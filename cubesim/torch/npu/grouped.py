"""npu_grouped_matmul."""

from collections.abc import Iterator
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
    sizes = _sizes(a, group_list, group_list_type or 0, len(b[0]) if is_stacked else len(b))

    is_w4a8 = (format_of(a[0], "x"), format_of(b[0], "weight")) == (INT8, INT4)
    by_weight = {"b": b}
    b_scale = None if output == INT32 else scale or antiquant_scale  # int32 is the accumulators themselves
    lists = {"correction" if is_w4a8 else "bias": bias, "b_scale": b_scale, "b_offset": antiquant_offset}
    for name, tensors in lists.items():
        if tensors:
            if len(tensors) != len(b):
                raise invalid(f"each list must be as long as weight, {len(b)}, but {name}'s has {len(tensors)} tensors")
            by_weight[name] = [scale_or_words(each, name) for each in tensors]
    rows = [each.reshape(-1, each.shape[-1]) for each in a]
    a_scale = torch.cat(per_token_scale) if per_token_scale else None
    is_mx = is_microscaled(scale[0] if scale else None, scale_dtype)
    if is_mx and (group_type == 2 or not is_stacked):
        raise invalid("cubesim models microscaled groups of rows, with one weight tensor")

    written = written_format(output, by_weight["b_scale"][0] if b_scale else None)
    options: dict[str, Any] = {"axis": "k" if group_type == 2 else "m", "counts": True, "out_dtype": written}
    options |= {"cube_math_type": settings.matmul, "chip": settings.chip}
    products = _products(rows, a_scale, sizes, by_weight, is_stacked)
    calls = (OperatorCall(grouped_matmul, (), _with_scales(each, is_mx) | options) for each in products)

    def write(*results: Any) -> list[Tensor]:
        parts = list(map(stored_as(output, written), results))
        if split_item in (2, 3):
            return [torch.cat(parts)] if len(parts) > 1 else parts
        if len(parts) == 1:
            parts = [each.clone() for each in (parts[0] if group_type == 2 else parts[0][: sum(sizes)].split(sizes))]
        if len(a) != len(parts):
            return parts
        return [y.view(*each.shape[:-1], y.shape[-1]) for y, each in zip(parts, a, strict=True)]

    def as_one(results: Any) -> Any:
        parts = [results] if isinstance(results, Tensor) else results
        if group_type == 2:
            return read(parts[0] if split_item in (2, 3) else torch.stack(parts), written)
        return read(torch.cat([each.flatten(0, -2) for each in parts]), written)

    return Lowering(tuple(calls), Stored(write, as_one))


npu_grouped_matmul.define("List", group_list="int[]?")


def _products(
    rows: list[np.ndarray], a_scale: Any, sizes: list[int], by_weight: dict[str, list[np.ndarray]], is_stacked: bool
) -> Iterator[dict[str, Any]]:
    """The operands of one `grouped_matmul`, or of one for each group if the weights' shapes differ."""
    if is_stacked or len({each.shape for each in by_weight["b"]}) == 1:
        stacked = {name: arrays[0] if is_stacked else np.stack(arrays) for name, arrays in by_weight.items()}
        a = rows[0] if len(rows) == 1 else np.concatenate(rows)
        yield {"a": a, "a_scale": a_scale, "group_ends": sizes, **stacked}
        return
    for at, (start, stop) in enumerate(pairwise([0, *accumulate(sizes)])):
        a = rows[at] if len(rows) > 1 else rows[0][start:stop]
        own = {name: arrays[at][None] for name, arrays in by_weight.items()}
        yield {"a": a, "a_scale": None if a_scale is None else a_scale[start:stop], "group_ends": [sizes[at]], **own}


def _with_scales(operands: dict[str, Any], is_mx: bool) -> dict[str, Any]:
    """The vendor leaves it to the scales' type and shape to say how they apply along k."""
    a, b, b_scale = operands["a"], operands["b"], operands.get("b_scale")
    if is_mx:
        pair = {"a": microscaled(a, operands["a_scale"], -1), "b": microscaled(b, b_scale, -2)}
        return operands | pair | {"a_scale": None, "b_scale": None}
    if b_scale is not None and b_scale.ndim == 3 and b_scale.shape[1] > 1:
        return operands | {"group_size": a.shape[1] // b_scale.shape[1]}
    return operands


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
