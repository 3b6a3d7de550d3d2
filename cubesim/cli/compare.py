"""`cubesim compare`."""

import argparse
import math
import textwrap
from typing import Any

from cubesim.analysis.compare.comparison import compare
from cubesim.analysis.standards.catalog import STANDARDS
from cubesim.cli.reports import add_report_options, show
from cubesim.cli.tensors import TENSOR_HELP, parse_shape, read_result, read_tensor
from cubesim.errors import invalid
from cubesim.formats.catalog import FLOAT32

_EXAMPLES = """\
examples:
  cubesim compare out.npy golden.npy
  cubesim compare out.bin golden.bin:fp32 --dtype fp16 --shape 128x64
  cubesim compare out.npy golden.npy --baseline gpu.npy --standard all --k 4096
  cubesim compare out.npy golden.npy --standard verify_result --set rtol=1e-4"""


def configure(parser: argparse.ArgumentParser) -> None:
    standards = textwrap.fill(f"standards: {', '.join(STANDARDS)}", 79, subsequent_indent="  ")
    parser.epilog = f"{TENSOR_HELP}\n\n{standards}\n\n{_EXAMPLES}"
    parser.add_argument("actual", metavar="ACTUAL", help="the result under test")
    parser.add_argument("golden", metavar="GOLDEN", help="the same result, usually in higher precision")
    parser.add_argument("--standard", metavar="NAME", help="a standard, or all (default: mixed or dual, without holes)")
    parser.add_argument("--baseline", metavar="FILE", help="the same result from a GPU or CPU, at ACTUAL's precision")
    parser.add_argument("--dtype", help="the result's type, or hf32: it sets the limits, and is that of raw files")
    parser.add_argument("--shape", help="of raw files (default: flat)")
    parser.add_argument("--k", type=int, help="the reduction's length, for limits that depend on it")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="an option of the standard")
    add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    options = dict(map(_option, arguments.set))
    dtype = FLOAT32.name if str(arguments.dtype).lower() == "hf32" else arguments.dtype
    shape = arguments.shape and parse_shape(arguments.shape)
    actual = read_result(arguments.actual, dtype=dtype, shape=shape)
    golden = read_result(arguments.golden, dtype=dtype, shape=shape or actual.shape)
    baseline = arguments.baseline and read_tensor(arguments.baseline, dtype=actual.dtype, shape=golden.shape)
    if actual.shape == (math.prod(golden.shape),):
        actual = actual.reshape(golden.shape)
    verdict = compare(
        actual, golden, standard=arguments.standard, baseline=baseline, k=arguments.k, dtype=arguments.dtype, **options
    )
    show(verdict, arguments)
    return 0 if verdict.passed else 1


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    name = name.strip().replace("-", "_")
    known = sorted({option for standard in STANDARDS.values() for option in standard.options})
    if not value or name not in known:
        raise invalid(f"--set takes NAME=VALUE, with NAME one of {', '.join(known)}; got {text!r}")
    return name, value.strip()
