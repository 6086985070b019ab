"""Times GPU work by the method of docs/performance.md."""

import math
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree


class Rotation:
    """Copies of some tensors for calls to take in turn, so that large ones come from memory."""

    def __init__(self, tensors: Any) -> None:
        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)

        size = sum(tensor.nbytes for tensor in _pytree.tree_leaves(tensors))
        count = min(math.ceil(2**28 / max(size, 1)), 64)
        self._copies = [tensors, *(_pytree.tree_map(copy, tensors) for _ in range(count - 1))]

    def __getitem__(self, call: int) -> Any:
        return self._copies[call % len(self._copies)]


def calls_for(operations: float) -> int:
    """The length of a chain of products: a few milliseconds."""
    return min(max(int(4e12 / max(operations, 1)), 4), 128)


class Chain:
    """call(0), call(1) and so on in a graph, on the current device."""

    def __init__(self, call: Callable[[int], Any], calls: int) -> None:
        self._calls = calls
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
        """Microseconds for one call."""
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self._graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1000 / self._calls


def median_times(chains: list[Chain], replays: int = 11, warm_ups: int = 3) -> list[float]:
    """The chains take turns in a new order each round, since a card's clock follows what has just run."""
    times: dict[Chain, list[float]] = {chain: [] for chain in chains}
    shuffler = random.Random(0)
    for _ in range(warm_ups + replays):
        for chain in shuffler.sample(chains, len(chains)):
            times[chain].append(chain.replay())
    return [statistics.median(times[chain][warm_ups:]) for chain in chains]
