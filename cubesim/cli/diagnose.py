"""`cubesim diagnose`."""

import argparse
from typing import Any

from cubesim.analysis.diagnose import Diagnosis, diagnose
from cubesim.analysis.diagnose.verdict import diagnose_parts
from cubesim.cli.operators import add_operator_arguments, operator_call
from cubesim.cli.reports import add_report_options, show
from cubesim.cli.tensors import TENSOR_HELP, read_result, read_tensor
from cubesim.errors import invalid
from cubesim.formats.catalog import FLOAT64
from cubesim.ops.invocation import bind
from cubesim.ops.results import Part

_EXAMPLES = """\
A raw output file is read with the shape and dtype that the operator gives.
The exit status is 0 for exact and rounding, and 1 for a bug or unjudged.

examples:
  cubesim diagnose matmul a.npy b.npy --output c.bin
  cubesim diagnose matmul a.bin:64x256 b.bin:256x80 --dtype fp16 --output c.bin
  cubesim diagnose conv2d x.pt w.pt --padding 1 --output y.pt --plot wrong.png
  cubesim diagnose conv2d x.npy w.npy --output y.bin:NC1HWC0
  cubesim diagnose sparse_matmul a.npy values.npy --index i.bin --output c.bin
  cubesim diagnose mx_matmul a.bin:48x200 b.bin:200x40:transposed --dtype e2m1 \\
      --a-scale as.bin --b-scale bs.bin --output c.bin
  cubesim diagnose conv_backward dy.pt x.pt w.pt --output dx.pt --output dw.pt
  cubesim diagnose kernel.py:fused x.npy gamma.npy w.npy --output y.bin
  cubesim diagnose --output y.bin --expected simulated.npy --reference golden.npy"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{TENSOR_HELP}\n\n{_EXAMPLES}"
    # argparse takes optional operands to be absent as soon as it meets an option.
    words = parser.get_default("words") or []
    add_operator_arguments(parser, optional=any(word.startswith(("--expected", "--reference")) for word in words))
    parser.usage = (
        "%(prog)s OP TENSOR... --output FILE [options]\n       %(prog)s --output FILE --expected FILE --reference FILE"
    )
    parser.add_argument(
        "--output",
        required=True,
        action="append",
        metavar="FILE",
        help="what the device returned; for several results, repeat it in their order, with - to skip one",
    )
    parser.add_argument("--expected", metavar="FILE", help="with no OP: a simulated or trusted output")
    parser.add_argument("--reference", metavar="FILE", help="with no OP: the same result in float64")
    add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    has_arrays = [arguments.expected is not None, arguments.reference is not None]
    if any(has_arrays) if arguments.operator else not all(has_arrays):
        raise invalid("give OP and its tensors, or else both --expected and --reference")
    diagnosis = _of_operator(arguments) if arguments.operator else _of_files(arguments)
    show(diagnosis, arguments)
    return 0 if diagnosis.passed else 1


def _of_operator(arguments: argparse.Namespace) -> Diagnosis:
    operator, args, kwargs = operator_call(arguments)

    def read(parts: list[Part]) -> list[Any]:
        if len(arguments.output) > len(parts):
            given = len(arguments.output)
            raise invalid(f"--output was given {given} times, which is more than {operator.__name__} has results")
        return [
            None if file == "-" and len(parts) > 1 else read_result(file, dtype=part.format.name, shape=part.shape)
            for file, part in zip(arguments.output, parts, strict=False)
        ]

    return diagnose_parts(bind(operator, args, kwargs, copy=False), read)


def _of_files(arguments: argparse.Namespace) -> Diagnosis:
    if len(arguments.output) > 1:
        raise invalid("with --expected, give --output once")
    expected = read_tensor(arguments.expected, dtype=arguments.dtype)
    reference = read_tensor(arguments.reference, dtype=FLOAT64, shape=expected.shape)
    shape = max(expected.shape, reference.shape, key=len)
    output = read_result(arguments.output[0], dtype=expected.dtype, shape=shape)
    return diagnose(output, expected=expected, reference=reference)
