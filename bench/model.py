"""Times transformers' `generate` on models with random weights, in bf16 and after quantize_model."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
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
from narrowcast._tools import shapes
from narrowcast._tools.bench.operations import PRODUCTS
from narrowcast._tools.bench.record import OURS, Record, recording

FLOATS = "bf16"
OPERATIONS = ("fp8_token", "weights_int4_group128")
PROMPT = 32
MIN_COSINE = 0.5  # unrelated logits give 0, and random layers magnify what quantizing changes
_DISTINCT_LAYERS = 4


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    compiled: bool
    batches: tuple[int, ...]
    new_tokens: int = 16
    layers: int | None = None  # or else the model's own

    @property
    def depth(self) -> int:
        return self.layers or shapes.named(self.model)["num_hidden_layers"]

    @property
    def way(self) -> str:
        return "compiled" if self.compiled else "eager"

    @property
    def variant(self) -> str:
        return f"{self.model}, {self.way}"


CASES = {
    "llama": Case("llama3_8b", False, (1, 32)),
    "llama-compiled": Case("llama3_8b", True, (1,), 128, 16),
    "qwen": Case("qwen3_30b", False, (1, 32)),
    "qwen-compiled": Case("qwen3_30b", True, (32,), 32),
}


def config_of(model: str, layers: int | None) -> Any:
    settings = shapes.named(model) | ({"num_hidden_layers": layers} if layers else {})
    if mixture := shapes.EXPERTS.get(model):
        names = "num_experts", "num_experts_per_tok", "hidden_size", "moe_intermediate_size"
        settings |= dict(zip(names, mixture, strict=True), norm_topk_prob=True)
    kind = "qwen3_moe" if mixture else "llama"
    return transformers.AutoConfig.for_model(kind, **settings, bos_token_id=None, eos_token_id=None)


def float_model(case: Case, device: str) -> Any:
    """Every fourth layer's experts lie in the same memory, or the three models would not fit on one card."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config_of(case.model, case.layers), dtype=torch.bfloat16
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
        nc.quantize_model(model, PRODUCTS[variant].weights, PRODUCTS[variant].activations)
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


def measure(record: Record, case: Case, rounds: int) -> None:
    """Each result has the time of a new token, and the model's share of bf16's bytes."""
    variants, device = [FLOATS, *OPERATIONS], str(record.device)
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

    float_bytes, float_logits = prepared.pop(FLOATS)
    for batch, (variant, (size, logits)) in itertools.product(case.batches, prepared.items()):
        ours, floats = (1000 * statistics.median(times[batch, each]) for each in (variant, FLOATS))
        cosine = torch.cosine_similarity(torch.tensor(logits), torch.tensor(float_logits), 0).item()
        name, share = PRODUCTS[variant].name, size / float_bytes
        if not cosine > MIN_COSINE:
            raise SystemExit(
                f"{case.variant} is wrong with {name}: its logits' cosine to bf16's is {cosine:.3f}"
            )
        us = {OURS: ours, FLOATS: floats}
        record.add(name, (batch, case.depth), us, case.variant, bytes=share, cosine=cosine)
        print(
            f"{case.variant}, {case.depth} layers, batch {batch}, {name}: {ours / 1000:.2f} ms a token, "
            f"{floats / ours:.2f} times as fast as bf16, {share:.1%} of its bytes, cosine {cosine:.3f}",
            flush=True,
        )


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
    with recording(arguments.json, torch.device("cuda")) as record:
        for name in arguments.cases:
            case = dataclasses.replace(CASES[name], layers=arguments.layers or CASES[name].layers)
            measure(record, case, arguments.rounds)
            record.save()


if __name__ == "__main__":
    main()
