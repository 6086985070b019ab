"""Times a whole layer of experts beside any installed peer."""

import contextlib
import functools
import importlib.util
import statistics
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from narrowcast._tools import routings, timing
from narrowcast._tools.bench.expert_peers import PEERS
from narrowcast._tools.bench.expert_weights import DISTINCT, OPERATIONS, Forward, Weights
from narrowcast._tools.bench.verdict import admit, leave_out
from narrowcast._tools.experts_reference import ExpertsReference

OURS = "narrowcast"

# The floor is an H100's on every card: its memory's rate, and cuBLAS's best for 8 and for 16 bits.
_BYTES_PER_US = 3.0e6
_OPERATIONS_PER_US = {8: 1.4e9, 16: 0.8e9}

# A peer may round and quantize the activations in its own way.
_PEER_SLACK = 2


class Contender(NamedTuple):
    forward: Forward
    hidden: int  # with its padding


@contextlib.contextmanager
def _excusing(name: str, where: str, failures: list[str]) -> Iterator[None]:
    """A peer can fail in any way, and only our own failure ends the run."""
    try:
        yield
    except Exception as error:
        if name == OURS:
            raise
        failures.append(f"{name} at {where}: {traceback.format_exc()}")
        leave_out(name, where, error)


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
            with _excusing(name, _title(w), failures):
                padded = w.padded(*multiples)
                made[name] = Contender(PEERS[name].make(padded), padded.hidden)
    return made


class Batch:
    """The tokens and the routing of each call in a chain."""

    def __init__(self, w: Weights, tokens: int, routing: str) -> None:
        self.weights, self.tokens, self.routing = w, tokens, routing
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
        reference = ExpertsReference(w.distinct, OPERATIONS[w.operation][0], first)
        shape = self.tokens, w.experts, w.k, w.hidden, w.intermediate
        for name, contender in among.items():
            with _excusing(name, str(self), failures):
                call = self._call_of(contender)
                fault = reference.fault(functools.partial(call, 0), 1 if name == OURS else _PEER_SLACK)
                admit(f"{w.operation} by {name}", shape, fault)
                calls[name] = call
        return calls

    def floor(self) -> float:
        """In microseconds: the larger of reading the chosen experts, and of the arithmetic."""
        w = self.weights
        chosen = statistics.mean(len(ids.unique()) for ids in self.ids)
        size: int = sum(part.nbytes for part in _pytree.tree_leaves(tuple(w.distinct[0])))
        rate = _OPERATIONS_PER_US[16 if OPERATIONS[w.operation][0] is None else 8]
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
            with _excusing(name, str(batch), failures):
                chains[index, name] = timing.Chain(call, len(batch.ids))
    times: list[dict[str, float]] = [{} for _ in batches]
    for (index, name), us in zip(chains, timing.median_times([*chains.values()], 7, 2), strict=True):
        times[index][name] = us
    return times


def summarise(results: list[dict[str, Any]]) -> None:
    def case(result: dict[str, Any]) -> tuple[Any, ...]:
        return result["operation"], result["shape"], result["tokens"]

    uniform = {case(r): r["us"][OURS] for r in results if r["routing"] == "uniform"}
    yardsticks: dict[str, Callable[[dict[str, Any]], float | None]] = {
        "an H100's floor": lambda r: r["floor_us"],
        "ours with uniform routing": lambda r: None if r["routing"] == "uniform" else uniform.get(case(r)),
        "the best peer's": lambda r: min((us for name, us in r["us"].items() if name != OURS), default=None),
    }
    counts = list(dict.fromkeys(result["tokens"] for result in results))
    for title, yardstick in yardsticks.items():
        rows: dict[str, dict[int, list[float]]] = {}
        for r in results:
            if (us := yardstick(r)) is not None:
                row = rows.setdefault(f"{r['operation']}, {r['routing']}", {})
                row.setdefault(r["tokens"], []).append(r["us"][OURS] / us)
        if rows:
            print(f"\nOur time over {title}, as a geometric mean over the layers\n")
            print(f"{'tokens':36}", *(f"{count:7}" for count in counts))
        for name, row in rows.items():
            means = (
                f"{statistics.geometric_mean(row[count]):7.3f}" if count in row else " " * 7
                for count in counts
            )
            print(f"{name:36}", *means)


def run(
    layers: Iterable[Weights], tokens: Sequence[int], kinds: Sequence[str], peers: Sequence[str], timed: bool
) -> dict[str, Any]:
    """Prints as it goes. Untimed, it only checks, which also has the peers compile their kernels."""
    title = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{title}; torch {torch.__version__}; {'µs a call' if timed else 'checks alone'}\n")
    peers = installed(peers)
    results: list[dict[str, Any]] = []
    failures: list[str] = []
    for w in layers:
        among = contenders(w, peers, failures)
        for count in tokens:
            # One token cannot favour an expert.
            batches = [Batch(w, count, kind) for kind in (kinds if count > 1 else ["uniform"])]
            if timed:
                results += map(_reported, batches, measure(batches, among, failures))
            for batch in () if timed else batches:
                print(f"{batch}: right are", ", ".join(batch.checked_calls(among, failures)), flush=True)
            # The memory of finished graphs serves nothing else until then.
            torch.cuda.empty_cache()
        del among
    summarise(results)
    return {"device": title, "results": results, "failures": failures}


def _reported(batch: Batch, times: dict[str, float]) -> dict[str, Any]:
    w, floor = batch.weights, batch.floor()
    print(
        f"{batch}: floor {floor:.2f},",
        ", ".join(f"{name} {us:.2f}" for name, us in times.items()),
        flush=True,
    )
    shape = w.experts, w.k, w.hidden, w.intermediate
    case = {"operation": w.operation, "shape": shape, "tokens": batch.tokens, "routing": batch.routing}
    return {**case, "floor_us": floor, "us": times}
