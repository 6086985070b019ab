"""Fills a model from a quantized checkpoint, one layer at a time."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from narrowcast._checkpoint.layer import StoredLayer, check_no_nan
from narrowcast._checkpoint.readers import reader_for
from narrowcast._checkpoint.skeleton import Skeleton, owner
from narrowcast._checkpoint.source import Source, read_json
from narrowcast._checks import PathLike, check_float_dtype
from narrowcast._model import linear_layers


def _listed(model: Any, attribute: str, name: str) -> bool:
    """Whether one of the patterns in that attribute of transformers' model matches."""
    return any(re.search(pattern, name) for pattern in getattr(model, attribute, None) or ())


def _dtype_for(skeleton: Skeleton, name: str, empty: Tensor) -> torch.dtype:
    """Some tensors, such as the biases that choose DeepSeek's experts, do not bear rounding."""
    kept = _listed(skeleton.model, "_keep_in_fp32_modules_strict", name) or (
        skeleton.dtype == torch.float16 and _listed(skeleton.model, "_keep_in_fp32_modules", name)
    )
    return torch.float32 if kept and empty.is_floating_point() else empty.dtype


def _warn_of_unused(skeleton: Skeleton, used: Iterable[str]) -> None:
    """Only of weights: files also hold caches' scales, masks and other things that a model works out."""
    unused = [
        key
        for key in skeleton.source.files.keys() - set(used)
        if key.endswith("weight") and not _listed(skeleton.model, "_keys_to_ignore_on_load_unexpected", key)
    ]
    if unused:
        warnings.warn(
            f"config.json has no place for {len(unused)} weights in {skeleton.source.folder}, "
            f"such as {min(unused)}",
            stacklevel=4,
        )


def _restored(source: Source, key: str, empty: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    tensor = source.tensor(key)
    if empty.is_floating_point() and not (tensor.is_floating_point() and tensor.itemsize > 1):
        raise ValueError(
            f"{key} is {tensor.dtype}, but the tensor that holds its scales is missing from {source.folder}, "
            "or it is not a linear layer's weight"
        )
    check_no_nan(key, tensor)
    tensor = tensor.to(device, dtype)
    return nn.Parameter(tensor, requires_grad=False) if isinstance(empty, nn.Parameter) else tensor


def load(folder: PathLike, device: torch.device, dtype: torch.dtype | None) -> Any:
    if dtype is not None:
        check_float_dtype(dtype)
    source = Source(folder)
    if (settings := source.quantization()) is None:
        raise ValueError(
            f"{source.folder} is not quantized; "
            "load it with transformers and call quantize_model, or convert it"
        )
    read = reader_for(settings)
    skeleton = Skeleton(source, dtype)
    model = skeleton.model
    layers = {name: StoredLayer(skeleton, name, device) for name in linear_layers(model)}
    layers = {name: layer for name, layer in layers.items() if layer.is_quantized()}
    others = {
        name: empty for name, empty in model.state_dict(keep_vars=True).items() if owner(name) not in layers
    }
    keys = skeleton.sources_of(others)
    _warn_of_unused(
        skeleton, [*keys.values(), *(key for name in layers for key in skeleton.stored[name].values())]
    )

    for name, layer in layers.items():
        model.set_submodule(name, read(layer))
    tensors: dict[str, Tensor] = {}
    for name, key in keys.items():
        if key not in tensors:
            tensors[key] = _restored(
                source, key, others[name], device, _dtype_for(skeleton, name, others[name])
            )
        setattr(model.get_submodule(owner(name)), name.rpartition(".")[2], tensors[key])
    if (path := source.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(path))
    model.config.name_or_path = str(folder)
    # This moves the buffers that a model works out for itself.
    return model.to(device).eval()
