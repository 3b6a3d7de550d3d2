"""From command-line words to an operator and its arguments."""

import argparse
import importlib.util
import inspect
import re
import sys
import traceback
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from cubesim.cli.common import add_chip_option
from cubesim.cli.operands import OperandReader, Quantized
from cubesim.cli.parameters import Parameter, add_flags, flags_of, in_words, operand_options, parameters_of, usage
from cubesim.errors import invalid
from cubesim.formats.catalog import E4M3, FLOAT16, INT8, get_format
from cubesim.hardware.lookup import get_chip
from cubesim.ops.compose import as_operator
from cubesim.ops.plan import OPERATORS, Operator
from cubesim.report.display import counted

_FUNCTION = re.compile(r"(.+\.py):(\w+)")
# The type of random and raw operands, for operators whose names start so. The others' is float32.
_USUAL_FORMATS = {"sparse_": INT8, "quant_": INT8, "attention": FLOAT16, "mla": FLOAT16, "dynamic_quant": FLOAT16}


def add_operator_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    """The options are those of the operator that the command's words name."""
    parser.usage = "%(prog)s OP TENSOR... [options]"
    names = f"FILE.py:FUNCTION for your own, or {', '.join(sorted(OPERATORS))}. OP --help lists its options"
    parser.add_argument("operator", nargs="?" if optional else None, metavar="OP", help=names)
    parser.add_argument("tensors", nargs="*" if optional else "+", metavar="TENSOR", help="the operands, in order")
    parser.add_argument("--dtype", help="the operands' type, to which files are cast; for a quantiser, the result's")
    parser.add_argument("--seed", type=int, default=0, help="for random operands (default 0)")
    add_chip_option(parser)
    parser.add_argument("--accumulation", metavar="MODEL", help="another adder: fma, exact, aligned, hopper, ...")
    parser.add_argument("--hf32-rounding", metavar="MODE", help="another HF32 rule: even, away or truncate")
    parser.add_argument("--saturate", action="store_true", default=None, help="overflow to the largest value")
    words = parser.get_default("words") or []
    named = next((word for word in words if _built_in_name(word) in OPERATORS or _FUNCTION.fullmatch(word)), None)
    if named is not None:
        operator = get_operator(named)
        _refuse_foreign_flags(operator, words)
        add_flags(parser, operator)
    elif len(words) > 1 and not words[1].startswith("-"):
        get_operator(words[1])  # refuses it, before its options are taken for the mistake


def get_operator(word: str) -> Operator[...]:
    if match := _FUNCTION.fullmatch(word):
        module = _module(Path(match[1]).resolve())
        if not hasattr(module, match[2]):
            raise invalid(f"{match[1]} has no function named {match[2]!r}")
        return as_operator(getattr(module, match[2]))
    if _built_in_name(word) not in OPERATORS:
        guess = "".join(f" Did you mean {name}?" for name in get_close_matches(_built_in_name(word), OPERATORS, 1))
        raise invalid(f"unknown OP {word!r}.{guess} For your own, write FILE.py:FUNCTION; --help lists the rest")
    return OPERATORS[_built_in_name(word)]


def chip_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `get_chip` that were given."""
    names = ("accumulation", "hf32_rounding", "saturate")
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def operator_call(
    arguments: argparse.Namespace, quantized: Quantized = lambda *_: None
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The operator, its positional arguments and its keywords. `quantized` hears of each operand that becomes MX."""
    operator = get_operator(arguments.operator)
    parameters, signature = parameters_of(operator), operator.__signature__
    given = {each: text for each in parameters if (text := getattr(arguments, each.destination, None)) is not None}
    made_with = {each.name: text for each in operand_options(parameters) if (text := vars(arguments)[each.destination])}
    for_operands = arguments.dtype is not None and "dtype" not in signature.parameters
    chosen = get_format(arguments.dtype, "--dtype") if for_operands else None
    usual = [format for start, format in _USUAL_FORMATS.items() if operator.__name__.startswith(start)]
    built_in = operator in OPERATORS.values()
    reader = OperandReader(chosen, usual[0] if usual and built_in else None, arguments.seed, made_with, quantized)

    values: dict[str, Any] = {}
    for each, text in (*_placed(operator.__name__, parameters, arguments.tensors, given), *given.items()):
        value = reader.value(each, str(text))
        values[each.name] = (*values.get(each.name, ()), value) if each.repeats else value
    if "chip" in signature.parameters and (arguments.chip or chip_overrides(arguments)):
        default = signature.parameters["chip"].default
        default = "910b" if default in (None, inspect.Parameter.empty) else default
        values["chip"] = get_chip(arguments.chip or default, **chip_overrides(arguments))
    bound = inspect.BoundArguments(signature, values)
    return operator, bound.args, bound.kwargs


def _placed(
    operator: str, parameters: list[Parameter], words: list[str], given: dict[Parameter, str]
) -> list[tuple[Parameter, str]]:
    """The parameter that each word after OP fills."""
    places = [each for each in in_words(parameters) if each not in given]
    if places and places[-1].repeats:
        places += places[-1:] * (len(words) - len(places))
    if [each.name for each in places[len(words) :]] == ["dtype"]:  # a quantiser's result
        words = [*words, E4M3.name]
    if len(words) > len(places) or any(each.required for each in places[len(words) :]):
        raise invalid(f"{operator} takes {usage(parameters)}, got {counted(len(words), 'tensor')}")
    for each in parameters:
        if each.required and not each.positional and each not in given:
            raise invalid(f"{operator} needs {each.flag}")
    return list(zip(places, words, strict=False))


def _built_in_name(word: str) -> str:
    return word.lower().replace("-", "_").removeprefix("vector.")


def _refuse_foreign_flags(operator: Operator[...], words: list[str]) -> None:
    own = [each.flag for each in flags_of(operator)]
    foreign = {each.flag for other in OPERATORS.values() for each in flags_of(other)}.difference(own)
    for flag in (word.partition("=")[0] for word in words):
        if flag in foreign:
            raise invalid(f"{operator.__name__} has no option {flag}; it takes {', '.join(own) or 'none of its own'}")


@cache
def _module(path: Path) -> ModuleType:
    """The user's file, imported as a module beside its siblings."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise invalid(f"there is no file {path}")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise invalid(f"{place}: {type(error).__name__}: {error}") from None
    return module
