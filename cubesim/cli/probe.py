"""`cubesim probe`."""

import argparse
from pathlib import Path

from cubesim.cli.common import add_json_option, console, print_json, with_progress
from cubesim.errors import invalid
from cubesim.hardware.chipfile import load_chip
from cubesim.probe.fit import fit_probes
from cubesim.probe.kinds import KINDS
from cubesim.probe.kit import RUNNER, make_probes
from cubesim.report.display import counted

_CHIP_FILE = "chip.json"
_EXAMPLES = """\
example:
  cubesim probe make kit
  python kit/run.py            # on the machine with the device
  cubesim probe fit kit
  cubesim predict matmul 256x512 512x256 --chip kit/chip.json"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    make, fit = (
        actions.add_parser(name, help=summary, description=f"{summary.capitalize()}.", epilog=_EXAMPLES)
        for name, summary in (
            ("make", "write the probe inputs and a standalone runner"),
            ("fit", "identify the device's arithmetic and write a chip file"),
        )
    )
    make.add_argument("directory", metavar="DIR", type=Path)
    make.add_argument("--kinds", help=f"some of {', '.join(KINDS)}, separated by commas (default: all)")
    fit.add_argument("directory", metavar="DIR", type=Path, help="a kit that has been run, or its recording")
    fit.add_argument("--chip", help="supplies what was not measured (default: the recorded device)")
    fit.add_argument("--output", metavar="FILE", type=Path, help=f"the chip file (default: {_CHIP_FILE} in DIR)")
    for action in (make, fit):
        add_json_option(action)


def run(arguments: argparse.Namespace) -> int:
    return _make(arguments) if arguments.action == "make" else _fit(arguments)


def _make(arguments: argparse.Namespace) -> int:
    folder = arguments.directory
    sets = make_probes(folder, arguments.kinds)
    if arguments.json:
        print_json({"directory": str(folder), "runner": str(folder / RUNNER), "sets": sets})
    else:
        print(f"Wrote {counted(len(sets), 'set')} of probes to {folder}.")
        print(f"On the device's machine:  python {folder / RUNNER}")
        print(f"Then, anywhere:           cubesim probe fit {folder}")
    return 0


def _fit(arguments: argparse.Namespace) -> int:
    source = arguments.directory
    output = arguments.output or (source / _CHIP_FILE if source.is_dir() else source.with_suffix(f".{_CHIP_FILE}"))
    if source.exists() and not output.parent.is_dir():
        raise invalid(f"--output names a file in {output.parent}, which is not a folder")
    if output.exists():
        try:
            load_chip(output)
        except ValueError as error:
            raise invalid(f"will not replace {output}; name another file with --output ({error})") from None
    fit = fit_probes(source, chip=arguments.chip, progress=lambda kinds: with_progress(kinds, "Fitting"))
    if fit.has_findings:
        fit.save(output)
    if arguments.json:
        print_json({**fit.to_dict(), "chip_file": str(output) if fit.has_findings else None})
    else:
        console().print(fit)
        kept = f"; {output} is from an earlier fit" if output.exists() else ""
        print(f"\nWrote {output}" if fit.has_findings else f"\nWrote no chip file{kept}")
    return 0 if fit.passed else 1
