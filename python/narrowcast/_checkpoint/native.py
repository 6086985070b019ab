"""Our own format, for layers that no standard one holds: their state dicts, and their schemes in JSON."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from narrowcast._core.scheme import PRESETS, Scheme, as_scheme, label
from narrowcast._layers.linear import Linear

METHOD = "narrowcast-native"
_FIELDS = [field for field in dataclasses.fields(Scheme) if field.init]


def scheme_to_json(of: Scheme) -> str | dict[str, Any]:
    if of in PRESETS.values():
        return label(of)
    fields = {
        field.name: getattr(of, field.name) for field in _FIELDS if getattr(of, field.name) != field.default
    }
    return fields | {"block": list(of.block)}


def scheme_from_json(value: Any) -> Scheme:
    try:
        return Scheme(**value) if isinstance(value, dict) else as_scheme(value)
    except TypeError as error:
        raise ValueError(f"the checkpoint's scheme {value!r} is not valid: {error}") from None


def guard() -> Tensor:
    """A `weight` whose shape transformers refuses. With none, it would make up a random one."""
    return torch.zeros(1)


def tensors_of(layer: Linear) -> dict[str, Tensor]:
    # safetensors lacks some one-byte floats.
    state = {
        leaf: (part.view(torch.uint8) if part.is_floating_point() and part.itemsize == 1 else part).cpu()
        for leaf, part in layer.state_dict().items()
        if leaf != "bias"
    }
    return {**state, "weight": guard()}


def settings_of(layers: dict[str, Linear]) -> dict[str, Any]:
    groups: dict[tuple[Scheme, Scheme | None], list[str]] = {}
    for name, layer in layers.items():
        groups.setdefault((layer.scheme, layer.activations), []).append(name)
    return {
        "quant_method": METHOD,
        "groups": [
            {"weights": scheme_to_json(of), "activations": inputs and scheme_to_json(inputs), "layers": names}
            for (of, inputs), names in groups.items()
        ],
    }
