"""Time the matmul plans on this GPU, and keep the fastest."""

import argparse
from pathlib import Path

import torch

from narrowcast._cli.options import two_sizes
from narrowcast._core import tuning_table
from narrowcast._core.layouts import CODE_DTYPES
from narrowcast._core.scheme import PRESETS
from narrowcast._tools.tune import tune

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_OUT_DTYPES = {
    **_HALVES,
    "fp32": torch.float32,
    **{name: dtype for name, dtype in CODE_DTYPES.items() if dtype != torch.uint8},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "layers",
        nargs="+",
        type=two_sizes("a layer's NxK, such as 4096x7168"),
        metavar="NxK",
        help="the weights' shapes",
    )
    add(
        "--activations",
        choices=[*PRESETS, *_HALVES],
        default="fp8_token",
        metavar="NAME",
        help="a preset, or bf16 or fp16 for weight-only products (default: fp8_token)",
    )
    add(
        "--weights",
        choices=PRESETS,
        default="fp8_token",
        metavar="NAME",
        help="a preset (default: fp8_token)",
    )
    add("--m-min", type=int, default=1, metavar="M", help="the fewest tokens (default: 1)")
    add("--m-max", type=int, default=8192, metavar="M", help="the most tokens (default: 8192)")
    add("--gated", action="store_true", help="tune gated_linear")
    add(
        "--experts",
        type=int,
        metavar="E",
        help="tune the grouped products of E experts; M counts sorted rows",
    )
    add("--out-dtype", choices=_OUT_DTYPES, help="(default: that of 16-bit activations, or else bf16)")
    add("--fast-accum", action="store_true", help="tune products that pass fast_accum=True")
    add("--device", default="cuda", help="as in cuda:1")
    add(
        "--table",
        type=Path,
        default=tuning_table.default_path(),
        metavar="FILE",
        help="(default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    results = tune(
        arguments.layers,
        _HALVES.get(arguments.activations, arguments.activations),
        arguments.weights,
        m_min=arguments.m_min,
        m_max=arguments.m_max,
        gated=arguments.gated,
        out_dtype=_OUT_DTYPES.get(arguments.out_dtype),
        fast_accum=arguments.fast_accum,
        device=arguments.device,
        table=arguments.table,
        experts=arguments.experts,
    )
    print(f"{'layer':14}{'M':14}{'plan':20}{'us':>10}{'untuned':>10}")
    for one in results:
        layer, ms, plan = f"{one.n}x{one.k}", f"{one.first_m}-{one.last_m}", one.plan or "the cost model's"
        print(f"{layer:14}{ms:14}{plan:20}{one.time:10.2f}{one.untuned_time:10.2f}")
    print(f"Saved in {arguments.table}")
