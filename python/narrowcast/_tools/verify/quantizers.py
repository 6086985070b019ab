"""Everything but the matmuls, against the CPU's bytes."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, get_args

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.activation import FORMULAS, activated, up_factor
from narrowcast._core.layouts import FLOAT_DTYPES, ceil_div
from narrowcast._core.library import native
from narrowcast._core.quantized import Quantized, assembled
from narrowcast._core.scheme import Format, ScaleLayout, Scheme
from narrowcast._tools.verify.check import SWIGLU, Check, last_place, same_bytes, same_quantized, within
from narrowcast._tools.verify.inputs import AWKWARD, SCHEMES, STANDARD, Input

_STATIC = {"fp8_tensor": {"scale": 0.02}, "int8_tensor": {"scale": 0.1}, "nvfp4": {"global_scale": 0.01}}


def _band(q: Quantized, rows: slice) -> Quantized:
    """On the CPU. Unless it is the whole, its scales are row-major."""
    if rows.start == 0 and rows.stop >= len(q.data):
        return q.to("cpu")
    q, height = q.with_layout("row_major"), q.scheme.block[0]
    scales = slice(None) if height < 0 else slice(rows.start // height, ceil_div(rows.stop, height))
    zero_point = None if q.zero_point is None else q.zero_point[scales]
    parts = q.data[rows], q.scale[scales], zero_point, q.global_scale, None
    return assembled(parts, q.scheme, q.dtype, q._odd).to("cpu")


def _matches_reference(q: Quantized, x: Tensor, case: Input, given: dict[str, Any]) -> None:
    bands = list(case.bands())
    if len(bands) > 1 and not given and (q.scheme.block == (-1, -1) or q.scheme.two_level):
        # A band alone would have another amax.
        given = {"amax": torch.linalg.vector_norm(x, torch.inf).cpu()}
    for rows in bands:
        actual = _band(q, rows)
        same_quantized(actual, nc.quantize(x[rows].cpu(), actual.scheme, **given))


def quantize(device: torch.device, of: Scheme, given: dict[str, Any], case: Input) -> None:
    x = case.make(device)
    _matches_reference(nc.quantize(x, of, **given), x, case, given)


def with_option(device: torch.device, of: Scheme, option: str, case: Input) -> None:
    x, given = case.make(device), dict[str, Tensor]()
    if option == "transposed":
        x = x.mT.contiguous().mT
    elif option == "rows":
        given[option] = torch.randperm(case.rows + 2)[: case.rows] - 1
    else:
        given[option] = torch.randn(case.columns).exp()

    def on(where: torch.device | str) -> Quantized:
        out = nc.quantize(torch.ones(x.shape, device=where), of)
        return nc.quantize(x.to(where), of, out=out, **{name: each.to(where) for name, each in given.items()})

    same_quantized(on(device), on("cpu"))


def dequantize(device: torch.device, of: Scheme, case: Input) -> None:
    q = nc.quantize(case.make(device), of)
    y = nc.dequantize(q, case.dtype)
    for rows in case.bands():
        same_bytes("the values", y[rows], nc.dequantize(_band(q, rows), case.dtype))


def norm(device: torch.device, of: Scheme, given: dict[str, Any], case: Input) -> None:
    x, weight = case.make(device), torch.randn(case.columns, dtype=case.dtype, device=device)
    y, residual = torch.empty_like(x), torch.randn_like(x)
    total, again = x + residual, residual.clone()
    q = nc.rms_norm_quantize(x, weight, of, residual=residual, y_out=y, **given)
    same_bytes("the residual", residual, total)
    _matches_reference(q, y, case, given)
    # Each of these has a kernel of its own.
    same_quantized(nc.rms_norm_quantize(x, weight, of, residual=again, **given), q)
    same_quantized(nc.rms_norm_quantize(total, weight, of, **given), q)
    for rows in case.bands():
        exact = torch.nn.functional.rms_norm(total[rows].double(), weight.shape, weight.double(), 1e-6)
        within(y[rows], exact, last_place(exact, y.dtype) * (8 if y.dtype == torch.float32 else 1))


def gate(device: torch.device, of: Scheme, given: dict[str, Any], activation: Any, case: Input) -> None:
    x = dataclasses.replace(case, columns=2 * case.columns).make(device)
    y = x.new_empty(case.rows, case.columns)
    q = nc.gated_quantize(x, of, activation=activation, y_out=y, **given)
    _matches_reference(q, y, case, given)
    same_quantized(nc.gated_quantize(x, of, activation=activation, **given), q)
    for rows in case.bands():
        gates, up = x[rows].double().chunk(2, -1)
        up = up_factor(activation, up)
        exact = activated(activation, gates) * up
        within(
            y[rows],
            exact,
            last_place(exact, y.dtype) + 2**-21 * torch.maximum((gates * up).abs(), exact.abs()),
        )


def amax(device: torch.device, block: tuple[int, int], case: Input) -> None:
    x = case.make(device)
    same_bytes("amax", nc.amax(x, block), nc.amax(x.cpu(), block))


def cast(device: torch.device, format: Format, dtype: torch.dtype) -> None:
    """Every 16-bit value, or as many random 32-bit ones."""
    wide = dtype == torch.float32
    bits = torch.randint(2**32, (2**16,)).int() if wide else torch.arange(2**16).short()
    x = bits.view(dtype)
    for saturate in (True, False) if native.formats[format]["has_nan"] else (True,):
        actual, expected = (nc.cast(x.to(where), format, saturate=saturate) for where in (device, "cpu"))
        same_bytes("the codes", actual, expected)


def rewrite(device: torch.device, of: Scheme, layout: ScaleLayout | None, case: Input) -> None:
    q = nc.quantize(case.make(device), of)
    actual, expected = (each.with_layout(layout) if layout else each.to_fnuz() for each in (q, q.to("cpu")))
    same_quantized(actual, expected)


def checks(device: torch.device, standard: bool) -> Iterator[Check]:
    def check(operation: str, title: str, cases: Any, test: Any, *arguments: Any) -> Check:
        held_to = "both" if test in (norm, gate) else "bytes"
        return Check(operation, title, held_to, cases, functools.partial(test, device, *arguments))

    calls: list[tuple[str, Scheme, dict[str, float]]] = [(name, of, {}) for name, of in SCHEMES.items()]
    calls += [(f"{name}, static", SCHEMES[name], given) for name, given in _STATIC.items()]
    fused = [
        (name, of, given) for name, of, given in calls if given or (of.block[0] == 1 and not of.two_level)
    ]
    inputs = AWKWARD + STANDARD * standard
    finite = [case for case in inputs if not case.extremes]
    for name, of, given in calls:
        yield check("quantize", name, inputs, quantize, of, given)
    for name, of in SCHEMES.items():
        yield check("dequantize", name, inputs, dequantize, of)
    for name, of, given in fused:
        yield check("rms_norm_quantize", name, finite, norm, of, given)
    for name, of, given in fused:
        yield check("gated_quantize", f"{name}, silu", finite, gate, of, given, "silu")
    others = {name: name for name in FORMULAS if name != "silu"} | {"SwiGLU": SWIGLU}
    for name, activation in others.items():
        yield check(
            "gated_quantize", f"fp8_group128, {name}", finite, gate, SCHEMES["fp8_group128"], {}, activation
        )

    small = [case for case in inputs if case.rows <= 1024]
    for name in ("fp8_token", "int8_group128", "int4_group32_zp", "mxfp4"):
        for option in ("channel_scale", "importance", "rows", "transposed"):
            yield check("quantize", f"{name}, {option}", AWKWARD, with_option, SCHEMES[name], option)
    for block in ((-1, -1), (1, -1), (1, 32), (128, 128)):
        yield check("amax", f"blocks of {block}", small, amax, block)
    for format in native.formats:
        yield check("cast", format, FLOAT_DTYPES, cast, format)
    for layout in get_args(ScaleLayout)[1:]:
        yield check("with_layout", f"mxfp4 to {layout}", small, rewrite, SCHEMES["mxfp4"], layout)
    for name in ("fp8_token", "mxfp8"):
        yield check("to_fnuz", name, small, rewrite, SCHEMES[name], None)
