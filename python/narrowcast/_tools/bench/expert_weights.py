"""A random mixture of experts, in the forms that we and the peers take."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._tools.bench.operations import EXPERT_LAYERS
from narrowcast._tools.experts_reference import Expert

# Expert e has the values of expert e % DISTINCT in memory of its own, which keeps the reference cheap.
DISTINCT = 5

# From tokens, ids and their weights, to tokens.
Forward = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Weights:
    operation: str
    experts: int
    k: int
    hidden: int
    intermediate: int
    device: torch.device
    zeros: tuple[int, int] = (0, 0)  # how much of H and of I is padding

    def padded(self, hidden_multiple: int, intermediate_multiple: int) -> "Weights":
        """The same values, for a peer that takes only some sizes."""
        more_h, more_i = -self.hidden % hidden_multiple, -self.intermediate % intermediate_multiple
        return dataclasses.replace(
            self, hidden=self.hidden + more_h, intermediate=self.intermediate + more_i, zeros=(more_h, more_i)
        )

    @functools.cached_property
    def distinct(self) -> list[Expert]:
        generator = torch.Generator(self.device).manual_seed(0)
        scheme = EXPERT_LAYERS[self.operation].weights

        def matrix(n: int, k: int, more_n: int, more_k: int) -> nc.Quantized:
            n, k = n - more_n, k - more_k
            w = torch.randn(n, k, dtype=torch.bfloat16, device=self.device, generator=generator).mul_(k**-0.5)
            # Peers have one global scale for the gate and the up projection. This one suits six deviations.
            global_scale = k**-0.5 / 448 if scheme.two_level else None
            w = torch.nn.functional.pad(w, (0, more_k, 0, more_n))
            return nc.quantize(w, scheme, global_scale=global_scale)

        first = self.intermediate, self.hidden, *self.zeros[::-1]
        second = self.hidden, self.intermediate, *self.zeros
        return [
            Expert(matrix(*first), matrix(*first), matrix(*second))
            for _ in range(min(self.experts, DISTINCT))
        ]

    def layer(self) -> nc.Experts:
        every = [self.distinct[e % DISTINCT] for e in range(self.experts)]
        gate, up, down = map(nc.stack, zip(*every, strict=True))
        return nc.Experts(gate, up, down, activations=EXPERT_LAYERS[self.operation].activations)

    def stacks(self, convert: Callable[[nc.Quantized], Sequence[Tensor]]) -> list[list[Tensor]]:
        """Stacks what `convert` makes of each matrix: of the gate joined to up, and then of down."""

        def stacked(parts: Sequence[Tensor]) -> Tensor:
            # torch cannot stack every one-byte float.
            raw = [part.contiguous().view(torch.uint8) for part in parts]
            return torch.stack([raw[e % DISTINCT] for e in range(self.experts)]).view(parts[0].dtype)

        firsts = [convert(_joined(each.gate, each.up)) for each in self.distinct]
        seconds = [convert(each.down) for each in self.distinct]
        return [[stacked(parts) for parts in zip(*made, strict=True)] for made in (firsts, seconds)]


def _joined(gate: Any, up: nc.Quantized) -> nc.Quantized:
    both = nc.stack([gate, up])
    return nc.Quantized(
        both.data.flatten(0, 1), both.scale.flatten(0, 1), up.scheme, global_scale=up.global_scale
    )
