"""route, sort_by_expert and combine against torch."""

import pytest
import torch

import narrowcast as nc
from helpers import assert_same_bytes, randn


def routed_by_torch(
    logits, k, score="softmax", bias=None, groups=1, top_groups=1, renormalize=True, scale=1.0
):
    logits = logits.cpu().double()
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    ranks = (scores if bias is None else scores + bias.cpu()).unflatten(-1, (groups, -1))
    group_ranks = ranks.topk(1 if bias is None else 2).values.sum(-1)
    dropped = group_ranks.sort(descending=True, stable=True).indices[:, top_groups:]
    ranks = ranks.scatter(1, dropped[..., None].expand(-1, -1, ranks.shape[-1]), -torch.inf).flatten(1)
    ids = ranks.sort(descending=True, stable=True).indices[:, :k]
    weights = scores.gather(1, ids)
    return ids.int(), (scale * weights / (weights.sum(-1, keepdim=True) if renormalize else 1)).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("experts", "k", "biased", "options"),
    [
        (8, 2, False, {}),
        (128, 8, False, {"renormalize": False, "scale": 2.5}),
        (160, 6, False, {"groups": 8, "top_groups": 3, "scale": 2.5}),
        (256, 8, True, {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}),
        (896, 22, True, {"score": "sigmoid", "renormalize": False}),
        (1024, 32, True, {}),
        (5, 5, False, {"score": "sigmoid"}),
    ],
)
def test_routing_follows_its_formula(device, dtype, experts, k, biased, options):
    logits = randn(33, 2 * experts, device=device, dtype=dtype)[:, :experts]
    bias = randn(experts, device=device, dtype=torch.float32) / 8 if biased else None
    ids, weights = nc.route(logits, k, bias=bias, **options)
    expected_ids, expected = routed_by_torch(logits, k, bias=bias, **options)
    assert_same_bytes(ids, expected_ids)
    torch.testing.assert_close(weights.cpu(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "groups": 4, "top_groups": 2}])
def test_a_nan_token_gets_distinct_ids_and_spoils_no_other(device, options):
    logits = randn(5, 64, device=device)
    expected = nc.route(logits, 6, **options)
    logits[1], logits[3, ::2] = torch.nan, torch.nan
    ids, weights = nc.route(logits, 6, **options)
    assert ids[1].tolist() == list(range(6))
    assert len(set(ids[3].tolist())) == 6
    assert all(each % 2 == 1 for each in ids[3].tolist())
    assert_same_bytes(ids[::2], expected[0][::2])
    assert_same_bytes(weights[::2], expected[1][::2])


def test_scores_that_all_underflow_give_finite_weights(device):
    ids, weights = nc.route(torch.full((2, 16), -200.0, device=device), 4, score="sigmoid")
    assert ids.tolist() == [[0, 1, 2, 3]] * 2
    assert weights.isfinite().all()


def test_the_bias_keeps_its_precision_and_only_chooses(device):
    bias = 8 + torch.arange(16, device=device) / 4096
    assert len(bias.bfloat16().unique()) == 1
    logits = torch.zeros(1, 16, dtype=torch.bfloat16, device=device)
    ids, weights = nc.route(logits, 2, score="sigmoid", bias=bias, renormalize=False)
    assert (ids.tolist(), weights.tolist()) == ([[15, 14]], [[0.5, 0.5]])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_sort_is_stable_on_every_run(device, dtype):
    ids = torch.randint(-1, 66, (4097, 32), dtype=dtype, device=device)[:, ::2]
    keys, order = ids.flatten().where((ids >= 0).flatten(), 64).clamp(max=64).sort(stable=True)
    counts = keys.bincount()[:64]
    slot_rows = order.argsort().where((ids >= 0).flatten() & (ids < 64).flatten(), -1).view(-1, 16)
    expected = counts.cumsum(0) - counts, counts, order // 16, slot_rows
    for _ in range(100 if device.type == "cuda" else 1):
        for actual, wanted in zip(nc.sort_by_expert(ids, 64), expected, strict=False):
            assert_same_bytes(actual, wanted.int())


def test_the_map_names_local_experts(device):
    ids = torch.tensor([[3, 0], [1, 2**40 + 3], [4, 3]], device=device)
    expert_map = torch.tensor([-1, 1, 7, 0], dtype=torch.int32, device=device)
    segments = nc.sort_by_expert(ids, 2, expert_map=expert_map)
    assert [each.tolist() for each in segments[:2]] == [[0, 2], [2, 1]]
    assert segments.sources[:3].tolist() == [0, 2, 1]
    assert segments.slot_rows.tolist() == [[0, -1], [2, -1], [-1, 1]]
    assert segments.fill == 0.5


@pytest.mark.parametrize(
    ("dtype", "columns"), [(torch.bfloat16, 64), (torch.float16, 72), (torch.float32, 5)]
)
def test_combining_adds_in_the_order_of_slots_and_reads_no_skipped_weight(device, dtype, columns):
    ids = torch.randint(-1, 5, (19, 11), device=device)
    ids[0], ids[1] = -1, 2
    segments = nc.sort_by_expert(ids, 4)
    live = (ids >= 0) & (ids < 4)
    rows = randn(ids.numel(), columns, device=device, dtype=dtype)
    rows[int(live.sum()) :] = torch.nan
    weights = randn(19, 11, device=device, dtype=torch.float32).where(live, torch.nan)
    expected = torch.zeros(19, columns, device=device)
    for slot in range(11):
        terms = weights[:, slot, None] * rows[segments.slot_rows[:, slot].long()].float()
        expected += terms.where(live[:, slot, None], 0)
    assert_same_bytes(nc.combine(rows, segments, weights), expected.to(dtype))
    out = torch.empty(columns, 19, device=device).T
    assert_same_bytes(nc.combine(rows, segments.without_sources(), weights, out=out), expected)


LOGITS, IDS = torch.zeros(2, 8), torch.zeros(2, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nc.route(LOGITS, 9), ValueError, "only 8 experts"),
        (lambda: nc.route(LOGITS, 3, groups=4, top_groups=1), ValueError, "only 2 experts"),
        (lambda: nc.route(LOGITS, 2, groups=3, top_groups=1), ValueError, "must divide"),
        (lambda: nc.route(LOGITS, 2, groups=2), ValueError, "give both"),
        (lambda: nc.route(LOGITS, 2, score="tanh"), ValueError, "'softmax' or 'sigmoid'"),
        (lambda: nc.route(LOGITS, 2, bias=torch.zeros(7)), ValueError, r"must have shape \[8\]"),
        (lambda: nc.route(LOGITS, 2.0), TypeError, "must be an integer"),
        (lambda: nc.route(LOGITS[0], 2), ValueError, r"\[T, E\]"),
        (lambda: nc.route(torch.zeros(1, 2049), 2), ValueError, "from 1 to 2048"),
        (lambda: nc.sort_by_expert(LOGITS, 2), TypeError, "int32 or int64"),
        (lambda: nc.sort_by_expert(IDS, -1), ValueError, "num_experts is -1"),
        (lambda: nc.sort_by_expert(IDS, 2, expert_map=IDS), ValueError, "all experts"),
        (lambda: nc.sort_by_expert(IDS, 2, expert_map=IDS[0].long()), TypeError, "int32"),
        (lambda: nc.combine(LOGITS, nc.Segments(IDS[0], IDS[0]), IDS.float()), ValueError, "sort_by_expert"),
        (lambda: nc.combine(LOGITS, nc.sort_by_expert(IDS, 2), IDS.float()), ValueError, "R rows"),
        (lambda: nc.combine(LOGITS.view(4, 4), nc.sort_by_expert(IDS, 2), LOGITS), ValueError, "weights has"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
