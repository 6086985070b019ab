"""transformers and peft, which are looked for and never imported."""

import importlib
import sys
import warnings

import torch
from torch import nn


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is one of transformers' models."""
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def is_conv1d(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def adapter_names(module: nn.Module) -> tuple[str, ...]:
    """Of the children that hold trained weights, if this is one of peft's wrappers."""
    return tuple(getattr(type(module), "adapter_layer_names", ()))


def enable_saving() -> None:
    """Teaches `save_pretrained` about quantized layers, if the program uses transformers."""
    if not torch.compiler.is_compiling() and "transformers.quantizers.base" in sys.modules:
        try:
            importlib.import_module("narrowcast._checkpoint.saving")
        except ImportError:  # the layers themselves work beside any transformers
            warnings.warn(
                "with this transformers, save_pretrained writes only a state dict of quantized layers, which "
                "from_pretrained replaces by random weights; run: pip install 'narrowcast[models]'",
                stacklevel=1,
            )
