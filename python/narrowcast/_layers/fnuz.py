"""gfx942 multiplies only e4m3fnuz. There a layer holds its e4m3 weight so, and quantizes its input so.

A code means half as much in that format, so each scale is doubled. All else, state dicts too, sees e4m3.
"""

import dataclasses
from typing import cast

import torch
from torch import Tensor

from narrowcast._core.pairs import multiplies_codes
from narrowcast._core.quantized import Quantized, assembled
from narrowcast._core.scheme import Scheme
from narrowcast._functions import quantize

_E4M3_MAX = 448.0


def suits(weight: Quantized, activations: Scheme | None) -> bool:
    """A scale of 8 bits, or in fp16, might not survive doubling."""
    schemes = [weight.scheme, activations]
    return (
        all(each and each.format == "e4m3" and each.scale_format in ("fp32", "bf16") for each in schemes)
        and multiplies_codes(cast(Scheme, activations), weight.scheme)
        and not weight.data.is_meta
        and quantize.native_fp8(weight.device) == "e4m3fnuz"
    )


def holds(codes: Tensor | None, of: Scheme) -> bool:
    return codes is not None and codes.dtype == torch.float8_e4m3fnuz and of.format == "e4m3"


def scheme_for(of: Scheme) -> Scheme:
    """The scheme that gives the values that `of` does."""
    min_scale = of.min_scale and 2 * of.min_scale
    return dataclasses.replace(
        of, format="e4m3fnuz", code_max=max((of.code_max or _E4M3_MAX) / 2, 2), min_scale=min_scale
    )


def scale_for(static_scale: Tensor | None) -> Tensor | None:
    return None if static_scale is None else 2 * static_scale


def restored(weight: Quantized, of: Scheme) -> Quantized:
    """Undoes `to_fnuz`, but for the signs of zeros and NaNs."""
    codes = weight.data.view(torch.uint8)
    codes = codes.masked_fill(codes == 0x80, 0x7F).view(torch.float8_e4m3fn)
    return assembled([codes, weight.scale / 2, None, None, None], of, weight.dtype, False)
