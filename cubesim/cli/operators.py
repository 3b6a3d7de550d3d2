"""From command-line words to an operator and its arguments."""

import argparse
import inspect
import json
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from cubesim.cli.common import add_chip_option
from cubesim.cli.tensors import is_random, read_tensor
from cubesim.errors import CubeSimError, invalid
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import format_of
from cubesim.formats.catalog import E4M3, E8M0, FLOAT16, FLOAT32, INT8, INT32, UINT8, Format, get_format
from cubesim.formats.convert import cast
from cubesim.formats.mx import BLOCK_SIZE, MXArray, mx_quantize
from cubesim.hardware.layouts import get_layout
from cubesim.hardware.lookup import get_chip
from cubesim.hardware.sparsity import SparseWeights, sparse_compress
from cubesim.ops import plan
from cubesim.ops.precision import CubeMathType
from cubesim.report.display import counted
from cubesim.report.metrics import measure

OPERATORS: dict[str, Any] = dict(sorted({**plan.OPERATORS, "mx_quantize": mx_quantize}.items()))

# Each is the keyword of that name, in the operators that have it. None is a switch; a value in brackets is optional.
_OPTIONS: dict[str, dict[str, str | None]] = {
    "precision": {"cube_math_type": "0..4", "out_dtype": "DTYPE", "schedule": "NAME", "hf32": None},
    "convolution": {
        "bias": "TENSOR", "stride": "N[,N]", "padding": "N[,N]|same", "dilation": "N[,N]", "groups": "N",
        "output_padding": "N[,N]", "reroute": "false", "transposed": None, "only": "dx|dw|dbias",
    },
    "addmm, grouped_matmul": {"alpha": "X", "beta": "X", "axis": "AXIS", "count_empty_groups": None},
    "MX, sparse and quantised": {
        "block_size": "N", "scale_alg": "N", "rounding": "MODE", "dst_type_max": "X", "max_low_bound": "X",
        "transpose_a": None, "index": "FILE", "a_scale": "TENSOR", "b_scale": "TENSOR", "b_offset": "TENSOR",
        "group_size": "N", "scale_unit": "UNIT",
    },
    "attention, mla": {
        "mask": "TENSOR", "causal": "[bottom_right]", "scale": "X", "layout": "NAME", "block_table": "LIST",
        "kv_lengths": "LIST", "q_lengths": "LIST", "kv_splits": "N", "amla": "[false]",
    },
    "fixpipe, vector": {
        "mode": "NAME", "offset": "X", "param": "TENSOR", "relu": None, "negative_slope": "X", "clip": "X",
        "keepdims": None,
    },
}  # fmt: skip
KEYWORDS = {name: kind for group in _OPTIONS.values() for name, kind in group.items()}
_HELP = {
    "cube_math_type": ", ".join(f"{type.value} {type.name}" for type in CubeMathType),
    "out_dtype": "the result's type",
    "schedule": "the order of K: plain, shuffled, split_k, stream_k, ...",
    "hf32": "mmad only: round float32 operands to HF32",
    "reroute": "keep the convolution's K order where the host would run a matmul",
    "transposed": "conv_backward only: of a transposed convolution",
    "only": "conv_backward only: which gradient",
    "scale_alg": "the MX scale rule: 0, 1 or 2",
    "index": "sparse_matmul's index bytes, tiled unless the file has a 2-D shape; WEIGHTS are then the [n, k/2] values",
    "a_scale": "for mx_matmul, A's e8m0 scales in pairs, in the order that A is stored in",
    "b_scale": "likewise: [k/64, n, 2], or [n, k/64, 2] if B is named with :transposed",
    "mask": "non-zero hides a key",
    "block_table": "a file, 0,1,2 or JSON, as for the lengths",
}

_USUAL_FORMATS = {"sparse_matmul": INT8, "quant_matmul": INT8, "attention": FLOAT16, "mla": FLOAT16}
_LISTS = ("group_ends", "block_table", "kv_lengths", "q_lengths")
_NUMBER_OR_TENSOR = ("weight", "y", "a_scale", "b_scale", "b_offset", "scale", "offset")
_TENSOR_OPTIONS = ("bias", "mask", "param")
# These go into an operand, not to the operator.
_OPERAND_OPTIONS = {
    "mx_matmul": ("a_scale", "b_scale", "scale_alg", "rounding", "dst_type_max", "max_low_bound"),
    "sparse_matmul": ("index",),
}
_MX_AXES = {"a": -1, "b": -2}


def add_operator_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s OP TENSOR... [options]"
    parser.add_argument("operator", metavar="OP", help=", ".join(OPERATORS))
    parser.add_argument("tensors", nargs="+", metavar="TENSOR", help="the operands, in the operator's order")
    parser.add_argument("--dtype", help="the operands' type; files of another type are cast to it")
    parser.add_argument("--seed", type=int, default=0, help="for random operands (default 0)")
    add_chip_option(parser)
    parser.add_argument("--accumulation", metavar="MODEL", help="another adder: fma, exact, aligned, hopper, ...")
    parser.add_argument("--hf32-rounding", metavar="MODE", help="another HF32 rule: even, away or truncate")
    parser.add_argument("--saturate", action="store_true", default=None, help="overflow to the largest value")
    for title, options in _OPTIONS.items():
        group = parser.add_argument_group(title)
        for name, kind in options.items():
            settings: dict[str, Any] = {"metavar": kind}
            if kind is None:
                settings = {"action": "store_const", "const": "true"}
            elif kind.startswith("["):
                settings = {"metavar": kind.strip("[]"), "nargs": "?", "const": "true"}
            group.add_argument(_flag(name), help=_HELP.get(name), **settings)


def get_operator(word: str) -> Any:
    name = word.lower().replace("-", "_")
    if name not in OPERATORS:
        raise invalid(f"OP must be one of {', '.join(OPERATORS)}, got {word!r}")
    return OPERATORS[name]


def chip_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `get_chip` that were given."""
    names = ("accumulation", "hf32_rounding", "saturate")
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def operator_call(
    arguments: argparse.Namespace, quantized: Callable[[str, np.ndarray, MXArray], object] = lambda *_: None
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The operator, its positional arguments and its keywords. `quantized` hears of each operand that becomes MX."""
    operator = get_operator(arguments.operator)
    name, parameters = operator.__name__, inspect.signature(operator).parameters
    given = {keyword: text for keyword in KEYWORDS if (text := getattr(arguments, keyword)) is not None}
    names = _operand_names(name, parameters, len(arguments.tensors), given)
    operand_options = {key: given.pop(key) for key in _OPERAND_OPTIONS.get(name, ()) if key in given}
    for keyword in given:
        if keyword not in parameters:
            own = (*parameters, *_OPERAND_OPTIONS.get(name, ()))
            flags = ", ".join(_flag(each) for each in own if each in KEYWORDS) or "none of its own"
            raise invalid(f"{name} has no option {_flag(keyword)}; it takes {flags}")

    reader = _Reader(name, arguments, operand_options, quantized)
    args = tuple(map(reader.operand, names, arguments.tensors))
    kwargs = {keyword: reader.option(keyword, text) for keyword, text in given.items()}
    if name == "mx_quantize":
        if not get_chip(arguments.chip or "950").has("mxfp8"):
            raise invalid(f"only the 950 has mx_quantize, got --chip {arguments.chip}")
        kwargs["dtype"] = reader.elements
    elif arguments.chip or chip_overrides(arguments):
        kwargs["chip"] = get_chip(arguments.chip or parameters["chip"].default, **chip_overrides(arguments))
    return operator, args, kwargs


class _Reader:
    """Reads the arguments in order. The first operand's type is the default for the rest."""

    def __init__(
        self, operator: str, arguments: argparse.Namespace, options: dict[str, str], quantized: Callable[..., object]
    ) -> None:
        chosen = None if arguments.dtype is None else get_format(arguments.dtype, "--dtype")
        self.operator, self.seed, self.count = operator, arguments.seed, 0
        self.elements = chosen or E4M3
        self.chosen = None if operator.startswith("mx_") else chosen
        self.usual = self.chosen or _USUAL_FORMATS.get(operator)
        self.options, self.quantized = options, quantized

    def operand(self, name: str, text: str) -> Any:
        if name in KEYWORDS or name in _LISTS:
            return self.option(name, text)
        if name in _NUMBER_OR_TENSOR and (number := _number(text)) is not None:
            return number
        if self.operator == "mx_matmul":
            return self._mx_operand(name, text)
        if name == "c" and self.operator == "mmad":
            return self.option("bias", text)
        x = self._tensor(text, self.usual or (FLOAT32 if is_random(text) else None))
        if self.chosen and format_of(x, name) != self.chosen and not _names(text, "dtype", get_format):
            x = _recast(x, self.chosen, name)
        self.usual = self.usual or format_of(x, name)
        return self._sparse_operand(x, text) if name == "weights" else x

    def option(self, name: str, text: str) -> Any:
        if name in _LISTS:
            return self._tensor(text, INT32) if os.path.exists(text.partition(":")[0]) else _integers(text, name)
        if name in _NUMBER_OR_TENSOR:
            if (number := _number(text, shapes=KEYWORDS[name] == "TENSOR")) is not None:
                return number
            x = self._tensor(text, FLOAT32)
            # Random scales undo the range of random int8 operands, as real ones would.
            return (0.5 + abs(x)) / 128 if name.endswith("scale") and is_random(text) else x
        if name == "bias":
            format = self.usual or FLOAT32
            return self._tensor(text, INT32 if format.is_integer else format if format.bits >= 16 else FLOAT32)
        if name == "mask" and is_random(text):
            return self._tensor(text, INT8) < 0
        return self._tensor(text, None) if name in _TENSOR_OPTIONS else _literal(text)

    def _tensor(self, text: str, format: Format | None) -> np.ndarray:
        self.count += 1
        return read_tensor(text, dtype=format and format.name, seed=(self.seed, self.count - 1))

    def _sparse_operand(self, x: np.ndarray, text: str) -> SparseWeights:
        if file := self.options.get("index"):
            index = self._tensor(file, UINT8)
            return SparseWeights(x, index) if index.ndim == 2 else SparseWeights.from_nz(x, index)
        try:
            return sparse_compress(x, prune=is_random(text))
        except CubeSimError as error:
            fault = str(error).partition("; sparse_compress")[0]
            raise invalid(f"{fault}; if {text} holds compressed values, add --index") from None

    def _mx_scales(self, name: str, elements: np.ndarray, transposed: bool) -> np.ndarray:
        """A flat file is in the order of the elements' file."""
        scales = self._tensor(self.options[f"{name}_scale"], E8M0)
        shape = [*np.atleast_2d(elements).shape, 2]
        shape[_MX_AXES[name] - 1] = -(-shape[_MX_AXES[name] - 1] // (2 * BLOCK_SIZE))
        if transposed:
            shape[-3:-1] = shape[-2], shape[-3]
        if scales.shape not in (tuple(shape), (math.prod(shape),)):
            raise invalid(f"--{name}-scale must be {shape_text(shape)} bytes, got {shape_text(scales.shape)}")
        return scales.reshape(shape).swapaxes(-2, -3) if transposed else scales.reshape(shape)

    def _mx_operand(self, name: str, text: str) -> MXArray:
        """Elements with their scales, or else floats to be quantised."""
        if f"{name}_scale" in self.options:
            x = self._tensor(text, self.elements)
            transposed = _names(text, "layout", lambda word: get_layout(word).name == "transposed")
            return MXArray(x, self._mx_scales(name, x, transposed), _MX_AXES[name])
        elements = self.elements
        if is_random(text):
            text, _, own = text.partition(":")
            if own and get_format(own).bits <= 8:
                elements, own = get_format(own), ""
            x = self._tensor(text, get_format(own or "bfloat16"))
        elif format_of(x := self._tensor(text, None), name).bits <= 8:
            raise invalid(f"{name} holds {x.dtype} elements, so give their scales with --{name}-scale")
        options = {key: _literal(value) for key, value in self.options.items() if not key.endswith("_scale")}
        result = mx_quantize(x, elements, axis=_MX_AXES[name], **options)
        self.quantized(name, x, result)
        return result


def _operand_names(operator: str, parameters: Any, count: int, given: dict[str, str]) -> list[str]:
    """The parameters that the positional words fill."""
    own = [each for each in parameters.values() if each.kind is not each.KEYWORD_ONLY and each.name != "dtype"]
    if own[-1].kind is own[-1].VAR_POSITIONAL:
        own += own[-1:] * (count - len(own))
    required = [each.name for each in own if each.default is each.empty and each.name not in given]
    optional = [each.name for each in own if each.name in ("bias", "c") and each.name not in (*required, *given)]
    if not len(required) <= count <= len(required) + len(optional):
        usage = " ".join([*(name.upper() for name in required), *(f"[{name.upper()}]" for name in optional)])
        raise invalid(f"{operator} takes {usage}, got {counted(count, 'tensor')}")
    return [*required, *optional][:count]


def _recast(x: np.ndarray, format: Format, name: str) -> np.ndarray:
    """A file's values as --dtype. The reference starts from the result, so no report would show what was lost."""
    if format_of(x, name).is_integer != format.is_integer:
        raise invalid(
            f"{name} holds {x.dtype}, but --dtype is {format}; if those are its bits, add :{format} to its name"
        )
    result = cast(x, format)
    lost = measure(result, x)
    if count := lost.overflows + lost.clipped * format.is_integer:
        raise invalid(f"{name} has {counted(count, 'value')} beyond the range of --dtype {format}")
    return result


def _flag(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def _names(text: str, field: str, check: Callable[[str], object]) -> bool:
    """Whether a word after a file's name passes `check`, which may refuse it."""
    for word in text.split(":")[1:]:
        with suppress(CubeSimError):
            if check(word.removeprefix(f"{field}=")):
                return True
    return False


def _number(text: str, shapes: bool = True) -> float | None:
    """Where a number or a tensor may stand, a whole number from 2 up is a shape."""
    value = _literal(text)
    is_shape = shapes and isinstance(value, int) and value > 1
    return float(value) if isinstance(value, int | float) and not is_shape and not os.path.exists(text) else None


def _integers(text: str, name: str) -> np.ndarray:
    """`1,2,3`, or JSON."""
    try:
        values = np.array(json.loads(text if text.lstrip().startswith("[") else f"[{text}]"))
    except (ValueError, RecursionError):
        values = np.array(math.nan)
    if values.dtype.kind != "i":
        raise invalid(f"{name} must be a file, or integers such as 64,128 or [[0,1],[2,3]], got {text!r}")
    return values


def _literal(text: str) -> Any:
    """A truth value, a number, integers such as `1,2` or `3x3`, or else the word."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[(\[]? *-?[0-9]{1,18}( *[,x] *-?[0-9]{1,18})+ *[)\]]?", text):
        return tuple(map(int, re.findall("-?[0-9]+", text)))
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text
