"""Prints a language model's perplexity on a text, in bf16 and with every preset."""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
import transformers

import narrowcast as nc
from narrowcast._tools.accuracy import score

# The activations that go with each 8-bit preset.
ACTIVATIONS = {
    **{name: name for name in nc.PRESETS if name.startswith(("fp8", "int8"))},
    "fp8_block128": "fp8_group128",
}


def perplexity(model: Any, windows: torch.Tensor) -> float:
    return score("", model, None, windows.split(1), progress=False).perplexity


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the Hub"
    )
    parser.add_argument("--window", type=int, default=1024, help="tokens; what is left over is dropped")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    text = " ".join(arguments.text.read_text(encoding="utf-8-sig").split())
    tokens = transformers.AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids[
        0
    ]
    if not 2 <= arguments.window <= len(tokens):
        parser.error(f"the window must be from 2 tokens to the text's {len(tokens)}")
    windows = tokens.unfold(0, arguments.window, arguments.window).to(arguments.device)
    dense = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(
        arguments.device
    )
    base = perplexity(dense, windows)

    def cell(weights: str, activations: str | None) -> str:
        result = perplexity(nc.quantize_model(copy.deepcopy(dense), weights, activations), windows)
        return f"{result:.2f} ({result / base - 1:+.1%})"

    print(f"{windows.numel()} tokens on {arguments.device}\n")
    print(f"| Weights | 16-bit activations | 8-bit activations |\n|---|---|---|\n| bf16 | {base:.2f} | |")
    for name in nc.PRESETS:
        both = cell(name, ACTIVATIONS[name]) if name in ACTIVATIONS else ""
        print(f"| `{name}` | {cell(name, None)} | {both} |", flush=True)


if __name__ == "__main__":
    main()
