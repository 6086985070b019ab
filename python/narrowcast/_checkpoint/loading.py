"""Loads a quantized checkpoint through `from_pretrained`, which gets our layers in place of its own."""

import contextlib
import dataclasses
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowcast._checkpoint import native
from narrowcast._checkpoint.config import Description, check_buffers
from narrowcast._checkpoint.hub import DOWNLOAD_OPTIONS, find_folder
from narrowcast._checkpoint.layer import StoredLayer
from narrowcast._checkpoint.placement import Placement
from narrowcast._checkpoint.quantizer import LayerQuantizer
from narrowcast._checkpoint.readers import reader_for
from narrowcast._checkpoint.scaled_activation import ScaledActivation, is_activation
from narrowcast._checkpoint.source import Source, check_no_nan, naming, owner, read_json
from narrowcast._core.checks import PathLike, check_float_dtype
from narrowcast._layers.choice import linear_layers
from narrowcast._layers.linear import Linear, float_weight

_NAMED = 20  # kinds of unused tensors in a warning


@dataclasses.dataclass
class _Job:
    """What `load` shares with the quantizer."""

    source: Source
    key_mapping: dict[str, str] | None = None
    # transformers reads it after it has built the model, so it is filled then.
    state_dict: dict[str, Any] = dataclasses.field(default_factory=dict)
    building: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)

    def __deepcopy__(self, _: Any) -> "_Job":
        return self


@dataclasses.dataclass
class _Unread:
    """transformers takes a whole slice of each value in a state dict when its turn comes."""

    source: Source
    key: str

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.source.tensor(self.key)
        with naming(self.source.stored[self.key].path):
            check_no_nan(self.key, tensor)
        return tensor[index]


@register_quantization_config(native.METHOD)
class StoredConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """The settings of a checkpoint in any format. transformers makes one itself for our own format."""

    def __init__(self, settings: dict[str, Any], job: _Job | None = None) -> None:
        self.quant_method, self.settings, self.job = native.METHOD, settings, job

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> "StoredConfig":
        return cls(config_dict)

    def to_dict(self) -> dict[str, Any]:
        return self.settings


@register_quantizer(native.METHOD)
class StoredQuantizer(LayerQuantizer):
    def plan(self, model: Any, dtype: torch.dtype, files: list[str]) -> dict[str, float]:
        config = self.quantization_config
        job = config.job or _Job(Source(Path(files[0]).parent, [Path(file) for file in files]))
        job.building.close()
        check_buffers(model, job.source.folder)
        self._read = reader_for(config.settings)
        self._placement = placement = Placement(model, job.source, job.key_mapping)
        self._stored = stored = {}
        for name, module in linear_layers(model).items():
            keys, shape = placement.stored.get(name, {}), float_weight(module).shape
            layer = StoredLayer(job.source, name, keys, shape, dtype, type(module).__name__)
            if layer.is_quantized(module.state_dict()):
                stored[name] = layer
        if not stored:
            warnings.warn(
                f"config.json says that the model is quantized, but no layer in {min(job.source.shards)} is; "
                "that file may be left from an earlier save",
                stacklevel=1,
            )
        weights = {f"{name}.weight" for name in stored}
        ties = model.all_tied_weights_keys
        for target in [target for target, source in ties.items() if {target, source} & weights]:
            del ties[target]

        self._used = placement.float_keys(absent=weights) | self._scale_activations(dtype)
        job.state_dict.update({key: _Unread(job.source, key) for key in self._used})
        job.state_dict.update({placement.key_for_weight(name): native.guard() for name in stored})
        if config.job is None:
            parts = r"\.(weight_(codes|scale|zero_point|global_scale|offset)|input_(scale|order))$"
            model._keys_to_ignore_on_load_unexpected = {
                *(model._keys_to_ignore_on_load_unexpected or ()),
                parts,
            }
        return {name: layer.bytes_per_value() for name, layer in stored.items()}

    def _scale_activations(self, dtype: torch.dtype) -> set[str]:
        placement, self._neutral, keys = self._placement, set(), set()
        for name, leaves in placement.stored.items():
            if "scales" in leaves and name in placement.modules and is_activation(placement.modules[name]):
                scales = placement.source.tensor(key := leaves["scales"])
                siblings = linear_layers(placement.modules[owner(name)]).values()
                if scales.shape not in {float_weight(layer).shape[1:] for layer in siblings}:
                    raise ValueError(f"{key} has shape {list(scales.shape)}, which fits no layer's input")
                if not (scales.is_floating_point() and (scales.isfinite() & (scales != 0)).all()):
                    raise ValueError(f"{key} must hold finite floats, none of them 0")
                if (scales == 1).all():
                    self._neutral.add(key)
                    continue
                empty = torch.empty_like(scales, dtype=dtype, device="meta")
                placement.model.set_submodule(name, ScaledActivation(placement.modules[name], empty))
                keys.add(key)
        return keys

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return [
            rule for rule in weight_conversions if self._placement.bypassed.isdisjoint(rule.source_patterns)
        ]

    def make(self, name: str, layer: nn.Module, weight: Tensor, key: str | None) -> Linear:
        stored = self._stored[name]
        stored.device = weight.device
        with naming(stored.place()):
            return self._read(stored).layer()

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        # Else the model would run with the random weight that transformers gave it.
        for name in self._stored:
            if not isinstance(model.get_submodule(name), Linear):
                raise ValueError(f"{name} is quantized, and transformers' rules for this model never load it")
        used = self._used.union(self._neutral, *(layer.used_keys() for layer in self._stored.values()))
        if unused := self._placement.unused(used):
            _warn_of_unused(self._placement.source.folder, unused)
        del model.config.quantization_config
        return super().postprocess_model(model, **options)


def _warn_of_unused(folder: Path, keys: list[str]) -> None:
    """It names one of each kind, since most recur in every layer."""
    weights = sum(key.endswith("weight") for key in keys)
    counts = [f"{weights} weights"] * (weights > 0) + [f"{len(keys) - weights} tensors"] * (
        weights < len(keys)
    )
    kinds = sorted({re.sub(r"\.\d+\.", ".", key): key for key in reversed(keys)}.values())
    warnings.warn(
        f"config.json has no place for {' and '.join(counts)} in {folder}, which are not used: "
        + ", ".join(kinds[:_NAMED])
        + (", and more like them" if len(keys) > len(kinds[:_NAMED]) else ""),
        stacklevel=1,
    )


def load(name: PathLike, device: torch.device, dtype: torch.dtype | None, options: dict[str, Any]) -> Any:
    if dtype is not None:
        check_float_dtype(dtype)
    if options.pop("trust_remote_code", False):
        raise ValueError("trust_remote_code is refused, since code in a checkpoint is never run")
    for key in ("config", "quantization_config", "state_dict"):
        if key in options:
            raise TypeError(f"load takes no {key}, since it reads that from the checkpoint")
    given = set(options)
    if options.get("device_map") is None:
        options["device_map"] = {"": device}
    elif device.type != "cpu":
        raise ValueError(f"device is {device}, and device_map is given too; choose one")

    finding = {key: options.pop(key) for key in (*DOWNLOAD_OPTIONS, "subfolder", "variant") if key in options}
    folder, _ = find_folder(name, **finding)
    source = Source.in_folder(folder, finding.get("variant"))
    description = Description(source)
    if (settings := description.quantization()) is None:
        raise ValueError(
            f"{folder} is not quantized; load it with transformers and a NarrowcastConfig, or convert it"
        )
    with naming(description.settings_path):
        reader_for(settings)  # refuses bad settings before the model is built
    kind, config, options = description.model(**options)
    if "generation_config" not in options and (path := folder / "generation_config.json").exists():
        options["generation_config"] = transformers.GenerationConfig.from_dict(read_json(path))

    job = _Job(source, options.get("key_mapping"))
    with job.building:
        job.building.enter_context(description.building(given - finding.keys()))
        result = kind.from_pretrained(
            None,
            config=config,
            state_dict=job.state_dict,
            quantization_config=StoredConfig(settings, job),
            dtype=dtype or config.dtype,
            **options,
        )
    model = result[0] if options.get("output_loading_info") else result
    model.name_or_path = model.config.name_or_path = str(name)
    model.requires_grad_(False)
    return result
