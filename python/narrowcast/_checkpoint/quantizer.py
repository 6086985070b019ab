"""What our two quantizers for `from_pretrained` share: each makes a layer when its weight's turn comes."""

import ctypes
import warnings
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer

from narrowcast._checkpoint.source import owner
from narrowcast._layers.blueprint import Blueprint
from narrowcast._layers.holder import WeightHolder, aligned
from narrowcast._layers.linear import Linear
from narrowcast._layers.sharing import share_inputs
from narrowcast._layers.swap import swap_named


class Trimmer:
    """glibc keeps freed blocks of up to 32 MB, and the holes between the tensors that stay would add up."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._bytes = 0

    def freed(self, count: int) -> None:
        # A trim walks the whole heap, so one for each small tensor would take quadratic time.
        self._bytes += count
        if self._trim and self._bytes >= 2**22:
            self._trim(0)
            self._bytes = 0


class InferenceQuantizer(HfQuantizer):  # type: ignore[misc]
    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


class _Failure(dict[str, Tensor]):
    """transformers logs an operation's error and loads on. One from its result's `items` stops it at once."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def items(self) -> Any:
        raise self._error


class _MakeLayers(ConversionOps):  # type: ignore[misc]
    def __init__(self, quantizer: "LayerQuantizer") -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], **context: Any) -> dict[str, Any]:
        others = {}
        for name, value in input_dict.items():
            if not self._quantizer.param_needs_quantization(context["model"], name):
                others[name] = value
                continue
            try:
                self._quantizer.receive(name, value[0] if isinstance(value, list) else value, context)
            except Exception as error:
                return _Failure(error)
        return others


class LayerQuantizer(InferenceQuantizer):
    """The float layers stay in the model, on the meta device, until transformers has initialised it.

    A model's initialisation writes to its layers' weights, and transformers empties the buffers that a state
    dict does not list, as a quantized layer's are.
    """

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        # Only then does transformers call an operation for each weight, and read one at a time.
        self.pre_quantized = False
        self._sizes: dict[str, float] = {}
        self._layers: dict[int, nn.Module] = {}
        # For each parameter that is quantized: its module's name.
        self._homes: dict[str, str] = {}
        self.experts: dict[str, Blueprint] = {}
        self._trimmer = Trimmer()
        self._dispatched = False

    @abstractmethod
    def plan(self, model: Any, dtype: torch.dtype, files: list[str]) -> dict[str, float]:
        """The parameters to quantize, each with the bytes that one of its values will take.

        Each is a linear layer's weight, or belongs to one of `experts`, which this fills.
        """

    @abstractmethod
    def make(self, name: str, layer: nn.Module, weight: Tensor, key: str | None) -> Linear:
        """`weight` is on the layer's device. `key` is its stored name, if it was not converted."""

    @abstractmethod
    def take(self, name: str, parameter: str, value: Tensor, key: str | None) -> None:
        """The same for one parameter of a module of experts."""

    @abstractmethod
    def make_experts(self, name: str) -> nn.Module | None:
        """Once everything is loaded. None if the checkpoint lacks them."""

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        self._dispatched = len(places) > 1 or "disk" in places
        if "disk" in places:
            warnings.warn(
                "device_map puts some modules on disk, but their quantized layers stay on the device that "
                "runs them",
                stacklevel=1,
            )

    def preprocess_model(self, model: Any, dtype: Any = None, **options: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError(
                "narrowcast's layers cannot be split among ranks by transformers; use device_map"
            )
        with torch.device("cpu"):  # transformers calls this on the meta device
            self._sizes = self.plan(model, dtype, options.get("checkpoint_files") or [])
        homes = {f"{name}.{each}": name for name, plan in self.experts.items() for each in plan.parameters}
        self._homes = {name: homes.get(name, owner(name)) for name in self._sizes}

        def initialize_weights() -> None:
            del model.initialize_weights
            model.initialize_weights()
            self._swap(model)

        # No hook of a quantizer comes after this and before accelerate dispatches the model.
        model.initialize_weights = initialize_weights

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._sizes

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self._sizes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> Any:
        return _MakeLayers(self)

    def receive(self, name: str, weight: Tensor, context: dict[str, Any]) -> None:
        home, empty = self._homes[name], context["model"].get_parameter(name)
        key = context["source_patterns"][0] if context["target_patterns"] == [name] else None
        if home in self.experts:
            self.take(home, name.removeprefix(f"{home}."), weight, key)
        else:
            old = context["model"].get_submodule(home)
            self._layers[id(old)] = self.make(home, old, weight, key)
        empty._is_hf_initialized = True
        context["missing_keys"].discard(name)
        self._trimmer.freed(empty.nbytes)

    def _swap(self, model: Any) -> None:
        # A layer whose weight the checkpoint lacks is new, and stays in floats to be trained.
        olds = {name: model.get_submodule(name) for name in self._homes.values()}
        for name, old in olds.items():
            if name in self.experts and id(old) not in self._layers and (made := self.make_experts(name)):
                self._layers[id(old)] = made
            if (layer := self._layers.get(id(old))) is not None:
                if name not in self.experts and old.bias is not None:
                    layer.bias = nn.Parameter(aligned(old.bias.detach()), requires_grad=False)
                if self._dispatched:
                    # accelerate takes a state dict, which would copy every prepacked weight at once.
                    _hold_again(layer, plain=True)
                swap_named(model, name, layer)
        share_inputs(model)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        if self._dispatched:
            for layer in self._layers.values():
                _hold_again(layer, plain=False)
        # `saving` gives a model a quantizer that describes its layers as they are then.
        del model.hf_quantizer
        self._layers, self._sizes = {}, {}
        return model


def _hold_again(layer: nn.Module, *, plain: bool) -> None:
    for holder in layer.modules():
        if isinstance(holder, WeightHolder) and holder._offload is None:
            holder._hold(holder._unpacked(), plain=plain)
