"""FastDeploy's FP8 GEMMs and their tuners, on torch tensors."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.checks import check_values, describe
from narrowcast.compat._keywords import also_spelt

T = TypeVar("T")
_Schemes = dict[torch.dtype, nc.Scheme]

_FORMATS: dict[torch.dtype, Any] = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_OUTPUTS = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_ACTIVATIONS: dict[str, Any] = {
    **dict.fromkeys(("identity", "noact", "")),
    **{name: name for name in ("relu", "gelu", "leaky_relu")},
}
_GATES: dict[str, Any] = {"swiglu": "silu", "geglu": "gelu", "": "silu"}

_original_keywords = also_spelt(
    {
        "act": "activation_type",
        "output_type": "output_dtype",
        "trans_x": "transpose_x",
        "trans_y": "transpose_y",
    }
)


def _schemes(preset: str, **changes: Any) -> _Schemes:
    return {dtype: nc.scheme(preset, format=format, **changes) for dtype, format in _FORMATS.items()}


_TENSOR, _CHANNEL, _TILE = _schemes("fp8_tensor"), _schemes("fp8_token"), _schemes("fp8_block128")
_GROUP = _schemes("fp8_group128", scale_layout="column_major")


def _pick(name: str, value: str, choices: Mapping[str, T]) -> T:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")
    return choices[value]


def _oriented(transpose_x: bool, transpose_y: bool, x: Tensor, *ys: Tensor) -> list[Tensor]:
    """x as [..., M, K], and each y as [..., N, K]."""
    for tensor in (x, *ys):
        if not isinstance(tensor, Tensor) or tensor.dtype not in _FORMATS or tensor.dtype != x.dtype:
            kinds = " and ".join(describe(each) for each in (x, *ys))
            raise TypeError(f"the operands are {kinds}; they must be all float8_e4m3fn or all float8_e5m2")
        if tensor.dim() < 2:
            raise ValueError(f"an operand has shape {list(tensor.shape)}; it needs two dimensions or more")
    return [x.mT if transpose_x else x, *(y if transpose_y else y.mT for y in ys)]


def _floats(name: str, tensor: Tensor) -> Tensor:
    check_values(name, tensor)
    return tensor.float()


def _activated_product(
    a: Tensor | nc.Quantized,
    w: Tensor | nc.Quantized,
    bias: Tensor | None,
    scale: float,
    output_dtype: str,
    activation_type: str,
) -> Tensor:
    activation = _pick("activation_type", activation_type, _ACTIVATIONS)
    out_dtype = _pick("output_dtype", output_dtype, _OUTPUTS)
    if activation != "leaky_relu":
        return nc.linear(a, w, bias, activation=activation, scale=scale, out_dtype=out_dtype)
    # No kernel fuses it. The sums stay in float32, so that the result is still rounded once.
    sums = nc.linear(a, w, bias, scale=scale, out_dtype=torch.float32)
    return torch.nn.functional.leaky_relu_(sums, 0.01).to(out_dtype)


@_original_keywords
def cutlass_fp8_fp8_half_gemm_fused(
    x: Tensor,
    y: Tensor,
    bias: Tensor | None = None,
    transpose_x: bool = False,
    transpose_y: bool = True,
    scale: float = 1.0,
    output_dtype: str = "bfloat16",
    activation_type: str = "identity",
) -> Tensor:
    """act(scale * x @ y.T + bias)."""
    x, y = _oriented(transpose_x, transpose_y, x, y)
    return _activated_product(x, y, bias, scale, output_dtype, activation_type)


@_original_keywords
def cutlass_fp8_fp8_fp8_dual_gemm_fused(
    x: Tensor,
    y0: Tensor,
    y1: Tensor,
    bias0: Tensor | None = None,
    bias1: Tensor | None = None,
    transpose_x: bool = False,
    transpose_y: bool = True,
    scale0: float = 1.0,
    scale1: float = 1.0,
    scale_out: float = 1.0,
    activation_type: str = "swiglu",
) -> Tensor:
    """scale_out * act(scale0 * x @ y0.T + bias0) * (scale1 * x @ y1.T + bias1), in the type of x."""
    x, y0, y1 = _oriented(transpose_x, transpose_y, x, y0, y1)
    return nc.gated_linear(
        x,
        y0,
        y1,
        bias0,
        bias1,
        activation=_pick("activation_type", activation_type, _GATES),
        scale_gate=scale0,
        scale_up=scale1,
        out_dtype=x.dtype,
        out_scale=1 / scale_out if scale_out else math.inf,
    )


@_original_keywords
def per_channel_fp8_fp8_half_gemm_fused(
    x: Tensor,
    y: Tensor,
    bias: Tensor | None = None,
    scalar_scale: Tensor | float | None = None,
    channel_scale: Tensor | None = None,
    transpose_x: bool = False,
    transpose_y: bool = True,
    output_dtype: str = "bfloat16",
) -> Tensor:
    """x @ y.T * channel_scale * scalar_scale + bias."""
    x, y = _oriented(transpose_x, transpose_y, x, y)
    out_dtype = _pick("output_dtype", output_dtype, _OUTPUTS)
    w: Tensor | nc.Quantized = y
    if channel_scale is not None:
        scales = _floats("channel_scale", channel_scale)
        rows = y.shape[:-1] if scales.numel() == math.prod(y.shape[:-1]) else y.shape[-2:-1]
        if scales.numel() != math.prod(rows):
            raise ValueError(f"channel_scale has shape {list(scales.shape)}; it must have shape {list(rows)}")
        w = nc.Quantized(y, scales.reshape(*rows, 1), _CHANNEL[y.dtype])
    if isinstance(scalar_scale, Tensor):
        a = nc.Quantized(x, _floats("scalar_scale", scalar_scale), _TENSOR[x.dtype])
        return nc.linear(a, w, bias, out_dtype=out_dtype)
    return nc.linear(x, w, bias, scale=1.0 if scalar_scale is None else scalar_scale, out_dtype=out_dtype)


def _either(name: str, value: Tensor | None, misspelt: Tensor | None) -> Tensor:
    given = [tensor for tensor in (value, misspelt) if tensor is not None]
    if len(given) != 1:
        raise TypeError(f"{name} was given {len(given)} times; pass it once, under either spelling")
    return _floats(name, given[0])


@_original_keywords
def cutlass_fp8_fp8_half_block_gemm_fused(
    x: Tensor,
    y: Tensor,
    x_scale: Tensor | None = None,
    y_scale: Tensor | None = None,
    bias: Tensor | None = None,
    transpose_x: bool = False,
    transpose_y: bool = True,
    output_dtype: str = "bfloat16",
    activation_type: str = "identity",
    *,
    x_sacle: Tensor | None = None,
    y_sacle: Tensor | None = None,
) -> Tensor:
    """act(x @ y.T + bias), with x_scale [ceil(K/128), M] and y_scale [ceil(N/128), ceil(K/128)]."""
    x, y = _oriented(transpose_x, transpose_y, x, y)
    by_group = _either("x_scale", x_scale, x_sacle)
    by_token = by_group.mT if by_group.dim() > 1 else by_group[:, None]
    groups = -(-x.shape[-1] // 128)
    if by_token.shape[-1] != groups:
        raise ValueError(
            f"x_scale has shape {list(by_group.shape)}; it must have shape [{groups}, {x.shape[-2]}]"
        )
    if by_token.dim() == 2 and len(by_token) == math.prod(x.shape[:-1]):
        by_token = by_token.view(*x.shape[:-1], by_token.shape[-1])
    a = nc.Quantized(x, by_token, _GROUP[x.dtype])
    w = nc.Quantized(y, _either("y_scale", y_scale, y_sacle), _TILE[y.dtype])
    return _activated_product(a, w, bias, 1.0, output_dtype, activation_type)


def _tuner(a: _Schemes, w: _Schemes, *, gated: bool = False) -> Callable[..., list[nc.Tuned]]:
    def tune(
        ns: Iterable[int],
        ks: Iterable[int],
        m_min: int = 32,
        m_max: int = 32768,
        *,
        dtype: torch.dtype = torch.float8_e4m3fn,
        output_dtype: str = "bfloat16",
        **options: Any,
    ) -> list[nc.Tuned]:
        """nc.tune, with its keywords, for each N and its K. `dtype` is the operands'."""
        if dtype not in _FORMATS:
            raise TypeError(f"dtype is {dtype!r}; it must be float8_e4m3fn or float8_e5m2")
        layers = list(itertools.zip_longest(ns, ks))
        if any(None in layer for layer in layers):
            raise ValueError("ns and ks differ in length; each N needs its K")
        out_dtype = dtype if gated else _pick("output_dtype", output_dtype, _OUTPUTS)
        sizes = [(int(n), int(k)) for n, k in layers]
        return nc.tune(
            sizes, a[dtype], w[dtype], m_min=m_min, m_max=m_max, gated=gated, out_dtype=out_dtype, **options
        )

    return tune


tune_cutlass_fp8_fp8_half_gemm_fused = _tuner(_TENSOR, _TENSOR)
tune_cutlass_fp8_fp8_fp8_dual_gemm_fused = _tuner(_TENSOR, _TENSOR, gated=True)
tune_per_channel_fp8_gemm_fused = _tuner(_TENSOR, _CHANNEL)
tune_blockwise_fp8_gemm_fused = _tuner(_GROUP, _TILE)
