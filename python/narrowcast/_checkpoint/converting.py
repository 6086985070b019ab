"""Streams a float checkpoint into a quantized one."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from narrowcast._checkpoint import Conversion, ConvertedLayer, native, writers
from narrowcast._checkpoint.caveats import transformers_caveats
from narrowcast._checkpoint.companions import companions_of
from narrowcast._checkpoint.config import Description
from narrowcast._checkpoint.destination import drafting
from narrowcast._checkpoint.hub import find_folder
from narrowcast._checkpoint.placement import Placement
from narrowcast._checkpoint.quantizer import Trimmer
from narrowcast._checkpoint.source import Source, check_no_nan, naming, owner
from narrowcast._core.checks import PathLike
from narrowcast._core.layouts import ceil_div
from narrowcast._core.quantized import Quantized
from narrowcast._functions.quantize import dequantize
from narrowcast._layers.choice import HEAD, as_patterns, choose, linear_layers, warn_if_little
from narrowcast._layers.hosts import is_conv1d
from narrowcast._layers.linear import float_weight
from narrowcast._layers.model import finite_amax

# Engines join each of these sets into one weight, which can have only one global scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_PIECE = 2**18  # values at a time, where a whole float32 copy would be too large


def _relative_error(weight: Tensor, q: Quantized) -> float:
    pieces = q.chunk(max(ceil_div(weight.numel(), _PIECE), 1))
    squares = weight.new_zeros(2, dtype=torch.float64)
    for exact, piece in zip(weight.split([len(piece.data) for piece in pieces]), pieces, strict=True):
        for index, values in enumerate((dequantize(piece) - exact, exact)):
            squares[index] += torch.linalg.vector_norm(values.float()).double() ** 2
    error, total = squares.tolist()
    return math.sqrt(error / total) if total else 0.0


class _Converter:
    def __init__(
        self, placement: Placement, writer: writers.Writer, skip: str | Iterable[str], device: torch.device
    ) -> None:
        self._source, self._model = placement.source, placement.model
        self._writer, self._device = writer, device
        placement.float_keys()  # refuses what is missing or misshapen
        keys = {name: placement.stored_key(f"{name}.weight") for name in linear_layers(self._model)}
        stored_names = {name: owner(key) for name, key in keys.items() if key is not None}
        choice = choose(self._model, (*as_patterns(skip), HEAD), stored_names)
        # Where transformers splits or joins a layer's weight, the result has it as the model does.
        made = {
            each
            for each in placement.reshapings.values()
            if any(owner(name) in choice.quantized for name in each.targets)
        }
        self._reshaping_of = {key: each for each in made for key in each.patterns}
        self._reshaped_floats = [name for name, each in placement.reshapings.items() if each not in made]
        self._maker_of = {name: each for each in made for name in each.targets}
        # The layer's name in the model, by its weight's name in the result.
        self._chosen = {
            keys[name] or f"{name}.weight": name
            for name in choice.quantized
            if keys[name] or f"{name}.weight" in self._maker_of
        }
        self._modules = {name: choice.quantized[name] for name in self._chosen.values()}
        fitting = [each for each in self._modules.values() if writer.scheme_for(float_weight(each).shape[1])]
        if not fitting:
            raise ValueError(
                f"{self._source.folder} has no layer to quantize: each is skipped, does not fit this "
                "scheme's groups, or is not a plain nn.Linear"
            )
        warn_if_little(self._model, fitting, choice.exempt.values())
        self._amaxes: dict[str, Tensor] = {}
        self._left: set[str] = set()
        self.layers: list[ConvertedLayer] = []
        self.bytes_read = 0

    def caveats(self) -> Iterator[str]:
        """What users would otherwise learn only from a wrong or large result."""
        form = writers.Form(self._writer.weights, self._writer.activations)
        forms = dict.fromkeys(self._modules, form)
        yield from transformers_caveats(
            self._model, forms, self._writer.format, self._reshaped_floats, self._model.config.dtype
        )
        for key, stored in self._source.stored.items():
            if len(stored.shape) == 3 and re.search("experts|moe", key):
                yield f"experts that are stored as one tensor are left as they are, such as {key}"
                break

    def tensors_for(self, key: str) -> dict[str, Tensor]:
        if (reshaping := self._reshaping_of.get(key)) is None:
            floats = {key: self._source.tensor(key)}
        else:
            floats = reshaping.run(self._source, self._model) if key == next(iter(reshaping.patterns)) else {}
        with naming(self._source.stored[key].path):
            return {name: part for each in floats.items() for name, part in self._encoded(*each).items()}

    def _encoded(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        self.bytes_read += tensor.nbytes
        if tensor.dim() == 2:
            self._left.add(owner(key))
        if key not in self._chosen:
            check_no_nan(key, tensor)
            return {key: tensor}
        before = tensor.nbytes
        transposed = is_conv1d(self._modules[self._chosen[key]])
        n, k = tensor.T.shape if transposed else tensor.shape
        if (of := self._writer.scheme_for(k)) is None:
            check_no_nan(key, tensor)
            self.layers.append(ConvertedLayer(owner(key), (n, k), None, 0.0, before, before))
            return {key: tensor}
        tensor = (tensor.T.contiguous() if transposed else tensor).to(self._device)
        self._amaxes[key] = finite_amax(key, tensor).cpu()
        q, parts = self._writer.encode(tensor, of, self._shared_amax(key) if of.two_level else None)
        after = sum(part.nbytes for part in parts.values())
        self.layers.append(ConvertedLayer(owner(key), (n, k), of, _relative_error(tensor, q), before, after))
        if transposed:
            parts.setdefault("weight", native.guard())
        return {f"{owner(key)}.{leaf}": part for leaf, part in parts.items()}

    def _shared_amax(self, key: str) -> Tensor:
        parent, dot, leaf = owner(key).rpartition(".")
        fused = [f"{parent}{dot}{name}.weight" for name in next((s for s in _FUSED if leaf in s), (leaf,))]
        fused = [each for each in fused if each in self._chosen]
        for each in fused:
            if each not in self._amaxes:
                maker = self._maker_of.get(each)
                weight = maker.run(self._source, self._model)[each] if maker else self._source.tensor(each)
                with naming(self._source.folder if maker else self._source.stored[each].path):
                    self._amaxes[each] = finite_amax(each, weight).cpu()
        return torch.stack([self._amaxes[each] for each in fused]).amax(0)

    def settings(self) -> dict[str, object]:
        """Tools know a layer by its name in the files or by that in the model, so this gives both."""
        named: dict[writers.Form, list[str]] = {}
        for layer in self.layers:
            if layer.scheme is not None:
                names = dict.fromkeys((layer.name, self._chosen[f"{layer.name}.weight"]))
                named.setdefault(writers.Form(layer.scheme, self._writer.activations), []).extend(names)
        left = {*self._left, *linear_layers(self._model)}.difference([""], *named.values())
        return writers.settings(self._writer.format, named, sorted(left))


def _empty_model(description: Description) -> Any:
    kind, config, _ = description.model()
    with description.building(), torch.device("meta"):
        return kind._from_config(config, dtype=config.dtype)


def convert(
    folder: PathLike,
    destination: Path,
    writer: writers.Writer,
    skip: str | Iterable[str],
    device: torch.device,
    shard_bytes: int,
    overwrite: bool,
    progress: bool,
) -> Conversion:
    if type(shard_bytes) is not int or shard_bytes < 1:
        raise ValueError(f"the size of a shard is {shard_bytes!r}; it must be a positive number of bytes")
    local, remote = find_folder(folder, companions=True)
    source = Source.in_folder(local)
    description = Description(source)
    if description.quantization() is not None:
        raise ValueError(f"{local} is already quantized; convert the float checkpoint that it came from")
    converter = _Converter(Placement(_empty_model(description), source), writer, skip, device)
    companions = companions_of(source, description.json.get("model_type"), destination, remote)
    sizes = {key: math.prod(stored.shape) for key, stored in source.stored.items()}
    trimmer = Trimmer()
    with drafting(destination, [local, *source.shards], companions, shard_bytes, overwrite) as draft:
        for caveat in converter.caveats():
            warnings.warn(caveat, stacklevel=3)
        if companions.left_out:
            warnings.warn(
                f"these files of {folder} are left out: {', '.join(companions.left_out)}", stacklevel=3
            )
        with tqdm(
            total=sum(sizes.values()), unit=" values", unit_scale=True, leave=False, disable=not progress
        ) as bar:
            for key, size in sizes.items():
                draft.add(converter.tensors_for(key))
                trimmer.freed(2 * size)
                bar.update(size)
        config = {key: value for key, value in description.json.items() if key != "transformers_weights"}
        draft.finish({**config, "quantization_config": converter.settings()})
    layers = tuple(converter.layers)
    return Conversion(destination, layers, converter.bytes_read, draft.total_bytes, companions.left_out)
