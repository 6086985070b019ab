"""What a mixture of experts must come to, on random operands."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from narrowcast._core.activation import Gate, activated, up_factor
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import Scheme
from narrowcast._functions.quantize import dequantize, quantize
from narrowcast._tools.product_reference import sample

# Of a token's 2-norm. A rounding in the first product can move the codes of the second one's input.
_WEIGHT_ONLY_ERROR = 0.02
_QUANTIZED_ERROR = 0.06


class Expert(NamedTuple):
    gate: Quantized | None
    up: Quantized
    down: Quantized


class ExpertsReference:
    """A sample of the tokens, through the dequantized experts in float64. Ids outside them add nothing.

    Args:
        static_scales: for per-tensor activations, each expert's scales for its two products' inputs.
    """

    def __init__(
        self,
        experts: Sequence[Expert],
        activations: Scheme | None,
        call: tuple[Tensor, Tensor, Tensor],
        *,
        nonlinearity: Gate = "silu",
        static_scales: Tensor | None = None,
    ) -> None:
        self._tokens = sample(len(call[0]), call[0].device)
        x, ids, weights = (each[self._tokens] for each in call)
        self._limit = _WEIGHT_ONLY_ERROR
        if activations is not None:
            self._limit = _QUANTIZED_ERROR * (2 if activations.format == "e5m2" else 1)

        def product(a: Tensor, w: Quantized, scale: Tensor | None) -> Tensor:
            a = a.to(x.dtype)
            if activations is not None:
                a = dequantize(quantize(a, activations, scale=scale))
            return a.double() @ dequantize(w).double().T

        self._exact = torch.zeros_like(x, dtype=torch.float64)
        for index, (gate, up, down) in enumerate(experts):
            first, second = (None, None) if static_scales is None else static_scales[index, :, None]
            hidden = product(x, up, first)
            if gate is None:
                hidden = activated(nonlinearity, hidden)
            else:
                hidden = activated(nonlinearity, product(x, gate, first)) * up_factor(nonlinearity, hidden)
            share = weights.double().where(ids == index, 0).sum(1, keepdim=True)
            self._exact += share * product(hidden, down, second)

    def fault(self, run: Callable[[], Tensor], slack: float = 1) -> str | None:
        """What is wrong with the result, if anything. Columns past H are taken to be padding."""
        # A reused buffer could hold an earlier, right result where this call writes nothing.
        run().fill_(torch.nan)
        actual = run()[self._tokens, : self._exact.shape[1]].double()
        errors, limits = (actual - self._exact).norm(dim=1), slack * self._limit * self._exact.norm(dim=1)
        wrong = int((~(errors <= limits)).sum())
        return f"{wrong} of {len(errors)} sampled tokens are out of bounds" if wrong else None
