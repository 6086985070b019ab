"""Every name of vLLM's that the plug-in relies on. Few are public, so any may move in a release."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from torch import nn
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode, get_current_vllm_config
from vllm.ir.ops import fused_add_rms_norm, rms_norm
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    ReplicatedLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.model_executor.model_loader import base_loader, get_model_architecture
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info, initialize_online_processing

import narrowcast as nc
from narrowcast._vllm.parameters import Format, UnfitError
from narrowcast_vllm import SETTING

__all__ = [
    "FusedMoEMethodBase",
    "InductorPass",
    "LinearBase",
    "LinearMethodBase",
    "QuantizationConfig",
    "ReplicatedLinear",
    "RoutedExperts",
    "UnquantizedLinearMethod",
    "fused_add_rms_norm",
    "initialize_online_processing",
    "register_quantization_config",
    "rms_norm",
]

# The classes whose parameters are as the checkpoint has them, and mean what they do there.
_EIGHT_BIT = """Fp8LinearMethod Fp8MoEMethod CompressedTensorsW8A8Fp8 CompressedTensorsW8A8Fp8MoEMethod
    CompressedTensorsW8A8Int8 CompressedTensorsW8A8Int8MoEMethod ModelOptLinearMethod ModelOptFp8LinearMethod
    ModelOptFp8PcPtLinearMethod ModelOptFp8PbWoLinearMethod ModelOptFp8MoEMethod"""
_WEIGHT_ONLY = """CompressedTensorsW8A16Fp8 CompressedTensorsWNA16 CompressedTensorsWNA16MoEMethod
    CompressedTensorsWNA16MarlinMoEMethod CompressedTensorsW4A4Fp4 CompressedTensorsW4A4Nvfp4MoEMethod
    CompressedTensorsW4A4Mxfp4 CompressedTensorsW4A4Mxfp4MoEMethod CompressedTensorsW8A8Mxfp8
    CompressedTensorsW8A8Mxfp8MoEMethod ModelOptNvFp4LinearMethod ModelOptNvFp4W4A16LinearMethod
    ModelOptNvFp4FusedMoE ModelOptMxFp8LinearMethod ModelOptMxFp8FusedMoE GptOssMxfp4MoEMethod
    PackedMxfp4MoEMethod CompressedTensorsW4A8Fp8 CompressedTensorsW4A8Fp8MoEMethod
    CompressedTensorsW4A8Mxfp4 CompressedTensorsW4A8Mxfp4MoEMethod
    AutoGPTQLinearMethod AutoGPTQMoEMethod AutoAWQLinearMethod AutoAWQMarlinLinearMethod AutoAWQMoEMethod"""
# The other packages under vllm.models hand their layers' weights to kernels of their own.
_PLAIN_MODELS = ("common", "minicpm5_moe", "nemotron_h", "qwen3_5")
_PASS = "post_grad_custom_post_pass"
_compile_keys: dict[str, str] = {}


def hook(graph_pass: Any, before_processing: Callable[[nn.Module], None]) -> None:
    build, process = base_loader.initialize_model, base_loader.process_weights_after_loading
    passed = list(inspect.signature(FusedMoEMethodBase.apply).parameters)[1:]
    if passed != ["layer", "x", "topk_weights", "topk_ids", "shared_experts", "shared_experts_input"]:
        raise AttributeError(f"FusedMoEMethodBase.apply takes {', '.join(passed)}")
    # vLLM's compile cache is keyed by these values, and Ray's workers are given the variables.
    envs.environment_variables[SETTING] = lambda: str(sorted(_compile_keys.items()))
    # A direct reload writes into the memory of the checkpoint's tensors, which we free.
    if hasattr(envs, "VLLM_RELOAD_MODE") and os.environ.get("VLLM_RELOAD_MODE") != "direct":
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"

    def hooked_build(*arguments: Any, **keywords: Any) -> Any:
        compilation = get_current_vllm_config().compilation_config
        if compilation.mode == CompilationMode.VLLM_COMPILE:
            compilation.inductor_compile_config.setdefault(_PASS, graph_pass)
            # Our kernels fetch weights while the kernel before them ends, if that one lets them start.
            compilation.inductor_compile_config.setdefault("triton.enable_pdl", True)
        return build(*arguments, **keywords)

    def hooked_process(model: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        before_processing(model)
        return process(model, *arguments, **keywords)

    base_loader.initialize_model, base_loader.process_weights_after_loading = hooked_build, hooked_process


def key_compile_cache(model: nn.Module, key: str) -> None:
    _compile_keys[type(model).__name__] = key
    # vLLM takes whatever it finds in a folder that the user has named.
    if (compilation := get_current_vllm_config().compilation_config).cache_dir:
        compilation.cache_dir = os.path.join(compilation.cache_dir, f"narrowcast-{key}")


def asked_quantization() -> str:
    return str(get_current_vllm_config().model_config.quantization)


def is_batch_invariant() -> bool:
    return bool(envs.VLLM_BATCH_INVARIANT)


def loads_experts_directly() -> bool:
    """Such a model writes to its parameters without their loaders, so they need memory from the start."""
    return bool(get_current_vllm_config().model_config.hf_config.model_type == "gpt_oss")


def was_passed_over(layer: Any) -> bool:
    """Whether the loaders gave nothing to a layer that waits for them on the meta device."""
    info = get_layerwise_info(layer)
    return (
        info.can_load()
        and not info.load_numel
        and get_current_vllm_config().load_config.load_format != "dummy"
    )


def check_place(layer: Any) -> None:
    """Raises where the engine's settings or the model need vLLM's own kernel, whatever the weights are."""
    config, is_linear = get_current_vllm_config(), isinstance(layer, LinearBase)
    offload, kernels, parallel = config.offload_config, config.kernel_config, config.parallel_config
    package = get_model_architecture(config.model_config)[0].__module__.split(".")
    reasons = {
        "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "VLLM_RELOAD_MODE is direct": os.environ.get("VLLM_RELOAD_MODE") == "direct",
        "the model's own kernels read them": package[:2] == ["vllm", "models"]
        and package[2] not in _PLAIN_MODELS,
        "a back end was named": (kernels.linear_backend if is_linear else kernels.moe_backend) != "auto",
    }
    if is_linear:
        reasons["attention reads their weights"] = layer.prefix.endswith("kv_b_proj")
    else:
        reasons["LoRA needs vLLM's kernel for experts"] = config.lora_config is not None
        reasons["experts move between ranks"] = parallel.enable_eplb
        reasons["AITER runs them"] = layer.moe_config.rocm_aiter_fmoe_enabled
        reasons[f"{parallel.all2all_backend} dispatches their tokens"] = (
            layer.moe_config.moe_parallel_config.use_all2all_kernels
            and parallel.all2all_backend != "allgather_reducescatter"
        )
        nonlinearity_of(layer)
    for reason, holds in reasons.items():
        if holds:
            raise UnfitError(reason)


def format_of(layer: Any) -> Format:
    method = layer.quant_method
    method = layer.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method
    if (name := type(method).__name__).startswith("Unquantized"):
        raise UnfitError("they are not quantized")
    if name not in (*_EIGHT_BIT.split(), *_WEIGHT_ONLY.split()):
        raise UnfitError(f"narrowcast does not read {name}")
    if not getattr(method, "input_symmetric", True):
        raise UnfitError("their activations have zero points")
    settings = method.quant_config if "GPTQ" in name else getattr(method, "weight_quant", method)
    has_inputs = name != "ModelOptLinearMethod" or method.spec.activation is not None
    return Format(
        weight_only=name not in _EIGHT_BIT.split() or not has_inputs,
        awq="AWQ" in name,
        fp8_tokens="W4A8Fp8" in name or ("Mxfp4" in name and _asks_for_fp8_tokens(layer)),
        reordered=any(getattr(settings, each, False) for each in ("desc_act", "has_g_idx"))
        or getattr(settings, "actorder", None) == "group",
    )


def _asks_for_fp8_tokens(layer: Any) -> bool:
    """vLLM's own methods for MXFP4 take no notice of a compressed-tensors checkpoint's activations."""
    settings = get_current_vllm_config().quant_config
    if not hasattr(settings, "get_scheme_dict"):
        return False
    name = layer.prefix if isinstance(layer, LinearBase) else f"{layer.layer_name}.0.down_proj"
    inputs = (settings.get_scheme_dict(layer, name) or {}).get("input_activations")
    return inputs is not None and (inputs.type, inputs.num_bits, inputs.strategy) == ("float", 8, "token")


def nonlinearity_of(layer: Any) -> tuple[Any, bool, bool]:
    """Also whether the experts have a gate, and whether its rows alternate with those of up."""
    name = layer.activation.value
    if name == "swigluoai":
        return nc.SwiGLU(1.702, 7.0, 1.0), True, True
    numbers = layer.swiglu_alpha or 1.0, layer.swiglu_limit, layer.swiglu_beta or 0.0
    if name in ("silu", "swigluoai_uninterleave") and numbers != (1, None, 0):
        return nc.SwiGLU(*numbers), True, False
    if (plain := name.removesuffix("_no_mul")) not in ("silu", "gelu", "gelu_tanh", "relu2"):
        raise UnfitError(f"narrowcast lacks the activation {name}")
    return plain, plain == name, False


def sizes_of(layer: Any) -> tuple[list[int], int]:
    """This rank's rows of each weight that a linear layer joins, and its columns."""
    return layer.output_partition_sizes, getattr(layer, "input_size_per_partition", layer.input_size)


def expert_sizes_of(layer: Any) -> tuple[int, int]:
    """This rank's hidden and intermediate sizes, with any padding."""
    return layer.moe_config.hidden_dim, layer.moe_config.intermediate_size_per_partition


def routing_of(layer: Any) -> tuple[Any, bool]:
    """The expert map, and whether a slot's weight multiplies its expert's input."""
    return layer.expert_map, layer.apply_router_weight_on_input


def replace_method(layer: Any, method: Any) -> None:
    theirs, layer.quant_method = layer.quant_method, method
    # With these, the module before a layer quantizes its input for vLLM's kernel.
    for name in ("input_quant_key", "_input_quant_key"):
        vars(layer).pop(name, None)
    if isinstance(layer, RoutedExperts):
        # In a reload, the loader of experts goes by the method's name and attributes.
        borrowed = {
            "__getattr__": lambda _, name: getattr(theirs, name),
            "uses_weight_scale_2_pattern": theirs.uses_weight_scale_2_pattern,
            "is_monolithic": False,
        }
        method.__class__ = type(type(theirs).__name__, (type(method),), borrowed)
