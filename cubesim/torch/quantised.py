"""Linear layers with quantised operands."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from cubesim import vector
from cubesim.errors import invalid
from cubesim.formats.arrays import as_array
from cubesim.formats.blocks import in_blocks
from cubesim.formats.catalog import FLOAT16, Format
from cubesim.formats.convert import cast
from cubesim.formats.mx import BLOCK_SIZE, MXArray, prepare_mx_quantize
from cubesim.hardware.chip import INTEGER_KINDS, Chip
from cubesim.ops.matmul.dense import matmul
from cubesim.ops.matmul.mx import mx_matmul
from cubesim.ops.quant.matmul import quant_matmul
from cubesim.ops.vector.dynamic_quant import dynamic_quant
from cubesim.torch.settings import Quantisation, Settings
from cubesim.torch.table import Lowering, one_call
from cubesim.torch.tensors import is_dense

T = TypeVar("T")

_FEW_ROWS = 16


class WeightCache:
    """What was made from a weight, until its memory is written to or freed."""

    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[UntypedStorage, dict[Hashable, Any]] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._by_storage)

    def get(self, weight: Tensor, purpose: Hashable, make: Callable[[], T]) -> T:
        made = self._by_storage.setdefault(weight.untyped_storage(), {})
        key = (purpose, weight.dtype, weight.storage_offset(), weight.shape, weight.stride())
        if key not in made:
            made[key] = make()
        return made[key]

    def forget(self, written: list[Tensor]) -> None:
        for x in filter(is_dense, written):
            self._by_storage.pop(x.untyped_storage(), None)


def quantised_linear(
    settings: Settings, cache: WeightCache, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Lowering:
    """`x @ weight.T + bias` by the settings' scheme."""
    how, chip, dtype = settings.quantisation, settings.chip, x.dtype
    assert how is not None
    (n, k), batch = weight.shape, x.shape[:-1]
    if x.shape[-1] != k:
        raise invalid(f"shapes {tuple(x.shape)} and {tuple(weight.shape)}")
    weight_only = how.scheme.endswith("a16")
    rows = as_array(x.half() if weight_only and dtype == torch.float32 else x, "x").reshape(batch.numel(), k)

    def quantised() -> tuple[Any, Any]:
        return cache.get(weight, how.scheme, lambda: _quantised_weight(how, chip, as_array(weight, "weight")))

    def finish(y: Tensor) -> Tensor:
        return (y if y.dtype is dtype else y.to(dtype)).resize_(*batch, n)

    def stock(a: np.ndarray, weights: tuple[Any, Any], **keywords: Any) -> Lowering:
        b, b_scale = weights
        return one_call(quant_matmul, a, b, bias, finish=finish, b_scale=b_scale, kernel="stock", chip=chip, **keywords)

    def for_few_rows() -> Any:
        """The general kernel rebuilds the same 16-bit weights in every call, which is then most of its time."""
        if stock(rows, quantised(), group_size=size).prepare()[0].plan.kind in INTEGER_KINDS:
            return quantised()
        return cache.get(weight, "rebuilt", lambda: _rebuilt(*quantised(), size, chip))

    if how.mx_formats:
        a = _in_mx(rows, how.mx_formats[0], how.mx_scale_alg)
        return one_call(mx_matmul, a, quantised()[0], bias, finish=finish, chip=chip, out_dtype=dtype)
    if not weight_only:
        codes, a_scale = dynamic_quant.prepare(rows, chip=chip).run()
        return stock(codes, quantised(), a_scale=a_scale, out_dtype=dtype)
    size = _group_size(how, k)
    weights = quantised() if len(rows) > _FEW_ROWS else cache.get(weight, len(rows), for_few_rows)
    if isinstance(weights, tuple):
        return stock(rows, weights, group_size=size)
    return one_call(matmul, rows, weights, bias, finish=finish, chip=chip, schedule="plain")


def _rebuilt(codes: np.ndarray, scales: np.ndarray, group_size: int | None, chip: Chip) -> np.ndarray:
    each = scales.repeat(group_size, 0)[: len(codes)] if group_size else scales
    return vector.mul(codes, each, chip=chip, out_dtype=scales.dtype)


def _quantised_weight(how: Quantisation, chip: Chip, weight: np.ndarray) -> tuple[Any, np.ndarray | None]:
    """As [k, n]. Integer codes are symmetric and rounded to nearest, with scales [n] or [groups, n] beside them."""
    if how.mx_formats:
        return _in_mx(weight, how.mx_formats[1], how.mx_scale_alg).mT, None
    n, k = weight.shape
    size, dtype = _group_size(how, k), "int4" if how.scheme == "w4a16" else "int8"
    codes, scales = dynamic_quant(in_blocks(weight, size) if size else weight, dtype, chip=chip)
    if how.scheme.endswith("a16"):  # as the kernel would round them in every call
        scales = cast(scales, FLOAT16 if weight.dtype == np.float32 else weight.dtype)
    return codes.reshape(n, -1)[:, :k].T, scales.T


def _group_size(how: Quantisation, k: int) -> int | None:
    return how.group_size if how.group_size and how.group_size < k else None


def _in_mx(rows: np.ndarray, format: Format, scale_alg: int) -> MXArray:
    # The quantiser refuses some short or odd K. Zeros change neither a scale nor a sum.
    padding = -rows.shape[1] % BLOCK_SIZE if rows.shape[1] else BLOCK_SIZE
    padded = np.pad(rows, ((0, 0), (0, padding))) if padding else rows
    _, run = prepare_mx_quantize(padded, format, -1, BLOCK_SIZE, scale_alg, "even", dst_type_max=0, max_low_bound=0)
    return run()
