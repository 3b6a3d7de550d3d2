"""One reading of a record, computed on the simulated chip or by plain torch."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from cubesim.errors import CubeSimError, invalid
from cubesim.files.msprobe import DumpedTensor
from cubesim.formats.arrays import allocate, to_tensor
from cubesim.ops.plan import Call
from cubesim.torch.dispatch import Dispatcher, Simulated
from cubesim.torch.settings import Settings
from cubesim.torch.simulation import replay, simulating
from cubesim.torch.table import Lowering
from cubesim.torch.tensors import map_leaves
from cubesim.torch.trace import Trace
from cubesim.torch.triage.apis import PICKS, checked_call
from cubesim.torch.triage.readings import Forward, Reading, Tensors, Term, dtype_of

Results = list[Tensor | None]

# Plain numbers set the size of what these return.
_SIZED = re.compile(r"\w+\.(repeat|tile|expand|broadcast_to|arange|linspace|eye|full|pad|interpolate)")
# The gradients of these depend on no value that they compute.
_LINEAR = re.compile(r"\w+\.(__r?)?(linear|matmul|b?mm|conv\w+|add|sub|mul|sum|mean|embedding)(__)?")
# Torch's kernels raise these for arguments that do not fit.
_REFUSALS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError, OverflowError)


class Unanswerable(CubeSimError):
    """No other reading of the record can do better."""


class Loader:
    """The tensors of one record, each read once."""

    def __init__(self) -> None:
        self._loaded: dict[int, tuple[DumpedTensor, Tensor]] = {}

    def __call__(self, x: DumpedTensor) -> Tensor:
        if id(x) not in self._loaded:
            with _reading():
                self._loaded[id(x)] = x, _load(x)
        return self._loaded[id(x)][1]

    def check_sums(self) -> None:
        """So that a damaged file is not blamed on the device."""
        with _reading():
            for x, _ in self._loaded.values():
                x.check_sums()


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (CubeSimError, OSError) as error:
        raise Unanswerable(f"a tensor's file is missing or damaged: {error}") from None


def _load(x: DumpedTensor) -> Tensor:
    if not math.prod(x.shape):
        return torch.empty(x.shape, dtype=dtype_of(x))
    tensor = to_tensor(x.load())
    if not isinstance(tensor, Tensor):
        raise invalid(f"torch has no dtype for {x.file_name}")
    return tensor


class _GraphOnly(Dispatcher):
    """Leaves the results of the chip's operators unwritten, where only autograd's graph is wanted."""

    def prepare(self, lowering: Lowering) -> list[Call]:
        return [call._replace(run=partial(allocate, call.plan.shape, call.plan.format)) for call in lowering.prepare()]


class Run:
    """Computes readings on the chip of `settings`, or with None in plain torch, and there in float64 if `wide`."""

    def __init__(self, load: Loader, settings: Settings | None, wide: bool = False) -> None:
        self._load, self._settings, self._wide = load, settings, wide
        # What gave the results. For a gradient, that leaves out the forward call.
        self.log: list[Simulated] = []
        self.traces: list[Trace] = []
        # The type that autocast gave the operands, which msprobe records as they were before.
        self.autocast: dict[int, torch.dtype] = {}
        self.call: tuple[list[Any], dict[str, Any], Any] = [], {}, None  # the forward call's arguments and result

    def in_torch(self, wide: bool) -> "Run":
        other = Run(self._load, None, wide)
        other.autocast = self.autocast
        return other

    def results(self, reading: Reading) -> Results:
        try:
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                return reduce(_added, map(self._of_term, reading))
        except CubeSimError:
            raise
        except _REFUSALS as error:
            raise invalid(f"torch refuses its recorded arguments: {str(error).partition(chr(10))[0][:200]}") from None

    def _of_term(self, term: Term) -> Results:
        forward, is_gradient = term.forward, term.output_gradients is not None
        with torch.set_grad_enabled(is_gradient):
            operands, outputs = self._forward_as_recorded(term)
            if not is_gradient:
                return outputs
            # The device's gradient was made from the device's output.
            for x, recorded in zip(outputs, () if _LINEAR.fullmatch(forward.api) else forward.outputs, strict=False):
                if (
                    x is not None
                    and recorded
                    and _may_replace(x, recorded, operands)
                    and (x.is_floating_point() or forward.api in PICKS)
                ):
                    x.data.copy_(self._load(recorded))
            return self._gradients(term, operands, outputs)

    def _forward_as_recorded(self, term: Term) -> tuple[dict[int, Tensor], Results]:
        forward = term.forward
        recorded = dtype_of(next(filter(None, forward.outputs)))
        floats = {dtype for x in forward.inputs if (dtype := dtype_of(x)).is_floating_point}
        may_be_autocast = self._settings and recorded.is_floating_point and floats - {recorded} and not forward.in_place
        if not may_be_autocast:
            return self._forward(term)
        try:
            operands, outputs = self._forward(term)
            if outputs[0] is not None and outputs[0].dtype == recorded:
                return operands, outputs
        except RuntimeError:  # mixed dtypes
            pass
        self.autocast[id(forward)] = recorded
        return self._forward(term)

    def _forward(self, term: Term) -> tuple[dict[int, Tensor], Results]:
        forward, operands = term.forward, {}
        is_gradient, autocast = term.output_gradients is not None, self.autocast.get(id(forward))
        for recorded in forward.inputs:
            x = self._load(recorded)
            x = self._widened(x.to(autocast) if autocast and x.is_floating_point() else x)
            wanted = recorded.requires_grad if term.inputs is None else recorded in term.inputs
            operands[id(recorded)] = x.detach().requires_grad_() if is_gradient and wanted else x

        def argument(x: Any) -> Any:
            is_float_type = isinstance(x, torch.dtype) and x.is_floating_point
            return torch.float64 if self._wide and is_float_type else operands.get(id(x), x)

        args, kwargs = map_leaves(argument, [forward.args, forward.kwargs])
        if _SIZED.fullmatch(forward.api):
            _check_size(forward, args, kwargs)
        call = partial(self._call, forward, args, kwargs)
        if is_gradient and self._settings and _LINEAR.fullmatch(forward.api):
            with simulating(_GraphOnly(Trace(self._settings, measures=False))):
                result = call()
        else:
            result = self._computed(call, kept=not is_gradient)
        self.call = args, kwargs, result
        return operands, _flat(result)

    def _call(self, forward: Forward, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if forward.api.endswith("fill_"):
            args = [args[0].clone(), *args[1:]]
        result = checked_call(forward.api, args, kwargs)
        return (
            result.to(dtype_of(next(filter(None, forward.outputs)))) if forward.in_place and not self._wide else result
        )

    def _gradients(self, term: Term, operands: dict[int, Tensor], outputs: Results) -> Results:
        given = [self._widened(self._load(x)) if x else None for x in term.output_gradients or ()]
        if term.inputs is None:
            if outputs[0] is None or (node := outputs[0].grad_fn) is None:
                raise Unanswerable("it returns its input, so that the gradient recorded for it is an earlier call's")
            return self._computed(partial(_of_node, node, given))
        pairs = [(x, dy) for x, dy in zip(outputs, given, strict=False) if x is not None and dy is not None]
        inputs = [operands[id(x)] for x in term.inputs if x]
        if not pairs or not inputs:
            raise invalid("it has no gradient of its own")
        ends, incoming = zip(*pairs, strict=True)
        found = iter(self._computed(lambda: torch.autograd.grad(ends, inputs, incoming, allow_unused=True)))
        return [next(found) if x else None for x in term.inputs]

    def _computed(self, function: Callable[[], Any], kept: bool = True) -> Any:
        if self._settings is None:
            return function()
        result, log, trace = replay(self._settings, function)
        if kept:
            self.log += log
            self.traces.append(trace)
        return result

    def _widened(self, x: Tensor) -> Tensor:
        return x.double() if self._wide and x.is_floating_point() else x


def _of_node(node: Any, given: Results) -> Results:
    """What one autograd node passes on, after the engine has summed it over broadcast axes."""
    found: Results = []
    handle = node.register_hook(lambda gradients, _: found.extend(gradients))
    starts = {GradientEdge(node, at): x for at, x in enumerate(given) if x is not None}
    ends = [GradientEdge(*each) for each in node.next_functions if each[0] is not None]
    torch.autograd.grad(list(starts), ends, list(starts.values()), allow_unused=True)
    handle.remove()
    return found


def _may_replace(output: Tensor, recorded: DumpedTensor, operands: dict[int, Tensor]) -> bool:
    """Not a view, which may lie on an operand."""
    fits = recorded.saved and output.shape == recorded.shape
    return fits and not output._is_view() and all(output is not x for x in operands.values())


def _check_size(forward: Forward, args: list[Any], kwargs: dict[str, Any]) -> None:
    """A damaged number must not cost more memory than the recorded output has."""
    args, kwargs = map_leaves(lambda x: x.to("meta") if isinstance(x, Tensor) and x.ndim else x, [args, kwargs])
    with torch.device("meta"):
        shape = checked_call(forward.api, args, kwargs).shape
    if [shape] != [x and x.shape for x in forward.outputs]:
        raise invalid("its arguments give another shape than the recorded one")


def _flat(result: Any) -> Results:
    if isinstance(result, list | tuple):
        return [x for each in result for x in _flat(each)]
    return [result if isinstance(result, Tensor) else None]


def _added(first: Results, second: Results) -> Results:
    return [y if x is None else x if y is None else x + y for x, y in zip(first, second, strict=True)]


def paired(recorded: Tensors, results: Results) -> list[tuple[DumpedTensor, int]]:
    """Each recorded tensor with the place of its result. An autograd node of torch_npu's may have other gaps."""
    tensors = [(x, at) for at, x in enumerate(recorded) if x and math.prod(x.shape)]
    filled = [at for at, x in enumerate(results) if x is not None and x.numel()]
    if len(recorded) != len(results) and len(tensors) == len(filled):
        tensors = [(x, at) for (x, _), at in zip(tensors, filled, strict=True)]
    for x, at in tensors:
        if at not in filled or (result := results[at]) is None or result.shape != x.shape:
            raise invalid("the replay gives other shapes than the recorded ones")
    return tensors
