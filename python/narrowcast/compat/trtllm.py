"""TensorRT-LLM's FP4 and FP8 quantizers, on any GPU and on the CPU.

Block scales are flat bytes, in the tiled_128x4 layout unless said otherwise. A quantizer's global scale is
G = 448 * 6 / amax, the reciprocal of narrowcast's.
"""

from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._checks import as_tensor, check_values
from narrowcast._layout import scale_layout

_SCALE_FORMATS: dict[torch.dtype, Any] = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}


def _fp4(sf_vec_size: int, e8m0: bool, swizzled: bool = True, **fields: Any) -> nc.Scheme:
    layout: Any = "tiled_128x4" if swizzled else "row_major"
    return nc.Scheme("e2m1", (1, sf_vec_size), "e8m0" if e8m0 else "e4m3", scale_layout=layout, **fields)


def _is_e8m0(ufp8_type: int) -> bool:
    if ufp8_type not in (0, 1):
        raise ValueError(f"ufp8_type is {ufp8_type!r}; it must be 0 for E8M0 scales, or 1 for e4m3")
    return ufp8_type == 0


def _bytes(q: nc.Quantized) -> tuple[Tensor, Tensor]:
    return q.data, q.scale.view(torch.uint8).reshape(-1)


def float_to_e2m1_and_ufp8sf_scale(
    x: Tensor, sf_vec_size: int, ufp8_type: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Packed codes, power-of-two scale bytes, and the float32 values that they mean.

    With e4m3 scales this waits for the device, to refuse an amax that they cannot reach.
    """
    e8m0 = _is_e8m0(ufp8_type)
    if not e8m0 and (largest := nc.amax(x).item()) >= 1024:
        raise ValueError(f"x reaches {largest}; e4m3 scales need it under 1024, so use ufp8_type=0")
    q = nc.quantize(x, _fp4(sf_vec_size, e8m0, pow2="floor", min_scale=2.0**-126 if e8m0 else 2.0**-6))
    return *_bytes(q), nc.dequantize(q)


def e2m1_and_ufp8sf_scale_to_float_v2(
    packed: Tensor,
    scales: Tensor,
    global_scale: Tensor | float | None,
    sf_vec_size: int,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
) -> Tensor:
    """The float32 values of packed codes. `global_scale` multiplies e4m3 scales; E8M0 scales have none."""
    e8m0 = _is_e8m0(ufp8_type)
    scheme = _fp4(sf_vec_size, e8m0, is_sf_swizzled_layout, pow2="floor" if e8m0 else None)
    shape = scale_layout((*packed.shape[:-1], 2 * packed.shape[-1]), scheme).shape
    if scales.numel() != (needed := torch.Size(shape).numel()):
        raise ValueError(
            f"scales has {scales.numel()} bytes; codes of shape {list(packed.shape)} need {needed}"
        )
    if e8m0:
        values = nc.dequantize(nc.Quantized(packed, scales.reshape(shape), scheme))
        return values if global_scale is None else values.mul_(global_scale)
    return nc.dequantize(
        nc.Quantized(
            packed, scales.reshape(shape), scheme, global_scale=1.0 if global_scale is None else global_scale
        )
    )


def e2m1_and_ufp8sf_scale_to_float(
    packed: Tensor, scales: Tensor, sf_vec_size: int, ufp8_type: int = 1
) -> Tensor:
    """Inverts `float_to_e2m1_and_ufp8sf_scale`. Unlike the original, it keeps an e4m3 scale's mantissa."""
    return e2m1_and_ufp8sf_scale_to_float_v2(packed, scales, None, sf_vec_size, ufp8_type)


def quantize_e4m3_per_tensor(x: Tensor) -> tuple[Tensor, Tensor]:
    """e4m3 codes, and their scale in the type and rank of x."""
    check_values("x", x)
    q = nc.quantize(
        x, nc.scheme("fp8_tensor", scale_format=_SCALE_FORMATS[x.dtype], min_scale=1 / (448 * 512))
    )
    return q.data, q.scale.reshape([1] * x.dim())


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


def quantize_to_fp4_tensor(x: Tensor, sf_scale: Tensor | float) -> tuple[Tensor, Tensor]:
    """`fp4_quantize` with its defaults."""
    return fp4_quantize(x, sf_scale)
