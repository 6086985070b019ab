"""Reads what the benchmarks write, today and in release 0.1."""

import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

OURS = "narrowcast"
_YARDSTICKS = ("bf16", "_scaled_mm", "_scaled_mm and gate")


class Key(NamedTuple):
    operation: str
    shape: tuple[int, ...]
    variant: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.operation, "x".join(map(str, self.shape)), self.variant)))


@dataclasses.dataclass(frozen=True)
class Results:
    device: str
    versions: dict[str, str]
    cases: dict[Key, dict[str, Any]]  # each has "us", with the microseconds of each contender
    failures: list[str]  # each begins with a peer's name and " at "


def _from_google(data: Any) -> Iterator[dict[str, Any]]:
    """The binary's --benchmark_out, which is Google Benchmark's own form."""
    for run in data["benchmarks"]:
        if run["run_type"] == "iteration" and "us" in run:
            operation, shape, *variant = run["name"].partition("/iterations:")[0].split("/")
            case = {"operation": operation, "shape": shape.split("x"), "variant": "/".join(variant)}
            yield case | {"us": {OURS: run["us"]}}


def _by_operation(result: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """In release 0.1, `bench linear` wrote one result for each shape, with ours under their short names."""
    if "operation" in result:
        yield result
        return
    for name, us in result["us"].items():
        if name not in _YARDSTICKS and " by " not in name:
            full = name if name.startswith("weights_") else f"linear_{name}"
            operation = "gated_fp8_tensor" if name == "gated" else full
            yield {"operation": operation, "shape": result["shape"], "us": {OURS: us}}


def _parsed(data: Any) -> Results:
    if "benchmarks" in data:
        device, every = data["context"]["device"], _from_google(data)
    else:
        device, every = data["device"], (each for result in data["results"] for each in _by_operation(result))
    cases = {Key(r["operation"], tuple(map(int, r["shape"])), r.get("variant", "")): r for r in every}
    return Results(device, data.get("versions", {}), cases, data.get("failures", []))


def read(path: Path) -> Results:
    """Exits on a file that no benchmark wrote."""
    try:
        results = _parsed(json.loads(path.read_bytes()))
        positive = all(0 < us < math.inf for case in results.cases.values() for us in case["us"].values())
    except OSError as error:
        raise SystemExit(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SystemExit(f"{path} is not the JSON of one of narrowcast's benchmarks ({error!r})") from None
    if not positive:
        raise SystemExit(f"{path} holds a time that is not a positive number")
    return results
