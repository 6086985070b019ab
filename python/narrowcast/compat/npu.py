"""torch_npu's weight-only batched matmul, and the conversions that prepare its weights."""

from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._checks import check_values, describe
from narrowcast._scheme import GROUP_SIZES

hifloat8 = "hifloat8"

_GROUPS = tuple(sorted(GROUP_SIZES))
_SCALE_FORMATS: dict[torch.dtype, Any] = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}


def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """Puts eight values from -8 to 7 in each int32, lowest bits first. `inner_k_tiles` changes nothing."""
    if not isinstance(weight, Tensor) or weight.dtype != torch.int32:
        raise TypeError(f"weight is {describe(weight)}; it must be a torch.int32 tensor")
    if weight.dim() == 0 or weight.shape[-1] % 8:
        raise ValueError(
            f"weight has shape {list(weight.shape)}; to pack int4, its last size must be a multiple of 8"
        )
    if ((weight < -8) | (weight > 7)).any():
        raise ValueError("weight has values outside -8 to 7, which int4 cannot hold")
    nibbles = (weight & 0xF).to(torch.uint8)
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)


def npu_format_cast(tensor: Tensor, acl_format: Any = None) -> Tensor:
    """The tensor itself. nc.prepack is what reorders a weight here."""
    return tensor


def npu_dtype_cast(x: Tensor, dtype: torch.dtype | str) -> Tensor:
    """To hifloat8 this gives uint8 codes, with no scale and no saturation."""
    if isinstance(dtype, torch.dtype):
        return x.to(dtype)
    if dtype != hifloat8:
        raise TypeError(f"dtype is {dtype!r}; it must be a torch dtype, or hifloat8")
    return nc.cast(x, "hif8", saturate=False)


def _turned_int4(words: Tensor) -> Tensor:
    """[..., K, N/8] words to [..., N, ceil(K/2)] bytes."""
    pairs = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 0, 0, words.shape[-2] % 2)).mT
    even, odd = pairs[..., 0::2], pairs[..., 1::2]
    return torch.stack([even & 0xF | odd << 4, even >> 4 | odd & 0xF0], -2).flatten(-3, -2)


def _codes(weight: Any, weight_dtype: Any) -> tuple[Tensor, Any]:
    kinds = {(torch.int8, False): "int8", (torch.int32, False): "int4", (torch.uint8, True): "hif8"}
    format = kinds.get((weight.dtype, weight_dtype == hifloat8)) if isinstance(weight, Tensor) else None
    if format is None or weight_dtype not in (None, hifloat8, weight.dtype):
        raise TypeError(
            f"weight is {describe(weight)}, and weight_dtype is {weight_dtype!r}; it must be int8, "
            "int32 that holds eight int4, or uint8 with weight_dtype=hifloat8"
        )
    if weight.dim() < 2:
        raise ValueError(f"weight has shape {list(weight.shape)}; it must be [..., K, N]")
    return _turned_int4(weight) if format == "int4" else weight.mT, format


def _by_channel(name: str, tensor: Tensor, groups: int, n: int) -> Tensor:
    check_values(name, tensor)
    if tensor.numel() != 1 and tensor.shape not in ((n,), (1, n), (groups, n)):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; with this weight and antiquant_group_size it must be "
            f"[1], [{n}] or [{groups}, {n}]"
        )
    return (tensor.reshape(1) if tensor.numel() == 1 else tensor).expand(groups, n).T


def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    weight_dtype: torch.dtype | str | None = None,
) -> Tensor:
    """x @ ((weight + offset) * scale) + bias, or the int8 of that * quant_scale + quant_offset."""
    codes, format = _codes(weight, weight_dtype)
    k, n, size = weight.shape[-2], codes.shape[-2], antiquant_group_size
    if size < 0 or (0 < size < k and size not in _GROUPS):
        raise ValueError(
            f"antiquant_group_size is {size}; it must be 0 or one of {', '.join(map(str, _GROUPS))}"
        )
    groups = -(-k // size) if 0 < size < k else 1
    scale = _by_channel("antiquant_scale", antiquant_scale, groups, n)
    offset = (
        None if antiquant_offset is None else _by_channel("antiquant_offset", antiquant_offset, groups, n)
    )
    block = (1, size if groups > 1 else -1)
    scheme = nc.Scheme(format, block, _SCALE_FORMATS[scale.dtype], scale_layout="column_major")
    w = nc.Quantized(codes, scale, scheme, offset=offset, columns=k)
    bias, quant_scale, quant_offset = (
        each.flatten() if isinstance(each, Tensor) else each for each in (bias, quant_scale, quant_offset)
    )
    if quant_scale is None:
        if quant_offset is not None:
            raise ValueError("quant_offset was given without quant_scale; pass both, or neither")
        return nc.linear(x, w, bias)
    check_values("quant_scale", quant_scale)
    return nc.linear(
        x, w, bias, out_dtype=torch.int8, out_scale=1 / quant_scale.float(), out_offset=quant_offset
    )
