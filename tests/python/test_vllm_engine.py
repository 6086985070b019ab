"""Whole vLLM engines with the plug-in on, against nc.load's log-probabilities."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch

import narrowcast as nc
from checkpoints import files
from engine_checkpoints import checkpoint
from engines import DEVICE, IS_OLDEST, ON, answer, error_of, in_process, reports, served, start

pytestmark = pytest.mark.skipif(DEVICE == "cpu" and not IS_OLDEST, reason="its engine needs a GPU")

COMPILED = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [1, 32]}}
RANKS = {
    "one": {},
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "pipeline": {"pipeline_parallel_size": 2},
}


def written(parent, format, kind="llama"):
    """After a layer of experts, a token that is routed otherwise would change those that attend to it."""
    layers = 2 if kind == "llama" else 1
    return checkpoint(parent, format, kind, num_key_value_heads=4, num_hidden_layers=layers)


def limit_for(format):
    """One rounding can move a quantized activation by a whole step."""
    return 0.12 if format.startswith("fp8") or format == "int8" else 0.03


@pytest.mark.parametrize(
    ("format", "kind", "ranks"),
    [
        *(("int4", "llama", each) for each in ("one", "tensor", "pipeline")),
        *(("int4", "qwen3_moe", each) for each in ("one", "tensor", "expert")),
        *(("fp8 blocks", "qwen3_moe", each) for each in ("tensor", "expert")),
        ("awq", "qwen3_moe", "tensor"),
        ("gpt-oss", "gpt_oss", "tensor"),
        ("int4", "llama4_text", "one"),
    ],
)
def test_it_serves(tmp_path, capsys, format, kind, ranks):
    count = 1 if ranks == "one" else 2
    if DEVICE == "cuda" and torch.cuda.device_count() < count:
        pytest.skip("needs two GPUs")
    folder = written(tmp_path, format, kind)
    result = served(folder, ON, **RANKS[ranks])
    expected = "linear layers" if kind == "llama" else "1 expert layer"
    assert [expected in each.partition(";")[0] for each in reports(capsys)] == [True] * count
    assert error_of(result, folder) < limit_for(format)


def most_fused_calls(cache):
    """In any one of Inductor's programs, each of which runs from one attention to the next."""
    calls = re.compile(r"^ +buf\d+ = torch\.ops\.narrowcast\.fused\.", re.MULTILINE)
    return max(len(calls.findall(each.read_text())) for each in cache.rglob("*.py"))


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        ("fp8 per row", "llama"),
        ("fp8 blocks", "qwen3_moe"),
        *(
            pytest.param(each, "llama", marks=pytest.mark.gpu)
            for each in ("fp8 static", "int8", "int4", "awq")
        ),
        pytest.param("gpt-oss", "gpt_oss", marks=pytest.mark.gpu),
    ],
)
def test_it_serves_compiled(tmp_path, format, kind):
    folder, cache = written(tmp_path, format, kind), tmp_path / "cache"
    environment = ON | {"VLLM_CACHE_ROOT": str(cache), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    assert error_of(served(folder, environment, **COMPILED), folder) < limit_for(format)
    # Two norms and a gate. Experts quantize their own input.
    assert most_fused_calls(cache) == (0 if limit_for(format) < 0.1 else 3 if kind == "llama" else 1)


@pytest.mark.gpu
def test_a_compiled_graph_never_serves_the_other_setting(tmp_path):
    folder = written(tmp_path, "fp8 per row")
    environment = {"VLLM_CACHE_ROOT": str(tmp_path / "cache"), "VLLM_USE_AOT_COMPILE": "0"}
    for setting in "101":
        options = COMPILED | {
            "compilation_config": COMPILED["compilation_config"] | {"cache_dir": str(tmp_path)}
        }
        assert error_of(served(folder, environment | {"NARROWCAST_VLLM": setting}, **options), folder) < 0.12


def answers_around_a_reload(folder, other, options):
    engine = start(folder, **options)
    before = answer(engine)
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})
    engine.reset_prefix_cache()
    return before, answer(engine)


def test_weights_reload_in_place(tmp_path):
    folders = [written(tmp_path / name, "int4", "qwen3_moe") for name in "ab"]
    options = COMPILED if DEVICE == "cuda" else {}
    results = in_process(answers_around_a_reload, *folders, options, environment=ON)
    assert max(map(error_of, results, folders)) < 0.03


def answers_with_an_adapter(folder, adapter, options):
    from vllm.lora.request import LoRARequest

    engine = start(folder, enable_lora=True, max_lora_rank=8, **options)
    return answer(engine), answer(engine, lora_request=LoRARequest("adapter", 1, str(adapter)))


def test_lora(tmp_path):
    folder, adapter = written(tmp_path, "int4"), tmp_path / "adapter"
    model, tensors = nc.load(folder, device=DEVICE), {}
    options = COMPILED if DEVICE == "cuda" else {}
    hooks = []
    for name, layer in model.named_modules():
        if name.endswith(("q_proj", "up_proj", "down_proj")):
            a, b = (
                (torch.randn(shape) / 10).bfloat16()
                for shape in ((8, layer.in_features), (layer.out_features, 8))
            )
            tensors |= {
                f"base_model.model.{name}.lora_{key}.weight": each for key, each in (("A", a), ("B", b))
            }
            change = (b @ a).to(DEVICE)
            hooks.append(layer.register_forward_hook(lambda _, x, y, change=change: y + x[0] @ change.T))
    adapter.mkdir()
    files.save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "up_proj", "down_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))

    plain, adapted = in_process(answers_with_an_adapter, folder, adapter, options, environment=ON)
    assert error_of(adapted, model) < 0.03 < 0.2 < error_of(plain, model)
    assert error_of(plain, folder) < 0.03


def post(port, path, body):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


@pytest.mark.download
def test_the_command_serves_a_real_model(tmp_path, real_model):
    from transformers import AutoTokenizer

    nc.convert(real_model, folder := tmp_path / "out", "int8_token", progress=False)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--host=127.0.0.1"]
    command += [f"--port={port}", "--max-model-len=64", "--max-num-batched-tokens=64", "--max-num-seqs=4"]
    command += [f"--kv-cache-memory-bytes={2**27}", "--gpu-memory-utilization=0.01", "--enforce-eager"]
    environment = os.environ | ON | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    body = {"prompt": "The capital of France is", "max_tokens": 3, "temperature": 0, "logprobs": 0}
    with (log := tmp_path / "log").open("w") as output:
        server = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        (choice,) = post(port, "v1/completions", body)["choices"]
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()

    assert "narrowcast runs 120 linear layers" in log.read_text()
    assert choice["text"].startswith(" Paris")
    tokens = AutoTokenizer.from_pretrained(folder)(
        body["prompt"] + choice["text"], return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        exact = nc.load(folder)(tokens[:, :-1]).logits[0, -3:].float().log_softmax(1)
    actual = torch.tensor(choice["logprobs"]["token_logprobs"])
    torch.testing.assert_close(actual, exact[range(3), tokens[0, -3:]], rtol=0, atol=0.15)
