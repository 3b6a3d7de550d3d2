"""`triage` of a dump with no bug, against loading its files and running its calls in float64."""

import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

import cubesim
from benchmarks.harness import Row, race
from tests.torch.triage.dumps import Recorder, gated_layer, gated_weights

WIDTH, HIDDEN, LAYERS = 576, 1536, 2


class _Unrecorded:
    def call(self, api: str, *args: object, **kwargs: object) -> object:
        prefix, name = api.split(".")
        return getattr(torch.nn.functional if prefix == "Functional" else torch.Tensor, name)(*args, **kwargs)

    def module(self, path: str, module: object, x: object, forward: object) -> object:
        return forward(x)


def _train(dump: object, tokens: int, layers: list[tuple]) -> None:
    x = torch.randn(1, tokens, WIDTH, dtype=layers[0][0].dtype, requires_grad=True)
    for number, weights in enumerate(layers):
        x = gated_layer(dump, f"layers.{number}", x, *weights)
    x.backward(torch.randn_like(x))


def _in_float64(folder: Path, tokens: int, layers: list[tuple]) -> None:
    for file in folder.rglob("*.pt"):
        torch.load(file)
    _train(_Unrecorded(), tokens, layers)


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    wide = [gated_weights(WIDTH, HIDDEN, torch.float64) for _ in range(LAYERS)]
    for tokens in (16, 512):
        for device, block in {"the chip": partial(cubesim.torch.simulate, trace=False), "a CPU": nullcontext}.items():
            with tempfile.TemporaryDirectory() as name:
                dump, layers = Recorder(Path(name)), [gated_weights(WIDTH, HIDDEN) for _ in range(LAYERS)]
                with block():
                    _train(dump, tokens, layers)
                ours = partial(cubesim.triage, dump.write())
                if not ours().passed:
                    raise AssertionError(f"the dump from {device} does not pass")
                work = f"`triage`: feed-forward layers on {tokens} tokens, forward and backward, dumped on {device}"
                peer = partial(_in_float64, dump.folder, tokens, wide)
                yield race(work, ours, "`torch.load`, then torch float64", peer, 0.5)
