"""The `simulate` block."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from cubesim.errors import CubeSimError
from cubesim.hardware.lookup import ChipLike
from cubesim.ops.plan import intercepting
from cubesim.torch.dispatch import Dispatcher, Simulated
from cubesim.torch.functions import Layers
from cubesim.torch.routes import name_of
from cubesim.torch.settings import Settings
from cubesim.torch.threads import watching_other_threads
from cubesim.torch.trace import Trace

T = TypeVar("T")


class NotSimulatedWarning(UserWarning):
    """Part of the block did not run as asked: torch computed a matrix operation, or an option had no effect."""


def simulate(
    chip: ChipLike | None = None,
    *,
    cube_math_type: int | str | Mapping[str, int | str] | None = None,
    mx: Any = None,
    mx_scale_alg: int = 0,
    mx_skip: str | Iterable[str] = (),
    quant: str | None = None,
    quant_group_size: int | None = None,
    quant_skip: str | Iterable[str] = (),
    trace: bool = True,
) -> AbstractContextManager[Trace]:
    """A `with` block in which torch's products, attention, norms, softmax and activations run on the chip.

    `chip` is the 910B by default, or the 950 with `mx`. `cube_math_type` is one value, or a dict with "conv" and
    "matmul"; by default they are torch_npu's, HF32 for convolutions alone. `mx` quantises both operands of each linear
    layer's forward product: "mxfp8", "mxfp4", an element type, or a pair (activations, weights). `quant` does the like
    in integers: "w8a8", "w8a16" or "w4a16". `mx_skip` and `quant_skip` have names or glob patterns of modules to leave
    out. `trace=False` measures no errors, and so needs no float64 run.
    """
    settings = Settings.parse(
        chip,
        cube_math_type=cube_math_type,
        mx=mx,
        mx_scale_alg=mx_scale_alg,
        mx_skip=mx_skip,
        quant=quant,
        quant_group_size=quant_group_size,
        quant_skip=quant_skip,
    )
    return _warning_afterwards(Dispatcher(Trace(settings, trace)))


def replay(settings: Settings, function: Callable[[], T]) -> tuple[T, list[Simulated], Trace]:
    """What `function` returns on the chip, each cubesim call that it came to, and the counts. It gives no warning."""
    dispatcher = Dispatcher(Trace(settings, measures=False))
    dispatcher.log = []
    with simulating(dispatcher) as trace:
        return function(), dispatcher.log, trace


@contextmanager
def simulating(dispatcher: Dispatcher) -> Iterator[Trace]:
    if any(isinstance(mode, Dispatcher) for mode in _get_current_dispatch_mode_stack()):
        raise CubeSimError("simulate blocks cannot be nested: leave one before entering the next")
    trace = dispatcher.trace
    with (
        _one_torch_thread(),
        intercepting(dispatcher.run_own_operator),
        dispatcher,
        Layers(dispatcher),
    ):
        yield trace


@contextmanager
def _warning_afterwards(dispatcher: Dispatcher) -> Iterator[Trace]:
    trace = dispatcher.trace
    watching = watching_other_threads(lambda op: trace.add_skipped(name_of(op), "it ran on another thread"))
    with simulating(dispatcher), watching:
        yield trace
    for message in shortfalls(trace):
        warnings.warn(message, NotSimulatedWarning, stacklevel=3)


def shortfalls(trace: Trace) -> Iterator[str]:
    report, how = trace.report(), trace.settings.quantisation
    if skipped := dict.fromkeys(f"{each.operation} ({each.reason})" for each in report.not_simulated):
        yield f"torch, not the simulated chip, computed {', '.join(skipped)}"
    if how and (unused := sorted(set(how.skip) - trace.matched_patterns)):
        yield f"{how.keyword}_skip has {unused}, but no linear layer of such a name ran"
    if how and report.in_order and all(row.operation != how.role for row in report.in_order):
        scope = "F.linear and products with a 2-D parameter, outside TorchScript"
        yield f"{how.keyword} quantised nothing: it applies to {scope}"


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Torch's threads spin after each operator, on the cores that cubesim's need next. Their count also orders sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
