"""Reads our own format, which `native` writes."""

import functools

import torch

from narrowcast._checkpoint import native
from narrowcast._checkpoint.layer import LayerParts, StoredLayer
from narrowcast._checkpoint.readers.settings import (
    Choose,
    Read,
    Settings,
    UnlistedError,
    as_object,
    refusal,
    with_parents,
)
from narrowcast._core.layouts import CODE_DTYPES, FLOAT_DTYPES, PACKED_FORMATS, SCALE_DTYPES, ceil_div
from narrowcast._core.quantized import Quantized


def _layers(group: Settings) -> Read:
    of = native.scheme_from_json(group.get("weights"))
    inputs = None if group.get("activations") is None else native.scheme_from_json(group["activations"])

    def read(layer: StoredLayer) -> LayerParts:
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
            raise ValueError(f"the tensors of {layer.names[-1]} do not fit its scheme: {error}") from None
        order = optional("input_order", torch.int64)
        factors = (
            layer.read("input_factors", (layer.k,), *FLOAT_DTYPES) if layer.has("input_factors") else None
        )
        return layer.parts(q, inputs, static=layer.has("input_scale"), order=order, factors=factors)

    return read


def own(settings: Settings) -> Choose:
    if not isinstance(groups := settings.get("groups"), list):
        raise refusal("groups", groups, "a list")
    reads = {}
    for group in groups:
        if not isinstance(names := as_object("group", group).get("layers"), list):
            raise refusal("layers", names, "a list")
        reads.update(dict.fromkeys(map(str, names), _layers(group)))

    def choose(layer: StoredLayer) -> Read:
        for name in with_parents(layer.names):
            if name in reads:
                return reads[name]
        raise UnlistedError(layer, "in none of the checkpoint's groups")

    return choose
