"""The weights that a vLLM layer's parameters mean. These have the names and layouts of checkpoints."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import narrowcast as nc

_TILE = 128
_SCALES = ("weight_scale", "weight_scale_inv", "scales")
_KNOWN = {
    *("weight", "weight_packed", "qweight", "bias", "weight_shape", *_SCALES, "weight_zero_point", "qzeros"),
    *("weight_scale_2", "weight_global_scale", "input_scale", "input_global_scale"),
    *("g_idx", "weight_g_idx", "g_idx_sort_indices"),
    "weight_chan_scale",  # vLLM fills it only after loading
}


class UnfitError(ValueError):
    """A layer stays with vLLM. The message says why, of any number of such layers."""


class Format(NamedTuple):
    """What the parameters alone do not show."""

    weight_only: bool
    awq: bool
    fp8_tokens: bool  # 4-bit weights multiply FP8 activations
    reordered: bool


@dataclasses.dataclass
class Joined:
    """The [..., N, K] weights of several projections, such as q, k and v, one above the other."""

    scheme: nc.Scheme
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None = None
    global_scales: Tensor | None = None  # [..., projections]
    order: Tensor | None = None
    activations: str | None = None
    input_scale: Tensor | None = None

    def rows(self, rows: slice, projection: int, dtype: torch.dtype) -> nc.Quantized:
        tall = self.scheme.block[0]
        if tall > 1 and (rows.step or rows.start % tall):
            raise UnfitError("their joined weights share blocks")
        grid = slice(rows.start // tall, -(-rows.stop // tall), rows.step)
        return nc.Quantized(
            self.codes[..., rows, :],
            self.scale[..., grid, :],
            self.scheme,
            zero_point=None if self.zero_point is None else self.zero_point[..., grid, :],
            global_scale=None
            if self.global_scales is None
            else self.global_scales[..., projection].reshape(-1),
            dtype=dtype,
        )


def read(parameters: dict[str, Tensor], format: Format, rows: Sequence[slice], k: int) -> Joined:
    """`rows` are those of each projection. The result shares the parameters' memory where it can."""
    if unknown := parameters.keys() - _KNOWN:
        raise UnfitError(f"narrowcast does not apply their {min(unknown)}")
    # GPTQ's tensors are transposed in the files, and vLLM transposes some of experts as it loads them.
    flipped = "qweight" in parameters
    tensors = {
        name: each.data.mT if each.dim() > 1 and getattr(each, "is_transposed", flipped) else each.data
        for name, each in parameters.items()
    }
    codes = next(tensors[name] for name in ("weight", "weight_packed", "qweight") if name in tensors)
    scale = next(tensors[name] for name in _SCALES if name in tensors)
    if codes.dtype == torch.int32:
        result = _integers(codes, scale, tensors, format, k)
    elif codes.dtype == torch.uint8 or (scale.dtype == torch.uint8 and scale.shape[-1] * 32 == k):
        result = _small_floats(codes, scale, tensors)
    else:
        return _eight_bits(codes, scale, tensors, format, rows)
    result.activations = "fp8_token" if format.fp8_tokens else None
    return result


def _for_each_projection(scale: Tensor, codes: Tensor) -> Tensor:
    """Where the files hold projections joined, vLLM fills one entry and leaves the others negative."""
    scale = scale.float().reshape(*codes.shape[:-2], -1)
    return scale.where(scale >= 0, scale.amax(-1, keepdim=True))


def _eight_bits(
    codes: Tensor, scale: Tensor, tensors: dict[str, Tensor], format: Format, rows: Sequence[slice]
) -> Joined:
    *experts, n, _ = codes.shape
    kind = "int8" if codes.dtype == torch.int8 else "fp8"
    weights = activations = f"{kind}_token"
    scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
    if scale.shape in ((*experts, n), (*experts, n, 1)):
        scale = scale.reshape(*experts, n, 1)
    elif scale.dim() < codes.dim():
        # A scale for each row keeps every projection's own, where vLLM would round the codes again.
        own, scale = _for_each_projection(scale, codes), scale.new_empty(*experts, n, 1)
        for index, each in enumerate(rows):
            scale[..., each, 0] = own[..., index, None]
    elif kind == "fp8" and scale.numel() == codes[..., ::_TILE, ::_TILE].numel():
        scale = scale.reshape(codes[..., ::_TILE, ::_TILE].shape)
        weights, activations = "fp8_block128", "fp8_group128"
    else:
        raise UnfitError("their blocks are not 128 by 128")
    result = Joined(nc.scheme(weights), codes, scale, activations=None if format.weight_only else activations)
    if "input_scale" in tensors and not format.weight_only:
        result.activations, result.input_scale = f"{kind}_tensor", tensors["input_scale"].max().float()
    return result


def _small_floats(codes: Tensor, scale: Tensor, tensors: dict[str, Tensor]) -> Joined:
    if scale.dtype == torch.uint8:
        return Joined(nc.scheme("mxfp4" if codes.dtype == torch.uint8 else "mxfp8"), codes, scale)
    # ModelOpt's global scale multiplies, and that of compressed-tensors divides.
    each = tensors["weight_scale_2"] if "weight_scale_2" in tensors else 1 / tensors["weight_global_scale"]
    return Joined(nc.scheme("nvfp4"), codes, scale, global_scales=_for_each_projection(each, codes))


def _fields(words: Tensor, bits: int, *, awq: bool = False) -> Tensor:
    """One uint8 for each unsigned field. An AWQ word holds its even fields before its odd ones."""
    fields = words.contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], -1).flatten(-2)
    return torch.unflatten(fields, -1, (-1, 2, 4)).mT.flatten(-3) if awq else fields


def _integers(words: Tensor, scale: Tensor, tensors: dict[str, Tensor], format: Format, k: int) -> Joined:
    bits, groups = 4 if format.awq else 32 * words.shape[-1] / k, scale.shape[-1]
    if bits not in (4, 8) or k % groups:
        raise UnfitError("their codes have neither 4 nor 8 bits, or their groups are partial")
    bits = int(bits)
    order = _order(tensors, groups, k) if format.reordered else None
    if format.awq or order is not None:
        fields = _fields(words.mT, 4, awq=True).mT if format.awq else _fields(words, bits)[..., order]
        data = fields[..., ::2] | fields[..., 1::2] << 4 if bits == 4 else fields
    else:
        data = words.contiguous().view(torch.uint8)
    # vLLM takes GPTQ's weights only where they are symmetric, so their qzeros say nothing.
    zeros = tensors.get("qzeros" if format.awq else "weight_zero_point")
    if zeros is not None:
        zeros = _fields(zeros.mT, bits, awq=format.awq).mT.int() - 2 ** (bits - 1)
    # Flipping the top bit of an unsigned field gives the signed code.
    codes = (data ^ 0x88 if bits == 4 else (data ^ 0x80).view(torch.int8)).contiguous()
    words_for: dict[Any, Any] = {4: "int4", 8: "int8", torch.bfloat16: "bf16", torch.float16: "fp16"}
    block = 1, -1 if groups == 1 else k // groups
    of = nc.Scheme(words_for[bits], block, words_for.get(scale.dtype, "fp32"), zero_point=zeros is not None)
    return Joined(of, codes, scale, zeros, order=order)


def _order(tensors: dict[str, Tensor], groups: int, k: int) -> Tensor:
    """The order of columns that puts each group's together."""
    indices = tensors.get("g_idx", tensors.get("weight_g_idx"))
    if indices is not None and indices.dim() == 1:
        in_order, order = indices.sort(stable=True)
        if torch.equal(in_order.long(), torch.arange(k, device=order.device) // (k // groups)):
            return order
    raise UnfitError("their columns are reordered across ranks or experts")
