"""RMSNorm and gated activations, fused into the quantizers."""

from typing import Any

import torch
from torch import Tensor

from narrowcast._core import ops
from narrowcast._core.activation import Gate, activation_code, swiglu_numbers
from narrowcast._core.checks import as_number, as_tensor, check_values, mark_written
from narrowcast._core.layouts import PACKED_FORMATS
from narrowcast._core.quantized import Quantized, from_parts
from narrowcast._core.scheme import Scheme, as_scheme
from narrowcast._functions.quantize import check_out, for_mutating_call, static_scales


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    scheme: str | Scheme,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    y_out: Tensor | None = None,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
    global_scale: Tensor | float | None = None,
    num_rows: Tensor | int | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Quantizes y = x / sqrt(mean(x²) + eps) * (weight + weight_offset), rounded to the type of `x`.

    The scale must be static, or lie within a row. The keywords from `scale` on are as in `quantize`.

    Args:
        weight: [K], in float32 or the type of `x`.
        residual: as `x`. It gets `x` added in place, and that sum is normalised.
        y_out: as `x`, to get y too.
    """
    check_values("x", x)
    check_values("weight", weight)
    prologue = weight, as_number("eps", eps), as_number("weight_offset", weight_offset), 0
    return _run(x, x.shape, scheme, prologue, residual, y_out, scale, zero_point, global_scale, num_rows, out)


def gated_quantize(
    x: Tensor,
    scheme: str | Scheme,
    *,
    activation: Gate | None = "silu",
    y_out: Tensor | None = None,
    scale: Tensor | float | None = None,
    zero_point: Tensor | int | None = None,
    global_scale: Tensor | float | None = None,
    num_rows: Tensor | int | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Quantizes y = activation(x[..., :K/2]) * x[..., K/2:]. All else is as in `rms_norm_quantize`."""
    check_values("x", x)
    shape = (*x.shape[:-1], x.shape[-1] // 2) if x.dim() > 0 else ()
    prologue = None, 0.0, 0.0, activation_code(activation, gated=True)
    swiglu = swiglu_numbers(activation)
    return _run(
        x, shape, scheme, prologue, None, y_out, scale, zero_point, global_scale, num_rows, out, swiglu
    )


def _run(
    x: Tensor,
    shape: tuple[int, ...],
    scheme: str | Scheme,
    prologue: tuple[Any, ...],
    residual: Tensor | None,
    y_out: Tensor | None,
    scale: Any,
    zero_point: Any,
    global_scale: Any,
    num_rows: Any,
    out: Quantized | None,
    swiglu: tuple[float | None, ...] = (),
) -> Quantized:
    of = as_scheme(scheme)
    written = []
    for name, tensor in (("residual", residual), ("y_out", y_out)):
        if tensor is not None:
            check_values(name, tensor)
            written.append(tensor)
    odd = of.format in PACKED_FORMATS and len(shape) > 0 and bool(shape[-1] % 2 == 1)
    scale, scale_value, global_scale = static_scales(of, scale, global_scale, x)
    arguments = (
        x,
        of._code,
        *prologue,
        residual,
        y_out,
        None if scale is None else for_mutating_call(scale),
        scale_value,
        global_scale,
        None if zero_point is None else as_tensor("zero_point", zero_point, (torch.int32,), x),
        None if num_rows is None else as_tensor("num_rows", num_rows, (torch.int32,), x),
        of.code_max,
        of.min_scale,
        of.amax_limit,
        *swiglu,
    )
    allocating, mutating = (ops.swiglu_fused, ops.swiglu_fused_out) if swiglu else (ops.fused, ops.fused_out)
    # Inductor cannot take e8m0 scales from a call that writes to its arguments.
    if out is None and not (of.zero_point or of._two_level or of.scale_format == "e8m0"):
        out = from_parts(allocating(*arguments), of, x.dtype, odd)
    else:
        if out is None:
            out = from_parts(ops.empty_parts(shape, of, x.device), of, x.dtype, odd)
        check_out(out, of, shape, odd)
        mutating(out.data, for_mutating_call(out.scale), out.zero_point, out.global_scale, *arguments)
        written += [out.data, out.scale]
        out.dtype = x.dtype
    if written:
        mark_written(*written)
    return out
