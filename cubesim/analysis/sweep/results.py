"""What a sweep gives."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cubesim.formats.arguments import shape_text
from cubesim.report.display import Heading, Printable, Section, Table, counted, status
from cubesim.report.metrics import Metrics
from cubesim.version import __version__

# What decides a result besides its case. NumPy may change its random draws in any feature release.
RELEASE = f"cubesim {__version__}, NumPy {'.'.join(np.__version__.split('.')[:2])}"
_WORST_SHOWN = 10


@dataclass(frozen=True)
class Result:
    """One case. If it was skipped, `metrics` is None and `reason` says why."""

    key: str
    name: str
    seed: int
    shape: tuple[int, ...] = ()
    dtype: str = ""
    digest: str = ""  # of the output's bits
    metrics: Metrics | None = None
    passed: bool | None = None  # None unless a standard judged the case
    reason: str = ""
    standard: str | None = None
    baseline: str | None = None
    release: str = RELEASE

    @property
    def skipped(self) -> bool:
        return self.metrics is None

    @property
    def outcome(self) -> str:
        """What became of a case that has a `reason`."""
        return f"{'skipped' if self.skipped else 'passed' if self.passed else 'failed'}: {self.reason}"

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"shape": list(self.shape), "metrics": self.metrics and dict(vars(self.metrics))}


@dataclass(frozen=True, repr=False)
class Sweep(Printable):
    """The results in the order of the cases.

    `resumed` of them came from the results file; `outdated` ran again because the file's were another release's.
    """

    results: tuple[Result, ...]
    standard: str | None = None
    resumed: int = field(default=0, compare=False)
    outdated: int = field(default=0, compare=False)
    allow_skipped: bool = field(default=False, compare=False)

    def __bool__(self) -> bool:
        return self.passed is not False

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __getitem__(self, index: int) -> Result:
        return self.results[index]

    @property
    def skipped(self) -> list[Result]:
        return [result for result in self if result.skipped]

    @property
    def failed(self) -> list[Result]:
        return [result for result in self if result.passed is False]

    @property
    def passed(self) -> bool | None:
        """False if a case failed or was skipped, or none ran. Otherwise true, or None without a standard."""
        skipped = len(self.skipped)
        if self.failed or skipped == len(self) or (skipped and not self.allow_skipped):
            return False
        return None if self.standard is None else True

    def worst(self, count: int = _WORST_SHOWN) -> list[Result]:
        """Failed cases first, then by relative L2 error."""
        ran = [(each.passed is False, each.metrics.relative_l2, each) for each in self if each.metrics]
        return [entry[2] for entry in sorted(ran, key=lambda entry: entry[:2], reverse=True)[:count]]

    def summary(self) -> Iterator[Section]:
        parts = [f"{len(self) - len(self.skipped):,} ran", f"{len(self.skipped):,} skipped"]
        if self.standard is not None:
            parts.append(f"{len(self.failed):,} failed {self.standard}")
        resumed = f" ({self.resumed:,} from the results file)" if self.resumed else ""
        yield Heading(f"{counted(len(self), 'case')}{resumed}: {', '.join(parts)}", self.passed)
        if self.passed is False and not self.failed:
            yield "FAIL: no case ran." if len(self.skipped) == len(self) else "FAIL: not every case ran."
        if self.outdated:
            yield f"{counted(self.outdated, 'case')} ran again, as the file had only another release's results."
        if (releases := Counter(result.release for result in self)).keys() - {RELEASE}:
            yield from (f"- {count:,} by {release}" for release, count in releases.items())

    def table(self, results: Sequence[Result]) -> Table:
        """The error of those of `results` that ran."""
        columns = ["case", "output", "dtype", "rel L2", "max error"]
        if self.standard is not None:
            columns.append("")
        rows = []
        for each in results:
            if each.metrics:
                verdict = "" if each.passed is None else status(each.passed)
                row = each.name, shape_text(each.shape), each.dtype, each.metrics.relative_l2, each.metrics.max_error
                rows.append([*row, verdict][: len(columns)])
        return Table(columns, rows, "lllrr")

    def sections(self) -> Iterator[Section]:
        yield from self.summary()
        if worst := self.worst():
            yield self.table(worst)
        if (more := len(self) - len(self.skipped) - len(worst)) > 0:
            yield f"The other {more:,} are no worse."
        reasons = Counter(result.outcome for result in self if result.reason and result.passed is not False)
        yield from (f"- {count:,} {outcome}" for outcome, count in reasons.most_common(_WORST_SHOWN))

    def to_dict(self) -> dict[str, Any]:
        return {
            "cases": len(self),
            "skipped": len(self.skipped),
            "failed": len(self.failed),
            "resumed": self.resumed,
            "outdated": self.outdated,
            "standard": self.standard,
            "passed": self.passed,
            "results": [result.to_dict() for result in self],
        }
