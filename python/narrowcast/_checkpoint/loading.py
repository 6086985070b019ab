"""Fills a model from a quantized checkpoint, one layer at a time."""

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


def _restored(source: Source, key: str, empty: Tensor, device: torch.device) -> Tensor:
    tensor = source.tensor(key)
    if empty.is_floating_point() and not (tensor.is_floating_point() and tensor.itemsize > 1):
        raise ValueError(
            f"{key} is {tensor.dtype}, but the tensor that holds its scales is missing from {source.folder}, "
            "or it is not a linear layer's weight"
        )
    check_no_nan(key, tensor)
    tensor = tensor.to(device, empty.dtype)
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

    for name, layer in layers.items():
        model.set_submodule(name, read(layer))
    tensors: dict[str, Tensor] = {}
    for name, key in keys.items():
        if key not in tensors:
            tensors[key] = _restored(source, key, others[name], device)
        setattr(model.get_submodule(owner(name)), name.rpartition(".")[2], tensors[key])
    if (path := source.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(path))
    model.config.name_or_path = str(folder)
    # This moves the buffers that a model works out for itself.
    return model.to(device).eval()
