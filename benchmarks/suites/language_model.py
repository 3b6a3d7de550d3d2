"""SmolLM2-135M in bf16 under `cubesim.torch.simulate`. It needs transformers, and downloads the model (270 MB)."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import cubesim
from benchmarks.harness import ROUNDS, Row, best_time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILL, CONTEXT = 512, 128
QUANTISED = ({"mx": "mxfp8"}, {"quant": "w8a8"}, {"quant": "w8a16"}, {"quant": "w4a16"})


def rows() -> Iterator[Row]:
    import pydoc_data.topics

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = pydoc_data.topics.topics["execmodel"]
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :PREFILL]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    double = copy.deepcopy(model).double()

    def prefill(model: Any) -> Callable[[], object]:
        return lambda: model(tokens)

    def decoding(model: Any) -> Callable[[], object]:
        cache = model(tokens[:, :CONTEXT]).past_key_values
        return lambda: model(tokens[:, CONTEXT, None], past_key_values=cache)

    @torch.no_grad()
    def race(work: Callable[[Any], Callable[[], object]], target: float, **options: Any) -> Row:
        """The block stays open from step to step, as it does around `generate`."""
        ours, theirs = [], []
        for _ in range(ROUNDS):
            step = work(model)
            with cubesim.torch.simulate(**options):
                ours.append(best_time(step))
            theirs.append(best_time(work(double)))
        settings = ", ".join(f"{name}={value}" for name, value in options.items())
        return Row(f"SmolLM2-135M {work.__name__}, {settings}", "torch float64", min(ours), min(theirs), target)

    for work in (decoding, prefill):
        yield race(work, 2, trace=False)
    for options in QUANTISED:
        yield race(decoding, 1.5, **options, trace=False)
    for work in (decoding, prefill):
        yield race(work, 0.6, trace=True)
