"""Products by the vendor's library, through torch. csrc/library.cpp chooses which calls come here."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowcast._core.layouts import PACKED_FORMATS
from narrowcast._core.prepack import Prepacked
from narrowcast._core.quantized import Quantized, assembled
from narrowcast._core.scheme import Scheme, scheme_from_code

_library = torch.library.Library("narrowcast", "FRAGMENT")
_library.define(
    "by_vendor(Tensor? out, Tensor? a, Tensor? a_scale, Tensor? a_global_scale, int a_scheme, "
    "Tensor? w, Tensor? w_scale, Tensor? w_global_scale, int w_scheme, Tensor? bias, bool fast_accum) -> bool"
)
# The kinds of call that this torch, or a card, has refused.
_refused: set[tuple[Any, ...]] = set()


def wants_plain(activations: Scheme, weight: Quantized | Prepacked) -> bool:
    """Whether the library has kernels for this pair of MX or NVFP4 operands, which read plain weights."""
    if not (weight.device.type == "cuda" and _are_standard_blocks(activations, weight.scheme)):
        return False
    return torch.cuda.get_device_capability(weight.device) >= (10, 0)


def _are_standard_blocks(left: Scheme, right: Scheme) -> bool:
    kind = left.format, left.block, left.scale_format
    standard = ("e4m3", (1, 32), "e8m0"), ("e2m1", (1, 32), "e8m0"), ("e2m1", (1, 16), "e4m3")
    return (
        kind == (right.format, right.block, right.scale_format) and kind in standard and not torch.version.hip
    )


def _matmul(out: Tensor, x: Tensor, w: Tensor, bias: Tensor | None) -> None:
    """By default the library may add the parts of a split K in 16 bits."""
    settings = torch.backends.cuda.matmul
    name = f"allow_{'bf16' if x.dtype == torch.bfloat16 else 'fp16'}_reduced_precision_reduction"
    before = getattr(settings, name), getattr(settings, f"{name}_split_k"), settings.allow_fp16_accumulation
    setattr(settings, name, (False, before[1]))
    settings.allow_fp16_accumulation = False
    try:
        if bias is None:
            torch.mm(x, w.T, out=out)
        else:
            torch.addmm(bias, x, w.T, out=out)
    finally:
        setattr(settings, name, before[:2])
        settings.allow_fp16_accumulation = before[2]


def _by_rows(out: Tensor, a: Quantized, w: Quantized, bias: Tensor | None, fast_accum: bool) -> None:
    """Scales are for both tensors, or else for each row of both."""
    left, right = (each.scale.float().reshape(-1, 1) for each in (a, w))
    if left.numel() > 1 or right.numel() > 1:
        left, right = left.expand(len(out), 1).contiguous(), right.expand(len(w.data), 1).contiguous().T
    codes = a.data.flatten(0, -2) if a.data.dim() > 1 else a.data[None]
    torch._scaled_mm(codes, w.data.T, left, right, bias, None, out.dtype, fast_accum, out=out)


def _by_blocks(out: Tensor, a: Quantized, w: Quantized, bias: Tensor | None) -> None:
    """MXFP8, MXFP4 and NVFP4, with their scales in the tiles that Blackwell reads."""
    kinds = functional.ScalingType
    recipe = [kinds.BlockWise1x16, kinds.TensorWise] if a.scheme.two_level else [kinds.BlockWise1x32]
    swizzle = [functional.SwizzleType.SWIZZLE_32_4_4, functional.SwizzleType.NO_SWIZZLE][: len(recipe)]

    def parts(q: Quantized) -> tuple[Tensor, list[Tensor]]:
        codes = q.data.reshape(-1, q.data.shape[-1])
        scales = [q.with_layout("tiled_128x4").scale.flatten(), q.global_scale]
        return (
            codes.view(torch.float4_e2m1fn_x2) if q.scheme.format in PACKED_FORMATS else codes,
            [each for each in scales if each is not None],
        )

    (left, left_scales), (right, right_scales) = parts(a), parts(w)
    scales = left_scales, recipe, right_scales, recipe, swizzle, swizzle
    out.copy_(functional.scaled_mm(left, right.T, *scales, bias=bias, output_dtype=out.dtype))


def _scaled(out: Tensor, a: Quantized, w: Quantized, bias: Tensor | None, fast_accum: bool) -> bool:
    left, right = a.scheme, w.scheme
    if {left.format, right.format} & {"int8", "int4", "hif8"}:
        return False
    by_rows = left.block[1] == right.block[1] == -1 and not (left.two_level or right.two_level)
    if by_rows and "e2m1" not in (left.format, right.format):
        _by_rows(out, a, w, bias, fast_accum)
        return True
    if not _are_standard_blocks(left, right):
        return False
    _by_blocks(out, a, w, bias)
    return True


def multiply(out: Tensor, *arguments: Any) -> bool:
    """The arguments of `by_vendor`. Returns whether it has written `out`."""
    a, a_scale, a_global_scale, a_scheme, w, w_scale, w_global_scale, w_scheme, bias, fast_accum = arguments
    kind = out.device, out.dtype, a.dtype, w.dtype, w.shape, a_scheme, w_scheme, bias is None, fast_accum
    if kind in _refused:
        return False
    out = out.view(math.prod(out.shape[:-1]), -1)
    bias = None if bias is None else bias.flatten()
    try:
        with torch.autocast(out.device.type, enabled=False):
            if a.itemsize == 2:
                _matmul(out, a.reshape(len(out), -1), w, bias)
                return True
            if a_scale is None or w_scale is None:
                return False
            left, right = (
                assembled([data, scale, None, global_scale, None], scheme_from_code(code), out.dtype, False)
                for data, scale, global_scale, code in (
                    (a, a_scale, a_global_scale, a_scheme),
                    (w, w_scale, w_global_scale, w_scheme),
                )
            )
            return _scaled(out, left, right, bias, fast_accum)
    except torch.OutOfMemoryError:
        return False
    except (RuntimeError, ValueError):
        _refused.add(kind)
        return False


_library.impl("by_vendor", multiply, "CompositeExplicitAutograd")
