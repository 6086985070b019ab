"""TensorRT-LLM's FP4 and FP8 quantizers, on any GPU and on the CPU.

Block scales are flat bytes, in the tiled_128x4 layout unless said otherwise. A quantizer's global scale is
G = 448 * 6 / amax, the reciprocal of narrowcast's.
"""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.checks import as_tensor, check_values, describe
from narrowcast._core.layouts import scale_layout
from narrowcast.compat._keywords import also_spelt

_SCALE_FORMATS: dict[torch.dtype, Any] = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}
_original_keywords = also_spelt(
    {
        "input": "x",
        "floatTensor": "x",
        "valueE2M1": "packed",
        "scaleFP8SF": "scales",
        "globalScale": "global_scale",
        "sfVecSize": "sf_vec_size",
        "sfType": "ufp8_type",
        "sfUseUE8M0": "sf_use_ue8m0",
        "isSfSwizzledLayout": "is_sf_swizzled_layout",
    }
)


def _fp4(sf_vec_size: int, e8m0: bool, swizzled: bool = True, **fields: Any) -> nc.Scheme:
    layout: Any = "tiled_128x4" if swizzled else "row_major"
    return nc.Scheme("e2m1", (1, sf_vec_size), "e8m0" if e8m0 else "e4m3", scale_layout=layout, **fields)


def _is_e8m0(ufp8_type: int) -> bool:
    if ufp8_type not in (0, 1):
        raise ValueError(f"ufp8_type is {ufp8_type!r}; it must be 0 for E8M0 scales, or 1 for e4m3")
    return ufp8_type == 0


def _bytes(q: nc.Quantized) -> tuple[Tensor, Tensor]:
    return q.data, q.scale.view(torch.uint8).reshape(-1)


def _as_bytes(name: str, tensor: Any) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.itemsize != 1 or tensor.dim() == 0:
        raise TypeError(f"{name} is {describe(tensor)}; it must be a uint8 or int8 tensor with a dimension")
    return tensor.view(torch.uint8)


@_original_keywords
def float_to_e2m1_and_ufp8sf_scale(
    x: Tensor, sf_vec_size: int, ufp8_type: int = 1, is_sf_swizzled_layout: bool | None = True
) -> tuple[Tensor, Tensor, Tensor]:
    """Packed codes, power-of-two scale bytes, and the float32 values that they mean.

    With e4m3 scales this waits for the device, to refuse an amax that they cannot reach.
    """
    e8m0 = _is_e8m0(ufp8_type)
    if not e8m0 and (largest := nc.amax(x).item()) >= 1024:
        raise ValueError(f"x reaches {largest}; e4m3 scales need it under 1024, so use ufp8_type=0")
    swizzled = is_sf_swizzled_layout is None or is_sf_swizzled_layout
    q = nc.quantize(
        x, _fp4(sf_vec_size, e8m0, swizzled, pow2="floor", min_scale=2.0**-126 if e8m0 else 2.0**-6)
    )
    return *_bytes(q), nc.dequantize(q)


@_original_keywords
def e2m1_and_ufp8sf_scale_to_float_v2(
    packed: Tensor,
    scales: Tensor,
    global_scale: Tensor | float | None,
    sf_vec_size: int,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
) -> Tensor:
    """The float32 values of packed codes, times `global_scale`."""
    packed, scales = _as_bytes("packed", packed), _as_bytes("scales", scales)
    e8m0 = _is_e8m0(ufp8_type)
    scheme = _fp4(sf_vec_size, e8m0, is_sf_swizzled_layout, pow2="floor" if e8m0 else None)
    values_shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    shape = scale_layout(values_shape, scheme).shape
    needed = torch.Size(shape).numel()
    # The original's encoder pads even row-major scales to the size of tiled ones.
    padded = torch.Size(
        scale_layout(values_shape, nc.scheme(scheme, scale_layout="tiled_128x4")).shape
    ).numel()
    if scales.numel() not in (needed, padded):
        raise ValueError(
            f"scales has {scales.numel()} bytes; codes of shape {list(packed.shape)} need {needed}"
        )
    scales = scales.flatten()[:needed]
    if e8m0:
        values = nc.dequantize(nc.Quantized(packed, scales.reshape(shape), scheme))
        return values if global_scale is None else values.mul_(global_scale)
    return nc.dequantize(
        nc.Quantized(
            packed, scales.reshape(shape), scheme, global_scale=1.0 if global_scale is None else global_scale
        )
    )


@_original_keywords
def e2m1_and_ufp8sf_scale_to_float(
    packed: Tensor, scales: Tensor, sf_vec_size: int, ufp8_type: int = 1
) -> Tensor:
    """Inverts `float_to_e2m1_and_ufp8sf_scale`. Unlike the original, it keeps an e4m3 scale's mantissa."""
    return e2m1_and_ufp8sf_scale_to_float_v2(packed, scales, None, sf_vec_size, ufp8_type)


@_original_keywords
def quantize_e4m3_per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 codes, and their scale in the type and rank of x."""
    check_values("x", x)
    q = nc.quantize(
        x, nc.scheme("fp8_tensor", scale_format=_SCALE_FORMATS[x.dtype], min_scale=1 / (448 * 512))
    )
    return q.data, q.scale.reshape([1] * x.dim())


@_original_keywords
def fp4_quantize(
    x: Tensor,
    global_scale: Tensor | float | None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
) -> tuple[Tensor, Tensor]:
    """Packed codes and scale bytes. An e4m3 `x` means x * 6 / G; E8M0 scales take no other part of G."""
    fp8 = x.dtype == torch.float8_e4m3fn
    scheme = _fp4(sf_vec_size, sf_use_ue8m0, is_sf_swizzled_layout, pow2="up" if sf_use_ue8m0 else None)
    if sf_use_ue8m0 and not fp8:
        return _bytes(nc.quantize(x, scheme))
    if global_scale is None:
        raise ValueError(
            "global_scale is None; it must be 448 * 6 / amax, unless scales are E8M0 and x is not FP8"
        )
    ours = as_tensor("global_scale", global_scale, (torch.float32,), x).reciprocal()
    source = nc.Quantized(x, 6 * ours, "fp8_tensor") if fp8 else x
    return _bytes(nc.quantize(source, scheme, global_scale=None if sf_use_ue8m0 else ours))


@_original_keywords
def quantize_to_fp4_tensor(x: Tensor, sf_scale: Tensor | float) -> tuple[Tensor, Tensor]:
    """`fp4_quantize` with its defaults."""
    return fp4_quantize(x, sf_scale)


def _decode_as_the_operator(
    packed: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    sf_vec_size: int,
    ufp8_type: int = 1,
    swizzled: bool = True,
) -> Tensor:
    """Its callers pass 1 / G beside E8M0 scales too, though G never entered those."""
    multiplier = None if _is_e8m0(ufp8_type) else global_scale
    return e2m1_and_ufp8sf_scale_to_float_v2(packed, scales, multiplier, sf_vec_size, ufp8_type, swizzled)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "tensorrt_llm::float_to_e2m1_and_ufp8sf_scale(Tensor floatTensor, int sfVecSize, int sfType=1, "
    "bool? isSfSwizzledLayout=None) -> (Tensor, Tensor, Tensor)": float_to_e2m1_and_ufp8sf_scale,
    "tensorrt_llm::e2m1_and_ufp8sf_scale_to_float(Tensor valueE2M1, Tensor scaleFP8SF, int sfVecSize, "
    "int sfType=1) -> Tensor": e2m1_and_ufp8sf_scale_to_float,
    "tensorrt_llm::e2m1_and_ufp8sf_scale_to_float_v2(Tensor valueE2M1, Tensor scaleFP8SF, "
    "Tensor? globalScale, int sfVecSize, int sfType=1, bool isSfSwizzledLayout=True) "
    "-> Tensor": _decode_as_the_operator,
    "tensorrt_llm::quantize_e4m3_per_tensor(Tensor input) -> (Tensor, Tensor)": quantize_e4m3_per_tensor,
    "trtllm::fp4_quantize(Tensor input, Tensor? globalScale, int sfVecSize=16, bool sfUseUE8M0=False, "
    "bool isSfSwizzledLayout=True) -> (Tensor, Tensor)": fp4_quantize,
}


def _define_operators() -> None:
    # Loading a library that defines one of these names a second time would end the process.
    if any(
        name in sys.modules or importlib.util.find_spec(name) for name in ("tensorrt_llm", "trtllm_kernel")
    ):
        return
    for schema, function in _OPERATORS.items():
        name, bracket, rest = schema.partition("(")
        namespace, _, operator = name.partition("::")
        if not hasattr(getattr(torch.ops, namespace), operator):
            torch.library.define(name, bracket + rest)
            torch.library.impl(name, "CompositeImplicitAutograd", function)


_define_operators()
