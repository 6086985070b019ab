"""A checkpoint's config.json: the model that it describes, and how that was quantized."""

import contextlib
import json
import re
import tempfile
import threading
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from narrowcast._checkpoint.source import Source, read_json
from narrowcast._core.layouts import FLOAT_DTYPES

MAX_LAYERS = 10_000
_LAYER_COUNT = re.compile(r"((n|num)_(\w+_)?|(en|de)coder_)layers?|(n|num)_blocks|depth")
# A model may have this many modules for each stored tensor, beyond the first few thousand.
_MODULES_PER_TENSOR, _FREE_MODULES = 10, 5_000
MAX_BUFFER_BYTES = 16 * 10**9
_SETTINGS_KEYS = ("quantization_config", "compression_config")
MODELOPT_FILE = "hf_quant_config.json"
BESIDE = "settings_beside"  # the key under which that file's settings join those of config.json
_SETTINGS_FILES = {
    MODELOPT_FILE: "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
}


def _usual_class(config: Any) -> Any:
    for classes in (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"architectures is {config.architectures!r}, which names none of its classes")


def check_buffers(model: torch.nn.Module, folder: Path) -> None:
    """No stored tensor bounds the masks and tables that a model works out. `model` is on the meta device."""
    stored = model.state_dict().keys()
    sizes = {name: each.nbytes for name, each in model.named_buffers() if name not in stored}
    if sum(sizes.values()) > MAX_BUFFER_BYTES:
        raise ValueError(
            f"{folder / 'config.json'} needs {sum(sizes.values()) / 1e9:.0f} GB for tables such as "
            f"{max(sizes, key=sizes.__getitem__)}; the limit is {MAX_BUFFER_BYTES / 1e9:.0f} GB"
        )


class Description:
    def __init__(self, source: Source) -> None:
        self._source, self.path = source, source.folder / "config.json"
        self.json = read_json(self.path)
        self.settings_path = self.path  # `quantization` may find them elsewhere

    def quantization(self) -> dict[str, Any] | None:
        """The settings, wherever the tool that wrote them put them."""
        for holder in (self.json, self.json.get("text_config")):
            for key in _SETTINGS_KEYS:
                if isinstance(holder, dict) and (settings := holder.get(key)) is not None:
                    if not isinstance(settings, dict):
                        raise ValueError(f"{key} in {self.path} must be an object")
                    # A compression_config may describe only the sparsity of floats.
                    if key == "quantization_config" or settings.keys() & {
                        "config_groups",
                        "quantization_config",
                    }:
                        return self._with_modelopt_file(settings)
        for name, method in _SETTINGS_FILES.items():
            if (path := self.path.with_name(name)).exists():
                self.settings_path = path
                return {"quant_method": method, **read_json(path)}
        self._source.check_not_a_state_dict()
        return None

    def _with_modelopt_file(self, settings: dict[str, Any]) -> dict[str, Any]:
        """ModelOpt may leave the settings of its source in config.json, or only a summary of its own."""
        settings = {key: value for key, value in settings.items() if key != BESIDE}
        if (path := self.path.with_name(MODELOPT_FILE)).exists():
            settings[BESIDE] = read_json(path) | {"quant_method": "modelopt"}
        return settings

    def model(self, **options: Any) -> tuple[Any, Any, dict[str, Any]]:
        """The model's class, its config with no quantization, and the options that were not the config's."""
        inert, kind = self._inert(self.json), self.json.get("model_type")
        names = self.json.get("architectures")
        named: Any = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
        if not (isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)):
            named = None
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            if getattr(named, "config_class", None) is None:
                raise ValueError(
                    f"{self.path} has model_type {kind!r}, which transformers {transformers.__version__} "
                    "does not know; upgrade it, since code in a checkpoint is never run"
                )
            kind = inert["model_type"] = named.config_class.model_type
        with self.building(), tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(inert), encoding="utf-8")
            config, unused = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=False, return_unused_kwargs=True, **options
            )
            # transformers takes a few configs for those of another model.
            if named is None or type(config) is not transformers.CONFIG_MAPPING[kind]:
                named = _usual_class(config)
        if config.dtype not in FLOAT_DTYPES:
            config.dtype = torch.float32
        return named, config, {key: value for key, value in unused.items() if key in options}

    def _inert(self, config: dict[str, Any]) -> dict[str, Any]:
        """An implementation's name may be that of code on the Hub."""
        for key, value in config.items():
            if type(value) is int and value > MAX_LAYERS and _LAYER_COUNT.fullmatch(key):
                raise ValueError(f"{self.path} has {key} {value}; the limit is {MAX_LAYERS} layers")
        dropped = ("auto_map", "configuration_files", "transformers_weights", *_SETTINGS_KEYS)
        return {
            key: self._inert(value) if isinstance(value, dict) else value
            for key, value in config.items()
            if key not in dropped and "_implementation" not in key
        }

    def empty_model(self) -> Any:
        kind, config, _ = self.model()
        with self.building(), torch.device("meta"):
            return kind._from_config(config, dtype=config.dtype)

    def float_model(self, device: torch.device, **options: Any) -> Any:
        """Of a checkpoint that is not quantized. `options` are those of `from_pretrained`."""
        kind, config, _ = self.model()
        return kind.from_pretrained(self._source.folder, config=config, device_map={"": device}, **options)

    @contextlib.contextmanager
    def building(self, options: Collection[str] = ()) -> Iterator[None]:
        """Blames config.json and these options for a failure, and stops a model far larger than its files."""
        tensors, thread = len(self._source.stored), threading.get_ident()
        limit, count = _FREE_MODULES + _MODULES_PER_TENSOR * tensors, 0

        def counted(*_: Any) -> None:
            nonlocal count
            count += threading.get_ident() == thread
            if count > limit and threading.get_ident() == thread:
                raise ValueError(f"it has more than {limit} modules, the limit for {tensors} stored tensors")

        try:
            with torch.nn.modules.module.register_module_module_registration_hook(counted):
                yield
        except Exception as error:  # a bad setting may fail anywhere in a model's constructor
            reason = " ".join(str(error).split())
            reason = f"it does not know {reason}" if isinstance(error, KeyError) else reason
            given = f" with the given {', '.join(sorted(options))}" if options else ""
            raise ValueError(
                f"transformers cannot build the model of {self.path}{given}: {reason}"
            ) from error
