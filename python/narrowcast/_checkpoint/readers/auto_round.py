"""Intel's auto-round, which borrows the layouts of GPTQ, AWQ and compressed-tensors."""

import re

import torch

from narrowcast._checkpoint.layer import LayerParts, StoredLayer
from narrowcast._checkpoint.packing import fields_of_words
from narrowcast._checkpoint.readers.integers import awq_layers, gptq_layers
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
    refuse_rotations,
    with_parents,
)
from narrowcast._core.blocks import Block
from narrowcast._core.layouts import FLOAT_DTYPES, ceil_div
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import GROUP_SIZES, PRESETS, Scheme

_PACKINGS = ("", "auto", "auto_gptq", "gptq", "gptqmodel", "auto_awq", "awq", "llm_compressor", "fp8_static")
_NAME = re.compile(r"[\w.]+")


def _block(settings: Settings, name: str) -> Block:
    size = settings.get(name)
    if isinstance(size, list):
        return as_block(name, size)
    return WHOLE if size == 0 else group_in({"group_size": size})


def _integers(settings: Settings, packing: str) -> Read:
    if "awq" in packing:
        return awq_layers(settings)
    return gptq_layers(settings, choice(settings, "bits", range(2, 9)), v1=packing not in ("", "gptqmodel"))


def _fp8(settings: Settings) -> Read:
    choice(settings, "bits", (8,))
    block, static = _block(settings, "group_size"), not settings.get("act_dynamic", True)
    inputs = _block(settings, "act_group_size") if settings.get("act_bits") == 8 else None

    def read(layer: StoredLayer) -> LayerParts:
        if layer.has("weight_zp") and layer.read("weight_zp", None, *FLOAT_DTYPES).any():
            raise ValueError(f"{layer.names[-1]}.weight_zp is not 0; narrowcast reads only symmetric FP8")
        weight = layer.fp8(block)
        if inputs is None:
            return layer.parts(weight)
        if inputs == WHOLE or (not static and inputs in (ROW, *((1, size) for size in GROUP_SIZES))):
            return layer.parts(weight, Scheme(weight.scheme.format, inputs), static=static)
        return layer.parts(weight, f"{'static' if static else 'dynamic'} fp8")

    return read


def _mxint4(layer: StoredLayer) -> Quantized:
    """A code is a sign and a count of quarters."""
    fields = fields_of_words(layer.read("weight_packed", (layer.n, ceil_div(layer.k, 2)), torch.uint8), 4)
    fields = torch.where(fields < 8, fields + 8, 16 - fields)[:, : layer.k]
    return layer.weight_of_fields(fields, layer.scales((1, 32), e8m0=True).float() / 4, None, 4, (1, 32))


def _small(settings: Settings, kind: str) -> Read:
    bits = choice(settings, "bits", (4, 8) if kind == "mx_fp" else (4,))
    size = group_in(settings)[1] if kind == "nv_fp" else choice(settings, "group_size", (32,))
    activations = None if settings.get("act_bits") in (None, 16, 32) else str(settings.get("act_data_type"))

    def read(layer: StoredLayer) -> LayerParts:
        if kind == "nv_fp":
            weight = layer.nvfp4("weight_packed", "weight_global_scale", size)
        elif kind == "mx_int":
            weight = _mxint4(layer)
        else:
            weight = layer.small_floats("weight" if bits == 8 else "weight_packed", PRESETS[f"mxfp{bits}"])
        return layer.parts(weight, activations)

    return read


def _layers(settings: Settings, packing: str) -> Read:
    refuse_rotations(settings, "rotation_config")
    kind = str(settings.get("data_type") or "int")
    if re.fullmatch(r"(opt_)?(rtn_)?int(_a?sym)?", kind):
        return _integers(settings, packing)
    if re.fullmatch(r"(rtn_)?(block_)?fp8?(_sym|_e4m3|_e5m2)?", kind):
        return _fp8(settings)
    if small := re.match(r"mx_fp|nv_fp|mx_int", kind):
        return _small(settings, small[0])
    raise refusal("data_type", kind, "'int' or 'fp' or 'mx_fp' or 'nv_fp' or 'mx_int'")


def auto_round(settings: Settings) -> Choose:
    refuse_rotations(settings, "spinquant_config", "hadamard_config", "transform_config")
    # Early releases call it the backend, and may add a kernel's name.
    setting = "packing_format" if "packing_format" in settings else "backend"
    spelled = str(settings.get(setting) or "auto")
    packing = spelled.removeprefix("auto_round").lstrip(":").partition(":")[0]
    if setting == "backend" and packing == "exllamav2":
        packing = ""
    if packing not in _PACKINGS:
        raise refusal(setting, spelled, "auto_round's own, and its " + ", ".join(_PACKINGS[2:]))

    named, patterns = {}, Patterns[Settings]()
    for name, changes in object_in(settings, "extra_config").items():
        if _NAME.fullmatch(name):
            named[name] = as_object(name, changes)
        else:
            patterns.add_regex("extra_config", name, as_object(name, changes))
    if not settings.get("extra_config"):
        _layers(settings, packing)
    unchanged: Settings = {}

    def changes_of(layer: StoredLayer) -> Settings:
        for name in layer.names:
            if name in named:
                return named[name]
        parents = (named[name] for name in with_parents(layer.names) if name in named)
        return patterns.first(layer.names) or next(parents, unchanged)

    return for_each(changes_of, lambda changes: _layers(settings | changes, packing))
