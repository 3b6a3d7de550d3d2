"""aclnnAddmm, aclnnBaddbmm and aclnnAddbmm."""

from typing import Any

import numpy as np

from cubesim.engine.dynamic_schedule import ScheduleLike
from cubesim.errors import invalid
from cubesim.formats.arrays import as_array, format_of
from cubesim.hardware.lookup import ChipLike
from cubesim.ops.matmul.dense import Options
from cubesim.ops.matmul.scaled_sum import ScaledSum
from cubesim.ops.plan import Call, Operator
from cubesim.ops.precision import WIDE_FLOATS, CubeMathType, require_format
from cubesim.ops.vector.call import as_number


@Operator
def addmm(
    c: Any,
    a: Any,
    b: Any,
    *,
    beta: float = 1,
    alpha: float = 1,
    cube_math_type: int | str = 0,
    chip: ChipLike = "910b",
    out_dtype: Any = None,
    schedule: ScheduleLike = None,
) -> Call:
    """`beta * c + alpha * (a @ b)` for matrices, as aclnnAddmm computes it. `c` broadcasts.

    With alpha and beta 1, a `c` of shape [n] or [1, n] starts the accumulators. Otherwise the product is rounded and
    the vector unit finishes; the plan's notes say which. The output has the dtype that `matmul(a, b)` has.
    """
    options = Options.parse(cube_math_type, chip, out_dtype, schedule)
    routes = ScaledSum("addmm", *_operands("addmm", 2, c, a, b, beta, alpha), options)
    if routes.has_no_product():
        return routes.only_c()
    if routes.c_can_be_bias():
        return routes.with_bias()
    return routes.on_vector_unit(routes.reads_c and options.math_type in options.chip.matmul.addmm_float32_product)


@Operator
def baddbmm(
    c: Any,
    a: Any,
    b: Any,
    *,
    beta: float = 1,
    alpha: float = 1,
    cube_math_type: int | str = 0,
    chip: ChipLike = "910b",
    out_dtype: Any = None,
    schedule: ScheduleLike = None,
) -> Call:
    """`beta * c + alpha * (a @ b)` for two batches of matrices, as aclnnBaddbmm computes it. `c` broadcasts."""
    options = Options.parse(cube_math_type, chip, out_dtype, schedule)
    routes = ScaledSum("baddbmm", *_operands("baddbmm", 3, c, a, b, beta, alpha), options)
    return routes.on_vector_unit(options.math_type in options.chip.matmul.baddbmm_float32_product)


@Operator
def addbmm(
    c: Any,
    a: Any,
    b: Any,
    *,
    beta: float = 1,
    alpha: float = 1,
    cube_math_type: int | str = 0,
    chip: ChipLike = "910b",
    out_dtype: Any = None,
    schedule: ScheduleLike = None,
) -> Call:
    """`beta * c + alpha * (a @ b).sum(0)`, as aclnnAddbmm computes it: each product is rounded before the sum."""
    options = Options.parse(cube_math_type, chip, out_dtype, schedule)
    if options.math_type == CubeMathType.USE_FP32_ADD:  # this operator has no such mode
        options = options._replace(math_type=CubeMathType.KEEP_DTYPE)
    routes = ScaledSum("addbmm", *_operands("addbmm", 3, c, a, b, beta, alpha), options, sums_batch=True)
    if routes.a.shape[0] != routes.b.shape[0]:
        raise invalid(f"a and b must hold equally many matrices, got shapes {routes.a.shape} and {routes.b.shape}")
    if routes.has_no_product():
        return routes.only_c()
    if len(routes.a) == 1 and routes.c_can_be_bias():
        return routes.with_bias()
    return routes.on_vector_unit(float32_product=False)


def _operands(
    operator: str, rank: int, c: Any, a: Any, b: Any, beta: Any, alpha: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    c, a, b = as_array(c, "c"), as_array(a, "a"), as_array(b, "b")
    for name, x in (("c", c), ("a", a), ("b", b)):
        require_format(name, format_of(x, name), WIDE_FLOATS, operator)
    if (a.ndim, b.ndim) != (rank, rank):
        wanted = "matrices (baddbmm takes batches)" if rank == 2 else "batches of matrices, with 3 axes"
        raise invalid(f"a and b must be {wanted}, got shapes {a.shape} and {b.shape}")
    return c, a, b, as_number(beta, "beta"), as_number(alpha, "alpha")
