"""The format of llm-compressor and vLLM, in which each group of layers has its own settings."""

from typing import Any

import torch

from narrowcast._checkpoint.layer import LayerParts, StoredLayer
from narrowcast._checkpoint.packing import INTEGER_FORMATS, codes_of_fields, codes_of_words, fields_of_words
from narrowcast._checkpoint.readers.settings import (
    ROW,
    WHOLE,
    Choose,
    Patterns,
    Read,
    Settings,
    UnlistedError,
    as_block,
    as_object,
    choice,
    for_each,
    group_in,
    object_in,
    refusal,
    refuse_rotations,
)
from narrowcast._core.layouts import ceil_div
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import GROUP_SIZES, Scheme, scheme


def _strategy_block(arguments: Settings) -> tuple[int, int]:
    implied = "tensor" if arguments.get("group_size") is None else "group"
    strategy = choice(
        arguments, "strategy", ("tensor", "channel", "token", "group", "tensor_group", "block"), implied
    )
    if strategy == "block":
        return as_block("block_structure", arguments.get("block_structure"))
    return WHOLE if strategy == "tensor" else group_in(arguments) if "group" in strategy else ROW


def _integers(layer: StoredLayer, arguments: Settings) -> tuple[Quantized, torch.Tensor | None]:
    bits, block = choice(arguments, "num_bits", INTEGER_FORMATS), _strategy_block(arguments)
    grid, packed = layer.grid(block), layer.has("weight_packed")
    order = layer.order("weight_g_idx", block[1])
    if packed:
        if layer.has("weight_shape"):
            layer.read("weight_shape", (2,), torch.int32, torch.int64)
        words = layer.read("weight_packed", (layer.n, ceil_div(layer.k * bits, 32)), torch.int32)
        if order is None:
            data = codes_of_words(words, bits, layer.k)
        else:
            data = codes_of_fields(fields_of_words(words, bits)[:, order], bits)
    else:
        data = layer.read("weight", (layer.n, layer.k), torch.int8)
        data = data if order is None else data[:, order]

    zero_point = None
    if not arguments.get("symmetric", True) and packed and block[0] == 1:
        words = layer.read("weight_zero_point", (ceil_div(layer.n * bits, 32), grid[1]), torch.int32)
        zero_point = fields_of_words(words.T, bits)[:, : layer.n].T.int() - 2 ** (bits - 1)
    elif not arguments.get("symmetric", True) or layer.has("weight_zero_point"):
        zero_point = layer.read("weight_zero_point", grid, torch.int8, torch.int32)
    format = INTEGER_FORMATS[bits if packed else 8]
    return layer.weight(data, layer.scales(block), format, block, zero_point), order


def _floats(layer: StoredLayer, arguments: Settings) -> Quantized:
    if choice(arguments, "num_bits", (4, 8)) == 8:
        if arguments.get("scale_dtype") == "torch.uint8":
            return layer.small_floats("weight", scheme("mxfp8", pow2="even"))
        return layer.fp8(_strategy_block(arguments))
    if choice(arguments, "group_size", (16, 32)) == 32:
        return layer.small_floats("weight_packed", scheme("mxfp4", pow2="even"))
    return layer.nvfp4("weight_packed", "weight_global_scale", 16)


def _activations(arguments: Settings, weight: Quantized) -> Scheme | str:
    kind, bits = choice(arguments, "type", ("int", "float")), arguments.get("num_bits")
    block, symmetric = _strategy_block(arguments), arguments.get("symmetric", True)
    usual = bits == 8 and block[0] <= 1 and block[1] in (-1, *GROUP_SIZES)
    if not usual or not (arguments.get("dynamic") or (symmetric and block == WHOLE)):
        return f"{'dynamic' if arguments.get('dynamic') else 'static'} {kind}{bits}"
    fp8 = weight.scheme.format if weight.data.is_floating_point() else "e4m3"
    return Scheme("int8", block, zero_point=not symmetric) if kind == "int" else Scheme(fp8, block)


def _preset_group(name: str, targets: list[Any]) -> Settings:
    """config_groups may hold only a preset's name, and its targets."""
    try:
        from compressed_tensors.quantization import preset_name_to_scheme
    except ImportError:
        raise ImportError(
            f"the preset {name!r} needs compressed-tensors; run: pip install 'narrowcast[models]'"
        ) from None
    try:
        return dict(preset_name_to_scheme(name, targets).model_dump(mode="json"))
    except (KeyError, ValueError):
        raise refusal("config_groups' name", name, "a preset of compressed-tensors there") from None


def _layers(group: Settings) -> Read:
    arguments, inputs = as_object("weights", group.get("weights")), group.get("input_activations")
    integers = choice(arguments, "type", ("int", "float")) == "int"
    choice(arguments, "num_bits", (4, 8))

    def read(layer: StoredLayer) -> LayerParts:
        weight, order = _integers(layer, arguments) if integers else (_floats(layer, arguments), None)
        if inputs is None:
            return layer.parts(weight, order=order)
        activations = _activations(as_object("input_activations", inputs), weight)
        return layer.parts(weight, activations, static=not inputs.get("dynamic"), order=order)

    return read


def compressed_tensors(settings: Settings) -> Choose:
    refuse_rotations(settings, "transform_config")
    sparsity = object_in(settings, "sparsity_config")
    if sparsity.get("format", "dense") != "dense":
        raise refusal("sparsity format", sparsity["format"], "'dense'")
    named: dict[str, Settings] = {}
    patterns = Patterns[Settings]()
    for name, group in as_object("config_groups", settings.get("config_groups")).items():
        group = _preset_group(name, group) if isinstance(group, list) else as_object(name, group)
        if not isinstance(group.get("targets"), list):
            raise refusal(f"{name}.targets", group.get("targets"), "a list")
        for target in map(str, group["targets"]):
            if target.startswith("re:"):
                patterns.add_regex("target", target[3:], group)
            else:
                named.setdefault(target, group)

    def group_of(layer: StoredLayer) -> Settings:
        """A name comes before a pattern, and that before a class."""
        for name in layer.names:
            if name in named:
                return named[name]
        if group := patterns.first(layer.names) or named.get(layer.kind) or named.get("Linear"):
            return group
        raise UnlistedError(layer, "no target of the checkpoint's config_groups")

    return for_each(group_of, _layers)
