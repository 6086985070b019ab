"""Matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowcast._core import ops, tuning_table
from narrowcast._core.activation import (
    Activation,
    Gate,
    activated,
    activation_code,
    swiglu_numbers,
    up_factor,
)
from narrowcast._core.checks import check_values, mark_written
from narrowcast._core.layouts import CODE_DTYPES, FLOAT_DTYPES
from narrowcast._core.quantized import Quantized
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
from narrowcast._functions.quantize import cast, dequantize


def linear(
    a: Factor,
    w: Weight,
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
    """activation(scale * a @ w.T + bias).

    Args:
        a: [..., M, K]: a Quantized, bare FP8 or int8 codes, or float16 or bfloat16 values.
        w: [..., N, K]: a Quantized, a Prepacked or bare codes. Batch dimensions match, or one has none.
        bias: [N] floats.
        scale: goes to the kernel by value.
        out_dtype: a float type, FP8 or int8. The default is that of `out`, or else of a's values.
        fast_accum: allows FP8 sums to stay in the matrix unit's short accumulator.
        batch_invariant: makes a row's bytes depend only on that row, the weight and the device.
        out_scale, out_offset: for FP8 or int8, whose codes are result / out_scale + out_offset.
            Each is a number, or a tensor of one float or N.
    """
    epilogue = epilogue_code(
        a, activation_code(activation, gated=False), out_dtype, out, fast_accum, batch_invariant
    )
    left, right = operand_of("a", a), operand_of("w", w)
    if bias is not None:
        check_values("bias", bias)
    usual = out is None and out_scale is None and out_offset is None and type(scale) is float and scale == 1
    if usual and _is_brief(left) and _is_brief(right) and not _runs_in_torch(left.data):
        tuning_table.check_device(left.data)
        result: Tensor = ops.linear_plain(
            left.data, left.scale, left.scheme, right.data, right.scale, right.scheme, epilogue, bias
        )
        return result
    options = options_of(epilogue, bias, None, scale, 1.0, out_scale, out_offset)
    return _run((a, w), (left, right, ABSENT), options, activation, out, batch_invariant)


def gated_linear(
    a: Factor,
    w_gate: Weight,
    w_up: Weight,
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
    """activation(scale_gate * a @ w_gate.T + bias_gate) * (scale_up * a @ w_up.T + bias_up), in one kernel.

    The weights have one shape and one scheme. A SwiGLU also clamps both factors. All else is as in `linear`.
    """
    epilogue = epilogue_code(
        a, activation_code(activation, gated=True), out_dtype, out, fast_accum, batch_invariant
    )
    operands = operand_of("a", a), *gate_and_up(w_gate, w_up)
    check_biases(bias_gate=bias_gate, bias_up=bias_up)
    options = options_of(epilogue, bias_gate, bias_up, scale_gate, scale_up, out_scale, out_offset)
    return _run((a, w_gate, w_up), operands, options, activation, out, batch_invariant)


def survey(
    a: Factor, weights: Sequence[Weight], out: Tensor, fast_accum: bool, batch_invariant: bool = False
) -> tuple[str, str, list[str]]:
    """The device's name, the table's word for these types, and the legal plans, the cost model's first."""
    w, up = operand_of("w", weights[0]), operand_of("w_up", weights[1]) if len(weights) > 1 else ABSENT
    options = Options(epilogue_code(a, 0, None, out, fast_accum, batch_invariant))
    device, types, *plans = ops.linear_survey(out, *operand_of("a", a), *w, *up, *options).split("\n")
    return device, types, plans


def _is_brief(w: Operand) -> bool:
    return not w.odd and w.zero_point is None and w.global_scale is None and w.offset is None


def _runs_in_torch(a: Tensor) -> bool:
    """On the CPU the operators run the scalar reference, which is far too slow for a model."""
    return a.is_cpu


def _run(
    factors: tuple[Weight, ...],
    operands: tuple[Operand, Operand, Operand],
    options: Options,
    activation: Gate | None,
    out: Tensor | None,
    batch_invariant: bool,
) -> Tensor:
    a, w, up = operands
    arguments = (*a, *w, *up, *options)
    # The order of torch's sums depends on the shape.
    if _runs_in_torch(a.data) and not batch_invariant:
        if out is None:
            out = ops.empty_product(a.data, w.data, w.scale, options.epilogue)
        # The compiler cannot trace this check.
        if not torch.compiler.is_compiling():
            ops.linear_survey(out, *arguments)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return out.copy_(_by_torch(factors, out.dtype, options, activation))
    tuning_table.check_device(a.data)
    swiglu = swiglu_numbers(activation)
    if out is None:
        result: Tensor = (ops.swiglu_linear if swiglu else ops.linear)(*arguments, *swiglu)
        return result
    (ops.swiglu_linear_out if swiglu else ops.linear_out)(out, *arguments, *swiglu)
    mark_written(out)
    return out


def values_of(factor: Weight) -> Tensor:
    if isinstance(factor, Tensor):
        return factor.float()
    return dequantize(factor if isinstance(factor, Quantized) else factor.unpack())


def _by_torch(
    factors: tuple[Weight, ...], dtype: torch.dtype, options: Options, activation: Gate | None
) -> Tensor:
    a, w, *up = factors
    x = values_of(a)

    def biased(weight: Weight, multiplier: float, added: Tensor | None) -> Tensor:
        sums = x @ values_of(weight).mT * multiplier
        return sums if added is None else sums + added.flatten()

    y = activated(activation, biased(w, options.scale, options.bias))
    if up:
        y = y * up_factor(activation, biased(up[0], options.scale_up, options.bias_up))
    if dtype in FLOAT_DTYPES:
        return y
    # Dividing by a number would multiply by its reciprocal.
    y = y / (
        y.new_full((1,), options.out_scale_value)
        if options.out_scale is None
        else options.out_scale.flatten()
    )
    y = y + (options.out_offset_value if options.out_offset is None else options.out_offset.flatten())
    return cast(y, next(name for name, codes in CODE_DTYPES.items() if codes == dtype))
