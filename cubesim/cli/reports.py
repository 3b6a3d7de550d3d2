"""The options and output of commands whose result is a report with a picture."""

import argparse
from typing import Any

from cubesim.cli.common import add_json_option, console, print_json
from cubesim.errors import CubeSimError
from cubesim.report.plots import check_plot_path


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plot", metavar="FILE", type=_plot_path, help="save a picture of the error (.png, .svg, .pdf)"
    )
    add_json_option(parser)


def show(report: Any, arguments: argparse.Namespace, **more_json: Any) -> None:
    if arguments.plot:
        report.plot(arguments.plot)
    if arguments.json:
        print_json(report.to_dict() | more_json)
    else:
        console().print(report)


def _plot_path(path: str) -> str:
    try:
        check_plot_path(path)
    except CubeSimError as error:
        raise argparse.ArgumentTypeError(error) from None
    return path
