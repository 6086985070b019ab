"""Times GPU work by the method of docs/performance.md."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.utils import _pytree


class Rotation:
    """Copies of some tensors for calls to take in turn, so that large ones come from a GPU's memory."""

    def __init__(self, tensors: Any) -> None:
        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

        leaves = _pytree.tree_leaves(tensors)
        size = sum(tensor.nbytes for tensor in leaves)
        count = min(math.ceil(2**28 / max(size, 1)), 64) if leaves[0].is_cuda else 1
        self._copies = [tensors, *(_pytree.tree_map(copy, tensors) for _ in range(count - 1))]

    def __len__(self) -> int:
        return len(self._copies)

    def __getitem__(self, call: int) -> Any:
        return self._copies[call % len(self._copies)]


def calls_for(operations: float) -> int:
    """The length of a chain of products: a few milliseconds."""
    return min(max(int(4e12 / max(operations, 1)), 4), 128)


class Timed(Protocol):
    def replay(self) -> float:
        """Microseconds for one call."""


class HostChain:
    """What call(0), call(1) and so on cost the calling thread, which does not wait for a GPU."""

    def __init__(self, call: Callable[[int], Any], calls: int) -> None:
        self._call, self._calls = call, calls

    def replay(self) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(self._calls):
            self._call(index)
        return (time.perf_counter() - start) * 1e6 / self._calls


class Chain:
    """call(0), call(1) and so on in a graph, on the current device."""

    def __init__(self, call: Callable[[int], Any], calls: int) -> None:
        self._calls, self._milliseconds = calls, 0.0
        self._graph = torch.cuda.CUDAGraph()
        call(0)
        torch.cuda.synchronize()
        # torch.cuda.graph would also collect garbage, which takes longer than most measurements.
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                for index in range(calls):
                    call(index)
            finally:
                self._graph.capture_end()

    def replay(self) -> float:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # An idle GPU would wait for the host to launch the graph, which would count in a short chain's time.
        if self._milliseconds < 1:
            self._graph.replay()
        start.record()
        self._graph.replay()
        stop.record()
        stop.synchronize()
        self._milliseconds = float(start.elapsed_time(stop))
        return self._milliseconds * 1000 / self._calls


def median_times(chains: Sequence[Timed], replays: int = 11, warm_ups: int = 3) -> list[float]:
    """The chains take turns in a new order each round, since a card's clock follows what has just run."""
    times: dict[Timed, list[float]] = {chain: [] for chain in chains}
    shuffler = random.Random(0)
    for _ in range(warm_ups + replays):
        for chain in shuffler.sample(chains, len(chains)):
            times[chain].append(chain.replay())
    return [statistics.median(times[chain][warm_ups:]) for chain in chains]
