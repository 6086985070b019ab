"""One reader for each quant_method. It checks its settings, and gives a function that reads a layer."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import torch

from narrowcast._checkpoint import native
from narrowcast._checkpoint.layer import FP8_FORMATS, LayerParts, StoredLayer
from narrowcast._checkpoint.packing import INTEGER_FORMATS, codes_of_fields, codes_of_words, fields_of_words
from narrowcast._core.layouts import CODE_DTYPES, FLOAT_DTYPES, PACKED_FORMATS, SCALE_DTYPES, ceil_div
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import GROUP_SIZES, PRESETS, Scheme, scheme

Settings = dict[str, Any]
Reader = Callable[[StoredLayer], LayerParts]
_WHOLE = (-1, -1)


def _refusal(name: str, value: Any, needed: str) -> ValueError:
    return ValueError(f"the checkpoint's {name} is {value!r}; narrowcast reads {needed}")


def _choice(settings: Settings, name: str, known: Collection[Any], default: Any = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in list(known):
        raise _refusal(name, settings.get(name), " or ".join(map(repr, known)))
    return value


def _object(name: str, value: Any) -> Settings:
    if not isinstance(value, dict):
        raise _refusal(name, value, "a JSON object")
    return value


def _block(name: str, value: Any) -> tuple[int, int]:
    if not isinstance(value, list) or len(value) != 2 or not all(type(n) is int and n > 0 for n in value):
        raise _refusal(name, value, "two positive integers")
    return value[0], value[1]


def _group(settings: Settings) -> tuple[int, int]:
    size = settings.get("group_size")
    if type(size) is not int or not (size > 0 or size == -1):
        raise _refusal("group_size", size, "a positive integer, or -1")
    return 1, size


def _fp8_weight(layer: StoredLayer, scale: str, block: tuple[int, int]) -> Quantized:
    data = layer.read("weight", (layer.n, layer.k), *FP8_FORMATS)
    return layer.weight(data, layer.scales(scale, block), FP8_FORMATS[data.dtype], block)


def _fp8(settings: Settings) -> Reader:
    static = _choice(settings, "activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    sizes = settings.get("weight_block_size")
    block = _WHOLE if sizes is None else _block("weight_block_size", sizes)
    pow2: Any = "up" if settings.get("scale_fmt") == "ue8m0" else None
    inputs = _WHOLE if static else (1, -1) if sizes is None else (1, 128)

    def read(layer: StoredLayer) -> LayerParts:
        weight = _fp8_weight(
            layer, "weight_scale" if layer.has("weight_scale") else "weight_scale_inv", block
        )
        return layer.parts(weight, Scheme(weight.scheme.format, inputs, pow2=pow2), static=static)

    return read


def _modelopt(settings: Settings) -> Reader:
    settings = _object("quantization", settings.get("quantization", settings))
    algorithm = _choice(settings, "quant_algo", ("nvfp4", "w4a16_nvfp4", "fp8"))

    def read(layer: StoredLayer) -> LayerParts:
        if algorithm == "fp8":
            return layer.parts(
                _fp8_weight(layer, "weight_scale", _WHOLE), PRESETS["fp8_tensor"], static=True
            )
        global_scale = layer.read("weight_scale_2", (1,), *FLOAT_DTYPES).float()
        weight = layer.small_floats("weight", PRESETS["nvfp4"], global_scale)
        layer.check_scales("weight_scale_2", global_scale.clamp(min=0), weight)
        return layer.parts(weight, "nvfp4" if layer.has("input_scale") else None)

    return read


def _awq(settings: Settings) -> Reader:
    # As AutoAWQ's own file spells them.
    settings = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size"), **settings}
    _choice(settings, "bits", (4,))
    for name in ("version", "format"):
        _choice(settings, name, ("gemm",), "gemm")
    block = _group(settings)

    def read(layer: StoredLayer) -> LayerParts:
        def columns(leaf: str, rows: int) -> torch.Tensor:
            fields = fields_of_words(layer.read(leaf, (rows, ceil_div(layer.n, 8)), torch.int32), 4)
            # A word holds its four even columns, and then its four odd ones.
            return fields.reshape(rows, -1, 2, 4).mT.reshape(rows, -1)[:, : layer.n].T

        groups = layer.grid(block)[1]
        scale = layer.read("scales", (groups, layer.n), *FLOAT_DTYPES).T
        weight = layer.weight_of_fields(
            columns("qweight", layer.k), scale, columns("qzeros", groups), 4, block
        )
        return layer.parts(weight)

    return read


def _gptq_zeros(layer: StoredLayer, groups: int, bits: int, v1: bool, symmetric: bool) -> torch.Tensor:
    middle = torch.full((layer.n, groups), 2 ** (bits - 1), device=layer.device)
    if symmetric and not layer.has("qzeros"):
        return middle
    words = layer.read("qzeros", (groups, ceil_div(layer.n * bits, 32)), torch.int32)
    stored = fields_of_words(words, bits)[:, : layer.n].T
    # A symmetric weight's zero points are known, and tools mislabel which version they wrote.
    if symmetric and ((stored == middle).all() or (stored == middle - 1).all()):
        return middle
    if not v1:
        return stored
    # Version 1 subtracts 1 from all of a word's fields at once, so a zero point of 0 borrows from the next.
    ones = 0x11111111 if bits == 4 else 0x01010101
    return fields_of_words((words.long() + ones).int(), bits)[:, : layer.n].T


def _gptq(settings: Settings) -> Reader:
    bits, block = _choice(settings, "bits", INTEGER_FORMATS), _group(settings)
    _choice(settings, "is_marlin_format", (False,), False)
    name = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    v1 = _choice(settings, name, ("gptq", "gptq_v2"), "gptq") == "gptq"

    def read(layer: StoredLayer) -> LayerParts:
        n, k, groups = layer.n, layer.k, layer.grid(block)[1]
        fields = fields_of_words(layer.read("qweight", (ceil_div(k * bits, 32), n), torch.int32).T, bits)[
            :, :k
        ]
        zeros = _gptq_zeros(layer, groups, bits, v1, settings.get("sym") is True)
        scale = layer.read("scales", (groups, n), *FLOAT_DTYPES).T
        if settings.get("desc_act") and block[1] != -1 and not layer.has("g_idx"):
            layer.read("g_idx", (k,))  # refuses
        order = layer.order("g_idx", block[1])
        weight = layer.weight_of_fields(
            fields if order is None else fields[:, order], scale, zeros, bits, block
        )
        return layer.parts(weight, order=order)

    return read


def _strategy_block(arguments: Settings) -> tuple[int, int]:
    implied = "tensor" if arguments.get("group_size") is None else "group"
    strategy = _choice(
        arguments, "strategy", ("tensor", "channel", "token", "group", "tensor_group", "block"), implied
    )
    if strategy == "block":
        return _block("block_structure", arguments.get("block_structure"))
    return _WHOLE if strategy == "tensor" else _group(arguments) if "group" in strategy else (1, -1)


def _compressed_integers(layer: StoredLayer, arguments: Settings) -> tuple[Quantized, torch.Tensor | None]:
    bits, block = _choice(arguments, "num_bits", INTEGER_FORMATS), _strategy_block(arguments)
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
    return layer.weight(data, layer.scales("weight_scale", block), format, block, zero_point), order


def _compressed_floats(layer: StoredLayer, arguments: Settings) -> Quantized:
    if _choice(arguments, "num_bits", (4, 8)) == 8:
        if arguments.get("scale_dtype") == "torch.uint8":
            return layer.small_floats("weight", scheme("mxfp8", pow2="even"))
        return _fp8_weight(layer, "weight_scale", _strategy_block(arguments))
    if _choice(arguments, "group_size", (16, 32)) == 32:
        return layer.small_floats("weight_packed", scheme("mxfp4", pow2="even"))
    divisor = layer.read("weight_global_scale", (1,), *FLOAT_DTYPES).float()
    return layer.small_floats("weight_packed", PRESETS["nvfp4"], torch.ones_like(divisor) / divisor)


def _compressed_activations(arguments: Settings, weight: Quantized) -> Scheme | str:
    kind, bits = _choice(arguments, "type", ("int", "float")), arguments.get("num_bits")
    block, symmetric = _strategy_block(arguments), arguments.get("symmetric", True)
    usual = bits == 8 and block[0] <= 1 and block[1] in (-1, *GROUP_SIZES)
    if not usual or not (arguments.get("dynamic") or (symmetric and block == _WHOLE)):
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
        raise _refusal("config_groups' name", name, "a preset of compressed-tensors there") from None


def _group_of(layer: StoredLayer, named: dict[str, Settings], patterns: dict[Any, Settings]) -> Settings:
    """A name comes before a pattern, and that before a class."""
    for name in layer.names:
        if name in named:
            return named[name]
    for pattern, group in patterns.items():
        if any(map(pattern.match, layer.names)):
            return group
    for name in (layer.kind, "Linear"):
        if name in named:
            return named[name]
    raise ValueError(f"{layer.names[-1]} is quantized, but is no target of the checkpoint's config_groups")


def _compressed_tensors(settings: Settings) -> Reader:
    if settings.get("transform_config"):
        raise ValueError("the checkpoint has a transform_config; narrowcast does not apply its rotations")
    sparsity = _object("sparsity_config", settings.get("sparsity_config") or {})
    if sparsity.get("format", "dense") != "dense":
        raise _refusal("sparsity format", sparsity["format"], "'dense'")
    named: dict[str, Settings] = {}
    patterns: dict[re.Pattern[str], Settings] = {}
    for name, group in _object("config_groups", settings.get("config_groups")).items():
        group = _preset_group(name, group) if isinstance(group, list) else _object(name, group)
        if not isinstance(group.get("targets"), list):
            raise _refusal(f"{name}.targets", group.get("targets"), "a list")
        for target in map(str, group["targets"]):
            if not target.startswith("re:"):
                named.setdefault(target, group)
                continue
            try:
                patterns.setdefault(re.compile(target[3:]), group)
            except re.error:
                raise _refusal("target", target, "a valid regular expression") from None

    def read(layer: StoredLayer) -> LayerParts:
        group = _group_of(layer, named, patterns)
        arguments, order = _object("weights", group.get("weights")), None
        if _choice(arguments, "type", ("int", "float")) == "int":
            weight, order = _compressed_integers(layer, arguments)
        else:
            weight = _compressed_floats(layer, arguments)
        if (inputs := group.get("input_activations")) is None:
            return layer.parts(weight, order=order)
        activations = _compressed_activations(_object("input_activations", inputs), weight)
        return layer.parts(weight, activations, static=not inputs.get("dynamic"), order=order)

    return read


def _native(settings: Settings) -> Reader:
    if not isinstance(groups := settings.get("groups"), list):
        raise _refusal("groups", groups, "a list")
    schemes = {}
    for group in groups:
        if not isinstance(names := _object("group", group).get("layers"), list):
            raise _refusal("layers", names, "a list")
        inputs = group.get("activations") and native.scheme_from_json(group["activations"])
        schemes.update(
            dict.fromkeys(map(str, names), (native.scheme_from_json(group.get("weights")), inputs))
        )

    def read(layer: StoredLayer) -> LayerParts:
        if (name := next((name for name in layer.names if name in schemes), None)) is None:
            raise ValueError(f"{layer.names[-1]} is quantized, but is in none of the checkpoint's groups")
        of, inputs = schemes[name]

        def optional(leaf: str, *dtypes: torch.dtype) -> torch.Tensor | None:
            return layer.read(leaf, None, *dtypes) if layer.has(leaf) else None

        columns = ceil_div(layer.k, 2) if of.format in PACKED_FORMATS else layer.k
        weight = functools.partial(
            Quantized,
            layer.read("weight_codes", (layer.n, columns), CODE_DTYPES[of.format], torch.uint8),
            layer.read("weight_scale", None, SCALE_DTYPES[of.scale_format], torch.uint8),
            zero_point=optional("weight_zero_point", torch.int32),
            global_scale=optional("weight_global_scale", torch.float32),
            offset=optional("weight_offset", *FLOAT_DTYPES),
        )
        try:
            q = weight(of, columns=layer.k, dtype=layer.dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the tensors of {name} do not fit its scheme: {error}") from None
        order = optional("input_order", torch.int64)
        return layer.parts(q, inputs, static=layer.has("input_scale"), order=order)

    return read


_READERS = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
    native.METHOD: _native,
}


def reader_for(settings: Settings) -> Reader:
    # Early compressed-tensors nests its settings, and it and ModelOpt do not always name themselves.
    if isinstance(inner := settings.get("quantization_config"), dict):
        settings = settings | inner
    if "config_groups" in settings and settings.get("quant_method") == "sparseml":
        settings = settings | {"quant_method": None}
    default = (
        "modelopt"
        if "quant_algo" in settings
        else "compressed-tensors"
        if "config_groups" in settings
        else None
    )
    return _READERS[_choice(settings, "quant_method", _READERS, default)](settings)
