"""The routes by which the device computes `beta * c + alpha * product`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from cubesim.engine.schedules import Plain
from cubesim.engine.vector_math import VectorUnit, apply, vector_unit
from cubesim.formats.arguments import check_broadcasts_to
from cubesim.formats.arrays import allocate, format_of
from cubesim.formats.blocks import ALL, Chunk, chunks, part
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format
from cubesim.formats.convert import convert, widen
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.jit.values import F64, Value
from cubesim.ops.matmul.dense import Options, plan_matmul, prepare_matmul
from cubesim.ops.matmul.product import PlannedProduct, Shape, signature
from cubesim.ops.matmul.variants import k_orders, other_math_types
from cubesim.ops.plan import Call, Plan
from cubesim.ops.precision import HALVES, CubeMathType, Steps, launched, narrowing, promote
from cubesim.ops.products import Product
from cubesim.ops.traits import Arguments, Mistake, Roles, Route
from cubesim.ops.vector.call import rounded_number

_ROLES = Roles(factors=("a", "b"), addends=("c",), scales=("alpha", "beta"))
_EPSILON = 2.0**-23  # alpha and beta count as 0 or 1 within this

_AS_BIAS = "c starts the accumulators, as a bias."
_NO_PRODUCT = "alpha or K is 0, so the device only scales c."
_NO_C = "beta is 0, so c is not read."
_TWO_KERNELS = "The product is rounded to {} before the vector unit adds c."
_BATCH_SUM = Claim("sum over the batch", "ascending, in float32", Evidence.ASSUMED, "of the rounded products")


@dataclass
class ScaledSum:
    """One call of addmm or a batched form of it. Each of the device's routes is a method that returns its `Call`."""

    operator: str
    c: np.ndarray
    a: np.ndarray
    b: np.ndarray
    beta: np.ndarray
    alpha: np.ndarray
    options: Options
    sums_batch: bool = False

    def __post_init__(self) -> None:
        self.chip, self.plain = self.options.chip, self._planned(self.options.output)
        self.shape = self.plain.plan.shape[1:] if self.sums_batch else self.plain.plan.shape
        check_broadcasts_to(self.c.shape, "c", self.shape)
        self.output = self.plain.plan.format
        self.promoted = promote(format_of(self.a, "a"), format_of(self.b, "b"))
        self.c_format = launched(format_of(self.c, "c"))
        self.beta32, self.alpha32 = (rounded_number(x.tobytes(), FLOAT32) for x in (self.beta, self.alpha))
        self.reads_c = not _near(self.beta32, 0)

    def has_no_product(self) -> bool:
        return 0 in (self.a.shape[-1], *self.a.shape[:-2]) or _near(self.alpha32, 0)

    def c_can_be_bias(self) -> bool:
        n, to_float32 = self.shape[-1], self.promoted in HALVES and self.output == FLOAT32
        return (
            _near(self.alpha32, 1)
            and _near(self.beta32, 1)
            and self.c.shape in ((n,), (1, n))
            and (self.chip.matmul.addmm_bias_with_float32_output or not to_float32)
            and (format_of(self.a, "a"), self.c_format) != (BFLOAT16, FLOAT16)
        )

    def only_c(self) -> Call:
        own = self.c_format
        steps = narrowing(FLOAT32, own, self.chip) + narrowing(own, self.output, self.chip)
        plan = Plan(
            self.operator, self.chip, self.shape, self.output, self._c_steps(), steps, roundings=1, notes=(_NO_PRODUCT,)
        )
        run = partial(self._scaled, self.c, self.beta32, own, self.output, self.shape)
        return Call(plan, run, self.reference, roles=_ROLES)

    def with_bias(self) -> Call:
        a, b = (self.a[0], self.b[0]) if self.sums_batch else (self.a, self.b)
        product = prepare_matmul(a, b, self.c, self.options)
        return self._call(self._plan(product.plan, _AS_BIAS), product.run, product.accumulators)

    def on_vector_unit(self, float32_product: bool) -> Call:
        """One kernel writes the product, of 16-bit operands perhaps in float32, and others scale it and add c."""
        math_type, own = self.options.math_type, self.c_format
        written = FLOAT16 if self.promoted == FLOAT32 and math_type == CubeMathType.USE_FP16 else self.promoted
        if self.promoted in HALVES and (self.output == FLOAT32 or math_type == CubeMathType.USE_FP32_ADD):
            own = written = FLOAT32
        elif self.promoted in HALVES and float32_product:
            written = FLOAT32
        reads_c, scales_product = self.reads_c, not _near(self.alpha32, 1)
        working = promote(own, written) if reads_c else written
        planned, last_steps = self._planned(written), narrowing(working, self.output, self.chip)
        product_plan, unit = planned.plan, vector_unit(self.chip, working)

        def run() -> np.ndarray:
            out = allocate(self.shape, self.output)
            # A schedule, and the route that K = 1 takes, depend on the whole shape.
            in_chunks = planned.regions is None and self.a.shape[-1] > 1
            options = self.options._replace(output=written, schedule=Plain() if in_chunks else self.options.schedule)
            for chunk in chunks(self.shape, len(self.shape) - 2) if in_chunks else [(ALL,) * len(self.shape)]:
                product = self._product(chunk, options)
                if not reads_c:
                    apply(_times, unit, [product, self.alpha32], out[chunk], last_steps)
                    continue
                start = part(self.c, chunk)
                start = start if self.beta32 == 1 else self._scaled(start, self.beta32, own, own, start.shape)
                operands = [start, product, self.alpha32] if scales_product else [start, product]
                apply(_sum, unit, operands, out[chunk], last_steps)
            return out

        claims, sum_steps = [*product_plan.claims], narrowing(FLOAT32, working, self.chip) if reads_c else ()
        if self.sums_batch:
            claims.append(_BATCH_SUM)
        if reads_c and scales_product:
            claims.append(Claim("c + alpha * product", "fused" if unit.fused else "unfused", Evidence.ASSUMED))
        plan = replace(
            self._plan(product_plan, _TWO_KERNELS.format(written) if reads_c else _NO_C),
            format=self.output,
            output_steps=product_plan.output_steps + sum_steps + last_steps,
            roundings=product_plan.roundings + 1,
            claims=tuple(claims),
        )
        return self._call(plan, run, None)

    def reference(self) -> np.ndarray:
        a, b = self._matrices() if self.sums_batch else (self.a, self.b)
        total = prepare_matmul(a, b, None, self.options).reference() if self.alpha else np.zeros(self.shape)
        with np.errstate(all="ignore"):
            for chunk in chunks(self.shape):
                total[chunk] *= self.alpha
                if self.beta:
                    total[chunk] += self.beta * widen(part(self.c, chunk))
        return total

    def _matrices(self) -> tuple[np.ndarray, np.ndarray]:
        """The batches side by side along K, so that their products' sum is one product."""
        (count, m, k), n = self.a.shape, self.b.shape[-1]
        return self.a.swapaxes(0, 1).reshape(m, count * k), self.b.reshape(count * k, n)

    def _planned(self, output: Format | None) -> PlannedProduct:
        return plan_matmul(signature(self.a), signature(self.b), None, self.options._replace(output=output))

    def _product(self, chunk: Chunk, options: Options) -> np.ndarray:
        *batch, rows, columns = chunk
        a, b = part(self.a, (*batch, rows, ALL)), part(self.b, (*batch, ALL, columns))
        if not self.sums_batch:
            return prepare_matmul(a, b, None, options).run()
        unit, total = vector_unit(self.chip), np.zeros((a.shape[1], b.shape[2]), np.float32)
        if options.schedule == Plain():  # so only one product at a time need exist
            products: Iterable[np.ndarray] = (
                prepare_matmul(*pair, None, options).run() for pair in zip(a, b, strict=True)
            )
        else:
            products = prepare_matmul(a, b, None, options).run()
        for product in products:
            apply(VectorUnit.add, unit, [total, product], total)
        written = options.output or self.output
        return convert(total, *narrowing(FLOAT32, written, self.chip), to=written)

    def _scaled(self, x: np.ndarray, factor: np.ndarray, working: Format, format: Format, shape: Shape) -> np.ndarray:
        steps = narrowing(working, format, self.chip)
        return apply(_times, vector_unit(self.chip, working), [x, factor], allocate(shape, format), steps)

    def _c_steps(self) -> dict[str, Steps]:
        return {"c": narrowing(format_of(self.c, "c"), self.c_format, self.chip)}

    def _plan(self, product: Plan, note: str) -> Plan:
        steps = {name: product.operand_steps[name] for name in "ab"} | self._c_steps()
        depth = product.depth * (len(self.a) if self.sums_batch else 1)
        notes = (note, *product.notes)
        return replace(product, operator=self.operator, shape=self.shape, operand_steps=steps, depth=depth, notes=notes)

    def _call(self, plan: Plan, run: Callable[[], Any], accumulators: Callable[[], Any] | None) -> Call:
        return Call(plan, run, self.reference, accumulators, _ROLES, self._routes, _mistakes, products=self._products)

    def _products(self) -> Iterator[Product]:
        a, b = self._matrices() if self.sums_batch else (self.a, self.b)
        return self.plain.products(a, b, self.c, alpha=float(self.alpha), beta=float(self.beta))

    def _routes(self, plan: Plan, arguments: Arguments) -> Iterator[Route]:
        if self.promoted in HALVES:
            for name, in_float32 in (
                (f"the product rounded to {self.promoted}", False),
                ("the product in float32", True),
            ):
                other = self.on_vector_unit(in_float32)
                if other.plan != plan:
                    yield Route(name, run=other.run)
        yield from k_orders(plan, arguments)


def _mistakes(plan: Plan, arguments: Arguments) -> Iterator[Mistake]:
    yield from other_math_types(plan, arguments)
    if arguments["alpha"] != arguments["beta"]:
        exchanged = {"alpha": arguments["beta"], "beta": arguments["alpha"]}
        yield Mistake("wrong_attribute", "The factors alpha and beta were exchanged", exchanged)


def _near(value: np.ndarray, target: float) -> bool:
    return abs(float(value) - target) <= _EPSILON


def _times(unit: VectorUnit, x: Value, factor: Value) -> Value:
    """The factor is float32 whatever the unit's format is, so only float64 holds the product."""
    return unit.round(x.to(F64) * factor.to(F64))


def _sum(unit: VectorUnit, start: Value, product: Value, alpha: Value | None = None) -> Value:
    if alpha is None:
        return unit.add(start, product)
    return unit.mul_add(product, alpha, start) if unit.fused else unit.add(start, _times(unit, product, alpha))
