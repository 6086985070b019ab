"""Matrix products."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from narrowcast import _ops, _table
from narrowcast._api import cast, dequantize, for_mutating_call
from narrowcast._checks import Activation, activation_code, as_number, check_values, describe, mark_written
from narrowcast._layout import CODE_DTYPES, FLOAT_DTYPES, OUT_DTYPES
from narrowcast._prepack import Prepacked
from narrowcast._quantized import Quantized

Factor = Tensor | Quantized
Weight = Tensor | Quantized | Prepacked
_ABSENT = (None, None, 0, False, None, None, None)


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
    epilogue = _epilogue(a, activation, out_dtype, out, fast_accum)
    w = _weight_for(a, w)
    left, right = _factor("a", a), _factor("w", w)
    if bias is not None:
        check_values("bias", bias)
    usual = out is None and out_scale is None and out_offset is None and type(scale) is float and scale == 1
    if usual and left[0].is_cuda and _is_brief(left) and _is_brief(right):
        _table.check_device(left[0])
        result: Tensor = _ops.linear_plain(*left[:3], *right[:3], epilogue, bias)
        return result
    options = _options(epilogue, bias, None, scale, 1.0, out_scale, out_offset)
    return _run((a, w), (*left, *right, *_ABSENT), options, out)


def gated_linear(
    a: Factor,
    w_gate: Weight,
    w_up: Weight,
    bias_gate: Tensor | None = None,
    bias_up: Tensor | None = None,
    *,
    activation: Activation | None = "silu",
    scale_gate: float = 1.0,
    scale_up: float = 1.0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    fast_accum: bool = False,
    out_scale: Tensor | float | None = None,
    out_offset: Tensor | float | None = None,
) -> Tensor:
    """activation(scale_gate * a @ w_gate.T + bias_gate) * (scale_up * a @ w_up.T + bias_up), in one kernel.

    The weights have one shape and one scheme. All else is as in `linear`.
    """
    epilogue = _epilogue(a, activation, out_dtype, out, fast_accum)
    w_gate, w_up = _weight_for(a, w_gate), _weight_for(a, w_up)
    if isinstance(w_gate, Prepacked) != isinstance(w_up, Prepacked):
        raise TypeError("only one of w_gate and w_up is prepacked; prepack both, or neither")
    parts = (*_factor("a", a), *_factor("w_gate", w_gate), *_factor("w_up", w_up))
    for name, bias in (("bias_gate", bias_gate), ("bias_up", bias_up)):
        if bias is not None:
            check_values(name, bias)
    options = _options(epilogue, bias_gate, bias_up, scale_gate, scale_up, out_scale, out_offset)
    return _run((a, w_gate, w_up), parts, options, out)


def survey(a: Factor, weights: Sequence[Weight], out: Tensor, fast_accum: bool) -> tuple[str, str, list[str]]:
    """The device's name, the table's word for these types, and the legal plans, the cost model's first."""
    parts = (*_factor("a", a), *(part for w in weights for part in _factor("w", w)), *_ABSENT)[:21]
    options = _options(_epilogue(a, None, None, out, fast_accum), None, None, 1.0, 1.0, None, None)
    device, types, *plans = _ops.linear_survey(out, *parts, *options).split("\n")
    return device, types, plans


def _weight_for(a: Any, w: Weight) -> Weight:
    """Only the weight-only kernels want a weight prepacked."""
    if isinstance(w, Prepacked) and not (isinstance(a, Tensor) and a.dtype in FLOAT_DTYPES):
        return w.unpack()
    return w


def _factor(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, Quantized) or (isinstance(value, Prepacked) and name != "a"):
        data, scale, *others = value._arguments()
        return data, for_mutating_call(scale), *others
    if isinstance(value, Tensor) and value.dtype in OUT_DTYPES:
        return value, *_ABSENT[1:]
    raise TypeError(
        f"{name} is {describe(value)}; it must be a Quantized, or a tensor of floats, FP8 or int8"
    )


def _is_brief(parts: tuple[Any, ...]) -> bool:
    return not parts[3] and parts[4] is None and parts[5] is None and parts[6] is None


def _epilogue(a: Any, activation: Any, out_dtype: Any, out: Any, fast_accum: Any) -> int:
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
    return OUT_DTYPES[out_dtype] + 16 * activation_code(activation) + (256 if fast_accum else 0)


def _tensor_or_number(name: str, value: Any, default: float) -> tuple[Tensor | None, float]:
    if value is None:
        return None, default
    if isinstance(value, int | float):
        return None, as_number(name, value)
    check_values(name, value)
    return value, default


def _options(
    epilogue: int, bias: Any, bias_up: Any, scale: Any, scale_up: Any, out_scale: Any, out_offset: Any
) -> tuple[Any, ...]:
    """As csrc/linear_operators.cpp takes them."""
    out_scale, divisor = _tensor_or_number("out_scale", out_scale, 1.0)
    out_offset, addend = _tensor_or_number("out_offset", out_offset, 0.0)
    scales = as_number("scale", scale), as_number("scale_up", scale_up)
    return epilogue, bias, bias_up, out_scale, out_offset, *scales, divisor, addend


def _run(
    factors: tuple[Weight, ...], parts: tuple[Any, ...], options: tuple[Any, ...], out: Tensor | None
) -> Tensor:
    data = parts[0]
    if data.is_cpu:
        if out is None:
            out = _ops.empty_product(data, parts[7], parts[8], options[0])
        # The compiler cannot trace this check.
        if not torch.compiler.is_compiling():
            _ops.linear_survey(out, *parts, *options)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return out.copy_(_by_torch(factors, out.dtype, *options))
    _table.check_device(data)
    if out is None:
        result: Tensor = _ops.linear(*parts, *options)
        return result
    _ops.linear_out(out, *parts, *options)
    mark_written(out)
    return out


def values_of(factor: Weight) -> Tensor:
    if isinstance(factor, Tensor):
        return factor.float()
    return dequantize(factor if isinstance(factor, Quantized) else factor.unpack())


def _by_torch(
    factors: tuple[Weight, ...],
    dtype: torch.dtype,
    epilogue: int,
    bias: Tensor | None,
    bias_up: Tensor | None,
    out_scale: Tensor | None,
    out_offset: Tensor | None,
    scale: float,
    scale_up: float,
    divisor: float,
    addend: float,
) -> Tensor:
    """The scalar reference would be far too slow to run a model."""
    x = values_of(factors[0])

    def biased(w: Weight, multiplier: float, added: Tensor | None) -> Tensor:
        sums = x @ values_of(w).mT * multiplier
        return sums if added is None else sums + added.flatten()

    y = biased(factors[1], scale, bias)
    activation = get_args(Activation)[epilogue // 16 % 16]
    if activation == "gelu_tanh":
        y = torch.nn.functional.gelu(y, approximate="tanh")
    elif activation != "identity":
        y = getattr(torch.nn.functional, activation)(y)
    if len(factors) == 3:
        y = y * biased(factors[2], scale_up, bias_up)
    if dtype in FLOAT_DTYPES:
        return y
    # Dividing by a number would multiply by its reciprocal.
    y = y / (y.new_full((1,), divisor) if out_scale is None else out_scale.flatten())
    y = y + (addend if out_offset is None else out_offset.flatten())
    format: Any = next(name for name, codes in CODE_DTYPES.items() if codes == dtype)
    return cast(y, format)
