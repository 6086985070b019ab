"""NVIDIA's ModelOpt, which names one algorithm for the model or one for each layer."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from narrowcast._checkpoint.layer import LayerParts, StoredLayer
from narrowcast._checkpoint.readers.settings import (
    ROW,
    WHOLE,
    Choose,
    Read,
    Settings,
    UnlistedError,
    as_object,
    choice,
    for_all,
    for_each,
    group_in,
    with_parents,
)
from narrowcast._core.layouts import FLOAT_DTYPES, ceil_div
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import PRESETS, Scheme

_MIXED = "mixed_precision"


def _fp8_tensor(layer: StoredLayer, _: int) -> Quantized:
    return layer.fp8(WHOLE)


def _fp8_rows(layer: StoredLayer, _: int) -> Quantized:
    return layer.fp8(ROW)


def _fp8_tiles(layer: StoredLayer, size: int) -> Quantized:
    return layer.fp8((size, size))


def _mxfp8(layer: StoredLayer, _: int) -> Quantized:
    return layer.small_floats("weight", PRESETS["mxfp8"])


def _mxfp4(layer: StoredLayer, _: int) -> Quantized:
    return layer.small_floats("weight", PRESETS["mxfp4"])


def _nvfp4(layer: StoredLayer, size: int) -> Quantized:
    return layer.nvfp4("weight", "weight_scale_2", size)


def _int8(layer: StoredLayer, size: int) -> Quantized:
    data = layer.read("weight", (layer.n, layer.k), torch.int8)
    return layer.weight(data, layer.scales((1, size)), "int8", (1, size))


def _int8_rows(layer: StoredLayer, _: int) -> Quantized:
    return _int8(layer, -1)


def _int4(layer: StoredLayer, size: int) -> Quantized:
    # A byte holds signed codes of two rows.
    pairs = layer.read("weight", (ceil_div(layer.n, 2), layer.k), torch.uint8, torch.int8).view(torch.uint8)
    fields = torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1)[: layer.n] ^ 8
    layer.discard("weight_scale_2")  # for engines that round the dequantized weight to FP8
    return layer.weight_of_fields(fields, layer.scales((1, size)), None, 4, (1, size))


class _Algorithm(NamedTuple):
    weight: Callable[[StoredLayer, int], Quantized]
    group_size: int = -1  # where the settings give none
    activations: Scheme | str | None = None


_ALGORITHMS = {
    "nvfp4": _Algorithm(_nvfp4, 16, "nvfp4"),
    "w4a16_nvfp4": _Algorithm(_nvfp4, 16),
    "fp8": _Algorithm(_fp8_tensor, activations=PRESETS["fp8_tensor"]),
    "fp8_per_channel_per_token": _Algorithm(_fp8_rows, activations=PRESETS["fp8_token"]),
    "fp8_pb_wo": _Algorithm(_fp8_tiles, 128),
    "fp8_block_scales": _Algorithm(_fp8_tiles, 128, PRESETS["fp8_group128"]),
    "mxfp8": _Algorithm(_mxfp8, activations="mxfp8"),
    "mxfp4": _Algorithm(_mxfp4, activations="mxfp4"),
    "w4a16_mxfp4": _Algorithm(_mxfp4),
    "w4a8_mxfp4_fp8": _Algorithm(_mxfp4, activations=PRESETS["fp8_tensor"]),
    "nvfp4_awq": _Algorithm(_nvfp4, 16, "nvfp4"),
    "w4a8_nvfp4_fp8": _Algorithm(_nvfp4, 32, "fp8"),
    "w4a16_awq": _Algorithm(_int4, 128),
    "w4a8_awq": _Algorithm(_int4, 128, PRESETS["fp8_tensor"]),
    "w8a16": _Algorithm(_int8_rows),
    "int8_pb_wo": _Algorithm(_int8, 128),
    "w8a8_sq_per_channel": _Algorithm(_int8_rows, activations=PRESETS["int8_tensor"]),
}


def _layers(settings: Settings) -> Read:
    weight_of, usual, activations = _ALGORITHMS[choice(settings, "quant_algo", _ALGORITHMS)]
    choice(settings, "has_zero_point", (False,), False)
    # ModelOpt writes 0 where it has no size to give.
    size = group_in({"group_size": settings.get("group_size") or usual})[1]
    static = isinstance(activations, Scheme) and activations.block == WHOLE

    def read(layer: StoredLayer) -> LayerParts:
        weight, factors = weight_of(layer, size), None
        if layer.has("pre_quant_scale"):
            factors = layer.read("pre_quant_scale", (layer.k,), *FLOAT_DTYPES)
        if static and weight.data.dtype == torch.uint8 and not layer.has("input_scale"):
            return layer.parts(weight, PRESETS["fp8_token"], factors=factors)
        weight_only = activations == "nvfp4" and not layer.has("input_scale")
        return layer.parts(weight, None if weight_only else activations, static=static, factors=factors)

    return read


def modelopt(settings: Settings) -> Choose:
    settings = as_object("quantization", settings.get("quantization", settings))
    if choice(settings, "quant_algo", (*_ALGORITHMS, _MIXED)) != _MIXED:
        return for_all(_layers(settings))
    listed = {
        name.removeprefix("model."): as_object(name, each)
        for name, each in as_object("quantized_layers", settings.get("quantized_layers")).items()
    }

    def settings_of(layer: StoredLayer) -> Settings:
        # One entry may stand for all of a layer's experts. The stored name is the surer one.
        for name in with_parents(name.removeprefix("model.") for name in reversed(layer.names)):
            if name in listed:
                return listed[name]
        raise UnlistedError(layer, "not among the checkpoint's quantized_layers")

    return for_each(settings_of, _layers)
