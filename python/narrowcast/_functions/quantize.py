"""The public operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast._core import ops
from narrowcast._core.checks import (
    as_tensor,
    check_fits,
    check_float_dtype,
    check_values,
    describe,
    mark_written,
)
from narrowcast._core.layouts import FLOAT_DTYPES, PACKED_FORMATS, SCALE_DTYPES
from narrowcast._core.library import native
from narrowcast._core.quantized import Quantized, from_parts
from narrowcast._core.scheme import PRESETS, Format, Scheme, as_scheme

# Making a Scheme takes longer than a small kernel runs.
_BY_BLOCK = {preset.block: Scheme("e4m3", preset.block) for preset in PRESETS.values()}
_BY_FORMAT = {format: Scheme(format, (-1, -1)) for format in native.formats}


def quantize(
    x: Tensor | Quantized,
    scheme: str | Scheme,
    *,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
    global_scale: Tensor | float | None = None,
    amax: Tensor | float | None = None,
    channel_scale: Tensor | None = None,
    num_rows: Tensor | int | None = None,
    out: Quantized | None = None,
    importance: Tensor | None = None,
    rows: Tensor | None = None,
) -> Quantized:
    """Quantizes `x`, of shape [..., K], by a preset's name or a Scheme.

    Args:
        x: float32, float16 or bfloat16 with any strides, or a per-tensor FP8 Quantized.
        scale, zero_point, global_scale: static values, shaped as in the result, which gets a copy.
        amax: replaces the measured amax of a per-tensor, per-token or two-level scheme.
        channel_scale: [K] floats that multiply x first.
        num_rows: an int32 on the device. Later rows are neither read nor written.
        out: a Quantized of the same scheme and shape, to write into.
        importance: [K] floats, or [E, K] for x of [E, N, K], such as `calibrate` gives. Each group's or row's
            scale is searched for the least squared error, with each column's weighted by these.
        rows: int32 or int64 slots. x[i] goes to slot rows[i] of `out`, and nowhere if that is out of range.
    """
    of = as_scheme(scheme)
    if isinstance(x, Tensor) and (dtype := x.dtype) in FLOAT_DTYPES:
        values, fp8 = x, None
    else:
        values, fp8 = _fp8_codes(x)
        dtype = fp8.dtype
    odd = of.format in PACKED_FORMATS and values.dim() > 0 and bool(values.shape[-1] % 2 == 1)
    scale_value = None
    if scale is not None or global_scale is not None:
        scale, scale_value, global_scale = static_scales(of, scale, global_scale, values)

    brief = (
        of._brief and scale_value is None and zero_point is None and amax is None and channel_scale is None
    )
    if brief and num_rows is None and fp8 is None and out is None and importance is None and rows is None:
        if not of._two_level and global_scale is None:
            return from_parts(ops.quantize_plain(values, of._code, scale), of, dtype, odd)
        if of._two_level and scale is None:
            return from_parts(ops.quantize_two_level(values, of._code, global_scale), of, dtype, odd)

    if channel_scale is not None:
        check_values("channel_scale", channel_scale)
    if importance is not None:
        check_values("importance", importance)
    if rows is not None:
        _check_rows(rows, out)
    arguments = (
        values,
        of._code,
        None if scale is None else for_mutating_call(scale),
        scale_value,
        global_scale,
        None if zero_point is None else as_tensor("zero_point", zero_point, (torch.int32,), values),
        None if amax is None else as_tensor("amax", amax, FLOAT_DTYPES, values),
        channel_scale,
        None if num_rows is None else as_tensor("num_rows", num_rows, (torch.int32,), values),
        of.code_max,
        of.min_scale,
        of.amax_limit,
        *((0, None, None) if fp8 is None else (fp8.scheme._code, fp8.scale, fp8.global_scale)),
    )
    if out is None:
        parts = ops.quantize(*arguments) if importance is None else ops.search(importance, *arguments)
        return from_parts(parts, of, dtype, odd)
    check_out(out, of, values.shape, odd)
    parts = out.data, for_mutating_call(out.scale), out.zero_point, out.global_scale
    if importance is None and rows is None:
        ops.quantize_out(*parts, *arguments)
    else:
        ops.quantize_into(*parts, importance, rows, *arguments)
    mark_written(out.data, out.scale)
    out.dtype = dtype
    return out


def _check_rows(rows: Any, out: Any) -> None:
    if not isinstance(rows, Tensor) or rows.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"rows is {describe(rows)}; it must be an int32 or int64 tensor")
    if out is None:
        raise ValueError("rows names slots of out, which is not given; pass the cache as out=")


def static_scales(of: Scheme, scale: Any, global_scale: Any, values: Tensor) -> tuple[Any, float | None, Any]:
    """The scale as a tensor or else by value, and the global scale."""
    scale_value = None
    if type(scale) is float and _takes_by_value(of):
        check_fits("scale", scale, torch.float32)
        scale, scale_value = None, scale
    elif scale is not None:
        scale = as_tensor("scale", scale, (SCALE_DTYPES[of.scale_format],), values)
    if global_scale is not None:
        global_scale = as_tensor("global_scale", global_scale, (torch.float32,), values)
    return scale, scale_value, global_scale


def for_mutating_call(scale: Tensor) -> Tensor:
    """Inductor cannot compile one that has an e8m0 argument."""
    return scale.view(torch.uint8) if scale.dtype == torch.float8_e8m0fnu else scale


def _takes_by_value(of: Scheme) -> bool:
    # The compiler would make a new graph for each value.
    return (
        of.block[0] == -1
        and of.scale_format == "fp32"
        and not of.zero_point
        and not torch.compiler.is_compiling()
    )


def _fp8_codes(x: Any) -> tuple[Tensor, Quantized]:
    if not isinstance(x, Quantized):
        raise TypeError(
            f"x is {describe(x)}; it must be a float32, float16 or bfloat16 tensor, or an FP8 Quantized"
        )
    if not x.data.dtype.is_floating_point or x.scheme.block != (-1, -1) or x.offset is not None:
        raise ValueError(
            f"x is {x.scheme.format} in blocks of {x.scheme.block}; "
            "a quantized input must be FP8 with one scale and no offset, so dequantize it first"
        )
    return x.data, x


def check_out(out: Any, of: Scheme, shape: Sequence[int], odd: bool) -> None:
    if not isinstance(out, Quantized):
        raise TypeError(f"out is {describe(out)}; it must be a Quantized, such as Quantized.empty makes")
    if out.scheme is not of and out.scheme != of:
        raise ValueError(f"out has {out.scheme}; it must have the scheme asked for, {of}")
    if out.offset is not None:
        raise ValueError("out has an offset, which quantize does not write; leave it out")
    # The operator checks the shape of the codes, which leaves only this.
    if out._odd != odd:
        raise ValueError(
            f"out has shape {list(out.shape)}; it must have the shape of the values, {list(shape)}"
        )


def dequantize(q: Quantized, dtype: torch.dtype = torch.float32, *, out: Tensor | None = None) -> Tensor:
    """The values that `q` stands for, rounded once to `dtype`, or to the type of `out` if that is given."""
    if not isinstance(q, Quantized):
        raise TypeError(f"q is {describe(q)}; it must be a Quantized, so wrap codes and scales in one")
    check_float_dtype(dtype)
    if out is None and q._stacked:
        out = q.data.new_empty(q.shape, dtype=dtype)
    if out is None:
        result: Tensor = ops.dequantize(FLOAT_DTYPES.index(dtype) + 1, *q._arguments())
        return result
    check_values("out", out)
    if dtype not in (out.dtype, torch.float32):
        raise TypeError(f"dtype is {dtype}, and out is {out.dtype}; make them agree, or leave dtype out")
    if q._stacked:
        if out.shape != q.shape:
            raise ValueError(f"out has shape {list(out.shape)}; it must have shape {list(q.shape)}")
        for index, matrix in enumerate(q._matrices()):
            dequantize(matrix, out=out[index])
        return out
    data, scale, *others = q._arguments()
    ops.dequantize_out(out, data, for_mutating_call(scale), *others)
    mark_written(out)
    return out


def amax(x: Tensor, block: tuple[int, int] = (-1, -1)) -> Tensor:
    """The largest magnitude in each block as float32, shaped as that block's scales. NaN wins."""
    check_values("x", x)
    known = _BY_BLOCK.get(block) if isinstance(block, tuple) else None
    result: Tensor = ops.amax(x, (known or Scheme("e4m3", block))._code)
    return result


def cast(x: Tensor, format: Format, *, saturate: bool = True) -> Tensor:
    """The codes of `x` with no scale. Without `saturate`, overflow gives infinity, or else NaN."""
    check_values("x", x)
    if not isinstance(saturate, bool):
        raise TypeError(f"saturate is {saturate!r}; it must be True or False")
    result: Tensor = ops.cast(x, (_BY_FORMAT.get(format) or Scheme(format, (-1, -1)))._code, saturate)
    return result


def native_fp8(device: torch.device | str | int | None = None) -> Format:
    """The FP8 format that the device's matrix units take: "e4m3fnuz" on gfx942, else "e4m3".

    The default is the current GPU, if there is one.
    """
    where = None if device is None else torch.device(device)
    if (
        native.backend != "hip"
        or not torch.cuda.is_available()
        or (where is not None and where.type != "cuda")
    ):
        return "e4m3"
    index = torch.cuda.current_device() if where is None or where.index is None else where.index
    result: Format = native.gpu_facts(index)["native_fp8"]
    return result
