"""Runs real vLLM engines, each in a process of its own, and compares their results with nc.load's."""

import concurrent.futures
import importlib.metadata
import importlib.util
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch

import narrowcast as nc
from checkpoints import small_model

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vLLM is not installed", allow_module_level=True)

IS_OLDEST = importlib.metadata.version("vllm").startswith("0.26.")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT = [(7 * index) % 251 + 3 for index in range(24)]
NEW_TOKENS = 4
ON = {"NARROWCAST_VLLM": "1"}
OPTIONS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 2**25,
    "gpu_memory_utilization": 0.01,
}

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
if DEVICE == "cpu":
    sys.path.append(platform := str(Path(__file__).with_name("vllm_on_cpu")))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), platform]))
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"

# Each engine is forked from a process that has imported vLLM, and has not touched a GPU.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["narrowcast", "transformers.modeling_utils", "vllm.entrypoints.llm", "vllm.v1.worker.gpu_model_runner"]
    + ["vllm.model_executor.layers.quantization.auto_awq", "vllm.models.deepseek_v4"] * (DEVICE == "cpu")
)

_SIZES = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "head_dim": 64}
_KINDS = {
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 256, "norm_topk_prob": True},
    "mixtral": _EXPERTS | {"num_local_experts": 4},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "intermediate_size": 256},
    "llama4_text": _EXPERTS
    | {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 512},
}


def float_model(kind, **changes):
    """Its layers add more to the logits than its embeddings do, so that a wrong one shows."""
    model = small_model(kind, initializer_range=0.04, **_SIZES | _KINDS.get(kind, {}) | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.04)
    return model


def _logged(log, environment, function, *arguments):
    os.environ |= environment
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    try:
        return function(*arguments)
    except Exception as error:
        # Not every error can be pickled.
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


def in_process(function, *arguments, environment=None):
    """Prints all that the process and its workers wrote, for `capsys`."""
    with (
        tempfile.NamedTemporaryFile("r") as log,
        concurrent.futures.ProcessPoolExecutor(1, _PROCESSES) as pool,
    ):
        try:
            return pool.submit(_logged, log.name, environment or {}, function, *arguments).result()
        finally:
            print(log.read())


def reports(capsys):
    """The plug-in's line from each worker."""
    print(text := capsys.readouterr().out)
    return re.findall(r"narrowcast (runs .*)", text)


def start(folder, **options):
    from vllm import LLM

    return LLM(str(folder), **OPTIONS | options)


def answer(engine, **options):
    """The tokens, and the log-probabilities that follow each but the last."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        max_tokens=NEW_TOKENS,
        temperature=0,
        logprobs=-1,
        prompt_logprobs=-1,
        detokenize=False,
        ignore_eos=True,
    )
    (result,) = engine.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False, **options)
    rows = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
    return [*PROMPT, *result.outputs[0].token_ids], [
        [row[key].logprob for key in sorted(row)] for row in rows
    ]


def _start_and_answer(folder, options):
    return answer(start(folder, **options))


def served(folder, environment=None, **options):
    return in_process(_start_and_answer, folder, options, environment=environment)


@torch.no_grad()
def error_of(result, model):
    """Of log-probabilities about their mean. It is the median token's, as a rounding may reroute one."""
    tokens, logprobs = result
    model = nc.load(model, device=DEVICE) if isinstance(model, Path) else model
    exact = model(torch.tensor([tokens[:-1]], device=model.device)).logits[0].float().cpu()
    actual, exact = (each - each.mean(1, keepdim=True) for each in (torch.tensor(logprobs), exact))
    errors = (actual - exact).norm(dim=1) / exact.norm(dim=1)
    return max(each.median().item() for each in errors.split([len(PROMPT), NEW_TOKENS - 1]))
