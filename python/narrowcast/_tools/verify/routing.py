"""route, sort_by_expert and combine, against the same in plain torch."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._tools.shapes import EXPERTS, TOKENS
from narrowcast._tools.verify.check import Check, last_place, same_bytes, within


@dataclasses.dataclass(frozen=True)
class Mixture:
    tokens: int
    experts: int
    k: int
    hidden: int
    intermediate: int = 0
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.tokens} tokens, top {self.k} of {self.experts}, H = {self.hidden}, {dtype}"

    def choices(self, mapped: bool, device: torch.device) -> tuple[Tensor, Tensor | None, Tensor]:
        """Ids with repeats and strays, any map, and each slot's local expert or -1."""
        known = self.experts * (1 + mapped)
        ids = torch.randint(-1, known + 1, (self.tokens, self.k), device=device)
        table = torch.randperm(known, device=device) if mapped else torch.arange(known, device=device)
        table = table.where(table < self.experts, -1).int()
        # A lone token must reach an expert, or its case would check nothing.
        ids[:1, 0] = table.argmax()
        local = table[ids % known].where((ids >= 0) & (ids < known), -1)
        return (ids, table, local) if mapped else (ids.int(), None, local)


STANDARD = [Mixture(tokens, *sizes) for sizes in EXPERTS.values() for tokens in TOKENS]
_AWKWARD = [
    Mixture(0, 8, 2, 16),
    Mixture(1, 8, 1, 1),
    Mixture(5, 24, 3, 333, dtype=torch.float32),
    Mixture(33, 896, 22, 72, dtype=torch.float16),
    Mixture(4097, 64, 16, 8),
]
_ROUTERS: dict[str, dict[str, Any]] = {
    "softmax": {},
    "softmax, groups, not renormalized": {"groups": 4, "top_groups": 2, "renormalize": False},
    "sigmoid, bias, groups": {"score": "sigmoid", "bias": True, "groups": 4, "top_groups": 2, "scale": 2.5},
}


def _best(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Their indices, and the rows in which float32 could rank them otherwise."""
    ranked, order = values.sort(descending=True, stable=True)
    gaps = -ranked[:, : count + 1].diff()
    return order[:, :count], ((gaps > 0) & (gaps < 1e-5 * ranked[:, :1].abs())).any(1)


def _route(device: torch.device, options: dict[str, Any], case: Mixture) -> None:
    logits = torch.randn(case.tokens, case.experts, dtype=case.dtype, device=device)
    bias = torch.rand(case.experts, device=device) / 4 if "bias" in options else None
    ids, weights = nc.route(logits, case.k, **{**options, "bias": bias})

    scores = logits.double().sigmoid() if "score" in options else logits.double().softmax(1)
    keys, close_groups = scores if bias is None else scores + bias, scores.new_zeros((), dtype=torch.bool)
    if "groups" in options:
        grouped = keys.unflatten(1, (options["groups"], -1))
        kept, close_groups = _best(
            grouped.topk(1 if bias is None else 2).values.sum(2), options["top_groups"]
        )
        penalty = torch.full_like(grouped[..., 0], -torch.inf).scatter(1, kept, 0)
        keys = (grouped + penalty[..., None]).flatten(1)
    expected, close = _best(keys, case.k)
    clear = ~(close | close_groups)
    same_bytes("ids", ids[clear], expected[clear].int())
    exact = scores.gather(1, expected)[clear]
    exact *= options.get("scale", 1) / (exact.sum(1, True) if options.get("renormalize", True) else 1)
    within(weights[clear], exact, 1e-5 * exact)


def _sort(device: torch.device, mapped: bool, case: Mixture) -> None:
    ids, expert_map, local = case.choices(mapped, device)
    segments: Any = nc.sort_by_expert(ids, case.experts, expert_map=expert_map)
    keys = local.where(local >= 0, case.experts).flatten()
    counts, order = keys.bincount(minlength=case.experts)[: case.experts], keys.argsort(stable=True)
    live = int(counts.sum())
    same_bytes("counts", segments.counts, counts.int())
    same_bytes("starts", segments.starts, (counts.cumsum(0) - counts).int())
    same_bytes("sources", segments.sources[:live], (order[:live] // case.k).int())
    same_bytes("slot_rows", segments.slot_rows, order.argsort().view_as(ids).where(local >= 0, -1).int())


def _combine(device: torch.device, mapped: bool, case: Mixture) -> None:
    ids, expert_map, local = case.choices(mapped, device)
    segments: Any = nc.sort_by_expert(ids, case.experts, expert_map=expert_map)
    rows = torch.randn(ids.numel(), case.hidden, dtype=case.dtype, device=device)
    rows[int(segments.counts.sum()) :] = torch.nan
    weights = torch.randn(ids.shape, device=device).where(local >= 0, torch.nan)
    y = nc.combine(rows, segments, weights)

    tokens = slice(None, None, case.tokens // 256 | 1)
    terms = (rows[segments.slot_rows[tokens]].double() * weights[tokens, :, None]).nan_to_num()
    exact, error = terms.sum(1), case.k * 2**-23 * terms.abs().sum(1)
    within(y[tokens], exact, error + last_place(exact.abs() + error, case.dtype) / 2)
    same_bytes("a second run", nc.combine(rows, segments, weights), y)


def checks(device: torch.device, standard: bool) -> Iterator[Check]:
    cases = _AWKWARD + STANDARD * standard
    for title, options in _ROUTERS.items():
        yield Check("route", title, "bounds", cases, functools.partial(_route, device, options))
    for operation, held_to, test in (("sort_by_expert", "bytes", _sort), ("combine", "bounds", _combine)):
        for title, mapped in (("int32 ids", False), ("int64 ids, expert map", True)):
            yield Check(operation, title, held_to, cases, functools.partial(test, device, mapped))
