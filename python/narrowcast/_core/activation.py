"""The functions that follow a product, or that gate one. docs/numerics.md gives their formulas."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from narrowcast._core.checks import as_number
from narrowcast._core.library import native

Activation = Literal["identity", "relu", "gelu", "gelu_tanh", "silu", "relu2"]

FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
    "relu2": lambda x: torch.relu(x).square(),
}

_CODES = {name: code for code, name in enumerate(native.activations)}


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """A gate: g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + up_offset), where g = min(gate, limit).

    gpt-oss has SwiGLU(1.702, 7.0, 1.0). The defaults give the same as "silu".
    """

    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        for name in ("alpha", "up_offset"):
            if not -math.inf < as_number(name, getattr(self, name)) < math.inf:
                raise ValueError(f"{name} is {getattr(self, name)}; it must be finite")
        if self.limit is not None and not as_number("limit", self.limit) > 0:
            raise ValueError(f"limit is {self.limit}; it must be positive, or None")


torch.serialization.add_safe_globals([SwiGLU])

Gate = Activation | SwiGLU


def activation_code(activation: Any, gated: bool, name: str = "activation") -> int:
    """Its number in the C++ enumeration."""
    if activation is None or (isinstance(activation, str) and activation in FORMULAS):
        return _CODES[activation or "identity"]
    if not isinstance(activation, SwiGLU):
        choices = ", ".join(map(repr, (None, *FORMULAS))) + (", or a narrowcast.SwiGLU" if gated else "")
        raise ValueError(f"{name} is {activation!r}; it must be one of {choices}")
    if not gated:
        raise ValueError(f"{name} is a SwiGLU, which needs an up projection and a gate, as in gated_linear")
    return _CODES["swiglu"]


def swiglu_numbers(activation: Gate | None) -> tuple[float | None, ...]:
    """The arguments that the swiglu operators add to their namesakes'. Other activations have none."""
    if not isinstance(activation, SwiGLU):
        return ()
    return activation.alpha, activation.limit, activation.up_offset


def all_swiglu_numbers(activation: Gate | None) -> tuple[float | None, ...]:
    """For the operators that always take them."""
    return swiglu_numbers(activation) or (1.0, None, 0.0)


def activated(activation: Gate | None, x: Tensor) -> Tensor:
    if not isinstance(activation, SwiGLU):
        return FORMULAS[activation or "identity"](x)
    gate = x if activation.limit is None else x.clamp(max=activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate)


def up_factor(activation: Gate | None, up: Tensor) -> Tensor:
    """What multiplies the activated gate."""
    if not isinstance(activation, SwiGLU):
        return up
    limit = activation.limit
    return (up if limit is None else up.clamp(-limit, limit)) + activation.up_offset
