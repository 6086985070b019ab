"""Times unusual operands and sizes beside bf16 cuBLAS, and lists those that are too slow."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.scheme import PRESETS
from narrowcast._tools import timing
from narrowcast._tools.bench.product_peers import YARDSTICKS, Contender, Layer
from narrowcast._tools.bench.record import OURS, Record, Result, sizes
from narrowcast._tools.bench.verdict import admit
from narrowcast._tools.product_reference import ProductReference
from narrowcast._tools.shapes import LAYERS, ODD_LAYERS


@dataclasses.dataclass(frozen=True)
class Case:
    """The activations are quantized in each call, unless they have no scheme."""

    name: str
    activations: str | nc.Scheme | None
    weights: str | nc.Scheme
    form: Literal["layer", "plain", "prepacked", "transposed"] = "layer"
    size: tuple[int, int] = LAYERS[0]

    def limit(self, m: int) -> float:
        """Over bf16's time. Twice that is allowed where each call must copy the weight."""
        if self.form == "transposed" or (self.form == "plain" and self.activations is None):
            return 2.0
        return 1.0 if m <= 32 else 1.4


def _options() -> Iterator[Case]:
    yield Case("int4 weights, not prepacked", None, "int4_group128", "plain")
    yield Case("FP8 weights, not prepacked", None, "fp8_token", "plain")
    scales: Any
    for scales in ({"scale_format": "e8m0", "pow2": "up"}, {"scale_format": "bf16"}):
        a, w = (nc.scheme(name, **scales) for name in ("fp8_group128", "fp8_block128"))
        yield Case(f"block FP8, {w.scale_format} scales", a, w)
    yield Case("FP8 x FP8, a [K, N] view", "fp8_token", "fp8_token", "transposed")
    yield Case("FP8 x FP8, prepacked", "fp8_token", "fp8_token", "prepacked")
    yield Case("int8 weights, a [K, N] view", None, "int8_token", "transposed")
    yield Case("int4 weights in groups of 16", None, nc.scheme("int4_group128", block=(1, 16)))
    yield Case("e5m2 weights", None, nc.scheme("fp8_token", format="e5m2"))
    yield Case(
        "int8 x int8, the weight's zero points", "int8_token", nc.scheme("int8_token", zero_point=True)
    )
    grouped = nc.scheme("int8_group128", zero_point=True)
    yield Case("int8 x int8, grouped zero points", grouped, grouped)


def _presets(size: tuple[int, int]) -> Iterator[Case]:
    for name in PRESETS:
        yield Case(f"{name} weights", None, name, size=size)
    for name in ("fp8_tensor", "fp8_token", "int8_token"):
        yield Case(f"{name} x {name}", name, name, size=size)
    yield Case("fp8_group128 x fp8_block128", "fp8_group128", "fp8_block128", size=size)


def cases(layers: Sequence[tuple[int, int]] = ODD_LAYERS) -> list[Case]:
    return [*_options(), *(case for size in layers for case in _presets(size))]


def _held(case: Case, w: nc.Quantized) -> nc.Quantized | nc.Prepacked:
    if case.form == "layer":
        return nc.Linear(w, None, case.activations)._operand()
    if case.form == "transposed":
        return nc.Quantized(w.data.mT.contiguous().mT, w.scale, w.scheme)
    return nc.prepack(w) if case.form == "prepacked" else w


def contender(case: Case, layer: Layer) -> Contender:
    x, out = layer.activations(None), layer.outputs(torch.bfloat16)
    w, of = nc.quantize(layer.w, case.weights), case.activations
    held = timing.Rotation(_held(case, w))

    def factor(i: int) -> Tensor | nc.Quantized:
        return x[i] if of is None else nc.quantize(x[i], of)

    reference = ProductReference(factor(0), [w], rounded_to=torch.bfloat16)
    return Contender(lambda i: nc.linear(factor(i), held[i], out=out[i]), reference)


def measure(some: Sequence[Case], layer: Layer) -> list[dict[str, float]]:
    calls: list[Callable[[int], Tensor]] = [YARDSTICKS["bf16"](layer).call]
    for case in some:
        call, reference = contender(case, layer)
        admit(case.name, layer.shape, reference.fault(functools.partial(call, 0)))
        calls.append(call)
    m, n, k = layer.shape
    length = min(timing.calls_for(4 * m * n * k), 64)
    bf16, *times = timing.median_times([timing.Chain(call, length) for call in calls], 5, 2)
    return [{OURS: time, "bf16": bf16} for time in times]


def over_bf16(result: Result) -> float:
    return float(result["us"][OURS] / result["us"]["bf16"])


def run(record: Record, layers: Sequence[tuple[int, int]], rows: Sequence[int]) -> None:
    every = cases(layers)
    print("Our time over bf16's, with a * where it is over the limit\n")
    print(f"{'M':52}", *(f"{m:>5} " for m in rows))
    for n, k in dict.fromkeys(case.size for case in every):
        some = [case for case in every if case.size == (n, k)]
        by_m = [measure(some, Layer(m, n, k, record.device)) for m in rows]
        for case, times in zip(some, zip(*by_m, strict=True), strict=True):
            row = [
                record.add("linear", (m, n, k), us, case.name, limit=case.limit(m))
                for m, us in zip(rows, times, strict=True)
            ]
            cells = (f"{over_bf16(r):5.2f}{'*' if over_bf16(r) > r['limit'] else ' '}" for r in row)
            print(f"{f'{n}x{k}':12}{case.name:40}", *cells, flush=True)
    over = [r for r in record.results if over_bf16(r) > r["limit"]]
    print(f"\n{len(over)} of {len(record.results)} are over the limit")
    for r in sorted(over, key=lambda r: r["limit"] / over_bf16(r)):
        print(f"{r['variant']} at {sizes(r['shape'])}: {over_bf16(r):.2f}, against {r['limit']}")
