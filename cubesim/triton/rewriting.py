"""A kernel's source as a Python function whose calls, assignments and conditions mean what Triton's compiler means."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from cubesim.triton.garbage import RUNTIME


@lru_cache(maxsize=4096)
def rewritten(function: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """From a `Runtime` to the function that runs on it. Tracebacks keep the source's lines."""
    lines, first_line = inspect.getsourcelines(function)
    (definition,) = ast.parse(textwrap.dedent("".join(lines))).body
    assert isinstance(definition, ast.FunctionDef)
    ast.increment_lineno(definition, first_line - 1)
    definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
    for parameter in definition.args.args:
        parameter.annotation = None
    definition.body = [_Rewriter().visit(statement) for statement in definition.body]

    closure = inspect.getclosurevars(function).nonlocals
    module = ast.parse(f"def make({', '.join([RUNTIME, *closure])}): return {definition.name}")
    module.body[0].body.insert(0, definition)  # type: ignore[attr-defined]
    made: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec"), function.__globals__, made)

    def on(runtime: Any) -> Callable[..., Any]:
        result = made["make"](runtime, **closure)
        result.__defaults__ = function.__defaults__
        return result

    return on


class _Rewriter(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return _runtime_call(node, "call", [node.func, *node.args], node.keywords)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple):
            del node.value.elts[len(node.targets[0].elts) :]  # the compiler ignores spare values
        node.value = _runtime_call(node.value, "assigned", [node.value])
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        no_parameters = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands: list[ast.expr] = [ast.Lambda(no_parameters, value) for value in node.values]
        return _runtime_call(node, "boolean", [ast.Constant(isinstance(node.op, ast.And)), *operands])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _runtime_call(node, "negated", [node.operand]) if isinstance(node.op, ast.Not) else node


def _runtime_call(place: ast.expr, method: str, args: list[ast.expr], keywords: Any = ()) -> ast.expr:
    function = ast.Attribute(ast.Name(RUNTIME, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, args, list(keywords)), place)
