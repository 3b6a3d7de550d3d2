"""What a module computes, by its class, where the dump has no call from inside it."""

import itertools
from collections.abc import Iterator
from typing import Any

from cubesim.errors import invalid
from cubesim.files.msprobe import DumpedCall, DumpedTensor
from cubesim.torch.triage.apis import RMS_NORM
from cubesim.torch.triage.readings import Forward, leaves, part_of, variants

_ACTIVATIONS = {
    "ReLU": "relu",
    "ReLU6": "relu6",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Mish": "mish",
    "Hardswish": "hardswish",
}
_GELUS = ("GELU", "GELUActivation", "NewGELUActivation", "GELUTanh", "PytorchGELUTanh")
_EPSILONS = (1e-5, 1e-6, 1e-12, 1e-8, 1e-3)
_DILATIONS, _MOST_STRIDE = (1, 2, 4), 4

_Guess = tuple[str, list[Any], dict[str, Any]]


def has_settings(kind: str) -> bool:
    """Whether the readings of this class guess at settings that a dump does not record."""
    return kind not in (*_ACTIVATIONS, "Linear")


def forwards_of(kind: str, call: DumpedCall) -> list[Forward]:
    """The calls that a module of class `kind` may have made."""
    outputs, parameters = leaves(part_of(call, "output")), call.parts.get("parameters")
    guesses: list[_Guess] = []
    match part_of(call, "input"), outputs, parameters or {}:
        case [DumpedTensor() as x], [DumpedTensor() as y], {"weight": DumpedTensor() as weight}:
            guesses += _with_weight(kind, x, weight, (parameters or {}).get("bias"), y)
        case [DumpedTensor() as x], _, _ if kind in _ACTIVATIONS:
            guesses.append((f"Functional.{_ACTIVATIONS[kind]}", [x], {}))
        case [DumpedTensor() as x], _, _ if kind in _GELUS:
            guesses += [("Functional.gelu", [x], {"approximate": form}) for form in ("none", "tanh")]
    if not guesses:
        raise invalid("it is a module whose own arithmetic the dump does not show")
    return [each for guess in guesses for each in variants(Forward(*guess, outputs))]


def _with_weight(kind: str, x: DumpedTensor, weight: DumpedTensor, bias: Any, y: DumpedTensor) -> Iterator[_Guess]:
    if kind == "Linear":
        yield "Functional.linear", [x, weight, bias], {}
    elif kind == "Embedding":
        yield "Functional.embedding", [x, weight], {}
    elif kind == "LayerNorm":
        yield from (("Functional.layer_norm", [x, list(weight.shape), weight, bias, eps], {}) for eps in _EPSILONS)
    elif kind == "RMSNorm" and bias is None:
        yield from (("Functional.rms_norm", [x, list(weight.shape), weight, eps], {}) for eps in (None, *_EPSILONS))
    elif kind in ("Conv1d", "Conv2d", "Conv3d") and len(x.shape) == len(weight.shape) == len(y.shape) > 2:
        for settings in _convolutions(x.shape[2:], weight.shape[2:], y.shape[2:]):
            yield f"Functional.{kind.lower()}", [x, weight, bias, *settings, x.shape[1] // max(weight.shape[1], 1)], {}
    if kind.endswith("RMSNorm") and bias is None:
        for form, eps in itertools.product(((0, True), (0, False), (1, False)), _EPSILONS[:2]):
            yield RMS_NORM, [x, weight, eps, *form], {}


def _convolutions(*shapes: tuple[int, ...]) -> Iterator[tuple[int, list[int], int]]:
    """The usual strides, paddings and dilations that turn the image and kernel into an output of this size."""
    image, kernel, output = shapes
    for dilation, stride, padded in itertools.product(
        _DILATIONS, {*range(1, _MOST_STRIDE + 1), kernel[0] or 1}, (1, 0)
    ):
        spans = [dilation * (each - 1) + 1 for each in kernel]
        padding = [(span - 1) // 2 if padded else 0 for span in spans]
        sizes = ((size + 2 * pad - span) // stride + 1 for size, pad, span in zip(image, padding, spans, strict=True))
        if tuple(sizes) == output:
            yield stride, padding, dilation
