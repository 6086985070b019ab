"""Reads a folder of safetensors files, trusting nothing in it."""

import contextlib
import json
import os
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ADAPTER = "adapter_config.json"
_OPEN_FILES = 64


def read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, so that a byte-order mark is understood.
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return value


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file in front of a refusal that does not say where its fault is."""
    try:
        yield
    except ValueError as error:
        if str(error).startswith(f"{path.parent}{os.sep}") or f" {path.parent}" in str(error):
            raise
        raise ValueError(f"{path}: {error}") from None


def owner(key: str) -> str:
    """The name of a tensor's module."""
    return key.rpartition(".")[0]


def check_no_nan(key: str, tensor: Tensor) -> None:
    if tensor.is_floating_point() and tensor.numel() and _holds_nan(tensor):
        raise ValueError(f"{key} holds NaN; the checkpoint is damaged")


def _holds_nan(tensor: Tensor) -> bool:
    """By reductions, which need no mask. torch tests one-byte floats an element at a time."""
    if tensor.itemsize > 1:
        return bool(tensor.max().isnan())
    if tensor.dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu):
        positive = tensor.dtype == torch.float8_e4m3fn and tensor.view(torch.int8).max() == 0x7F
        return bool(positive or tensor.view(torch.uint8).max() == 0xFF)
    return any(piece.isnan().any() for piece in tensor.reshape(-1).split(2**22))


def _check_inside(name: Any, named_by: Path) -> None:
    # By name, since the Hub's cache is made of links that do lead out of the folder.
    if not isinstance(name, str) or os.path.isabs(name) or ".." in PurePosixPath(name).parts:
        raise ValueError(f"{named_by} points outside its folder, at {name!r}")


def read_index(path: Path) -> dict[str, str]:
    listed = read_json(path).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise ValueError(f"{path} has no weight_map of tensors to files")
    for name in listed.values():
        _check_inside(name, path)
    return listed


def entry_file(folder: Path, names: Collection[str], variant: str | None = None) -> str:
    """The file of weights, or the index, that transformers would read. The folder has these names.

    transformers' own search is not used, since it takes no byte-order mark, and no file of another name.
    """
    if (named := read_json(folder / "config.json").get("transformers_weights")) is not None:
        _check_inside(named, folder / "config.json")
        return str(named)
    infix = f".{variant}" if variant else ""
    single, index = f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"
    if single in names:
        # An index is stale beside it, unless it counts that file among its shards.
        return index if index in names and f'"{single}"'.encode() in (folder / index).read_bytes() else single
    if index in names:
        return index
    # transformers would read the pickles, so a file of another name beside them may hold other weights.
    pickled = "pytorch_model.bin" in names or "pytorch_model.bin.index.json" in names
    for suffix in (".safetensors.index.json", ".safetensors"):
        others = [name for name in names if name.endswith(suffix) and not name.startswith((".", "adapter_"))]
        if others and not variant and not pickled:
            if len(others) > 1 or "-of-" in others[0]:
                raise ValueError(f"{folder} has {', '.join(sorted(others)[:3])}, and no {index} to list them")
            return others[0]
    raise ValueError(f"{folder} has no {single} or {index}; only safetensors weights are read")


class Stored(NamedTuple):
    """A tensor, as its file's header has it."""

    path: Path
    shape: tuple[int, ...]
    dtype: str

    @property
    def holds_values(self) -> bool:
        """Whether these are floats that need no scale."""
        return self.dtype in ("F64", "F32", "F16", "BF16")


class Source:
    """Every file's header is checked at once, and tensors are read when they are asked for."""

    def __init__(self, folder: Path, shards: Collection[Path], listed: dict[str, str] | None = None) -> None:
        self.folder, self.shards = folder, shards
        self.stored: dict[str, Stored] = {}
        self._open_files: dict[Path, Any] = {}
        places = {name: folder / name for name in set((listed or {}).values())}
        homes = {key: places[name] for key, name in (listed or {}).items()}
        for path in shards:
            file = self._open(path)
            for key in file.offset_keys():
                if homes.get(key, path) == path:
                    header = file.get_slice(key)
                    self.stored[key] = Stored(path, tuple(header.get_shape()), header.get_dtype())
        if absent := homes.keys() - self.stored.keys():
            key = min(absent)
            raise ValueError(f"the tensor {key} is missing from {homes[key]}, where the index puts it")

    @staticmethod
    def in_folder(folder: Path, variant: str | None = None) -> "Source":
        entry = folder / entry_file(folder, os.listdir(folder), variant)
        if (folder / ADAPTER).exists():
            warnings.warn(
                f"{folder / ADAPTER} describes an adapter, which transformers applies and narrowcast does "
                "not; merge it into the float model first",
                stacklevel=1,
            )
        if entry.suffix != ".json":
            return Source(folder, [entry])
        listed = read_index(entry)
        return Source(folder, [folder / name for name in sorted(set(listed.values()))], listed)

    def tensor(self, key: str) -> Tensor:
        path = self.stored[key].path
        try:
            result: Tensor = self._open(path).get_tensor(key)
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{key} cannot be read from {path}: {error}") from None
        return result

    def check_not_a_state_dict(self) -> None:
        if any(key.endswith(".weight_codes") for key in self.stored):
            raise ValueError(
                f"{self.folder} holds a state dict of narrowcast's layers, and not their schemes; call "
                "quantize_model as before and then load_state_dict, or convert the float checkpoint"
            )

    def _open(self, path: Path) -> Any:
        """Opening a file parses its whole header, so the latest ones stay open."""
        file = self._open_files.pop(path, None) or _open_shard(path)
        self._open_files[path] = file
        if len(self._open_files) > _OPEN_FILES:
            del self._open_files[next(iter(self._open_files))]
        return file


def _open_shard(path: Path) -> Any:
    try:
        if not path.exists():
            raise ValueError(f"the shard {path} is missing")
        if not path.is_file():
            raise ValueError(f"the shard {path} is a directory, or something else that is not a file")
        # safetensors reports every failure to open a file as its absence.
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise ValueError(f"the shard {path} is a Git LFS pointer; run git lfs pull")
        # A mapped file would stay in memory for as long as any tensor from it.
        return safe_open(path, "pt", backend="pread")
    except OSError as error:
        raise ValueError(f"the shard {path} cannot be read: {error.strerror or error}") from None
    except SafetensorError as error:
        raise ValueError(f"the shard {path} is truncated or damaged ({error}); get it again") from None
