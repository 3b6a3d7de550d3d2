"""`cubesim catlass`."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cubesim.catlass import commands
from cubesim.catlass.table import Example, get_example
from cubesim.cli import Parser
from cubesim.cli.common import add_chip_option, add_json_option, console, print_json, with_progress
from cubesim.hardware.lookup import get_chip
from cubesim.report.display import Printable, Section, Table

_ACTIONS = {
    "list": ("show each example's chip and arguments", "list -k mx"),
    "gen": ("write the files of an example's generator", "gen 29 --dir work -- 256 512 1024 0 0"),
    "run": ("simulate a kernel and apply the example's rule", "run 06 --output sim.bin -- 256 512 1024"),
    "check": ("judge a real device's output by the example's rule", "check 06 --output npu.bin -- 256 512 1024"),
    "test": ("run the vendor's test list", "test --chip 950 -k mx"),
}
_ARGUMENTS = (
    "ARGS are the generator's if the example has one, else the binary's; see\n"
    "'cubesim catlass list -k EXAMPLE'. Without them, its first listed case is used.\n\n"
)


class _ActionParser(Parser):
    """Leaves to the example whatever follows `--`, which argparse alone cannot do after options."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        end = args.index("--") if "--" in args else len(args)
        namespace, rest = super().parse_known_args(args[:end], namespace)
        namespace.words = [*rest, *args[end + 1 :]]
        return namespace, [] if "example" in namespace else namespace.words


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n" + "\n".join(f"  cubesim catlass {example}" for _, example in _ACTIONS.values())
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION", parser_class=_ActionParser)
    for name, (summary, example) in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)
        action.epilog = f"example:\n  cubesim catlass {example}"
        if name in ("list", "test"):
            action.add_argument("-k", dest="pattern", help="numbers or parts of names, separated by commas")
        else:
            action.usage = f"%(prog)s EXAMPLE{' --output FILE' * (name == 'check')} [options] [-- ARGS...]"
            action.epilog = _ARGUMENTS + action.epilog
            seed = None if name == "check" else commands.DEFAULT_SEED
            action.add_argument("example", metavar="EXAMPLE", help="a number or a name")
            action.add_argument("--dir", metavar="D", help="where the generator's relative paths start")
            action.add_argument("--seed", type=int, default=seed, metavar="N", help="for data not in files (default 1)")
        if name == "run":
            action.add_argument("--output", metavar="FILE", help="save the simulated output")
        if name == "check":
            action.add_argument("--output", metavar="FILE", required=True, help="the device's output")
        if name in ("run", "check"):
            action.add_argument("--saturate", action="store_true", help="casts clamp on overflow, and take NaN to 0")
        if name != "gen":
            add_chip_option(action)
        add_json_option(action)


def run(arguments: argparse.Namespace) -> int:
    report: Any
    if arguments.action == "gen":
        paths = commands.gen(arguments.example, arguments.words, dir=arguments.dir, seed=arguments.seed)
        if arguments.json:
            print_json([{"path": str(path), "bytes": path.stat().st_size} for path in paths])
        else:
            print(*paths, sep="\n")
        return 0
    if arguments.action == "list":
        report = _Listing(commands.examples(arguments.chip, arguments.pattern))
    elif arguments.action == "test":
        report = commands.test(
            arguments.chip, arguments.pattern, progress=lambda cases: with_progress(cases, "CATLASS")
        )
    else:
        options = {name: getattr(arguments, name) for name in ("dir", "output", "seed", "chip")}
        if arguments.saturate:
            options["chip"] = get_chip(arguments.chip or get_example(arguments.example).chip, saturate=True)
        report = getattr(commands, arguments.action)(arguments.example, arguments.words, **options)
    if arguments.json:
        print_json(report.to_dict())
    else:
        console().print(report)
    return 0 if report else 1


@dataclass(frozen=True, repr=False)
class _Listing(Printable):
    examples: list[Example]

    def sections(self) -> Iterator[Section]:
        rows = [
            [each.chip, "gen" * _has_generator(each), f"{each.name}\n{each.arguments}\ne.g. {each.cases[0]}"]
            for each in self.examples
        ]
        yield Table(["chip", "files", "example, its arguments and a listed case"], rows, "lll")

    def to_dict(self) -> dict[str, Any]:
        fields = ("name", "number", "chip", "arguments", "cases", "listed")
        return {
            "examples": [
                {name: getattr(each, name) for name in fields} | {"generator": _has_generator(each)}
                for each in self.examples
            ]
        }


def _has_generator(example: Example) -> bool:
    return bool(commands.Launch(example, ()).problem.files)
