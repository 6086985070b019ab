"""The int64 in which torch_npu keeps a scale and an offset.

Bits 13 to 31 are those of the float32 scale, bits 37 to 45 are a signed offset, and bit 46 is set.
"""

import torch
from torch import Tensor

_SCALE_BITS = 0xFFFFE000
_OFFSET_SHIFT = 37


def pack(scale: Tensor, offset: Tensor | None, to_nearest: bool) -> Tensor:
    bits = scale.float().view(torch.int32).long()
    if to_nearest:
        bits = bits + 0xFFF + (bits >> 13 & 1)
    words = bits & _SCALE_BITS | 1 << 46
    if offset is None:
        return words
    return words | (offset.round().clamp(-256, 255).long() & 0x1FF) << _OFFSET_SHIFT


def unpack(words: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the offset, as float32."""
    offset = (words >> _OFFSET_SHIFT & 0x1FF ^ 0x100) - 0x100
    return (words << 32 >> 32).int().view(torch.float32), offset.float()
