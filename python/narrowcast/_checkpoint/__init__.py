"""Quantized checkpoints. The modules beside this one need the `models` extra, so they load on first use."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from narrowcast._core.checks import PathLike
from narrowcast._core.scheme import Scheme

FileFormat = Literal["fp8", "compressed-tensors", "mxfp4"]


@dataclasses.dataclass(frozen=True)
class ConvertedLayer:
    name: str
    shape: tuple[int, int]
    scheme: Scheme | None  # None where it does not fit the blocks that the format allows
    error: float  # the norm of the weight's error, over that of the weight
    bytes_before: int
    bytes_after: int


@dataclasses.dataclass(frozen=True)
class Conversion:
    folder: Path
    layers: tuple[ConvertedLayer, ...]
    bytes_before: int  # of all the tensors
    bytes_after: int
    left_out: tuple[str, ...] = ()  # the source's files that were not copied


@contextlib.contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(f"checkpoints need {error.name}; run: pip install 'narrowcast[models]'") from None


def load(
    folder: PathLike, *, device: torch.device | str = "cpu", dtype: torch.dtype | None = None, **options: Any
) -> Any:
    """The transformers model of a quantized checkpoint, with a `narrowcast.Linear` for each quantized layer.

    Args:
        folder: or a model's name on the Hugging Face Hub.
        dtype: of the activations, and of what is not quantized. The default is the checkpoint's.
        options: those of `from_pretrained`, such as `device_map`, `revision` and `attn_implementation`.
    """
    with needing_the_extra():
        from narrowcast._checkpoint import loading
    return loading.load(folder, torch.device(device), dtype, options)


def convert(
    source: PathLike,
    destination: PathLike,
    scheme: str | Scheme,
    *,
    activations: str | Scheme | None = None,
    format: FileFormat | None = None,
    skip: str | Iterable[str] = (),
    device: torch.device | str = "cpu",
    shard_bytes: int = 2 * 10**9,
    overwrite: bool = False,
    progress: bool = True,
    calibration: PathLike | None = None,
    importance: Mapping[str, torch.Tensor] | None = None,
) -> Conversion:
    """Writes a float checkpoint's quantized form to a new folder, one tensor at a time.

    Args:
        source: a folder, or a model's name on the Hugging Face Hub.
        scheme, activations: any that the format holds. Without `activations` the result is weight-only,
            but for fp8_block128, which goes with fp8_group128.
        format: the default is "fp8" for fp8_block128, and else "compressed-tensors". "mxfp4" is
            gpt-oss's own, and holds only its experts.
        skip: more modules to leave, as in `quantize_model`. The output layers are always left.
        overwrite: allows replacing a checkpoint at `destination`, once the new one is complete. A folder
            that holds anything else is refused.
        calibration: a UTF-8 text file. The float model runs on it, whole on `device`, and each block's
            scale is then searched.
        importance: in its place, what `calibrate` returned.
    """
    with needing_the_extra():
        from narrowcast._checkpoint import converting, writers
    writer = writers.writer_for(scheme, activations, format)
    return converting.convert(
        source,
        Path(destination),
        writer,
        skip,
        torch.device(device),
        shard_bytes,
        overwrite,
        progress,
        calibration,
        importance,
    )
