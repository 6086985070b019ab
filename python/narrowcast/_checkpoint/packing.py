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
    if bits in INTEGER_FORMATS:
        return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)
    # Eight fields fill `bits` bytes, and one may straddle two of them.
    runs = torch.nn.functional.pad(data, (0, -data.shape[-1] % bits)).unflatten(-1, (-1, bits))
    fields = []
    for byte, shift in (divmod(index * bits, 8) for index in range(8)):
        low = runs[..., byte] >> shift
        fields.append(low | runs[..., byte + 1] << 8 - shift if shift + bits > 8 else low)
    return torch.stack(fields, -1).flatten(-2) & (1 << bits) - 1


def fields_of_awq_words(words: Tensor) -> Tensor:
    """A word holds its four even 4-bit fields, and then its four odd ones."""
    return torch.unflatten(fields_of_words(words, 4), -1, (-1, 2, 4)).mT.flatten(-3)


def codes_of_fields(fields: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return (fields ^ _SIGN_BITS[bits]).contiguous().view(torch.int8)
    fields = torch.nn.functional.pad(fields, (0, fields.shape[-1] % 2))
    return ((fields[..., ::2] | fields[..., 1::2] << 4) ^ _SIGN_BITS[bits]).contiguous()
