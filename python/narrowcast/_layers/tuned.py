"""Asks the planner which kernels would take a layer's product."""

from collections.abc import Sequence

import torch

from narrowcast._core.scheme import Scheme
from narrowcast._functions import grouped, linear
from narrowcast._functions.operands import Weight
from narrowcast._functions.quantize import quantize
from narrowcast._functions.routing import sort_by_expert

_ROWS = 256
# From slow to fast, with the names of their plans.
FAMILIES = {"general": ("portable",), "mma": ("mma",), "sm90": ("narrow", "wide")}


def family_of(weights: Sequence[Weight], activations: Scheme | None) -> str:
    """`weights` are one, or a gate's and up's. Those of experts are [E, N, K]."""
    (*experts, n, k), device = weights[0].shape, weights[0].device
    if device.type != "cuda":
        return "general"
    x = torch.zeros(_ROWS, k, dtype=torch.bfloat16, device=device)
    a, out = x if activations is None else quantize(x, activations), x.new_empty(_ROWS, n)
    if experts:
        segments = sort_by_expert(x.new_zeros((_ROWS, 1), dtype=torch.int32), *experts)
        plans = grouped.survey(a, weights, segments, out, False)[2]
    else:
        plans = linear.survey(a, weights, out, False)[2]
    return next(
        (name for name, kernels in FAMILIES.items() if plans and plans[0].startswith(kernels)), "general"
    )
