"""Checks that several entry points share."""

import math
import os
from typing import Any

import torch
from torch import Tensor

from narrowcast._core.layouts import FLOAT_DTYPES

PathLike = str | os.PathLike[str]


def describe(value: Any) -> str:
    return f"a {value.dtype} tensor" if isinstance(value, Tensor) else f"of type {type(value).__name__}"


def check_values(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} is {describe(value)}; it must be a float32, float16 or bfloat16 tensor")


def check_float_dtype(dtype: Any) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype is {dtype!r}; it must be torch.float32, torch.float16 or torch.bfloat16")


def as_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...], beside: Tensor) -> Tensor:
    """A tensor of one of `dtypes` as it is, or a number as one element of the first.

    A number is filled in on the device of `beside`, since a graph cannot capture a copy from the host.
    """
    if isinstance(value, Tensor):
        if value.dtype in dtypes:
            return value
        # Checkpoints and other libraries keep one-byte floats as bytes.
        if value.dtype == torch.uint8 and dtypes[0].is_floating_point and dtypes[0].itemsize == 1:
            return value.view(dtypes[0])
    elif isinstance(value, int | torch.SymInt) and not dtypes[0].is_floating_point:
        if not torch.compiler.is_compiling() and not -(2**31) <= value < 2**31:
            raise ValueError(f"{name} is {value}; it must fit in int32")
        return torch.full((1,), value, dtype=dtypes[0], device=beside.device)
    elif isinstance(value, int | float | torch.SymFloat) and dtypes[0].is_floating_point:
        if torch.compiler.is_compiling():
            # Unlike an argument of `full`, a factor may change from call to call without a new graph.
            return torch.ones(1, dtype=torch.float32, device=beside.device).mul(value).to(dtypes[0])
        check_fits(name, float(value), dtypes[0])
        return torch.full((1,), value, dtype=torch.float32, device=beside.device).to(dtypes[0])
    raise TypeError(
        f"{name} is {describe(value)}; it must be a {' or '.join(map(str, dtypes))} tensor, or a number"
    )


def check_fits(name: str, value: float, dtype: torch.dtype) -> None:
    """Refuses a number that `dtype` would do more to than round."""
    info = torch.finfo(dtype)
    if dtype == torch.float8_e8m0fnu:
        if not math.isnan(value) and not (info.min <= value <= info.max and math.frexp(value)[0] == 0.5):
            raise ValueError(f"{name} is {value}; {dtype} holds only powers of two from 2^-127 to 2^127")
    elif math.isfinite(value) and value != 0 and not info.tiny * info.eps <= abs(value) <= info.max:
        raise ValueError(
            f"{name} is {value}, which {dtype} cannot hold; use a wider type or a number in its range"
        )


def mark_written(*tensors: Tensor) -> None:
    """Lets autograd notice if one of these was saved for a backward pass. Compiled code does so itself."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensors)


def as_number(name: str, value: Any) -> float:
    """For an argument that goes to the kernel by value."""
    if not isinstance(value, int | float):
        raise TypeError(f"{name} is {describe(value)}; it must be a number")
    if not torch.compiler.is_compiling():
        check_fits(name, value, torch.float32)
    return float(value)
