"""The files that a model needs beside its weights, such as its tokenizer's."""

import codecs
import dataclasses
import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from narrowcast._checkpoint.source import ADAPTER, Source, read_json

_CODE = re.compile(r"\.(py|pyc|ipynb|sh|so|dll)$")
_WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|pkl|h5|msgpack|ot|onnx|onnx_data|gguf|tflite|mlmodel|nemo)"
    r"(\.index(\.\w+)?\.json)?$"
)
# The same model in another form, or at another step of its training.
_COPIES = re.compile(r"original|metal|onnx|openvino|coreml|checkpoint-\d+|global_step\d+|__pycache__")
_PIPELINE_STAGE = re.compile(r"\d+_\w+")  # of sentence-transformers, as in 2_Dense


def is_companion(name: str) -> bool:
    """By its path from the model's folder."""
    *folders, leaf = parts = PurePosixPath(name).parts
    if any(part.startswith(".") for part in parts) or any(map(_COPIES.fullmatch, folders)):
        return False
    if _WEIGHTS.search(leaf):
        return bool(folders) and (".safetensors" in leaf or _PIPELINE_STAGE.fullmatch(folders[0]) is not None)
    return name not in ("config.json", ADAPTER) and not _CODE.search(leaf)


@dataclasses.dataclass(frozen=True)
class Companions:
    folder: Path
    kept: tuple[str, ...]
    left_out: tuple[str, ...]

    def copy_to(self, destination: Path) -> None:
        for name in self.kept:
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(".json"):
                (destination / name).write_bytes(self._json(name))
            else:
                shutil.copyfile(self.folder / name, destination / name)

    def is_copy(self, name: str, path: Path) -> bool:
        if name.endswith(".json"):
            return path.read_bytes() == self._json(name)
        return filecmp.cmp(self.folder / name, path, shallow=False)

    def _json(self, name: str) -> bytes:
        """transformers cannot read JSON that starts with a byte-order mark."""
        return (self.folder / name).read_bytes().removeprefix(codecs.BOM_UTF8)


def _is_same_kind(folder: Path, model_type: str | None) -> bool:
    try:
        return bool(read_json(folder / "config.json").get("model_type") == model_type)
    except ValueError:
        return False


def _entries(folder: Path, model_type: str | None, destination: Path) -> Iterator[tuple[str, bool]]:
    """Each file, and whether it is kept. A folder that is left out whole is one entry."""
    for root, folders, leaves in os.walk(folder, followlinks=True):
        for leaf in list(folders):
            path = Path(root, leaf)
            name, real = path.relative_to(folder).as_posix(), path.resolve()
            loops = any(each.resolve().is_relative_to(real) for each in path.parents)
            if (
                loops
                or real == destination
                or not is_companion(f"{name}/_")
                or _is_same_kind(path, model_type)
            ):
                folders.remove(leaf)
                if real != destination:
                    yield f"{name}/", False
        for path in (Path(root, leaf) for leaf in leaves):
            name = path.relative_to(folder).as_posix()
            yield name, is_companion(name) and path.is_file()


def companions_of(source: Source, model_type: str | None, destination: Path, remote: list[str]) -> Companions:
    """`remote` names the Hub's files, of which not all were fetched."""
    entries = dict.fromkeys(remote, False) | dict(
        _entries(source.folder, model_type, destination.expanduser().resolve())
    )
    replaced = {"config.json", *(path.relative_to(source.folder).as_posix() for path in source.shards)}
    if len(source.shards) > 1:
        replaced.add("model.safetensors.index.json")
    names = sorted(entries.keys() - replaced)
    return Companions(
        source.folder,
        kept=tuple(name for name in names if entries[name]),
        left_out=tuple(name for name in names if not entries[name]),
    )
