"""Products in which each segment of rows takes its own expert's weight."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast._core import ops, tuning_table
from narrowcast._core.activation import Activation, Gate, activation_code, all_swiglu_numbers
from narrowcast._core.checks import as_number, describe, mark_written
from narrowcast._core.prepack import Prepacked
from narrowcast._core.quantized import Quantized, stacked
from narrowcast._functions.operands import (
    ABSENT,
    Factor,
    Operand,
    Options,
    Weight,
    check_biases,
    epilogue_code,
    gate_and_up,
    operand_of,
    options_of,
)
from narrowcast._functions.routing import Segments, check_segments


def stack(weights: Iterable[Quantized | Prepacked]) -> Quantized:
    """Copies E weights [N, K] into one [E, N, K]. A per-tensor or global scale becomes [E]."""
    if isinstance(weights, Quantized | Prepacked):
        raise TypeError("weights is one weight; it must be a list of them, with one for each expert")
    plain = [each.unpack() if isinstance(each, Prepacked) else each for each in weights]
    if not plain:
        raise ValueError("there are no weights to stack")
    for index, each in enumerate(plain):
        if not isinstance(each, Quantized):
            raise TypeError(f"weight {index} is {describe(each)}; it must be a Quantized")
        if len(each.shape) != 2:
            raise ValueError(f"weight {index} has shape {list(each.shape)}; it must be [N, K]")
        if _kind(each) != _kind(plain[0]):
            raise ValueError(
                f"weight {index} is {each}, and weight 0 is {plain[0]}; "
                "they must have one shape, one scheme, one device and one type of offset"
            )
    return stacked([each.with_layout("row_major") for each in plain], plain[0].scheme.scale_layout)


def grouped_linear(
    a: Factor,
    w: Weight,
    segments: Segments,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    out_scale: Tensor | float | None = None,
    out_offset: Tensor | float | None = None,
) -> Tensor:
    """[R, N], where a row r of expert e's segment is activation(scale * a[sources[r]] @ w[e].T + bias[e]).

    `a` is 2-D, `w` is [E, N, K] and `bias` is [E, N]. Rows outside the segments are not written. All else is
    as in `linear`.
    """
    epilogue = epilogue_code(
        a, activation_code(activation, gated=False), out_dtype, out, fast_accum, batch_invariant
    )
    check_biases(bias=bias)
    options = options_of(epilogue, bias, None, scale, 1.0, out_scale, out_offset)
    return _run(segments, (operand_of("a", a), operand_of("w", w), ABSENT), options, activation, out)


def grouped_gated_linear(
    a: Factor,
    w_gate: Weight,
    w_up: Weight,
    segments: Segments,
    bias_gate: Tensor | None = None,
    bias_up: Tensor | None = None,
    *,
    activation: Gate | None = "silu",
    scale_gate: float = 1.0,
    scale_up: float = 1.0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    out_scale: Tensor | float | None = None,
    out_offset: Tensor | float | None = None,
) -> Tensor:
    """`gated_linear` for each segment, as `grouped_linear` is `linear`."""
    epilogue = epilogue_code(
        a, activation_code(activation, gated=True), out_dtype, out, fast_accum, batch_invariant
    )
    check_biases(bias_gate=bias_gate, bias_up=bias_up)
    options = options_of(epilogue, bias_gate, bias_up, scale_gate, scale_up, out_scale, out_offset)
    return _run(segments, (operand_of("a", a), *gate_and_up(w_gate, w_up)), options, activation, out)


def survey(
    a: Factor,
    weights: Sequence[Weight],
    segments: Segments,
    out: Tensor,
    fast_accum: bool,
    batch_invariant: bool = False,
) -> tuple[str, str, list[str]]:
    """As that of `linear`."""
    w, up = gate_and_up(*weights) if len(weights) > 1 else (operand_of("w", weights[0]), ABSENT)
    options = Options(epilogue_code(a, 0, None, out, fast_accum, batch_invariant))
    lines = ops.grouped_linear_survey(out, *_arguments(segments), *operand_of("a", a), *w, *up, *options)
    device, types, *plans = lines.split("\n")
    return device, types, plans


def _kind(weight: Quantized) -> tuple[Any, ...]:
    return weight.shape, weight.scheme, weight.device, getattr(weight.offset, "dtype", None)


def _arguments(segments: Segments) -> tuple[Any, ...]:
    check_segments(segments)
    return segments.starts, segments.counts, segments.sources, as_number("segments.fill", segments.fill)


def _run(
    segments: Segments,
    operands: tuple[Operand, Operand, Operand],
    options: Options,
    activation: Gate | None,
    out: Tensor | None,
) -> Tensor:
    a, w, up = operands
    arguments = (*_arguments(segments), *a, *w, *up, *options, *all_swiglu_numbers(activation))
    tuning_table.check_device(a.data)
    if out is None:
        result: Tensor = ops.grouped_linear(*arguments)
        return result
    ops.grouped_linear_out(out, *arguments)
    mark_written(out)
    return out
