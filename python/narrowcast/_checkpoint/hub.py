"""Finds a checkpoint's folder, and fetches from the Hugging Face Hub only the files that are needed."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub

from narrowcast._checkpoint.companions import is_companion
from narrowcast._checkpoint.source import entry_file, read_index
from narrowcast._core.checks import PathLike

DOWNLOAD_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")


def _listing(name: str, options: dict[str, Any]) -> list[str] | None:
    """None where the Hub cannot be asked, so that its cache must do."""
    if options.get("local_files_only"):
        return None
    try:
        asked = {key: options.get(key) for key in ("revision", "token")}
        return list(huggingface_hub.list_repo_files(name, **asked))
    except Exception:  # the HTTP client, and so its errors, change with the version
        return None


def _download(name: str, patterns: Iterable[str], options: dict[str, Any]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), **options))
    except Exception as error:  # likewise
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name} is not a folder, and the Hugging Face Hub did not give it: {reason}"
        ) from None


def find_folder(
    source: PathLike,
    *,
    companions: bool = False,
    subfolder: str = "",
    variant: str | None = None,
    **options: Any,
) -> tuple[Path, list[str]]:
    """The local folder, and the names of all its files on the Hub if it is from there."""
    folder = Path(source).expanduser() / subfolder
    if folder.is_dir():
        return folder, []
    if folder.exists() or not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise ValueError(f"{folder} is not a folder; give the one that holds config.json")
    prefix = f"{subfolder.strip('/')}/" if subfolder else ""
    if (listing := _listing(source, options)) is None:
        return _download(source, [f"{prefix}config.json"], options) / subfolder, []

    def fetch(names: Iterable[str]) -> Path:
        return _download(source, [glob.escape(prefix + name) for name in names], options) / subfolder

    names = [name.removeprefix(prefix) for name in listing if name.startswith(prefix)]
    top = [name for name in names if "/" not in name]
    folder = fetch(["config.json", *(name for name in top if re.search(r"(config|index.*)\.json$", name))])
    entry = entry_file(folder, top, variant)
    shards = set(read_index(folder / entry).values()) if entry.endswith(".json") else {entry}
    return fetch([*shards, *(filter(is_companion, names) if companions else ())]), names
