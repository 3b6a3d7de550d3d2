"""One call under every cube_math_type and chip, side by side."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from cubesim.analysis.predict.budget import RANGE_EVENTS, Range
from cubesim.analysis.predict.prediction import report_on
from cubesim.analysis.predict.report import Report, Reports
from cubesim.analysis.predict.variants import Tolerance
from cubesim.errors import CubeSimError, invalid
from cubesim.formats.arguments import shape_text
from cubesim.formats.catalog import Rounding
from cubesim.hardware.chip import Chip
from cubesim.hardware.lookup import ChipLike, get_chip
from cubesim.ops.invocation import Invocation, bind
from cubesim.ops.plan import Plan
from cubesim.ops.precision import CubeMathType
from cubesim.ops.rivals import leaves_math_type_open
from cubesim.report.display import Heading, Printable, Section, Table, counted
from cubesim.report.metrics import Metrics
from cubesim.report.plots import draw_bars, draw_errors, new_figure, save_figure

CHIPS = ("910b", "950")


class Setting(NamedTuple):
    chip: Chip
    cube_math_type: CubeMathType | None  # None if the call leaves no choice
    truncating: bool = False  # as the vendor's golden does, instead of rounding to HF32

    @property
    def number(self) -> str:
        return "as called" if self.cube_math_type is None else str(self.cube_math_type.value)

    def __str__(self) -> str:
        if self.cube_math_type is None:
            return self.number
        name = "HF32, truncating" if self.truncating else self.cube_math_type.name.removesuffix("_PRECISION")
        return f"{self.number} {name}"

    def applied_to(self, invocation: Invocation) -> Invocation:
        chip = get_chip(self.chip, hf32_rounding="truncate") if self.truncating else self.chip
        on_chip = invocation.on(chip)
        return on_chip if self.cube_math_type is None else on_chip.changed(cube_math_type=self.cube_math_type)


class SurveyRow(NamedTuple):
    setting: Setting
    plan: Plan
    metrics: Metrics
    ranges: tuple[Range, ...]
    passes_mixed: bool
    tolerance: Tolerance


@dataclass(frozen=True, repr=False, eq=False)
class Survey(Printable):
    """The error under each setting. For an operator with several results, it is that of the worst."""

    invocation: Invocation
    rows: tuple[SurveyRow, ...]
    refused: tuple[tuple[Setting, str], ...]
    subject: str  # what the figures are of

    def sections(self) -> Iterator[Section]:
        yield Heading(str(self.invocation))
        yield f"Error against float64 of {self.subject}"
        table: list[list[Any]] = []
        for chip, rows in groupby(self.rows, lambda row: row.setting.chip):
            table += [[str(chip)], *_table_rows(list(rows))]
        yield Table(["cube_math_type", "cube", "rel L2", "max err", "bias", "bits", "rtol", "atol"], table, "ll")
        yield "rtol, atol: the tolerance that a correct kernel meets on this data."
        if any(row.setting.truncating for row in self.rows):
            yield "truncating: as the vendor's convolution golden makes HF32; the cube rounds."
        yield from self._remarks()
        yield self._assumptions()

    def to_dict(self) -> dict[str, Any]:
        def named(setting: Setting) -> dict[str, Any]:
            chip, type, truncating = setting
            number, name = (None, None) if type is None else (type.value, type.name)
            return {"chip": chip.name, "cube_math_type": number, "name": name, "truncating": truncating}

        rows = [
            named(row.setting)
            | {
                "kind": row.plan.kind,
                "metrics": row.metrics.to_dict(),
                "ranges": [each._asdict() for each in row.ranges],
                "tolerance": row.tolerance._asdict(),
                "passes_mixed": row.passes_mixed,
                "assumptions": [claim.to_dict() for claim in row.plan.claims],
                "notes": list(row.plan.notes),
            }
            for row in self.rows
        ]
        refused = [named(setting) | {"reason": reason} for setting, reason in self.refused]
        return {"operator": self.rows[0].plan.operator, "call": str(self.invocation), "rows": rows, "refused": refused}

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Every setting's effective bits, above the error under the first that uses HF32, or else the first."""
        shown = next((row for row in self.rows if row.plan.kind == "hf32"), self.rows[0]).setting
        invocation = shown.applied_to(self.invocation)
        report = _worst(report_on(invocation, invocation.reference()))
        figure = new_figure(10, 7)
        top, bottom = figure.subfigures(2, 1, height_ratios=(3, 5))
        bars: dict[str, dict[str, float]] = {}
        for row in self.rows:
            bars.setdefault(str(row.setting.chip), {})[str(row.setting)] = row.metrics.effective_bits
        draw_bars(top, bars, "effective bits", str(self.invocation))
        draw_errors(
            bottom, report.output, report.reference, title=f"{shown.chip}, {shown}", image_rank=report.image_rank
        )
        return save_figure(figure, path)

    def _remarks(self) -> Iterator[str]:
        facts = [(row.setting, _range_text(row.ranges)) for row in self.rows if any(map(str, row.ranges))]
        if not facts:
            yield "Nothing overflows, underflows or is subnormal."
        facts += [(row.setting, note) for row in self.rows for note in row.plan.notes]
        yield from self._by_settings([*facts, *((setting, f"refused: {why}") for setting, why in self.refused)])

    def _by_settings(self, facts: Iterable[tuple[Setting, str]]) -> Iterator[str]:
        """Each fact once, after the types and chips that it holds for."""
        settings: dict[str, list[Setting]] = {}
        for setting, fact in facts:
            if not setting.truncating:
                settings.setdefault(fact, []).append(setting)
        for fact, own in settings.items():
            types = {chip: [s.number for s in own if s.chip == chip] for chip in self._chips}
            scopes = {chip: ", ".join(numbers) for chip, numbers in types.items() if numbers}
            if own[0].cube_math_type is None:
                scope = " and ".join(chip.name.upper() for chip in scopes)
            elif len(scopes) == len(types) and len(set(scopes.values())) == 1:
                scope = f"Type {next(iter(scopes.values()))}"
            else:
                scope = " and ".join(f"{chip.name.upper()} type {numbers}" for chip, numbers in scopes.items())
            yield f"{scope}: {fact.rstrip('.')}."

    def _assumptions(self) -> Table:
        chips = list(dict.fromkeys(row.setting.chip for row in self.rows))
        cells: dict[str, dict[Chip, str]] = {}
        for row in self.rows:
            for claim in () if row.setting.truncating else row.plan.claims:
                cells.setdefault(claim.subject, {})[row.setting.chip] = f"{claim.evidence}: {claim.value}"
        rows = []
        for subject in sorted(cells, key=lambda subject: ("hf32_" not in subject, "accumulation" not in subject)):
            first, *rest = (cells[subject].get(chip, "-") for chip in chips)
            rows.append([subject, first, *("same" if text == first else text for text in rest)])
        return Table(["this rests on", *map(str, chips)], rows, "l" * (1 + len(chips)))

    @property
    def _chips(self) -> list[Chip]:
        settings = (*(row.setting for row in self.rows), *(setting for setting, _ in self.refused))
        return list(dict.fromkeys(setting.chip for setting in settings))


def survey(
    op: Any,
    /,
    *args: Any,
    chips: ChipLike | Sequence[ChipLike] = CHIPS,
    progress: Callable[[Sequence[Setting]], Iterable[Setting]] = iter,
    **kwargs: Any,
) -> Survey:
    """`op(*args, **kwargs)` on each of `chips`, under every cube_math_type if the call leaves that open."""
    invocation = bind(op, args, kwargs)
    types = list(CubeMathType) if leaves_math_type_open(invocation) else [None]
    chosen = kwargs.get("chip", chips)
    settings, refused = [], []
    for chip in dict.fromkeys(map(get_chip, chosen if isinstance(chosen, list | tuple) else [chosen])):
        for type in types:
            try:
                plan = Setting(chip, type).applied_to(invocation).plan
            except CubeSimError as error:
                refused.append((Setting(chip, type), error))
                continue
            settings.append(Setting(chip, type))
            if type is CubeMathType.USE_HF32 and plan.kind == "hf32" and chip.conv_hf32_rounding != Rounding.TRUNCATE:
                settings.append(Setting(chip, type, truncating=True))
    if not settings:
        raise refused[0][1] if refused else invalid("chips must name at least one chip")

    reference = settings[0].applied_to(invocation).reference()
    rows: list[SurveyRow] = []
    for setting in progress(settings):
        variant = setting.applied_to(invocation)
        # A function's plan is that of one step, and does not tell all that it does.
        twins = (row for row in rows if variant.call.tape is None and row.plan == variant.plan)
        if twin := next(twins, None):
            rows.append(twin._replace(setting=setting))
        else:
            rows.append(_row(setting, variant, reference))
    plan = rows[0].plan
    subject = f"{shape_text(plan.shape)} outputs"
    if isinstance(reference, tuple):
        subject = "the worst result"
    elif plan.kind and variant.call.tape is None:
        subject += f", {counted(plan.depth, 'product')} each"
    return Survey(invocation, tuple(rows), tuple((setting, str(error)) for setting, error in refused), subject)


def _row(setting: Setting, variant: Invocation, reference: Any) -> SurveyRow:
    report = _worst(report_on(variant, reference))
    return SurveyRow(
        setting, variant.plan, report.metrics, report.ranges, report.judge("mixed").passed, report.tolerance
    )


def _worst(report: Report | Reports) -> Report:
    return report.worst if isinstance(report, Reports) else report


def _range_text(ranges: tuple[Range, ...]) -> str:
    """Such as "no overflow; subnormal: 85 in x, 2 in w"."""
    parts = []
    for field, word in RANGE_EVENTS.items():
        if places := [f"{getattr(row, field):,} in {row.array}" for row in ranges if getattr(row, field)]:
            parts.append(f"{word} {', '.join(places)}")
        elif field == "overflows":
            parts.append("no overflow")
    return "; ".join(parts)


def _table_rows(rows: list[SurveyRow]) -> list[list[Any]]:
    if len(rows) > 1 and all(_cells(row) == _cells(rows[0]) for row in rows):
        numbers = dict.fromkeys(row.setting.number for row in rows)
        return [[", ".join(numbers), *_cells(rows[0])]]
    return [[str(row.setting), *_cells(row)] for row in rows]


def _cells(row: SurveyRow) -> list[str]:
    found = row.metrics
    error, largest, bias = (f"{x:.1e}" if x else "0" for x in (found.relative_l2, found.max_error, found.bias))
    return [row.plan.kind or "-", error, largest, bias, found.bits_text, *(f"{x:g}" for x in row.tolerance)]
