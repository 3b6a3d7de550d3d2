"""`cubesim chips`."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cubesim.cli.common import add_chip_option, add_json_option, console, print_json
from cubesim.hardware.chip import Chip
from cubesim.hardware.chips import CHIPS
from cubesim.hardware.lookup import get_chip
from cubesim.report.display import Heading, Printable, Section, Table


@dataclass(repr=False)
class _Listing(Printable):
    chip: Chip

    def sections(self) -> Iterator[Section]:
        chip = self.chip
        yield Heading(f"{chip}, arch {chip.arch}{'' if chip.units else ' (lerp only)'}")
        yield ", ".join(chip.soc_names)
        yield Table(
            ("parameter", "value", "evidence"), [(c.subject, c.value, c.evidence) for c in chip.claims()], "lll"
        )
        yield from (f"- {claim.subject}: {claim.note}" for claim in chip.claims() if claim.note)

    def to_dict(self) -> dict[str, Any]:
        chip, parameters = self.chip, [claim.to_dict() for claim in self.chip.claims()]
        return {"name": chip.name, "arch": chip.arch, "soc_names": chip.soc_names, "parameters": parameters}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples:\n  cubesim chips\n  cubesim chips --chip Ascend910B3 --json"
    add_chip_option(parser)
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    listings = [_Listing(chip) for chip in ([get_chip(arguments.chip)] if arguments.chip else CHIPS)]
    if arguments.json:
        print_json([listing.to_dict() for listing in listings])
    else:
        for listing in listings:
            console().print(listing, "")
    return 0
