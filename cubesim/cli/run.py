"""`cubesim run`."""

import argparse
import runpy
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

from cubesim.cli.common import add_chip_option
from cubesim.errors import invalid
from cubesim.testing.session import Session


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n  cubesim run train.py --steps 3\n  cubesim run --chip 950 -m unittest discover"
    add_chip_option(parser, "910b")
    parser.add_argument(
        "--masked-loads",
        choices=("garbage", "zero"),
        default="garbage",
        help="what a Triton load without `other` gives in masked lanes",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as in python -m")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("rest", metavar="ARGS", nargs=argparse.REMAINDER, help="the script's own arguments")


def run(arguments: argparse.Namespace) -> int:
    """The exit status is the script's."""
    script, typed = arguments.script, arguments.typed
    sys.path.insert(0, str(Path.cwd() if arguments.is_module else Path(script).resolve().parent))
    if not (find_spec(script.partition(".")[0]) if arguments.is_module else Path(script).exists()):
        raise invalid(f"there is no {'module' if arguments.is_module else 'file'} {script}")
    sys.argv = typed[typed.index(script, len(typed) - len(arguments.rest) - 2) :]
    session = Session(arguments.chip, arguments.masked_loads)
    try:
        if arguments.is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    except Exception as error:  # the script's own failure, which is no bad input to this command
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    finally:
        session.close()
        sys.stdout.flush()
        print(session.summary(), file=sys.stderr)
    return 0
