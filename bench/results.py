"""Reads what the benchmarks write."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Results:
    device: str
    times: dict[str, float]  # microseconds, by "operation/shape"
    floors: dict[str, float]  # where the benchmark has one


def _from_binary(data: Any) -> Results:
    runs = [run for run in data["benchmarks"] if run["run_type"] == "iteration" and "us" in run]
    named = {run["name"].partition("/iterations:")[0]: run for run in runs}
    floors = {name: float(run["floor_us"]) for name, run in named.items() if "floor_us" in run}
    return Results(data["context"]["device"], {name: float(run["us"]) for name, run in named.items()}, floors)


def _from_script(data: Any) -> Results:
    times: dict[str, float] = {}
    for result in data["results"]:
        operation = f"{result['operation']} by " if "operation" in result else ""
        shape = "x".join(map(str, result["shape"]))
        times |= {f"{operation}{name}/{shape}": float(time) for name, time in result["us"].items()}
    return Results(data["device"], times, {})


def read(path: Path) -> Results:
    """The JSON of narrowcast-bench or of `narrowcast bench`. Exits on any other file."""
    try:
        data = json.loads(path.read_bytes())
        results = _from_binary(data) if "benchmarks" in data else _from_script(data)
    except OSError as error:
        raise SystemExit(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SystemExit(f"{path} is not the JSON of one of narrowcast's benchmarks ({error!r})") from None
    if not all(0 < time < math.inf for time in results.times.values()):
        raise SystemExit(f"{path} holds a time that is not a positive number")
    return results
