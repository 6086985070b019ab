"""What transformers cannot read of the standard checkpoints that we write."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from narrowcast._checkpoint import FileFormat
from narrowcast._checkpoint.writers import Form


def transformers_caveats(
    model: Any, shapes: Mapping[str, tuple[int, ...]], conv1d: bool, format: FileFormat, forms: Iterable[Form]
) -> Iterator[str]:
    """`shapes` has those of the quantized layers, by their names in the model."""
    if conv1d:
        yield "this model has Conv1D layers, which transformers cannot load once quantized; nc.load does"
    if any(".experts." in name for name in shapes) or hasattr(model.config, "vision_config"):
        yield "transformers may refuse or misread quantized experts and vision towers; nc.load does not"
    partial = [name for name, shape in shapes.items() if any(size > 128 and size % 128 for size in shape)]
    if partial and format == "fp8":
        yield (
            f"{len(partial)} weights end in a partial block, such as {partial[0]}; transformers may "
            "refuse or misread those, so for it choose fp8_token"
        )
