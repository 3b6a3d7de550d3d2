"""How each of an operator's parameters is written on the command line, going by its signature."""

import argparse
import inspect
import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from cubesim.ops.precision import CubeMathType


class Kind(Enum):
    TENSOR = auto()  # or a number, where the operator takes one
    SCALE = auto()
    OFFSET = auto()
    ADDEND = auto()
    MASK = auto()
    INTEGERS = auto()
    MX = auto()
    SPARSE = auto()
    SWITCH = auto()
    VALUE = auto()  # a number, a word or a few integers


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    required: bool = False
    positional: bool = False
    repeats: bool = False
    default: Any = None
    may_be_true: bool = False

    @property
    def flag(self) -> str:
        return f"--{'with-' if self.name in _COMMAND_OPTIONS else ''}{self.name.replace('_', '-')}"

    @property
    def destination(self) -> str:
        return self.name if self.name in SHARED_OPTIONS else f"operator_{self.name}"

    @property
    def is_operand(self) -> bool:
        return self.kind not in (Kind.SWITCH, Kind.VALUE)


# The commands' own options. An operator shares the first ones, and writes the others as --with-NAME.
SHARED_OPTIONS = ("dtype", "saturate")
_COMMAND_OPTIONS = (
    "accumulation", "baseline", "expected", "help", "hf32_rounding", "json", "output", "plot", "reference", "seed",
)  # fmt: skip
# Where the annotation and the default leave it open, a name's last word tells what it holds.
_KINDS_BY_WORD = {
    **dict.fromkeys(("ends", "lengths", "table"), Kind.INTEGERS),
    **dict.fromkeys(("dtype", "schedule", "splits", "axes", "window"), Kind.VALUE),
    **dict.fromkeys(("mask", "condition"), Kind.MASK),
    **dict.fromkeys(("scale", "smooth"), Kind.SCALE),
    "offset": Kind.OFFSET,
    "bias": Kind.ADDEND,
}
_PLAIN_TYPES = {"bool", "int", "float", "str", "tuple"}

# These go into an operand, not to the operator.
MX_SETTINGS = ("scale_alg", "rounding", "dst_type_max", "max_low_bound")
_INDEX = Parameter("index", Kind.TENSOR)
_HELP = {
    "cube_math_type": ", ".join(f"{type.value} {type.name}" for type in CubeMathType),
    "out_dtype": "the result's type",
    "schedule": "the order of K: plain, shuffled, split_k, stream_k, ...",
    "index": "the index bytes, tiled unless the file has a 2-D shape; the weights are then the [n, k/2] values",
}
_HELP_BY_KIND = {Kind.MASK: "non-zero is true", Kind.INTEGERS: "a file, 0,1,2 or JSON"}


def parameters_of(operator: Any) -> list[Parameter]:
    found = operator.__signature__.parameters.values()
    return [_parameter(each) for each in found if each.name not in ("chip", "out") and each.kind != each.VAR_KEYWORD]


def operand_options(parameters: list[Parameter]) -> list[Parameter]:
    """The further options that MX and sparse operands are made with."""
    options = [Parameter(f"{each.name}_scale", Kind.SCALE) for each in parameters if each.kind == Kind.MX]
    if options:
        options += [Parameter(name, Kind.VALUE) for name in MX_SETTINGS]
    if any(each.kind == Kind.SPARSE for each in parameters):
        options.append(_INDEX)
    return [option for option in options if all(option.name != each.name for each in parameters)]


def flags_of(operator: Any) -> list[Parameter]:
    parameters = parameters_of(operator)
    words_only = (Kind.TENSOR, Kind.MX, Kind.SPARSE)
    own = [each for each in parameters if not (each.required and each.positional and each.kind in words_only)]
    return [each for each in (*own, *operand_options(parameters)) if each.name not in SHARED_OPTIONS]


def add_flags(parser: argparse.ArgumentParser, operator: Any) -> None:
    group = parser.add_argument_group(f"{operator.__name__} {usage(parameters_of(operator))}")
    for each in flags_of(operator):
        settings: dict[str, Any] = {"metavar": "TENSOR" if each.is_operand else "VALUE"}
        if each.kind == Kind.SWITCH:
            settings = {"action": "store_const", "const": "true"}
        elif each.may_be_true:
            settings |= {"nargs": "?", "const": "true"}
        default = "" if each.default in (None, False) and type(each.default) is not int else f"default {each.default}"
        text = "; ".join(filter(None, (_HELP.get(each.name) or _HELP_BY_KIND.get(each.kind), default)))
        group.add_argument(each.flag, dest=each.destination, help=text.replace("%", "%%"), **settings)


def in_words(parameters: list[Parameter]) -> list[Parameter]:
    """Those that the words after OP may fill, in order."""
    return [each for each in parameters if each.positional and (each.required or each.is_operand)]


def usage(parameters: list[Parameter]) -> str:
    words = []
    for each in in_words(parameters):
        word = each.name.upper() + ("..." if each.repeats else "")
        words.append(word if each.required else f"[{word}]")
    return " ".join(words)


def _parameter(found: inspect.Parameter) -> Parameter:
    required = found.default is found.empty
    default = None if required else found.default
    types = set(re.findall(r"\w+", str(found.annotation))) | {type(default).__name__}
    if "MXArray" in types and "ndarray" not in types:
        kind = Kind.MX
    elif "SparseWeights" in types:
        kind = Kind.SPARSE
    elif default is False and not types & (_PLAIN_TYPES - {"bool"}):
        kind = Kind.SWITCH
    elif default is not None or (types & _PLAIN_TYPES and not types & {"ndarray", "Tensor"}):
        kind = Kind.VALUE
    else:
        kind = _KINDS_BY_WORD.get(found.name.rpartition("_")[2], Kind.TENSOR)
    positional, repeats = found.kind != found.KEYWORD_ONLY, found.kind == found.VAR_POSITIONAL
    return Parameter(found.name, kind, required, positional, repeats, default, "bool" in types)
