"""The tuning table on disk. docs/matmul.md gives its format."""

import json
import os
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from narrowcast._core.checks import PathLike
from narrowcast._core.library import native

FORMAT = "narrowcast-tuning"
VERSION = 1
_KEY = {"device": str, "types": str, "n": int, "k": int}
_FIELDS = {**_KEY, "first_m": int, "last_m": int, "plan": str}

# A plan of None clears its range when it is merged.
Entry = dict[str, Any]

# The loaded table and its devices, until a product shows which GPU is in use.
_unchecked: list[tuple[Path, set[str]]] = []


class TuningWarning(UserWarning):
    """A tuning table, or a plan, could not be used."""


def default_path() -> Path:
    if path := os.environ.get("NARROWCAST_TUNING"):
        return Path(path)
    return Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "narrowcast", "tuning.json"
    )


def read(path: Path) -> dict[str, Any]:
    """The whole table, or an empty one if there is no file. Raises ValueError for any other file."""
    try:
        table = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {"format": FORMAT, "version": VERSION, "entries": []}
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"the tuning table {path} cannot be read ({error})") from None
    if not isinstance(table, dict) or table.get("format") != FORMAT:
        raise ValueError(f"{path} is not a narrowcast tuning table")
    if table.get("version") != VERSION:
        raise ValueError(
            f"the tuning table {path} has version {table.get('version')!r}, and this release reads {VERSION}"
        )
    if not isinstance(table.get("entries"), list):
        raise ValueError(f"the tuning table {path} has no list of entries")
    for number, entry in enumerate(table["entries"], 1):
        for name, kind in _FIELDS.items():
            value = entry.get(name) if isinstance(entry, dict) else None
            if not _is_valid(value, kind):
                raise ValueError(f"entry {number} of the tuning table {path} has {value!r} for its {name}")
    return table


def _is_valid(value: Any, kind: type) -> bool:
    if kind is int:
        return type(value) is int and 0 <= value < 2**63
    return isinstance(value, str) and value.isprintable()


def load_tuning(path: PathLike | None = None) -> None:
    """Makes products follow this table from now on. Importing narrowcast loads the default one.

    A table that cannot be used gives a TuningWarning, and the cost model.
    """
    where = default_path() if path is None else Path(path)
    entries = []
    try:
        entries = read(where)["entries"]
        if path is not None and not where.exists():
            raise ValueError(f"there is no tuning table {where}")
    except ValueError as error:
        _warn(str(error))
    if unknown := sorted({entry["plan"] for entry in entries if not native.is_plan(entry["plan"])}):
        _warn(f"the tuning table {where} has plans that this release does not know, such as {unknown[0]!r}")
    native.install_table(*(tuple(entry[name] for name in _FIELDS) for entry in entries))
    _unchecked[:] = [(where, {entry["device"] for entry in entries})] if entries else []


def check_device(tensor: torch.Tensor) -> None:
    """Warns once if the table is from other GPUs. Asking at import would start the GPU's runtime."""
    if torch.compiler.is_compiling() or not _unchecked or not tensor.is_cuda:
        return
    tables, _unchecked[:] = _unchecked[:], []
    name = torch.cuda.get_device_name(tensor.device)
    for path, devices in tables:
        if name not in devices:
            _warn(f"the tuning table {path} is for {', '.join(sorted(devices))}, and this GPU is {name}")


def _warn(problem: str) -> None:
    warnings.warn(f"{problem}; the cost model chooses plans instead", TuningWarning, stacklevel=3)


def _without(entries: Iterable[Entry], new: Entry) -> Iterator[Entry]:
    """The entries, less the range that `new` covers."""
    for old in entries:
        if any(old[name] != new[name] for name in _KEY):
            yield old
            continue
        if old["first_m"] < new["first_m"]:
            yield {**old, "last_m": min(old["last_m"], new["first_m"] - 1)}
        if old["last_m"] > new["last_m"]:
            yield {**old, "first_m": max(old["first_m"], new["last_m"] + 1)}


def merge(path: Path, additions: Iterable[Entry]) -> None:
    """Adds to the file, whoever else is doing so. A file that `read` refuses is left as it is."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        table = read(path)
        for new in additions:
            table["entries"] = [*_without(table["entries"], new), *([new] if new["plan"] else [])]
        table["entries"].sort(key=lambda entry: [entry[name] for name in _FIELDS])
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            with draft.open("x", encoding="utf-8") as file:
                file.write(json.dumps(table, indent=1) + "\n")
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
