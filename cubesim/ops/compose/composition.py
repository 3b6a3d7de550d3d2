"""`cubesim.operator`."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial, update_wrapper
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from cubesim.errors import invalid
from cubesim.formats.arguments import shape_text
from cubesim.formats.arrays import as_array, is_tensor, tensors_in_tensors_out, to_tensor
from cubesim.formats.convert import widen
from cubesim.ops.compose import variants
from cubesim.ops.compose.outputs import combined_plan, combined_roles, named_outputs, owned, same_outputs
from cubesim.ops.compose.recorder import Recorder
from cubesim.ops.compose.replay import Float64Replay, Replay, widened
from cubesim.ops.compose.surroundings import Surroundings, home_of
from cubesim.ops.compose.tape import Tape, leaves, mapped
from cubesim.ops.compose.tensors import TracedTensor
from cubesim.ops.plan import Call, Handler, Operator, Plan, intercepting
from cubesim.ops.traits import Roles

Function = Callable[..., Any]


def operator(function: Function | None = None, *, reference: Function | None = None) -> Any:
    """Make a function of cubesim operators and NumPy indexing an operator, for `predict`, `diagnose` and sweeps.

    Its float64 reference is derived from its steps, unless `reference` is given. That takes the same arguments, with
    float arrays widened to float64, and then the function may compute in any way, as a numba or Triton kernel does.
    """
    if function is None:
        return partial(operator, reference=reference)
    return Composition(function.function if isinstance(function, Composition) else function, reference)


def as_operator(op: Any, /, *args: Any, **kwargs: Any) -> Operator[...]:
    """An operator, or an undecorated function as one, to be run on arrays that stand for these arguments."""
    op = op if isinstance(op, Operator) else Composition(op)
    return op.taking_tensors(args, kwargs) if isinstance(op, Composition) else op


class _Run(NamedTuple):
    output: Any
    steps: list[tuple[Plan, Roles]]
    tape: Tape | None


class Composition(Operator[...]):
    def __init__(
        self, function: Function, reference: Function | None = None, tensors: frozenset[str] = frozenset()
    ) -> None:
        """`tensors` names the parameters whose arrays the function takes as torch tensors."""
        if isinstance(function, np.ndarray) or is_tensor(function):
            raise invalid("op must be an operator, got an array; pass the operator itself, then its arguments")
        if not callable(function) or isinstance(function, type | np.ufunc) or inspect.isbuiltin(function):
            raise invalid(
                f"op must be an operator, such as cubesim.matmul, or a function of them; got {function!r:.80}"
            )
        if reference is not None and not callable(reference):
            raise invalid(f"reference must be a function, got {type(reference).__name__}")
        self.__name__ = type(function).__name__
        update_wrapper(self, function, updated=())
        self.function, self.given_reference, self._tensors = function, reference, tensors
        self._by_tensors = {tensors: self}
        self._checked: set[Any] = set()
        self._adds_chip = not _takes(function, "chip")
        self.__signature__ = _with_chip(inspect.signature(function))
        self.prepare = self._prepare
        self._reference = tensors_in_tensors_out(lambda *args, **kwargs: self._prepare(*args, **kwargs).reference())

    def taking_tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Composition":
        named = (*zip(self._positional_names(), args, strict=False), *kwargs.items())
        tensors = self._tensors | {
            name for name, x in named if any(is_tensor(each) or isinstance(each, TracedTensor) for each in leaves(x))
        }
        if tensors not in self._by_tensors:  # kept, since a loop's steps are told by their operator
            self._by_tensors[tensors] = Composition(self.function, self.given_reference, tensors)
        return self._by_tensors[tensors]

    def _positional_names(self) -> Iterator[str]:
        for name, parameter in self.__signature__.parameters.items():
            yield from repeat(name) if parameter.kind == parameter.VAR_POSITIONAL else (name,)

    def _handed_over(self, convert: Callable[[Any, bool], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments with each leaf as `convert(leaf, is_tensor)` gives it."""

        def converted(name: str, x: Any) -> Any:
            return mapped(lambda leaf: convert(leaf, name in self._tensors), x)

        return tuple(map(converted, self._positional_names(), args)), {k: converted(k, x) for k, x in kwargs.items()}

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if not self._adds_chip or kwargs.get("chip") is None:
            return self.function(*args, **self._own(kwargs))
        return self._with_steps(args, kwargs, lambda step, args, kwargs: step(*args, **kwargs))

    def _own(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in kwargs.items() if name != "chip"} if self._adds_chip else kwargs

    def _with_steps(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        handler: Handler,
        stand_in: Function = lambda function: function,
    ) -> Any:
        """If the function has no `chip` parameter, a given chip is that of every step."""
        chip = kwargs.get("chip") if self._adds_chip else None

        def on_step(step: Operator[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if chip is not None and "chip" in step.__signature__.parameters:
                kwargs = {**kwargs, "chip": chip}
            if isinstance(step, Composition) and step.given_reference is None:
                return step._with_steps(args, kwargs, on_step, stand_in)
            return handler(as_operator(step, *args, **kwargs), args, kwargs)

        with intercepting(on_step):
            return stand_in(self.function)(*args, **self._own(kwargs))

    def _prepare(self, *args: Any, **kwargs: Any) -> Call:
        """A function's shapes are known only by running it, so this does."""
        if (taking_tensors := self.taking_tensors(args, kwargs)) is not self:
            return taking_tensors.prepare(*args, **kwargs)
        try:
            self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise invalid(f"{self.__name__}: {error}") from None
        args, kwargs = mapped(_as_array, (args, kwargs))
        run = self._follow(args, kwargs)
        outputs = named_outputs(run.output, self.__name__)
        plan, unused = (
            combined_plan(self.__name__, run.steps, next(iter(outputs.values())), kwargs.get("chip")),
            [run.output],
        )

        def rerun() -> Any:
            if unused:
                return unused.pop()
            return owned(Replay(tape).run()) if tape else self._run_whole(args, kwargs).output

        def reference() -> Any:
            if self.given_reference is None and tape is not None:
                return owned(Float64Replay(tape).run())
            result = self.call_reference(args, kwargs)
            found = [each.shape for each in named_outputs(result, "the reference").values()]
            if found != shapes:
                texts = (", ".join(map(shape_text, each)) for each in (found, shapes))
                raise invalid("the reference gives shape {}, but the function gives {}".format(*texts))
            return result

        tape, shapes = run.tape, [each.shape for each in outputs.values()]
        roles = combined_roles(run.steps, tuple(outputs) if isinstance(run.output, tuple) else ())
        if tape is None:
            return Call(plan, rerun, reference, roles=roles)
        return Call(plan, rerun, reference, roles=roles, routes=partial(variants.routes, tape), tape=tape)

    def _follow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Run:
        if self.given_reference is None:
            return self._run_traced(args, kwargs)
        try:
            run = self._run_traced(args, kwargs)
            Float64Replay(run.tape or Tape()).run()
        except Exception:  # a fault of the function's own is raised again below
            return self._run_whole(args, kwargs)
        return run

    def _run_traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Run:
        recorder = Recorder()
        stand_in = Surroundings(recorder, self.function).stand_in

        def traced(x: Any, as_tensor: bool) -> Any:
            return recorder.input(x, as_tensor) if isinstance(x, np.ndarray) else stand_in(x)

        try:
            result = self._with_steps(*self._handed_over(traced, args, kwargs), recorder.step, stand_in)
        finally:
            recorder.is_open = False
        output = owned(recorder.finish(result))
        # The recorder lasts until its cycle with the function's stand-in is collected. The operands must not.
        tape, recorder.tape = recorder.tape, Tape()
        steps = [(entry.plan, entry.roles) for entry in tape.entries if entry.plan and entry.roles]
        if not steps or not tape.follows_result:
            raise invalid(
                f"{self.__name__} is not made of cubesim operators, so its float64 reference cannot be derived. "
                "Give it: cubesim.operator(function, reference=...)"
            )
        self._check_plain_run(args, kwargs, output, tuple(tape.inputs))
        return _Run(output, steps, tape)

    def _check_plain_run(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any, inputs: Any) -> None:
        """A program can tell traced arrays from plain ones, as by `type(x)`. Checked once for inputs of a kind."""
        if inputs in self._checked or home_of(self.function).startswith("cubesim."):
            return
        args, kwargs = self._handed_over(_copied, args, kwargs)
        with intercepting(None):
            plain = owned(mapped(_as_array, self._run(*args, **kwargs)))
        if not same_outputs(plain, output):
            raise invalid(
                f"{self.__name__} gives another result when cubesim follows its steps: it may test types with `is`, "
                "keep state, or leave part of a buffer unwritten. Change that, or give cubesim.operator(reference=...)"
            )
        self._checked.add(inputs)

    def _run_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Run:
        steps: list[tuple[Plan, Roles]] = []

        def note(step: Operator[...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            call = step.prepare(*args, **kwargs)
            steps.append((call.plan, call.roles))
            return tensors_in_tensors_out(lambda *_, **__: call.run())(*args, **kwargs)

        args, kwargs = self._handed_over(_copied, args, kwargs)
        output = self._with_steps(args, kwargs, note)
        return _Run(owned(mapped(_as_array, output)), steps, None)

    def call_reference(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function: Any = self.given_reference
        bound = self.__signature__.bind(*args, **kwargs)
        if not _takes(function, "chip"):
            bound.arguments.pop("chip", None)
        args, kwargs = self._handed_over(_copied, *mapped(widened, (bound.args, bound.kwargs)))
        with intercepting(None):
            result = owned(mapped(_as_array, function(*args, **kwargs)))
        return mapped(lambda x: widen(x) if isinstance(x, np.ndarray) else x, result)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else Composition(self.function.__get__(instance), self.given_reference)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", self.__name__)
        if self.__module__ != "__main__" and getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return Composition, (self.function, self.given_reference, self._tensors)


def _takes(function: Function, name: str) -> bool:
    return not inspect.isbuiltin(function) and name in inspect.signature(function).parameters


def _with_chip(signature: inspect.Signature) -> inspect.Signature:
    parameters = dict(signature.parameters)
    parameters.setdefault("chip", inspect.Parameter("chip", inspect.Parameter.KEYWORD_ONLY, default=None))
    return inspect.Signature(sorted(parameters.values(), key=lambda each: each.kind))


def _copied(x: Any, as_tensor: bool) -> Any:
    """Kernels write where they like."""
    if not isinstance(x, np.ndarray):
        return x
    return to_tensor(x.copy("K")) if as_tensor else x.copy("K")


def _as_array(x: Any) -> Any:
    return as_array(x, "a tensor") if is_tensor(x) else x
