"""RmsNorm, AddRmsNorm and LayerNorm, step by step as the vendor's kernels compute them."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from cubesim.engine.rows import Extent, RowProgram, Slot
from cubesim.engine.vector_math import VectorUnit, vector_unit
from cubesim.errors import as_integer, invalid
from cubesim.formats.arrays import as_array
from cubesim.formats.catalog import BFLOAT16, FLOAT32, Format
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.plan import Call, Operator, Plan
from cubesim.ops.precision import narrowing
from cubesim.ops.traits import Roles
from cubesim.ops.vector.call import Operand, as_number, output_format, working_format
from cubesim.ops.vector.norm_formulas import Norm, norm_mistakes, norm_routes
from cubesim.ops.vector.rowwise import ChipSum, RowKernel, Rows, float32_plan

_PER_COLUMN = ("gamma", "beta")
_SHORT_ROW = 2000  # AddRmsNorm has another kernel for longer rows
_FIELDS = {
    "rms_norm": ("norms_refine_rsqrt",),
    "add_rms_norm": ("norms_refine_rsqrt", "add_rms_norm_rounds_early"),
    "layer_norm": ("norms_refine_rsqrt", "layer_norm_scales_exactly", "layer_norm_bfloat16_rounding"),
}


@Operator
def rms_norm(
    x: Any,
    gamma: Any = None,
    eps: float = 1e-6,
    *,
    axes: int | None = None,
    stats: bool = False,
    chip: ChipLike = "910b",
    out_dtype: Any = None,
) -> Call:
    """`x * rstd * gamma` with `rstd = 1 / sqrt(mean(x^2) + eps)`, in float32 with one cast, as aclnnRmsNorm does.

    The mean is over the last `axes` axes: by default gamma's, or else one. With `stats`, the result is `(y, rstd)`.
    """
    outputs = ("y", "rstd") if stats else ("y",)
    return _call("rms_norm", {"x": x, "gamma": gamma}, eps, axes, outputs, chip, out_dtype)


@Operator
def add_rms_norm(
    x1: Any, x2: Any, gamma: Any, eps: float = 1e-6, *, chip: ChipLike = "910b", out_dtype: Any = None
) -> Call:
    """`(y, rstd, x)`, the RmsNorm of `x = x1 + x2`, as aclnnAddRmsNorm computes it.

    It is not an add followed by `rms_norm`: the 910B casts to 16 bits before gamma, and the 950 takes x unrounded.
    """
    operands = {"x1": x1, "x2": x2, "gamma": gamma}
    return _call("add_rms_norm", operands, eps, None, ("y", "rstd", "x"), chip, out_dtype)


@Operator
def layer_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    eps: float = 1e-5,
    *,
    axes: int | None = None,
    stats: bool = False,
    chip: ChipLike = "910b",
    out_dtype: Any = None,
) -> Call:
    """`(x - mean) * rstd * gamma + beta`, in two float32 passes with one cast, as aclnnLayerNorm does.

    The statistics are over the last `axes` axes: by default gamma's or beta's, or else one. With `stats`, the result is
    `(y, mean, rstd)`.
    """
    outputs = ("y", "mean", "rstd") if stats else ("y",)
    return _call("layer_norm", {"x": x, "gamma": gamma, "beta": beta}, eps, axes, outputs, chip, out_dtype)


class _Planned(NamedTuple):
    plan: Plan
    kernel: RowKernel
    norm: Norm
    roles: Roles


def _call(
    name: str, operands: dict[str, Any], eps: Any, axes: Any, outputs: tuple[str, ...], chip: ChipLike, out_dtype: Any
) -> Call:
    inputs = {key: as_array(x, key) for key, x in operands.items() if x is not None or key not in _PER_COLUMN}
    plan, kernel, norm, roles = _plan(
        name,
        tuple([(key, x.shape, x.dtype) for key, x in inputs.items()]),
        eps if type(eps) is float else as_number(eps, "eps").item(),
        None if axes is None else as_integer(axes, "axes", 1),
        outputs,
        get_chip(chip),
        output_format(out_dtype),
    )
    run, reference = partial(kernel.run, *inputs.values()), partial(kernel.reference, norm, inputs)
    routes, mistakes = partial(norm_routes, norm, kernel, inputs), partial(norm_mistakes, norm, kernel, inputs)
    expression = partial(norm.expression, kernel.rows, inputs)
    return Call(plan, run, reference, None, roles, routes, mistakes, expression=expression)


@lru_cache(maxsize=512)
def _plan(
    name: str,
    signatures: tuple[Any, ...],
    eps: float,
    axes: int | None,
    outputs: tuple[str, ...],
    chip: Chip,
    output: Format | None,
) -> _Planned:
    if not 0 <= eps < math.inf:
        raise invalid(f"eps must be finite and at least 0, got {eps}")
    operands = {key: Operand(shape, dtype) for key, shape, dtype in signatures}
    rows, own = _rows(operands, axes), working_format(dict([next(iter(operands.items()))]))
    total = ChipSum.of(chip, f"{name}_sums", rows.length, own)
    claims = (total.claim, *map(chip.vector.claim, _FIELDS[name]))
    roundings = rows.length.bit_length() + 6
    plan = float32_plan(name, chip, operands, output, roundings=roundings, claims=claims, approximate=True)
    if name == "layer_norm" and plan.format == BFLOAT16:
        plan = replace(plan, output_steps=(chip.cast(BFLOAT16, chip.vector.layer_norm_bfloat16_rounding),))

    program = RowProgram(vector_unit(chip), rows.length)
    slots = {
        key: program.input(x.format(key), Extent.COLUMN if key in _PER_COLUMN else Extent.ELEMENT)
        for key, x in operands.items()
    }
    steps = _Steps(program, chip, total, eps, rows, own)
    results = getattr(steps, name)(**slots)
    program.output(results["y"], plan.format, plan.output_steps)
    for key in outputs[1:]:
        format = own if key == "x" else FLOAT32
        program.output(results[key], format, narrowing(FLOAT32, format, chip))
    roles = Roles(
        scales=("gamma",),
        addends=tuple([key for key in ("beta", "x2") if key in operands]),
        outputs=outputs if len(outputs) > 1 else (),
        approximate=2,
    )
    return _Planned(plan, RowKernel(rows, program), Norm(name == "layer_norm", eps, outputs), roles)


def _rows(operands: dict[str, Operand], axes: int | None) -> Rows:
    (first, x), *others = operands.items()
    count = axes or max([len(each.shape) for key, each in others if key in _PER_COLUMN] + [1])
    if count > len(x.shape):
        raise invalid(f"{first} has shape {x.shape}, but the norm is over its last {count} axes")
    for key, each in others:
        expected = x.shape[-count:] if key in _PER_COLUMN else x.shape
        if each.shape != expected:
            raise invalid(f"{key} must have shape {expected} to go with {first} {x.shape}, got {each.shape}")
    rows = Rows.along(x.shape, tuple(range(-count, 0)))
    if not rows.length:
        raise invalid(f"{first} has shape {x.shape}, so its rows are empty")
    return rows


class _Steps(NamedTuple):
    """Each kernel's instructions, which give its results by name."""

    program: RowProgram
    chip: Chip
    sum: ChipSum
    eps: float
    rows: Rows
    format: Format  # of x

    def rms_norm(self, x: Slot, gamma: Slot | None = None) -> dict[str, Slot]:
        p = self.program
        rstd = self._rstd(p.mul(self.sum(p, p.mul(x, x)), 1 / p.length))
        return {"y": self._affine(p.mul(x, rstd), gamma), "rstd": rstd}

    def add_rms_norm(self, x1: Slot, x2: Slot, gamma: Slot | None = None) -> dict[str, Slot]:
        p, narrow = self.program, narrowing(FLOAT32, self.format, self.chip)
        if not self.chip.vector.add_rms_norm_rounds_early:
            x = p.add(x1, x2)
            return {"x": x, **self.rms_norm(x, gamma)}
        shares_rows = math.prod(self.rows.others) > 2 * self.chip.cores  # there are twice as many vector cores
        unrounded = self.format == BFLOAT16 and p.length > _SHORT_ROW and shares_rows
        x = p.apply(VectorUnit.add, x1, x2, steps=() if unrounded else narrow)
        rstd = self._rstd(self.sum(p, p.mul(p.mul(x, x), 1 / p.length)))
        return {"y": self._affine(p.apply(VectorUnit.mul, x, rstd, steps=narrow), gamma), "rstd": rstd, "x": x}

    def layer_norm(self, x: Slot, gamma: Slot | None = None, beta: Slot | None = None) -> dict[str, Slot]:
        p = self.program
        mean = self._mean(x)
        centred = p.sub(x, mean)
        rstd = self._rstd(self._mean(p.mul(centred, centred)))
        return {"y": self._affine(p.mul(centred, rstd), gamma, beta), "mean": mean, "rstd": rstd}

    def _mean(self, terms: Slot) -> Slot:
        p = self.program
        if not self.chip.vector.layer_norm_scales_exactly:
            return self.sum(p, p.mul(terms, 1 / p.length))
        power = 1 << (p.length - 1).bit_length()
        return p.mul(self.sum(p, p.mul(terms, 1 / power)), power / p.length)

    def _rstd(self, variance: Slot) -> Slot:
        rsqrt = VectorUnit.refined_rsqrt if self.chip.vector.norms_refine_rsqrt else VectorUnit.rsqrt
        return self.program.apply(rsqrt, self.program.add(variance, self.eps))

    def _affine(self, x: Slot, gamma: Slot | None, beta: Slot | None = None) -> Slot:
        if gamma and beta:
            return self.program.apply(VectorUnit.mul_add, x, gamma, beta)
        return self.program.mul(x, gamma) if gamma else self.program.add(x, beta) if beta else x
