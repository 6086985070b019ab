"""Each side reads what the other wrote."""

import pytest
import torch

import narrowcast as nc
from checkpoints import (
    files,
    logits,
    quantized_layers,
    read_by_transformers,
    relative_error,
    small_model,
)
from helpers import assert_same_bytes

theirs = pytest.importorskip("compressed_tensors.quantization")
compressors = pytest.importorskip("compressed_tensors.compressors")
helpers = pytest.importorskip("compressed_tensors.quantization.utils")
pytestmark = pytest.mark.filterwarnings("ignore:no 8-bit kernel multiplies")

BF16 = 2**-7  # they round a scale, and then its product


def assert_agree(folder, *, logits_bound):
    ours, other = nc.load(folder), read_by_transformers(folder)
    other_logits = logits(other)  # which decompresses it
    assert len(quantized_layers(ours)) == 14
    for name, layer in quantized_layers(ours).items():
        expected = other.get_submodule(name).weight.float()
        torch.testing.assert_close(nc.dequantize(layer.weight), expected, rtol=1.5 * BF16, atol=0)
    assert relative_error(logits(ours), other_logits) < logits_bound
    return ours


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        *((name, {}) for name in nc.PRESETS if name != "hif8_token"),
        ("fp8_block128", {"format": "compressed-tensors"}),
        ("fp8_token", {"activations": "fp8_token"}),
        ("fp8_tensor", {"activations": "fp8_tensor"}),
        ("int8_token", {"activations": "int8_token"}),
    ],
)
def test_they_load_what_we_write(tmp_path, weights, options):
    source = small_model(attention_bias=True)
    source.save_pretrained(tmp_path / "float")
    result = nc.convert(
        tmp_path / "float", tmp_path / "out", weights, shard_bytes=10**5, progress=False, **options
    )
    # A difference of one rounding can move a quantized activation by a whole step.
    ours = assert_agree(tmp_path / "out", logits_bound=0.06 if options or "block" in weights else 0.015)
    for layer in result.layers:
        q = ours.get_submodule(layer.name).weight
        # Layers that an engine joins share these scales, as test_serving.py checks.
        shared = {"scale": q.scale} if weights == "fp8_tensor" else {"global_scale": q.global_scale}
        expected = nc.quantize(source.get_submodule(layer.name).weight, layer.scheme, **shared)
        assert_same_bytes(q.data, expected.data)
        assert_same_bytes(q.scale, expected.scale)


def test_they_load_groups_of_two_sizes(tmp_path):
    small_model(hidden_size=192).save_pretrained(tmp_path / "float")
    nc.convert(tmp_path / "float", tmp_path / "out", "int4_group128", progress=False)
    layers = quantized_layers(assert_agree(tmp_path / "out", logits_bound=0.015)).values()
    assert {(layer.in_features, layer.scheme.block[1]) for layer in layers} == {(192, 64), (256, 128)}


def calibrate(layer):
    """Sets its scales from its extremes, by their formulas."""
    arguments, weight = layer.quantization_scheme.weights, layer.weight.data
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = helpers.generate_gparam(weight.min(), weight.max())
    scale, zero_point = helpers.calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale
    )
    layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
    if not arguments.symmetric:
        layer.weight_zero_point.data.copy_(zero_point)
    for name, value in (("input_scale", 2**-6), ("input_global_scale", 512)):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(value)


@pytest.mark.parametrize(
    ("preset", "bound"),
    [
        *((name, 0.015) for name in ("W4A16", "W4A16_ASYM", "W8A16", "NVFP4A16", "MXFP4A16", "MXFP8A16")),
        *((name, 0.06) for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A8")),
        ("NVFP4", 0.25),  # their activations are FP4, and ours stay bfloat16
    ],
)
def test_we_load_what_they_write(tmp_path, preset, bound):
    model = small_model()
    groups = {"group": theirs.preset_name_to_scheme(preset, ["Linear"])}
    theirs.apply_quantization_config(
        model, theirs.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    codes = {}
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer)
            parts = layer.weight, layer.weight_scale, getattr(layer, "weight_zero_point", None)
            global_scale = getattr(layer, "weight_global_scale", None)
            codes[name] = theirs.quantize(
                *parts, layer.quantization_scheme.weights, global_scale=global_scale
            )
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.config.save_pretrained(tmp_path)
    files.save_file(model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    compressor.update_config(tmp_path)

    for name, layer in quantized_layers(assert_agree(tmp_path, logits_bound=bound)).items():
        bare = nc.Quantized(layer.weight.data, 1.0, nc.Scheme(layer.scheme.format, (-1, -1)))
        assert torch.equal(nc.dequantize(bare), codes[name].float())
        # Before 0.21 they store W4A8's codes as int8, which an 8-bit kernel takes.
        as_int8 = preset == "W4A8" and not hasattr(model.get_submodule(name), "weight_packed")
        assert (layer.activations is not None) == (
            as_int8 or preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8")
        )
        assert (layer.input_scale is not None) == (preset == "FP8")
