"""Other makers' formats, their settings for each layer, and the ways in which they store experts."""

import functools
import json
from pathlib import Path

import pytest
import torch

import makers
import narrowcast as nc
from checkpoints import edit_json, edit_tensors, files, logits, quantized_layers, relative_error, small_model
from narrowcast._checkpoint.source import Source

pytestmark = pytest.mark.filterwarnings("ignore:no 8-bit kernel multiplies")

FIXTURES = Path(__file__).parent / "fixtures" / "makers"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64}
MODELS = {
    "llama": {},
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS,
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 256},
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 4,
        "moe_intermediate_size": 256,
        "moe_shared_expert_intermediate_size": 128,
        "head_dim": 64,
    },
}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 32}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def packed(targets, bits=4):
    weights = {"num_bits": bits, "type": "int", "strategy": "group", "group_size": 32}
    return {"targets": targets, "weights": weights}


def compressed(*groups):
    return {"quant_method": "compressed-tensors", "config_groups": dict(enumerate(groups))}


def where(makers_by_part):
    """The function of the first entry that is a part of the layer's name."""
    return lambda name: next((make for part, make in makers_by_part.items() if part in name), None)


def write(folder, kind, makers_by_part, settings, *, stacks=False, **changes):
    model = small_model(kind, torch.float32, **MODELS.get(kind, {}) | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.02)
    return makers.write(folder, model, where(makers_by_part), settings, stacks=stacks)


def assert_loads(folder, expected, count, device="cpu", bound=0.02):
    model = nc.load(folder, device=device)
    assert makers.assert_means(model, expected) == count
    assert makers.logits_error(model, expected) < bound
    return model


@pytest.mark.parametrize("path", sorted(FIXTURES.iterdir()), ids=lambda path: path.stem)
def test_exported_by_their_own_code(device, tmp_path, path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    small_model(dtype=torch.float32, **sizes).save_pretrained(tmp_path)
    stored = files.load_file(path)
    expected = {key[9:]: stored.pop(key) for key in list(stored) if key.startswith("expected.")}
    edit_tensors(tmp_path, {f"{name}.weight": None for name in expected} | stored)
    settings = json.loads(files.safe_open(path, "pt").metadata()["settings"])
    edit_json(tmp_path / "config.json", quantization_config=settings)
    layers = quantized_layers(nc.load(tmp_path, device=device))
    assert layers.keys() == expected.keys()
    bound = 0.015 if "modelopt" in path.stem else 0.003
    for name, layer in layers.items():
        assert relative_error(layer.weight.float().cpu(), expected[name]) < bound
        x = 0.01 * torch.randn(8, layer.in_features)
        assert relative_error(layer(x.to(device)).cpu(), x @ expected[name].float().T) < 0.1


@pytest.mark.parametrize(
    ("makers_by_part", "settings"),
    [
        (
            {"down_proj": functools.partial(makers.gptq, bits=8, group=64), "mlp": makers.gptq},
            GPTQ | {"dynamic": {r"+:.*\.down_proj": {"bits": 8, "group_size": 64}, "-:.*self_attn.*": {}}},
        ),
        (
            {"0.mlp": makers.mxfp8, "1.mlp": makers.nvfp4},
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    f"model.layers.{index}.mlp.{name}_proj": {"quant_algo": algorithm}
                    for index, algorithm in enumerate(("MXFP8", "NVFP4"))
                    for name in ("gate", "up", "down")
                },
            },
        ),
        (
            {"down_proj": functools.partial(makers.packed_integers, bits=8), "mlp": makers.packed_integers},
            compressed(packed(["Linear"]), packed(["re:.*down_proj"], 8)),
        ),
    ],
)
def test_settings_for_each_layer(device, tmp_path, makers_by_part, settings):
    assert_loads(tmp_path, write(tmp_path, "llama", makers_by_part, settings), 6, device)


def test_fbgemm_limits_the_activations_scale(tmp_path):
    make = functools.partial(makers.fp8, block=(1, -1), leaf="weight_scale")
    settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    model = assert_loads(tmp_path, write(tmp_path, "llama", {"mlp": make}, settings), 6, bound=0.06)
    assert {layer.activations.amax_limit for layer in quantized_layers(model).values()} == {1200}


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_embedding(device, tmp_path, tied):
    settings = compressed(packed(["Embedding"], 8), packed(["Linear"]))
    parts = {"embed": functools.partial(makers.packed_integers, bits=8), "mlp": makers.packed_integers}
    assert_loads(tmp_path, write(tmp_path, "llama", parts, settings, tie_word_embeddings=tied), 6, device)


@pytest.mark.parametrize(("make", "settings"), [(makers.nvfp4, NVFP4), (makers.gptq, GPTQ)])
def test_layers_that_transformers_joins_become_floats(tmp_path, make, settings):
    sizes = {"mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 256, "head_dim": 64}
    try:
        config = {"text_config": small_model("minimax_m3_vl_text", **sizes).config.to_dict()}
    except ValueError:
        pytest.skip("this transformers lacks the model")
    config["vision_config"] = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config |= {"projector_hidden_size": 64, "merged_hidden_size": 64}
    model = small_model("minimax_m3_vl", torch.float32, "ImageTextToText", **config)
    expected = makers.write(tmp_path, model, where({".gate_proj": make, ".up_proj": make}), settings)
    with pytest.warns(UserWarning, match="joins or splits 4 quantized weights"):
        assert_loads(tmp_path, expected, 0, bound=1e-5)


@pytest.mark.parametrize(
    ("kind", "make", "settings", "stacks"),
    [
        ("mixtral", makers.fp8, FP8, False),
        ("mixtral", makers.static_fp8, {"quant_method": "modelopt", "quant_algo": "FP8"}, False),
        ("mixtral", makers.deepseek_v4_fp4, FP8 | {"scale_fmt": "ue8m0"}, False),
        ("mixtral", makers.gptq, GPTQ, False),
        ("mixtral", makers.packed_integers, compressed(packed(["Linear"])), False),
        ("nemotron_h", makers.nvfp4, NVFP4, False),
        ("llama4_text", makers.nvfp4, NVFP4, False),
        ("llama4_text", makers.nvfp4, NVFP4, True),
        ("llama4_text", makers.fp8, FP8, True),
        (
            "gpt_oss",
            functools.partial(makers.mxfp4, leaves=("blocks", "scales")),
            {"quant_method": "mxfp4"},
            True,
        ),
    ],
)
def test_experts(device, tmp_path, kind, make, settings, stacks):
    expected = write(tmp_path, kind, {".experts.": make}, settings, stacks=stacks)
    bound = 0.08 if make in (makers.fp8, makers.static_fp8) else 0.02
    model = assert_loads(tmp_path, expected, 1 if kind == "nemotron_h" else 2, device, bound)
    model.save_pretrained(tmp_path / "saved")
    assert relative_error(logits(nc.load(tmp_path / "saved", device=device)), logits(model)) < 0.01


def test_experts_with_reordered_columns(device, tmp_path):
    def reordered(shape):
        torch.manual_seed(shape[1])  # gate and up read one input, so their tool gives them one order
        return makers.gptq(shape, reordered=True)

    expected = write(tmp_path, "mixtral", {".experts.": reordered}, GPTQ | {"desc_act": True})
    model = assert_loads(tmp_path, expected, 2, device)
    with pytest.warns(UserWarning, match="no standard format holds the reordered columns"):
        model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(nc.load(tmp_path / "saved", device=device)), logits(model))


def test_experts_that_differ_run_one_by_one(device, tmp_path):
    expected = write(tmp_path, "mixtral", {"experts.3.": None, ".experts.": makers.gptq}, GPTQ)
    with pytest.warns(UserWarning, match="run one by one, since some are left in floats"):
        model = nc.load(tmp_path, device=device)
    assert len(quantized_layers(model)) == 18
    assert makers.logits_error(model, expected) < 0.02


LAST = "model.layers.1.block_sparse_moe.experts.3.w2"


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({f"{LAST}.weight_scale_2": None}, NVFP4, f"{LAST}.weight_scale_2 is missing"),
        ({f"{LAST}.weight": torch.zeros(128, 64, dtype=torch.uint8)}, NVFP4, f"{LAST}.weight is torch.uint8"),
        ({f"{LAST}.rotation": torch.ones(4)}, NVFP4, f"{LAST}.rotation has no meaning"),
        (
            {f"{LAST}.{leaf}": None for leaf in ("weight", "weight_scale", "weight_scale_2", "input_scale")},
            NVFP4,
            "needs the expert .*3.w2, which is missing",
        ),
        ({}, NVFP4 | {"quant_algo": "NVFP3"}, "quant_algo is 'NVFP3'"),
        ({}, NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {}}, "not among the checkpoint's"),
    ],
)
def test_a_refusal_comes_before_the_weights_are_read(tmp_path, monkeypatch, changes, settings, message):
    write(tmp_path, "mixtral", {".experts.": makers.nvfp4}, settings)
    edit_tensors(tmp_path, changes)
    read, tensor = [], Source.tensor
    monkeypatch.setattr(Source, "tensor", lambda self, key: read.append(key) or tensor(self, key))
    with pytest.raises(ValueError, match=message):
        nc.load(tmp_path)
    assert len({key.rpartition(".")[0] for key in read}) <= 3  # one layer of each kind
