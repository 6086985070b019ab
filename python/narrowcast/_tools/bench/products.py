"""Times the matmuls beside cuBLAS and any installed peer."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._core.pairs import multiplies_codes
from narrowcast._core.scheme import as_scheme
from narrowcast._tools import timing
from narrowcast._tools.bench import product_peers as peers
from narrowcast._tools.bench.product_peers import Contender, Layer
from narrowcast._tools.bench.verdict import admit
from narrowcast._tools.product_reference import ProductReference
from narrowcast._tools.shapes import DECODE, PREFILL

WEIGHT_ONLY = ("int4_group128", "nvfp4", "mxfp4", "int8_token", "fp8_token", "hif8_token")

# The activations' scheme, or None for bf16, and the weights'.
OPERATIONS: dict[str, tuple[str | None, str]] = {
    "fp8_tensor": ("fp8_tensor", "fp8_tensor"),
    "fp8_token": ("fp8_token", "fp8_token"),
    "int8_token": ("int8_token", "int8_token"),
    "fp8_block128": ("fp8_group128", "fp8_block128"),
    "fp8_tensor_gelu": ("fp8_tensor", "fp8_tensor"),
    "fp8_tensor_silu": ("fp8_tensor", "fp8_tensor"),
    "gated": ("fp8_tensor", "fp8_tensor"),
    "fp8_mxfp4": ("fp8_token", "mxfp4"),
    "fp8_mxfp4_fast": ("fp8_token", "mxfp4"),
    "fp8_int4": ("fp8_token", "int4_group128"),
    **{f"weights_{name}": (None, name) for name in WEIGHT_ONLY},
}


def _prepacks(operation: str) -> bool:
    a, w = OPERATIONS[operation]
    return a is None or not multiplies_codes(as_scheme(a), as_scheme(w))


def ours(operation: str, layer: Layer, batch_invariant: bool = False) -> Contender:
    a_scheme, w_scheme = OPERATIONS[operation]
    a, w = layer.activations(a_scheme), layer.weights(w_scheme, prepacked=_prepacks(operation))
    fast_accum = operation.endswith("_fast")
    options: Any = {"fast_accum": fast_accum, "batch_invariant": batch_invariant}
    if operation == "gated":
        out = layer.outputs(torch.float8_e4m3fn)
        up = layer.weights(w_scheme, up=True)
        return Contender(
            lambda i: nc.gated_linear(a[i], w[i], up[i], out=out[i], out_scale=layer.out_scale, **options),
            layer.gated_reference(a[0], [w[0], up[0]]),
        )
    out = layer.outputs(torch.bfloat16)
    activation: Any = {"fp8_tensor_gelu": "gelu", "fp8_tensor_silu": "silu"}.get(operation)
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
    operations: Sequence[str], layer: Layer, with_peers: bool, batch_invariant: bool = False
) -> dict[str, Callable[[int], Tensor]]:
    """Ours, their yardsticks, and those peers whose results are right."""
    calls: dict[str, Callable[[int], Tensor]] = {}

    def enter(name: str, contender: Contender, *, peer: bool = False) -> None:
        if admit(name, layer.shape, contender.reference.fault(lambda: contender.call(0)), peer=peer):
            calls[name] = contender.call

    for operation in operations:
        if (base := yardstick(operation)) not in calls:
            enter(base, peers.YARDSTICKS[base](layer))
        enter(operation, ours(operation, layer))
        if batch_invariant:
            enter(f"{operation} by batch_invariant", ours(operation, layer, True))
        for name, contender in (peers.installed(operation, layer) if with_peers else {}).items():
            enter(name, contender, peer=True)
    return calls


def measure(
    operations: Sequence[str], layer: Layer, with_peers: bool, batch_invariant: bool
) -> dict[str, float]:
    calls = checked_calls(operations, layer, with_peers, batch_invariant)
    m, n, k = layer.shape
    chains = [timing.Chain(call, timing.calls_for(2 * m * n * k)) for call in calls.values()]
    return dict(zip(calls, timing.median_times(chains), strict=True))


def summarise(results: list[dict[str, Any]]) -> None:
    ms = list(dict.fromkeys(result["shape"][0] for result in results))
    groups = {str(m): [m] for m in ms}
    groups |= {name: group for name, group in (("decode", DECODE), ("prefill", PREFILL)) if {*group} <= {*ms}}
    print("\nTime over the yardstick's, as a geometric mean over the layers\n")
    print(f"{'M':36}", *(f"{name:>7}" for name in groups))
    for name in dict.fromkeys(name for result in results for name in result["us"]):
        if name not in peers.YARDSTICKS:
            base = yardstick(name.partition(" by ")[0])
            ratios = (
                [r["us"][name] / r["us"][base] for r in results if r["shape"][0] in group and name in r["us"]]
                for group in groups.values()
            )
            print(
                f"{name:36}",
                *(f"{statistics.geometric_mean(each):7.3f}" if each else " " * 7 for each in ratios),
            )


def run(
    operations: Sequence[str],
    layers: Sequence[tuple[int, int]],
    rows: Sequence[int],
    with_peers: bool,
    batch_invariant: bool = False,
) -> dict[str, Any]:
    """Prints as it goes."""
    title = torch.cuda.get_device_name()
    print(f"{title}; torch {torch.__version__}; µs a call\n")
    results: list[dict[str, Any]] = []
    for m in rows:
        for n, k in layers:
            times = measure(operations, Layer(m, n, k), with_peers, batch_invariant)
            print(f"{m}x{n}x{k}:", ", ".join(f"{name} {us:.2f}" for name, us in times.items()), flush=True)
            torch.cuda.empty_cache()  # the memory of finished graphs comes back no other way
            results.append({"shape": (m, n, k), "us": times})
    summarise(results)
    return {"device": title, "results": results}
