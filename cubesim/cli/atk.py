"""`cubesim atk`."""

import argparse
import logging
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import Progress

from cubesim import aclnn
from cubesim.analysis.sweep.cases import Case
from cubesim.analysis.sweep.results import Result, Sweep
from cubesim.analysis.sweep.runner import sweep
from cubesim.atk.case_file import MAX_ELEMENTS, MAX_PRODUCTS, load_cases
from cubesim.cli.common import add_chip_option, add_json_option, console, print_json, with_progress
from cubesim.errors import CubeSimError
from cubesim.files import save
from cubesim.report.display import Section

_CONNECT_SECONDS = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each case's inputs are drawn with its id as the seed, though not by ATK's\n"
        "generator. The error is against float64; it is not an ATK verdict.\n\n"
        "examples:\n"
        "  cubesim atk atk_aclnnConvolution.json --chip 950\n"
        "  cubesim atk cases.json --standard mixed --results run.jsonl\n"
        "  cubesim atk cases.json --id 16 --save tensors\n"
        "  cubesim atk cases.json --scheduler tcp://127.0.0.1:8786"
    )
    add = parser.add_argument
    add("cases", metavar="CASES.json", help="an ATK case file")
    add_chip_option(parser, "910b")
    add("--id", type=int, nargs="+", action="extend", metavar="N", help="run these cases only")
    add("--standard", metavar="S", help="also judge each output, as 'cubesim compare' does")
    add("--baseline", metavar="MODEL", help="hopper (the default), ampere or fma, for a dual standard")
    add("--results", metavar="FILE", help="append results to this file as they finish, and resume from it")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster at this address")
    add("--save", metavar="DIR", type=Path, help="write each case's tensors to DIR/ID/")
    add("--max-elements", type=int, default=MAX_ELEMENTS, metavar="N", help="skip larger cases (default 10^8)")
    add("--max-products", type=int, default=MAX_PRODUCTS, metavar="N", help="skip longer cases (default 10^12)")
    add("--allow-skipped", action="store_true", help="succeed even if cases were skipped, provided that some ran")
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    limits = {"max_elements": arguments.max_elements, "max_products": arguments.max_products}
    cases = load_cases(arguments.cases, chip=arguments.chip, ids=arguments.id, **limits)
    if missing := sorted(set(arguments.id or ()) - {case.seed for case in cases}):
        raise CubeSimError(f"{arguments.cases} has no case with id {', '.join(map(str, missing))}")
    if arguments.save:
        if len({case.seed for case in cases}) < len(cases):
            raise CubeSimError(f"--save names folders by case id, but ids repeat in {arguments.cases}")
        arguments.save.mkdir(parents=True, exist_ok=True)
    options = {"path": arguments.results, "standard": arguments.standard, "baseline": arguments.baseline}
    with _executor(arguments.scheduler) as executor, _progress(len(cases)) as advance:
        outcome = sweep(cases, executor=executor, on_result=advance, allow_skipped=arguments.allow_skipped, **options)
    if arguments.save:
        for case, result in with_progress(zip(cases, outcome, strict=True), "saving", len(cases)):
            if not result.skipped:
                _save(case, arguments.save / str(case.seed))
    if arguments.json:
        print_json(outcome.to_dict())
    else:
        console().print(_EveryCase(**vars(outcome)))
    return int(outcome.passed is False)


class _EveryCase(Sweep):
    def sections(self) -> Iterator[Section]:
        if len(self.skipped) < len(self):
            yield self.table(self.results)
        yield from (f"- {result.name} {result.outcome}" for result in self if result.reason)
        yield from self.summary()


def _save(case: Case, folder: Path) -> None:
    (operator, *values), options = case.arguments()
    folder.mkdir(exist_ok=True)
    for name, value in zip(aclnn.parameters(operator), values, strict=True):
        listed = {f"{name}.{i}": each for i, each in enumerate(value)} if isinstance(value, list) else {name: value}
        for stem, each in listed.items():
            if isinstance(each, np.ndarray):
                save(folder / f"{stem}.npy", each)
    result = case.op(operator, *values, **options)
    named = zip(aclnn.outputs(operator), result, strict=False) if isinstance(result, tuple) else [("output", result)]
    for name, output in named:
        if output is not None:
            save(folder / f"{name}.npy", output)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Result], None]]:
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("running", total=total)
        yield lambda result: progress.advance(task)


@contextmanager
def _executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise CubeSimError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
    if not address.strip():
        raise CubeSimError("--scheduler needs an address, such as tcp://127.0.0.1:8786")
    with ExitStack() as stack:
        logging.disable(logging.ERROR)  # Dask logs a traceback for each task that an interruption cuts off
        stack.callback(logging.disable, logging.NOTSET)
        try:
            client = stack.enter_context(Client(address, timeout=_CONNECT_SECONDS, set_as_default=False))
        except (OSError, ValueError) as error:
            raise CubeSimError(f"no Dask scheduler answers at {address!r}: {error}") from None
        if not client.nthreads():
            print(f"cubesim: waiting for a worker to join {address}", file=sys.stderr)
        yield client.get_executor(pure=False)
