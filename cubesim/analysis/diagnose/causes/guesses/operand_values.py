"""Guesses that the right elements were read, but taken for other values."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.guess import Buffer, Guess, buffers_of, operands, with_all
from cubesim.formats.arrays import bits_of, format_of
from cubesim.formats.catalog import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, Format, Rounding
from cubesim.formats.convert import cast, convert
from cubesim.formats.rounding import Conversion
from cubesim.ops.invocation import Invocation
from cubesim.ops.vector.casts import LOOKALIKES

NARROWINGS = {
    "rounded to float16": Conversion(FLOAT16),
    "rounded to bfloat16": Conversion(BFLOAT16),
    "truncated to bfloat16": Conversion(BFLOAT16, Rounding.TRUNCATE),
    "truncated to float16": Conversion(FLOAT16, Rounding.TRUNCATE),
}


def _format(buffer: Buffer) -> Format:
    return format_of(buffer.array, buffer.name)


def _each_and_all(buffers: list[Buffer]) -> Iterator[tuple[str, tuple[Buffer, ...]]]:
    together = [tuple(buffers)] if len(buffers) > 1 else []
    for chosen in (*together, *((each,) for each in buffers)):
        yield " and ".join(each.name for each in chosen), chosen


def narrowed(step: Conversion, x: np.ndarray) -> np.ndarray:
    format = format_of(x, "an operand")
    return convert(x, step, Conversion(format), to=format)


def _flushed(x: np.ndarray) -> np.ndarray:
    return narrowed(Conversion(format_of(x, "an operand"), flush=True), x)


def precisions(invocation: Invocation) -> Iterator[Guess]:
    floats = [
        each
        for each in operands(invocation)
        if each.is_float and 16 <= _format(each).bits <= 32 and each.name not in invocation.call.roles.scales
    ]
    for names, chosen in _each_and_all(floats):
        formats = set(map(_format, chosen))
        flush = Conversion(min(formats, key=lambda format: format.bits), flush=True)
        for words, step in (*NARROWINGS.items(), ("flushed to zero where subnormal", flush)):
            if step.flush or (formats != {step.format} and (step.rounding is Rounding.EVEN or FLOAT32 in formats)):
                yield Guess(
                    Cause.OPERAND_PRECISION,
                    f"The values of {names} were {words}",
                    partial(with_all, chosen, narrowed, step),
                )
    for names, chosen in _each_and_all(floats) if invocation.plan.kind else ():
        for format in (E4M3, E5M2):
            changes = partial(with_all, chosen, narrowed, Conversion(format, saturate=True))
            yield Guess(Cause.OPERAND_PRECISION, f"The values of {names} were rounded to {format}", changes)
    for names, chosen in _each_and_all(
        [each for each in operands(invocation) if each.is_float and _format(each).bits <= 8]
    ):
        explanation = f"The values of {names} were flushed to zero where subnormal"
        yield Guess(Cause.OPERAND_PRECISION, explanation, partial(with_all, chosen, _flushed))
    if wide := tuple(each for each in floats if _format(each) == FLOAT32):
        sums = invocation.plan.depth > 1 and not invocation.call.roles.factors
        for format in (FLOAT16, BFLOAT16):
            changes = partial(with_all, wide, lambda format, x: cast(x, format), format)
            yield Guess(
                Cause.NARROW_ACCUMULATOR if sums else Cause.OUTPUT_PRECISION,
                f"The operator ran in {format}",
                changes,
                keeps_form=False,
                second_choice=not sums,
            )


def encodings(invocation: Invocation) -> Iterator[Guess]:
    numbers = [each for each in operands(invocation) if each.array.dtype != bool]
    for buffer in (each for each in numbers if _format(each).is_integer and _format(each).signed):
        name, bits = buffer.name, _format(buffer).bits
        zeros = partial(buffer.with_elements, np.zeros_like)
        negatives = partial(buffer.with_elements, _sign_bits)
        yield Guess(
            Cause.UNSIGNED_OPERAND, f"Operand {name} was read as unsigned", negatives, baseline=zeros, weight=2**bits
        )
        explanation = f"The sign bits of {name} were flipped, as if it were stored with an offset of {2 ** (bits - 1)}"
        yield buffer.guess(Cause.UNSIGNED_OPERAND, explanation, _sign_flipped)
        ones = partial(buffer.with_elements, np.ones_like)
        for offset in (2 ** (bits - 1), -(2 ** (bits - 1)), 1, -1):
            cause = Cause.UNSIGNED_OPERAND if offset > 1 else Cause.WRONG_ZERO_POINT
            yield Guess(cause, f"Operand {name} was read with {offset} added", ones, baseline=zeros, weight=offset)
    if len(integers := [each for each in numbers if _format(each).bits == 4 and _format(each).is_integer]) == 2:
        changes = partial(with_all, tuple(integers), lambda x: (bits_of(x) & 15).view(np.int8))
        yield Guess(Cause.UNSIGNED_OPERAND, "Both operands were read as unsigned", changes, keeps_form=False)
    small = (*invocation.call.roles.addends, *invocation.call.roles.scales)
    for buffer in (
        each for each in buffers_of(invocation) if each.name in small and _format(each) in (FLOAT16, BFLOAT16)
    ):
        half = LOOKALIKES[_format(buffer)]
        yield buffer.guess(Cause.OPERAND_FORMAT, f"The bits of {buffer.name} were read as {half}", _taken_for, half)
    for format in dict.fromkeys(map(_format, numbers)):
        if other := LOOKALIKES.get(format):
            for names, chosen in _each_and_all([each for each in numbers if _format(each) == format]):
                # The cube mixes few formats, so a lone operand keeps its own, as far as that holds the values.
                change = (lambda other, x: x.view(other.dtype)) if len(chosen) > 1 or format.bits == 8 else _taken_for
                yield Guess(
                    Cause.OPERAND_FORMAT,
                    f"The bits of {names} were read as {other}",
                    partial(with_all, chosen, change, other),
                    keeps_form=False,
                )


def _sign_bits(x: np.ndarray) -> np.ndarray:
    return (bits_of(x) >> (format_of(x, "an operand").bits - 1) & 1).view(x.dtype)


def _sign_flipped(x: np.ndarray) -> np.ndarray:
    return (bits_of(x) ^ 1 << (format_of(x, "an operand").bits - 1)).view(x.dtype)


def _taken_for(other: Format, x: np.ndarray) -> np.ndarray:
    return cast(x.view(other.dtype), x.dtype)


def exchanges(invocation: Invocation) -> Iterator[Guess]:
    plain = [each for each in buffers_of(invocation) if isinstance(each.argument, np.ndarray)]
    for each in (each for each in plain if each.is_float and len(plain) > 1 and not invocation.call.roles.factors):
        yield each.guess(Cause.WRONG_FORMULA, f"Operand {each.name} had the wrong sign", _sign_flipped)
        yield each.guess(
            Cause.STALE_BUFFER, f"Operand {each.name} was read as zeros, as if before it was loaded", np.zeros_like
        )
    for each in (each for each in plain if each.array.shape == invocation.plan.shape and each.is_float):
        explanation = f"Operand {each.name} was passed on unchanged"
        yield Guess(Cause.MISSING_STEP, explanation, run=partial(np.asarray, each.array))
    for first, second in combinations(plain, 2):
        x, y = first.array, second.array
        if (x.shape, x.dtype) == (y.shape, y.dtype):
            yield Guess(
                Cause.SWAPPED_OPERANDS,
                f"The operands {first.name} and {second.name} were exchanged",
                partial(dict, {first.name: y, second.name: x}),
            )
            for lost, used in ((first, second), (second, first)):
                yield Guess(
                    Cause.SWAPPED_OPERANDS,
                    f"Operand {used.name} was read in place of {lost.name}",
                    partial(dict, {lost.name: used.array}),
                )
