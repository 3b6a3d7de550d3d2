"""From an aclnn call to the cubesim operator that it stands for. The analyses judge that operator in its place."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from cubesim.aclnn.tensors import Target
from cubesim.formats.catalog import Format
from cubesim.ops.compose import Composition
from cubesim.ops.plan import Call, Operator

Shape = tuple[int, ...]


def call_of(operator: Operator[...], *args: Any, **kwargs: Any) -> Call:
    arguments = operator.__signature__.bind(*args, **kwargs).arguments
    return operator.prepare(*args, **kwargs)._replace(delegate=(operator, arguments))


def composed(function: Callable[..., Any], like: Call, shape: Shape, format: Format | None, **arguments: Any) -> Call:
    """A function of operators, planned without running it. `like` is its main step."""
    whole, plan = Composition(function), replace(like.plan, shape=shape, format=format or like.plan.format)
    return Call(plan, lambda: function(**arguments), lambda: whole.reference(**arguments), delegate=(whole, arguments))


def then(call: Call, finish: Callable[[Any], Any], shape: Shape | None = None, format: Format | None = None) -> Call:
    """A call from `call_of`, with its result rearranged or passed through more operators."""
    assert call.delegate is not None
    operator, arguments = call.delegate

    def function(*args: Any, **kwargs: Any) -> Any:
        return finish(operator(*args, **kwargs))

    function.__name__, function.__signature__ = operator.__name__, operator.__signature__  # type: ignore[attr-defined]
    return composed(function, call, call.plan.shape if shape is None else shape, format, **arguments)


def receiving(call: Call, targets: Mapping[Target, Shape]) -> Call:
    """The call, with its results written to these outputs, which must have these shapes."""
    for target, shape in targets.items():
        target.check_shape(shape)

    def run() -> Any:
        results = call.run()  # all first: an output may be an input's memory
        written = [x if x is None else target.write(x) for target, x in zip(targets, results, strict=True)]
        return results._make(written) if hasattr(results, "_make") else tuple(written)

    return call._replace(run=run)
