"""Print every speed ratio beside its peer and target: `python -m benchmarks [SUITE ...]`."""

import os
import pkgutil
import sys
from importlib import import_module
from pathlib import Path


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1e6:.3g} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.3g} ms"
        if seconds < 1
        else f"{seconds:.3g} s"
    )


def main(names: list[str]) -> None:
    # Peers run at their best, so OpenBLAS picks its own kernel. This must precede the import of NumPy.
    for pinned in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(pinned, None)
    os.environ["TRITON_INTERPRET"] = "1"  # for Triton as a peer, before anything imports it
    suites = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("suites"))])]
    if unknown := set(names) - set(suites):
        sys.exit(f"usage: python -m benchmarks [{' | '.join(suites)}] ...; got {', '.join(unknown)}")
    print("| Work | Peer | cubesim | Peer's time | Speed | Target |\n|---|---|--:|--:|--:|--:|")
    for name in names or suites:
        for row in import_module(f"benchmarks.suites.{name}").rows():
            target = "" if row.target is None else f"{row.target:g}x{'' if row.ratio >= row.target else ' **missed**'}"
            cells = (
                row.work,
                row.peer,
                duration(row.seconds),
                duration(row.peer_seconds),
                f"{row.ratio:,.2f}x",
                target,
            )
            print("|", " | ".join(cells), "|", flush=True)


main(sys.argv[1:])
