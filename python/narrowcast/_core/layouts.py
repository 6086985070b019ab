"""The types, shapes and strides that a scheme implies. As src/api/geometry.cpp, but sizes may be symbolic."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast, get_args

import torch

from narrowcast._core.library import native
from narrowcast._core.scheme import ScaleFormat, Scheme

# By the names, and in the order, of the C++ DType. Its numbers begin at 1.
_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2": torch.float8_e5m2,
    "e8m0": torch.float8_e8m0fnu,
    "int8": torch.int8,
    "uint8": torch.uint8,
}
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
CODE_DTYPES = {format: _DTYPES[facts["storage"]] for format, facts in native.formats.items()}
SCALE_DTYPES = {name: _DTYPES[name] for name in get_args(ScaleFormat)}
PACKED_FORMATS = tuple(format for format, facts in native.formats.items() if facts["bits"] == 4)

# What a product may write, with the number of each.
OUT_DTYPES = {
    dtype: number
    for number, dtype in enumerate(_DTYPES.values(), 1)
    if dtype in FLOAT_DTYPES or (dtype in CODE_DTYPES.values() and dtype != torch.uint8)
}

_TILES = {"tiled_128x4": (128, 4), "tiled_8x4": (8, 4), "tiled_amd": (256, 8)}


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def empty(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=device)


def product_shape(a: Sequence[int], w: Sequence[int]) -> tuple[int, ...]:
    """Of a @ w.T. For shapes that do not fit together it is some shape, and the operator refuses them."""
    return (*w[:-2], *a[-2:-1], w[-2]) if len(w) > 2 else (*a[:-1], *w[:-1])


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def _stride_of(size: int) -> int:
    """At least 1, without the guard that `max` would put on a symbolic size."""
    # Dynamo makes that change to `max` itself, and refuses sym_max of two constants.
    return max(size, 1) if torch.compiler.is_dynamo_compiling() else cast(int, torch.sym_max(size, 1))


def _dense(shape: Sequence[int]) -> Layout:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * _stride_of(size))
    return Layout(tuple(shape), tuple(strides))


def code_layout(shape: Sequence[int], scheme: Scheme) -> Layout:
    return _dense([*shape[:-1], ceil_div(shape[-1], 2) if scheme.format in PACKED_FORMATS else shape[-1]])


def scale_layout(shape: Sequence[int], scheme: Scheme) -> Layout:
    block_rows, block_columns = scheme.block
    needed = 2 if block_rows > 1 else 1
    if len(shape) < needed:
        raise ValueError(
            f"the shape is {list(shape)}; block {scheme.block} needs {needed} or more dimensions"
        )
    leading = [] if block_rows == -1 else list(shape[:-1])
    if block_rows > 1:
        leading[-1] = ceil_div(leading[-1], block_rows)
    rows = math.prod(leading)
    columns = 1 if block_columns == -1 else ceil_div(shape[-1], block_columns)

    if scheme.scale_layout in _TILES:
        tile_rows, tile_columns = _TILES[scheme.scale_layout]
        return _dense([ceil_div(rows, tile_rows) * tile_rows, ceil_div(columns, tile_columns) * tile_columns])
    if scheme.scale_layout == "row_major":
        return _dense([*leading, columns])
    pitch = rows if scheme.scale_layout == "column_major" else ceil_div(rows, 4) * 4
    return Layout((*leading, columns), (*_dense([*leading, 1]).strides[:-1], _stride_of(pitch)))
