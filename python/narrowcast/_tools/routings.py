"""Random choices of experts, for chains of calls to take in turn."""

import math

import torch
from torch import Tensor


def uniform(tokens: int, experts: int, k: int, generator: torch.Generator) -> Tensor:
    """int32 ids [tokens, k], distinct in each row."""
    keys = torch.rand(tokens, experts, generator=generator, device=generator.device)
    return keys.topk(k).indices.int()


def skewed(tokens: int, experts: int, k: int, generator: torch.Generator) -> Tensor:
    """A tenth of the experts get half of the slots, or as near to half as distinct ids allow."""
    device, popular = generator.device, max(experts // 10, 1)
    # With an odd k, tokens take turns to give them the extra slot.
    share = ((k + torch.arange(tokens, device=device) % 2) // 2).clamp(k - (experts - popular), popular)
    first = uniform(tokens, popular, popular, generator)
    others = popular + uniform(tokens, experts - popular, min(k, experts - popular), generator)
    slots = torch.arange(k, device=device)
    places = torch.where(slots < share[:, None], slots, slots - share[:, None] + popular)
    ranks = torch.cat([first, others], 1).gather(1, places)
    return torch.randperm(experts, generator=generator, device=device)[ranks].int()


KINDS = {"uniform": uniform, "skewed": skewed}


def for_chain(kind: str, tokens: int, experts: int, k: int, generator: torch.Generator) -> list[Tensor]:
    """Each call's ids. At one token, a call shares no expert with the next, which would find it in cache."""
    if tokens > 1:
        return [KINDS[kind](tokens, experts, k, generator) for _ in range(4 if tokens <= 128 else 2)]
    sets = min(experts // k, 32)
    disjoint = uniform(1, experts, sets * k, generator).view(sets, 1, k)
    return [ids.clone() for ids in disjoint] * math.ceil(16 / sets)
