"""How far the choices that a correct implementation is free to make move a model's output."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubesim.errors import invalid
from cubesim.formats.blocks import chunks
from cubesim.hardware.lookup import ChipLike
from cubesim.report.display import Heading, Printable, Section, Table, counted, number, percent
from cubesim.report.metrics import measure, ratio
from cubesim.torch.choices import Choosing
from cubesim.torch.report import Counts
from cubesim.torch.settings import Settings, as_patterns
from cubesim.torch.simulation import NotSimulatedWarning, shortfalls, simulating
from cubesim.torch.tensors import tensors_in

# The usual names of the last linear layer of attention and of an MLP, which tensor parallelism cuts along K.
ROW_PARALLEL = tuple(
    f"*{name}"
    for name in "o_proj out_proj down_proj c_proj output.dense dense_4h_to_h linear_proj fc2 linear2 wo w2".split()  # noqa: SIM905
)


class Shift(NamedTuple):
    """How far one choice moves the output from the default run's. The last three read its last axis as logits."""

    choice: str
    relative_l2: float
    max_error: float
    max_log_probability: float  # of the default run's likeliest token at each position
    mean_log_probability: float
    top1_changed: float  # the share of positions with another likeliest token


@dataclass(frozen=True, repr=False)
class Spread(Printable):
    settings: Settings
    rows: tuple[Shift, ...]  # the largest first
    counts: Counts  # of the default run

    @property
    def largest(self) -> Shift:
        """Each figure's maximum over the choices."""
        return Shift(
            "any", *(max((getattr(row, name) for row in self.rows), default=0.0) for name in Shift._fields[1:])
        )

    def to_dict(self) -> dict[str, Any]:
        rows = [row._asdict() for row in self.rows]
        return self.settings.to_dict() | {"largest": self.largest._asdict(), "rows": rows}

    def sections(self) -> Iterator[Section]:
        most, moved = self.largest, [row for row in self.rows if row.max_error]
        yield Heading(f"{self.settings.chip}: legal choices move the output by up to {number(most.max_error)}")
        if moved:
            yield (
                f"As logits: the likeliest token's log-probability moves by up to {number(most.max_log_probability)}, "
                f"and the token changes at up to {percent(most.top1_changed)} of positions."
            )
            cells = [(*row[:-1], percent(row.top1_changed)) for row in moved]
            yield Table(("choice", "rel. L2", "max", "log-prob", "its mean", "top-1"), cells)
        if idle := len(self.rows) - len(moved):
            yield f"{counted(idle, 'choice')} changed no bit."
        yield f"Each run had {self.counts}."


def spread(
    function: Callable[..., Any],
    *args: Any,
    chip: ChipLike | None = None,
    row_parallel: str | Iterable[str] = ROW_PARALLEL,
    **options: Any,
) -> Spread:
    """Run `function(*args)` on the chip, then again under each legal choice, and report how far its output moves.

    The choices are the operators' other routes (orders and splits of K, attention's blocks, orders of sums), the adders
    that the evidence leaves open, a GPU's adder, and tensor parallelism in the modules that `row_parallel` names. The
    output is the first float tensor returned, or its `logits`. `options` are those of `simulate`, without `trace`.
    """
    settings, patterns = Settings.parse(chip, **options), as_patterns(row_parallel, "row_parallel")

    def run(choice: str | None) -> tuple[Tensor, Choosing]:
        dispatcher = Choosing(settings, choice, patterns)
        with torch.random.fork_rng(devices=[]), simulating(dispatcher):
            result = function(*args)
        return _output_of(result).detach().clone(), dispatcher

    (default, first), (again, _) = run(None), run(None)
    if default.shape != again.shape or measure(again, default).differing:
        raise invalid("two runs of the function differ: it must not change its own state, such as a cache or a weight")
    for message in shortfalls(first.trace):
        warnings.warn(message, NotSimulatedWarning, stacklevel=2)
    shifts = [_shift(choice, run(choice)[0], default) for choice in first.offered]
    return Spread(settings, tuple(sorted(shifts, key=lambda row: -row.relative_l2)), first.trace.report().counts)


def _output_of(result: Any) -> Tensor:
    if isinstance(result, Mapping):
        result = result["logits"] if "logits" in result else list(result.values())
    for x in tensors_in([result]):
        if x.is_floating_point() and x.numel():
            return x
    raise invalid(f"the function must return a float tensor, such as logits, not tokens; got {type(result).__name__}")


def _shift(choice: str, output: Tensor, default: Tensor) -> Shift:
    if output.shape != default.shape:
        shapes = f"{tuple(output.shape)}, not {tuple(default.shape)}"
        raise invalid(f"under {choice!r} the output has shape {shapes}: score fixed tokens instead of generating")
    error = measure(output, default)
    ours, theirs = (x.reshape(-1, *x.shape[-1:] or [1]) for x in (default, output))
    likeliest = ours.argmax(1, keepdim=True)
    parts = []
    for rows, *_ in chunks(tuple(ours.shape), 1):
        one, other = (x[rows].double().log_softmax(1).gather(1, likeliest[rows]) for x in (ours, theirs))
        parts.append((one - other).abs().where(one.isfinite(), 0).nan_to_num(torch.inf, torch.inf))
    gaps, changed = torch.cat(parts), int((theirs.argmax(1, keepdim=True) != likeliest).sum())
    largest, mean = gaps.max().item(), gaps.mean().item()
    return Shift(choice, error.relative_l2, error.max_error, largest, mean, ratio(changed, len(ours)))
