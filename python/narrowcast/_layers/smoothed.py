"""A layer that scales each column of its input first, as AWQ and SmoothQuant may need."""

from typing import Any

from torch import Tensor

from narrowcast._core.quantized import Quantized
from narrowcast._layers.holder import own_copy
from narrowcast._layers.linear import Linear
from narrowcast._layers.weight import tensor_like


class SmoothedLinear(Linear):
    """(x * input_factors) @ weight.T + bias. The other arguments are those of `Linear`."""

    input_factors: Tensor

    def __init__(self, input_factors: Tensor, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register_buffer("input_factors", own_copy(input_factors))

    @property
    def weight(self) -> Quantized:
        """Code that computes with it as with a tensor gets values that include the factors."""
        return tensor_like(self._unpacked(), self.input_order, self.input_factors)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return super().forward((x * self.input_factors).to(x.dtype), bias)
