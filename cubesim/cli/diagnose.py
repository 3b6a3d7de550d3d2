"""`cubesim diagnose`."""

import argparse
from typing import Any

from cubesim.analysis.diagnose import diagnose
from cubesim.cli.operators import add_operator_arguments, operator_call
from cubesim.cli.reports import add_report_options, show
from cubesim.cli.tensors import TENSOR_HELP, read_tensor
from cubesim.errors import invalid
from cubesim.ops.conv.backward import Gradients, conv_backward
from cubesim.ops.plan import Operator

_EXAMPLES = """\
A raw output file is read with the shape and dtype that the operator gives.
The exit status is 0 for exact and rounding, and 1 for a bug.

examples:
  cubesim diagnose matmul a.npy b.npy --output c.bin
  cubesim diagnose matmul a.bin:64x256 b.bin:256x80 --dtype fp16 --output c.bin
  cubesim diagnose conv2d x.pt w.pt --padding 1 --output y.pt --plot wrong.png
  cubesim diagnose conv2d x.npy w.npy --output y.bin:NC1HWC0
  cubesim diagnose sparse_matmul a.npy values.npy --index i.bin --output c.bin
  cubesim diagnose mx_matmul a.bin:48x200 b.bin:200x40:transposed --dtype e2m1 \\
      --a-scale as.bin --b-scale bs.bin --output c.bin
  cubesim diagnose conv_backward dy.pt x.pt w.pt --output dx.pt --output dw.pt"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{TENSOR_HELP}\n\n{_EXAMPLES}"
    add_operator_arguments(parser)
    parser.usage = "%(prog)s OP TENSOR... --output FILE [options]"
    parser.add_argument(
        "--output",
        required=True,
        action="append",
        metavar="FILE",
        help="what the device returned; for conv_backward, repeat for dx, dw and dbias, with - to skip one",
    )
    add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    operator, args, kwargs = operator_call(arguments)
    if not isinstance(operator, Operator):
        raise invalid(f"{arguments.operator} is exact, so compare its files with: cubesim compare --standard exact")
    files = arguments.output
    parts = [{"only": name} for name in Gradients._fields] if operator is conv_backward else [{}]
    if len(files) > len(parts):
        raise invalid(f"--output was given {len(files)} times, which is more than {operator.__name__} has results")
    outputs: list[Any] = [None] * len(parts)
    for index, file in enumerate(files):
        if file != "-" or len(parts) == 1:
            plan = operator.plan(*args, **kwargs | parts[index])
            outputs[index] = read_tensor(file, dtype=plan.format.name, shape=plan.shape)
    output = outputs if len(parts) > 1 else outputs[0]
    diagnosis = diagnose(output, operator, *args, **kwargs)
    show(diagnosis, arguments)
    return 0 if diagnosis.passed else 1
