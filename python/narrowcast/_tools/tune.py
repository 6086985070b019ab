"""Finds the fastest plan for each range of M by timing them all."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from narrowcast._core import tuning_table
from narrowcast._core.checks import PathLike
from narrowcast._core.layouts import FLOAT_DTYPES
from narrowcast._core.library import native
from narrowcast._core.pairs import multiplies_codes
from narrowcast._core.prepack import prepack
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import Scheme, as_scheme
from narrowcast._functions import grouped, linear
from narrowcast._functions.quantize import quantize
from narrowcast._functions.routing import Segments, sort_by_expert
from narrowcast._tools import timing
from narrowcast._tools.product_reference import ProductReference

_NOISE = 0.02
_FINALISTS = 3
_ROUTINGS = 16


@dataclasses.dataclass(frozen=True)
class Tuned:
    """One range of M. The times are in microseconds, at `last_m`."""

    n: int
    k: int
    first_m: int
    last_m: int
    plan: str | None  # None if nothing beats the cost model
    time: float
    untuned_time: float


def buckets(m_min: int, m_max: int) -> list[tuple[int, int]]:
    """Ranges that end at 16, 32, 64, 96, 128, 192, 256, 384 and so on, where tiles do."""
    ends = [16, 32, *(base << shift for shift in range(25) for base in (64, 96))]
    lasts = [end for end in ends if m_min <= end < m_max] + [m_max]
    return list(zip([m_min, *(last + 1 for last in lasts[:-1])], lasts, strict=True))


@contextlib.contextmanager
def forced(plan: str) -> Iterator[None]:
    """Runs this thread's products by one plan."""
    native.force_plan(plan)
    try:
        yield
    finally:
        native.force_plan("")


class Timed(Protocol):
    plans: list[str]  # the cost model's choice first

    def is_right(self, plan: str) -> bool: ...
    def times(self, plans: list[str], *, briefly: bool = False) -> list[float]: ...


def choose(top: Timed, others: Iterable[Timed]) -> tuple[str | None, float, float]:
    """The plan that wins at a range's last M and loses at no other, its time, and the cost model's."""
    default = top.plans[0]
    right = [plan for plan in top.plans if top.is_right(plan)]
    for plan in top.plans:
        if plan not in right:
            message = f"the plan {plan} gave a wrong result, and is left out; please report this"
            warnings.warn(message, tuning_table.TuningWarning, stacklevel=3)
    rough = dict(zip(right, top.times(right, briefly=True), strict=True))
    finalists = sorted((plan for plan in right if plan != default), key=rough.__getitem__)[:_FINALISTS]
    untuned, *timed = top.times([default, *finalists])
    times = dict(zip(finalists, timed, strict=True))
    if default in right:
        finalists = [plan for plan in finalists if times[plan] < untuned * (1 - _NOISE)]
        for other in others if finalists else ():
            finalists = [plan for plan in finalists if plan in other.plans]
            baseline, *timed = other.times([other.plans[0], *finalists])
            finalists = [
                p for p, time in zip(finalists, timed, strict=True) if time <= baseline * (1 + _NOISE / 2)
            ]
    best = min(finalists, key=times.__getitem__, default=None)
    return best, untuned if best is None else times[best], untuned


class _Layer:
    """Random weights, and all else that does not change with M."""

    def __init__(
        self,
        n: int,
        k: int,
        a: Scheme | torch.dtype,
        w: Scheme,
        gated: bool,
        out: torch.dtype,
        fast: bool,
        experts: int | None = None,
        device: torch.device | str = "cuda",
    ) -> None:
        self.n, self.k, self.activations, self.out_dtype, self.fast_accum = n, k, a, out, fast
        self.experts, self.gated, self._device = experts, gated, device
        self._generator = torch.Generator(device).manual_seed(0)

        def weight() -> Quantized:
            matrices = [quantize(self.normal(n) * k**-0.5, w) for _ in range(experts or 1)]
            return matrices[0] if experts is None else grouped.stack(matrices)

        plain = [weight() for _ in range(2 if gated else 1)]
        weights: list[Any] = (
            plain if isinstance(a, Scheme) and multiplies_codes(a, w) else [*map(prepack, plain)]
        )
        self.weights = timing.Rotation(weights)

    def normal(self, rows: int) -> Tensor:
        return torch.randn(rows, self.k, dtype=torch.bfloat16, device=self._device, generator=self._generator)

    def segments(self, rows: int, experts: int) -> Segments:
        """Each row takes an expert at random. As in a layer, only the gated product gathers its rows."""
        ids = torch.randint(experts, (rows, 1), device=self._device, generator=self._generator)
        segments = sort_by_expert(ids, experts)
        return segments if self.gated else segments.without_sources()


class _Trial:
    """A layer at one M."""

    def __init__(self, layer: _Layer, m: int) -> None:
        self._layer, self._m = layer, m
        x, kind = layer.normal(m), layer.activations
        a = quantize(x, kind) if isinstance(kind, Scheme) else x.to(kind)
        self._inputs = timing.Rotation(a)
        out = x.new_empty((m, layer.n), dtype=layer.out_dtype)
        self._outputs = timing.Rotation(out)
        self._out_scale = None if layer.out_dtype in FLOAT_DTYPES else 1 / 8
        self._routings: list[Segments] = []
        if layer.experts is None:
            survey = linear.survey(a, layer.weights[0], out, layer.fast_accum)
        else:
            self._routings = [layer.segments(m, layer.experts) for _ in range(_ROUTINGS)]
            survey = grouped.survey(a, layer.weights[0], self._routings[0], out, layer.fast_accum)
        self.device, self.types, self.plans = survey

        self._reference = ProductReference(
            a,
            layer.weights[0],
            activation="identity" if len(layer.weights[0]) == 1 else "silu",
            out_scale=self._out_scale or 1,
            fast_accum=layer.fast_accum,
            segments=self._routings[0] if self._routings else None,
        )

    def _run(self, call: int) -> Tensor:
        layer = self._layer
        a, weights, out = self._inputs[call], layer.weights[call], self._outputs[call]
        product: Any = linear.linear if len(weights) == 1 else linear.gated_linear
        if self._routings:
            product = grouped.grouped_gated_linear if layer.gated else grouped.grouped_linear
            weights = [*weights, self._routings[call % _ROUTINGS]]
        result: Tensor = product(a, *weights, out=out, fast_accum=layer.fast_accum, out_scale=self._out_scale)
        return result

    def is_right(self, plan: str) -> bool:
        with forced(plan):
            return self._reference.fault(lambda: self._run(0)) is None

    def times(self, plans: list[str], *, briefly: bool = False) -> list[float]:
        layer = self._layer
        # Reading an expert's weight takes about as long as multiplying it by 256 rows.
        rows = max(self._m, 256 * min(self._m, layer.experts or 0))
        calls = timing.calls_for(2 * rows * layer.n * layer.k * len(layer.weights[0]))
        chains = []
        for plan in plans:
            with forced(plan):
                chains.append(timing.Chain(self._run, calls // 4 if briefly else calls))
        return timing.median_times(chains, 3, 1) if briefly else timing.median_times(chains)


def _checked_layers(layers: Any) -> list[tuple[int, int]]:
    listed = list(layers) if isinstance(layers, Iterable) else [layers]
    for layer in listed:
        if not isinstance(layer, tuple | list) or [type(size) for size in layer] != [int, int]:
            raise TypeError(f"layers holds {layer!r}; it must hold pairs (N, K), as in [(4096, 7168)]")
        if not all(0 < size < 2**31 for size in layer):
            raise ValueError(f"layers holds {layer!r}; N and K must be from 1 to 2^31 - 1")
    return list(dict.fromkeys((n, k) for n, k in listed))


def tune(
    layers: Iterable[tuple[int, int]],
    activations: str | Scheme | torch.dtype = "fp8_token",
    weights: str | Scheme = "fp8_token",
    *,
    m_min: int = 1,
    m_max: int = 8192,
    gated: bool = False,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    device: torch.device | str | int = "cuda",
    table: PathLike | None = None,
    progress: bool = True,
    experts: int | None = None,
) -> list[Tuned]:
    """Times every legal plan for each layer (N, K), merges the winners into the table, and loads it.

    Args:
        activations: a scheme, or torch.float16 or torch.bfloat16 for a weight-only product.
        gated: tunes gated_linear in place of linear.
        out_dtype: by default that of 16-bit activations, or else bfloat16. Entries serve that type alone.
        table: the file; by default, the one that importing narrowcast loads.
        experts: tunes the grouped products of this many experts. M then counts their sorted rows.
    """
    from tqdm import tqdm  # not at the top, where it would slow every import

    sizes = _checked_layers(layers)
    a = activations if isinstance(activations, torch.dtype) else as_scheme(activations)
    w = as_scheme(weights)
    out_dtype = out_dtype or (a if isinstance(a, torch.dtype) else torch.bfloat16)
    if type(m_min) is not int or type(m_max) is not int or not 1 <= m_min <= m_max < 2**31:
        raise ValueError(f"m_min and m_max are {m_min!r} and {m_max!r}; they need 1 <= m_min <= m_max < 2^31")
    if experts is not None and (type(experts) is not int or not 0 < experts < 2**31):
        raise ValueError(f"experts is {experts!r}; it must be an integer from 1 to 2^31 - 1, or None")
    path = tuning_table.default_path() if table is None else Path(table)
    try:
        tuning_table.read(path)
    except ValueError as error:
        raise ValueError(f"{error}; move it away, or name another table") from None
    if not torch.cuda.is_available() or torch.device(device).type != "cuda":
        raise RuntimeError("tuning needs a GPU; products on the CPU have no plans to choose from")
    tuning_table.merge(path, [])  # so that a table that cannot be written fails before the work

    ranges = buckets(m_min, m_max)
    results = []
    bar = tqdm(total=len(sizes) * len(ranges), unit="range", disable=not progress)
    with torch.cuda.device(device), bar:
        for n, k in sizes:
            layer = _Layer(n, k, a, w, gated, out_dtype, fast_accum, experts)
            for first_m, last_m in ranges:
                bar.set_description(f"N={n} K={k} M<={last_m}")
                top = _Trial(layer, last_m)
                others = (_Trial(layer, m) for m in {first_m, (first_m + last_m) // 2} - {last_m})
                plan, time, untuned = choose(top, others)
                results.append(Tuned(n, k, first_m, last_m, plan, time, untuned))
                # Saved at once, so that an interrupted run keeps what it has found.
                key = {"device": top.device, "types": top.types, "n": n, "k": k}
                tuning_table.merge(path, [{**key, "first_m": first_m, "last_m": last_m, "plan": plan}])
                bar.update()
    tuning_table.load_tuning(path)
    return results
