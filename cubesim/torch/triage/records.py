"""The records of one dump.json: their names, the modules that they lie in, and the readings of each."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from cubesim.errors import CubeSimError, invalid
from cubesim.files.msprobe import Dump, DumpedCall, DumpedTensor
from cubesim.torch.triage.apis import function_of
from cubesim.torch.triage.layers import forwards_of, has_settings
from cubesim.torch.triage.readings import (
    Forward,
    Reading,
    Tensors,
    Term,
    backward_readings,
    forward_of,
    leaves,
    part_of,
    variants,
)

_MODULE = re.compile(r"((?:Module|Cell)\..+)\.(forward|backward|parameters_grad)(?:\.(\d+))?")
_API = re.compile(r"(.+)\.(\d+)\.(forward|backward)")


class Doubt(NamedTuple):
    """Why a difference proves no bug, if it is in more than this share of the elements that are not zero."""

    reason: str
    share: float = 0.25


_GUESSED = Doubt("it differs widely under each usual setting, and the dump has no settings of modules")
_ACCUMULATED = Doubt("it differs widely from this step's gradient, and may hold those of earlier steps")
_PADDING = Doubt("it differs from an embedding's gradient without padding_idx, which the dump does not give", 0)


class Name(NamedTuple):
    """The name of a record, taken apart."""

    subject: str  # "Functional.linear", or "Module.layers.0.up_proj.Linear"
    direction: str  # "forward", "backward" or "parameters_grad"
    number: str = ""
    is_module: bool = False

    @classmethod
    def parse(cls, name: str) -> "Name":
        if found := _MODULE.fullmatch(name):
            return cls(found[1], found[2], found[3] or "0", True)
        found = _API.fullmatch(name)
        return cls(found[1], found[3], found[2]) if found else cls(name, "")

    def going(self, direction: str) -> str:
        """The name of the same call's record in that direction."""
        return ".".join((self.subject, *((direction, self.number) if self.is_module else (self.number, direction))))

    @property
    def kind(self) -> str:
        """The API, or the module's class."""
        return self.subject.rpartition(".")[2] if self.is_module else self.subject

    @property
    def path(self) -> str:
        """A module's name in its model."""
        return self.subject.partition(".")[2].rpartition(".")[0] or self.kind


class Question(NamedTuple):
    """Are the `recorded` tensors what one of the readings gives?"""

    recorded: Tensors
    readings: list[Reading]
    doubt: Doubt | None = None


class Records:
    def __init__(self, dump: Dump, is_first_step: bool) -> None:
        self.dump, self._is_first_step = dump, is_first_step
        self.names = {name: Name.parse(name) for name in dump}
        self.notes: list[str] = []
        self._calls: dict[str, DumpedCall] = {}
        try:
            self.parents = {name: each for name, each in dump.modules.items() if isinstance(each, str)}
        except CubeSimError as error:
            self.parents = {}
            self.notes.append(f"Calls are not placed in their modules: {error}.")
        self.children: dict[str, list[str]] = defaultdict(list)
        self._uses: dict[str, list[Name]] = defaultdict(list)
        self._gradients: dict[str, list[str]] = defaultdict(list)  # the parameters_grad records of each module
        self._holders: dict[str, list[tuple[str, str]]] = defaultdict(list)  # of each parameter, by `_identity`
        for name, parsed in self.names.items():
            if name in self.parents:
                self.children[self.parents[name]].append(name)
            if parsed.is_module and parsed.direction == "backward":
                self._uses[parsed.subject].append(parsed)
            elif parsed.direction == "parameters_grad":
                self._gradients[parsed.subject].append(name)
        for module in self._gradients.keys() & self._uses.keys():
            with suppress(CubeSimError):  # the record's own question reports it
                for parameter, gradient in self._gradients_in(self._gradients[module][0]):
                    self._holders[self._identity(module, parameter, gradient)].append((module, parameter))

    def __getitem__(self, name: str) -> DumpedCall:
        if name not in self.names:
            raise invalid("the dump lacks its forward call")
        if name not in self._calls:
            self._calls[name] = self.dump[name]
        return self._calls[name]

    def module_of(self, name: str) -> str | None:
        parsed = self.names[name]
        if parsed.is_module:
            return parsed.path
        parent = self.parents.get(parsed.going("forward"))
        return Name.parse(parent).path if parent else None

    def is_judged_by_its_calls(self, name: str) -> bool:
        """Whether this is a module's record that adds nothing to those of the calls inside it."""
        parsed = self.names[name]
        forward = parsed.going("forward")
        if parsed.is_module and parsed.direction == "backward":
            with suppress(CubeSimError):  # as for an embedding, whose input has no gradient
                if not any(leaves(part_of(self[name], "output"))):
                    return True
        if not parsed.is_module or self.dump.level != "mix" or forward not in self.children:
            return False
        return parsed.direction == "forward" or not self._only_call(forward)

    def question(self, name: str) -> Question:
        """Raises `CubeSimError`, with the reason, if the record cannot be replayed."""
        parsed, call = self.names[name], self[name]
        if self.dump.framework not in (None, "pytorch"):
            raise invalid("only PyTorch's calls are replayed")
        if not parsed.direction:
            raise invalid("its name is not that of a call")
        if parsed.direction == "parameters_grad":
            return self._of_parameters(name)
        if parsed.direction == "backward" and not any(leaves(part_of(call, "output"))):
            raise invalid("it returns no tensor")
        if parsed.is_module:
            return self._of_module(parsed, call)
        forward = forward_of(parsed.subject, self[parsed.going("forward")])
        function_of(forward.api)
        if parsed.direction == "forward":
            return Question(forward.outputs, [(Term(each),) for each in variants(forward)])
        readings = backward_readings(forward, leaves(part_of(call, "input")))
        return Question(leaves(part_of(call, "output")), list(readings))

    def _of_module(self, name: Name, call: DumpedCall) -> Question:
        (forwards, doubt), recorded = self._forwards(name), leaves(part_of(call, "output"))
        if name.direction == "forward":
            return Question(recorded, [(Term(each),) for each in forwards], doubt)
        inputs, gradients = leaves(part_of(self[name.going("forward")], "input")), leaves(part_of(call, "input"))
        wanted = [x if gradient else None for x, gradient in zip(inputs, recorded, strict=False)]
        return Question(recorded, [(Term(each, gradients, _among(wanted, each)),) for each in forwards], doubt)

    def _of_parameters(self, name: str) -> Question:
        """msprobe saves `.grad`, which is the sum over every use of a parameter, in every module that shares it."""
        module, gradients = self.names[name].subject, dict(self._gradients_in(name))
        if not gradients or not self._uses[module]:
            raise invalid("the dump lacks its backward call")
        if len(self._gradients[module]) > 1:
            raise invalid("it adds up the gradients of several backward passes")
        uses: dict[Name, dict[str, str]] = defaultdict(dict)  # what each use calls this module's parameters
        for parameter, gradient in gradients.items():
            for holder, alias in sorted(self._holders[self._identity(module, parameter, gradient)]):
                for use in self._uses[holder]:
                    uses[use][parameter] = alias
        if not uses:
            raise invalid("the dump lacks the module's parameters")
        choices, doubt = [], None if self._is_first_step else _ACCUMULATED
        for use, aliases in uses.items():
            forwards, guessed = self._forwards(use)
            wanted = [self._parameter(use, aliases[each]) if each in aliases else None for each in gradients]
            incoming = leaves(part_of(self[use.going("backward")], "input"))
            doubt = _PADDING if guessed and use.kind == "Embedding" else doubt or guessed
            choices.append([Term(each, incoming, _among(wanted, each)) for each in forwards])
        readings = [tuple(each[min(at, len(each) - 1)] for each in choices) for at in range(max(map(len, choices)))]
        return Question(list(gradients.values()), readings, doubt)

    def _identity(self, module: str, parameter: str, gradient: DumpedTensor) -> str:
        """Modules share a parameter if its values and its gradient agree, and that is not all zero or NaN."""
        norm = gradient.statistics.get("Norm")
        if not isinstance(norm, float) or not 0 < norm < math.inf:
            return f"{module} {parameter}"
        return f"{_likeness(self._parameter(self._uses[module][0], parameter))} {_likeness(gradient)}"

    def _gradients_in(self, name: str) -> Iterator[tuple[str, DumpedTensor]]:
        return ((parameter, x) for parameter, item in self[name].parts.items() for x in leaves(item) if x)

    def _parameter(self, use: Name, parameter: str) -> DumpedTensor:
        parameters = self[use.going("forward")].parts.get("parameters")
        if not isinstance(parameters, dict) or not isinstance(x := parameters.get(parameter), DumpedTensor):
            raise invalid("the dump lacks the module's parameters")
        return x

    def _forwards(self, name: Name) -> tuple[list[Forward], Doubt | None]:
        forward = name.going("forward")
        if only := self._only_call(forward):
            return list(variants(only)), None
        if forward in self.children:
            raise invalid("it is a module whose own arithmetic the dump does not show")
        return forwards_of(name.kind, self[forward]), _GUESSED if has_settings(name.kind) else None

    def _only_call(self, module: str) -> Forward | None:
        """The API call that gave the module's output, if it is the only one and takes the module's own tensors."""
        match self.children.get(module):
            case [child] if not self.names[child].is_module:
                with suppress(CubeSimError):
                    forward, parts = forward_of(self.names[child].subject, self[child]), self[module].parts
                    inputs = [_likeness(x) for x in forward.inputs]
                    own = [_likeness(x) for x in leaves([parts.get("input"), parts.get("parameters")]) if x]
                    outputs = [
                        [_likeness(x) for x in each if x] for each in (forward.outputs, leaves(parts.get("output")))
                    ]
                    if outputs[0] == outputs[1] and all(inputs.count(each) == 1 for each in own):
                        return forward
        return None


def _likeness(x: DumpedTensor) -> str:
    """The same for two records of one tensor."""
    return f"{x.dtype} {x.shape} {x.statistics}"


def _among(tensors: Tensors, forward: Forward) -> Tensors:
    """The call's own records of these tensors."""
    own = {_likeness(x): x for x in forward.inputs}
    return [x if x is None or x in forward.inputs else own.get(_likeness(x)) for x in tensors]
