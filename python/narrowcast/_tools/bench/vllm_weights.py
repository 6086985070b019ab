"""Our codes and scales in the forms that vLLM 0.36's kernels and Humming 0.1.22 take."""

import importlib
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc

_MARLIN_TYPES = {"int4": "uint4b8", "int8": "uint8b128", "e2m1": "float4_e2m1f"}
_HUMMING_TYPES = {"int4": "uint4", "e2m1": "float4e2m1", "e4m3": "float8e4m3", "e8m0": "float8e8m0"}


def vllm(name: str) -> Any:
    return importlib.import_module(f"vllm.{name}")


def utilities(name: str) -> Any:
    return vllm(f"model_executor.layers.quantization.utils.{name}")


def words(q: nc.Quantized) -> Tensor:
    """The codes in int32 words. Peers store an integer plus half of its range."""
    flip = {"int4": 0x88, "int8": 0x80}.get(q.scheme.format, 0)
    return (q.data.view(torch.uint8) ^ flip).view(torch.int32)


def marlin_type(of: nc.Scheme) -> Any:
    return getattr(vllm("scalar_type").scalar_types, _MARLIN_TYPES[of.format])


def for_marlin(q: nc.Quantized) -> list[Tensor]:
    """Codes, scales and any global scale."""
    (n, k), fp4 = q.shape, utilities("marlin_utils_fp4")
    codes = vllm("_custom_ops").gptq_marlin_repack(
        words(q).T.contiguous(), k, n, marlin_type(q.scheme).size_bits
    )
    scales = utilities("marlin_utils").marlin_permute_scales(q.scale.bfloat16().T, k, n, q.scheme.block[1])
    if q.global_scale is None:
        return [codes, fp4.mxfp4_marlin_process_scales(scales) if q.scheme.format == "e2m1" else scales]
    scales, factor = fp4.nvfp4_marlin_process_scales(scales)
    return [codes, scales, fp4.nvfp4_marlin_process_global_scale(q.global_scale, torch.bfloat16) / factor]


def humming_schemas(a: nc.Scheme | None, w: nc.Scheme) -> tuple[Any, Any]:
    """For the activations and for the weights."""
    schemas, (rows, columns) = importlib.import_module("humming.schema"), w.block
    weights = {"b_dtype": _HUMMING_TYPES[w.format], "weight_scale_group_size": columns}
    if w.scale_format in _HUMMING_TYPES:
        weights["bs_dtype"] = _HUMMING_TYPES[w.scale_format]
    if rows > 1:
        weights["weight_scale_group_size_n"] = rows
    if w.two_level:
        weights["weight_scale_2_type"] = "tensor"
    inputs = a and {"a_dtype": _HUMMING_TYPES[a.format], "input_scale_group_size": max(a.block[1], 0)}
    return schemas.HummingInputSchema(**inputs or {}), schemas.HummingWeightSchema(**weights)
