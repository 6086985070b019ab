"""Time the quantizers, the matmuls and layers of experts beside torch and any installed peer."""

import argparse
import functools
from collections.abc import Callable, Collection
from pathlib import Path

import torch

from narrowcast._cli.options import default_device, device, two_sizes
from narrowcast._tools import routings, shapes
from narrowcast._tools.bench import (
    cliffs,
    expert_peers,
    expert_weights,
    experts,
    host,
    paths,
    product_peers,
    products,
    quantizer_peers,
    quantizers,
    search,
)
from narrowcast._tools.bench.operations import EXPERT_LAYERS, PRODUCTS, QUANTIZERS
from narrowcast._tools.bench.record import Record, recording
from narrowcast._tools.shapes import DECODE, EXPERTS, LAYERS, ODD_LAYERS, PREFILL, ROWS, TOKENS

Part = Callable[[Record, argparse.Namespace], None]

_SHAPE_LISTS = ("few", "sample", "standard")
_shape = two_sizes(f"a shape such as 16x4096, or one of {', '.join(_SHAPE_LISTS)}", lambda m, k: m * k > 0)
_layer = two_sizes("NxK, such as 4096x7168", lambda n, k: n * k > 0)


def _shapes(text: str) -> list[tuple[int, int]]:
    return shapes.listed(text) if text in _SHAPE_LISTS else [_shape(text)]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _one_of(names: Collection[str], needed: str) -> Callable[[str], str]:
    """For names that are too many to list as choices."""

    def parse(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is not {needed}")
        return text

    return parse


def _mixture(text: str) -> tuple[int, ...]:
    sizes = EXPERTS.get(text) or tuple(int(size) if size.isdecimal() else 0 for size in text.split("x"))
    if len(sizes) != 4 or min(sizes) < 1 or sizes[1] > sizes[0]:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not ExKxHxI with K at most E, as in 128x8x2048x768, or one of {', '.join(EXPERTS)}"
        )
    return sizes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = parser.add_subparsers(metavar="PART", help="without one, a short run of the first two")

    def part(name: str, what: str, runs: Part, *, has_peers: bool = False) -> Callable[..., argparse.Action]:
        one = parts.add_parser(name, help=what, description=f"Times {what}.")
        one.set_defaults(run=functools.partial(_run_part, name, runs), check_only=False, device=None)
        one.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
        if has_peers:
            text = "time nothing; the peers still compile and cache their kernels"
            one.add_argument("--check-only", action="store_true", help=text)
        return one.add_argument

    add = part("quantize", "the quantizers", _run_quantizers, has_peers=True)
    plain = ", ".join(name for name, each in QUANTIZERS.items() if not each.prefix)
    prefixes = ", ".join(dict.fromkeys(f"{each.prefix}_" for each in QUANTIZERS.values() if each.prefix))
    known = f"one of {plain}, or one of those after a prefix that it can take: {prefixes}"
    operation = _one_of(QUANTIZERS, known)
    add("--ops", nargs="*", type=operation, default=quantizer_peers.OPERATIONS, metavar="OP", help=known)
    lists = ", ".join(_SHAPE_LISTS)
    add("--shapes", nargs="+", type=_shapes, metavar="MxK", help=f"or a list: {lists} (default: few)")
    add(
        "--peers",
        nargs="*",
        # SGLang's kernels were once a package of that name.
        type=lambda name: "sglang" if name == "sgl_kernel" else name,
        choices=quantizer_peers.PEERS,
        default=list(quantizer_peers.PEERS),
    )
    add("--device", type=device, help="(default: cuda if there is a GPU, else cpu)")

    add = part("linear", "the matmuls, on a GPU", _run_products, has_peers=True)
    known = f"one of {', '.join(PRODUCTS)}"
    add("--ops", nargs="+", type=_one_of(PRODUCTS, known), default=products.USUAL, metavar="OP", help=known)
    add("--layers", nargs="+", type=_layer, default=LAYERS, metavar="NxK")
    add("--rows", nargs="+", type=_count, default=DECODE + PREFILL, metavar="M")
    add("--peers", nargs="*", choices=product_peers.NAMES, default=product_peers.NAMES)
    add("--no-peers", action="store_true", help="time cuBLAS and nothing else beside us")
    add("--batch-invariant", action="store_true", help="also time each of ours with batch_invariant=True")

    add = part("experts", "a whole layer of experts, on a GPU", _run_experts, has_peers=True)
    add("--ops", nargs="+", choices=EXPERT_LAYERS, default=list(EXPERT_LAYERS))
    add(
        "--layers",
        nargs="+",
        type=_mixture,
        default=list(EXPERTS.values()),
        metavar="ExKxHxI",
        help=f"experts, top k, hidden and intermediate sizes, or a name (default: {' '.join(EXPERTS)})",
    )
    add("--tokens", nargs="+", type=_count, default=TOKENS, metavar="T")
    add("--routings", nargs="+", choices=routings.KINDS, default=list(routings.KINDS))
    add("--peers", nargs="*", choices=expert_peers.PEERS, default=list(expert_peers.PEERS))

    add = part("cliffs", "matmuls of unusual operands and sizes beside bf16, on a GPU", _run_cliffs)
    add("--layers", nargs="*", type=_layer, default=ODD_LAYERS, metavar="NxK", help="for the presets")
    add("--rows", nargs="+", type=_count, default=ROWS, metavar="M")

    add = part("paths", "the quantizers' options and presets beside the floor, on a GPU", _run_paths)
    add("--only", default="", metavar="TEXT", help="only the operations whose name holds the text")

    add = part("search", "the search for scales on Llama 3 8B's weights, on a GPU", _run_search)
    searched = [name for name, each in QUANTIZERS.items() if each.prefix == "searched"]
    add("--ops", nargs="+", choices=searched, default=search.USUAL, metavar="OP", help=", ".join(searched))

    part("host", "what an eager call costs the host, on a GPU", lambda record, _: host.run(record))


def _run_part(name: str, runs: Part, arguments: argparse.Namespace) -> None:
    where = arguments.device or torch.device(default_device())
    if where.type != "cuda" and name != "quantize" and not arguments.check_only:
        raise RuntimeError(f"bench {name} needs a GPU, and torch finds none")
    with torch.cuda.device(where if where.type == "cuda" else -1), recording(arguments.json, where) as record:
        runs(record, arguments)


def _few(where: torch.device) -> list[tuple[int, int]]:
    return [(m, k) for m, k in shapes.listed("few") if where.type == "cuda" or m <= 1024]


def _run_quantizers(record: Record, arguments: argparse.Namespace) -> None:
    some = [shape for each in arguments.shapes or [_few(record.device)] for shape in each]
    quantizers.run(record, arguments.ops, some, arguments.peers, not arguments.check_only)


def _run_products(record: Record, arguments: argparse.Namespace) -> None:
    products.run(
        record,
        arguments.ops,
        [(m, n, k) for m in arguments.rows for n, k in arguments.layers],
        [] if arguments.no_peers else arguments.peers,
        batch_invariant=arguments.batch_invariant,
        timed=not arguments.check_only,
    )


def _run_experts(record: Record, arguments: argparse.Namespace) -> None:
    # They are made one at a time, since each holds its matrices.
    layers = (
        expert_weights.Weights(operation, count, k, hidden, intermediate, record.device)
        for operation in arguments.ops
        for count, k, hidden, intermediate in arguments.layers
    )
    timed = not arguments.check_only
    experts.run(record, layers, arguments.tokens, arguments.routings, arguments.peers, timed)


def _run_cliffs(record: Record, arguments: argparse.Namespace) -> None:
    cliffs.run(record, arguments.layers, arguments.rows)


def _run_paths(record: Record, arguments: argparse.Namespace) -> None:
    cases = [case for case in paths.cases() if arguments.only in case.operation]
    if not cases:
        raise ValueError(f"no operation of bench paths has {arguments.only!r} in its name")
    paths.run(record, cases)


def _run_search(record: Record, arguments: argparse.Namespace) -> None:
    search.run(record, arguments.ops, shapes.named(search.MODEL))


def run(_: argparse.Namespace) -> None:
    """Leaves out whatever would have to be compiled."""
    with recording(None, torch.device(default_device())) as record:
        quantizers.run(record, quantizer_peers.OPERATIONS, _few(record.device), ["eager"])
        if record.device.type == "cuda":
            print()
            operations = [name for name in products.USUAL if name != "gated"]
            products.run(record, operations, [(m, *LAYERS[0]) for m in (1, 128, 4096)], ["int4pack"])
