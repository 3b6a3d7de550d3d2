"""Below autograd, where every forward and backward operator passes: send what the table has to the chip."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from cubesim.errors import CubeSimError
from cubesim.formats.arrays import to_tensor
from cubesim.ops.compose import Composition
from cubesim.ops.plan import Call, Operator, intercepting
from cubesim.torch.gradients import STAND_INS
from cubesim.torch.linear import bind_linear
from cubesim.torch.quantised import WeightCache, quantised_linear
from cubesim.torch.report import ComputedBy
from cubesim.torch.routes import LINEAR, Kind, Route, is_exact, left_to_torch, name_of, obstacle, route_of
from cubesim.torch.shadows import unrounded_in_the_scan
from cubesim.torch.table import TABLE, Lowering, OperatorCall
from cubesim.torch.tensors import HALVES, is_dense, tensors_in, written_tensors
from cubesim.torch.trace import Trace

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_LINEAR = torch.ops.aten.linear.default
_FEW_ROWS = 32  # a product with so few spends its time on reading the weights


class Simulated(NamedTuple):
    """One call of a cubesim operator that stood in for a torch operator."""

    name: str  # such as "aten.addmm"
    call: OperatorCall
    result: Any  # the operator's own, with tensors for arrays. Torch's result is usually a view of it


class Dispatcher(TorchDispatchMode):
    """Runs torch's operators on CPU tensors under the trace's settings. One serves one thread."""

    supports_higher_order_operators = True
    binds_linears = True  # whether a linear layer may go past `simulate` and `prepare`
    # Set by the "npu" device, which hands `run` the CPU tensors that its own stand for.
    detour: ClassVar[Callable[["Dispatcher", Any, Arguments, Keywords], Any] | None] = None

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.weights = WeightCache()
        # Set from above autograd, while a product is known to be a "linear", a quantised one, or part of "attention".
        self.role: str | None = None
        self.log: list[Simulated] | None = None  # while there is one, adds and multiplies go to cubesim too
        self._in_cubesim = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None) -> Any:
        for each in types:
            if each.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                return NotImplemented  # a tensor subclass goes first, and comes back with plain tensors
        with torch._C.DisableTorchFunction():
            return (Dispatcher.detour or Dispatcher.run)(self, func, args, kwargs or {})

    def run(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        """The result of one operator overload, such as `torch.ops.aten.mm.default`."""
        route = route_of(func)
        self.trace.modules.claim_new_nodes()
        if route.kind is Kind.OPEN:
            if not any(x.is_nested for x in tensors_in(args)):  # nested tensors have kernels of their own
                # Not `func.decompose`, whose Python versions would give inference_mode other bits than no_grad.
                with self:
                    return func._op_dk(route.kernel, *args, **kwargs)
            route = left_to_torch(func)
        if route.mutates and self.weights:
            self.weights.forget(written_tensors(func, args, kwargs))
        if route.entry is None or (self.log is None and is_exact(route.name, args, kwargs)):
            return self._in_torch(func, route, args, kwargs, route.reason)
        if func.namespace == "aten" and (reason := obstacle(route, args, kwargs)):
            return self._in_torch(func, route, args, kwargs, reason if route.entry.on_cube else "")
        if route.mutates and func.namespace == "aten":
            return self._write(func, route, args, kwargs)
        return self.simulate(func, route, args, kwargs)

    def run_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The same result as from the operators that torch would call, for contiguous operands of one float type."""
        trace, shadows, args = self.trace, self.trace.shadows, (x, weight, bias)
        is_plain = self.binds_linears and self.log is None and self.role in (None, "linear")
        if not is_plain or (bound := bind_linear(trace.settings, *args)) is None:
            return self.simulate(_LINEAR, LINEAR, args, {})
        result, local = bound.run(*args), None
        if shadows is not None:
            wide = shadows.substitute(args)
            if wide and wide[1] is weight and wide[2] is bias and result.numel() <= _FEW_ROWS * weight.shape[0]:
                *local, accumulated = bound.references([x.double(), wide[0]], weight, bias)
                shadows.attach(result, accumulated)
            else:
                lowering = TABLE["aten::linear"].lower(trace.settings, *args)
                local = self._follow(_LINEAR, LINEAR, args, {}, result, lowering)
        trace.add("linear", ComputedBy.CHIP, [result], local, [bound.plan])
        return result

    def needs_exact_operators(self) -> bool:
        """Whether it has anything to do for the copies, casts, adds and multiplies that torch computes."""
        return bool(self.trace.shadows) or self.trace.settings.chip.saturate or self.log is not None

    def run_own_operator(self, operator: Operator[Any], args: Arguments, kwargs: Keywords) -> Any:
        """A call of one of cubesim's operators, which the trace notes if it is the user's."""
        if self._in_cubesim:
            return operator(*args, **kwargs)
        if isinstance(operator, Composition):  # its steps are the rows
            with intercepting(self.run_own_operator):
                return operator._run(*args, **kwargs)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return self.trace.run_own_operator(operator, args, kwargs)

    def prepare(self, lowering: Lowering) -> list[Call]:
        """The calls to run. A subclass may choose others."""
        return lowering.prepare()

    def _in_torch(self, func: Any, route: Route, args: Arguments, kwargs: Keywords, reason: str) -> Any:
        """With a `reason`, the call is listed as not simulated. If it is simply wrong, torch raises its own error."""
        trace, shadows = self.trace, self.trace.shadows
        if not _rounds(route, args, kwargs):
            return func(*args, **kwargs) if shadows is None else shadows.follow(func, args, kwargs)
        stand_in, chip = STAND_INS.get(route.name), trace.settings.chip

        def compute() -> Any:
            result = stand_in(chip, *args, **kwargs) if stand_in and not route.mutates else func(*args, **kwargs)
            for x in _outputs(func, args, kwargs, result) if chip.saturate else ():
                if x.dtype in HALVES and is_dense(x):
                    x.nan_to_num_()
            return result

        local = None
        if shadows and not reason:
            local = unrounded_in_the_scan(route, args, kwargs) or shadows.unrounded(func, args, kwargs)
        result = compute() if shadows is None else shadows.follow(func, args, kwargs, compute)
        if reason:
            trace.add_skipped(name_of(func), reason)
        elif route.kind is Kind.CAST:
            trace.add("cast", ComputedBy.CAST, [result], local)
        elif (outputs := _outputs(func, args, kwargs, result)) and outputs[0].is_floating_point():
            exact = is_exact(route.name, args, kwargs)
            trace.add(route.label, ComputedBy.EXACT if exact else ComputedBy.TORCH, outputs, local)
        return result

    def _write(self, func: Any, route: Route, args: Arguments, kwargs: Keywords) -> Any:
        """An in-place or `out=` form, as the plain form and a copy."""
        names = [each.name for each in func._schema.arguments if each.is_out]
        targets = written_tensors(func, args, kwargs)
        plain = getattr(torch.ops.aten, route.name)
        with self:
            results = tensors_in([plain(*args, **{key: kwargs[key] for key in kwargs if key not in names})])
            for target, result in zip(targets, results, strict=True):
                if route.in_place and target.shape != result.shape:
                    raise RuntimeError(f"{func}: a result of shape {result.shape} does not fit {target.shape} in place")
                (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
        return tuple(targets) if len(targets) > 1 else targets[0]

    def simulate(self, func: Any, route: Route, args: Arguments, kwargs: Keywords) -> Any:
        """Run an operator by its entry in the table."""
        trace, entry = self.trace, route.entry
        assert entry is not None
        settings, role = trace.settings, self.role if entry.on_cube else None
        self._in_cubesim = True
        try:
            plain = lowering = entry.lower(settings, *args, **kwargs)
            if settings.quantisation is not None and role == settings.quantisation.role:
                lowering = quantised_linear(settings, self.weights, *linear_operands(route, args))
            calls = self.prepare(lowering)
            results = [as_tensors(call.run()) for call in calls]
            result = lowering.finish(*results)
            local = self._follow(func, route, args, kwargs, result, plain) if trace.shadows else None
        except CubeSimError as error:
            if func.namespace not in ("aten", "cubesim"):  # torch has no kernel to fall back on
                raise
            return self._in_torch(func, route, args, kwargs, str(error) if entry.on_cube else "")
        finally:
            self._in_cubesim = False
        if self.log is not None:
            self.log += [Simulated(name_of(func), *each) for each in zip(lowering.calls, results, strict=True)]
        trace.add(
            role or route.label,
            ComputedBy.CHIP,
            tensors_in([result]),
            local,
            [call.plan for call in calls],
            entry.claims,
        )
        return result

    def _follow(
        self, func: Any, route: Route, args: Arguments, kwargs: Keywords, result: Any, lowering: Lowering
    ) -> list[Tensor] | None:
        """Give `result` its value in the float64 run. Returns its value on the same operands, if that differs."""
        shadows, entry = self.trace.shadows, route.entry
        assert shadows is not None and entry is not None
        if entry.on_cube and route.name != "lerp":
            # cubesim's references read 16-bit weights as they are, where torch would need a float64 copy.
            local = accumulated = _references(lowering)
            if shadow_args := shadows.substitute(args):
                accumulated = _references(entry.lower(self.trace.settings, *shadow_args, **kwargs))
            for x, value in zip(tensors_in([result]), accumulated, strict=True):
                shadows.attach(x, value)
            return local
        unrounded = shadows.unrounded(func, args, kwargs)
        shadows.follow(func, args, kwargs, lambda: result)
        return unrounded


def linear_operands(route: Route, args: Arguments) -> Arguments:
    """The input, weight [n, k] and bias of a product that has the role of a linear layer."""
    if route is LINEAR:
        return args
    *bias, x, w = args
    return x, w.T, bias[0] if bias else None


def as_tensors(result: Any) -> Any:
    """An operator's result with tensors for its arrays."""
    if isinstance(result, tuple):
        return tuple(map(as_tensors, result))
    return to_tensor(result) if isinstance(result, np.ndarray) else result


def _references(lowering: Lowering) -> list[Tensor]:
    calls: list[Call] = lowering.prepare()
    return tensors_in([lowering.finish(*(as_tensors(call.reference()) for call in calls))])


def _outputs(func: Any, args: Arguments, kwargs: Keywords, result: Any) -> list[Tensor]:
    return written_tensors(func, args, kwargs) if result is None else tensors_in([result])


def _rounds(route: Route, args: Arguments, kwargs: Keywords) -> bool:
    """Whether the call computes anything. A cast or copy does if it goes to a float type that has fewer values."""
    if route.kind is Kind.MOVE:
        return "index_put" in route.name and len(args) > 3 and args[3]  # it accumulates
    if route.kind is not Kind.CAST:
        return True
    source, target = (args[1], args[0].dtype) if route.name == "copy" else (args[0], kwargs.get("dtype"))
    if target is None or not target.is_floating_point or not isinstance(source, Tensor):
        return False
    return source.is_floating_point() and source.dtype != target and target.itemsize <= source.itemsize
