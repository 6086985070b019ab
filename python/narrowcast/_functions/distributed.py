"""Quantizing a tensor whose shards lie on several ranks."""

from typing import Any

import torch
from torch import Tensor, distributed

from narrowcast._core.checks import check_values
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import Scheme, as_scheme
from narrowcast._functions.quantize import amax, quantize


def quantize_shard(x: Tensor, scheme: str | Scheme, dim: int, *, group: Any = None) -> Quantized:
    """This rank's share of `quantize(whole, scheme)`, where the ranks' `x` join along `dim` in their order.

    Every rank of the process group must call it. It makes one all-reduce at most.
    """
    check_values("x", x)
    of = as_scheme(scheme)
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim is {dim!r}; it must be one of the {x.dim()} dimensions of x")
    dim = dim % x.dim() - x.dim()
    across_rows = of.block == (1, -1) and dim == -1
    shared = across_rows or of.block == (-1, -1)
    if (shared and of.zero_point) or (across_rows and of.two_level):
        raise ValueError(
            f"a block of {of.block} spans the ranks, and one amax does not give its "
            f"{'zero point' if of.zero_point else 'two scales'}; quantize the whole tensor, and use chunk"
        )

    largest = None
    if shared or of.two_level:
        largest = amax(x, (1, -1) if across_rows else (-1, -1))
        # As integers, since a float maximum may drop NaN.
        distributed.all_reduce(largest.view(torch.int32), distributed.ReduceOp.MAX, group)
    # After the all-reduce, so that the other ranks do not wait for this one.
    ends_in_block = dim >= -2 and of.block[dim] > 1 and x.shape[dim] % of.block[dim] != 0
    if ends_in_block and distributed.get_rank(group) < distributed.get_world_size(group) - 1:
        raise ValueError(
            f"this shard of shape {list(x.shape)} ends inside a block of {of.block}; "
            "cut at a multiple of the block, or quantize the whole tensor and use chunk"
        )
    return quantize(x, of, amax=largest)
