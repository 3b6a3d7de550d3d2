"""`cubesim triage`."""

import argparse
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context

from cubesim.cli.common import add_chip_option, add_json_option, console, print_json, with_progress
from cubesim.errors import as_integer

_EXAMPLES = """\
The exit status is 0 if every call was judged and is right, and otherwise 1.

examples:
  cubesim triage dump/
  cubesim triage dump/step3/rank0/dump.json --chip 950 --json
  cubesim triage dump/ --workers 16 --allow-unjudged"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.add_argument("dump", metavar="DUMP", help="a dump.json, or a folder with steps and ranks below it")
    add_chip_option(parser, "910b")
    parser.add_argument(
        "--cube-math-type",
        metavar="TYPE",
        type=lambda word: int(word) if word.isdecimal() else word,
        help="for every float32 product, such as USE_HF32; by default, convolutions alone use HF32",
    )
    parser.add_argument("--workers", type=int, default=1, metavar="N", help="judge the calls in N processes")
    parser.add_argument(
        "--allow-unjudged",
        action="store_true",
        help="pass if some calls were judged, none is a bug, and no NaN or Inf arose",
    )
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # where dumps are made, importing torch would load torch_npu
    from cubesim.torch.triage import triage  # not for --help, since it loads torch

    workers = as_integer(arguments.workers, "--workers", 1)
    set_up = signal.signal, (signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the workers too, but they are stopped here
    with ProcessPoolExecutor(workers, get_context("spawn"), *set_up) if workers > 1 else nullcontext() as executor:
        options = {"cube_math_type": arguments.cube_math_type, "executor": executor, "track": with_progress}
        report = triage(arguments.dump, arguments.chip, **options)
    if arguments.json:
        print_json(report.to_dict())
    else:
        console().print(report)
    is_clean = not report.bugs and not report.first_overflow and len(report.unjudged) < len(report.calls)
    return 0 if report.passed or (arguments.allow_unjudged and is_clean) else 1
