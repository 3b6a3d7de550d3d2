"""SmolLM2-135M on the "npu" device against torch mode. The device cannot be removed, so this has its own process."""

import copy
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import cubesim
from benchmarks.harness import ROUNDS, Row, best_time
from benchmarks.suites.language_model import CONTEXT, MODEL, PREFILL


def rows() -> Iterator[Row]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield from pool.submit(_measure).result()


def _measure() -> list[Row]:
    from cubesim.testing.session import Session

    Session("910b")
    import pydoc_data.topics

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = pydoc_data.topics.topics["execmodel"]
    on_cpu = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    on_npu = copy.deepcopy(on_cpu).npu()
    all_tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :PREFILL]

    def prefill(model: torch.nn.Module, tokens: torch.Tensor) -> float:
        return best_time(lambda: model(tokens))

    def decoding(model: torch.nn.Module, tokens: torch.Tensor) -> float:
        cache = model(tokens[:, :CONTEXT]).past_key_values
        return best_time(lambda: model(tokens[:, CONTEXT, None], past_key_values=cache))

    found = []
    for work in (decoding, prefill):
        ours, theirs = [], []
        for _ in range(ROUNDS):
            with torch.no_grad():
                ours.append(work(on_npu, all_tokens.npu()))
                with cubesim.torch.simulate(trace=False):
                    theirs.append(work(on_cpu, all_tokens))
        found.append(Row(f"SmolLM2-135M {work.__name__} on the npu device", "torch mode", min(ours), min(theirs), 0.8))
    return found
