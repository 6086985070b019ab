"""How well a language model predicts a text, and how far it strays from its float original."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

_ROWS = 128  # of logits at a time, since a vocabulary in float32 is large


@dataclasses.dataclass(frozen=True)
class Score:
    name: str
    bytes: int
    perplexity: float
    # These two are means over the tokens, and None without a float model to compare with.
    divergence: float | None  # Kullback-Leibler, in nats
    agreement: float | None  # of the likeliest token


@torch.no_grad()
def score(
    name: str, model: Any, reference: Any, windows: Sequence[Tensor], *, progress: bool = True
) -> Score:
    """Each window is [1, tokens], and each of its tokens but the first is predicted."""
    loss, divergence, agreeing, count = 0.0, 0.0, 0, 0
    for window in tqdm(windows, desc=name, unit=" windows", leave=False, disable=not progress):
        tokens = window.to(model.device)
        logits = model(tokens, use_cache=False).logits[0, :-1]
        exact = logits if reference in (None, model) else reference(tokens, use_cache=False).logits[0, :-1]
        if exact.shape != logits.shape:
            raise ValueError(
                f"{name} has another vocabulary than the float model, so it was not made from that"
            )
        for ours, theirs, targets in zip(
            *(each.split(_ROWS) for each in (logits, exact, tokens[0, 1:])), strict=True
        ):
            ours, theirs = ours.float().log_softmax(-1), theirs.float().log_softmax(-1)
            loss -= ours.gather(1, targets[:, None]).sum().item()
            divergence += torch.where(theirs == -math.inf, 0, theirs.exp() * (theirs - ours)).sum().item()
            agreeing += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
            count += len(targets)
    size = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    perplexity = torch.tensor(loss / count, dtype=torch.float64).exp().item()
    if reference is None:
        return Score(name, size, perplexity, None, None)
    return Score(name, size, perplexity, divergence / count, agreeing / count)
