"""Products of float matrices."""

import re
from collections.abc import Callable
from typing import Any

from cubesim import vector
from cubesim.aclnn.glue import call_of, then
from cubesim.aclnn.tensors import Out, Target, flag, tensor
from cubesim.errors import invalid
from cubesim.hardware.chip import Chip
from cubesim.ops.matmul.addmm import addmm as add_product
from cubesim.ops.matmul.dense import matmul
from cubesim.ops.plan import Call, Operator
from cubesim.ops.vector.call import as_output

_VECTOR, _MATRIX, _BATCH = range(1, 2), range(2, 3), range(3, 4)


def product(ranks: range) -> Callable[..., Call]:
    def prepare(chip: Chip, self: Any, mat2: Any, out: Out, cubeMathType: Any) -> Call:
        return _product(chip, tensor(self, "self", ranks), tensor(mat2, "mat2", ranks), out, cubeMathType)

    return prepare


def mv(chip: Chip, self: Any, vec: Any, out: Out, cubeMathType: Any) -> Call:
    return _product(chip, tensor(self, "self", _MATRIX), tensor(vec, "vec", _VECTOR), out, cubeMathType)


def _product(chip: Chip, a: Any, b: Any, out: Any, math_type: Any) -> Call:
    target = Target(out, "out")
    return target.receiving(call_of(matmul, a, b, cube_math_type=math_type, chip=chip, out_dtype=target.format))


def _sum(
    operator: Operator[...],
    chip: Chip,
    operands: tuple[Any, ...],
    beta: Any,
    alpha: Any,
    target: Target,
    math_type: Any,
) -> Call:
    options = {"beta": beta, "alpha": alpha, "cube_math_type": math_type, "chip": chip, "out_dtype": target.format}
    return call_of(operator, *operands, **options)


def addmm(chip: Chip, self: Any, mat1: Any, mat2: Any, beta: Any, alpha: Any, out: Out, cubeMathType: Any) -> Call:
    operands = tensor(self, "self", range(1, 3)), tensor(mat1, "mat1", _MATRIX), tensor(mat2, "mat2", _MATRIX)
    target = Target(out, "out")
    return target.receiving(_sum(add_product, chip, operands, beta, alpha, target, cubeMathType))


def inplace_addmm(chip: Chip, selfRef: Any, mat1: Any, mat2: Any, beta: Any, alpha: Any, cubeMathType: Any) -> Call:
    return addmm(chip, selfRef, mat1, mat2, beta, alpha, as_output(selfRef, "selfRef"), cubeMathType)


def batched_sum(operator: Operator[...]) -> Callable[..., Call]:
    def prepare(
        chip: Chip, self: Any, batch1: Any, batch2: Any, beta: Any, alpha: Any, out: Out, cubeMathType: Any
    ) -> Call:
        operands = tensor(self, "self", range(1, 4)), tensor(batch1, "batch1", _BATCH), tensor(batch2, "batch2", _BATCH)
        target = Target(out, "out")
        return target.receiving(_sum(operator, chip, operands, beta, alpha, target, cubeMathType))

    return prepare


def addmv(chip: Chip, self: Any, mat: Any, vec: Any, alpha: Any, beta: Any, out: Out, cubeMathType: Any) -> Call:
    c, a, b = tensor(self, "self", range(2)), tensor(mat, "mat", _MATRIX), tensor(vec, "vec", _VECTOR)
    target = Target(out, "out")
    call = _sum(add_product, chip, (c.reshape(-1, 1), a, b[:, None]), beta, alpha, target, cubeMathType)
    return target.receiving(then(call, lambda y: y[:, 0], a.shape[:1]))


def gemm(
    chip: Chip, A: Any, B: Any, C: Any, alpha: Any, beta: Any, transA: Any, transB: Any, out: Out, cubeMathType: Any
) -> Call:
    a, b, c, target = tensor(A, "A", _MATRIX), tensor(B, "B", _MATRIX), tensor(C, "C", range(1, 3)), Target(out, "out")
    a, b = a.T if flag(transA, "transA") else a, b.T if flag(transB, "transB") else b
    return target.receiving(_sum(add_product, chip, (c, a, b), beta, alpha, target, cubeMathType))


def einsum(chip: Chip, tensors: Any, equation: Any, output: Out) -> Call:
    """The vendor has two equations, in any letters."""
    if not isinstance(tensors, list | tuple) or len(tensors) != 2:
        raise invalid("tensors must be a list of two tensors")
    target, letters = Target(output, "output"), str(equation).replace(" ", "")
    if re.fullmatch(r"(\w),(?!\1)(\w)->\1\2", letters):
        a, b = (tensor(x, "each of tensors", _VECTOR) for x in tensors)
        return target.receiving(call_of(vector.mul, a[:, None], b, chip=chip, out_dtype=target.format))
    match = re.fullmatch(r"(\w{3})(\w),\1(\w)\2->\1\3", letters)
    if not match or len(set("".join(match.groups()))) < 5:
        raise invalid(f"equation must be 'a,b->ab' or 'abcd,abced->abce', got {equation!r:.40}")
    a, b = tensor(tensors[0], "tensors[0]", range(4, 5)), tensor(tensors[1], "tensors[1]", range(5, 6))
    call = call_of(matmul, b, a[..., None], chip=chip, out_dtype=target.format)
    return target.receiving(then(call, lambda y: y[..., 0], call.plan.shape[:-1]))
