"""Chooses each token's experts, sorts the choices by expert, and adds up the experts' results."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from narrowcast._core import ops
from narrowcast._core.checks import as_number, check_values, describe, mark_written

_SCORES = ("softmax", "sigmoid")


class Segments(NamedTuple):
    """Which rows belong to which expert, as int32 tensors on the rows' device.

    Args:
        starts, counts: [E]. Expert e has the counts[e] rows from starts[e] on. Segments must not overlap.
        sources: [R], the row of the input that each row reads. Without it, row r reads row r.
        slot_rows: [T, k], each slot's row or -1, which `combine` needs.
        fill: about what share of the R rows lies in segments. It bears only on the choice of kernel.
    """

    starts: Tensor
    counts: Tensor
    sources: Tensor | None = None
    slot_rows: Tensor | None = None
    fill: float = 1.0

    def without_sources(self) -> "Segments":
        """For a second product, whose input is already sorted."""
        return Segments(self.starts, self.counts, None, self.slot_rows, self.fill)


def route(
    logits: Tensor,
    k: int,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's k experts, the best first, and their weights: int32 and float32 tensors [T, k].

    The ids are distinct and valid whatever the logits, and a tie goes to the lower one.

    Args:
        logits: [T, E].
        bias: [E] floats, which are added to the scores for the choice alone.
        groups, top_groups: the experts form equal groups, and only the best are chosen from. A group ranks by
            its best expert or, with a bias, by the sum of its best two.
        renormalize: makes a token's weights add up to 1, before `scale` multiplies them.
    """
    check_values("logits", logits)
    if logits.dim() != 2:
        raise ValueError(f"logits has shape {list(logits.shape)}; it must be [T, E]")
    if bias is not None:
        check_values("bias", bias)
    if score not in _SCORES:
        raise ValueError(f"score is {score!r}; it must be 'softmax' or 'sigmoid'")
    if (groups is None) != (top_groups is None):
        raise ValueError("only one of groups and top_groups is given; give both, or neither")
    if not isinstance(renormalize, bool):
        raise TypeError(f"renormalize is {renormalize!r}; it must be True or False")
    grouping = (1, 1) if groups is None else (_count("groups", groups), _count("top_groups", top_groups))
    result: tuple[Tensor, Tensor] = ops.route(
        logits, _count("k", k), _SCORES.index(score), bias, *grouping, renormalize, as_number("scale", scale)
    )
    return result


def sort_by_expert(ids: Tensor, num_experts: int, *, expert_map: Tensor | None = None) -> Segments:
    """Gives each of the T * k slots a row, sorted by expert and then in the slots' order.

    Args:
        ids: [T, k] int32 or int64. A slot whose id names no expert is skipped, and lies in no segment.
        num_experts: how many experts are here, which is the length of `starts` and `counts`.
        expert_map: int32. For each id, its index among the experts that are here, or -1.
    """
    check_routing(ids, expert_map)
    starts, counts, sources, slot_rows = ops.sort_by_expert(
        ids, _count("num_experts", num_experts), expert_map
    )
    fill = 1.0 if expert_map is None or len(expert_map) <= num_experts else num_experts / len(expert_map)
    return Segments(starts, counts, sources, slot_rows, fill)


def combine(rows: Tensor, segments: Segments, weights: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each token's sum of its slots' rows times their weights, in float32 and in the order of the slots.

    Args:
        rows: [R, H]. The result is [T, H], of this type unless `out` has another.
        segments: from `sort_by_expert`.
        weights: [T, k] floats. That of a skipped slot is not read.
    """
    check_values("rows", rows)
    check_values("weights", weights)
    check_segments(segments)
    if segments.slot_rows is None:
        raise ValueError("the segments do not say which row each slot has; use those of sort_by_expert")
    if out is None:
        result: Tensor = ops.combine(rows, segments.slot_rows, segments.sources, weights)
        return result
    check_values("out", out)
    ops.combine_out(out, rows, segments.slot_rows, segments.sources, weights)
    mark_written(out)
    return out


def check_routing(ids: Any, expert_map: Any) -> None:
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids is {describe(ids)}; it must be an int32 or int64 tensor")
    if ids.dim() != 2:
        raise ValueError(f"ids has shape {list(ids.shape)}; it must be [T, k]")
    if expert_map is not None:
        _check_int32("expert_map", expert_map)


def check_segments(segments: Any) -> None:
    if not isinstance(segments, Segments):
        raise TypeError(f"segments is {describe(segments)}; it must be a narrowcast.Segments")
    _check_int32("segments.starts", segments.starts)
    _check_int32("segments.counts", segments.counts)
    if segments.sources is not None:
        _check_int32("segments.sources", segments.sources)
    if segments.slot_rows is not None:
        _check_int32("segments.slot_rows", segments.slot_rows)


def _check_int32(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.dtype != torch.int32:
        raise TypeError(f"{name} is {describe(value)}; it must be an int32 tensor")


def _count(name: str, value: Any) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    if not 0 <= value < 2**31:
        raise ValueError(f"{name} is {value}; it must be from 0 to 2^31 - 1")
    return value
