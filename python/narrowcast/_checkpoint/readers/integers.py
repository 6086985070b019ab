"""AWQ and GPTQ: unsigned codes in int32 words, with a scale and a zero point for each group."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from narrowcast._checkpoint.layer import LayerParts, MismatchError, StoredLayer
from narrowcast._checkpoint.packing import (
    INTEGER_FORMATS,
    codes_of_words,
    fields_of_awq_words,
    fields_of_words,
)
from narrowcast._checkpoint.readers.settings import (
    Choose,
    Patterns,
    Read,
    Settings,
    as_object,
    choice,
    for_each,
    group_in,
    object_in,
)
from narrowcast._core.layouts import FLOAT_DTYPES, ceil_div


@contextlib.contextmanager
def _sized_by(bits: int, group: int) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        raise ValueError(f"{error}, since its bits is {bits} and its group_size {group}") from None


def awq_layers(settings: Settings) -> Read:
    choice(settings, "bits", (4,))
    block = group_in(settings)

    def read(layer: StoredLayer) -> LayerParts:
        def columns(leaf: str, rows: int) -> Tensor:
            words = layer.read(leaf, (rows, ceil_div(layer.n, 8)), torch.int32)
            return fields_of_awq_words(words)[:, : layer.n].T

        groups = layer.grid(block)[1]
        with _sized_by(4, block[1]):
            scale = layer.read("scales", (groups, layer.n), *FLOAT_DTYPES).T
            fields, zeros = columns("qweight", layer.k), columns("qzeros", groups)
        return layer.parts(layer.weight_of_fields(fields, scale, zeros, 4, block))

    return read


def _gptq_zeros(layer: StoredLayer, groups: int, bits: int, v1: bool, symmetric: bool) -> Tensor | None:
    """None stands for the middle of the codes' range."""
    if symmetric and not layer.has("qzeros"):
        return None
    words = layer.read("qzeros", (groups, ceil_div(layer.n * bits, 32)), torch.int32)
    stored = fields_of_words(words, bits)[:, : layer.n]
    if symmetric:
        # A symmetric weight's zero points are known, and tools mislabel which version they wrote.
        least, greatest = torch.stack(stored.aminmax()).tolist()
        if least == greatest and 2 ** (bits - 1) - least in (0, 1):
            return None
    if not v1:
        return stored.T
    if 32 % bits:
        return stored.T + 1
    # Version 1 subtracts 1 from all of a word's fields at once, so a zero point of 0 borrows from the next.
    ones = (2**32 - 1) // (2**bits - 1)
    return fields_of_words((words.long() + ones).int(), bits)[:, : layer.n].T


def gptq_layers(settings: Settings, bits: int, *, v1: bool) -> Read:
    block = group_in(settings)
    symmetric, reordered = settings.get("sym") is True, settings.get("desc_act") and block[1] != -1

    def read(layer: StoredLayer) -> LayerParts:
        n, k, groups = layer.n, layer.k, layer.grid(block)[1]
        with _sized_by(bits, block[1]):
            words = layer.read("qweight", (ceil_div(k * bits, 32), n), torch.int32).T
            zeros = _gptq_zeros(layer, groups, bits, v1, symmetric)
            scale = layer.read("scales", (groups, n), *FLOAT_DTYPES).T
        if reordered and not layer.has("g_idx"):
            layer.read("g_idx", (k,))  # refuses
        order = layer.order("g_idx", block[1])
        if order is None and bits in INTEGER_FORMATS:
            zero_point = None if zeros is None else zeros.int() - 2 ** (bits - 1)
            data = codes_of_words(words, bits, k)
            return layer.parts(layer.weight(data, scale, INTEGER_FORMATS[bits], block, zero_point))
        fields = fields_of_words(words, bits)[:, slice(k) if order is None else order]
        return layer.parts(layer.weight_of_fields(fields, scale, zeros, bits, block), order=order)

    return read


def _with_dynamic(settings: Settings, build: Callable[[Settings], Read]) -> Choose:
    """GPTQModel's `dynamic`. Its "-:" patterns leave layers in floats, which their tensors show too."""
    build(settings)
    patterns = Patterns[Settings]()
    for pattern, changes in object_in(settings, "dynamic").items():
        if not pattern.startswith("-:"):
            patterns.add_regex("dynamic", pattern.removeprefix("+:"), as_object(pattern, changes))
    unchanged: Settings = {}
    return for_each(
        lambda layer: patterns.first(layer.names) or unchanged, lambda changes: build(settings | changes)
    )


def awq(settings: Settings) -> Choose:
    # As AutoAWQ's own file spells them.
    settings = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size"), **settings}
    for name in ("version", "format"):
        choice(settings, name, ("gemm",), "gemm")
    return _with_dynamic(settings, awq_layers)


def gptq(settings: Settings) -> Choose:
    choice(settings, "is_marlin_format", (False,), False)
    name = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    v1 = choice(settings, name, ("gptq", "gptq_v2"), "gptq") == "gptq"
    # Tools disagree on the layout of the widths that do not divide a word, and no setting tells them apart.
    return _with_dynamic(settings, lambda each: gptq_layers(each, choice(each, "bits", (2, 4, 8)), v1=v1))
