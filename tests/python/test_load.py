"""Checkpoints that other tools wrote."""

import codecs
import json
from pathlib import Path

import pytest
import torch

import narrowcast as nc
from checkpoints import edit_json, edit_tensors, files, logits, quantized_layers, relative_error, small_model
from helpers import assert_same_bytes, randn

FIXTURES = Path(__file__).parent / "fixtures"
DOWN = "model.layers.0.mlp.down_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
PACKED = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True},
    "gptq": GPTQ,
    "gptq_reordered": GPTQ | {"desc_act": True},
    "gptq_8bit": GPTQ | {"bits": 8},
    "gptq_v2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def write_packed(folder, kind):
    """Returns the float model that the folder means."""
    model = small_model(
        dtype=torch.float16, hidden_size=64, intermediate_size=96, num_hidden_layers=1, num_key_value_heads=1
    )
    model.save_pretrained(folder)
    changes, stored = {}, files.load_file(FIXTURES / "packed" / f"{kind}.safetensors")
    for key in [key for key in stored if key.startswith("expected.")]:
        name = key.removeprefix("expected.")
        model.get_submodule(name).weight.data = stored.pop(key)
        changes[f"{name}.weight"] = None
    edit_tensors(folder, changes | stored)
    edit_json(folder / "config.json", quantization_config=PACKED[kind])
    return model


def weight_of(layer):
    """As the layer acts, so that a reordering counts."""
    values = nc.dequantize(layer.weight)
    return (values if layer.input_order is None else values[:, layer.input_order.argsort()]).cpu()


@pytest.mark.parametrize("kind", PACKED)
def test_packed_by_their_own_code(device, tmp_path, kind):
    expected = write_packed(tmp_path, kind)
    model = nc.load(tmp_path, device=device)
    assert (model.dtype, model.training, len(quantized_layers(model))) == (torch.float16, False, 2)
    for name, layer in quantized_layers(model).items():
        rounding = 2e-3 if kind == "modelopt" else 0
        exact = expected.get_submodule(name).weight.float()
        torch.testing.assert_close(weight_of(layer), exact, rtol=rounding, atol=0)
    assert relative_error(logits(model), logits(expected)) < 3e-3


@pytest.mark.parametrize(("kind", "zeros"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888 - 2**32)])
def test_gptq_versions_store_the_zero_point_differently(tmp_path, kind, zeros):
    write_packed(tmp_path, kind)
    eights = torch.full((12, 64), 0x88888888 - 2**32, dtype=torch.int32)
    edit_tensors(
        tmp_path, {f"{DOWN}.qweight": eights, f"{DOWN}.qzeros": torch.full((3, 8), zeros, dtype=torch.int32)}
    )
    layer = nc.load(tmp_path).get_submodule(DOWN)
    assert not weight_of(layer).any()
    assert layer.weight.zero_point is None


def packed_zeros(values):
    """[3, 64] zero points as words."""
    return (values.long().view(3, 8, 8) << torch.arange(0, 32, 4)).sum(-1)


def test_a_version_1_zero_point_of_zero_borrows(tmp_path):
    zeros, weights = torch.randint(0, 3, (3, 64)), []
    for kind, less in (("gptq_v2", 0), ("gptq", 0x11111111)):
        write_packed(tmp_path, "gptq")
        edit_json(tmp_path / "config.json", quantization_config=PACKED[kind])
        edit_tensors(tmp_path, {f"{DOWN}.qzeros": (packed_zeros(zeros) - less).int()})
        weights.append(nc.load(tmp_path).get_submodule(DOWN).weight)
    assert all(torch.equal(weight.zero_point, zeros.T.int() - 8) for weight in weights)


@pytest.mark.parametrize(("kind", "stored"), [("gptq", 7), ("gptq", 8), ("gptq_v2", 7), ("gptq", None)])
def test_symmetric_gptq_has_no_zero_point_whatever_its_label(tmp_path, kind, stored):
    write_packed(tmp_path, kind)
    edit_json(tmp_path / "config.json", quantization_config=PACKED[kind] | {"sym": True})
    edit_tensors(tmp_path, {f"{DOWN}.qzeros": stored and packed_zeros(torch.full((3, 64), stored)).int()})
    assert nc.load(tmp_path).get_submodule(DOWN).weight.zero_point is None


@pytest.mark.parametrize(
    ("kind", "name"), [("starcoder2", "model.layers.0.mlp.act"), ("bloom", "transformer.h.0.mlp.gelu_impl")]
)
def test_awq_scales_an_activation(device, tmp_path, kind, name):
    model = small_model(kind, num_hidden_layers=1, initializer_range=0.05)
    expected, mlp = logits(model), model.get_submodule(name.rpartition(".")[0])
    down = [module for module in mlp.children() if isinstance(module, torch.nn.Linear)][-1]
    scales = (2.0 ** torch.randint(-2, 3, (down.in_features,))).bfloat16()
    down.weight.data *= scales
    nc.quantize_model(model, nc.scheme("int8_group128", block=(1, 16))).save_pretrained(tmp_path)
    assert relative_error(logits(model), expected) > 0.1
    edit_tensors(tmp_path, {f"{name}.scales": scales})
    loaded = nc.load(tmp_path, device=device)
    assert relative_error(logits(loaded), expected) < 0.03
    with pytest.warns(UserWarning, match="no standard format holds the scales of the activation"):
        loaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nc.load(tmp_path / "saved", device=device)), logits(loaded))


def test_every_unused_tensor_is_named(tmp_path):
    write_packed(tmp_path, "awq")
    unused = ["model.layers.0.mlp.smooth", "model.layers.0.self_attn.q_proj.bias", "model.norm.shift"]
    edit_tensors(tmp_path, {key: torch.ones(64) for key in [*unused, "model.rotary_emb.inv_freq"]})
    with pytest.warns(UserWarning, match=f"no place for 3 tensors.*: {', '.join(unused)}$"):
        nc.load(tmp_path)


def write_fp8(folder, **changes):
    small_model().save_pretrained(folder)
    parts = {
        "weight": randn(128, 256).to(torch.float8_e4m3fn),
        "weight_scale": torch.tensor(0.5),
        "input_scale": torch.tensor(0.25),
    } | changes
    edit_tensors(folder, {f"{DOWN}.{leaf}": part for leaf, part in parts.items()})
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "static"}
    )
    return parts


@pytest.mark.parametrize(
    ("leaf", "value"), [("input_scale", 0.0), ("input_scale", -1.0), ("weight_scale", 0.0)]
)
def test_a_scale_that_cannot_be_right_is_refused(tmp_path, leaf, value):
    write_fp8(tmp_path, **{leaf: torch.tensor(value)})
    with pytest.raises(ValueError, match=f"{DOWN}.{leaf} is {value:.0f}"):
        nc.load(tmp_path)


def test_scales_of_zero_are_refused_beside_zero_points(tmp_path):
    write_packed(tmp_path, "awq")
    edit_tensors(tmp_path, {f"{DOWN}.scales": torch.zeros(3, 64).half()})
    with pytest.raises(ValueError, match=f"{DOWN}.scales is 0"):
        nc.load(tmp_path)
    edit_tensors(tmp_path, {f"{DOWN}.qweight": torch.full((96, 8), 0x33333333, dtype=torch.int32)})
    assert not weight_of(nc.load(tmp_path).get_submodule(DOWN)).any()


def test_a_global_scale_of_zero_is_refused(tmp_path):
    write_packed(tmp_path / "weight_scale_2", "modelopt")
    nc.quantize_model(small_model(), "nvfp4").save_pretrained(tmp_path / "weight_global_scale")
    for folder in tmp_path.iterdir():
        edit_tensors(folder, {f"{DOWN}.{folder.name}": torch.zeros(1)})
        with pytest.raises(ValueError, match=f"{DOWN}.{folder.name} is 0"):
            nc.load(folder)


def test_other_spellings(tmp_path):
    pytest.importorskip("compressed_tensors")
    write_fp8(tmp_path, input_scale=None, activation_scale=torch.tensor(0.25))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-128g.safetensors")
    expected = nc.load(tmp_path)
    assert expected.get_submodule(DOWN).input_scale.item() == 0.25
    presets = {"config_groups": {"FP8": ["Linear"]}}
    edit_json(tmp_path / "config.json", quantization_config=None, compression_config=presets)
    assert torch.equal(logits(nc.load(tmp_path)), logits(expected))
    (tmp_path / "other.safetensors").touch()
    with pytest.raises(ValueError, match=r"other\.safetensors, and no model\.safetensors\.index\.json"):
        nc.load(tmp_path)


def test_options_go_to_transformers(device, tmp_path):
    expected = write_packed(tmp_path / "inner", "awq")
    options = {"subfolder": "inner", "attn_implementation": "eager", "use_cache": False, "revision": "main"}
    model = nc.load(tmp_path, device_map={"": device}, dtype=torch.float32, **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert (model.device.type, model.dtype, model.half().dtype) == (device.type, torch.float32, torch.float16)
    assert relative_error(logits(model), logits(expected)) < 0.01
    with pytest.raises(ValueError, match="never run"):
        nc.load(tmp_path / "inner", trust_remote_code=True)
    with pytest.raises(ValueError, match="with the given attn_implementation"):
        nc.load(tmp_path / "inner", attn_implementation="eagre")


def test_scales_follow_a_weight_that_is_renamed(tmp_path):
    parts = write_fp8(tmp_path)
    expected = logits(nc.load(tmp_path))
    edit_tensors(tmp_path, {f"{DOWN}.{leaf}": None for leaf in parts})
    edit_tensors(tmp_path, {f"old.{leaf}": part for leaf, part in parts.items()})
    assert torch.equal(logits(nc.load(tmp_path, key_mapping={r"^old\.weight$": f"{DOWN}.weight"})), expected)


def test_a_table_of_an_absurd_size_is_refused(tmp_path):
    nc.quantize_model(small_model("gptj"), "fp8_token").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", n_positions=10**13)
    with pytest.raises(ValueError, match=r"config\.json needs .*embed_positions; the limit is 16 GB"):
        nc.load(tmp_path)


def test_a_revision_is_found_in_the_hubs_cache(tmp_path):
    repository = tmp_path / "models--maker--model"
    for kind, commit in (("awq", "a" * 40), ("gptq_8bit", "b" * 40)):
        write_packed(repository / "snapshots" / commit, kind)
    for commit, format in (("a" * 40, "int4"), ("b" * 40, "int8")):
        model = nc.load("maker/model", revision=commit, cache_dir=tmp_path, local_files_only=True)
        assert model.get_submodule(DOWN).scheme.format == format


def test_an_awq_zero_point_of_zero_does_not_wrap(device, tmp_path):
    write_packed(tmp_path, "awq")
    codes = torch.full((96, 8), 0x33333333, dtype=torch.int32)
    parts = {
        "qweight": codes,
        "qzeros": torch.zeros(3, 8, dtype=torch.int32),
        "scales": torch.ones(3, 64).half(),
    }
    edit_tensors(tmp_path, {f"{DOWN}.{leaf}": part for leaf, part in parts.items()})
    layer = nc.load(tmp_path, device=device).get_submodule(DOWN)
    assert layer(torch.ones(1, 96, device=device).half()).tolist() == [[288] * 64]


@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, kind, name, settings):
    write_packed(tmp_path, kind)
    before = logits(nc.load(tmp_path))
    edit_json(tmp_path / "config.json", quantization_config=None)
    (tmp_path / name).write_text(json.dumps(settings))
    assert torch.equal(logits(nc.load(tmp_path)), before)
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=f"{name}: the checkpoint's"):
        nc.load(tmp_path)


@pytest.mark.parametrize(
    ("block", "ours", "activations"),
    [
        ((128, 128), (128, 128), True),
        ((64, 128), (1, 128), True),
        ((256, 256), (128, 128), True),
        ((32, 32), (1, 32), False),
    ],
)
def test_block_fp8_takes_its_block_from_the_config(tmp_path, block, ours, activations, recwarn):
    small_model(hidden_size=192, intermediate_size=320).save_pretrained(tmp_path)
    codes = randn(192, 320).to(torch.float8_e4m3fn)
    scale = torch.rand(-(-192 // block[0]), -(-320 // block[1])).bfloat16()
    edit_tensors(tmp_path, {f"{DOWN}.weight": codes, f"{DOWN}.weight_scale_inv": scale})
    edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block}
    )
    layer = nc.load(tmp_path).get_submodule(DOWN)
    spread = scale.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:192, :320]
    assert torch.equal(weight_of(layer), codes.float() * spread)
    assert (layer.scheme.block, layer.activations is not None) == (ours, activations)
    assert any("stay in 16 bits" in str(warning.message) for warning in recwarn) != activations


def test_static_per_tensor_fp8(tmp_path):
    parts = write_fp8(tmp_path)
    layer = nc.load(tmp_path).get_submodule(DOWN)
    assert (layer.weight.scale.item(), layer.input_scale.item()) == (0.5, 0.25)
    assert_same_bytes(layer.weight.data, parts["weight"])


def test_no_float_weight_is_ever_made(tmp_path):
    write_packed(tmp_path, "awq")
    made = []
    hook = torch.nn.modules.module.register_module_parameter_registration_hook
    with hook(lambda module, name, tensor: made.append((module, name))):
        nc.load(tmp_path)
    down = [
        module.weight
        for module, _ in made
        if isinstance(module, torch.nn.Linear) and module.in_features == 96
    ]
    assert down
    assert all(weight.is_meta for weight in down)


def test_a_byte_order_mark_and_crlf_read_the_same(tmp_path):
    small_model().save_pretrained(tmp_path / "float")
    nc.convert(tmp_path / "float", tmp_path / "out", "int8_token", shard_bytes=10**5, progress=False)
    before = logits(nc.load(tmp_path / "out"))
    for path in tmp_path.glob("*/*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    nc.convert(tmp_path / "float", tmp_path / "again", "int8_token", progress=False)
    assert torch.equal(logits(nc.load(tmp_path / "out")), before)
    assert torch.equal(logits(nc.load(tmp_path / "again")), before)
    assert not (tmp_path / "again" / "generation_config.json").read_bytes().startswith(codecs.BOM_UTF8)


def test_no_code_is_run(tmp_path):
    write_packed(tmp_path, "awq")
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_json(
        tmp_path / "config.json", auto_map=classes, architectures=["Model"], attn_implementation="some/kernel"
    )
    assert nc.load(tmp_path).config._attn_implementation == "sdpa"
    edit_json(tmp_path / "config.json", model_type="custom")
    with pytest.raises(ValueError, match="code in a checkpoint is never run"):
        nc.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DOWN}.scales": None}, f"{DOWN}.scales is missing"),
        ({f"{DOWN}.g_idx": None}, f"{DOWN}.g_idx is missing"),
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({f"{DOWN}.scales": torch.ones(64, 3)}, r"shape \[64, 3\].*shape \[3, 64\]"),
        ({f"{DOWN}.scales": torch.full((3, 64), torch.nan)}, f"{DOWN}.scales holds NaN"),
        ({"model.norm.weight": torch.full((64,), torch.nan)}, "model.norm.weight holds NaN"),
        ({f"{DOWN}.g_idx": torch.zeros(96, dtype=torch.int32)}, "does not give each group 32 columns"),
        ({f"{DOWN}.pre_quant_scale": torch.ones(96)}, "pre_quant_scale has no meaning"),
        ({"lm_head.weight": torch.ones(32, 64, dtype=torch.int8)}, "holds its scales is missing"),
    ],
)
def test_bad_tensors(tmp_path, changes, message):
    write_packed(tmp_path, "gptq_reordered")
    edit_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=message) as caught:
        nc.load(tmp_path)
    assert str(caught.value).count(str(tmp_path)) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "is not quantized"),
        ([], "must be an object"),
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'; narrowcast reads 'fp8' or"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"group_size": "32"}, "group_size is '32'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (PACKED["awq"] | {"version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "compressed-tensors", "config_groups": {}}, "no target"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotations"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    write_packed(tmp_path, "gptq")
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=message) as caught:
        nc.load(tmp_path)
    assert str(caught.value).count(str(tmp_path)) == 1
