"""Writes a checkpoint so that it appears whole or not at all."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from narrowcast._checkpoint.companions import Companions
from narrowcast._checkpoint.source import INDEX, SINGLE

# What transformers' models, tokenizers and processors save.
_CHECKPOINT_FILE = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(generation_|tokenizer_|(video_)?preprocessor_|processor_)?config\.json"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens|chat_template)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)


class Draft:
    """A hidden folder that fills with shards."""

    def __init__(self, folder: Path, shard_bytes: int) -> None:
        self.folder = folder
        self.total_bytes = 0
        self._shard_bytes = shard_bytes
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []

    def add(self, tensors: dict[str, Tensor]) -> None:
        """They go into one shard."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > self._shard_bytes:
            self._flush()
        self._pending |= tensors
        self._pending_bytes += size
        self.total_bytes += size
        if self._pending_bytes >= self._shard_bytes:
            self._flush()

    def finish(self, config: dict[str, Any]) -> None:
        if self._pending:
            self._flush()
        count = len(self._shards)
        names = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
        for index, name in enumerate(names):
            (self.folder / f"{index}.part").rename(self.folder / (name if count > 1 else SINGLE))
        if count > 1:
            files = {key: name for name, keys in zip(names, self._shards, strict=True) for key in keys}
            self._write_json(INDEX, {"metadata": {"total_size": self.total_bytes}, "weight_map": files})
        # Last, since no tool takes a folder without it for a model.
        self._write_json("config.json", config)

    def _flush(self) -> None:
        path = self.folder / f"{len(self._shards)}.part"
        save_file(self._pending, path, metadata={"format": "pt"})
        path.chmod(self.folder.stat().st_mode & 0o666)  # safetensors may ignore the umask
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def _write_json(self, name: str, value: dict[str, Any]) -> None:
        (self.folder / name).write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _foreign(target: Path, companions: Companions) -> Iterator[str]:
    """What replacing the folder would lose: all but a checkpoint's files, and copies of the source's."""
    kept = set(companions.kept)
    folders = {parent.as_posix() for name in kept for parent in Path(name).parents}
    for path in target.rglob("*"):
        name = path.relative_to(target).as_posix()
        if path.is_dir():
            known = name in folders
        else:
            known = bool(_CHECKPOINT_FILE.fullmatch(name)) or (
                name in kept and path.is_file() and companions.is_copy(name, path)
            )
        if not known:
            yield name


def _check_free(target: Path, sources: Iterable[Path], companions: Companions, overwrite: bool) -> None:
    if any(path.resolve().is_relative_to(target) for path in sources):
        raise ValueError(f"{target} holds the source; choose another destination")
    # The result takes its place by a rename.
    if target == Path.cwd() or target.is_mount():
        raise ValueError(f"{target} is the current folder or a mount point; choose a new folder inside it")
    inside = list(target.iterdir()) if target.is_dir() else [target] * target.exists()
    if not inside:
        return
    names = {path.name for path in inside}
    foreign = next(_foreign(target, companions), None)
    if foreign or "config.json" not in names or not names & {SINGLE, INDEX}:
        raise ValueError(
            f"{target} exists and is not a checkpoint alone{f' (it holds {foreign})' if foreign else ''}, "
            "so it is never replaced; choose another"
        )
    if not overwrite:
        raise ValueError(f"{target} exists; choose another destination, or ask to overwrite it")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace(target: Path, folder: Path) -> None:
    old = folder.with_suffix(".replaced")
    try:
        if target.exists():
            target.rename(old)
        folder.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
    shutil.rmtree(old, ignore_errors=True)


@contextlib.contextmanager
def drafting(
    destination: Path, sources: list[Path], companions: Companions, shard_bytes: int, overwrite: bool
) -> Iterator[Draft]:
    """The draft takes the destination's name when the block ends, and is removed if the block fails."""
    target = destination.expanduser().resolve()
    _check_free(target, sources, companions, overwrite)
    folder = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        folder.mkdir(parents=True)
        companions.copy_to(folder)
        yield Draft(folder, shard_bytes)
        for path in (*folder.rglob("*"), folder):
            _sync(path)
        _check_free(target, sources, companions, overwrite)  # it may have appeared meanwhile
        _replace(target, folder)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OSError(f"{target} could not be written, and is as it was: {reason}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
