"""The whole layer of experts, against float64."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

import narrowcast as nc
from narrowcast._tools.experts_reference import Expert, ExpertsReference
from narrowcast._tools.shapes import TOKENS
from narrowcast._tools.verify.check import SWIGLU, Check, same_bytes
from narrowcast._tools.verify.products import Operands, every_pair
from narrowcast._tools.verify.routing import Mixture


@dataclasses.dataclass(frozen=True)
class Layer(Mixture):
    nonlinearity: Any = "silu"
    mapped: bool = False

    def __str__(self) -> str:
        return f"{super().__str__()}, I = {self.intermediate}, {self.nonlinearity}" + ", mapped" * self.mapped


_AWKWARD = [
    Layer(0, 2, 2, 16, 16),
    Layer(1, 3, 3, 128, 80, mapped=True),
    Layer(9, 3, 2, 77, 99, torch.float16, "relu2"),
    Layer(7, 2, 3, 64, 128, nonlinearity=SWIGLU, mapped=True),
]
_TILED = [Layer(2048, 8, 4, 1024, 384), Layer(1, 16, 4, 2048, 256, torch.float16)]
_STANDARD = [Layer(tokens, 32, 4, 2048, 768) for tokens in TOKENS]


def _layer(of: Operands, case: Layer) -> None:
    def weight(n: int, k: int) -> nc.Quantized:
        return nc.quantize(torch.randn(n, k, device=of.device) * k**-0.5, of.w)

    h, i, gated = case.hidden, case.intermediate, case.nonlinearity != "relu2"
    experts = [
        Expert(weight(i, h) if gated else None, weight(i, h), weight(h, i)) for _ in range(case.experts)
    ]
    stacks: list[Any] = [None if each[0] is None else nc.stack(each) for each in zip(*experts, strict=True)]
    scales = None
    given: dict[str, Any] = {}
    if of.a is not None and of.a.block == (-1, -1):
        scales = (1 + torch.rand(case.experts, 2, device=of.device)) / 16
        given = {"input_scale": scales[:, 0].contiguous(), "down_input_scale": scales[:, 1].contiguous()}
    layer = nc.Experts(*stacks, nonlinearity=case.nonlinearity, activations=of.a, **given)

    x = torch.randn(case.tokens, h, dtype=case.dtype, device=of.device)
    ids, expert_map, local = case.choices(case.mapped, of.device)
    weights = (0.5 + torch.rand(ids.shape, device=of.device)).where(local >= 0, torch.nan)
    call = functools.partial(layer, x, ids, weights, expert_map=expert_map)
    reference = ExpertsReference(
        experts, of.a, (x, local, weights), nonlinearity=case.nonlinearity, static_scales=scales
    )
    if fault := reference.fault(call):
        raise ValueError(fault)
    same_bytes("a second run", call(), call())


def checks(device: torch.device, standard: bool) -> Iterator[Check]:
    cases = _AWKWARD + _TILED * (device.type == "cuda") + _STANDARD * standard
    for title, operands in every_pair(device).items():
        # The layer prepacks by itself.
        if not operands.prepacked:
            yield Check("Experts", title, "norm", cases, functools.partial(_layer, operands))
