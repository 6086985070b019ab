"""Scores a checkpoint, and its quantized forms, on a text. It holds the float model and one other."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import narrowcast as nc
from narrowcast._checkpoint.config import Description
from narrowcast._checkpoint.hub import find_folder
from narrowcast._checkpoint.source import Source
from narrowcast._checkpoint.texts import calibration_batches, read_text, windows_of
from narrowcast._layers.importance import is_searchable
from narrowcast._tools.accuracy import Score, score
from narrowcast.transformers import NarrowcastConfig


class Evaluation:
    """All that can be refused without the weights is refused here."""

    def __init__(
        self,
        model: str,
        text: Path,
        window: int,
        schemes: Sequence[str],
        checkpoints: Sequence[str],
        calibration: Path | None,
    ) -> None:
        content = read_text(text)
        self._name, self._schemes, (self._folder, _) = model, schemes, find_folder(model, companions=True)
        self._description = Description(Source.in_folder(self._folder))
        self._is_float = self._description.quantization() is None
        if not self._is_float and (schemes or checkpoints):
            raise ValueError(f"{model} is quantized; name the float model, and pass this one as --checkpoint")
        if calibration is not None and not any(map(can_calibrate, schemes)):
            raise ValueError("--calibration needs a --scheme with a scale for each row or group")
        self._checkpoints = {name: find_folder(name)[0] for name in checkpoints}
        for name, folder in self._checkpoints.items():
            if Description(Source.in_folder(folder)).quantization() is None:
                raise ValueError(f"{name} is not quantized; --checkpoint takes one that is")

        empty = self._description.empty_model()
        if not empty.can_generate() or empty.config.is_encoder_decoder:
            raise ValueError(f"{type(empty).__name__} does not predict a text's next token, as this needs")
        windows = windows_of(content, self._folder, empty.config, window)
        self._windows = [each for each in windows if each.numel() > 1]
        if not self._windows:
            raise ValueError(f"{text} has only one token, so there is none to predict")
        self.tokens = sum(each.numel() - 1 for each in self._windows)
        self._batches = None if calibration is None else calibration_batches(calibration, self._folder, empty)

    def scores(self, device: torch.device) -> Iterator[Score]:
        if not self._is_float:
            yield score(self._name, nc.load(self._folder, device=device), None, self._windows)
            return
        reference = self._description.float_model(device)
        yield score(str(reference.dtype).removeprefix("torch."), reference, reference, self._windows)
        importance = None if self._batches is None else nc.calibrate(reference, self._batches)
        for name in self._schemes:
            for each in [None, importance] if importance and can_calibrate(name) else [None]:
                title = f"{name}, calibrated" if each else name
                weights, _, activations = name.partition(":")
                config = NarrowcastConfig(weights, activations or None, importance=each)
                yield score(
                    title,
                    self._description.float_model(device, quantization_config=config),
                    reference,
                    self._windows,
                )
        for name, folder in self._checkpoints.items():
            yield score(name, nc.load(folder, device=device), reference, self._windows)


def can_calibrate(scheme: str) -> bool:
    return is_searchable(nc.PRESETS[scheme.partition(":")[0]])
