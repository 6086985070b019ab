"""AMD AITER's quantizers. As there, int8 truncates toward zero."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._layout import CODE_DTYPES

Quantizer = Callable[..., tuple[Tensor, Tensor | None]]


class QuantType(enum.IntEnum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5


class _DTypes:
    i8 = torch.int8
    fp4x2 = torch.float4_e2m1fn_x2
    fp8_e8m0 = torch.float8_e8m0fnu
    fp16 = torch.float16
    bf16 = torch.bfloat16
    fp32 = torch.float32

    @property
    def fp8(self) -> torch.dtype:
        """The current GPU's native FP8. Asked on use, so that importing starts no GPU."""
        return CODE_DTYPES[nc.native_fp8()]


dtypes = _DTypes()

_FORMATS: dict[torch.dtype, Any] = {
    torch.int8: "int8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2: "e5m2",
    torch.float4_e2m1fn_x2: "e2m1",
}
_BLOCKS = {
    QuantType.per_Tensor: (-1, -1),
    QuantType.per_Token: (1, -1),
    QuantType.per_1x32: (1, 32),
    QuantType.per_1x128: (1, 128),
    QuantType.per_128x128: (128, 128),
}


def _scheme(
    kind: QuantType, quant_dtype: torch.dtype, group_size: int | None, transpose_scale: bool, shuffle: bool
) -> nc.Scheme:
    mx = kind == QuantType.per_1x32
    if quant_dtype not in _FORMATS:
        raise TypeError(f"quant_dtype is {quant_dtype}; it must be dtypes.i8, dtypes.fp4x2 or an FP8 type")
    if shuffle and (not mx or transpose_scale):
        raise ValueError("shuffle needs QuantType.per_1x32, and cannot be combined with transpose_scale")
    if group_size is not None and kind not in (QuantType.per_1x32, QuantType.per_1x128):
        raise ValueError(f"group_size has no meaning for {kind.name}; use QuantType.per_1x128")
    return nc.Scheme(
        _FORMATS[quant_dtype],
        _BLOCKS[kind] if group_size is None else (1, group_size),
        scale_format="e8m0" if mx else "fp32",
        pow2="up" if mx else None,
        scale_layout="tiled_amd" if shuffle else "column_major" if transpose_scale else "row_major",
        rounding="toward_zero" if quant_dtype == torch.int8 else "nearest_even",
    )


def _quantize(
    kind: QuantType,
    on_cpu: bool,
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype | None = None,
    *,
    x_scale: Tensor | None = None,
    num_rows: Tensor | None = None,
    group_size: int | None = None,
    transpose_scale: bool = False,
    shuffle: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if kind == QuantType.No:
        return x, None
    if quant_dtype is None:
        quant_dtype = dtypes.fp4x2 if kind == QuantType.per_1x32 else dtypes.i8
    scheme = _scheme(kind, quant_dtype, group_size, transpose_scale, shuffle)
    if isinstance(x_scale, Tensor) and x_scale.dim() == 2:
        x_scale = x_scale.squeeze(0)
    if transpose_scale and isinstance(scale, Tensor) and scale.dim() > 1:
        scale = scale.reshape(scale.shape[-1], *scale.shape[:-1]).movedim(0, -1)

    if on_cpu:
        given = {"scale": scale, "channel_scale": x_scale, "num_rows": num_rows}
        moved: dict[str, Any] = {
            name: value.cpu() if isinstance(value, Tensor) else value for name, value in given.items()
        }
        q = nc.quantize(x.cpu(), scheme, **moved).to(x.device)
    else:
        q = nc.quantize(x, scheme, scale=scale, channel_scale=x_scale, num_rows=num_rows)
    # AITER's transposed scales are column-major bytes under row-major strides.
    scales = q.scale.movedim(-1, 0).reshape(q.scale.shape) if transpose_scale else q.scale
    return q.data.view(quant_dtype) if quant_dtype == dtypes.fp4x2 else q.data, scales


def _quantizer(quant_type: QuantType | int, on_cpu: bool) -> Quantizer:
    kind = quant_type if isinstance(quant_type, QuantType) else QuantType(quant_type)
    return functools.partial(_quantize, kind, on_cpu)


def get_hip_quant(quant_type: QuantType | int) -> Quantizer:
    """Returns `f(x, scale=None, quant_dtype=i8) -> (codes, scale)`, which runs on x's device.

    `f` also takes `x_scale`, `num_rows`, `group_size`, `transpose_scale` and `shuffle`. For per_1x32,
    `quant_dtype` defaults to fp4x2.
    """
    return _quantizer(quant_type, on_cpu=False)


def get_triton_quant(quant_type: QuantType | int) -> Quantizer:
    """The same as `get_hip_quant`."""
    return get_hip_quant(quant_type)


def get_torch_quant(quant_type: QuantType | int) -> Quantizer:
    """As `get_hip_quant`, but runs the CPU reference and returns to x's device."""
    return _quantizer(quant_type, on_cpu=True)
