"""Scales on a finer grid of blocks, which mean what they did."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from narrowcast._core.layouts import ceil_div
from narrowcast._core.scheme import GROUP_SIZES

Block = tuple[int, int]


def block_within(rows: int, columns: int) -> Block | None:
    """The largest block that a Scheme can have and that tiles this one."""
    if rows % 128 == 0 and columns % 128 == 0:
        return 128, 128
    return next(((1, size) for size in GROUP_SIZES if columns % size == 0), None)


def block_to_cut(block: Block, dim: int, size: int) -> Block:
    """The largest block within `block` that ends at each multiple of `size` along the negative `dim`."""
    rows, columns = block
    if dim < -2 or block[dim] == -1 or size % block[dim] == 0:
        return block
    finer = block_within(1, columns if dim == -2 else math.gcd(columns, size))
    if finer is None:
        raise ValueError(
            f"a cut at column {size} falls inside a block of {(rows, columns)}; "
            f"cut at a multiple of {GROUP_SIZES[-1]}"
        )
    return finer


def refined(scales: Tensor, shape: Sequence[int], block: Block, finer: Block) -> Tensor:
    """Row-major `scales` for values of this shape, with one for each `finer` block."""
    # torch cannot index every one-byte float.
    result = scales.view(torch.uint8) if scales.itemsize == 1 else scales
    for dim in (-2, -1):
        if block[dim] != finer[dim]:
            starts = torch.arange(0, shape[dim], finer[dim], device=scales.device)
            # A checkpoint may name a block that is larger than any integer of torch's.
            result = result.index_select(dim, starts // min(block[dim], 2**31))
    return result.view(scales.dtype)


def share(
    scales: Tensor, shape: Sequence[int], block: Block, finer: Block, dim: int, size: int, index: int
) -> Tensor:
    """The part of `refined` that goes with piece `index` of `size` along `dim`."""
    if block[0] == -1 or (dim == -1 and block[1] == -1):
        return scales
    per_piece = ceil_div(size, finer[dim]) if dim >= -2 else size
    return torch.split(refined(scales, shape, block, finer), per_piece, dim)[index]
