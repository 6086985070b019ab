"""Time the quantizers, the matmuls and layers of experts beside torch and any installed peer."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from narrowcast._cli.options import default_device, device, two_sizes
from narrowcast._tools import routings
from narrowcast._tools.bench import cliffs, expert_weights, experts, products, quantizers
from narrowcast._tools.bench.expert_peers import PEERS
from narrowcast._tools.shapes import DECODE, EXPERTS, LAYERS, ODD_LAYERS, PREFILL, TOKENS

_shape = two_sizes(
    "a shape such as 16x4096, with K a multiple of 128", lambda m, k: m * k > 0 and k % 128 == 0
)
_layer = two_sizes(
    "NxK in multiples of 128, such as 4096x7168", lambda n, k: n * k > 0 and n % 128 == k % 128 == 0
)
_any_layer = two_sizes("NxK, such as 1280x3420", lambda n, k: n * k > 0)


def _mixture(text: str) -> tuple[int, ...]:
    sizes = EXPERTS.get(text) or tuple(int(size) if size.isdecimal() else 0 for size in text.split("x"))
    if len(sizes) != 4 or min(sizes) < 1 or sizes[1] > sizes[0]:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not ExKxHxI with K at most E, as in 128x8x2048x768, or one of {', '.join(EXPERTS)}"
        )
    return sizes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = parser.add_subparsers(metavar="PART", help="without one, a short run of the first two")
    quantize = parts.add_parser("quantize", help="the quantizers")
    quantize.set_defaults(run=_run_quantizers)
    add = quantize.add_argument
    add("--ops", nargs="*", choices=quantizers.OPERATIONS, default=quantizers.OPERATIONS)
    add("--shapes", nargs="+", type=_shape, metavar="MxK", help="(default: a few with K = 4096)")
    add("--peers", nargs="*", choices=quantizers.PEERS, default=quantizers.PEERS)
    add("--device", type=device, help="(default: cuda if there is a GPU, else cpu)")

    linear = parts.add_parser("linear", help="the matmuls, on a GPU")
    linear.set_defaults(run=_run_products)
    add = linear.add_argument
    add("--ops", nargs="+", choices=products.OPERATIONS, default=list(products.OPERATIONS))
    add("--layers", nargs="+", type=_layer, default=LAYERS, metavar="NxK")
    add("--rows", nargs="+", type=int, default=DECODE + PREFILL, metavar="M")
    add("--no-peers", action="store_true", help="time the yardsticks and nothing else beside us")
    add("--batch-invariant", action="store_true", help="also time each of ours with batch_invariant=True")

    sweep = parts.add_parser("cliffs", help="unusual operands and sizes beside bf16, on a GPU")
    sweep.set_defaults(run=_run_cliffs)
    add = sweep.add_argument
    add("--layers", nargs="*", type=_any_layer, default=ODD_LAYERS, metavar="NxK", help="for the presets")
    add("--rows", nargs="+", type=int, default=cliffs.ROWS, metavar="M")

    layer = parts.add_parser("experts", help="a whole layer of experts, on a GPU")
    layer.set_defaults(run=_run_experts)
    add = layer.add_argument
    add("--ops", nargs="+", choices=expert_weights.OPERATIONS, default=list(expert_weights.OPERATIONS))
    add(
        "--layers",
        nargs="+",
        type=_mixture,
        default=list(EXPERTS.values()),
        metavar="ExKxHxI",
        help=f"experts, top k, hidden and intermediate sizes, or a name (default: {' '.join(EXPERTS)})",
    )
    add("--tokens", nargs="+", type=int, default=TOKENS, metavar="T")
    add("--routings", nargs="+", choices=routings.KINDS, default=list(routings.KINDS))
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add(
        "--check-only",
        action="store_true",
        help="time nothing; the peers still compile and cache their kernels",
    )
    for part in (quantize, linear, sweep, layer):
        part.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")


def _write(results: dict[str, Any], path: Path | None) -> None:
    if path is not None:
        path.write_text(json.dumps(results, indent=1), encoding="utf-8")


def _run_quantizers(arguments: argparse.Namespace) -> None:
    where = arguments.device or torch.device(default_device())
    with torch.cuda.device(where if where.type == "cuda" else -1):
        _write(quantizers.run(arguments.ops, arguments.shapes, arguments.peers, where), arguments.json)


def _check_products(arguments: argparse.Namespace) -> None:
    if min(arguments.rows) < 1:
        raise ValueError("--rows must be positive")
    if not torch.cuda.is_available():
        raise RuntimeError("timing the matmuls needs a GPU, and torch finds none")


def _run_products(arguments: argparse.Namespace) -> None:
    _check_products(arguments)
    results = products.run(
        arguments.ops, arguments.layers, arguments.rows, not arguments.no_peers, arguments.batch_invariant
    )
    _write(results, arguments.json)


def _run_cliffs(arguments: argparse.Namespace) -> None:
    _check_products(arguments)
    _write(cliffs.run(arguments.layers, arguments.rows), arguments.json)


def _run_experts(arguments: argparse.Namespace) -> None:
    if min(arguments.tokens) < 1:
        raise ValueError("--tokens must be positive")
    if torch.cuda.is_available():
        where = torch.device("cuda", torch.cuda.current_device())
    elif arguments.check_only:
        where = torch.device("cpu")
    else:
        raise RuntimeError("timing the experts needs a GPU, and torch finds none")
    # They are made one at a time, since each holds its matrices.
    layers = (
        expert_weights.Weights(operation, count, k, hidden, intermediate, where)
        for operation in arguments.ops
        for count, k, hidden, intermediate in arguments.layers
    )
    results = experts.run(
        layers, arguments.tokens, arguments.routings, arguments.peers, not arguments.check_only
    )
    _write(results, arguments.json)


def run(_: argparse.Namespace) -> None:
    """Leaves out whatever would have to be compiled."""
    quantizers.run(quantizers.OPERATIONS, [], ["eager"], torch.device(default_device()))
    if torch.cuda.is_available():
        print()
        products.run(
            [name for name in products.OPERATIONS if name != "gated"], LAYERS[:1], [1, 128, 4096], True
        )
