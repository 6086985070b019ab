"""What transformers cannot read of the standard checkpoints that we write."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from narrowcast._checkpoint import FileFormat
from narrowcast._checkpoint.writers import Form
from narrowcast._layers.choice import linear_layers
from narrowcast._layers.hosts import is_conv1d
from narrowcast._layers.linear import float_weight


def _initialises_without(model: Any, packed: set[nn.Module]) -> bool:
    """compressed-tensors removes a packed layer's `weight`, which some models' initialisation reads."""
    weights = {layer: layer._parameters.pop("weight") for layer in packed if "weight" in layer._parameters}
    try:
        for module in model.modules():
            module._is_hf_initialized = False
        with torch.device("meta"):
            model.initialize_weights()
    except Exception as error:  # any other failure comes from the meta device
        return not (isinstance(error, AttributeError) and "'weight'" in str(error))
    finally:
        for layer, weight in weights.items():
            layer._parameters["weight"] = weight
    return True


def transformers_caveats(
    model: Any, forms: Mapping[str, Form], format: FileFormat, reshaped: Sequence[str], dtype: torch.dtype
) -> Iterator[str]:
    """`model` is the float one, on the meta device.

    `forms` has its quantized layers, and `reshaped` the float tensors that transformers converts as it loads.
    """
    layers = {name: layer for name, layer in linear_layers(model).items() if name in forms}
    packed = {layer for name, layer in layers.items() if forms[name].layout.endswith("pack-quantized")}
    if any(map(is_conv1d, layers.values())):
        yield "this model has Conv1D layers, which transformers cannot load once quantized; nc.load does"
    elif packed and not _initialises_without(model, packed):
        yield f"transformers cannot load {type(model).__name__} with packed weights; nc.load does"
    small_floats = any(form.weights.scale_format in ("e4m3", "e8m0") for form in forms.values())
    if small_floats and dtype != torch.bfloat16:
        yield "transformers runs NVFP4 and MX weights only with dtype=torch.bfloat16; nc.load takes any"
    if packed and reshaped:
        yield f"transformers may refuse or misread {reshaped[0]} beside packed weights; nc.load does not"
    replaced = any(type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION for module in model.modules())
    if replaced or any(".experts." in name for name in forms) or hasattr(model.config, "vision_config"):
        yield "transformers may refuse or misread quantized experts and vision towers; nc.load does not"
    for rule in get_model_conversion_mapping(model):
        if isinstance(rule, WeightConverter) and len(rule.target_patterns) > 1:
            # With compressed-tensors, transformers fails on a rule for weights that makes no quantized layer.
            first = rule.target_patterns[0]
            idle = first.endswith(".weight") and not any(f"{name}.weight".endswith(first) for name in forms)
            if format == "fp8" or idle:
                yield f"transformers may refuse {format} in a model whose weights it splits; nc.load does not"
                break
    partial = [
        name
        for name, layer in layers.items()
        if any(size > 128 and size % 128 for size in float_weight(layer).shape)
    ]
    if partial and format == "fp8":
        yield (
            f"{len(partial)} weights end in a partial block, such as {partial[0]}; transformers may "
            "refuse or misread those, so for it choose fp8_token"
        )
