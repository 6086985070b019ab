"""Times a whole layer of experts beside any installed peer."""

import functools
import importlib.util
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from narrowcast._tools import routings, timing
from narrowcast._tools.bench.expert_peers import PEERS, PRODUCTS_ALONE
from narrowcast._tools.bench.expert_weights import DISTINCT, Forward, Weights
from narrowcast._tools.bench.operations import EXPERT_LAYERS
from narrowcast._tools.bench.record import OURS, Record, Result, best_peer, ours_over, show, show_means, sizes
from narrowcast._tools.bench.verdict import admit, excusing
from narrowcast._tools.experts_reference import ExpertsReference

# The floor is an H100's on every card: its memory's rate, and cuBLAS's best for 8 and for 16 bits.
_BYTES_PER_US = 3.0e6
_OPERATIONS_PER_US = {8: 1.4e9, 16: 0.8e9}

# A peer may round and quantize the activations in its own way.
_PEER_SLACK = 2


class Contender(NamedTuple):
    forward: Forward
    hidden: int  # with its padding


def _title(w: Weights) -> str:
    return f"{w.operation} {w.experts}x{w.k}x{w.hidden}x{w.intermediate}"


def installed(peers: Sequence[str]) -> list[str]:
    present = []
    for name in peers:
        if missing := [each for each in PEERS[name].packages if not importlib.util.find_spec(each)]:
            print(f"{name} needs {' and '.join(missing)}, and is left out")
        else:
            present.append(name)
    return present


def contenders(w: Weights, peers: Sequence[str], failures: list[str]) -> dict[str, Contender]:
    made = {OURS: Contender(w.layer(), w.hidden)}
    for name in peers:
        if multiples := PEERS[name].multiples.get(w.operation):
            with excusing(name, _title(w), failures):
                padded = w.padded(*multiples)
                made[name] = Contender(PEERS[name].make(padded), padded.hidden)
    return made


class Batch:
    """The tokens and the routing of each call in a chain."""

    def __init__(self, w: Weights, tokens: int, routing: str) -> None:
        self.weights, self.tokens, self.routing = w, tokens, routing
        self.shape = tokens, w.experts, w.k, w.hidden, w.intermediate
        generator = torch.Generator(w.device).manual_seed(tokens)
        self.ids = routings.for_chain(routing, tokens, w.experts, w.k, generator)
        random: Any = {"device": w.device, "generator": generator}
        self._x = [torch.randn(tokens, w.hidden, dtype=torch.bfloat16, **random) for _ in self.ids]
        # No slot's share is so small that its loss would pass the check.
        self._shares = [(0.5 + torch.rand(tokens, w.k, **random)) / w.k for _ in self.ids]

    def __str__(self) -> str:
        return f"{_title(self.weights)}, {self.tokens} tokens, {self.routing}"

    def _call_of(self, contender: Contender) -> Callable[[int], Tensor]:
        more = contender.hidden - self.weights.hidden
        x = [torch.nn.functional.pad(each, (0, more)) for each in self._x] if more else self._x
        return lambda i: contender.forward(x[i], self.ids[i], self._shares[i])

    def checked_calls(
        self, among: dict[str, Contender], failures: list[str]
    ) -> dict[str, Callable[[int], Tensor]]:
        """Ours, and those of the peers whose results are right."""
        w, calls = self.weights, {}
        first = self._x[0], self.ids[0] % DISTINCT, self._shares[0]
        reference = ExpertsReference(w.distinct, EXPERT_LAYERS[w.operation].activations, first)
        for name, contender in among.items():
            with excusing(name, str(self), failures, peer=name != OURS):
                call = self._call_of(contender)
                fault = reference.fault(functools.partial(call, 0), 1 if name == OURS else _PEER_SLACK)
                admit(f"{w.operation} by {name}", self.shape, fault)
                calls[name] = call
        return calls

    def floor(self) -> float:
        """In microseconds: the larger of reading the chosen experts, and of the arithmetic."""
        w = self.weights
        chosen = statistics.mean(len(ids.unique()) for ids in self.ids)
        size: int = sum(part.nbytes for part in _pytree.tree_leaves(tuple(w.distinct[0])))
        rate = _OPERATIONS_PER_US[16 if EXPERT_LAYERS[w.operation].activations is None else 8]
        return max(chosen * size / _BYTES_PER_US, 6 * self.tokens * w.k * w.hidden * w.intermediate / rate)


def measure(
    batches: Sequence[Batch], among: dict[str, Contender], failures: list[str]
) -> list[dict[str, float]]:
    """Each batch's times. All take turns, so that routings can be compared as well as contenders."""
    # vLLM's workspace moves as it grows, so every contender runs before any is captured.
    calls = [batch.checked_calls(among, failures) for batch in batches]
    chains = {}
    for index, batch in enumerate(batches):
        for name, call in calls[index].items():
            with excusing(name, str(batch), failures, peer=name != OURS):
                for each in range(len(batch.ids) if name == PRODUCTS_ALONE else 0):
                    call(each)
                chains[index, name] = timing.Chain(call, len(batch.ids))
    times: list[dict[str, float]] = [{} for _ in batches]
    for (index, name), us in zip(chains, timing.median_times([*chains.values()], 7, 2), strict=True):
        times[index][name] = us
    return times


def summarise(results: list[Result]) -> None:
    times = {(r["operation"], sizes(r["shape"]), r["variant"]): r["us"][OURS] for r in results}
    weight_only = {
        product.name: other.name
        for product in EXPERT_LAYERS.values()
        for other in EXPERT_LAYERS.values()
        if product.activations and not other.activations and product.weights == other.weights
    }
    yardsticks: dict[str, Callable[[Result], float | None]] = {
        "an H100's floor": lambda r: r["floor_us"],
        "ours with uniform routing": lambda r: (
            None if r["variant"] == "uniform" else times.get((r["operation"], sizes(r["shape"]), "uniform"))
        ),
        "ours with 16-bit activations": lambda r: times.get(
            (weight_only.get(r["operation"]), sizes(r["shape"]), r["variant"])
        ),
        "Humming's two products alone": lambda r: r["us"].get(PRODUCTS_ALONE),
        "the best peer's": lambda r: best_peer(r, [PRODUCTS_ALONE]),
    }
    for title, yardstick in yardsticks.items():
        show_means(f"Our time over {title}", results, ours_over(yardstick))


def run(
    record: Record,
    layers: Iterable[Weights],
    tokens: Sequence[int],
    kinds: Sequence[str],
    peers: Sequence[str],
    timed: bool,
) -> None:
    peers, failures = installed(peers), record.failures
    for w in layers:
        among, operation = contenders(w, peers, failures), EXPERT_LAYERS[w.operation].name
        for count in tokens:
            # One token cannot favour an expert.
            batches = [Batch(w, count, kind) for kind in (kinds if count > 1 else ["uniform"])]
            if timed:
                for batch, us in zip(batches, measure(batches, among, failures), strict=True):
                    show(record.add(operation, batch.shape, us, batch.routing, floor_us=batch.floor()))
            for batch in () if timed else batches:
                print(f"{batch}: right are", ", ".join(batch.checked_calls(among, failures)), flush=True)
            # The memory of finished graphs serves nothing else until then.
            torch.cuda.empty_cache()
        del among
    summarise(record.results)
