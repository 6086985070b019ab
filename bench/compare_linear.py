"""Times narrowcast's matmuls beside cuBLAS and any installed peer. See docs/performance.md."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import linear_peers
import torch
from linear_peers import Call, Layer

import narrowcast as nc
from narrowcast import _timing

LAYERS = [(4096, 4096), (7168, 2048), (4096, 7168), (14336, 4096)]
DECODE, PREFILL = [1, 32, 128], [1024, 4096, 32768]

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
    **{f"weights_{name}": (None, name) for name in WEIGHT_ONLY},
}


def ours(operation: str, layer: Layer) -> Call:
    a_scheme, w_scheme = OPERATIONS[operation]
    a, w = layer.activations(a_scheme), layer.weights(w_scheme, prepacked=a_scheme is None)
    if operation == "gated":
        out = layer.outputs(torch.float8_e4m3fn)
        up = layer.weights(w_scheme, up=True)
        return lambda i: nc.gated_linear(a[i], w[i], up[i], out=out[i], out_scale=layer.out_scale)
    out = layer.outputs(torch.bfloat16)
    activation: Any = {"fp8_tensor_gelu": "gelu", "fp8_tensor_silu": "silu"}.get(operation)
    bias = layer.bias if activation else None
    return lambda i: nc.linear(a[i], w[i], bias, activation=activation, out=out[i])


def yardstick(operation: str) -> str:
    if operation.startswith("weights_"):
        return "bf16"
    return "_scaled_mm and gate" if operation == "gated" else "_scaled_mm"


def check(name: str, operation: str, call: Call, layer: Layer) -> None:
    """A kernel that is fast and wrong must not be reported."""
    expected = layer.corner(gated=operation == "gated", activation=operation.partition("tensor_")[2])
    actual = call(0)[-expected.shape[0] :, -expected.shape[1] :].float()
    error = float((actual - expected).norm() / expected.norm())
    if not error < 0.2:  # of unquantized values, so four-bit weights come to 0.12
        raise SystemExit(f"{name} is off by {error:.3f} at {layer.shape}")


def measure(operations: list[str], layer: Layer, with_peers: bool) -> dict[str, float]:
    calls: dict[str, Call] = {}
    for operation in operations:
        others = linear_peers.installed(operation, layer) if with_peers else {}
        made = {operation: ours(operation, layer), **others}
        for name, call in made.items():
            check(name, operation, call, layer)
        if yardstick(operation) not in calls:
            calls[yardstick(operation)] = linear_peers.YARDSTICKS[yardstick(operation)](layer)
        calls |= made
    m, n, k = layer.shape
    chains = [_timing.Chain(call, _timing.calls_for(2 * m * n * k)) for call in calls.values()]
    return dict(zip(calls, _timing.median_times(chains), strict=True))


def summarise(results: list[dict[str, Any]]) -> None:
    ms = list(dict.fromkeys(result["shape"][0] for result in results))
    groups = {str(m): [m] for m in ms}
    groups |= {name: group for name, group in (("decode", DECODE), ("prefill", PREFILL)) if {*group} <= {*ms}}
    print("\nTime over the yardstick's, as a geometric mean over the layers\n")
    print(f"{'M':36}", *(f"{name:>7}" for name in groups))
    for name in dict.fromkeys(name for result in results for name in result["us"]):
        if name not in linear_peers.YARDSTICKS:
            base = yardstick(name.partition(" by ")[0])
            ratios = (
                [r["us"][name] / r["us"][base] for r in results if r["shape"][0] in group and name in r["us"]]
                for group in groups.values()
            )
            print(
                f"{name:36}",
                *(f"{statistics.geometric_mean(each):7.3f}" if each else " " * 7 for each in ratios),
            )


def layer_argument(text: str) -> tuple[int, int]:
    sizes = text.split("x")
    if len(sizes) != 2 or not all(
        size.isdecimal() and int(size) > 0 and int(size) % 128 == 0 for size in sizes
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not NxK in multiples of 128, such as 4096x7168")
    return int(sizes[0]), int(sizes[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    parser.add_argument("--layers", nargs="+", type=layer_argument, default=LAYERS, metavar="NxK")
    parser.add_argument("--rows", nargs="+", type=int, default=DECODE + PREFILL, metavar="M")
    parser.add_argument(
        "--no-peers", action="store_true", help="time the yardsticks and nothing else beside us"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if min(arguments.rows) < 1:
        parser.error("--rows must be positive")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU; narrowcast-bench times the CPU reference")
    title = torch.cuda.get_device_name()
    print(f"{title}; torch {torch.__version__}; µs a call\n")
    results: list[dict[str, Any]] = []
    for m in arguments.rows:
        for n, k in arguments.layers:
            times = measure(arguments.ops, Layer(m, n, k), not arguments.no_peers)
            print(f"{m}x{n}x{k}:", ", ".join(f"{name} {us:.2f}" for name, us in times.items()), flush=True)
            results.append({"shape": (m, n, k), "us": times})
    summarise(results)
    if arguments.json:
        arguments.json.write_text(json.dumps({"device": title, "results": results}, indent=1))


if __name__ == "__main__":
    main()
