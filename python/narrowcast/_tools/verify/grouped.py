"""The grouped products, against float64."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.layouts import CODE_DTYPES
from narrowcast._functions import grouped
from narrowcast._functions.linear import values_of
from narrowcast._tools.product_reference import sample
from narrowcast._tools.tune import forced
from narrowcast._tools.verify.check import SWIGLU, Check, same_bytes, within
from narrowcast._tools.verify.products import Operands, Product, every_pair, expect_codes, expect_floats

_UNWRITTEN = 77


@dataclasses.dataclass(frozen=True)
class Grouped(Product):
    """Here m counts the rows of all the experts, and those between them."""

    experts: int = 4
    gathers: bool = True

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.experts} experts, {'gathered' if self.gathers else 'in place'}"

    def segments(self, device: torch.device) -> tuple[nc.Segments, Tensor]:
        """With each row's expert or -1. The first segment meets the second, and the third is empty."""
        room = self.m // self.experts
        counts = torch.randint(room // 2, room + 1, (self.experts,), dtype=torch.int32)
        counts[0], counts[2] = room, 0
        starts = torch.arange(self.experts, dtype=torch.int32) * room
        owners = torch.full((self.m,), -1)
        for expert, (start, count) in enumerate(zip(starts.tolist(), counts.tolist(), strict=True)):
            owners[start : start + count] = expert
        sources = torch.randperm(self.m, dtype=torch.int32, device=device) if self.gathers else None
        return nc.Segments(starts.to(device), counts.to(device), sources), owners.to(device)


_AWKWARD = [
    Grouped(0, 16, 128),
    Grouped(21, 13, 77, torch.float16, "gelu"),
    Grouped(36, 24, 256, activation="relu2", gathers=False),
]
# Segments and channels span several of the largest tiles, and K is long enough for the largest split.
_TILED = [
    Grouped(1100, 528, 2176, activation="silu"),
    Grouped(700, 272, 400, torch.float16, experts=5, gathers=False),
]
_STANDARD = [Grouped(m, 768, 2048, activation="silu", experts=32) for m in (64, 16384)]


class _Call:
    """One product's operands, and a sample of the rows that lie in its segments."""

    def __init__(self, of: Operands, case: Grouped, gated: bool, make: Callable[..., Any]) -> None:
        self._of, self._case = of, case
        self._segments, self._owners = case.segments(of.device)
        self._a = make(case.m, case, of.a)
        self._plain = [[make(case.n, case, of.w) for _ in range(case.experts)] for _ in range(1 + gated)]
        self._weights = [of.taken(nc.stack(each)) for each in self._plain]
        live = (self._owners >= 0).nonzero()[:, 0]
        self._rows = live[sample(len(live), of.device)]

    def exact(self, biases: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each weight, the sampled rows' biased sums and how far off they may be."""
        sources, owners = self._segments.sources, self._owners[self._rows]
        x = values_of(self._a)[self._rows if sources is None else sources[self._rows]]

        def joined(matrices: list[Any], bias: Tensor) -> tuple[Tensor, Tensor]:
            parts = [self._of.exact(x[owners == e], w, bias[e], self._case) for e, w in enumerate(matrices)]
            return torch.cat([sums for sums, _ in parts]), torch.cat([error for _, error in parts])

        return [joined(*each) for each in zip(self._plain, biases, strict=True)]

    def run(self, dtype: torch.dtype, *biases: Tensor, **options: Any) -> Tensor:
        """The sampled rows of the result."""
        product: Any = nc.grouped_linear if len(self._weights) == 1 else nc.grouped_gated_linear
        out = product(self._a, *self._weights, self._segments, *biases, out=self._out(dtype), **options)
        if not (out[self._owners < 0] == _UNWRITTEN).all():
            raise ValueError("a row outside the segments was written")
        result: Tensor = out[self._rows]
        return result

    def under_each_plan(self, dtype: torch.dtype, test: Callable[[], None]) -> None:
        """On shapes this small, the cost model alone would leave most kernels unchecked."""
        plans = grouped.survey(self._a, self._weights, self._segments, self._out(dtype), False)[2]
        for plan in plans or [""]:
            try:
                with forced(plan):
                    test()
            except ValueError as error:
                raise ValueError(f"{error}, by {plan or 'the reference'}") from None

    def _out(self, dtype: torch.dtype) -> Tensor:
        return torch.full((self._case.m, self._case.n), _UNWRITTEN, dtype=dtype, device=self._of.device)


def _product(of: Operands, gated: bool, case: Grouped) -> None:
    def normal(rows: int, case: Grouped, scheme: nc.Scheme | None) -> Any:
        """Sizes differ, so that one expert's per-tensor or global scale cannot serve another."""
        return of.normal(rows, case, scheme, case.k**-0.25 * (0.5 + torch.rand(()).item()))

    call = _Call(of, case, gated, normal)
    biases = torch.randn(1 + gated, case.experts, case.n, device=of.device)
    terms = call.exact(biases)

    def floats() -> None:
        y = call.run(case.dtype, *biases, activation=case.activation)
        expect_floats(y, terms, case.activation)
        same_bytes("a second run", call.run(case.dtype, *biases, activation=case.activation), y)

    call.under_each_plan(case.dtype, floats)
    codes = call.run(CODE_DTYPES["int8"], *biases, activation=case.activation, out_scale=0.125)
    expect_codes(codes, terms, case.activation)
    if not gated:
        # The bounds would let one wrong term pass.
        whole = _Call(of, case, False, of.integers)
        [(sums, _)] = whole.exact(torch.zeros_like(biases))
        whole.under_each_plan(torch.float32, lambda: within(whole.run(torch.float32), sums, 0))


def checks(device: torch.device, standard: bool) -> Iterator[Check]:
    for operation, gated in (("grouped_linear", False), ("grouped_gated_linear", True)):
        cases = _AWKWARD + [Grouped(20, 16, 128, activation=SWIGLU)] * gated
        cases += _TILED * (device.type == "cuda") + _STANDARD * standard
        for title, operands in every_pair(device).items():
            yield Check(operation, title, "bounds", cases, functools.partial(_product, operands, gated))
