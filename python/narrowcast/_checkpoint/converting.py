"""Streams a float checkpoint into a quantized one."""

import codecs
import ctypes
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from narrowcast._api import dequantize
from narrowcast._checkpoint import Conversion, ConvertedLayer
from narrowcast._checkpoint.destination import drafting
from narrowcast._checkpoint.layer import check_no_nan
from narrowcast._checkpoint.skeleton import Skeleton, owner
from narrowcast._checkpoint.source import COMPANIONS, Source
from narrowcast._checkpoint.writers import Writer
from narrowcast._checks import PathLike
from narrowcast._layout import ceil_div
from narrowcast._model import finite_amax, layers_to_quantize, linear_layers
from narrowcast._module import is_conv1d
from narrowcast._quantized import Quantized
from narrowcast._scheme import Scheme

# Engines join each of these sets into one weight, which can have only one global scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_PIECE = 2**18  # values at a time, where a whole float32 copy would be too large


def _release_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB, and the holes between a shard's tensors would add up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _relative_error(weight: Tensor, q: Quantized) -> float:
    pieces = q.chunk(max(ceil_div(weight.numel(), _PIECE), 1))
    squares = weight.new_zeros(2, dtype=torch.float64)
    for exact, piece in zip(weight.split([len(piece.data) for piece in pieces]), pieces, strict=True):
        for index, values in enumerate((dequantize(piece) - exact, exact)):
            squares[index] += torch.linalg.vector_norm(values.float()).double() ** 2
    error, total = squares.tolist()
    return math.sqrt(error / total) if total else 0.0


class _Converter:
    def __init__(self, skeleton: Skeleton, writer: Writer, skip: Iterable[str], device: torch.device) -> None:
        self._source, self._model, self._writer, self._device = (
            skeleton.source,
            skeleton.model,
            writer,
            device,
        )
        model = self._model
        keys = skeleton.sources_of(model.state_dict(keep_vars=True))
        head = model.get_output_embeddings()
        stored_names = {owner(name): owner(key) for name, key in keys.items()}
        # The layer's name in the model, by its weight's stored name.
        self._chosen = {
            keys[f"{name}.weight"]: name
            for name in layers_to_quantize(model, skip, stored_names)
            if model.get_submodule(name) is not head and skeleton.stored_key(f"{name}.weight") is not None
        }
        self._amaxes: dict[str, Tensor] = {}
        self.layers: list[ConvertedLayer] = []
        self.bytes_read = 0

    def caveats(self) -> Iterator[str]:
        """What users would otherwise learn only from a wrong or large result."""
        shapes, chosen = self._source.shapes, self._chosen
        if any(is_conv1d(self._model.get_submodule(name)) for name in chosen.values()):
            yield "this model has Conv1D layers, which only narrowcast loads once quantized"
        if any(".experts." in name for name in chosen.values()) or hasattr(
            self._model.config, "vision_config"
        ):
            yield "transformers may refuse or misread quantized experts and vision towers; nc.load does not"
        if joined := [
            key for key, shape in shapes.items() if len(shape) == 3 and re.search("experts|moe", key)
        ]:
            yield f"experts that are stored as one tensor are left as they are, such as {joined[0]}"
        partial = [key for key in chosen if any(size > 128 and size % 128 for size in shapes[key])]
        if partial and self._writer.format == "fp8":
            yield (
                f"{len(partial)} weights end in a partial block, such as {partial[0]}; transformers may "
                "refuse or misread those, so for it choose fp8_token"
            )

    def tensors_for(self, key: str) -> dict[str, Tensor]:
        tensor = self._source.tensor(key)
        self.bytes_read += tensor.nbytes
        if key not in self._chosen:
            check_no_nan(key, tensor)
            return {key: tensor}
        before = tensor.nbytes
        transposed = is_conv1d(self._model.get_submodule(self._chosen[key]))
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
        return {f"{owner(key)}.{leaf}": part for leaf, part in parts.items()}

    def _shared_amax(self, key: str) -> Tensor:
        parent, dot, leaf = owner(key).rpartition(".")
        fused = [f"{parent}{dot}{name}.weight" for name in next((s for s in _FUSED if leaf in s), (leaf,))]
        fused = [each for each in fused if each in self._chosen]
        for each in fused:
            if each not in self._amaxes:
                self._amaxes[each] = finite_amax(each, self._source.tensor(each)).cpu()
        return torch.stack([self._amaxes[each] for each in fused]).amax(0)

    def settings(self) -> dict[str, object]:
        """Tools know a layer by its name in the files or by that in the model, so this gives both."""
        named: dict[Scheme, list[str]] = {}
        for layer in self.layers:
            if layer.scheme is not None:
                names = dict.fromkeys((layer.name, self._chosen[f"{layer.name}.weight"]))
                named.setdefault(layer.scheme, []).extend(names)
        if not named:
            raise ValueError(
                f"{self._source.folder} has no layer to quantize: each is skipped, does not fit this "
                "scheme's groups, or is not a plain nn.Linear"
            )
        matrices = {owner(key) for key, shape in self._source.shapes.items() if len(shape) == 2}
        left = {*matrices, *linear_layers(self._model)}.difference([""], *named.values())
        return self._writer.settings(named, sorted(left))


def _copy_companions(source: Source, folder: Path) -> None:
    for path in source.folder.iterdir():
        own = path.name == "config.json" or path.name.endswith(".index.json")
        if path.is_file() and not own and any(path.match(pattern) for pattern in COMPANIONS):
            data = path.read_bytes()
            # transformers cannot read JSON that starts with a byte-order mark.
            (folder / path.name).write_bytes(
                data.removeprefix(codecs.BOM_UTF8) if path.suffix == ".json" else data
            )


def convert(
    folder: PathLike,
    destination: Path,
    writer: Writer,
    skip: Iterable[str],
    device: torch.device,
    shard_bytes: int,
    overwrite: bool,
    progress: bool,
) -> Conversion:
    if type(shard_bytes) is not int or shard_bytes < 1:
        raise ValueError(f"the size of a shard is {shard_bytes!r}; it must be a positive number of bytes")
    source = Source(folder)
    if source.quantization() is not None:
        raise ValueError(
            f"{source.folder} is already quantized; convert the float checkpoint that it came from"
        )
    converter = _Converter(Skeleton(source), writer, skip, device)
    for caveat in converter.caveats():
        warnings.warn(caveat, stacklevel=3)
    sizes = {key: math.prod(shape) for key, shape in source.shapes.items()}
    with (
        drafting(destination, [source.folder, *set(source.files.values())], shard_bytes, overwrite) as draft,
        tqdm(
            total=sum(sizes.values()), unit=" values", unit_scale=True, leave=False, disable=not progress
        ) as bar,
    ):
        _copy_companions(source, draft.folder)
        for key, size in sizes.items():
            draft.add(converter.tensors_for(key))
            _release_memory()
            bar.update(size)
        draft.finish({**source.config, "quantization_config": converter.settings()})
    return Conversion(destination, tuple(converter.layers), converter.bytes_read, draft.total_bytes)
