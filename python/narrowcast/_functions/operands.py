"""The arguments of dense and grouped products, as the operators take them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from narrowcast._core.checks import as_number, check_values, describe
from narrowcast._core.layouts import FLOAT_DTYPES, OUT_DTYPES
from narrowcast._core.prepack import Prepacked
from narrowcast._core.quantized import Quantized
from narrowcast._functions.quantize import for_mutating_call

Factor = Tensor | Quantized
Weight = Tensor | Quantized | Prepacked


class Operand(NamedTuple):
    """FactorArguments of csrc/factor_arguments.hpp. A bare tensor has only its data."""

    data: Any = None
    scale: Tensor | None = None
    scheme: int = 0
    odd: bool = False
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    offset: Tensor | None = None


class Options(NamedTuple):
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


ABSENT = Operand()


def operand_of(name: str, value: Any) -> Operand:
    if isinstance(value, Quantized) or (isinstance(value, Prepacked) and name != "a"):
        data, scale, *others = value._arguments()
        return Operand(data, for_mutating_call(scale), *others)
    if isinstance(value, Tensor) and value.dtype in OUT_DTYPES:
        return Operand(value)
    raise TypeError(
        f"{name} is {describe(value)}; it must be a Quantized, or a tensor of floats, FP8 or int8"
    )


def epilogue_code(
    a: Any, activation: int, out_dtype: Any, out: Any, fast_accum: Any, batch_invariant: Any = False
) -> int:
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
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant is {batch_invariant!r}; it must be True or False")
    return (
        OUT_DTYPES[out_dtype] + 16 * activation + (256 if fast_accum else 0) + (512 if batch_invariant else 0)
    )


def _tensor_or_number(name: str, value: Any, default: float) -> tuple[Tensor | None, float]:
    if value is None:
        return None, default
    if isinstance(value, int | float):
        return None, as_number(name, value)
    check_values(name, value)
    return value, default


def options_of(
    epilogue: int, bias: Any, bias_up: Any, scale: Any, scale_up: Any, out_scale: Any, out_offset: Any
) -> Options:
    out_scale, divisor = _tensor_or_number("out_scale", out_scale, 1.0)
    out_offset, addend = _tensor_or_number("out_offset", out_offset, 0.0)
    scales = as_number("scale", scale), as_number("scale_up", scale_up)
    return Options(epilogue, bias, bias_up, out_scale, out_offset, *scales, divisor, addend)


def gate_and_up(w_gate: Weight, w_up: Weight) -> tuple[Operand, Operand]:
    if isinstance(w_gate, Prepacked) != isinstance(w_up, Prepacked):
        raise TypeError("only one of w_gate and w_up is prepacked; prepack both, or neither")
    return operand_of("w_gate", w_gate), operand_of("w_up", w_up)


def check_biases(**biases: Any) -> None:
    for name, bias in biases.items():
        if bias is not None:
            check_values(name, bias)
