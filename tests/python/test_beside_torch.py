"""Quantized models on the meta device, offloaded, under functional_call, and with adapters."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import narrowcast as nc
from checkpoints import TOKENS, logits, quantized_layers, relative_error, small_model

accelerate = pytest.importorskip("accelerate")

pytestmark = pytest.mark.usefixtures("cpu_products")
SCHEMES = pytest.mark.parametrize("schemes", [("fp8_token", "fp8_token"), ("int4_group128", None)])
KINDS = pytest.mark.parametrize("kind", ["llama", "gpt_oss"])


def float_model(kind):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64} if kind == "gpt_oss" else {}
    model = small_model(kind, num_hidden_layers=1, **experts)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


@SCHEMES
@KINDS
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_on_meta_is_quantized_and_then_filled(device, kind, schemes, assign):
    saved = nc.quantize_model(float_model(kind).to(device), *schemes)
    with accelerate.init_empty_weights():
        model = type(saved)(saved.config).bfloat16().eval()
    nc.quantize_model(model, *schemes)
    model.model.rotary_emb = None
    if not assign:
        model.to_empty(device=device)
    model.model.rotary_emb = saved.model.rotary_emb
    model.load_state_dict(saved.state_dict(), assign=assign)
    assert torch.equal(logits(model), logits(saved))


@SCHEMES
@KINDS
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_an_offloaded_model_keeps_no_weight_on_the_device(device, kind, schemes, place, tmp_path):
    model = nc.quantize_model(float_model(kind).to(device), *schemes)
    expected = logits(model)
    model.cpu()
    if place == "cpu":
        accelerate.cpu_offload(model, device)
    else:
        accelerate.disk_offload(model, tmp_path, device)
    with torch.no_grad():
        for _ in range(2):
            assert torch.equal(model(TOKENS).logits.float().cpu(), expected)
    assert {each.device.type for name, each in model.named_buffers() if "weight" in name} == {"meta"}
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(logits(model.to(device)), expected)


@SCHEMES
@KINDS
def test_functional_call_takes_another_models_tensors(device, kind, schemes):
    model, other = (nc.quantize_model(float_model(kind).to(device), *schemes) for _ in range(2))
    before = logits(model)
    for tensors in (other.state_dict(), dict((*other.named_parameters(), *other.named_buffers()))):
        with torch.no_grad():
            actual = torch.func.functional_call(model, tensors, TOKENS.to(device)).logits
        assert torch.equal(actual.float().cpu(), logits(other))
    assert torch.equal(logits(model), before)


@pytest.mark.gpu
@pytest.mark.parametrize("step", ["state_dict", "cpu"])
@pytest.mark.parametrize("schemes", [("fp8_token", "fp8_token"), ("int4_group128", None), ("nvfp4", None)])
def test_leaving_the_gpu_needs_room_for_one_layer(schemes, step):
    model = nn.Sequential(*(nn.Linear(1024, 1024, False, "cuda", torch.bfloat16) for _ in range(8)))
    nc.quantize_model(model, *schemes)
    layer = sum(each.nbytes for each in model[0].buffers()) + 2048  # torch rounds allocations up
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    getattr(model, step)()
    assert torch.cuda.max_memory_allocated() - before <= layer


@SCHEMES
def test_an_adapter_goes_on_a_quantized_model(device, schemes, tmp_path):
    peft = pytest.importorskip("peft")
    model = float_model("llama").to(device)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_alpha=8)
    trained = peft.get_peft_model(copy.deepcopy(model), config)
    trained.save_pretrained(tmp_path)
    expected = logits(nc.quantize_model(trained, *schemes))

    before = logits(nc.quantize_model(model, *schemes))
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
    model.load_adapter(tmp_path)
    assert relative_error(before, expected) > 0.1
    assert torch.equal(logits(adapted), expected)
    assert relative_error(logits(model), expected) < 0.05  # transformers keeps an adapter in 16 bits
    assert {type(layer) for layer in quantized_layers(adapted).values()} == {nc.Linear}
    with pytest.raises(RuntimeError, match="merge first"):
        adapted.merge_and_unload()
    assert torch.equal(logits(adapted.unload()), before)


@pytest.mark.parametrize("cpu_products", ["torch"], indirect=True)
@pytest.mark.parametrize("imports", ["narrowcast, peft", "peft, narrowcast"])
def test_peft_may_be_imported_first_or_last(imports):
    pytest.importorskip("peft")
    program = f"""
import torch, {imports}
model = narrowcast.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 32)), "int8_token")
assert peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])).model[0].lora_A
"""
    subprocess.run([sys.executable, "-c", program], check=True)
