"""AMD AITER's quantizers. As there, int8 truncates toward zero."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.checks import check_float_dtype, describe
from narrowcast._core.layouts import CODE_DTYPES, FLOAT_DTYPES, PACKED_FORMATS, scale_layout
from narrowcast.compat._keywords import also_spelt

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
    u8 = torch.uint8
    i16 = torch.int16
    i32 = torch.int32
    i64 = torch.int64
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
_ROUND_MODES: dict[int, Any] = {0: "floor", 1: "up", 2: "even"}


def _scheme(
    kind: QuantType,
    quant_dtype: torch.dtype,
    group_size: int | None = None,
    transpose_scale: bool = False,
    shuffle: bool = False,
    scale_type: torch.dtype | None = None,
    code_max: float | None = None,
    round_mode: int = 1,
) -> nc.Scheme:
    if quant_dtype not in _FORMATS:
        raise TypeError(f"quant_dtype is {quant_dtype}; it must be dtypes.i8, dtypes.fp4x2 or an FP8 type")
    if scale_type not in (None, dtypes.fp32, dtypes.fp8_e8m0):
        raise TypeError(f"scale_type is {scale_type}; it must be dtypes.fp32 or dtypes.fp8_e8m0")
    e8m0 = kind == QuantType.per_1x32 if scale_type is None else scale_type == dtypes.fp8_e8m0
    if shuffle and (kind != QuantType.per_1x32 or not e8m0 or transpose_scale):
        raise ValueError(
            "shuffle needs QuantType.per_1x32 with e8m0 scales, and cannot be combined with transpose_scale"
        )
    if group_size is not None and kind not in (QuantType.per_1x32, QuantType.per_1x128):
        raise ValueError(f"group_size has no meaning for {kind.name}; use QuantType.per_1x128")
    if int(round_mode) not in _ROUND_MODES:
        raise ValueError(f"round_mode is {round_mode!r}; it must be 0 (down), 1 (up) or 2 (even)")
    # For these scales, the original's transposing flag selects the shuffled layout.
    tiled = shuffle or (transpose_scale and e8m0 and kind == QuantType.per_1x128 and group_size == 32)
    return nc.Scheme(
        _FORMATS[quant_dtype],
        _BLOCKS[kind] if group_size is None else (1, group_size),
        scale_format="e8m0" if e8m0 else "fp32",
        pow2=_ROUND_MODES[int(round_mode)] if e8m0 else None,
        scale_layout="tiled_amd" if tiled else "column_major" if transpose_scale else "row_major",
        code_max=code_max,
        rounding="toward_zero" if quant_dtype == torch.int8 else "nearest_even",
    )


def _rows(num_rows: Tensor | None, factor: int) -> Tensor | None:
    return num_rows if num_rows is None or factor == 1 else num_rows * factor


def _untransposed(scales: Tensor) -> Tensor:
    """AITER's transposed scales are column-major bytes under row-major strides."""
    return scales.reshape(scales.shape[-1], *scales.shape[:-1]).movedim(0, -1)


def _transposed_bytes(matrix: Tensor) -> Tensor:
    return matrix.view(torch.uint8).T.contiguous().view(matrix.dtype)


# Quantizers that release 0.1 pickled name this function, and hold its first two arguments.
def _quantize(
    kind: QuantType,
    on_cpu: bool,
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype | None = None,
    *,
    x_scale: Tensor | None = None,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    group_size: int | None = None,
    transpose_scale: bool = False,
    shuffle: bool = False,
    scale_type: torch.dtype | None = None,
    scale_dtype: torch.dtype = torch.float32,
    dtypeMax: float | None = None,
    round_mode: int = 1,
) -> tuple[Tensor, Any]:
    if kind == QuantType.No:
        return x, None
    if quant_dtype is None:
        quant_dtype = dtypes.fp4x2 if kind == QuantType.per_1x32 else dtypes.i8
    scheme = _scheme(
        kind, quant_dtype, group_size, transpose_scale, shuffle, scale_type, dtypeMax, round_mode
    )
    transposed = scheme.scale_layout == "column_major"
    check_float_dtype(scale_dtype)
    if isinstance(x_scale, Tensor):
        if x_scale.shape[-1:] == x.shape[-1:] and x_scale.numel() == x.shape[-1]:
            x_scale = x_scale.flatten()
        else:
            # The kernels take one factor for each column, and no more.
            x, x_scale = x.float() * x_scale, None
    if isinstance(scale, Tensor) and scale.dtype in (dtypes.fp16, dtypes.bf16):
        scale = scale.float()
    if transposed and isinstance(scale, Tensor) and scale.dim() > 1:
        scale = _untransposed(scale)

    given: dict[str, Any] = {
        "scale": scale,
        "channel_scale": x_scale,
        "num_rows": _rows(num_rows, num_rows_factor),
    }
    if on_cpu:
        moved: dict[str, Any] = {
            name: value.cpu() if isinstance(value, Tensor) else value for name, value in given.items()
        }
        q = nc.quantize(x.cpu(), scheme, **moved).to(x.device)
    else:
        q = nc.quantize(x, scheme, **given)
    scales = q.scale.movedim(-1, 0).reshape(q.scale.shape) if transposed else q.scale
    if scales.dtype == dtypes.fp32:
        scales = scales.to(scale_dtype)
    return q.data.view(quant_dtype) if quant_dtype == dtypes.fp4x2 else q.data, scales


def _quantize_along(
    kind: QuantType, on_cpu: bool, x: Tensor, pack_dim: int = -1, **options: Any
) -> tuple[Tensor, Tensor]:
    if pack_dim == -1:
        return _quantize(kind, on_cpu, x, **options)
    if pack_dim != 0 or kind != QuantType.per_1x32 or x.dim() != 2:
        raise ValueError(f"pack_dim is {pack_dim!r}; it must be -1, or 0 for a matrix under per_1x32")
    codes, scales = _quantize(kind, on_cpu, x.T, **options)
    return _transposed_bytes(codes), _transposed_bytes(scales)


# What follows x and scale in each of the original's functions.
_HIP_ORDERS = {
    QuantType.per_Tensor: ("quant_dtype", "num_rows", "num_rows_factor"),
    QuantType.per_Token: ("quant_dtype", "num_rows", "num_rows_factor"),
    QuantType.per_1x32: ("quant_dtype", "shuffle", "num_rows", "num_rows_factor", "scale_type"),
}
_TORCH_ORDERS = {
    QuantType.per_Tensor: ("scale_dtype", "quant_dtype", "dtypeMax"),
    QuantType.per_Token: ("x_scale", "scale_dtype", "quant_dtype", "dtypeMax"),
    QuantType.per_1x32: ("quant_dtype", "shuffle", "pack_dim", "round_mode"),
}


def _call(
    kind: QuantType, on_cpu: bool, x: Tensor, scale: Tensor | None = None, *rest: Any, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    if kind == QuantType.No:
        return x, None
    order = (_TORCH_ORDERS if on_cpu else _HIP_ORDERS).get(kind, ("quant_dtype",))
    # A type of codes is never a scale or a scale's type, so in third place it can only be quant_dtype.
    if len(rest) == 1 and isinstance(rest[0], torch.dtype) and rest[0] not in FLOAT_DTYPES:
        order = ("quant_dtype",)
    if len(rest) > len(order):
        raise TypeError(f"{kind.name} takes x, scale, {', '.join(order)}; pass anything else by keyword")
    named = {name: value for name, value in zip(order, rest, strict=False) if value is not None}
    return _quantize_along(kind, on_cpu, x, scale=scale, **named, **keywords)


def _quantizer(quant_type: QuantType | int, on_cpu: bool) -> Quantizer:
    kind = quant_type if isinstance(quant_type, QuantType) else QuantType(quant_type)
    return functools.partial(_call, kind, on_cpu)


@also_spelt({"qType": "quant_type"})
def get_hip_quant(quant_type: QuantType | int) -> Quantizer:
    """Returns `f(x, scale=None, quant_dtype=i8) -> (codes, scale)`, which runs on x's device.

    docs/compat.md lists the other arguments of `f`. For per_1x32, `quant_dtype` defaults to fp4x2.
    """
    return _quantizer(quant_type, on_cpu=False)


@also_spelt({"qType": "quant_type"})
def get_triton_quant(quant_type: QuantType | int) -> Quantizer:
    """The same as `get_hip_quant`."""
    return get_hip_quant(quant_type)


@also_spelt({"qType": "quant_type"})
def get_torch_quant(quant_type: QuantType | int) -> Quantizer:
    """As `get_hip_quant`, but runs the CPU reference and returns to x's device."""
    return _quantizer(quant_type, on_cpu=True)


def per_tensor_quant(
    x: Tensor,
    scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[Tensor, Tensor]:
    return _quantize(
        QuantType.per_Tensor, False, x, scale, quant_dtype, scale_dtype=scale_dtype, dtypeMax=dtypeMax
    )


def pertoken_quant(
    x: Tensor,
    scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[Tensor, Tensor]:
    return _quantize(
        QuantType.per_Token,
        False,
        x,
        scale,
        quant_dtype,
        x_scale=x_scale,
        scale_dtype=scale_dtype,
        dtypeMax=dtypeMax,
    )


def per_1x32_f4_quant(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.float4_e2m1fn_x2,
    shuffle: bool = False,
    pack_dim: int = -1,
    round_mode: int = 1,
) -> tuple[Tensor, Tensor]:
    """The scales are a matrix, whatever the rank of x."""
    codes, scales = _quantize_along(
        QuantType.per_1x32,
        False,
        x,
        pack_dim,
        scale=scale,
        quant_dtype=quant_dtype,
        shuffle=shuffle,
        round_mode=round_mode,
    )
    return codes, torch.atleast_2d(scales).flatten(0, -2)


per_tensor_quant_hip = get_hip_quant(QuantType.per_Tensor)
per_token_quant_hip = get_hip_quant(QuantType.per_Token)
per_1x32_f4_quant_hip = get_hip_quant(QuantType.per_1x32)


def per_1x32_mx_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.float4_e2m1fn_x2,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Groups of 32. The scales default to e8m0 for fp4x2 codes, and to fp32 for others."""
    scale_type = scale_type or (dtypes.fp8_e8m0 if quant_dtype == dtypes.fp4x2 else dtypes.fp32)
    rows = _rows(num_rows, num_rows_factor)
    return _quantize(
        QuantType.per_1x32,
        False,
        x,
        scale,
        quant_dtype,
        shuffle=shuffle,
        num_rows=rows,
        scale_type=scale_type,
    )


def per_group_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    group_size: int = 128,
    transpose_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    return _quantize(
        QuantType.per_1x128,
        False,
        x,
        scale,
        quant_dtype,
        group_size=group_size,
        transpose_scale=transpose_scale,
        num_rows=_rows(num_rows, num_rows_factor),
        scale_type=scale_type,
    )


def _target(out: Tensor, scales: Tensor, scheme: nc.Scheme, shape: Sequence[int]) -> nc.Quantized:
    """The caller's buffers, with no copy."""
    needed = scale_layout(shape, scheme).shape
    if scales.numel() != math.prod(needed) or not scales.is_contiguous():
        raise ValueError(
            f"scales has shape {list(scales.shape)}; it must be contiguous, with {math.prod(needed)} elements"
        )
    scales = scales.view(needed)
    return nc.Quantized(
        out, _untransposed(scales) if scheme.scale_layout == "column_major" else scales, scheme
    )


def _check_buffers(**buffers: Any) -> None:
    for name, buffer in buffers.items():
        if not isinstance(buffer, Tensor):
            raise TypeError(f"{name} is {describe(buffer)}; it must be a tensor")


def dynamic_per_token_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    scale_ub: Tensor | None = None,
    shuffle_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Writes codes and a scale for each row of `input`, which may be a group of a wider row of `out`.

    `num_rows` counts the rows of `out`. As in the original, `scale_ub` changes nothing.
    """
    _check_buffers(out=out, input=input, scales=scales)
    if out.dim() == 0 or input.dim() == 0:
        raise ValueError("out or input has no dimensions; both must be [..., K]")
    per_byte = 2 if _FORMATS.get(out.dtype) in PACKED_FORMATS else 1
    shape, width = (*out.shape[:-1], per_byte * out.shape[-1]), input.shape[-1]
    if input.numel() != math.prod(shape) or (width and shape[-1] % width):
        raise ValueError(
            f"input has shape {list(input.shape)}; its rows must fill those of out, {list(shape)}"
        )
    grouped = width != shape[-1]
    kind, group_size = (QuantType.per_1x128, width) if grouped else (QuantType.per_Token, None)
    scale_type = dtypes.fp8_e8m0 if scales.dtype == dtypes.u8 else scales.dtype
    scheme = _scheme(kind, out.dtype, group_size, shuffle_scale, scale_type=scale_type)
    target = _target(out, scales, scheme, shape)
    nc.quantize(input.reshape(shape), scheme, num_rows=_rows(num_rows, num_rows_factor), out=target)


def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Writes the codes to `out`, and their scale to `scale`."""
    _check_buffers(out=out, input=input, scale=scale)
    scheme = _scheme(QuantType.per_Tensor, out.dtype)
    nc.quantize(input, scheme, out=_target(out, scale, scheme, input.shape))


def static_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Writes the codes of input / scale to `out`."""
    _check_buffers(out=out, input=input, scale=scale)
    scheme = _scheme(QuantType.per_Tensor, out.dtype)
    nc.quantize(input, scheme, scale=scale, out=_target(out, torch.empty_like(scale), scheme, input.shape))
