"""A linear layer on contiguous tensors, bound once to the engine's product for its shapes.

A decoding step has hundreds of them, and making arrays of the tensors would take as long as the smaller products do.
Nothing of the tensors is kept but their shapes and dtypes.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cubesim.engine.arithmetic import REFERENCE, Recipe
from cubesim.engine.dense import product_for
from cubesim.engine.product import Product
from cubesim.errors import CubeSimError
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import FLOAT64, Format, get_format
from cubesim.hardware.chip import Chip
from cubesim.ops.matmul.dense import Options, plan_linear
from cubesim.ops.matmul.product import PlannedProduct, Shape
from cubesim.ops.precision import CubeMathType, as_start
from cubesim.torch.settings import Settings


class BoundLinear:
    def __init__(self, planned: PlannedProduct, has_bias: bool) -> None:
        self.plan, self._planned, self._has_bias = planned.plan, planned, has_bias
        self._rows = math.prod(self.plan.shape[:-1])
        self._simulated = self._product(planned.recipe, self._rows, self.plan.format)
        self._references: dict[int, Product] = {}

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._run(self._simulated, self._planned.recipe, x, weight, bias, x.new_empty(self.plan.shape))

    def references(self, inputs: list[Tensor], weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        """The float64 results for several float64 inputs, from one pass over the weights."""
        count = len(inputs)
        if count not in self._references:
            self._references[count] = self._product(REFERENCE, count * self._rows, FLOAT64)
        x = torch.stack(inputs).contiguous()
        results = self._run(self._references[count], REFERENCE, x, weight, bias, x.new_empty((count, *self.plan.shape)))
        return [each.clone() for each in results.unbind()]

    def _run(
        self, product: Product, recipe: Recipe, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor
    ) -> Tensor:
        start = None if bias is None else as_start(as_array(bias, "bias"), self._planned.start_steps, recipe)
        addresses: Any = x.data_ptr(), weight.data_ptr(), start, out.data_ptr()
        product.run(*addresses)
        return out

    def _product(self, recipe: Recipe, rows: int, format: Format) -> Product:
        """For input and output of this format."""
        k, n, size = self.plan.depth, self.plan.shape[-1], self.plan.format.dtype.itemsize
        weights = (k, n), (size, k * size), self.plan.format.dtype
        start = _matrix(1, n, recipe.arithmetic.accumulator_format.dtype) if self._has_bias else None
        return product_for(recipe, _matrix(rows, k, format.dtype), weights, start, _matrix(rows, n, format.dtype))


def bind_linear(settings: Settings, x: Tensor, weight: Tensor, bias: Tensor | None) -> BoundLinear | None:
    """For contiguous tensors of one float type. None unless the layer is one valid pass of the cube."""
    if not x.data_ptr() or not weight.data_ptr() or x.is_neg() or weight.is_neg():
        return None
    return _bind(settings.chip, settings.matmul, x.shape, weight.shape, x.dtype, bias is not None)


@lru_cache(maxsize=512)
def _bind(
    chip: Chip, math_type: CubeMathType, x: Shape, weight: Shape, dtype: torch.dtype, has_bias: bool
) -> BoundLinear | None:
    own, x, weight = get_format(dtype).dtype, tuple(x), tuple(weight)
    try:
        bias = (weight[:1], own) if has_bias else None
        planned = plan_linear((x, own), (weight, own), bias, Options(math_type, chip, None, None))
        is_one_pass = planned.plan.kind is not None and planned.regions is None and all(x + weight)
        return BoundLinear(planned, has_bias) if is_one_pass else None
    except CubeSimError:
        return None


def _matrix(rows: int, columns: int, dtype: np.dtype) -> tuple[Any, ...]:
    return (rows, columns), (columns * dtype.itemsize, dtype.itemsize), dtype
