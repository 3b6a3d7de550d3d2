"""A pretrained language model's perplexity in fp16, and with its linear layers quantised in MX or integer formats.

Needs transformers, and downloads the model (350 MB) from Hugging Face.
"""

import argparse
import math
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cubesim

WINDOW = 512
RUNS = {
    "fp16": {},
    "MXFP8": {"mx": "mxfp8", "mx_skip": "lm_head"},
    "MXFP8, scale_alg 1": {"mx": "mxfp8", "mx_scale_alg": 1, "mx_skip": "lm_head"},
    "MXFP8 by MXFP4 weights": {"mx": ("mxfp8", "mxfp4"), "mx_skip": "lm_head"},
    "MXFP4": {"mx": "mxfp4", "mx_skip": "lm_head"},
    "MXFP8, lm_head too": {"mx": "mxfp8"},
    "MXFP4, lm_head too": {"mx": "mxfp4"},
    "W8A8": {"quant": "w8a8", "quant_skip": "lm_head"},
    "W8A8 but mlp.c_proj": {"quant": "w8a8", "quant_skip": ["lm_head", "*.mlp.c_proj"]},
    "W8A16": {"quant": "w8a16", "quant_skip": "lm_head"},
    "W4A16": {"quant": "w4a16", "quant_skip": "lm_head"},
}


def predict(model: torch.nn.Module, tokens: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The perplexity, and the likeliest token at each place. Each window starts without context."""
    loss, likeliest = 0.0, []
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW + 1]
        logits = model(window[None, :-1], use_cache=False).logits[0].double()
        loss += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
        likeliest.append(logits.argmax(1))
    return math.exp(loss / (len(tokens) - 1)), torch.cat(likeliest)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file; default: the Zen of Python")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    arguments = parser.parse_args()

    if arguments.text:
        text = arguments.text.read_text(encoding="utf-8-sig")
    else:
        text = subprocess.check_output([sys.executable, "-m", "this"], text=True)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < 2:
        parser.error("the text must have at least two tokens")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float64)

    perplexity, expected = predict(model, tokens)
    print(
        f"{len(tokens):,} tokens\n{'':24}{'perplexity':>12}{'same next token':>17}\n{'float64':24}{perplexity:12,.2f}"
    )
    model.half()
    for name, options in RUNS.items():
        with cubesim.torch.simulate(trace=False, **options):
            perplexity, likeliest = predict(model, tokens)
        print(f"{name:24}{perplexity:12,.2f}{(likeliest == expected).double().mean():17.1%}")

    with cubesim.torch.simulate(quant="w8a8") as trace:
        model(tokens[None, :WINDOW], use_cache=False)
    print(f"\n{trace.report(top=5)}")


if __name__ == "__main__":
    main()
