"""Times vLLM on models with random weights: with narrowcast's plug-in, and with each of its own back ends."""

import contextlib
import dataclasses
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from large_checkpoint import SETTINGS as INT4
from model import MIN_COSINE, config_of, parse_arguments

from narrowcast._tools import shapes
from narrowcast._tools.bench.record import OURS, Record, recording

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_BY_ROW = {
    "targets": ["Linear"],
    "weights": _FP8 | {"strategy": "channel"},
    "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
}


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    operation: str
    settings: dict[str, Any]
    # vLLM's back ends, for linear layers and for experts.
    peers: tuple[tuple[str, str], ...]
    at_once: int  # engines that fit in 80 GB
    layers: int | None = None  # or else the model's own


CASES = {
    "llama-fp8": Case(
        "llama3_8b",
        "linear_fp8_token",
        INT4 | {"format": "float-quantized", "config_groups": {"group_0": _BY_ROW}},
        (("cutlass", "auto"), ("humming", "auto")),
        4,
    ),
    "llama-int4": Case(
        "llama3_8b",
        "weights_int4_group128",
        INT4,
        (("machete", "auto"), ("marlin", "auto"), ("humming", "auto")),
        4,
    ),
    "qwen-block": Case(
        "qwen3_30b",
        "linear_fp8_block128",
        {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", *(f"model.layers.{index}.mlp.gate" for index in range(48))],
        },
        (("deep_gemm", "triton"), ("deep_gemm", "deep_gemm"), ("cutlass", "humming")),
        2,
    ),
}
LOADS: dict[str, tuple[int, int, int]] = shapes.named("loads")
_FIRST_TOKENS = 8
_engine: Any = None


@torch.no_grad()
def _fill(model: torch.nn.Module, _: Any) -> None:
    """vLLM's dummy weights are zeros in FP8, which a GPU multiplies with less power, and so faster."""
    torch.manual_seed(0)
    for name, each in model.named_parameters():
        if each.dtype == torch.int32 and "packed" in name:
            each.random_(-(2**31), 2**31)
        elif each.dtype == torch.float8_e4m3fn:
            each.copy_(torch.empty_like(each, dtype=torch.half).normal_(std=90).clamp_(-448, 448))
        elif "weight_scale" in name:
            each.fill_(1e-4 if each.dtype == torch.float32 else 2e-3)
        elif each.is_floating_point():
            each.fill_(1) if each.dim() <= 1 else each.normal_(std=1 if "embed" in name else 0.02)


def start(case: Case, folder: Path, back_ends: tuple[str, str] | None) -> tuple[float, list[float]]:
    """In a process of its own. Returns the seconds that it took, and some log-probabilities."""
    global _engine
    os.environ |= {"NARROWCAST_VLLM": str(int(back_ends is None)), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    # DeepGEMM would compile for every size. The calls below compile those that are timed.
    os.environ["VLLM_DEEP_GEMM_WARMUP"] = "skip"
    began = time.perf_counter()
    import vllm
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    register_model_loader("random")(
        type("Random", (DummyModelLoader,), {"load_weights": staticmethod(_fill)})
    )
    config = config_of(case.model, case.layers)
    config.update(
        {"quantization_config": case.settings, "dtype": "bfloat16", "max_position_embeddings": 8192}
    )
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    config.save_pretrained(folder)
    _engine = vllm.LLM(
        str(folder),
        load_format="random",
        skip_tokenizer_init=True,
        max_model_len=2176,
        max_num_seqs=128,
        max_num_batched_tokens=2048,
        max_logprobs=-1,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=2400 * 2**20,
        gpu_memory_utilization=0.01,
        compilation_config={"cudagraph_capture_sizes": [1, 8, 32, 128]},
        **dict(zip(("linear_backend", "moe_backend"), back_ends or (), strict=False)),
    )
    seconds = time.perf_counter() - began
    for requests, prompt, _ in LOADS.values():
        _generate(requests, prompt, 2)
    (row,) = _generate(1, 16, 1, logprobs=-1)[1][0].outputs[0].logprobs
    torch.cuda.empty_cache()
    return seconds, [row[token].logprob for token in range(4096)]


def _generate(requests: int, prompt: int, answer: int, **options: Any) -> tuple[float, Any]:
    from vllm import SamplingParams

    tokens = torch.randint(4096, (requests, prompt), generator=torch.Generator().manual_seed(0))
    sampling = SamplingParams(max_tokens=answer, temperature=0, ignore_eos=True, detokenize=False, **options)
    began = time.perf_counter()
    results = _engine.generate(
        [{"prompt_token_ids": each} for each in tokens.tolist()], sampling, use_tqdm=False
    )
    return time.perf_counter() - began, results


def tokens_a_second(load: str) -> float:
    """Decoding is timed as the difference of a long answer and a short one, which leaves the prompts out."""
    requests, prompt, answer = LOADS[load]
    if answer == 0:
        return requests * prompt / _generate(requests, prompt, 1)[0]
    long, short = (_generate(requests, prompt, _FIRST_TOKENS + more)[0] for more in (answer, 0))
    return requests * answer / (long - short)


def measure(case: Case, folder: Path, rounds: int) -> dict[str, dict[str, Any]]:
    """Engines start side by side. Then they take turns, so that each is timed alone."""
    variants = [(OURS, None), *(("/".join(each).removesuffix("/auto"), each) for each in case.peers)]
    results: dict[str, dict[str, Any]] = {}
    for first in range(0, len(variants), case.at_once):
        with contextlib.ExitStack() as stack:
            engines, starts = {}, {}
            for name, back_ends in variants[first : first + case.at_once]:
                engines[name] = stack.enter_context(
                    ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                )
                starts[name] = engines[name].submit(start, case, folder / name, back_ends)
            for name, started in starts.items():
                if (error := started.exception()) is None:
                    results[name] = dict(zip(("start", "logprobs"), started.result(), strict=True))
                else:
                    results[name] = {"error": repr(error)}
                    del engines[name]
            samples: dict[tuple[str, str], list[float]] = {
                (load, name): [] for load in LOADS for name in engines
            }
            for _ in range(rounds):
                for (load, name), each in samples.items():
                    each.append(engines[name].submit(tokens_a_second, load).result())
            for (load, name), each in samples.items():
                results[name][load] = statistics.median(each)
    return results


def report(record: Record, name: str, results: dict[str, dict[str, Any]]) -> bool:
    """Returns whether every engine ran, and agreed with ours."""
    ran = {variant: each for variant, each in results.items() if "error" not in each}
    logits = {variant: torch.tensor(each.pop("logprobs")) for variant, each in ran.items()}
    for variant, each in results.items():
        if "error" in each:
            record.failures.append(f"{variant} at {name}: {each['error']}")
            print(record.failures[-1])
            continue
        each["cosine"] = torch.corrcoef(torch.stack([logits[variant], next(iter(logits.values()))]))[
            0, 1
        ].item()
        speeds = ", ".join(f"{load}: {each[load]:.0f}" for load in LOADS)
        print(
            f"{name}, {variant}: {speeds} tokens/s; start {each['start']:.0f} s; cosine {each['cosine']:.3f}"
        )
    if OURS in ran and (peers := [each for variant, each in ran.items() if variant != OURS]):
        ratios = (f"{load}: {ran[OURS][load] / max(each[load] for each in peers):.3f}" for load in LOADS)
        print(f"{name}, over the best of vLLM's: {', '.join(ratios)}", flush=True)
    right = {variant: each for variant, each in ran.items() if each["cosine"] > MIN_COSINE}
    starts = {variant: each["start"] for variant, each in right.items()}
    for load, shape in LOADS.items() if OURS in right else ():
        us = {variant: 1e6 / each[load] for variant, each in right.items()}
        record.add(CASES[name].operation, shape, us, f"{CASES[name].model}, in vLLM", start_seconds=starts)
    return len(right) == len(results)


def main() -> int:
    arguments = parse_arguments(__doc__, list(CASES), gigabytes=80, rounds=3)
    passed = True
    with recording(arguments.json, torch.device("cuda")) as record:
        for name in arguments.cases:
            case = dataclasses.replace(CASES[name], layers=arguments.layers)
            # vLLM's compile cache is keyed by the model's path, so a second run starts sooner.
            folder = Path("build", "serving", name).absolute()
            passed &= report(record, name, measure(case, folder, arguments.rounds))
            record.save()
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
