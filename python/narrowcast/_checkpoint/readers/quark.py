"""AMD's Quark. A tensor has one spec, or a list of two that apply in turn."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowcast._checkpoint.layer import LayerParts, StoredLayer
from narrowcast._checkpoint.packing import fields_of_awq_words, fields_of_words
from narrowcast._checkpoint.readers.settings import (
    ROW,
    WHOLE,
    Choose,
    Patterns,
    Read,
    Settings,
    as_block,
    as_object,
    choice,
    for_each,
    group_in,
    object_in,
    refusal,
)
from narrowcast._core.blocks import Block
from narrowcast._core.layouts import FLOAT_DTYPES, ceil_div
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import GROUP_SIZES, PRESETS, Scheme

_FP8 = ("fp8_e4m3", "fp8_e5m2", "fp8_e4m3fnuz")
_INTEGERS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}


def _block(spec: Settings) -> Block:
    kind = choice(spec, "qscheme", ("per_tensor", "per_channel", "per_group", "per_block"))
    if kind == "per_tensor":
        return WHOLE
    if kind == "per_block":
        return as_block("block_size", spec.get("block_size"))
    choice(spec, "ch_axis", (0, -2) if kind == "per_channel" else (1, -1), 0 if kind == "per_channel" else 1)
    return ROW if kind == "per_channel" else group_in(spec)


def _integers(layer: StoredLayer, spec: Settings, reorder: bool, scale_leaf: str) -> Quantized:
    bits, signed = _INTEGERS[spec["dtype"]], spec["dtype"].startswith("int")
    block, grouped = _block(spec), spec["qscheme"] == "per_group"
    rows, groups = layer.grid(block)

    def fields(leaf: str, height: int, width: int) -> Tensor:
        if bits == 8:
            values = layer.read(leaf, (height, width), torch.int8 if signed else torch.uint8)
            values = values.view(torch.uint8)
        else:
            words = layer.read(leaf, (height, ceil_div(width, 8)), torch.int32)
            values = (fields_of_awq_words(words) if reorder else fields_of_words(words, 4))[:, :width]
        return values ^ 2 ** (bits - 1) if signed else values

    # With groups, every tensor is transposed.
    codes = fields("weight", layer.k, layer.n).T if grouped else fields("weight", layer.n, layer.k)
    scale = layer.read(scale_leaf, (groups, rows) if grouped else (rows, groups), *FLOAT_DTYPES)
    zeros, leaf = None, scale_leaf.replace("scale", "zero_point")
    if layer.has(leaf) or not (signed and spec.get("symmetric", True)):
        zeros = fields(leaf, groups, rows).T if block[0] <= 1 else fields(leaf, rows, groups)
    return layer.weight_of_fields(codes, scale.T if grouped else scale, zeros, bits, block)


def _two_stages(first: Settings, second: Settings, reorder: bool) -> Callable[[StoredLayer], Quantized]:
    if second.get("is_scale_quant"):
        choice(first, "dtype", ("fp4",))
        choice(second, "dtype", ("fp8_e4m3",))
        choice(second, "qscheme", ("per_tensor",))
        size = group_in(first)[1]
        return lambda layer: layer.nvfp4("weight", "weight_scale_2", size)
    # The weight was scaled for FP8, and those values were then rounded to integers.
    choice(first, "qscheme", ("per_tensor",))
    choice(second, "dtype", _INTEGERS)

    def weight_of(layer: StoredLayer) -> Quantized:
        inner = _integers(layer, second, reorder, "weight_scale_2")
        scale = inner.scale.float() * layer.scales(WHOLE).float().reshape(1)
        return layer.weight(inner.data, scale, inner.scheme.format, inner.scheme.block, inner.zero_point)

    return weight_of


def _weights(spec: Any, reorder: bool) -> Callable[[StoredLayer], Quantized]:
    stages = [as_object("weight", each) for each in (spec if isinstance(spec, list) else [spec])]
    if len(stages) == 2:
        return _two_stages(stages[0], stages[1], reorder)
    spec = as_object("weight", stages[0] if len(stages) == 1 else spec)
    kind, block = choice(spec, "dtype", (*_FP8, "fp4", *_INTEGERS)), _block(spec)
    if kind in _INTEGERS:
        choice(spec, "scale_format", (None, "float32"))
        return lambda layer: _integers(layer, spec | {"dtype": kind}, reorder, "weight_scale")
    if kind == "fp4":
        choice(spec, "scale_format", ("e8m0",))
        choice(spec, "group_size", (32,))
        return lambda layer: layer.small_floats("weight", PRESETS["mxfp4"])
    choice(spec, "scale_format", (None, "float32", "e8m0"))
    return lambda layer: layer.fp8(block)


def _activations(spec: Settings, weight: Quantized) -> Scheme | str:
    kind, dynamic = spec.get("dtype"), spec.get("is_dynamic")
    size = spec.get("group_size")
    # Quark's channels of an input are its tokens.
    blocks = {
        "per_tensor": WHOLE,
        "per_channel": ROW,
        "per_group": (1, size) if size in GROUP_SIZES else None,
    }
    block, symmetric = blocks.get(str(spec.get("qscheme"))), spec.get("symmetric") is not False
    if block is not None and (dynamic or block == WHOLE):
        if kind in _FP8:
            fp8 = weight.scheme.format if weight.data.is_floating_point() else "e4m3"
            pow2: Any = "up" if spec.get("scale_format") == "e8m0" else None
            return Scheme("e5m2" if kind == "fp8_e5m2" else fp8, block, pow2=pow2)
        if kind == "int8" and (symmetric or dynamic):
            return Scheme("int8", block, zero_point=not symmetric)
    return f"{'dynamic' if dynamic else 'static'} {kind}"


def _layers(settings: Settings, reorder: bool) -> Read:
    if settings.get("bias") is not None:
        raise refusal("bias", as_object("bias", settings["bias"]).get("dtype"), "only biases in floats")
    weight_of, inputs = _weights(settings.get("weight"), reorder), settings.get("input_tensors")
    if inputs is not None:
        inputs = as_object("input_tensors", inputs[0] if isinstance(inputs, list) and inputs else inputs)

    def read(layer: StoredLayer) -> LayerParts:
        weight = weight_of(layer)
        if inputs is None:
            return layer.parts(weight)
        return layer.parts(weight, _activations(inputs, weight), static=not inputs.get("is_dynamic"))

    return read


def _refuse_online_rotations(algorithms: Any) -> None:
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if isinstance(algorithm, dict) and algorithm.get("name") in ("rotation", "quarot"):
            for name in ("online_r1_rotation", "r3", "r4", "online-had", "online_had"):
                if algorithm.get(name):
                    raise ValueError(
                        f"the checkpoint's algo_config has {name}; narrowcast does not apply its rotations"
                    )


def quark(settings: Settings) -> Choose:
    export = object_in(settings, "export")
    choice(export, "weight_format", ("real_quantized",), "real_quantized")
    reorder = choice(export, "pack_method", ("reorder", "order"), "reorder") == "reorder"
    _refuse_online_rotations(settings.get("algo_config"))
    usual = as_object("global_quant_config", settings.get("global_quant_config"))
    by_class = {
        name: as_object(name, each) for name, each in object_in(settings, "layer_type_quant_config").items()
    }
    patterns = Patterns[Settings]()
    for pattern, each in object_in(settings, "layer_quant_config").items():
        patterns.add_glob(pattern, as_object(pattern, each))

    def settings_of(layer: StoredLayer) -> Settings:
        return patterns.first(layer.names) or by_class.get(layer.kind) or usual

    return for_each(settings_of, lambda each: _layers(each, reorder))
