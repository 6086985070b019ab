"""What a benchmark has measured, in the one JSON form that docs/performance.md describes."""

import contextlib
import importlib.metadata
import json
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from narrowcast._core.library import native

OURS = "narrowcast"
_PEERS = ("vllm", "sglang", "humming-kernels", "deep_gemm", "torchao", "transformers")

Result = dict[str, Any]


class Record:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.results: list[Result] = []
        self.failures: list[str] = []  # of peers, with their tracebacks

    def add(
        self, operation: str, shape: Sequence[int], us: dict[str, float], variant: str = "", **more: Any
    ) -> Result:
        """`us` has the microseconds of each contender."""
        self.results.append({"operation": operation, "shape": [*shape], "variant": variant, "us": us, **more})
        return self.results[-1]


def _versions() -> dict[str, str]:
    versions = {OURS: native.version, "torch": str(torch.__version__)}
    for name in _PEERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@contextlib.contextmanager
def recording(path: Path | None, device: torch.device) -> Iterator[Record]:
    """A run that fails or is stopped still writes what it has."""
    if path is not None and not path.parent.is_dir():
        raise NotADirectoryError(f"{path} cannot be written, since {path.parent} is not a folder")
    on_gpu = device.type == "cuda"
    title = torch.cuda.get_device_name(device) if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    record, versions = Record(device), _versions()
    print(f"{title}; {', '.join(map(' '.join, versions.items()))}\n", flush=True)
    try:
        yield record
    finally:
        if path is not None and (record.results or record.failures):
            parts = {"versions": versions, "results": record.results, "failures": record.failures}
            path.write_text(json.dumps({"device": title, **parts}, indent=1), encoding="utf-8")


def sizes(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def show(result: Result) -> None:
    floor = {"floor": result["floor_us"]} if "floor_us" in result else {}
    case = " ".join(filter(None, (result["operation"], sizes(result["shape"]), result["variant"])))
    times = ", ".join(f"{name} {us:.2f}" for name, us in (floor | result["us"]).items())
    print(f"{case}: {times} µs", flush=True)


def best_peer(result: Result, but: Iterable[str] = ()) -> float | None:
    """The least time among the other contenders."""
    return min((us for name, us in result["us"].items() if name not in (OURS, *but)), default=None)


def show_means(title: str, results: Sequence[Result], ratio: Callable[[Result], float | None]) -> None:
    """A row for each operation and variant, and a column for each first size, which counts the tokens."""
    rows: dict[str, dict[int, list[float]]] = {}
    for result in results:
        if (value := ratio(result)) is not None:
            row = rows.setdefault(f"{result['operation']} {result['variant']}", {})
            row.setdefault(result["shape"][0], []).append(value)
    counts = sorted({count for row in rows.values() for count in row})
    if rows:
        print(f"\n{title}, as a geometric mean over the layers\n")
        print(f"{'tokens':40}", *(f"{count:7}" for count in counts))
    for name, row in rows.items():
        means = {count: f"{statistics.geometric_mean(each):7.3f}" for count, each in row.items()}
        print(f"{name:40}", *(means.get(count, " " * 7) for count in counts))


def ours_over(other: Callable[[Result], float | None]) -> Callable[[Result], float | None]:
    return lambda result: (us := other(result)) and result["us"][OURS] / us
