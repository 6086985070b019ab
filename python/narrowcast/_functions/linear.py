"""Matrix products."""

from collections.abc import Sequence
from typing import Any, NamedTuple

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
from narrowcast._core.checks import as_number, check_values, describe, mark_written
from narrowcast._core.layouts import CODE_DTYPES, FLOAT_DTYPES, OUT_DTYPES
from narrowcast._core.prepack import Prepacked
from narrowcast._core.quantized import Quantized
from narrowcast._functions.quantize import cast, dequantize, for_mutating_call

Factor = Tensor | Quantized
Weight = Tensor | Quantized | Prepacked


class _Operand(NamedTuple):
    """FactorArguments of csrc/linear_operators.cpp. A bare tensor has only its data."""

    data: Any = None
    scale: Tensor | None = None
    scheme: int = 0
    odd: bool = False
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    offset: Tensor | None = None


class _Options(NamedTuple):
    """OptionArguments of csrc/linear_operators.cpp."""

    epilogue: int
    bias: Tensor | None = None
    bias_up: Tensor | None = None
    out_scale: Tensor | None = None
    out_offset: Tensor | None = None
    scale: float = 1.0
    scale_up: float = 1.0
    out_scale_value: float = 1.0
    out_offset_value: float = 0.0


_ABSENT = _Operand()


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
        out_scale, out_offset: for FP8 or int8, whose codes are result / out_scale + out_offset.
            Each is a number, or a tensor of one float or N.
    """
    epilogue = _epilogue(a, activation_code(activation, gated=False), out_dtype, out, fast_accum)
    w = _weight_for(a, w)
    left, right = _factor("a", a), _factor("w", w)
    if bias is not None:
        check_values("bias", bias)
    usual = out is None and out_scale is None and out_offset is None and type(scale) is float and scale == 1
    if usual and _is_brief(left) and _is_brief(right) and not _runs_in_torch(left.data):
        tuning_table.check_device(left.data)
        result: Tensor = ops.linear_plain(
            left.data, left.scale, left.scheme, right.data, right.scale, right.scheme, epilogue, bias
        )
        return result
    options = _options(epilogue, bias, None, scale, 1.0, out_scale, out_offset)
    return _run((a, w), (left, right, _ABSENT), options, activation, out)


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
    out_scale: Tensor | float | None = None,
    out_offset: Tensor | float | None = None,
) -> Tensor:
    """activation(scale_gate * a @ w_gate.T + bias_gate) * (scale_up * a @ w_up.T + bias_up), in one kernel.

    The weights have one shape and one scheme. A SwiGLU also clamps both factors. All else is as in `linear`.
    """
    epilogue = _epilogue(a, activation_code(activation, gated=True), out_dtype, out, fast_accum)
    w_gate, w_up = _weight_for(a, w_gate), _weight_for(a, w_up)
    if isinstance(w_gate, Prepacked) != isinstance(w_up, Prepacked):
        raise TypeError("only one of w_gate and w_up is prepacked; prepack both, or neither")
    operands = _factor("a", a), _factor("w_gate", w_gate), _factor("w_up", w_up)
    for name, bias in (("bias_gate", bias_gate), ("bias_up", bias_up)):
        if bias is not None:
            check_values(name, bias)
    options = _options(epilogue, bias_gate, bias_up, scale_gate, scale_up, out_scale, out_offset)
    return _run((a, w_gate, w_up), operands, options, activation, out)


def survey(a: Factor, weights: Sequence[Weight], out: Tensor, fast_accum: bool) -> tuple[str, str, list[str]]:
    """The device's name, the table's word for these types, and the legal plans, the cost model's first."""
    w, up = _factor("w", weights[0]), _factor("w_up", weights[1]) if len(weights) > 1 else _ABSENT
    options = _Options(_epilogue(a, 0, None, out, fast_accum))
    device, types, *plans = ops.linear_survey(out, *_factor("a", a), *w, *up, *options).split("\n")
    return device, types, plans


def _weight_for(a: Any, w: Weight) -> Weight:
    """Only the weight-only kernels want a weight prepacked."""
    if isinstance(w, Prepacked) and not (isinstance(a, Tensor) and a.dtype in FLOAT_DTYPES):
        return w.unpack()
    return w


def _factor(name: str, value: Any) -> _Operand:
    if isinstance(value, Quantized) or (isinstance(value, Prepacked) and name != "a"):
        data, scale, *others = value._arguments()
        return _Operand(data, for_mutating_call(scale), *others)
    if isinstance(value, Tensor) and value.dtype in OUT_DTYPES:
        return _Operand(value)
    raise TypeError(
        f"{name} is {describe(value)}; it must be a Quantized, or a tensor of floats, FP8 or int8"
    )


def _is_brief(w: _Operand) -> bool:
    return not w.odd and w.zero_point is None and w.global_scale is None and w.offset is None


def _epilogue(a: Any, activation: int, out_dtype: Any, out: Any, fast_accum: Any) -> int:
    if out is not None:
        if not isinstance(out, Tensor):
            raise TypeError(f"out is {describe(out)}; it must be a tensor")
        if out_dtype not in (None, out.dtype):
            raise TypeError(f"out_dtype is {out_dtype}, and out is {out.dtype}; make them agree")
        out_dtype = out.dtype
    elif out_dtype is None:
        out_dtype = a.dtype if isinstance(a, Factor) and a.dtype in FLOAT_DTYPES else torch.bfloat16
    if not isinstance(out_dtype, torch.dtype) or out_dtype not in OUT_DTYPES:
        raise TypeError(
            f"the output's type is {out_dtype!r}; it must be one of {', '.join(map(str, OUT_DTYPES))}"
        )
    if not isinstance(fast_accum, bool):
        raise TypeError(f"fast_accum is {fast_accum!r}; it must be True or False")
    return OUT_DTYPES[out_dtype] + 16 * activation + (256 if fast_accum else 0)


def _tensor_or_number(name: str, value: Any, default: float) -> tuple[Tensor | None, float]:
    if value is None:
        return None, default
    if isinstance(value, int | float):
        return None, as_number(name, value)
    check_values(name, value)
    return value, default


def _options(
    epilogue: int, bias: Any, bias_up: Any, scale: Any, scale_up: Any, out_scale: Any, out_offset: Any
) -> _Options:
    out_scale, divisor = _tensor_or_number("out_scale", out_scale, 1.0)
    out_offset, addend = _tensor_or_number("out_offset", out_offset, 0.0)
    scales = as_number("scale", scale), as_number("scale_up", scale_up)
    return _Options(epilogue, bias, bias_up, out_scale, out_offset, *scales, divisor, addend)


def _runs_in_torch(a: Tensor) -> bool:
    """On the CPU the operators run the scalar reference, which is far too slow for a model."""
    return a.is_cpu


def _run(
    factors: tuple[Weight, ...],
    operands: tuple[_Operand, _Operand, _Operand],
    options: _Options,
    activation: Gate | None,
    out: Tensor | None,
) -> Tensor:
    a, w, up = operands
    arguments = (*a, *w, *up, *options)
    if _runs_in_torch(a.data):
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
    factors: tuple[Weight, ...], dtype: torch.dtype, options: _Options, activation: Gate | None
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
