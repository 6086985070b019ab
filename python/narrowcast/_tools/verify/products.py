"""The matmuls, against float64."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.activation import FORMULAS, activated, up_factor
from narrowcast._core.layouts import CODE_DTYPES
from narrowcast._core.scheme import PRESETS, Scheme
from narrowcast._functions.linear import values_of
from narrowcast._functions.operands import Factor
from narrowcast._tools.shapes import DECODE, LAYERS, PREFILL
from narrowcast._tools.verify.check import SWIGLU, Check, last_place, same_bytes, same_quantized, within
from narrowcast._tools.verify.inputs import SCHEMES

_PAIRS = [
    *((name, name) for name in ("fp8_tensor", "fp8_token", "fp8_group128", "int8_token", "int8_group128")),
    ("fp8_group128", "fp8_block128"),
    ("fp8_token as e4m3fnuz", "fp8_token as e4m3fnuz"),
    ("fp8_token as e5m2", "fp8_token as e5m2"),
    ("int8_token, zero point", "int8_token"),
]
_SLOPE = 1.13  # the steepest that any activation gets, but for relu2


@dataclasses.dataclass(frozen=True)
class Product:
    m: int
    n: int
    k: int
    dtype: torch.dtype = torch.bfloat16
    activation: Any = "identity"

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {str(self.dtype).removeprefix('torch.')}, {self.activation}"

    def rows(self) -> slice:
        """About 256, with the last, at an odd step so that they fall all over their tiles."""
        step = self.m // 256 | 1
        return slice(max(self.m - 1, 0) % step, None, step)


_STANDARD = [Product(m, *layer) for layer in LAYERS for m in DECODE + PREFILL]
_AWKWARD = [
    Product(*shape, dtype, activation)
    for shape, dtype, activation in zip(
        (
            (0, 16, 128),
            (1, 1, 1),
            (3, 77, 333),
            (17, 200, 1368),
            (130, 144, 2880),
            (257, 2112, 384),
            (65, 48, 7168),
        ),
        itertools.cycle((torch.bfloat16, torch.float16)),
        itertools.cycle(FORMULAS),
    )
]


def _finished(terms: Sequence[tuple[Tensor, Tensor]], activation: Any) -> tuple[Tensor, Tensor]:
    """The result and how far off it may be, from each weight's biased sums and their error."""
    sums, error = terms[0]
    exact = activated(activation, sums)
    rise = activated(activation, sums + error) - exact
    error = torch.maximum(_SLOPE * error, rise) + 5e-7 * (1 + exact.abs())
    for up_sums, up_error in terms[1:]:
        up = up_factor(activation, up_sums)
        exact, error = exact * up, error * (up.abs() + up_error) + up_error * exact.abs()
    return exact, error


def expect_floats(y: Tensor, terms: Sequence[tuple[Tensor, Tensor]], activation: Any) -> None:
    exact, error = _finished(terms, activation)
    within(y, exact, error + last_place(exact.abs() + error, y.dtype) / 2)


def expect_codes(codes: Tensor, terms: Sequence[tuple[Tensor, Tensor]], activation: Any) -> None:
    """For int8 with an out_scale of 1/8."""
    exact, error = _finished(terms, activation)
    within(codes, (8 * exact).clamp(-128, 127), 8 * error + 0.5)


@dataclasses.dataclass(frozen=True)
class Operands:
    device: torch.device
    a: Scheme | None  # None for 16 bits
    w: Scheme
    prepacked: bool = False

    def normal(self, rows: int, case: Product, of: Scheme | None, size: float = 1) -> Factor:
        x = torch.randn(rows, case.k, dtype=case.dtype, device=self.device).mul_(size)
        return x if of is None else nc.quantize(x, of)

    def integers(self, rows: int, case: Product, of: Scheme | None) -> Factor:
        """With scales of 1 and 2. Most are zero, so that no sum outgrows a short accumulator."""
        x = torch.randint(-2, 3, (rows, case.k), dtype=case.dtype, device=self.device)
        x *= torch.rand_like(x) < 0.25
        if of is None:
            return x
        empty = nc.Quantized.empty(x.shape, of, device="meta")
        scale = torch.randint(1, 3, empty.scale.shape, device=self.device).float().to(empty.scale.dtype)
        zero_point = torch.randint_like(scale, -1, 2, dtype=torch.int32) if of.zero_point else None
        others: Any = {"zero_point": zero_point, "global_scale": 1.0 if of.two_level else None}
        return nc.Quantized(nc.cast(x, of.format), scale, of, columns=case.k, **others)

    def taken(self, w: Any) -> Any:
        if not self.prepacked:
            return w
        same_quantized((packed := nc.prepack(w)).unpack(), w)
        return packed

    def exact(self, rows: Tensor, w: Factor, bias: Tensor, case: Product) -> tuple[Tensor, Tensor]:
        """The biased sums, and how far off they may be."""
        x, weights = rows.double(), values_of(w).double()
        epsilon = torch.finfo(case.dtype).eps if self.a is None else 1e-3
        return x @ weights.T + bias, epsilon * (x.abs() @ weights.abs().T)

    def product(self, gated: bool, case: Product) -> None:
        a = self.normal(case.m, case, self.a)
        weights = [self.normal(case.n, case, self.w, case.k**-0.5) for _ in range(1 + gated)]
        bias = torch.randn(case.n, device=self.device)
        run: Any = nc.gated_linear if gated else nc.linear
        call = functools.partial(
            run, a, *map(self.taken, weights), *[bias] * len(weights), activation=case.activation
        )

        terms = [self.exact(values_of(a)[case.rows()], w, bias, case) for w in weights]
        y = call()
        expect_floats(y[case.rows()], terms, case.activation)
        same_bytes("a second run", call(), y)
        codes = call(out_dtype=CODE_DTYPES["int8"], out_scale=0.125)
        expect_codes(codes[case.rows()], terms, case.activation)
        if not gated:
            self._check_integers(case)

    def _check_integers(self, case: Product) -> None:
        """The bounds would let one wrong term pass."""
        a, w = self.integers(case.m, case, self.a), self.integers(case.n, case, self.w)
        y = nc.linear(a, self.taken(w), out_dtype=torch.float32)
        within(y[case.rows()], values_of(a)[case.rows()].double() @ values_of(w).double().T, 0)


def every_pair(device: torch.device) -> dict[str, Operands]:
    every = {f"{a} by {w}" if a != w else a: Operands(device, SCHEMES[a], SCHEMES[w]) for a, w in _PAIRS}
    for name in (*PRESETS, "int4/32, zero point"):
        every[f"16 bits by {name}"] = Operands(device, None, SCHEMES[name])
        every[f"16 bits by prepacked {name}"] = Operands(device, None, SCHEMES[name], prepacked=True)
    return every


def checks(device: torch.device, standard: bool) -> Iterator[Check]:
    for operation, gated in (("linear", False), ("gated_linear", True)):
        for title, operands in every_pair(device).items():
            cases = _AWKWARD + [Product(33, 136, 384, activation=SWIGLU)] * gated + _STANDARD * standard
            yield Check(operation, title, "bounds", cases, functools.partial(operands.product, gated))
