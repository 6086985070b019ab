"""from_pretrained with a NarrowcastConfig, and a sample of transformers' architectures."""

import contextlib
import gc
import json
import pickle
import random
import weakref

import pytest
import torch

import architectures
import narrowcast as nc
from checkpoints import (
    TOKENS,
    edit_json,
    edit_tensors,
    logits,
    misalign,
    quantized_layers,
    quantized_on_load,
    relative_error,
    small_model,
    transformers,
)
from narrowcast._checkpoint import quantizing
from narrowcast.transformers import NarrowcastConfig

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("schemes", [("int4_group128",), ("nvfp4",), ("fp8_token", "fp8_token")])
def test_it_gives_what_quantize_model_does(device, tmp_path, kind, schemes):
    model = small_model(kind, attention_bias=True, tie_word_embeddings=True)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    loaded = quantized_on_load(tmp_path, *schemes, skip="0.mlp", device_map=device)
    nc.quantize_model(model.to(device), *schemes, skip=["0.mlp", "lm_head"])
    assert quantized_layers(loaded).keys() == quantized_layers(model).keys()
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert loaded.generate(TOKENS.to(device), max_new_tokens=2, do_sample=False).shape == (2, 14)


def test_one_float_weight_is_alive_at_a_time(tmp_path, monkeypatch):
    small_model().save_pretrained(tmp_path)
    seen, alive = [], []

    def quantize(weight, scheme, _):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(weight.untyped_storage()))
        return nc.quantize(weight, scheme)

    monkeypatch.setattr(quantizing, "quantize_weight", quantize)
    quantized_on_load(tmp_path, "int8_token", dtype=torch.float32)
    assert alive == [0] * 14


def test_a_model_is_freed_without_the_collector(tmp_path):
    small_model().save_pretrained(tmp_path / "float")
    nc.convert(tmp_path / "float", tmp_path / "out", "int8_token", progress=False)
    for load in (
        lambda: quantized_on_load(tmp_path / "float", "int8_token"),
        lambda: nc.load(tmp_path / "out"),
    ):
        model = load()
        assert torch.equal(logits(pickle.loads(pickle.dumps(model))), logits(model))
        codes = weakref.ref(model.model.layers[0].mlp.up_proj.weight_codes)
        gc.disable()
        try:
            del model
            assert codes() is None
        finally:
            gc.enable()


@pytest.mark.parametrize("away", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])
@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_a_device_map_may_offload(device, tmp_path, away):
    if away == device.type:
        pytest.skip("nothing is offloaded")
    model = small_model(attention_bias=True)
    model.save_pretrained(tmp_path / "float")
    nc.convert(tmp_path / "float", tmp_path / "out", "int4_group128", progress=False)
    here = 0 if device.type == "cuda" else "cpu"
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], here
    )
    options = {"device_map": places | {"model.layers.1": away}, "offload_folder": tmp_path / "offload"}
    expected = logits(nc.quantize_model(model.to(device), "int4_group128"))
    stay = pytest.warns(UserWarning, match="quantized layers stay on the device that runs them")
    with stay if away == "disk" else contextlib.nullcontext():
        both = (
            quantized_on_load(tmp_path / "float", "int4_group128", **options),
            nc.load(tmp_path / "out", **options),
        )
    for each in both:
        assert torch.equal(logits(each), expected)
        assert each.model.layers[1].mlp.up_proj.weight_codes.is_meta == (away == "cpu")
        each.save_pretrained(tmp_path / "saved")
        assert torch.equal(logits(nc.load(tmp_path / "saved", device=device)), expected)


@pytest.mark.gpu
def test_an_automatic_device_map_counts_quantized_bytes(tmp_path):
    model = small_model(hidden_size=1024, intermediate_size=2048, num_hidden_layers=6)
    model.save_pretrained(tmp_path)
    memory = {0: model.num_parameters(), "cpu": 10**10}  # half of what bf16 needs
    loaded = quantized_on_load(tmp_path, "int4_group128", device_map="auto", max_memory=memory)
    assert {tensor.device.type for tensor in (*loaded.parameters(), *loaded.buffers())} == {"cuda"}
    assert torch.equal(logits(loaded), logits(nc.quantize_model(model.cuda(), "int4_group128")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_at_odd_addresses(tmp_path, dtype):
    model = small_model("gpt2", dtype)
    model.save_pretrained(tmp_path)
    misalign(tmp_path)
    mapped = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = logits(nc.quantize_model(model, "int8_token"))
    for each in (nc.quantize_model(mapped, "int8_token"), quantized_on_load(tmp_path, "int8_token")):
        assert relative_error(logits(each), expected) < 0.005


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.full((256, 128), torch.nan), f"model.safetensors: {UP} holds NaN"),
        (torch.ones(128, 128), r"shape \[128, 128\] in the checkpoint"),
        (torch.ones(256, 128).to(torch.float8_e4m3fn), "is already quantized"),
    ],
)
def test_a_bad_weight_is_named(tmp_path, tensor, message):
    small_model().save_pretrained(tmp_path)
    edit_tensors(tmp_path, {UP: tensor})
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "unknown"})
    with pytest.raises(ValueError, match=message):
        quantized_on_load(tmp_path, "int8_token")


def test_the_config_is_checked_and_goes_through_json():
    config = NarrowcastConfig(nc.scheme("int8_token", zero_point=True), skip="mlp")
    assert NarrowcastConfig.from_dict(json.loads(config.to_json_string())) == config
    assert config != NarrowcastConfig("int8_token", skip="mlp")
    with pytest.raises(ValueError, match="no preset"):
        NarrowcastConfig("int4_group128", "fp8")


# These have a trait of their own, such as a weight that is split as it loads. The others are drawn.
_ALWAYS = ["falcon", "jamba", "nemotron_h", "rwkv", "hrm_text", "zamba2"]


@pytest.mark.parametrize("kind", sorted({*_ALWAYS, *random.Random(0).sample(architectures.KINDS, 12)}))
@pytest.mark.filterwarnings("ignore")
def test_an_architecture(tmp_path, kind):
    try:
        model = architectures.float_model(kind, tmp_path)
    except Exception as error:
        pytest.skip(f"transformers alone does not run it at these sizes: {error!r}")
    assert [each for each in architectures.errors(model, tmp_path) if not each[1] < each[2]] == []
