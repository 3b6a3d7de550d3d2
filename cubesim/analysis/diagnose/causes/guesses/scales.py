"""Guesses about the small arguments: biases, scales and MX scales."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cubesim.analysis.diagnose.causes.catalog import Cause
from cubesim.analysis.diagnose.causes.guesses.addressing import taken
from cubesim.analysis.diagnose.causes.guesses.chunked import computed
from cubesim.analysis.diagnose.causes.guesses.guess import Buffer, Guess, buffers_of, with_all
from cubesim.analysis.diagnose.causes.guesses.operand_values import NARROWINGS, narrowed
from cubesim.analysis.diagnose.causes.mismatch import TILE_SIZES
from cubesim.formats.arrays import bits_of
from cubesim.formats.blocks import ceil_div
from cubesim.formats.catalog import BFLOAT16, FLOAT16, FLOAT32, Format, Rounding, with_fraction_bits
from cubesim.formats.convert import cast
from cubesim.formats.mx import MXArray
from cubesim.formats.rounding import Conversion
from cubesim.ops.invocation import Invocation
from cubesim.ops.traits import Arguments

_SCALE_ROUNDINGS = NARROWINGS | {
    "truncated to 19 bits, as Fixpipe's are": Conversion(with_fraction_bits(FLOAT32, 10), Rounding.TRUNCATE),
    "rounded down to a power of two": Conversion(with_fraction_bits(FLOAT32, 0), Rounding.TRUNCATE),
}
_MOST_COPIES = 8
_E8M0_ONE = 127


def _in_role(invocation: Invocation, names: tuple[str, ...]) -> Iterator[Buffer]:
    """Numbers and lists count as arrays."""
    for name in names:
        x = invocation.with_defaults.get(name)
        x = np.asarray(x, np.float32) if isinstance(x, int | float | list) else x
        if isinstance(x, np.ndarray | np.generic) and x.size:
            yield Buffer(name, np.asarray(x))


def whole_vectors(invocation: Invocation) -> Iterator[Guess]:
    """A bias or a scale that is missing, taken twice or rounded."""
    roles = invocation.call.roles
    for bias in _in_role(invocation, roles.addends):
        label = f"The addend {bias.name}"
        absent = bias.guess(Cause.MISSING_BIAS, f"{label} is missing", np.zeros_like)
        yield absent
        for copies in (*range(2, _MOST_COPIES + 1), -1):
            words = {-1: "subtracted", 2: "added twice"}.get(copies, f"added {copies} times")
            cause = Cause.DOUBLED_BIAS if copies > 0 else Cause.MISPLACED_BIAS
            if copies <= 2 or not invocation.call.products:  # otherwise the number is solved for
                yield replace(absent, cause=cause, explanation=f"{label} was {words}", baseline=dict, weight=1 - copies)
        if roles.factors and not roles.scales and bias.is_float and not roles.outputs:
            yield Guess(
                Cause.LATE_BIAS,
                f"{label} was added after the sum was rounded to {invocation.plan.format}",
                run=partial(_late, invocation, bias, absent),
            )
        if bias.array.dtype == np.float32:
            for words, step in list(NARROWINGS.items())[:2]:
                yield bias.guess(Cause.OPERAND_PRECISION, f"{label} was {words}", narrowed, step)
    for scale in (each for each in _in_role(invocation, roles.scales) if each.is_float and (each.array != 1).any()):
        label = f"The scale {scale.name}"
        yield scale.guess(Cause.MISSING_SCALE, f"{label} was not applied", np.ones_like)
        yield scale.guess(Cause.WRONG_SCALE, f"{label} was applied twice", computed, np.square)
        yield scale.guess(
            Cause.WRONG_SCALE, f"{label} divided where it should multiply, or the reverse", computed, np.reciprocal
        )
        for words, step in _SCALE_ROUNDINGS.items():
            yield scale.guess(Cause.ROUNDED_SCALE, f"{label} was {words}", narrowed, step)
    if len(floats := [each for each in _in_role(invocation, roles.scales) if each.is_float]) > 1:
        for words, step in _SCALE_ROUNDINGS.items():
            changes = partial(with_all, tuple(floats), narrowed, step)
            yield Guess(Cause.ROUNDED_SCALE, f"All the scales were {words}", changes, second_choice=True)


def other_widths(invocation: Invocation) -> Iterator[Guess]:
    """A bias or a scale of 16 bits was read as float32, or the reverse."""
    roles = invocation.call.roles
    for buffer in _in_role(invocation, (*roles.addends, *roles.scales)):
        x = buffer.array
        if buffer.is_float and x.size > 1 and x.itemsize in (2, 4):
            for format in (FLOAT32,) if x.itemsize == 2 else (FLOAT16, BFLOAT16):
                explanation = f"The bytes of {buffer.name} were read as {format}"
                yield buffer.guess(Cause.OPERAND_FORMAT, explanation, _read_as, format)


def _read_as(format: Format, x: np.ndarray) -> np.ndarray:
    """With zeros past its end."""
    memory = np.pad(bits_of(x).reshape(-1), (0, x.size))
    return cast(memory.view(format.dtype)[: x.size].reshape(x.shape), x.dtype)


def _late(invocation: Invocation, bias: Buffer, absent: Guess) -> np.ndarray:
    sums, values = absent.result(invocation), bias.array
    values = values.reshape(-1, *[1] * invocation.call.roles.image_rank) if values.ndim == 1 else values
    fits = values.ndim <= sums.ndim and all(
        own in (1, extent) for own, extent in zip(values.shape[::-1], sums.shape[::-1], strict=False)
    )
    return computed(np.add, sums, values) if fits else sums


def misplaced_vectors(invocation: Invocation) -> Iterator[Guess]:
    roles = invocation.call.roles
    for cause, names in ((Cause.MISPLACED_SCALE, roles.scales), (Cause.MISPLACED_BIAS, roles.addends)):
        for buffer in _in_role(invocation, names):
            x = buffer.array
            for axis in (axis for axis in range(x.ndim) if x.shape[axis] > 1):
                where = f" along its axis {axis}" if x.ndim > 1 else ""
                for words, indices in _misreadings(x.shape[axis], buffer.name):
                    yield buffer.guess(cause, f"{words}{where}", taken, axis, indices)
            if (
                x.ndim == 1
                and len(shape := invocation.plan.shape) > 1
                and x.size == shape[-1]
                and cause is Cause.MISPLACED_BIAS
                and not roles.outputs
            ):
                yield Guess(
                    cause,
                    f"The addend {buffer.name} was added by row instead of by column",
                    run=partial(_by_row, invocation, buffer),
                )


def misplaced_together(invocation: Invocation) -> Iterator[Guess]:
    """Scales share their addressing along axes of one length, such as that of K's groups."""
    vectors = tuple(_in_role(invocation, invocation.call.roles.scales))

    def changes(alike: list[tuple[Buffer, int]], indices: np.ndarray) -> Arguments:
        return {name: x for each, axis in alike for name, x in each.with_elements(taken, axis, indices).items()}

    for length in dict.fromkeys(extent for each in vectors for extent in each.array.shape if extent > 1):
        alike = [(each, each.array.shape.index(length)) for each in vectors if length in each.array.shape]
        for words, indices in _misreadings(length, " and ".join(each.name for each, _ in alike)) if alike[1:] else ():
            explanation = f"{words} along their axis of {length}"
            yield Guess(Cause.MISPLACED_SCALE, explanation, partial(changes, alike, indices))


def _by_row(invocation: Invocation, bias: Buffer) -> np.ndarray:
    call = invocation.changed(**bias.with_elements(np.zeros_like)).call
    sums = (call.accumulators or call.run)()
    return computed(np.add, sums, taken(0, np.arange(sums.shape[-2]), bias.array)[:, None])


def _misreadings(length: int, name: str) -> Iterator[tuple[str, np.ndarray]]:
    own = np.arange(length)
    yield f"The first value of {name} was used throughout", 0 * own
    yield f"The last value of {name} was used throughout", 0 * own + length - 1
    yield f"The value of {name} before the last was used for the last too", np.minimum(own, length - 2)
    for size in (size for size in (2, 4, 8, *TILE_SIZES) if size < length):
        yield f"Every tile of {size} took its values from {name}[0:{size}]", own % size
        yield f"Every tile of {size} took the first of its values of {name}", own // size * size
        yield (
            f"Every tile of {size} took the values of {name} of the tile before",
            np.where(own < size, own, own - size),
        )
    for shift in (1, -1):
        for indices in (own + shift, (own + shift) % length):
            yield f"The values of {name} were read one too {'late' if shift > 0 else 'early'}", indices
    yield f"The index into {name} ran at half speed", own // 2
    yield f"The index into {name} ran at double speed", own * 2


def mx_scales(invocation: Invocation) -> Iterator[Guess]:
    operands = {each.name: each.argument for each in buffers_of(invocation) if isinstance(each.argument, MXArray)}
    variants = {name: dict(_scale_variants(x)) for name, x in operands.items()}

    def changes(names: list[str], key: Any) -> dict[str, MXArray]:
        return {name: variants[name][key]() for name in names}

    for names in [*([name] for name in operands), *([list(operands)] if len(operands) > 1 else [])]:
        for key in (key for key in variants[names[0]] if all(key in variants[name] for name in names)):
            cause = Cause.MISSING_SCALE if key[0] == "not applied" else Cause.SHIFTED_MX_SCALES
            yield Guess(cause, f"The MX scales of {' and '.join(names)} were {key[0]}", partial(changes, names, key))


def stored_mx_scales(invocation: Invocation) -> Iterator[Guess]:
    """A quantiser computed the right scales, and put them in the wrong places."""
    if invocation.part and invocation.part.field == "scales":
        right = invocation.part.entry(replace(invocation, part=None).run())
        for (words, _), variant in _scale_variants(right):
            if words != "not applied":
                run = partial(lambda variant: variant().scales, variant)
                yield Guess(Cause.SHIFTED_MX_SCALES, f"The MX scales were {words}", run=run)


def _scale_variants(x: MXArray) -> Iterator[tuple[tuple[str, object], Callable[[], MXArray]]]:
    """By what happened to them, and what came in at the edge."""
    stored, scales = bits_of(x.scales), x.paired_scales()
    blocks = np.arange(ceil_div(x.shape[x.axis], x.block_size))

    def by_block(values: np.ndarray) -> MXArray:
        return MXArray.from_block_scales(x.elements, values, x.axis, x.block_size)

    def picked(picks: np.ndarray, fill: int | None = None) -> MXArray:
        values = scales.take(picks, x.axis, mode="clip")
        beyond = ((picks < 0) | (picks >= len(blocks))).reshape(-1, *[1] * (x.ndim - 1 - x.axis))
        return by_block(values if fill is None else np.where(beyond, np.uint8(fill), values))

    def moved(move: Callable[..., np.ndarray], *settings: Any) -> Callable[[], MXArray]:
        return lambda: replace(x, scales=move(stored, *settings))

    yield ("not applied", ""), moved(np.full_like, _E8M0_ONE)
    for shift in (1, -1, 2, -2):
        plural = "s" if abs(shift) > 1 else ""
        words, picks = f"read {abs(shift)} block{plural} too {'late' if shift > 0 else 'early'} along K", blocks + shift
        for edge, wrapped in enumerate(
            (picks % len(blocks), np.clip(picks, 0, len(blocks) - 1), picks % scales.shape[x.axis])
        ):
            yield (words, edge), partial(picked, wrapped)
        for fill in (0, _E8M0_ONE):
            yield (words, str(fill)), partial(picked, picks, fill)
        yield (
            (f"read from an address {abs(shift)} byte{plural} too {'far' if shift > 0 else 'early'}", ""),
            moved(np.roll, -shift),
        )
    yield ("swapped within each pair", ""), moved(np.flip, -1)
    yield ("taken from the first of each pair", ""), partial(picked, blocks // 2 * 2)
    for count in (count for count in (len(blocks) - 1, len(blocks) // 2 * 2) if 0 < count < len(blocks)):
        yield (f"those of block {count - 1} for the rest of K", ""), partial(picked, np.minimum(blocks, count - 1))
    yield ("read at half speed along K", ""), partial(picked, blocks // 2)
    for count in (count for count in (1, 2, 4, 8, 16) if count < len(blocks)):
        yield (f"read again and again from the first {count * x.block_size} of K", ""), partial(picked, blocks % count)
    yield ("stored one per block but read in pairs", ""), lambda: replace(x, scales=scales.reshape(stored.shape))
    yield ("stored in pairs but read one per block", ""), lambda: by_block(stored.reshape(scales.shape))
    if x.ndim > 1:
        across = x.ndim - 1 if x.axis == x.ndim - 2 else x.ndim - 2
        for shift in (1, -1):
            words = f"taken from the {'next' if shift > 0 else 'previous'} {'column' if across > x.axis else 'row'}"
            yield (words, ""), moved(np.roll, -shift, across)
        lines = np.arange(x.shape[across])
        for size in (size for size in TILE_SIZES if size < len(lines)):
            yield (f"those of the first tile of {size} in every tile", ""), moved(np.take, lines % size, across)
            yield (f"those of the tile of {size} before", ""), moved(np.roll, size, across)
        yield ("stored transposed", ""), lambda: replace(x, scales=stored.swapaxes(-2, -3).reshape(stored.shape))


def is_scaled(invocation: Invocation) -> bool:
    """Whether the operands have scales that vary."""
    microscaled = any(isinstance(x, MXArray) for x in invocation.arguments.values())
    return microscaled or any(each.array.size > 1 for each in _in_role(invocation, invocation.call.roles.scales))


def unscaled_tiles(invocation: Invocation) -> Iterator[Guess]:
    """Another tile's sums under this tile's scales are not among the right results, so they cannot be looked up."""
    factors = invocation.call.roles.factors
    for buffer in (each for each in buffers_of(invocation) if each.name in factors and is_scaled(invocation)):
        axis, line = (-2, "rows") if buffer.name == factors[0] else (-1, "columns")
        for size in (size for size in TILE_SIZES if buffer.array.ndim > 1 and size < buffer.array.shape[axis]):
            explanation = f"Operand {buffer.name}, but not its scales, was read {size} {line} back"
            moved = buffer.guess(
                Cause.WRONG_OFFSET,
                explanation,
                taken,
                axis,
                (np.arange(buffer.array.shape[axis]) - size) % buffer.array.shape[axis],
            )
            yield moved
            explanation = f"The sums of the tile {size} {line} back were still in the accumulator"
            zeros = partial(buffer.with_elements, np.zeros_like)
            yield replace(moved, cause=Cause.UNCLEARED_ACCUMULATOR, explanation=explanation, baseline=zeros)
