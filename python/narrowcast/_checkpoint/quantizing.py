"""Quantizes a float checkpoint's layers as `from_pretrained` reads them."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from narrowcast._checkpoint.native import scheme_from_json, scheme_to_json
from narrowcast._checkpoint.quantizer import LayerQuantizer
from narrowcast._checkpoint.source import Source, naming
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import Scheme, as_scheme
from narrowcast._layers.blueprint import Role
from narrowcast._layers.choice import HEAD, as_patterns, choose, warn_if_little
from narrowcast._layers.following import follow_state_dicts
from narrowcast._layers.holder import aligned
from narrowcast._layers.hosts import is_conv1d
from narrowcast._layers.importance import Importance, checked_importance, input_shapes
from narrowcast._layers.linear import Linear, float_weight, quantize_weight
from narrowcast._layers.mixture import mixture_of, quantize_stack
from narrowcast._layers.model import finite_amax
from narrowcast._layers.swap import accept_older_state_dicts

METHOD = "narrowcast"


@register_quantization_config(METHOD)
class NarrowcastConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As `quantization_config`, it makes `from_pretrained` quantize each layer as it is read.

    Args:
        weights, activations: as in `quantize_model`.
        skip: more modules to leave, as in `quantize_model`. The output layers are always left.
        importance: as in `quantize_model`. It is not saved with the settings.
    """

    def __init__(
        self,
        weights: str | Scheme,
        activations: str | Scheme | None = None,
        *,
        skip: str | Iterable[str] = (),
        importance: Importance | None = None,
    ) -> None:
        self.quant_method = METHOD
        self.weights = as_scheme(weights)
        self.activations = None if activations is None else as_scheme(activations)
        self.skip = as_patterns(skip)
        self.importance = importance

    def to_dict(self) -> dict[str, Any]:
        return {
            "quant_method": METHOD,
            "weights": scheme_to_json(self.weights),
            "activations": self.activations and scheme_to_json(self.activations),
            "skip": list(self.skip),
        }

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        fields = {key: value for key, value in config_dict.items() if key != "quant_method"}
        for key in ("weights", "activations"):
            if fields.get(key) is not None:
                fields[key] = scheme_from_json(fields[key])
        return super().from_dict(fields, return_unused_kwargs, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NarrowcastConfig) and self.to_dict() == other.to_dict()


NarrowcastConfig.__module__ = "narrowcast.transformers"


@register_quantizer(METHOD)
class FloatQuantizer(LayerQuantizer):
    # For each module of experts, and each of its parameters that has been read: the projections' parts.
    _taken: dict[str, dict[str, dict[Role, Any]]]

    def plan(self, model: Any, dtype: torch.dtype, files: list[str]) -> dict[str, float]:
        config = self.quantization_config
        shards = [Path(file) for file in files if file.endswith(".safetensors")]
        self._source = Source(shards[0].parent if shards else Path(), shards)
        self._source.check_not_a_state_dict()
        choice = choose(model, (*config.skip, HEAD))
        if not choice.quantized and not choice.experts:
            raise ValueError(f"{type(model).__name__} has no layer to quantize that is not skipped")
        self._importance = checked_importance(config.importance, config.weights, input_shapes(choice))
        warn_if_little(model, choice.modules(model), choice.exempt.values())
        accept_older_state_dicts(model, choice, config.weights, config.activations)
        self.experts, self._taken = choice.experts, {}
        for name, blueprint in choice.experts.items():
            schemes = dict.fromkeys(blueprint.roles, (config.weights, config.activations))
            follow_state_dicts(model, name, blueprint, schemes)
        model.is_quantized, model.quantization_method = True, METHOD
        # transformers would take codes for values, and a layer of packed codes for a new one.
        for key, stored in self._source.stored.items():
            if key.endswith((".qweight", "_packed", "_proj_blocks")) or (
                key.endswith((".weight", "_proj")) and not stored.holds_values
            ):
                raise ValueError(f"{stored.path} is already quantized, as {key} shows; open it with nc.load")

        def size(shape: Sequence[int]) -> float:
            parts = Quantized.empty(shape, config.weights, device="meta")._parts()
            return sum(part.nbytes for part in parts if part is not None) / max(math.prod(shape), 1)

        sizes = {
            f"{name}.weight": size(float_weight(layer).shape) for name, layer in choice.quantized.items()
        }
        for name, blueprint in choice.experts.items():
            sizes |= {f"{name}.{each}": dtype.itemsize for each in blueprint.parameters}
            sizes |= {
                f"{name}.{each.name}": size(blueprint.shape(each.roles[0])) for each in blueprint.stacks
            }
        return sizes

    def make(self, name: str, layer: Any, weight: Tensor, key: str | None) -> Linear:
        weight, config = self._checked(f"{name}.weight", weight, layer.weight, key), self.quantization_config
        q = quantize_weight(
            weight.mT if is_conv1d(layer) else weight, config.weights, self._importance.get(name)
        )
        return Linear(q, None, config.activations)

    def take(self, name: str, parameter: str, value: Tensor, key: str | None) -> None:
        blueprint = self.experts[name]
        value = self._checked(f"{name}.{parameter}", value, blueprint.module.get_parameter(parameter), key)
        parts: dict[Role, Any] = blueprint.split(parameter, value)
        if any(parameter == stack.name for stack in blueprint.stacks):
            parts = {
                role: quantize_stack(
                    each, self.quantization_config.weights, self._importance.get(f"{name}.{role}")
                )
                for role, each in parts.items()
            }
        self._taken.setdefault(name, {})[parameter] = parts

    def make_experts(self, name: str) -> nn.Module | None:
        blueprint = self.experts[name]
        if (taken := self._taken.pop(name, None)) is None:
            return None
        if missing := [each for each in blueprint.parameters if each not in taken]:
            raise ValueError(f"the tensor {name}.{missing[0]} is missing from {self._source.folder}")
        stacks = {role: part for each in blueprint.stacks for role, part in taken.pop(each.name).items()}
        biases = {role: part for each in taken.values() for role, part in each.items()}
        return mixture_of(blueprint, stacks, biases, self.quantization_config.activations)

    def _checked(self, name: str, weight: Tensor, empty: Tensor, key: str | None) -> Tensor:
        if weight.shape != empty.shape:
            raise ValueError(
                f"{name} has shape {list(weight.shape)} in the checkpoint, "
                f"and config.json needs {list(empty.shape)}"
            )
        # transformers maps its files, and each page that is read would count as memory until the end.
        if key in self._source.stored and weight.is_cpu and not weight.untyped_storage().resizable():
            weight = self._source.tensor(key)
        weight = aligned(weight.detach())
        with (
            naming(self._source.stored[key].path) if key in self._source.stored else contextlib.nullcontext()
        ):
            finite_amax(name, weight)
        return weight
