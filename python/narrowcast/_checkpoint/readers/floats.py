"""The FP8 and MX formats that models' own makers publish."""

import torch

from narrowcast._checkpoint.layer import FP8_FORMATS, LayerParts, StoredLayer
from narrowcast._checkpoint.readers.settings import (
    ROW,
    WHOLE,
    Choose,
    Settings,
    as_block,
    choice,
    for_all,
    refusal,
)
from narrowcast._core.layouts import ceil_div
from narrowcast._core.scheme import PRESETS, Scheme


def fp8(settings: Settings) -> Choose:
    if "weight_scale_semantics" in settings:
        return _dividing_fp8(settings)
    static = choice(settings, "activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    sizes = settings.get("weight_block_size")
    block = WHOLE if sizes is None else as_block("weight_block_size", sizes)
    pow2 = "up" if settings.get("scale_fmt") == "ue8m0" else None
    inputs = WHOLE if static else ROW if sizes is None else (1, 128)
    activations = {name: Scheme(name, inputs, pow2=pow2) for name in FP8_FORMATS.values()}  # type: ignore[arg-type]

    def read(layer: StoredLayer) -> LayerParts:
        # DeepSeek V4's experts are MXFP4, which only their tensors show.
        if layer.stored_dtype("weight") in ("I8", "U8", "F4") and layer.has_e8m0_scales():
            return layer.parts(layer.small_floats("weight", PRESETS["mxfp4"]), "fp8")
        weight = layer.fp8(block)
        return layer.parts(weight, activations[weight.scheme.format], static=static)

    return for_all(read)


def _dividing_fp8(settings: Settings) -> Choose:
    """GPTQModel's. It has the names of the usual format, but its `weight_scale_inv` divides."""
    choice(settings, "weight_scale_semantics", ("inverse",))
    method = choice(settings, "weight_scale_method", ("tensor", "row", "block"), "row")
    block = {"tensor": WHOLE, "row": ROW}.get(method) or as_block(
        "weight_block_size", settings.get("weight_block_size")
    )

    def read(layer: StoredLayer) -> LayerParts:
        data = layer.read("weight", (layer.n, layer.k), *FP8_FORMATS)
        scale = layer.inverse("weight_scale_inv", layer.grid(block))
        return layer.parts(layer.weight(data, scale, FP8_FORMATS[data.dtype], block))

    return for_all(read)


def fbgemm_fp8(settings: Settings) -> Choose:
    limit = settings.get("activation_scale_ub", 1200.0)
    if limit is not None and not (type(limit) in (int, float) and 0 < limit < float("inf")):
        raise refusal("activation_scale_ub", limit, "a positive number")
    activations = {name: Scheme(name, ROW, amax_limit=limit) for name in FP8_FORMATS.values()}

    def read(layer: StoredLayer) -> LayerParts:
        layer.discard("input_scale_ub")  # transformers too takes the limit from the settings
        weight = layer.fp8(ROW)
        return layer.parts(weight, activations[weight.scheme.format])

    return for_all(read)


def mxfp4(_: Settings) -> Choose:
    """gpt-oss's."""

    def read(layer: StoredLayer) -> LayerParts:
        data = layer.read("blocks", (layer.n, ceil_div(layer.k, 32), 16), torch.uint8).flatten(1)
        return layer.parts(layer.small_floats(data[:, : ceil_div(layer.k, 2)], PRESETS["mxfp4"]))

    return for_all(read)


def mxfp8(_: Settings) -> Choose:
    return for_all(lambda layer: layer.parts(layer.small_floats("weight", PRESETS["mxfp8"]), "mxfp8"))
