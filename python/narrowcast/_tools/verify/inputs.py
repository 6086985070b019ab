"""The tensors and schemes that the quantizers are checked on."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from narrowcast._core.layouts import FLOAT_DTYPES
from narrowcast._core.scheme import PRESETS, Scheme, scheme
from narrowcast._tools.shapes import SHAPES

_BAND = 128  # rows, as in a tile
_WHOLE = 2**21  # values that the CPU checks in full


@dataclasses.dataclass(frozen=True)
class Input:
    rows: int
    columns: int
    dtype: torch.dtype = torch.bfloat16
    gap: int = 0  # between rows, and before the first
    extremes: bool = False

    def __str__(self) -> str:
        notes = [f"gaps of {self.gap}"] * bool(self.gap) + ["extremes"] * self.extremes
        return ", ".join([f"{self.rows}x{self.columns} {str(self.dtype).removeprefix('torch.')}", *notes])

    def make(self, device: torch.device) -> Tensor:
        x = torch.randn(self.rows, self.gap + self.columns, dtype=self.dtype, device=device)[:, self.gap :]
        x *= torch.randint(-6, 6, (self.rows, 1), device=device).exp2().to(self.dtype)
        if self.extremes:
            info = torch.finfo(self.dtype)
            x[0], x[1] = -0.0, x[1] * info.tiny
            for row, value in enumerate((info.max, -math.inf, math.nan), 2):
                x[row, -1] = value
        return x

    def bands(self) -> Iterator[slice]:
        """Every row, or the first, middle and last of a large tensor."""
        if self.rows * self.columns <= _WHOLE:
            yield slice(0, self.rows)
        else:
            for index in sorted({0, self.rows // 2 // _BAND, (self.rows - 1) // _BAND}):
                yield slice(index * _BAND, (index + 1) * _BAND)


STANDARD = [Input(*shape) for shape in SHAPES]
AWKWARD = [
    *(Input(*shape) for shape in ((0, 128), (1, 1), (130, 1368), (3, 3421), (2, 131072), (300, 24))),
    *(Input(*shape, gap=gap) for shape, gap in (((9, 512), 1536), ((140, 1024), 1))),
    *(Input(*shape, dtype) for shape in ((5, 333), (136, 2048)) for dtype in FLOAT_DTYPES[:2]),
    *(Input(7, columns, dtype, extremes=True) for columns in (77, 4096) for dtype in FLOAT_DTYPES),
]

OTHER_SCHEMES: dict[str, Scheme] = {
    "fp8_token as e4m3fnuz": scheme("fp8_token", format="e4m3fnuz"),
    "fp8_group128 as e4m3fnuz": scheme("fp8_group128", format="e4m3fnuz"),
    "fp8_tensor as e4m3fnuz": scheme("fp8_tensor", format="e4m3fnuz"),
    "fp8_token as e5m2": scheme("fp8_token", format="e5m2"),
    "fp8_group128, column-major, pow2": scheme(
        "fp8_group128", scale_layout="column_major_aligned", pow2="up"
    ),
    "int8_token, zero point": scheme("int8_token", zero_point=True),
    "int4/32, zero point": Scheme("int4", (1, 32), "fp16", zero_point=True),
    "nvfp4, tiled_128x4": scheme("nvfp4", scale_layout="tiled_128x4"),
    "mxfp4, tiled_amd, pow2 even": scheme("mxfp4", scale_layout="tiled_amd", pow2="even"),
}
SCHEMES = {**PRESETS, **OTHER_SCHEMES}
