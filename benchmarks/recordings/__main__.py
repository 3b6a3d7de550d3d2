"""Rebuild every published device output, and print it beside cubesim's and its rivals'."""

import argparse
import os
from pathlib import Path

from benchmarks.recordings import attention, cube, statistics, vector_unit
from benchmarks.recordings.recording import NoDataError, Sources

RECORDINGS = (
    *(cube.gemm_910b, cube.gemv_910b, cube.conv_hf32, cube.tik_conv, cube.matmul_950),
    *(vector_unit.gemv_910b, vector_unit.sinh, vector_unit.exp_910b, vector_unit.exp_950),
    attention.attention_950,
    *(statistics.fp32_910b, statistics.effective_bits, statistics.bf16_error_ratio),
    *(statistics.bf16_950, statistics.mx_950),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recordings", description=__doc__)
    parser.add_argument("--clones", type=Path, metavar="FOLDER", help="holds the sources' repositories as OWNER/NAME")
    vectors = os.environ.get("CUBESIM_VECTORS")
    sources = Sources(parser.parse_args().clones, Path(vectors) if vectors else None)
    for build in RECORDINGS:
        print(f"\n{build.__doc__}")
        try:
            recording = build(sources)
        except NoDataError as error:
            print(f"  Skipped: {error}.")
            continue
        print(f"  {recording.measure}\n  {'device':42}{recording.device}".replace("'", ""))
        for name, model in recording.models.items():
            print(f"  {name:42}{model()}".replace("'", ""), flush=True)


if __name__ == "__main__":
    main()
