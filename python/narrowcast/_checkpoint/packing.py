"""Integer codes in the int32 words of other libraries, where they are unsigned: code + 2^(bits - 1)."""

import torch
from torch import Tensor

INTEGER_FORMATS = {4: "int4", 8: "int8"}
_SIGN_BITS = {4: 0x88, 8: 0x80}


def codes_of_words(words: Tensor, bits: int, columns: int) -> Tensor:
    """Our codes, from words that run along the last dimension with the low bits first."""
    data = words.contiguous().view(torch.uint8)[..., : (columns * bits + 7) // 8] ^ _SIGN_BITS[bits]
    return data if bits == 4 else data.view(torch.int8)


def words_of_codes(data: Tensor, bits: int) -> Tensor:
    """The inverse. The last word of a row is filled with zeros."""
    flipped = data.view(torch.uint8) ^ _SIGN_BITS[bits]
    if spare := -flipped.shape[-1] % 4:
        flipped = torch.nn.functional.pad(flipped, (0, spare))
    return flipped.view(torch.int32)


def fields_of_words(words: Tensor, bits: int) -> Tensor:
    """One uint8 for each unsigned field."""
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def codes_of_fields(fields: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return (fields ^ _SIGN_BITS[bits]).contiguous().view(torch.int8)
    fields = torch.nn.functional.pad(fields, (0, fields.shape[-1] % 2))
    return ((fields[..., ::2] | fields[..., 1::2] << 4) ^ _SIGN_BITS[bits]).contiguous()
