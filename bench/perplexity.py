"""Prints a language model's perplexity on a text with every preset, or else what calibration gains."""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
import transformers

import narrowcast as nc

# The activations that go with each 8-bit preset.
ACTIVATIONS = {
    **{name: name for name in nc.PRESETS if name.startswith(("fp8", "int8"))},
    "fp8_block128": "fp8_group128",
}


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    return math.exp(
        sum(model(window, labels=window).loss.item() for window in windows[:, None]) / len(windows)
    )


@torch.no_grad()
def divergence(model: Any, dense: Any, windows: torch.Tensor) -> float:
    """Kullback-Leibler, for each token."""
    total = 0.0
    for window in windows[:, None]:
        actual, exact = (each(window).logits.float().log_softmax(-1) for each in (model, dense))
        total += torch.nn.functional.kl_div(actual, exact, reduction="sum", log_target=True).item()
    return total / windows.numel()


def print_divergences(dense: Any, windows: torch.Tensor, importance: dict[str, torch.Tensor]) -> None:
    print("| Weights | Plain rounding | Calibrated | Ratio |\n|---|---|---|---|")
    for name in (name for name, of in nc.PRESETS.items() if of.format in ("int4", "e2m1")):
        plain, searched = (
            divergence(nc.quantize_model(copy.deepcopy(dense), name, importance=each), dense, windows)
            for each in (None, importance)
        )
        print(f"| `{name}` | {plain:.3f} | {searched:.3f} | {searched / plain:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the Hub"
    )
    parser.add_argument("--calibration", type=Path, metavar="TEXT", help="another such file, to calibrate on")
    parser.add_argument("--window", type=int, default=1024, help="tokens; what is left over is dropped")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)

    def windows_of(path: Path) -> torch.Tensor:
        text = " ".join(path.read_text(encoding="utf-8-sig").split())
        tokens: torch.Tensor = tokenizer(text, return_tensors="pt").input_ids[0]
        if not 2 <= arguments.window <= len(tokens):
            parser.error(f"the window must be from 2 tokens to the text's {len(tokens)}")
        return tokens.unfold(0, arguments.window, arguments.window).to(arguments.device)

    windows = windows_of(arguments.text)
    dense = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(
        arguments.device
    )
    if arguments.calibration:
        return print_divergences(
            dense, windows, nc.calibrate(dense, list(windows_of(arguments.calibration)[:, None]))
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
