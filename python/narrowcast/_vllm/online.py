"""Quantizes a float checkpoint while vLLM loads it: `--quantization narrowcast:WEIGHTS[:ACTIVATIONS]`."""

import functools
import itertools
from typing import Any

import torch
from torch import nn

import narrowcast as nc
from narrowcast._vllm import internals, methods
from narrowcast._vllm.parameters import UnfitError

_NAME = "narrowcast"


class _Deferred(methods.Method):
    # vLLM then gives a layer memory for its floats only once all of them have been read.
    uses_meta_device = True

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.layers and internals.was_passed_over(layer):
            name = getattr(layer, "prefix", None) or layer.layer_name
            raise ValueError(
                f"{name} got no weights. The checkpoint lacks them, or this model cannot be quantized while "
                "it loads; use narrowcast convert"
            )
        super().process_weights_after_loading(layer)


class _Linear(_Deferred, methods.LinearMethod):
    def create_weights(self, layer: nn.Module, *arguments: Any, **keywords: Any) -> None:
        with torch.device("meta"):
            internals.UnquantizedLinearMethod().create_weights(layer, *arguments, **keywords)
        internals.initialize_online_processing(layer)


class _Experts(_Deferred, methods.ExpertsMethod):
    def create_weights(
        self, layer: Any, num_experts: int, params_dtype: torch.dtype, **keywords: Any
    ) -> None:
        hidden, intermediate = internals.expert_sizes_of(layer)
        rows = intermediate * (1 + internals.nonlinearity_of(layer)[1])
        shapes: dict[str, tuple[int, ...]] = {
            "w13_weight": (rows, hidden),
            "w2_weight": (hidden, intermediate),
        }
        if self.moe.has_bias:
            shapes |= {"w13_bias": (rows,), "w2_bias": (hidden,)}
        device = None if internals.loads_experts_directly() else "meta"
        for name, shape in shapes.items():
            parameter = nn.Parameter(
                torch.empty(num_experts, *shape, dtype=params_dtype, device=device), False
            )
            vars(parameter)["weight_loader"] = keywords["weight_loader"]
            layer.register_parameter(name, parameter)
        if device is not None:
            internals.initialize_online_processing(layer)


class Config(internals.QuantizationConfig):  # type: ignore[misc]
    """One class serves every name, since vLLM pickles it for its workers."""

    def get_name(self) -> str:
        return _NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        raise ValueError("the checkpoint is already quantized; leave --quantization out")

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        is_linear = isinstance(layer, internals.LinearBase)
        if not is_linear and not isinstance(layer, internals.RoutedExperts):
            return None
        weights, activations, *_ = *internals.asked_quantization().split(":")[1:], None
        try:
            internals.check_place(layer)
        except UnfitError:
            return internals.UnquantizedLinearMethod() if is_linear else None
        if isinstance(layer, internals.ReplicatedLinear):  # as routers and heads are
            return internals.UnquantizedLinearMethod()
        if is_linear:
            return _Linear(functools.partial(methods.quantize_linear, weights, activations))
        return _Experts(functools.partial(methods.quantize_experts, weights, activations), layer)


def register() -> None:
    for schemes in (*zip(nc.PRESETS), *itertools.product(nc.PRESETS, repeat=2)):
        internals.register_quantization_config(":".join([_NAME, *schemes]))(Config)
