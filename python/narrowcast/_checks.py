"""Type checks that several entry points share."""

from typing import Any

import torch
from torch import Tensor

from narrowcast._layout import FLOAT_DTYPES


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
    elif isinstance(value, int) and not dtypes[0].is_floating_point:
        if not -(2**31) <= value < 2**31:
            raise ValueError(f"{name} is {value}; it must fit in int32")
        return torch.full((1,), value, dtype=dtypes[0], device=beside.device)
    elif isinstance(value, int | float) and dtypes[0].is_floating_point:
        return torch.full((1,), value, dtype=torch.float32, device=beside.device).to(dtypes[0])
    raise TypeError(
        f"{name} is {describe(value)}; it must be a {' or '.join(map(str, dtypes))} tensor, or a number"
    )
