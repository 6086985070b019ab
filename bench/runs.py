"""The saved results of the manual's parts, and what its tables work out from them."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import results
from results import OURS, Key

Case = dict[str, Any]
Ratio = Callable[[Case], float | None]

# A contender's name in the manual, and the package that it comes from.
PEERS = {
    "vllm": ("vLLM", "vllm"),
    "sglang": ("SGLang", "sglang"),
    "compile": ("`torch.compile`", "torch"),
    "torch": ("torch", "torch"),
    "int4pack": ("torch", "torch"),
    "machete": ("Machete", "vllm"),
    "marlin": ("Marlin", "vllm"),
    "cutlass": ("CUTLASS", "vllm"),
    "triton": ("Triton", "vllm"),
    **dict.fromkeys(("deepgemm", "vllm_deepgemm", "deep_gemm"), ("DeepGEMM", "vllm")),
    **dict.fromkeys(("humming", "humming_indexed", "humming_grouped"), ("Humming", "humming-kernels")),
}
_PACKAGES = {
    "torch": "torch",
    "transformers": "transformers",
    "vllm": "vLLM",
    "sglang": "SGLang",
    "deep_gemm": "DeepGEMM",
    "humming-kernels": "Humming",
}


class Missing(Exception):
    """A table needs a result that no file holds."""


def joined(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


class Run:
    """A part's NAME.json, and any NAME.MORE.json, so that a long part can be run in pieces."""

    def __init__(self, folder: Path, name: str) -> None:
        paths = [*folder.glob(f"{name}.json"), *sorted(folder.glob(f"{name}.*.json"))]
        if not paths:
            raise Missing(f"there is no {name}.json")
        pieces = [results.read(path) for path in paths]
        if any((each.device, each.versions) != (pieces[0].device, pieces[0].versions) for each in pieces):
            raise SystemExit(f"{joined(map(str, paths))} are not of one device and one set of releases")
        self._name, self._device, self._versions = name, pieces[0].device, pieces[0].versions
        self.cases = {key: case for piece in pieces for key, case in piece.cases.items()}
        self._failed = [failure.partition(" at ")[0] for piece in pieces for failure in piece.failures]

    def case(self, operation: str, shape: Sequence[int], variant: str = "") -> Case:
        if (key := Key(operation, tuple(shape), variant)) not in self.cases:
            raise Missing(f"{self._name}.json lacks {key}")
        return self.cases[key]

    def some(self, operation: str, shapes: Iterable[Sequence[int]], variant: str = "") -> list[Case]:
        return [self.case(operation, shape, variant) for shape in shapes]

    def caption(self, *packages: str) -> str:
        """It names the releases of those packages, and of the peers that ran, and any peer that failed."""
        contenders = {part for case in self.cases.values() for name in case["us"] for part in name.split("/")}
        used = {"torch", "deep_gemm", *packages, *(PEERS[name][1] for name in contenders & {*PEERS})}
        releases = [
            f"{title} {self._versions[name].partition('+')[0]}"
            for name, title in _PACKAGES.items()
            if name in used and name in self._versions
        ]
        text = f"Measured on one {self._device}{f', with {joined(releases)}' if releases else ''}."
        failed = [f"`{name}`" for name in dict.fromkeys(self._failed)]
        return f"{text} Some cases leave out {joined(failed)}, which failed there." if failed else text


def peers_in(cases: Iterable[Case]) -> list[str]:
    return list(dict.fromkeys(PEERS[name][0] for case in cases for name in case["us"] if name in PEERS))


def speed_up(*names: str) -> Ratio:
    """The least time among those contenders, over ours."""
    return lambda case: min(
        (us / case["us"][OURS] for name, us in case["us"].items() if name in names), default=None
    )


OVER_BEST_PEER = speed_up(*PEERS)


def over_floor(case: Case) -> float:
    return float(case["us"][OURS] / case["floor_us"])


def mean(ratios: Iterable[float | None]) -> float | None:
    """There is none unless every shape has a figure, or two cells would cover different shapes."""
    each = list(ratios)
    return None if None in each else statistics.geometric_mean(filter(None, each))


def time_ratios(cases: Iterable[Case], others: Iterable[Case]) -> list[float]:
    return [case["us"][OURS] / other["us"][OURS] for case, other in zip(cases, others, strict=True)]


def lead(value: float | None) -> str:
    """A speed-up, in bold where we lose."""
    return "" if value is None else f"**{value:.2f}**" if round(value, 2) < 1 else f"{value:.2f}"


def table(heading: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    def cell(value: object) -> str:
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    first, *others = ([*map(cell, line)] for line in (heading, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in (first, ["---"] * len(first), *others))
