"""Streams a float checkpoint into a quantized one."""

import collections
import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from narrowcast._checkpoint import Conversion, ConvertedLayer, native, writers
from narrowcast._checkpoint.caveats import transformers_caveats
from narrowcast._checkpoint.companions import companions_of
from narrowcast._checkpoint.config import Description
from narrowcast._checkpoint.destination import drafting
from narrowcast._checkpoint.hub import find_folder
from narrowcast._checkpoint.importance import importance_by_matrix
from narrowcast._checkpoint.joins import may_be_joined
from narrowcast._checkpoint.placement import Placement
from narrowcast._checkpoint.quantizer import Trimmer
from narrowcast._checkpoint.selection import Selection
from narrowcast._checkpoint.serving import experts_caveat, rotary_caveat, schemes_for, vllm_caveats
from narrowcast._checkpoint.settings import settings
from narrowcast._checkpoint.source import Source, check_no_nan, naming, owner
from narrowcast._checkpoint.texts import calibration_batches
from narrowcast._core.checks import PathLike
from narrowcast._core.layouts import ceil_div
from narrowcast._core.quantized import Quantized
from narrowcast._functions.quantize import dequantize
from narrowcast._layers.blueprint import Blueprint
from narrowcast._layers.calibration import calibrate
from narrowcast._layers.choice import linear_layers, warn_if_little
from narrowcast._layers.importance import Importance, check_searchable
from narrowcast._layers.model import finite_amax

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
        self._blueprints = placement.blueprints | placement.separated
        self._importance: dict[str, Tensor] = {}
        self._selection = selection = Selection(placement, skip, whole_stacks=writer.format == "mxfp4")
        self._matrices, self._schemes = selection.matrices, schemes_for(writer, selection.matrices)
        selection.keep(self._schemes)
        self._modules = {self._matrices[name].module for name in self._schemes}
        self._experts = {name: each for name, each in placement.blueprints.items() if name in self._modules}
        if writer.format == "mxfp4" and not (self._experts and all(map(_is_gpt_oss, self._experts.values()))):
            raise ValueError(
                f"the mxfp4 format holds only gpt-oss's experts, and {self._source.folder} has none"
            )
        if not self._schemes:
            raise ValueError(
                f"{self._source.folder} has no layer to quantize: each is skipped, does not fit this "
                "scheme's groups, or is not a plain nn.Linear"
            )
        modules = [self._model.get_submodule(name) for name in self._modules]
        warn_if_little(self._model, modules, selection.choice.exempt.values())
        # Tools know a layer by its name in the files or by that in the model, so these have both.
        self._left = {*linear_layers(self._model), *placement.blueprints} - self._modules
        self._left |= {owner(key) for name in self._left if (key := placement.stored_key(f"{name}.weight"))}
        self._sharers = collections.defaultdict(list)
        for name, of in self._schemes.items():
            if writer.shares_scales(of) and may_be_joined(name):
                self._sharers[owner(name), self._matrices[name].shape[1]].append(name)
        self._amaxes: dict[str, Tensor] = {}
        self._float_owners: set[str] = set()
        # Those that no scheme fits are reported where their tensors come.
        self._unfit = collections.defaultdict(list)
        for name, matrix in self._matrices.items():
            if name not in self._schemes:
                self._unfit[matrix.source].append(name)
        self.layers: list[ConvertedLayer] = []
        self.bytes_read = 0

    def search_by(self, importance: Importance) -> None:
        matrices = {name: self._matrices[name] for name in self._schemes}
        self._importance = importance_by_matrix(importance, self._writer.weights, matrices, self._blueprints)

    def caveats(self) -> Iterator[str]:
        """What users would otherwise learn only from a wrong result, or an engine that fails."""
        writer = self._writer
        if writer.format == "mxfp4":
            return
        matrices = {name: self._matrices[name] for name in self._schemes}
        forms = {each.name: writers.Form(writer.weights, writer.activations) for each in matrices.values()}
        yield from transformers_caveats(
            self._model, forms, writer.format, self._selection.reshaped_floats, self._model.config.dtype
        )
        yield from vllm_caveats(writer, matrices, self._schemes, sorted(self._left))
        biases = any(stack.bias for each in self._experts.values() for stack in each.stacks)
        rotary = rotary_caveat(self._model.config.model_type, writer, matrices)
        yield from filter(None, (experts_caveat(matrices, biases), rotary))

    def tensors_for(self, key: str) -> dict[str, Tensor]:
        floats = self._selection.floats(key)
        result: dict[str, Tensor] = {}
        self._measure(key, floats)
        for name in self._unfit.get(key, ()):
            shape = self._matrices[name].shape
            size = math.prod(shape) * next(iter(floats.values())).itemsize
            self.layers.append(ConvertedLayer(name, shape, None, 0.0, size, size))
        for name, tensor in floats.items():
            self.bytes_read += tensor.nbytes
            if self._is_chosen(name):
                result |= self._encoded(owner(name), tensor)
                continue
            with naming(self._source.stored[key].path):
                check_no_nan(name, tensor)
            if tensor.dim() == 2 and name.endswith("weight"):
                self._float_owners.add(owner(name))
            result[name] = tensor
        return result

    def _is_chosen(self, key: str) -> bool:
        return key.endswith(".weight") and owner(key) in self._schemes

    def _measure(self, key: str, floats: dict[str, Tensor]) -> None:
        with naming(self._source.stored[key].path):
            for name, tensor in floats.items():
                if self._is_chosen(name) and owner(name) not in self._amaxes:
                    self._amaxes[owner(name)] = finite_amax(name, tensor)

    def _shared_amax(self, name: str) -> Tensor:
        names = self._sharers.get((owner(name), self._matrices[name].shape[1]), [])
        for each in (names := names if name in names else [name]):
            if each not in self._amaxes:
                self._measure(key := self._matrices[each].source, self._selection.floats(key))
        return torch.stack([self._amaxes[each] for each in names]).amax(0)

    def _encoded(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        matrix, of, weight = self._matrices[name], self._schemes[name], weight.contiguous().to(self._device)
        amax = self._shared_amax(name) if self._writer.shares_scales(of) else None
        importance = self._importance[name].to(self._device) if name in self._importance else None
        q, parts = self._writer.encode(weight, of, amax, importance)
        after = sum(part.nbytes for part in parts.values())
        self.layers.append(
            ConvertedLayer(name, matrix.shape, of, _relative_error(weight, q), weight.nbytes, after)
        )
        if self._writer.format == "mxfp4":
            count = self._experts[matrix.module].count
            return {f"{name}_{leaf}": part.unflatten(0, (count, -1)) for leaf, part in parts.items()}
        if matrix.conv1d:
            parts.setdefault("weight", native.guard())
        return {f"{name}.{leaf}": part for leaf, part in parts.items()}

    def settings(self) -> dict[str, object]:
        named: dict[writers.Form, list[str]] = {}
        for name, of in self._schemes.items():
            names = dict.fromkeys((name, self._matrices[name].name))
            named.setdefault(writers.Form(of, self._writer.activations), []).extend(names)
        left = (self._left | self._float_owners).difference([""], *named.values())
        return settings(self._writer.format, named, sorted(left))


def _is_gpt_oss(blueprint: Blueprint) -> bool:
    return blueprint.interleaved and all(stack.transposed and stack.bias for stack in blueprint.stacks)


def convert(
    folder: PathLike,
    destination: Path,
    writer: writers.Writer,
    skip: str | Iterable[str],
    device: torch.device,
    shard_bytes: int,
    overwrite: bool,
    progress: bool,
    calibration: PathLike | None,
    importance: Importance | None,
) -> Conversion:
    if calibration is not None:
        if importance is not None:
            raise ValueError("calibration and importance are both given; give one")
        check_searchable(writer.weights)
    if type(shard_bytes) is not int or shard_bytes < 1:
        raise ValueError(f"the size of a shard is {shard_bytes!r}; it must be a positive number of bytes")
    local, remote = find_folder(folder, companions=True)
    source = Source.in_folder(local)
    description = Description(source)
    if description.quantization() is not None:
        raise ValueError(f"{local} is already quantized; convert the float checkpoint that it came from")
    model = description.empty_model()
    converter = _Converter(Placement(model, source, separate=True), writer, skip, device)
    batches = None if calibration is None else calibration_batches(calibration, local, model)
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
        if batches is not None:
            importance = calibrate(description.float_model(device), batches, progress=progress)
        if importance is not None:
            converter.search_by(importance)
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
