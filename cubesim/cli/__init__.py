"""The command line: argument parsing and rendering only."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from cubesim.errors import CubeSimError
from cubesim.version import __version__

# Each command is the module of its name, with `configure(parser)` and `run(arguments) -> exit status`.
# Only the one that is asked for is imported.
COMMANDS = {
    "predict": "what error an operator will have on the NPU",
    "compare": "judge a result against a golden by the vendor's standards",
    "diagnose": "tell whether a mismatch is rounding or a bug, and where",
    "run": "run torch_npu or Triton-Ascend code on a simulated device",
    "triage": "find the first real bug in an msprobe dump",
    "catlass": "generate, run and check the CATLASS examples",
    "atk": "run an ATK case file",
    "probe": "measure a real device's adder",
    "chips": "list the chips' parameters with their evidence",
}

BAD_INPUT, INTERRUPTED, CLOSED_PIPE = 2, 130, 141


class Parser(argparse.ArgumentParser):
    """Reports bad arguments in one line, and keeps the line breaks of the examples in `epilog`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise CubeSimError(f"{message} (see '{self.prog} --help')")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        status = _run(words)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE
    except (CubeSimError, OSError, MemoryError) as error:
        print("cubesim:", " ".join(str(error).splitlines()) or "out of memory", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    return status


def _hyphenated(words: list[str]) -> list[str]:
    """Options may be spelt as the Python keywords are: --cube_math_type. Words after -- are not cubesim's."""
    own = words.index("--") if "--" in words else len(words)
    return [re.sub(r"^--\w+", lambda name: name[0].replace("_", "-"), word) for word in words[:own]] + words[own:]


def _run(words: list[str]) -> int:
    parser = Parser(
        prog="cubesim",
        description="Simulate the arithmetic of Ascend 910B and 950 NPUs on a CPU.",
        epilog="example:\n  cubesim predict conv2d 8x64x56x56 64x64x3x3 --padding 1\n\n"
        "exit status: 0 pass, 1 a check failed, 2 bad input",
    )
    parser.add_argument("--version", action="version", version=f"cubesim {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if words[:1] == [name]:
            command = import_module(f"cubesim.cli.{name}")
            subparser.set_defaults(words=_hyphenated(words))  # an operator's options depend on which one is named
            subparser.set_defaults(typed=words)  # a script gets its arguments as they are
            command.configure(subparser)
    if not words:
        parser.print_help()
        return 0
    arguments, unknown = parser.parse_known_args(_hyphenated(words))
    if unknown:
        commands.choices[arguments.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    return command.run(arguments)
