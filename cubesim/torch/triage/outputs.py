"""One recorded tensor against its replay. Every difference in float arithmetic goes to `diagnose`."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from cubesim.analysis.diagnose import Diagnosis, diagnose
from cubesim.errors import CubeSimError, invalid
from cubesim.ops.vector.casts import cast
from cubesim.torch.dispatch import Simulated, as_tensors
from cubesim.torch.npu.operators import NPU_OPERATORS
from cubesim.torch.settings import Settings
from cubesim.torch.tensors import tensors_in
from cubesim.torch.triage.apis import CAST, PICKS
from cubesim.torch.triage.readings import Forward, Reading
from cubesim.torch.triage.running import Loader, Results, Run

# The simulation counts these as moves, though they or their gradients may add or round.
_MAY_ROUND = re.compile(r"arange|linspace|index_put|scatter")
_GRADIENT_MAY_ADD = re.compile(r"pad|pool|unfold|index|gather|take")
_FEW_STAGES = 2
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Answer(NamedTuple):
    verdict: Literal["exact", "rounding", "bug", "unjudged"]
    reason: str
    diagnosis: Diagnosis | None = None
    tensor: str | None = None  # the file that the verdict is about


_EXACT = Answer("exact", "Every element has the simulated bits.")


class Outputs:
    """Of the recorded tensors against the results of one reading."""

    def __init__(self, reading: Reading, run: Run, results: Results, load: Loader, settings: Settings) -> None:
        self._reading, self._run, self._results, self._load, self._chip = reading, run, results, load, settings.chip
        self._forward, self._is_gradient = reading[0].forward, reading[0].output_gradients is not None
        self._in_torch: Callable[[bool], Results] = cache(lambda wide: run.in_torch(wide).results(reading))

    def judge(self, recorded: Tensor, at: int) -> Answer:
        result = self._results[at]
        assert result is not None
        result = result.detach()
        if recorded.dtype != result.dtype:  # under autocast, a gradient is widened on its way to a float32 tensor
            if not (self._run.autocast and recorded.is_floating_point() and result.is_floating_point()):
                raise invalid("the replay gives another dtype than the recorded one")
            recorded = recorded.to(result.dtype)
        if same_bits(recorded, result):
            return _EXACT
        found = self._of_difference(recorded, result, at)
        if found.verdict == "bug" and (plain := self._plain(at)) is not None and same_bits(recorded, plain):
            return Answer("rounding", "These are the bits that torch gives on a CPU.")
        return found

    def _plain(self, at: int) -> Tensor | None:
        with suppress(CubeSimError):  # torch has no such operator
            result, simulated = self._in_torch(False)[at], self._results[at]
            if result is not None and simulated is not None and result.dtype == simulated.dtype:
                return result.detach()
        return None

    def _of_difference(self, recorded: Tensor, result: Tensor, at: int) -> Answer:
        log = self._run.log
        if self._forward.api.startswith("NPU.") and len(log) == 1:
            return _of_diagnosis(self._of_npu_gradient(recorded, result) if self._is_gradient else self._of_npu_call)
        by_torch = len(self._reading) > 1 or any(trace.report().counts.in_torch for trace in self._run.traces)
        # An operator is judged alone only if no rounded intermediate fed it, since the device's are not recorded.
        if not by_torch and all(any(_made(each, x) for x in self._results) for each in log):
            for each in log:
                if _made(each, result):
                    return _of_diagnosis(_by_operator(each, recorded, result))
        api = self._forward.api
        may_round = by_torch or log or _MAY_ROUND.search(api) or (self._is_gradient and _GRADIENT_MAY_ADD.search(api))
        if result.is_floating_point() and may_round:
            if (reference := self._in_torch(True)[at]) is None:
                raise invalid("it has no result in float64")
            return self._of_arrays(recorded, result, reference.detach(), at)
        if log:
            raise invalid("it rounds float arithmetic to integers in a way that cubesim cannot follow")
        return self._of_move(recorded, result)

    def _of_arrays(self, recorded: Tensor, result: Tensor, reference: Tensor, at: int) -> Answer:
        """With no one operator there are no other routes to try, but torch's own kernel is one."""
        diagnosis = diagnose(recorded, expected=result, reference=reference)
        if diagnosis.verdict != "bug":
            return _of_diagnosis(diagnosis)
        plain = self._plain(at)
        if plain is not None and (other := diagnose(recorded, expected=plain, reference=reference)).passed:
            return _of_diagnosis(other)
        # One early rounding moves many outputs alike, which can look like a bias.
        if len(self._run.log) > _FEW_STAGES and diagnosis.errors:
            device, simulation = diagnosis.errors
            if device.max_error <= 2 * simulation.max_error and device.relative_l2 <= 2 * simulation.relative_l2:
                raise invalid("it rounds many times, and its error is too near the limit to tell")
        return _of_diagnosis(diagnosis)

    @cached_property
    def _of_npu_call(self) -> Diagnosis:
        """Of all its results at once, since torch_npu packs some of them otherwise than cubesim's operator."""
        (args, kwargs, returned), operator = self._run.call, NPU_OPERATORS[self._forward.api.removeprefix("NPU.")]
        outputs: Any = [x and self._load(x) for x in self._forward.outputs]
        outputs = outputs[0] if isinstance(returned, Tensor) else type(returned)(outputs)
        output, call = operator.read_output(outputs, *args, chip=self._chip, **kwargs), self._run.log[0].call
        return diagnose(output, call.operator, *call.args, **call.kwargs)

    def _of_npu_gradient(self, recorded: Tensor, result: Tensor) -> Diagnosis:
        (simulated,) = self._run.log
        if _made(simulated, result):
            return _by_operator(simulated, recorded, result)
        # Autograd has cast the operator's float32 gradient to the parameter's type.
        operator, args, kwargs = simulated.call
        references = tensors_in([as_tensors(operator.prepare(*args, **kwargs).reference())])
        for own, reference in zip(tensors_in([simulated.result]), references, strict=True):
            if same_bits(own.detach().to(result.dtype), result):
                return diagnose(recorded, expected=result, reference=reference)
        raise invalid("it has no result in float64")

    def _of_move(self, recorded: Tensor, result: Tensor) -> Answer:
        if not (wrong := _differing(recorded, result)).any():
            return Answer("rounding", "Only the sign of a zero or the bits of a NaN differ.")
        if self._forward.api in PICKS and not self._is_gradient:
            if not self._forward.kwargs.get("sorted", True):
                raise invalid("its order is free")
            if recorded.dtype == torch.int64 and _picks_equals(self._forward, self._load, recorded, result):
                return Answer("rounding", "It picks others of several equal values.")
        first = wrong.nonzero()[0].tolist()
        reason = f"It has one right result, and {int(wrong.sum()):,} of {wrong.numel():,} elements differ from it."
        reason += f" At {first}, {recorded[*first].item()} should be {result[*first].item()}."
        if not result.is_floating_point():
            return Answer("bug", reason)
        is_cast = self._forward.api == CAST and not self._is_gradient
        source = self._load(self._forward.inputs[0]) if is_cast else result
        diagnosis = diagnose(
            recorded, cast, source if source.is_floating_point() else result, result.dtype, chip=self._chip
        )
        return _of_diagnosis(diagnosis if is_cast else replace(diagnosis, subject=""))


def _of_diagnosis(diagnosis: Diagnosis) -> Answer:
    if diagnosis.verdict != "bug":
        return Answer(diagnosis.verdict, diagnosis.reason, diagnosis)
    return Answer("bug", f"{diagnosis.cause or 'cause unknown'}: {diagnosis.location}", diagnosis)


def _made(simulated: Simulated, x: Tensor | None) -> bool:
    return x is not None and any(_shares_memory(x, each) for each in tensors_in([simulated.result]))


def _shares_memory(x: Tensor, other: Any) -> bool:
    same_type = isinstance(other, Tensor) and x.dtype == other.dtype
    return same_type and x.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _by_operator(simulated: Simulated, recorded: Tensor, result: Tensor) -> Diagnosis:
    """`result` is a view of the operator's own, so `recorded` goes into the same place in a copy of that."""

    def as_the_operators(own: Any) -> Tensor | None:
        if not _shares_memory(result, own):
            return None
        copy = (
            own.detach().new_empty(0).set_(own.untyped_storage().clone(), own.storage_offset(), own.shape, own.stride())
        )
        copy.as_strided(result.shape, result.stride(), result.storage_offset()).copy_(recorded)
        return copy

    own, (operator, args, kwargs) = simulated.result, simulated.call
    output = tuple(map(as_the_operators, own)) if isinstance(own, tuple) else as_the_operators(own)
    return diagnose(output, operator, *args, **kwargs)


def _picks_equals(forward: Forward, load: Loader, recorded: Tensor, result: Tensor) -> bool:
    """Whether the recorded indices are distinct, and lead to the same values as the replay's."""
    position, default = PICKS[forward.api]
    axis = forward.args[position] if len(forward.args) > position else forward.kwargs.get("dim", default)
    if not isinstance(axis, int | None):
        return False
    x = load(forward.inputs[0])
    if axis is None:
        x, axis, recorded, result = x.flatten(), 0, recorded.flatten(), result.flatten()
    elif recorded.ndim < x.ndim:
        recorded, result = recorded.unsqueeze(axis), result.unsqueeze(axis)
    if recorded.min() < 0 or recorded.max() >= x.shape[axis] or not recorded.sort(axis)[0].diff(dim=axis).all():
        return False
    return not _differing(x.gather(axis, recorded), x.gather(axis, result)).any()


def same_bits(x: Tensor, y: Tensor) -> bool:
    return x.dtype == y.dtype and torch.equal(*(each.view(_BITS[x.itemsize]) for each in (x, y)))


def _differing(x: Tensor, y: Tensor) -> Tensor:
    return (x != y) & ((x == x) | (y == y))
