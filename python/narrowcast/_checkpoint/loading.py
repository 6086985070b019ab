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
from narrowcast._checkpoint.readers import Reader, reader_for
from narrowcast._checkpoint.scaled_activation import ScaledActivation, is_activation
from narrowcast._checkpoint.source import Source, check_no_nan, naming, owner, read_json
from narrowcast._checkpoint.stored_experts import GUARD_SHAPE, StoredExperts
from narrowcast._core.checks import PathLike, check_float_dtype
from narrowcast._layers.behaviour import only_multiplies
from narrowcast._layers.choice import has_usual_forward, linear_layers
from narrowcast._layers.following import follow_state_dicts
from narrowcast._layers.linear import Linear, float_weight
from narrowcast._layers.mixture import Mixture, SeparateExperts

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


@dataclasses.dataclass
class _Joined:
    """The same for float experts that are stored one by one. transformers joins only some models' own."""

    experts: StoredExperts
    parameter: str

    def __getitem__(self, index: Any) -> Tensor:
        return self.experts.floats(self.parameter)[index]


@dataclasses.dataclass
class _Dequantized:
    """The same for a quantized matrix whose module does more than to multiply, such as an embedding."""

    read: Reader
    layer: StoredLayer

    def __getitem__(self, index: Any) -> Tensor:
        self.layer.device = torch.device("cpu")
        with naming(self.layer.place()):
            return self.read(self.layer).values()[index]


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
        self._stored, self._dequantized = stored, dequantized = self._quantized_layers(dtype)
        self._experts = {
            name: StoredExperts(keys, job.source, dtype) for name, keys in placement.experts.items()
        }
        self.experts = {name: each.blueprint for name, each in self._experts.items() if each.quantized}
        self._made: dict[str, nn.Module] = {}
        if not (stored or dequantized or placement.reshaped_layers or self.experts):
            warnings.warn(
                f"config.json says that the model is quantized, but no layer in {min(job.source.shards)} is; "
                "that file may be left from an earlier save",
                stacklevel=1,
            )
        sizes = {f"{name}.weight": layer.bytes_per_value() for name, layer in stored.items()}
        sizes |= self._plan_experts(job)
        weights = set(sizes)
        ties = model.all_tied_weights_keys
        for target in [target for target, source in ties.items() if {target, source} & weights]:
            del ties[target]

        absent = {*weights, *job.state_dict, *(f"{name}.weight" for name in dequantized)}
        absent |= {target for target, source in ties.items() if source in absent}
        self._used = placement.float_keys(absent) | self._scale_activations(dtype)
        for name, layer in dequantized.items():
            job.state_dict[placement.key_for_weight(name)] = _Dequantized(self._read, layer)
        self._plan_reshaped(job, dtype)
        job.state_dict.update({key: _Unread(job.source, key) for key in self._used})
        job.state_dict.update({placement.key_for_weight(name): native.guard() for name in stored})
        if config.job is None:
            parts = r"\.(weight_(codes|scale|zero_point|global_scale|offset)|input_(scale|order|factors))$"
            model._keys_to_ignore_on_load_unexpected = {
                *(model._keys_to_ignore_on_load_unexpected or ()),
                parts,
                *(rf"{re.escape(name)}\.\d+\." for name in self.experts),
            }
        return sizes

    def _quantized_layers(self, dtype: torch.dtype) -> tuple[dict[str, StoredLayer], dict[str, StoredLayer]]:
        """Those that stay quantized, and those whose modules need floats."""
        placement, linears = self._placement, linear_layers(self._placement.model)
        shapes = {owner(key): each.shape for key, each in placement.state.items() if key.endswith(".weight")}
        shapes |= {name: float_weight(module).shape for name, module in linears.items()}
        kept, dequantized = {}, {}
        for name, shape in shapes.items():
            if len(shape) != 2:
                continue
            module, keys = placement.modules[name], placement.stored.get(name, {})
            layer = StoredLayer(placement.source, name, keys, shape, dtype, type(module).__name__)
            if not layer.is_quantized(own := module.state_dict()) or (
                name not in linears and layer.has_floats()
            ):
                continue
            if name in linears and (has_usual_forward(module) or only_multiplies(module)):
                kept[name] = layer
            else:
                dequantized[name] = layer
                layer.discard(*own.keys() - {"weight"})
            self._read.check(layer)
        return kept, dequantized

    def _plan_reshaped(self, job: _Job, dtype: torch.dtype) -> None:
        for key, (keys, shape) in self._placement.reshaped_layers.items():
            self._dequantized[key] = layer = StoredLayer(job.source, owner(key), keys, shape, dtype)
            self._read.check(layer)
            job.state_dict[key] = _Dequantized(self._read, layer)
        if names := self._placement.reshaped_layers:
            warnings.warn(
                f"transformers joins or splits {len(names)} quantized weights, such as {next(iter(names))}, "
                "so they are held as floats",
                stacklevel=1,
            )

    def _plan_experts(self, job: _Job) -> dict[str, float]:
        sizes: dict[str, float] = {}
        for name, experts in self._experts.items():
            keys = {f"{name}.{each}": each for each in experts.blueprint.parameters}
            if experts.quantized:
                experts.check(self._read.check)
                sizes |= dict.fromkeys(keys, experts.bytes_per_value())
                job.state_dict.update({key: torch.zeros(GUARD_SHAPE) for key in keys})
            else:
                job.state_dict.update({key: _Joined(experts, each) for key, each in keys.items()})
                follow_state_dicts(self._placement.model, name, experts.blueprint, {})
        return sizes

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

    def take(self, name: str, parameter: str, value: Tensor, key: str | None) -> None:
        if name not in self._made:
            self._made[name], schemes = self._experts[name].read(self._read, value.device)
            follow_state_dicts(self._placement.model, name, self.experts[name], schemes)

    def make_experts(self, name: str) -> nn.Module | None:
        return self._made.pop(name, None)

    def postprocess_model(self, model: Any, **options: Any) -> Any:
        # Else the model would run with the random weight that transformers gave it.
        for name in (*self._stored, *self.experts):
            if not isinstance(model.get_submodule(name), Linear | Mixture | SeparateExperts):
                raise ValueError(f"{name} is quantized, and transformers' rules for this model never load it")
        layers: Any = (*self._stored.values(), *self._dequantized.values(), *self._experts.values())
        used = self._used.union(self._neutral, *(each.used_keys() for each in layers))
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
