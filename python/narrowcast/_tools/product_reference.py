"""What a product of random operands must come to before its time counts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from narrowcast._core.activation import FORMULAS
from narrowcast._core.layouts import FLOAT_DTYPES
from narrowcast._core.prepack import Prepacked
from narrowcast._functions.linear import values_of
from narrowcast._functions.operands import Factor, Weight
from narrowcast._functions.routing import Segments
from narrowcast._tools.verify.check import last_place

_STEEPEST_ACTIVATION = 1.13  # but for relu2

# The contract's bound allows for every rounding going one way, so at a large K it hides a lost step of K.
# With random signs the roundings add in quadrature, and stay under this share of the terms' 2-norm.
_RANDOM_ERROR = 2**-5

# The contract gives no bound for fast_accum, whose error grows with the running sum.
_FAST_ACCUM_ERROR = 0.02


def sample(size: int, device: torch.device) -> Tensor:
    """Up to 257 evenly spread indices, with the first and the last."""
    count = min(size, 257)
    return torch.arange(count, device=device) * (size - 1) // max(count - 1, 1)


class ProductReference:
    """A sample of the product of the dequantized operands in float64, and how far off a result may be.

    Args:
        weights: one, or the gate's and the up projection's.
        rounded_to: a float type that weights or sums pass through. By default, that of 16-bit activations.
        segments: for a grouped product. They must lie in order, and cover every row.
    """

    def __init__(
        self,
        a: Factor,
        weights: Sequence[Weight],
        *,
        bias: Tensor | None = None,
        activation: str = "identity",
        out_scale: float = 1.0,
        fast_accum: bool = False,
        rounded_to: torch.dtype | None = None,
        segments: Segments | None = None,
    ) -> None:
        if isinstance(a, Tensor) and a.dtype in FLOAT_DTYPES:
            rounded_to = rounded_to or a.dtype
        epsilon = 1e-3 if rounded_to is None else torch.finfo(rounded_to).eps
        sources = None if segments is None else segments.sources
        self._rows = sample(a.shape[0] if sources is None else len(sources), a.device)
        self._columns = sample(weights[0].shape[-2], a.device)
        inputs = values_of(a)[self._rows if sources is None else sources[self._rows]].double()

        def by_one_matrix(x: Tensor, weight: Weight) -> tuple[Tensor, Tensor]:
            w = values_of(weight).flatten(0, -2)[self._columns].double().T
            sums, random_error = x @ w, _RANDOM_ERROR * (x.square() @ w.square()).sqrt()
            if fast_accum:
                return sums, random_error + _FAST_ACCUM_ERROR * sums.abs()
            return sums, torch.minimum(random_error, epsilon * (x.abs() @ w.abs()))

        def sums_and_error(weight: Weight) -> tuple[Tensor, Tensor]:
            if segments is None:
                return by_one_matrix(inputs, weight)
            # The values of all the experts at once might not fit in memory.
            plain = weight.unpack() if isinstance(weight, Prepacked) else weight
            matrices = plain.chunk(len(segments.counts))
            owners = torch.repeat_interleave(segments.counts)[self._rows]
            parts = [by_one_matrix(inputs[owners == e], matrices[e]) for e in owners.unique().tolist()]
            return torch.cat([sums for sums, _ in parts]), torch.cat([error for _, error in parts])

        sums, error = sums_and_error(weights[0])
        sums = sums if bias is None else sums + bias[self._columns]
        exact = FORMULAS[activation](sums)
        slope = 2 * sums.abs() + error if activation == "relu2" else _STEEPEST_ACTIVATION
        error = slope * error + 5e-7 * (1 + exact.abs())
        for up, up_error in map(sums_and_error, weights[1:]):
            error = error * up.abs() + (exact.abs() + error) * up_error
            exact = exact * up
        self._exact, self._error = exact / out_scale, error / out_scale

    def fault(self, run: Callable[[], Tensor]) -> str | None:
        """What is wrong with the result, if anything."""
        # A reused buffer could hold an earlier, right result where this product writes nothing.
        run().view(torch.uint8).fill_(0x7F)
        result = run()
        dtype = result.dtype
        actual = result.view(torch.uint8)[self._rows].view(dtype).double()[:, self._columns]
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        exact = self._exact.clamp(limits.min, limits.max)
        step = last_place(exact.abs() + self._error, dtype) if dtype.is_floating_point else 1
        wrong = int((~((actual - exact).abs() <= self._error + step / 2)).sum())
        return f"{wrong} of {exact.numel()} sampled values are out of bounds" if wrong else None
