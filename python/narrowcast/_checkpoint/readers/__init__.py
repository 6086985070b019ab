"""One function for each quant_method. It checks its settings, and chooses how to read each layer."""

from collections.abc import Callable, Iterator
from typing import Any

from narrowcast._checkpoint import native
from narrowcast._checkpoint.config import BESIDE, MODELOPT_FILE
from narrowcast._checkpoint.layer import LayerParts, StoredLayer
from narrowcast._checkpoint.readers.auto_round import auto_round
from narrowcast._checkpoint.readers.compressed_tensors import compressed_tensors
from narrowcast._checkpoint.readers.floats import fbgemm_fp8, fp8, mxfp4, mxfp8
from narrowcast._checkpoint.readers.integers import awq, gptq
from narrowcast._checkpoint.readers.modelopt import modelopt
from narrowcast._checkpoint.readers.own import own
from narrowcast._checkpoint.readers.quark import quark
from narrowcast._checkpoint.readers.settings import Choose, Read, Settings, UnlistedError, choice
from narrowcast._checkpoint.source import naming

_METHODS: dict[str, Callable[[Settings], Choose]] = {
    "fp8": fp8,
    "compressed-tensors": compressed_tensors,
    "modelopt": modelopt,
    "awq": awq,
    "gptq": gptq,
    "auto-round": auto_round,
    "quark": quark,
    "fbgemm_fp8": fbgemm_fp8,
    "mxfp4": mxfp4,
    "mxfp8": mxfp8,
    native.METHOD: own,
}
_SYNONYMS = {
    "deepseek_v4_fp8": "fp8",
    "compressed_tensors": "compressed-tensors",
    "intel/auto-round": "auto-round",
    "auto_round": "auto-round",
    **dict.fromkeys(("modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"), "modelopt"),
}


class Reader:
    """A checkpoint may describe itself more than once. A layer takes the first description that it fits."""

    def __init__(self, descriptions: list[Choose]) -> None:
        self._descriptions = descriptions
        self._fits: dict[tuple[Read, Any], bool] = {}

    def __call__(self, layer: StoredLayer) -> LayerParts:
        read = self._descriptions[0](layer) if len(self._descriptions) == 1 else self._fitting(layer)
        return read(layer)

    def check(self, layer: StoredLayer) -> None:
        """Refuses what the settings and the files' headers show. Only the first layer of a kind is read."""
        try:
            self._fitting(layer)
        except ValueError:
            with naming(layer.place()):
                raise

    def _fitting(self, layer: StoredLayer, *, explain: bool = False) -> Read:
        headers, errors = layer.headers(), []
        for choose in self._descriptions:
            try:
                kind = (read := choose(layer)), headers
                if explain or kind not in self._fits:
                    self._fits[kind] = False
                    read(layer.for_trial())
                    self._fits[kind] = True
                if self._fits[kind]:
                    return read
            except ValueError as error:
                errors.append(error)
        if len(errors) < len(self._descriptions):
            return self._fitting(layer, explain=True)
        reasons = [error for error in errors if not isinstance(error, UnlistedError)] or errors
        raise ValueError("; and by its other settings, ".join(dict.fromkeys(map(str, reasons))))


def _method(settings: Settings) -> str:
    # Early compressed-tensors and ModelOpt do not always name themselves.
    named = settings.get("quant_method")
    if named is None and ("quant_algo" in settings or "quantization" in settings):
        return "modelopt"
    if named in (None, "sparseml") and "config_groups" in settings:
        return "compressed-tensors"
    return _SYNONYMS.get(str(named).lower()) or str(choice(settings, "quant_method", _METHODS))


def _descriptions(settings: Settings) -> Iterator[tuple[str, Settings]]:
    # Early compressed-tensors nests its settings.
    if isinstance(inner := settings.get("quantization_config"), dict):
        settings = settings | inner
    if settings.get("quant_algo") and settings.get("quant_method") in ("fp8", "mxfp8", "mxfp4"):
        # ModelOpt quantized some layers again, and the others are as the model's maker left them.
        yield "", settings | {"quant_method": "modelopt"}
    yield "", settings
    if BESIDE in settings:
        yield f"in {MODELOPT_FILE}, ", settings[BESIDE]


def _refusing(message: str) -> Choose:
    def choose(_: StoredLayer) -> Read:
        raise ValueError(message)

    return choose


def reader_for(settings: Settings) -> Reader:
    descriptions, errors = [], []
    for place, each in _descriptions(settings):
        try:
            descriptions.append(_METHODS[_method(each)](each))
        except ValueError as error:
            errors.append(f"{place}{error}")
    if not descriptions:
        raise ValueError("; and ".join(errors))
    # A bad description may be a stale one, so it counts only against a layer that fits no other.
    return Reader([*descriptions, *map(_refusing, errors)])
