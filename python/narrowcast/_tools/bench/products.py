"""Times the matmuls beside cuBLAS and any installed peer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.pairs import multiplies_codes
from narrowcast._tools import timing
from narrowcast._tools.bench import product_peers as peers
from narrowcast._tools.bench.operations import PRODUCTS
from narrowcast._tools.bench.product_peers import Contender, Layer
from narrowcast._tools.bench.record import OURS, Record, Result, best_peer, ours_over, show, show_means, sizes
from narrowcast._tools.bench.verdict import admit, excusing
from narrowcast._tools.product_reference import ProductReference

INVARIANT = "batch_invariant"
_WEIGHT_ONLY = ("int4_group128", "nvfp4", "mxfp4", "int8_token", "fp8_token", "hif8_token")
USUAL = [
    *(name for name, product in PRODUCTS.items() if product.activations and name != "fp8_group128"),
    *(f"weights_{name}" for name in _WEIGHT_ONLY),
]

# By operation and contender. A yardstick serves several operations, and has none of its own.
Calls = dict[tuple[str, str], Callable[[int], Tensor]]


def _prepacks(operation: str) -> bool:
    _, a, w, _ = PRODUCTS[operation]
    return a is None or not multiplies_codes(a, w)


def ours(operation: str, layer: Layer, batch_invariant: bool = False) -> Contender:
    _, a_scheme, w_scheme, option = PRODUCTS[operation]
    a, w = layer.activations(a_scheme), layer.weights(w_scheme, prepacked=_prepacks(operation))
    fast_accum = option == "fast_accum"
    options: Any = {"fast_accum": fast_accum, "batch_invariant": batch_invariant}
    if option == "gated":
        out = layer.outputs(torch.float8_e4m3fn)
        up = layer.weights(w_scheme, up=True)
        return Contender(
            lambda i: nc.gated_linear(a[i], w[i], up[i], out=out[i], out_scale=layer.out_scale, **options),
            layer.gated_reference(a[0], [w[0], up[0]]),
        )
    out = layer.outputs(torch.bfloat16)
    activation: Any = None if option in ("-", "fast_accum") else option
    bias = layer.bias if activation else None
    return Contender(
        lambda i: nc.linear(a[i], w[i], bias, activation=activation, out=out[i], **options),
        ProductReference(a[0], [w[0]], bias=bias, activation=activation or "identity", fast_accum=fast_accum),
    )


def yardstick(operation: str) -> str:
    if _prepacks(operation):
        return "bf16"
    return "_scaled_mm and gate" if operation == "gated" else "_scaled_mm"


def checked_calls(
    operations: Sequence[str],
    layer: Layer,
    wanted: Sequence[str],
    failures: list[str],
    batch_invariant: bool = False,
) -> Calls:
    """Ours, their yardsticks, and those of the wanted peers whose results are right."""
    calls: Calls = {}

    def enter(operation: str, name: str, contender: Contender) -> None:
        fault = contender.reference.fault(lambda: contender.call(0))
        admit(f"{operation} by {name}" if operation else name, layer.shape, fault)
        calls[operation, name] = contender.call

    for base in dict.fromkeys(map(yardstick, operations)):
        # FP8 cuBLAS needs sm_89, and sizes that are multiples of 16.
        with excusing(base, sizes(layer.shape), failures, peer=base != "bf16"):
            enter("", base, peers.YARDSTICKS[base](layer))
    for operation in operations:
        enter(operation, OURS, ours(operation, layer))
        if batch_invariant:
            enter(operation, INVARIANT, ours(operation, layer, True))
        for name, make in peers.installed(operation, layer, wanted).items():
            with excusing(name, f"{operation} {sizes(layer.shape)}", failures):
                enter(operation, name, make(layer))
    return calls


def _measure(record: Record, operations: Sequence[str], layer: Layer, calls: Calls) -> None:
    (m, n, k), chains = layer.shape, {}
    for (operation, name), call in calls.items():
        with excusing(name, f"{operation} {m}x{n}x{k}", record.failures, peer=name in peers.NAMES):
            chains[operation, name] = timing.Chain(call, timing.calls_for(2 * m * n * k))
    times = dict(zip(chains, timing.median_times([*chains.values()]), strict=True))
    for operation in operations:
        us = {name: time for (of, name), time in times.items() if of == operation}
        us |= {name: time for (_, name), time in times.items() if name == yardstick(operation)}
        show(record.add(PRODUCTS[operation].name, layer.shape, us))


def summarise(results: list[Result]) -> None:
    plain = {sizes(r["shape"]): r["us"][OURS] for r in results if r["operation"] == "linear_fp8_tensor"}
    with_bias = [r for r in results if r["operation"].startswith("linear_fp8_tensor_")]
    others = *peers.YARDSTICKS, INVARIANT

    def time_of(*names: str) -> Callable[[Result], float | None]:
        return lambda r: next((r["us"][name] for name in names if name in r["us"]), None)

    def over_ours(name: str) -> Callable[[Result], float | None]:
        return lambda r: (us := time_of(name)(r)) and us / r["us"][OURS]

    scaled_mm = ours_over(time_of("_scaled_mm", "_scaled_mm and gate"))
    show_means("Our time over per-tensor FP8 cuBLAS's", results, scaled_mm)
    show_means("Our speed-up over bf16 cuBLAS", results, over_ours("bf16"))
    show_means("Our time over the best peer's", results, ours_over(lambda r: best_peer(r, others)))
    without = ours_over(lambda r: plain.get(sizes(r["shape"])))
    show_means("Our time with a bias and an activation, over that without", with_bias, without)
    show_means("Our time with batch_invariant=True, over that without", results, over_ours(INVARIANT))


def run(
    record: Record,
    operations: Sequence[str],
    shapes: Sequence[tuple[int, int, int]],
    wanted: Sequence[str],
    *,
    batch_invariant: bool = False,
    timed: bool = True,
) -> None:
    first = len(record.results)
    for shape in shapes:
        layer = Layer(*shape, record.device)
        calls = checked_calls(operations, layer, wanted, record.failures, batch_invariant)
        if timed:
            _measure(record, operations, layer, calls)
        else:
            print(f"{sizes(shape)}: right are", ", ".join(" by ".join(filter(None, key)) for key in calls))
        del layer, calls
        torch.cuda.empty_cache()  # the memory of finished graphs comes back no other way
    summarise(record.results[first:])
