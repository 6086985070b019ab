"""A checkpoint's model with no weights, and which stored tensor belongs where in it."""

from typing import Any

import accelerate
import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from narrowcast._checkpoint.experts import separate_experts
from narrowcast._checkpoint.source import Source
from narrowcast._layout import FLOAT_DTYPES


def owner(key: str) -> str:
    """The name of a tensor's module."""
    return key.rpartition(".")[0]


def _inert(config: dict[str, Any]) -> dict[str, Any]:
    """An implementation's name may be that of code on the Hub."""
    return {
        key: _inert(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("auto_map", "quantization_config") and "_implementation" not in key
    }


def _empty_model(source: Source, dtype: torch.dtype | None) -> Any:
    path, kind = source.folder / "config.json", source.config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has model_type {kind!r}, which transformers {transformers.__version__} does not know; "
            "upgrade it, since code in a checkpoint is never run"
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(_inert(source.config))
        dtype = dtype or (config.dtype if config.dtype in FLOAT_DTYPES else torch.float32)
        named: Any = getattr(transformers, (config.architectures or [""])[0], None)
        if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
            named = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        with accelerate.init_empty_weights(include_buffers=False):
            model = named._from_config(config, dtype=dtype)
    except Exception as error:  # a bad setting may fail anywhere in a model's constructor
        reason = " ".join(str(error).split())
        raise ValueError(f"transformers cannot build the model of {path}: {reason}") from error
    model.tie_weights()
    return model


class Skeleton:
    def __init__(self, source: Source, dtype: torch.dtype | None = None) -> None:
        self.source = source
        self.model = model = _empty_model(source, dtype)
        self.dtype: torch.dtype = model.dtype
        rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        renamed = {key: key for key in source.files}
        for rule in rules:
            renamed = {key: rule.rename_source_key(name)[0] for key, name in renamed.items()}
        separate_experts(model, {owner(name) for name in renamed.values()})

        modules = dict(model.named_modules(remove_duplicate=False))
        prefix = f"{model.base_model_prefix}."
        # By each module's name in the model, and then the last part of a tensor's name: its stored name.
        self.stored: dict[str, dict[str, str]] = {}
        for key, new in renamed.items():
            names = (new, prefix + new, new.removeprefix(prefix), key)
            module, _, leaf = next((name for name in names if owner(name) in modules), new).rpartition(".")
            self.stored.setdefault(module, {})[leaf] = key

    def stored_key(self, name: str) -> str | None:
        module, _, leaf = name.rpartition(".")
        return self.stored.get(module, {}).get(leaf)

    def sources_of(self, wanted: dict[str, Tensor]) -> dict[str, str]:
        """The stored name for each of the model's tensors. Tied ones may have only one between them."""
        own = {name: key for name in wanted if (key := self.stored_key(name)) is not None}
        shared = {id(wanted[name]): key for name, key in own.items()}
        keys = {}
        for name, tensor in wanted.items():
            if (key := own.get(name) or shared.get(id(tensor))) is None:
                raise ValueError(f"the tensor {name} is missing from {self.source.folder}")
            if self.source.shapes[key] != tensor.shape:
                raise ValueError(
                    f"{key} in {self.source.files[key]} has shape {list(self.source.shapes[key])}, "
                    f"and config.json needs {list(tensor.shape)}"
                )
            keys[name] = key
        return keys
