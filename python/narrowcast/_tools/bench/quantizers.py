"""Times the quantizers beside the floor, eager PyTorch, torch.compile and any installed peer."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast._tools import timing
from narrowcast._tools.bench import quantizer_peers as peers
from narrowcast._tools.bench.operations import QUANTIZERS
from narrowcast._tools.bench.quantizer_work import Work
from narrowcast._tools.bench.record import OURS, Record, Result, best_peer, show, sizes
from narrowcast._tools.bench.verdict import admit, excusing

BETWEEN = "between"
_FLOOR = "floor"
_WAYS = {"": "back to back", BETWEEN: "with a small torch kernel after each call"}

Call = Callable[[int], Any]


def _peer_call(work: Work, peer: peers.Peer) -> Callable[[int], tuple[Tensor, Tensor]]:
    held: dict[int, tuple[Tensor, Tensor]] = {}  # so that outputs which a peer allocates rotate too

    def call(index: int) -> tuple[Tensor, Tensor]:
        (x, out), slot = work.operands[index], index % len(work.operands)
        held.pop(slot, None)
        held[slot] = peer(x, out.data, out.scale)
        return held[slot]

    return call


def checked_calls(
    work: Work, wanted: Sequence[str], failures: list[str]
) -> tuple[dict[str, Call], dict[str, float]]:
    """Ours and those of the peers that are right, and the share of each peer's code bytes that differ."""
    operation = work.operation.name
    admit(operation, work.shape, work.fault())
    calls: dict[str, Call] = {OURS: work.call}
    differing: dict[str, float] = {}
    q = work.operands[0][1]
    # Peers take only whole groups and aligned rows, and some would fault on others.
    if not wanted or operation not in peers.OPERATIONS or q.shape[1] % max(q.scheme.block[1], 16) != 0:
        return calls, differing
    ours, given = q.data.view(torch.uint8).flatten().clone(), work.options.get(work.operation.given, q.scale)
    for name in wanted:
        with excusing(name, f"{operation} {sizes(work.shape)}", failures):
            if peer := peers.PEERS[name](given, work.weight).get(operation):
                work.poison()
                codes, scales = (call := _peer_call(work, peer))(0)
                admit(f"{operation} by {name}", work.shape, work.reference.fault(codes, scales))
                differing[name] = int((codes.view(torch.uint8).flatten() != ours).count_nonzero()) / len(ours)
                calls[name] = call
    return calls, differing


def _then_torch(call: Call, small: Tensor, index: int) -> None:
    """That kernel lets the next one start no sooner than it ends, as most in a model do."""
    call(index)
    small.add_(1)


def measure(
    work: Work, calls: dict[str, Call], ways: Sequence[str], failures: list[str]
) -> dict[str, tuple[dict[str, float], float]]:
    """For each way, the contenders' times and the floor's."""
    small, chains = work.x.new_zeros(1024, dtype=torch.float32), {}
    for name, call in (calls | {_FLOOR: work.floor()}).items():
        with excusing(name, f"{work.operation.name} {sizes(work.shape)}", failures, peer=name in peers.PEERS):
            for way in ways:
                chains[way, name] = work.chain(functools.partial(_then_torch, call, small) if way else call)
    times: dict[str, dict[str, float]] = {way: {} for way in ways}
    for (way, name), us in zip(chains, timing.median_times([*chains.values()], 7, 2), strict=True):
        times[way][name] = us
    return {way: (us, us.pop(_FLOOR)) for way, us in times.items()}


def summarise(results: list[Result]) -> None:
    def cells(ratios: dict[str, float], worst: Callable[..., str]) -> str:
        if not ratios:
            return ""
        shape = worst(ratios, key=ratios.get)
        return f"{statistics.geometric_mean(ratios.values()):7.3f} {ratios[shape]:6.3f} at {shape:14}"

    for way, title in _WAYS.items():
        if some := [r for r in results if r["variant"] == way]:
            print(f"\nGeometric means and worst shapes, {title}\n")
            print(f"{'':30}{'our time over the floor':32}the best peer's time over ours")
        for operation in dict.fromkeys(r["operation"] for r in some):
            rows = {sizes(r["shape"]): r for r in some if r["operation"] == operation}
            floors = {shape: r["us"][OURS] / r["floor_us"] for shape, r in rows.items()}
            leads = {shape: us / r["us"][OURS] for shape, r in rows.items() if (us := best_peer(r))}
            print(f"{operation:28}{cells(floors, max)}{cells(leads, min)}".rstrip())


def run(
    record: Record,
    operations: Sequence[str],
    shapes: Sequence[tuple[int, int]],
    wanted: Sequence[str],
    timed: bool = True,
) -> None:
    wanted = [name for name in wanted if peers.can_run(name, record.device)]
    ways = list(_WAYS) if record.device.type == "cuda" else [""]
    for operation in operations:
        for shape in shapes:
            work = Work(QUANTIZERS[operation], shape, record.device)
            calls, differing = checked_calls(work, wanted, record.failures)
            for way, (us, floor) in (measure(work, calls, ways, record.failures) if timed else {}).items():
                show(record.add(operation, shape, us, way, floor_us=floor, bytes_differing=differing))
            if not timed:
                print(f"{operation} {sizes(shape)}: right are {', '.join(calls)}", flush=True)
            del work, calls
            torch.cuda.empty_cache()  # the memory of finished graphs comes back no other way
    summarise(record.results)
