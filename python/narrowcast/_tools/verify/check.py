"""A row of the table, and the comparisons that its cases make."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from narrowcast._core.activation import SwiGLU
from narrowcast._core.quantized import Quantized


@dataclasses.dataclass
class Outcome:
    ran: int = 0
    skipped: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Check:
    operation: str
    scheme: str
    held_to: str
    cases: Sequence[Any]
    test: Callable[[Any], None]  # raises if the case fails

    def run(self) -> Outcome:
        outcome = Outcome()
        for case in self.cases:
            torch.manual_seed(0)
            try:
                self.test(case)
            except torch.OutOfMemoryError:
                outcome.skipped += 1
                continue
            except (RuntimeError, ValueError) as error:
                outcome.failures.append(f"{case}: {error}")
            outcome.ran += 1
        return outcome


def _require(good: Tensor, what: str) -> None:
    if not good.all():
        raise ValueError(f"{int((~good).sum())} of {good.numel()} {what}")


def bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def same_bytes(name: str, actual: Tensor, expected: Tensor) -> None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        raise ValueError(
            f"{name} is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
        )
    _require(bits(actual) == bits(expected).to(actual.device), f"elements of {name} differ")


def same_quantized(actual: Quantized, expected: Quantized) -> None:
    for name in ("data", "scale", "zero_point", "global_scale"):
        if (part := getattr(expected, name)) is not None:
            same_bytes(name, getattr(actual, name), part)


def within(actual: Tensor, exact: Tensor, bound: Tensor | float) -> None:
    error = (actual.double() - exact).abs()
    if actual.is_floating_point():
        overflows = (actual == exact * torch.inf) & (exact.abs() + bound > torch.finfo(actual.dtype).max)
        error = error.masked_fill(overflows, 0)
    _require(error <= bound, "values are out of bounds")


def last_place(exact: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    return exact.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps


# Its limit is low enough that ordinary values reach it.
SWIGLU = SwiGLU(alpha=1.702, limit=1.5, up_offset=1.0)
