"""`cubesim predict`."""

import argparse
import inspect
from typing import Any

from cubesim.analysis.predict.prediction import predict
from cubesim.analysis.predict.quantization import Quantization
from cubesim.analysis.predict.survey import CHIPS, survey
from cubesim.analysis.predict.variants import BASELINES
from cubesim.cli.common import console, with_progress
from cubesim.cli.operators import add_operator_arguments, chip_overrides, operator_call
from cubesim.cli.reports import add_report_options, show
from cubesim.cli.tensors import TENSOR_HELP, is_random, read_tensor
from cubesim.hardware.lookup import get_chip
from cubesim.report.display import number

_EXAMPLES = """\
Without --cube-math-type, every type is shown side by side, on both chips unless
--chip names one. With it comes the full report: the tolerance, the error by
stage, and how far rival hardware models and other routes move the result.

examples:
  cubesim predict conv2d 8x64x56x56 64x64x3x3 --padding 1
  cubesim predict matmul a.npy b.npy --cube-math-type 3 --chip 950 --plot e.png
  cubesim predict mx_matmul 256x1024 1024x256 --dtype e2m1
  cubesim predict lerp 4096 4096 0.3 --dtype bf16 --standards
  cubesim predict kernel.py:fused x.npy gamma.npy w.npy"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{TENSOR_HELP}\n\n{_EXAMPLES}"
    add_operator_arguments(parser)
    parser.add_argument("--standards", action="store_true", help="say which of the vendor's standards it would pass")
    parser.add_argument("--baseline", help=f"for the dual standards: {', '.join(BASELINES)}, or a file")
    add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    quantized: dict[str, Quantization] = {}
    operator, args, kwargs = operator_call(arguments, lambda name, *pair: quantized.update({name: Quantization(*pair)}))
    open_type = "cube_math_type" in inspect.signature(operator).parameters and "cube_math_type" not in kwargs
    standards = arguments.standards or arguments.baseline is not None
    if side_by_side := open_type and not standards:
        kwargs.pop("chip", None)
        chips = [
            get_chip(name, **chip_overrides(arguments)) for name in ([arguments.chip] if arguments.chip else CHIPS)
        ]
        report: Any = survey(operator, *args, chips=chips, progress=lambda s: with_progress(s, "Simulating"), **kwargs)
    else:
        report = predict(operator, *args, baseline=_baseline(arguments.baseline), **kwargs)
        parts = () if isinstance(report, Quantization) else report.parts.values()
        lazy = ("budget", "variants", "standards") if standards else ("budget", "variants")
        for part, name in with_progress([(part, name) for part in parts for name in lazy], "Simulating"):
            part.shows_standards = standards
            getattr(part, name)
    costs = {name: each.to_dict() for name, each in quantized.items()}
    show(report, arguments, **{"quantization": costs} if costs else {})
    if arguments.json:
        return 0
    footer = ["These figures start from the MX operands. Quantising them first cost:"] if quantized else []
    for name, each in quantized.items():
        events = "".join(f"; {row}" for row in each.ranges if str(row))
        footer.append(f"- {name}: rel L2 {number(each.metrics.relative_l2)}{events}")
    if is_random(arguments.tensors[0]):
        footer.append(f"The data is random (seed {arguments.seed}); name files to use your own.")
    if side_by_side:
        footer.append("Add --cube-math-type for the error by stage, and --standards for the vendor's.")
    if footer:
        console().print("", *footer, sep="\n")
    return 0


def _baseline(text: str | None) -> Any:
    return "hopper" if text is None else text if text.isalpha() else read_tensor(text)
