"""Which module an operator belongs to, in the forward and the backward pass.

It is read off the call stack when an operator asks. Hooks on every module would cost a decoding step far more.
"""

import sys
from bisect import bisect_right
from collections import Counter
from types import FrameType
from weakref import WeakKeyDictionary

from torch._C import _current_autograd_node
from torch.autograd import _get_sequence_nr
from torch.autograd.graph import _engine_run_backward
from torch.nn import Module

OUTSIDE = "(no module)"
_MOST_MARKS = 1 << 20
_MODULE_CALL, _BACKWARD_CALL = Module.__call__.__code__, _engine_run_backward.__code__


class ModuleTracker:
    def __init__(self) -> None:
        self._names: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        # A module that its caller has not registered is named after the caller: it may be shared, or made for one call.
        self._suffixes: WeakKeyDictionary[Module, str] = WeakKeyDictionary()
        self._roots: Counter[str] = Counter()
        self._main: str | None = None
        # Autograd numbers its nodes in order. Each mark has the first number that belongs to a module.
        self._marks: list[tuple[int, str]] = []
        self._next_node = _get_sequence_nr()

    def locate(self) -> tuple[str, bool]:
        """The name of the running module, and whether this is its backward pass."""
        if name := self._running(sys._getframe(1)):
            return name, False
        node = _current_autograd_node()
        if node is None:
            return OUTSIDE, False
        at = bisect_right(self._marks, node._sequence_nr(), key=lambda mark: mark[0])
        return self._marks[at - 1][1] if at else OUTSIDE, True

    def claim_new_nodes(self) -> None:
        """Give the running module the nodes that autograd has made since the last call."""
        if (number := _get_sequence_nr()) != self._next_node:
            name, marks = self.locate()[0], self._marks
            if len(marks) > _MOST_MARKS:
                del marks[: _MOST_MARKS // 2]
            if not marks or marks[-1][1] != name:
                marks.append((self._next_node, name))
            self._next_node = number

    def _running(self, frame: FrameType | None) -> str | None:
        """The innermost module from this frame outwards. Those around a backward pass do not count."""
        suffix = ""
        while frame is not None and (code := frame.f_code) is not _BACKWARD_CALL:
            if code is _MODULE_CALL:
                module = frame.f_locals["self"]
                if name := self._names.get(module):
                    return name + suffix
                if module not in self._suffixes:
                    self._meet(module, frame)
                    continue
                suffix = suffix or self._suffixes[module]
            frame = frame.f_back
        return suffix[1:] or None

    def _meet(self, module: Module, frame: FrameType) -> None:
        """The first model keeps the names of `named_modules`. Later ones get their class in front."""
        root, root_frame = _owner(module, frame)
        kind = type(root).__name__
        if root not in self._names and self._running(root_frame.f_back):
            for path, each in root.named_modules():
                self._suffixes[each] = f".{kind}.{path}".removesuffix(".")
            return
        if root not in self._names:
            self._roots[kind] += 1
            self._names[root] = kind if self._roots[kind] == 1 else f"{kind}#{self._roots[kind]}"
        if self._main is None and any(True for _ in root.children()):
            self._main = self._names[root]
        prefix = "" if self._names[root] == self._main else f"{self._names[root]}."
        for path, each in root.named_modules():
            self._names.setdefault(each, prefix + path)


def _owner(module: Module, frame: FrameType) -> tuple[Module, FrameType]:
    """The outermost caller that holds `module`, and its frame. A model may be entered by `generate` or `forward`."""
    found, outer = (module, frame), frame.f_back
    while outer is not None:
        caller = outer.f_locals.get("self") if outer.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(caller, Module) and any(each is found[0] for each in caller.modules()):
            found = caller, outer
        outer = outer.f_back
    return found
