"""torch_npu's weight-only batched matmul, and the conversions that prepare its weights."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.checks import check_values, describe
from narrowcast._core.scheme import GROUP_SIZES
from narrowcast.compat import _npu_scales
from narrowcast.compat._keywords import also_spelt

hifloat8 = "hifloat8"
int4 = "int4"

# torch_npu's own constants are these numbers.
_NUMBERED_TYPES: dict[int, torch.dtype | str] = {
    285: int4,
    290: hifloat8,
    291: torch.float8_e5m2,
    292: torch.float8_e4m3fn,
}
_WEIGHT_FORMATS: dict[torch.dtype, Any] = {
    torch.int8: "int8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int32: "int4",
    torch.float32: "e2m1",
}
_SCALE_FORMATS: dict[torch.dtype, Any] = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.uint8: "e8m0",
}


def _named_type(dtype: Any) -> Any:
    return _NUMBERED_TYPES.get(dtype, dtype) if isinstance(dtype, int) else dtype


def _packed_int4(name: str, values: Tensor) -> Tensor:
    if ((values < -8) | (values > 7)).any():
        raise ValueError(f"{name} has values outside -8 to 7, which int4 cannot hold")
    return nc.cast(values.float(), "int4")


def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int = 0) -> Tensor:
    """Puts eight codes in each word, lowest bits first: int4 for an int32 weight, and e2m1 for a float32 one.

    The words have the weight's type. `inner_k_tiles` changes nothing.
    """
    if not isinstance(weight, Tensor) or weight.dtype not in (torch.int32, torch.float32):
        raise TypeError(f"weight is {describe(weight)}; it must be a torch.int32 or torch.float32 tensor")
    if weight.dim() == 0 or weight.shape[-1] % 8:
        raise ValueError(
            f"weight has shape {list(weight.shape)}; to pack int4, its last size must be a multiple of 8"
        )
    codes = nc.cast(weight, "e2m1") if weight.is_floating_point() else _packed_int4("weight", weight)
    return codes.view(weight.dtype)


@also_spelt({"input": "tensor", "self": "tensor"})
def npu_format_cast(tensor: Tensor, acl_format: Any = None, customize_dtype: Any = None) -> Tensor:
    """The tensor itself. nc.prepack is what reorders a weight here."""
    return tensor


@also_spelt({"input": "x", "self": "x"})
def npu_dtype_cast(
    x: Tensor, dtype: torch.dtype | str | int, input_dtype: torch.dtype | str | int | None = None
) -> Tensor:
    """hifloat8 and int4 are held as uint8 codes, with no scale. A cast to hifloat8 does not saturate.

    Args:
        input_dtype: what x holds, if that is not its own type.
    """
    dtype, input_dtype = _named_type(dtype), _named_type(input_dtype)
    if not isinstance(x, Tensor):
        raise TypeError(f"x is {describe(x)}; it must be a tensor")
    if input_dtype in (hifloat8, int4):
        format: Any = "hif8" if input_dtype == hifloat8 else "int4"
        x = nc.dequantize(nc.Quantized(x, 1.0, nc.Scheme(format, (-1, -1))))
    elif input_dtype not in (None, x.dtype):
        raise TypeError(f"input_dtype is {input_dtype!r}; it must be hifloat8, int4 or x's own, {x.dtype}")
    if isinstance(dtype, torch.dtype):
        return x.to(dtype)
    if dtype == int4:
        return _packed_int4("x", x)
    if dtype != hifloat8:
        raise TypeError(f"dtype is {dtype!r}; it must be a torch dtype, hifloat8 or int4")
    return nc.cast(x, "hif8", saturate=False)


def npu_trans_quant_param(scale: Tensor, offset: Tensor | None = None, round_mode: int = 0) -> Tensor:
    """Each scale's top 19 bits and its offset in one int64. `round_mode` 0 truncates, and 1 rounds."""
    check_values("scale", scale)
    if offset is not None:
        check_values("offset", offset)
        if 1 not in (scale.numel(), offset.numel()) and scale.numel() != offset.numel():
            raise ValueError(
                f"there are {scale.numel()} scales and {offset.numel()} offsets; make them agree"
            )
        offset = offset.reshape(scale.shape) if offset.numel() == scale.numel() else offset
    if round_mode not in (0, 1):
        raise ValueError(f"round_mode is {round_mode!r}; it must be 0 or 1")
    return _npu_scales.pack(scale, offset, round_mode == 1)


def _turned_nibbles(words: Tensor) -> Tensor:
    """[..., K, N/8] words to [..., N, ceil(K/2)] bytes."""
    pairs = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 0, 0, words.shape[-2] % 2)).mT
    even, odd = pairs[..., 0::2], pairs[..., 1::2]
    return torch.stack([even & 0xF | odd << 4, even >> 4 | odd & 0xF0], -2).flatten(-3, -2)


def _codes(weight: Any, weight_dtype: Any, x: Any) -> tuple[Tensor, Any, int]:
    """The codes as [..., N, K], their format, and K."""
    format = None
    if isinstance(weight, Tensor):
        if (weight.dtype, weight_dtype) == (torch.uint8, hifloat8):
            format = "hif8"
        elif weight_dtype in (None, weight.dtype) or (weight.dtype, weight_dtype) == (torch.int32, int4):
            format = _WEIGHT_FORMATS.get(weight.dtype)
    if format is None:
        raise TypeError(
            f"weight is {describe(weight)}, and weight_dtype is {weight_dtype!r}; it must be int8, FP8, "
            "what npu_convert_weight_to_int4pack returns, or uint8 with weight_dtype=hifloat8"
        )
    if weight.dim() < 2:
        raise ValueError(f"weight has shape {list(weight.shape)}; it must be [..., K, N]")
    k = weight.shape[-2]
    if weight.itemsize == 1:
        return weight.mT, format, k
    # A weight that was packed as [N, K] and then transposed has its words along K.
    if isinstance(x, Tensor) and k > 0 and x.shape[-1:] == (8 * k,):
        return (
            weight.mT.flatten().view(torch.uint8).view(*weight.shape[:-2], weight.shape[-1], 4 * k),
            format,
            8 * k,
        )
    return _turned_nibbles(weight), format, k


def _by_channel(name: str, tensor: Tensor, k: int, n: int, size: int, block: int) -> Tensor:
    """One for each `size` rows of the weight, as [N, ceil(K / block)]."""
    groups = -(-k // size) if size else 1
    if tensor.numel() != 1 and tensor.shape not in ((n,), (1, n), (groups, n)):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; with this weight and antiquant_group_size it must be "
            f"[1], [{n}] or [{groups}, {n}]"
        )
    tensor = (tensor.reshape(1) if tensor.numel() == 1 else tensor).expand(groups, n)
    return (tensor if size == block else tensor.repeat_interleave(size // block, 0)[: -(-k // block)]).T


def _holds(value: Any, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype == dtype


def _weight(
    x: Tensor, weight: Tensor, weight_dtype: Any, scale: Tensor, offset: Tensor | None, size: int
) -> nc.Quantized:
    codes, format, k = _codes(weight, _named_type(weight_dtype), x)
    if size < 0 or (0 < size < k and size != 16 and size % 32):
        raise ValueError(f"antiquant_group_size is {size}; it must be 0, 16 or a multiple of 32")
    size = size if size < k else 0
    # A group that no kernel takes is cut into the largest ones that divide it.
    block = math.gcd(size, max(GROUP_SIZES)) if size else 0
    n = codes.shape[-2]

    if _holds(scale, torch.int64):
        scale = _npu_scales.unpack(scale)[0]
    elif _holds(scale, torch.float8_e8m0fnu):
        scale = scale.view(torch.uint8)
    elif not _holds(scale, torch.uint8):
        check_values("antiquant_scale", scale)
    if offset is not None:
        offset = offset.float() if _holds(offset, torch.int32) else offset
        check_values("antiquant_offset", offset)
        offset = _by_channel("antiquant_offset", offset, k, n, size, block)
    pow2: Any = "up" if scale.dtype == torch.uint8 else None
    scheme = nc.Scheme(format, (1, block or -1), _SCALE_FORMATS[scale.dtype], pow2, "column_major")
    scale = _by_channel("antiquant_scale", scale, k, n, size, block)
    return nc.Quantized(codes, scale, scheme, offset=offset, columns=k)


def _in_either_order(matmul: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The original has inner_precise as its ninth argument, before weight_dtype."""

    @functools.wraps(matmul)
    def call(*arguments: Any, **keywords: Any) -> Tensor:
        if len(arguments) > 8 and isinstance(_named_type(arguments[8]), int):
            return matmul(*arguments[:8], *arguments[9:], inner_precise=arguments[8], **keywords)
        return matmul(*arguments, **keywords)

    return call


@_in_either_order
def npu_weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    weight_dtype: torch.dtype | str | int | None = None,
    *,
    inner_precise: int = 0,
) -> Tensor:
    """x @ ((weight + offset) * scale) + bias, or the int8 of that * quant_scale + quant_offset.

    `inner_precise` only permits a less precise result, so it changes nothing.
    """
    if inner_precise not in (0, 1):
        raise ValueError(f"inner_precise is {inner_precise!r}; it must be 0 or 1")
    w = _weight(x, weight, weight_dtype, antiquant_scale, antiquant_offset, antiquant_group_size)
    bias, quant_scale, quant_offset = (
        each.flatten() if isinstance(each, Tensor) else each for each in (bias, quant_scale, quant_offset)
    )
    if quant_scale is None:
        if quant_offset is not None:
            raise ValueError("quant_offset was given without quant_scale; pass both, or neither")
        return nc.linear(x, w, bias)
    if _holds(quant_scale, torch.int64):
        # These hold the offset too, so quant_offset must not be added again.
        quant_scale, quant_offset = _npu_scales.unpack(quant_scale)
    check_values("quant_scale", quant_scale)
    return nc.linear(
        x, w, bias, out_dtype=torch.int8, out_scale=1 / quant_scale.float(), out_offset=quant_offset
    )
