"""Times transformers' `generate` on models with random weights, in bf16 and after quantize_model."""

import argparse
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import statistics
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import narrowcast as nc

SHAPES: dict[str, dict[str, Any]] = {
    "Llama 3 8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
}
FLOATS = "bf16"
SCHEMES = {"FP8 x FP8": ("fp8_token", "fp8_token"), "int4": ("int4_group128", None)}
PROMPT = 32
MIN_COSINE = 0.5  # unrelated logits give 0, and random layers magnify what quantizing changes
_DISTINCT_LAYERS = 4


@dataclasses.dataclass(frozen=True)
class Case:
    shape: str
    layers: int
    compiled: bool
    batches: tuple[int, ...]
    new_tokens: int = 16

    def title(self, batch: int) -> str:
        return (
            f"{self.shape}, {self.layers} layers, {'compiled' if self.compiled else 'eager'}, batch {batch}"
        )


CASES = {
    "llama": Case("Llama 3 8B", 32, False, (1, 32)),
    "llama-compiled": Case("Llama 3 8B", 16, True, (1,), 128),
    "qwen": Case("Qwen3-30B-A3B", 48, False, (1, 32)),
    "qwen-compiled": Case("Qwen3-30B-A3B", 48, True, (32,), 32),
}


def config_of(shape: str, layers: int) -> Any:
    return transformers.AutoConfig.for_model(
        **SHAPES[shape], num_hidden_layers=layers, bos_token_id=None, eos_token_id=None
    )


def float_model(case: Case, device: str) -> Any:
    """Every fourth layer's experts lie in the same memory, or the three models would not fit on one card."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config_of(case.shape, case.layers), dtype=torch.bfloat16
        )
    torch.manual_seed(0)
    state: dict[str, Tensor] = {}
    for name, empty in model.state_dict().items():
        words = name.split(".")
        if "experts" in words and (layer := int(words[2])) >= _DISTINCT_LAYERS:
            state[name] = state[".".join([*words[:2], str(layer % _DISTINCT_LAYERS), *words[3:]])]
        else:
            values = torch.empty_like(empty, device=device)
            state[name] = values.fill_(1) if values.dim() == 1 else values.normal_(std=0.01)
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model.eval()


@functools.cache
def model_of(case: Case, variant: str, device: str) -> Any:
    model = float_model(case, device)
    if variant != FLOATS:
        nc.quantize_model(model, *SCHEMES[variant])
        torch.cuda.empty_cache()
    return model


def prompts(model: Any, batch: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (batch, PROMPT), generator=generator).to(model.device)


def token_ms(case: Case, variant: str, device: str, batch: int) -> float:
    """Of one whole call, with its prompt, for each new token."""
    model = model_of(case, variant, device)
    tokens = prompts(model, batch)
    start = time.perf_counter()
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=case.new_tokens,
        do_sample=False,
        cache_implementation="static" if case.compiled else None,  # with it, `generate` compiles each step
    ).cpu()
    return (time.perf_counter() - start) * 1000 / case.new_tokens


@torch.no_grad()
def prepare(case: Case, variant: str, device: str) -> tuple[int, list[float]]:
    """Builds and compiles the model. Returns the bytes of its weights, and some logits."""
    model = model_of(case, variant, device)
    for batch in 2 * case.batches:
        token_ms(case, variant, device, batch)
    logits = model(prompts(model, 1)).logits[0, :, :1024]
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers())), logits.flatten().tolist()


def measure(case: Case, device: str, rounds: int) -> dict[str, dict[str, dict[str, float]]]:
    """For each batch and variant: the median time, its share of bf16's bytes, and its logits' cosine."""
    variants = [FLOATS, *SCHEMES]
    with contextlib.ExitStack() as stack:

        def process() -> Executor:
            return stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))

        # Models compile side by side. Eager ones share a process, since the host's speed varies between them.
        shared = process()
        homes = {variant: process() if case.compiled else shared for variant in variants}
        futures = {variant: homes[variant].submit(prepare, case, variant, device) for variant in variants}
        prepared = {variant: future.result() for variant, future in futures.items()}
        times: dict[tuple[int, str], list[float]] = {
            (batch, variant): [] for batch in case.batches for variant in variants
        }
        for _ in range(rounds):
            for (batch, variant), samples in times.items():
                samples.append(homes[variant].submit(token_ms, case, variant, device, batch).result())

    float_bytes, float_logits = prepared[FLOATS]
    return {
        case.title(batch): {
            variant: {
                "token_ms": statistics.median(times[batch, variant]),
                "bytes": size / float_bytes,
                "cosine": torch.cosine_similarity(torch.tensor(logits), torch.tensor(float_logits), 0).item(),
            }
            for variant, (size, logits) in prepared.items()
        }
        for batch in case.batches
    }


def parse_arguments(description: str, cases: list[str], *, gigabytes: int, rounds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases, help="(default: all)")
    parser.add_argument(
        "--layers", type=int, help=f"of every model (default: its own, which needs {gigabytes} GB)"
    )
    parser.add_argument("--rounds", type=int, default=rounds, help=f"(default: {rounds})")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    return arguments


def main() -> None:
    arguments = parse_arguments(__doc__, list(CASES), gigabytes=70, rounds=7)
    print(device := torch.cuda.get_device_name(), f"with transformers {transformers.__version__}", flush=True)

    rows: dict[str, dict[str, dict[str, float]]] = {}
    for name in arguments.cases:
        case = dataclasses.replace(CASES[name], layers=arguments.layers or CASES[name].layers)
        for title, row in measure(case, "cuda", arguments.rounds).items():
            rows[title], float_ms = row, row[FLOATS]["token_ms"]
            print(f"{title}: {float_ms:.2f} ms a token in bf16")
            for variant in SCHEMES:
                result = row[variant]
                print(
                    f"  {variant:10} {float_ms / result['token_ms']:.2f} times as fast, "
                    f"{result['bytes']:.1%} of the bytes, cosine {result['cosine']:.3f}",
                    flush=True,
                )
        if arguments.json:
            document = {"device": device, "transformers": transformers.__version__, "models": rows}
            arguments.json.write_text(json.dumps(document, indent=1), encoding="utf-8")
    if not all(result["cosine"] > MIN_COSINE for row in rows.values() for result in row.values()):
        raise SystemExit(f"a quantized model is wrong: its logits' cosine to bf16's is under {MIN_COSINE}")


if __name__ == "__main__":
    main()
