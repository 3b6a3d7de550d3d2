"""What the operators that run on the vector unit share: their operands, their output and their evidence."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cubesim.engine.vector_math import VectorUnit, on_codes
from cubesim.errors import invalid
from cubesim.formats.arrays import allocate, as_array, format_of, is_tensor
from cubesim.formats.blocks import chunks, part
from cubesim.formats.catalog import BFLOAT16, E8M0, FLOAT16, FLOAT32, FLOAT64, Format, get_format
from cubesim.formats.convert import allocate_like, convert, widen
from cubesim.formats.rounding import Conversion
from cubesim.hardware.chip import Chip
from cubesim.hardware.evidence import Claim, Evidence
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.jit.elementwise import prepare
from cubesim.jit.values import Value
from cubesim.ops.plan import Plan

WORKING_FORMATS = (FLOAT16, BFLOAT16, FLOAT32)
REFERENCE_ELEMENTS = 1 << 16  # in a chunk, so that a formula's float64 temporaries stay in the cache


class Operand(NamedTuple):
    """What planning needs of an array. Unlike the array, it can key a cache."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def format(self, name: str) -> Format:
        return get_format(self.dtype, f"the dtype of {name}")


def broadcast_shape(arrays: Mapping[str, Any]) -> tuple[int, ...]:
    shapes = {x.shape for x in arrays.values() if x.shape}
    if len(shapes) == 1:
        return shapes.pop()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = ", ".join(f"{name} {x.shape}" for name, x in arrays.items())
        raise invalid(f"the shapes do not broadcast: {listed}") from None


def as_number(value: Any, name: str) -> np.ndarray:
    """One real number, as a float64 array without axes."""
    if type(value) is float or (isinstance(value, int) and abs(value) < 2**1023):
        return np.array(float(value))
    x = as_array(value, name)
    if x.ndim or x.dtype.kind in "OSUc":
        raise invalid(f"{name} must be one real number, got {f'shape {x.shape}' if x.ndim else repr(value)}")
    return widen(x.view(np.uint8) if x.dtype == bool else x)


def allocate_for(shape: tuple[int, ...], format: Format, operands: Iterable[np.ndarray]) -> np.ndarray:
    """An output whose axes lie in memory like those of a full-sized operand, so that one pass streams both."""
    for x in operands:
        if x.shape == shape:
            return allocate_like(x, format)
    return allocate(shape, format)


class ElementwiseKernel:
    """A formula on inputs of fixed shapes and dtypes. A plan keeps one, so that a repeated small call costs little."""

    def __init__(
        self, formula: Callable[..., Value], settings: tuple[Any, ...], shape: tuple[int, ...], format: Format
    ):
        self.formula, self.settings, self.shape, self.format = formula, settings, shape, format
        self._latest: tuple[Any, Any] = None, None  # the inputs' strides, and the kernel for them

    @classmethod
    def of(
        cls, operation: Callable[..., Value], unit: VectorUnit, dtypes: Iterable[np.dtype], plan: Plan
    ) -> "ElementwiseKernel":
        """For an operation of the vector unit that gives the plan's output."""
        formats = (plan.format, *map(get_format, dtypes))
        return cls(on_codes, (operation, unit, plan.output_steps, formats), plan.shape, plan.format)

    def run(self, *inputs: np.ndarray) -> np.ndarray:
        strides = [x.strides for x in inputs]
        known_strides, kernel = self._latest
        if strides == known_strides:
            out = allocate(self.shape, self.format)
        else:
            out = allocate_for(self.shape, self.format, inputs)
            kernel = prepare(
                self.formula, self.settings, tuple([(x.shape, x.strides, x.itemsize) for x in (out, *inputs)])
            )
            if out.flags.c_contiguous:
                self._latest = strides, kernel
        kernel(out, *inputs)
        return out


def as_output(out: Any, name: str = "out") -> np.ndarray:
    """The caller's own memory, checked to be safe to write results into."""
    if not isinstance(out, np.ndarray) and not is_tensor(out):
        raise invalid(f"{name} must be an array or a tensor, got {type(out).__name__}")
    target = as_array(out, name)
    if isinstance(out, np.ndarray) and not out.dtype.isnative:
        raise invalid(f"{name} must be in native byte order, got {out.dtype.str}")
    if not target.flags.writeable:
        raise invalid(f"{name} is read-only")
    if target.size and any(n > 1 and not stride for n, stride in zip(target.shape, target.strides, strict=True)):
        raise invalid(f"{name} is a broadcast view, whose elements share memory; pass a copy")
    return target


def operand_steps(x: Any, name: str, format: Format = FLOAT32) -> tuple[Conversion, ...]:
    """The rounding, if any, that brings `x` into a working format."""
    own = format_of(x, name)
    exact = own == format or (format == FLOAT32 and own.bits < 32)
    return () if exact else (Conversion(format),)


def output_format(out_dtype: Any) -> Format | None:
    return None if out_dtype is None else get_format(out_dtype, "out_dtype")


@lru_cache(maxsize=1024)
def rounded_number(bits: bytes, *formats: Format) -> np.ndarray:
    """The float64 with these bits (which tell -0 from 0), rounded to each format in turn, as a shared float32."""
    return convert(np.frombuffer(bits).reshape(()), *map(Conversion, formats), to=FLOAT32)


def float_format(dtype: Any, default: Format) -> Format:
    format = default if dtype is None else get_format(dtype, "out_dtype")
    if format.is_integer or format == E8M0:
        raise invalid(f"out_dtype must be a signed float type, got {format}; cast converts to other types")
    return format


@lru_cache(maxsize=256)
def vector_claims(chip: Chip, *, multiply_add: bool = False, approximate: bool = False) -> tuple[Claim, ...]:
    """The evidence for vector arithmetic, with or without multiply-add and the approximated functions."""
    flushing = chip.claim("vector_flushes_subnormals")
    documented = flushing.evidence is Evidence.DOCUMENTED  # one accuracy table covers all of these
    claims = [
        Claim("vector add and multiply", "to nearest even, subnormals kept", flushing.evidence),
        chip.claim("saturate"),
    ]
    if multiply_add:
        claims.append(chip.claim("fused_multiply_add"))
    if approximate:
        note = "the device is documented to be within 1 ulp" if documented else "no error bound is published"
        claims += [Claim("exp, ln, sqrt and divide", "correctly rounded", Evidence.ASSUMED, note), flushing]
    return tuple(claims)


def vector_chip(chip: ChipLike) -> Chip:
    found = get_chip(chip)
    found.require_cube()
    return found


def working_format(arrays: Mapping[str, Any]) -> Format:
    """The arrays' common format if the vector unit computes in it, or else float32."""
    formats = {format_of(x, name) for name, x in arrays.items()}
    return formats.pop() if len(formats) == 1 and formats <= set(WORKING_FORMATS) else FLOAT32


def elementwise_reference(formula: Callable[..., Any], *operands: np.ndarray) -> np.ndarray:
    """An elementwise NumPy formula on widened operands, where Inf and NaN are results like any other."""
    out = allocate(np.broadcast_shapes(*[x.shape for x in operands]), FLOAT64)
    with np.errstate(all="ignore"):
        for chunk in chunks(out.shape, limit=REFERENCE_ELEMENTS):
            out[chunk] = formula(*[widen(part(x, chunk)) for x in operands])
    return out


def rounded_to(format: Format, x: np.ndarray) -> np.ndarray:
    """A rounding within a float64 formula."""
    return convert(np.asarray(x), Conversion(format), to=FLOAT64)
