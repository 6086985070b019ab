"""What convert writes for engines: the schemes of joined layers, the list of others, and its warnings."""

import json
import re
import warnings

import pytest
import torch

import narrowcast as nc
from checkpoints import files, logits, quantized_layers, relative_error, small_model
from helpers import assert_same_quantized
from narrowcast._cli import main

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 64}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 64),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}


def convert(folder, model, scheme, **options):
    """Returns the settings, the tensors, and the warnings about vLLM."""
    model.save_pretrained(folder / "float")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nc.convert(folder / "float", folder / "out", scheme, overwrite=True, progress=False, **options)
    settings = json.loads((folder / "out" / "config.json").read_text())["quantization_config"]
    messages = [str(each.message) for each in caught if "vLLM" in str(each.message)]
    return settings, files.load((folder / "out" / "model.safetensors").read_bytes()), messages


def names(targets, name):
    """As compressed-tensors matches them."""
    return any(re.match(each[3:], name) if each.startswith("re:") else each == name for each in targets)


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe", "gpt_oss"])
def test_float_experts_are_ignored_under_the_names_that_engines_look_for(tmp_path, kind):
    model = small_model(kind, **EXPERTS)
    settings, _, _ = convert(tmp_path, model, "fp8_token", activations="fp8_token", skip="layers.0.*.experts")
    for module in ("mlp", "block_sparse_moe", "moe"):
        for leaf in ("gate_proj", "up_proj", "down_proj", "w1"):
            assert names(settings["ignore"], f"model.layers.0.{module}.experts.0.{leaf}")
            assert not names(settings["ignore"], f"model.layers.1.{module}.experts.0.{leaf}")
    assert relative_error(logits(nc.load(tmp_path / "out")), logits(model)) < 0.1


def test_experts_share_the_group_that_fits_them_all(tmp_path):
    model = small_model("mixtral", intermediate_size=192, **EXPERTS)
    settings, _, messages = convert(tmp_path, model, "int4_group128")
    groups = {each["weights"]["group_size"]: each["targets"] for each in settings["config_groups"].values()}
    assert (groups[128], messages) == (["Linear"], [])
    for leaf in ("gate_proj", "up_proj", "down_proj"):
        assert names(groups[64], f"model.layers.1.block_sparse_moe.experts.0.{leaf}")
    experts = nc.load(tmp_path / "out").model.layers[1].mlp.experts
    assert {each.scheme.block for each in experts.children()} == {(1, 64)}


def test_packed_weights_with_a_scale_for_each_row_have_a_group_size(tmp_path):
    settings, _, messages = convert(tmp_path, small_model("mixtral", **EXPERTS), "int8_token")
    (weights,) = (each["weights"] for each in settings["config_groups"].values())
    assert (weights["strategy"], weights["group_size"], messages) == ("channel", -1, [])


@pytest.mark.parametrize(
    ("scheme", "options"),
    [(nc.Scheme("int4", (1, 128), zero_point=True), {}), ("fp8_block128", {"format": "compressed-tensors"})],
)
def test_llama4_warns_of_what_vllm_would_not_reorder(tmp_path, scheme, options):
    model = small_model("llama4_text", intermediate_size_mlp=256, **EXPERTS)
    (message,) = convert(tmp_path, model, scheme, **options)[2]
    assert convert(tmp_path, model, scheme, skip=re.findall(r"--skip (\w+)", message), **options)[2] == []


def test_small_layers_that_are_joined_stay_out_of_blocks(tmp_path):
    model = small_model("qwen3_5_text", **GATED_DELTA)
    settings, _, messages = convert(tmp_path, model, "fp8_block128")
    small = {f"model.layers.0.linear_attn.in_proj_{leaf}" for leaf in "ab"}
    assert (small <= set(settings["ignored_layers"]), messages) == (True, [])
    assert len(quantized_layers(nc.load(tmp_path / "out"))) == 13


@pytest.mark.parametrize(
    ("scheme", "leaf"), [("nvfp4", "weight_global_scale"), ("fp8_tensor", "weight_scale")]
)
def test_layers_that_may_be_joined_share_their_one_scale(tmp_path, scheme, leaf):
    model = small_model("qwen3_5_text", **GATED_DELTA)
    # Random layers may have the same amax by chance.
    model.model.layers[1].self_attn.o_proj.weight.data *= 2
    _, tensors, _ = convert(tmp_path, model, scheme)

    def count(pattern):
        return len({value.item() for key, value in tensors.items() if re.search(rf"{pattern}\.{leaf}$", key)})

    assert [count(each) for each in (r"in_proj_\w+", "[qkv]_proj", r"0\.mlp\.(gate|up)_proj")] == [1, 1, 1]
    assert count("[qo]_proj") == 2
    for name, layer in quantized_layers(nc.load(tmp_path / "out")).items():
        error = relative_error(layer.weight.float(), model.get_submodule(name).weight)
        assert error < (0.11 if scheme == "nvfp4" else 0.03)


def test_gate_and_up_of_stacked_experts_share_their_scale(tmp_path):
    model = small_model("llama4_text", **EXPERTS)
    model.model.layers[0].feed_forward.experts.gate_up_proj.data[1, 0, 0] = 3
    _, tensors, _ = convert(tmp_path, model, "nvfp4")
    gate, up, other = (
        tensors[f"model.layers.0.feed_forward.experts.{name}_proj.weight_global_scale"]
        for name in ("1.gate", "1.up", "2.up")
    )
    assert gate == up != other


@pytest.mark.parametrize(
    ("kind", "sizes", "scheme", "options", "nearest"),
    [
        ("llama", {}, "fp8_group128", {}, "--scheme fp8_block128"),
        ("llama", {}, "int8_tensor", {}, "--scheme int8_token"),
        (
            "llama",
            {},
            "int8_group128",
            {"activations": "int8_group128"},
            "int8_token --activations int8_token",
        ),
        ("llama", {"hidden_size": 192}, "fp8_block128", {}, "--scheme fp8_token --activations fp8_token"),
        ("llama", {}, "int4_group128", {"skip": "v_proj"}, "adds --skip q_proj --skip k_proj"),
        ("mixtral", EXPERTS, "fp8_token", {}, "--scheme fp8_token --activations fp8_token"),
        ("mixtral", EXPERTS, "int4_group128", {"skip": "w2"}, "adds --skip experts"),
        ("gpt_oss", EXPERTS, "mxfp4", {}, "--scheme mxfp4 --format mxfp4"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*run one by one")
def test_what_vllm_cannot_serve_is_written_with_a_warning(tmp_path, kind, sizes, scheme, options, nearest):
    model = small_model(kind, **sizes)
    _, _, messages = convert(tmp_path, model, scheme, **options)
    assert [message.endswith(nearest) for message in messages] == [True]
    assert relative_error(logits(nc.load(tmp_path / "out")), logits(model)) < 0.3

    words = messages[0][messages[0].index("--") :].split()
    pairs = list(zip(words[::2], words[1::2], strict=True))
    skip = [options.get("skip", "lm_head"), *(value for flag, value in pairs if flag == "--skip")]
    advised = {"scheme": scheme} | {flag[2:]: value for flag, value in pairs} | {"skip": skip}
    assert convert(tmp_path, model, **advised)[2] == []


def test_gpt_oss_is_written_as_it_is_published(tmp_path):
    model = small_model("gpt_oss", **EXPERTS)
    settings, tensors, _ = convert(tmp_path, model, "mxfp4", format="mxfp4")
    shapes = {key[27:]: list(each.shape) for key, each in tensors.items() if "0.mlp.experts.gate" in key}
    assert settings["quant_method"] == "mxfp4"
    assert shapes == {
        "gate_up_proj_blocks": [4, 512, 4, 16],
        "gate_up_proj_scales": [4, 512, 4],
        "gate_up_proj_bias": [4, 512],
    }
    nc.quantize_model(model, nc.scheme("mxfp4", pow2="even"), skip=["lm_head", "self_attn"])
    assert torch.equal(logits(nc.load(tmp_path / "out")), logits(model))
    with pytest.raises(ValueError, match="holds only gpt-oss's experts"):
        convert(tmp_path, small_model("granitemoe", **EXPERTS), "mxfp4", format="mxfp4")


@pytest.mark.parametrize(
    ("weights", "activations"),
    [
        (nc.Scheme("int4", (1, 32), "bf16", zero_point=True), None),
        (nc.Scheme("int4", (1, -1)), None),
        (nc.Scheme("int8", (1, 64), "fp16", zero_point=True), None),
        (nc.scheme("int8_token", code_max=100), nc.scheme("int8_token", zero_point=True)),
        (nc.scheme("fp8_block128", pow2="up"), nc.scheme("fp8_group128", pow2="up")),
        (nc.scheme("mxfp4", pow2="up", scale_layout="tiled_128x4"), None),
    ],
)
def test_any_scheme_that_the_format_holds(tmp_path, weights, activations):
    model = small_model()
    convert(tmp_path, model, weights, activations=activations)
    loaded = quantized_layers(nc.load(tmp_path / "out"))
    for name, layer in quantized_layers(nc.quantize_model(model, weights, activations)).items():
        assert torch.equal(nc.dequantize(loaded[name].weight), nc.dequantize(layer.weight))
        assert loaded[name].activations == layer.activations


def test_the_command_takes_a_schemes_fields(tmp_path, capsys):
    (model := small_model()).save_pretrained(tmp_path / "float")
    arguments = ["convert", str(tmp_path / "float"), str(tmp_path / "out"), "--scheme"]
    assert main([*arguments, '{"format": "e5m2", "block": [1, -1]}']) == 1
    assert "no checkpoint format holds e5m2" in capsys.readouterr().err
    assert main([*arguments, '{"format": "int4", "block": [1, 32], "zero_point": true}']) == 0
    expected = nc.quantize(
        model.model.layers[0].mlp.up_proj.weight, nc.Scheme("int4", (1, 32), zero_point=True)
    )
    assert_same_quantized(nc.load(tmp_path / "out").model.layers[0].mlp.up_proj.weight, expected)
