"""How far a language model's logits move under the choices that a correct kernel is free to make.

Needs transformers, and downloads the model (270 MB) from Hugging Face.
"""

import argparse
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cubesim


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--chip", default="910b")
    arguments = parser.parse_args()

    text = subprocess.check_output([sys.executable, "-m", "this"], text=True)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    print(f"{tokens.numel()} tokens of the Zen of Python")
    print(cubesim.torch.spread(model, tokens, chip=arguments.chip))


if __name__ == "__main__":
    main()
