"""narrowcast bench experts: its routings, its checks, its peers and its summary."""

import itertools

import pytest
import torch

import narrowcast as nc
from narrowcast._cli import main
from narrowcast._tools import routings, timing
from narrowcast._tools.bench import expert_peers, experts
from narrowcast._tools.bench.expert_weights import Weights
from narrowcast._tools.bench.operations import EXPERT_LAYERS
from narrowcast._tools.bench.record import Record
from narrowcast._tools.shapes import EXPERTS


def chain(kind, tokens, count, k, device):
    return routings.for_chain(kind, tokens, count, k, torch.Generator(device).manual_seed(0))


@pytest.mark.parametrize(
    ("count", "k", "share"),
    [*((*sizes[:2], 0.5) for sizes in EXPERTS.values()), (40, 3, 0.5), (20, 1, 0.5), (8, 4, 0.25), (1, 1, 1)],
)
def test_skewed_routing_gives_a_tenth_of_the_experts_half_of_the_slots(device, count, k, share):
    for ids in chain("skewed", 2000, count, k, device):
        assert (ids.sort().values.diff() > 0).all()
        loads = ids.flatten().bincount()
        assert len(loads) == count
        assert loads.topk(max(count // 10, 1)).values.sum() == share * ids.numel()


@pytest.mark.parametrize("sizes", EXPERTS.values())
def test_consecutive_calls_on_one_token_share_no_expert(device, sizes):
    calls = [set(ids[0].tolist()) for ids in chain("uniform", 1, *sizes[:2], device)]
    assert {len(each) for each in calls} == {sizes[1]}
    assert not any(first & second for first, second in itertools.pairwise([*calls, calls[0]]))


def small(operation, device):
    return Weights(operation, 7, 3, 200, 72, device)


@pytest.mark.parametrize("operation", EXPERT_LAYERS)
def test_a_lost_slot_of_ours_ends_the_run(device, operation):
    w = small(operation, device)
    batch, among = experts.Batch(w, 5, "skewed"), experts.contenders(w, [], [])
    assert list(batch.checked_calls(among, [])) == ["narrowcast"]
    right = among["narrowcast"].forward
    wrong = experts.Contender(lambda x, ids, weights: right(x, ids[:, 1:], weights[:, 1:]), w.hidden)
    with pytest.raises(RuntimeError, match=f"^{operation} by narrowcast is wrong at 5x7x3x200x72: 5 of 5"):
        batch.checked_calls({"narrowcast": wrong}, [])


def from_stacks(w):
    """A peer that is our layer, on the padded and joined tensors that real ones get."""
    _, activations, of, _ = EXPERT_LAYERS[w.operation]
    first, second = (
        nc.Quantized(data, scale, of, global_scale=rest[0].flatten() if rest else None)
        for data, scale, *rest in w.stacks(lambda q: [part for part in q._parts() if part is not None])
    )
    return nc.Experts(*first.chunk(2, 1), second, activations=activations)


@pytest.mark.parametrize("operation", EXPERT_LAYERS)
def test_peers_get_the_same_values_when_padded(device, monkeypatch, operation):
    monkeypatch.setitem(experts.PEERS, "padded", expert_peers.Peer((), {operation: (256, 128)}, from_stacks))
    w, failures = small(operation, device), []
    calls = experts.Batch(w, 5, "uniform").checked_calls(
        experts.contenders(w, ["padded"], failures), failures
    )
    assert failures == []
    assert calls["padded"](1).shape == (5, 256)


def test_the_torch_peer_gives_the_layer(monkeypatch):
    def by_loop(a, w, a_scales, w_scales, ends, out_dtype):
        pieces = (a.float() * a_scales[:, None]).tensor_split(ends[:-1].long())
        return torch.cat([x @ w[e].float() * w_scales[e] for e, x in enumerate(pieces)]).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_grouped_mm", by_loop)
    w = small("fp8_token", torch.device("cpu"))
    calls = experts.Batch(w, 5, "uniform").checked_calls(experts.contenders(w, ["torch"], []), [])
    assert list(calls) == ["narrowcast", "torch"]


def test_a_run_goes_on_past_bad_peers_and_compares_with_the_best(device, monkeypatch, capsys):
    def slowed(factor, error=1.0):
        def make(w):
            layer = w.layer()
            return lambda *call: (layer(*call) * error, clock.append(factor * w.k))[0]

        return make

    def chain_on_a_clock(call, calls):
        clock.clear()
        call(calls - 1)
        return clock[0] if clock else 8

    clock = []
    monkeypatch.setattr(timing, "Chain", chain_on_a_clock)
    monkeypatch.setattr(timing, "median_times", lambda chains, *_: chains)
    makers = {"broken": lambda w: w.missing, "wrong": slowed(1, 1.1), "slow": slowed(20), "best": slowed(10)}
    for name, make in makers.items():
        monkeypatch.setitem(experts.PEERS, name, expert_peers.Peer((), {"weights_mxfp4": (1, 1)}, make))
    monkeypatch.setitem(experts.PEERS, "absent", expert_peers.Peer(("no_such_package",), {}, from_stacks))
    layers = [Weights("weights_mxfp4", 4, k, 64, 32, device) for k in (1, 4)]
    record = Record(device)
    experts.run(record, layers, [1, 3], ["uniform", "skewed"], ["absent", *makers], True)

    cases = [(each["shape"][0], each["variant"]) for each in record.results[:3]]
    assert cases == [(1, "uniform"), (3, "uniform"), (3, "skewed")]
    assert record.results[0]["us"] == {"narrowcast": 8, "slow": 20, "best": 10}
    assert record.results[0]["floor_us"] == pytest.approx(3 * 64 * 32 * (1 / 2 + 1 / 32) / 3e6)
    assert {each.split()[0] for each in record.failures} == {"broken", "wrong"}
    out = capsys.readouterr().out
    assert "absent needs no_such_package" in out
    assert out.splitlines()[-2].split() == ["experts_mxfp4", "uniform", "0.400", "0.400"]


def test_the_command_checks_without_timing(capsys):
    options = ["--check-only", "--ops=int8_token", "--layers=3x2x48x16", "--tokens=2", "--peers"]
    assert main(["bench", "experts", *options]) == 0
    assert "int8_token 3x2x48x16, 2 tokens, skewed: right are narrowcast" in capsys.readouterr().out
