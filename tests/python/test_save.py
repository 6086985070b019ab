"""save_pretrained on a quantized model."""

import copy
import json
import subprocess
import sys
import warnings

import pytest
import torch

import narrowcast as nc
from checkpoints import (
    HAS_COMPRESSED_TENSORS,
    edit_tensors,
    files,
    logits,
    quantized_layers,
    quantized_on_load,
    read_by_transformers,
    relative_error,
    small_model,
    small_t5,
    transformers,
)
from test_load import DOWN, write_fp8, write_packed

AUTO = transformers.AutoModelForCausalLM
ZERO_POINTS = nc.Scheme("int4", (1, 32), "bf16", zero_point=True)


def method_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]


def assert_reloads(model, folder, *, bound=0.03):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.save_pretrained(folder, max_shard_size="200KB")
        loaded = nc.load(folder, device=model.device)
    assert quantized_layers(loaded).keys() == quantized_layers(model).keys()
    assert relative_error(logits(loaded), logits(model)) < 0.01
    assert method_of(folder) in ("compressed-tensors", "fp8")
    if model.device.type == "cpu" and HAS_COMPRESSED_TENSORS:
        assert relative_error(logits(read_by_transformers(folder)), logits(model)) < bound


@pytest.mark.parametrize(
    ("weights", "activations"),
    [
        *((name, None) for name in nc.PRESETS if name != "hif8_token"),
        (ZERO_POINTS, None),
        (nc.scheme("int8_token", zero_point=True), None),
        ("fp8_token", "fp8_token"),
        ("int8_token", nc.scheme("int8_token", zero_point=True)),
        ("fp8_block128", "fp8_group128"),
    ],
)
def test_a_standard_checkpoint(device, tmp_path, weights, activations):
    model = small_model(attention_bias=True, tie_word_embeddings=True, num_hidden_layers=1).to(device)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    assert_reloads(
        nc.quantize_model(model, weights, activations), tmp_path, bound=0.08 if activations else 0.03
    )


@pytest.mark.parametrize("weights", ["int4_group128", "fp8_group128", "fp8_block128"])
def test_partial_groups_become_smaller_ones(tmp_path, weights):
    assert_reloads(nc.quantize_model(small_model(hidden_size=192, intermediate_size=88), weights), tmp_path)


def test_parts_of_a_model_may_be_quantized_apart(tmp_path):
    model = small_model()
    nc.quantize_model(model.model.layers[0], "int4_group128")
    nc.quantize_model(model.model.layers[1].mlp, "fp8_token")
    assert_reloads(copy.deepcopy(model), tmp_path)


def test_a_tied_head_that_was_quantized(tmp_path):
    assert_reloads(nc.quantize_model(small_model(tie_word_embeddings=True), "int8_token", skip=()), tmp_path)


def test_float_experts(tmp_path):
    model = small_model("mixtral", num_experts_per_tok=8)
    assert_reloads(nc.quantize_model(model, "int4_group128", skip=["lm_head", "experts"]), tmp_path)


@pytest.mark.parametrize("kind", ["awq", "gptq_8bit", "modelopt", "fp8", "on load"])
def test_a_loaded_model_saves_again(device, tmp_path, kind):
    folder = tmp_path / "in"
    if kind == "on load":
        small_model().save_pretrained(folder)
        model = quantized_on_load(folder, "nvfp4", device_map=device)
    else:
        write_fp8(folder) if kind == "fp8" else write_packed(folder, kind)
        model = nc.load(folder, device=device, dtype=torch.bfloat16 if kind == "modelopt" else None)
    assert_reloads(model, tmp_path / "out", bound=0.08 if kind == "fp8" else 0.03)


def test_a_model_that_shares_the_config_stays_plain(tmp_path):
    first = small_model()
    second = type(first)(first.config)
    nc.quantize_model(first, "int8_token").save_pretrained(tmp_path / "first")
    second.save_pretrained(tmp_path / "second")
    assert "quantization_config" not in (tmp_path / "second" / "config.json").read_text()


@pytest.mark.parametrize(
    ("make", "weights", "message"),
    [
        (lambda: small_model("gpt2"), "int4_group128", "Conv1D layers"),
        (small_t5, "int4_group128", "with packed weights"),
        (lambda: small_model(dtype=torch.float16), "nvfp4", "only with dtype=torch.bfloat16"),
    ],
)
def test_saving_warns_of_what_transformers_cannot_read(tmp_path, make, weights, message):
    model = nc.quantize_model(make(), weights)
    with pytest.warns(UserWarning, match=message):
        model.save_pretrained(tmp_path)
    assert relative_error(logits(nc.load(tmp_path)), logits(model)) < 0.01
    pytest.importorskip("compressed_tensors")
    with pytest.raises((AttributeError, RuntimeError)):
        logits(type(model).from_pretrained(tmp_path))


def test_saving_warns_of_a_rule_that_stops_transformers(tmp_path):
    config = transformers.Dinov2Config(hidden_size=128, num_hidden_layers=1, num_attention_heads=2)
    model = nc.quantize_model(transformers.Dinov2Model(config), "fp8_token")
    if "weights_in" not in str(transformers.conversion_mapping.get_model_conversion_mapping(model)):
        pytest.skip("this transformers splits none of the model's weights")
    with pytest.warns(UserWarning, match="whose weights it splits"):
        model.save_pretrained(tmp_path)


def test_saving_warns_of_a_bias_that_transformers_would_drop(tmp_path):
    write_packed(tmp_path, "gptq")
    edit_tensors(tmp_path, {f"{DOWN}.bias": torch.zeros(64).half()})
    model = nc.load(tmp_path)
    assert_reloads(model, tmp_path / "zeros")
    model.get_submodule(DOWN).bias += 1
    with pytest.warns(UserWarning, match="ignores the biases"):
        model.save_pretrained(tmp_path / "ones")
    assert torch.equal(logits(nc.load(tmp_path / "ones")), logits(model))


def test_floats_that_a_sharded_save_leaves_in_front_are_named(tmp_path):
    model = small_model()
    model.save_pretrained(tmp_path)
    nc.quantize_model(model, "int8_token").save_pretrained(tmp_path, max_shard_size="200KB")
    with pytest.warns(UserWarning, match=r"no layer in .*model\.safetensors is"):
        nc.load(tmp_path)


def test_layers_work_beside_a_transformers_that_cannot_save_them(monkeypatch):
    model = small_model()
    exact = logits(model)
    monkeypatch.delitem(sys.modules, "narrowcast._checkpoint.saving", raising=False)
    monkeypatch.setitem(sys.modules, "transformers.conversion_mapping", None)  # as before version 5
    with pytest.warns(UserWarning, match="writes only a state dict"):
        nc.quantize_model(model, "int8_token")
    assert 0 < relative_error(logits(model), exact) < 0.03


@pytest.mark.parametrize(
    "schemes",
    [
        ("hif8_token",),
        (nc.Scheme("e4m3fnuz", (1, -1)),),
        ("nvfp4",),
        ("fp8_token", nc.scheme("fp8_token", min_scale=0.01)),
        None,
    ],
)
def test_our_own_format(device, tmp_path, schemes):
    if schemes is None:
        write_packed(tmp_path / "in", "gptq_reordered")
        model = nc.load(tmp_path / "in", device=device)
    else:
        model = nc.quantize_model(small_model(intermediate_size=201, mlp_bias=True).to(device), *schemes)
    with pytest.warns(UserWarning, match="saved in narrowcast's own"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(nc.load(tmp_path, device=device)), logits(model))
    assert torch.equal(logits(AUTO.from_pretrained(tmp_path, device_map=device)), logits(model))


WITHOUT_US = """
import sys, narrowcast
assert "transformers" not in sys.modules
import transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
"""


@pytest.mark.filterwarnings("ignore:no standard format")
def test_transformers_alone_refuses_our_own_format(tmp_path):
    nc.quantize_model(small_model(), "hif8_token").save_pretrained(tmp_path)
    run = subprocess.run([sys.executable, "-c", WITHOUT_US, tmp_path], capture_output=True, text=True)
    assert "narrowcast-native" in run.stderr
    assert run.stderr.splitlines()[-1].startswith("RuntimeError")


def test_a_folder_of_the_first_release_opens_as_a_state_dict(tmp_path):
    saved = nc.quantize_model(small_model(), "int4_group128")
    saved.config.save_pretrained(tmp_path)
    files.save_file(saved.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    for way in (nc.load, lambda folder: quantized_on_load(folder, "int4_group128")):
        with pytest.raises(ValueError, match="holds a state dict of narrowcast's layers"):
            way(tmp_path)
    model = nc.quantize_model(small_model(), "int4_group128")
    model.load_state_dict(files.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(logits(model), logits(saved))
