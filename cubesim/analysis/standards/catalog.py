"""Every standard by name, and the results that it applies to."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from cubesim.analysis.standards import atk, cann, identity, msprobe, samples
from cubesim.analysis.standards.base import LEVELS, LIMITS, ComparedCase, Ruling, none_of
from cubesim.errors import invalid

_PLAIN = (*atk.KINDS, "hf32")
_TABLED = tuple(LIMITS)
_EIGHT_BIT = ("e4m3", "e5m2", "hifloat8")
_UNKNOWN = ("default", "double_benchmark", "random_bm")


@dataclass(frozen=True, eq=False)
class Standard:
    name: str
    rule: Callable[..., Ruling]
    kinds: tuple[str, ...] | None = None  # the dtypes that it has limits for; None for all
    needs_baseline: bool = False
    presets: Mapping[str, Any] = field(default_factory=dict)
    aliases: tuple[str, ...] = ()
    extra_options: tuple[str, ...] = ()
    listed_for: tuple[str, ...] | None = None  # the dtypes for which "all" shows it, if fewer than `kinds`

    @property
    def uses_baseline(self) -> bool:
        return self.needs_baseline or self.rule in (cann.cann_bench, msprobe.ulp_rule)

    @cached_property
    def options(self) -> tuple[str, ...]:
        parameters = inspect.signature(self.rule).parameters.values()
        return (*(each.name for each in parameters if each.kind is each.KEYWORD_ONLY), *self.extra_options)

    def is_listed(self, case: ComparedCase) -> bool:
        kinds = self.kinds if self.listed_for is None else self.listed_for
        return kinds is None or case.kind in kinds

    def apply(self, case: ComparedCase, options: Mapping[str, Any]) -> Ruling:
        for option in options:
            if option not in self.options:
                raise invalid(f"{self.name} has no option {option!r}; it takes {', '.join(self.options) or 'none'}")
        if self.kinds is not None and case.kind not in self.kinds:
            return self._substitute(case, options)
        if self.needs_baseline and case.baseline is None:
            raise invalid(f"{self.name} needs a baseline: the same result from a GPU or CPU, at the same precision")
        return self.rule(case, **{**self.presets, **options})

    def _substitute(self, case: ComparedCase, options: Mapping[str, Any]) -> Ruling:
        """What the vendor's test kit does with a dtype that the standard has no limits for."""
        if (case.kind != "integer" and self.rule not in (cann.mixed, cann.dual)) or self.rule is identity.requant:
            raise invalid(f"{self.name} is for {', '.join(self.kinds or ())} results, got {case.format}")
        name = "requant" if case.kind in _EIGHT_BIT else "exact"
        ruling = STANDARDS[name].rule(case)
        checks = [*ruling.checks, none_of(cann.UNMATCHED, case.metrics.non_finite)]
        note = f"{self.name} has no limits for {case.format}, so the rule is {name}"
        return replace(ruling, checks=checks, notes=[note + (f", without {', '.join(options)}" if options else "")])


_ROWS = (
    Standard("mixed", cann.mixed, _TABLED),
    Standard("mere_mare", cann.mere_mare, _TABLED),
    Standard("cann_bench", cann.cann_bench, listed_for=(*_TABLED, "integer")),
    *(
        Standard(
            f"dual_{level.lower()}", cann.dual, _TABLED, True, {"level": level}, ("dual",) if level == "L1" else ()
        )
        for level in LEVELS
    ),
    *(
        Standard(
            f"atk_{type}",
            atk.single_bm,
            _PLAIN,
            presets={"type": type},
            aliases=(type, f"single_bm_{type}", *(["single_bm"] if type == "high_precision" else [])),
            extra_options=atk.OVERRIDES,
        )
        for type in atk.TYPES
    ),
    Standard(
        "atk_cv_fused",
        atk.cv_fused_double_benchmark,
        _PLAIN,
        True,
        aliases=("cv_fused_double_benchmark",),
        extra_options=atk.OVERRIDES,
    ),
    Standard("msprobe_absolute", msprobe.absolute, _PLAIN, aliases=("absolute",)),
    Standard("msprobe_thousandth", msprobe.thousandth, _PLAIN, aliases=("thousandth",)),
    Standard("msprobe_ulp", msprobe.ulp_rule, _PLAIN, aliases=("ulp",)),
    Standard("msprobe_benchmark", msprobe.benchmark, _PLAIN, True, aliases=("benchmark",)),
    Standard("msprobe_precheck", msprobe.precheck, _PLAIN, aliases=("precheck",)),
    Standard("msprobe_dump", msprobe.dump, aliases=("dump",)),
    Standard("catlass", samples.compare_data, aliases=("comparedata",)),
    Standard("catlass_bf16", samples.compare_data_bfloat16, aliases=("comparedatabfloat16",), listed_for=("bf16",)),
    Standard(
        "catlass_metrics",
        samples.compute_error_metrics,
        needs_baseline=True,
        aliases=("computeerrormetrics",),
        listed_for=_PLAIN,
    ),
    Standard("catlass_55", samples.example_55, needs_baseline=True, listed_for=_PLAIN),
    Standard("catlass_62", samples.example_62, needs_baseline=True, listed_for=("e4m3",)),
    Standard("catlass_62_scales", samples.example_62_scales, needs_baseline=True, listed_for=()),
    Standard("verify_result", samples.verify_result),
    Standard("requant", identity.requant, _EIGHT_BIT),
    Standard("stand_quantize", identity.stand_quantize, aliases=("quantize",), listed_for=("integer",)),
    Standard("equal", identity.equal, aliases=("msprobe_binary", "binary"), listed_for=("integer",)),
    Standard("exact", identity.exact, aliases=("bit_exact", "md5")),
)
STANDARDS = {standard.name: standard for standard in _ROWS}
_BY_NAME = {name: standard for standard in _ROWS for name in (standard.name, *standard.aliases)}


def get_standard(name: Any) -> Standard:
    """The standard with this name, or with the vendor's, in any letter case."""
    word = str(name).strip().lower().replace("-", "_")
    if word in _UNKNOWN:
        raise invalid(f"ATK's {word!r} rule is not known; the nearest are single_bm and cv_fused_double_benchmark")
    if word not in _BY_NAME:
        raise invalid(f"standard must be all or one of {', '.join(STANDARDS)}, got {name!r}")
    return _BY_NAME[word]
