"""Reads a folder of safetensors files, trusting nothing in it."""

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from safetensors import SafetensorError, safe_open
from torch import Tensor

from narrowcast._checks import PathLike

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
# What a model needs beside its weights. None of it is code.
COMPANIONS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.md", "LICENSE*", "NOTICE*")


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


def _local_folder(source: PathLike) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise ValueError(f"{source} is not a folder; give the one that holds config.json")
    try:
        wanted = ["*.safetensors", *COMPANIONS]
        unwanted = ["*/*", "consolidated*"]
        return Path(
            huggingface_hub.snapshot_download(source, allow_patterns=wanted, ignore_patterns=unwanted)
        )
    except Exception as error:  # the HTTP client, and so its errors, change with the version
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{source} is not a folder, and the Hugging Face Hub did not give it: {reason}"
        ) from None


class Source:
    """Every file's header is checked at once, and tensors are read when they are asked for."""

    def __init__(self, source: PathLike) -> None:
        self.folder = _local_folder(source)
        self.config = read_json(self.folder / "config.json")
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.files: dict[str, Path] = {}
        listed = self._index()
        for name in sorted(set(listed.values())) or [SINGLE]:
            with self._open(self.folder / name) as file:
                for key in file.offset_keys():
                    if listed.get(key, name) == name:
                        self.files[key] = self.folder / name
                        self.shapes[key] = tuple(file.get_slice(key).get_shape())
        if absent := listed.keys() - self.files.keys():
            key = min(absent)
            raise ValueError(
                f"the tensor {key} is missing from {self.folder / listed[key]}, where {INDEX} puts it"
            )

    def tensor(self, key: str) -> Tensor:
        with self._open(self.files[key]) as file:
            result: Tensor = file.get_tensor(key)
        return result

    def quantization(self) -> dict[str, Any] | None:
        """The settings, wherever the tool that wrote them put them."""
        if any(key.endswith(".weight_codes") for key in self.files):
            raise ValueError(
                f"{self.folder} holds a state dict of narrowcast's layers, and not their schemes; call "
                "quantize_model as before and then load_state_dict, or convert the float checkpoint"
            )
        for holder in (self.config, self.config.get("text_config")):
            if isinstance(holder, dict) and (settings := holder.get("quantization_config")) is not None:
                if not isinstance(settings, dict):
                    raise ValueError(
                        f"quantization_config in {self.folder / 'config.json'} must be an object"
                    )
                return settings
        for name, method in (("hf_quant_config.json", "modelopt"), ("quantize_config.json", "gptq")):
            if (self.folder / name).exists():
                return {"quant_method": method, **read_json(self.folder / name)}
        return None

    def _index(self) -> dict[str, str]:
        path = self.folder / INDEX
        if not path.exists():
            if not (self.folder / SINGLE).exists():
                raise ValueError(
                    f"{self.folder} has no {SINGLE} or {INDEX}; only safetensors weights are read"
                )
            return {}
        listed = read_json(path).get("weight_map")
        if not isinstance(listed, dict) or not listed:
            raise ValueError(f"{path} has no weight_map of tensors to files")
        # By name, since the Hub's cache is made of links that do lead out of the folder.
        for name in listed.values():
            if not isinstance(name, str) or os.path.isabs(name) or ".." in PurePosixPath(name).parts:
                raise ValueError(f"{path} points outside its folder, at {name!r}")
        return listed

    @staticmethod
    def _open(path: Path) -> Any:
        if not path.is_file():
            raise ValueError(f"the shard {path} is missing")
        try:
            # A mapped file would stay in memory for as long as any tensor from it.
            return safe_open(path, "pt", backend="pread")
        except (SafetensorError, OSError) as error:
            raise ValueError(f"the shard {path} is truncated or damaged ({error}); get it again") from None
