"""Judge correct outputs and planted faults with `diagnose`, and with the default standard of `compare`."""

import argparse
import fnmatch
from collections import Counter, defaultdict

from benchmarks.fault_study.jobs import RECIPES
from benchmarks.fault_study.runner import Result, study_all
from benchmarks.fault_study.trials import Setting


def print_table(results: list[Result]) -> None:
    rows: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        if result.fault:
            counts = {"faulty": 1, "caught": result.verdict == "bug", "right cause": result.right}
            counts["compare catches"] = not result.standard_passes
        else:
            counts = {"correct": 1, "false alarms": not result.right, "compare fails": not result.standard_passes}
        for group in (RECIPES[result.setting.name].family, result.setting.name.partition("/")[0] + "/"):
            rows[group].update({column: int(count) for column, count in counts.items()})
    columns = ["correct", "false alarms", "compare fails", "faulty", "caught", "right cause", "compare catches"]
    print(" " * 20, *(f"{column:>16}" for column in columns))
    for group in sorted(rows, key=lambda group: group.endswith("/")):
        row = rows[group]
        shares = {c: f" ({row[c] / row['faulty']:6.1%})" for c in columns[-3:] if row["faulty"]}
        print(f"{group:20}", *(f"{str(row[column]) + shares.get(column, ''):>16}" for column in columns))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fault_study", description=__doc__)
    parser.add_argument("jobs", nargs="*", help="only those whose names match these patterns, such as 'open_*/conv*'")
    parser.add_argument("--seed", type=int, default=0, help="another draw of the data")
    parser.add_argument("--misses", action="store_true", help="list the wrong answers")
    parser.add_argument(
        "--show",
        nargs=5,
        metavar=("JOB", "DTYPE", "DATA", "CHIP", "SOURCE"),
        help="print the diagnosis of one line of --misses",
    )
    arguments = parser.parse_args()
    if arguments.show:
        setting = Setting(*arguments.show[:4], arguments.seed)
        print(setting.diagnose(setting.output(arguments.show[4])))
        return
    patterns = arguments.jobs or ["*"]
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(RECIPES, pattern)]:
        parser.error(f"no job matches {', '.join(unknown)}; the jobs are {', '.join(RECIPES)}")

    results = study_all(
        [name for name in RECIPES if any(fnmatch.fnmatch(name, each) for each in patterns)], arguments.seed
    )
    print_table(results)
    print(f"{len({result.fault for result in results} - {None})} faults were more than rounding on some data.")
    for result in results if arguments.misses else ():
        if not result.right:
            wanted = " or ".join(sorted(result.fault.causes)) or "bug" if result.fault else "a pass"
            print(f"{result.setting} {result.source}: {result.verdict}, {result.cause}; wanted {wanted}")


if __name__ == "__main__":
    main()
