"""Times what an eager call on one row costs the calling thread."""

from collections.abc import Callable
from typing import Any

import torch

import narrowcast as nc
from narrowcast._tools import timing
from narrowcast._tools.bench.record import OURS, Record

_K, _N = 4096, 256
# Few enough that the GPU's queue never fills.
_CALLS = 200


@torch.no_grad()
def run(record: Record) -> None:
    x = torch.randn(1, _K, dtype=torch.bfloat16, device=record.device)
    weight, given, q = x[0], x.new_ones(1, dtype=torch.float32), nc.quantize(x, "fp8_token")
    plain = torch.nn.Linear(_K, _N, False, record.device, x.dtype)
    w = nc.quantize(plain.weight, "fp8_token")
    both, weight_only = nc.Linear(w, None, "fp8_token"), nc.Linear(nc.quantize(plain.weight, "int4_group128"))
    calls: dict[tuple[str, str], Callable[[int], Any]] = {
        ("fp8_token", "host"): lambda _: nc.quantize(x, "fp8_token"),
        ("fp8_static", "host"): lambda _: nc.quantize(x, "fp8_tensor", scale=given),
        ("fp8_tensor", "host"): lambda _: nc.quantize(x, "fp8_tensor"),
        ("nvfp4", "host"): lambda _: nc.quantize(x, "nvfp4", global_scale=given),
        ("dequantize_fp8_token", "host"): lambda _: nc.dequantize(q),
        ("rms_norm_fp8_token", "host"): lambda _: nc.rms_norm_quantize(x, weight, "fp8_token"),
        ("silu_fp8_group128", "host"): lambda _: nc.gated_quantize(x, "fp8_group128"),
        ("linear_fp8_token", "host"): lambda _: nc.linear(q, w),
        ("linear_fp8_token", "host, as a layer"): lambda _: both(x),
        ("weights_int4_group128", "host, as a layer"): lambda _: weight_only(x),
    }
    every = [lambda _: torch.abs(x), lambda _: plain(x), *calls.values()]
    of_abs, of_layer, *times = timing.median_times([timing.HostChain(call, _CALLS) for call in every], 21)
    for (operation, variant), us in zip(calls, times, strict=True):
        name, base = ("torch.abs", of_abs) if variant == "host" else ("nn.Linear", of_layer)
        record.add(operation, x.shape, {OURS: us, name: base}, variant)
        print(f"{f'{operation} on the {variant}':50}{us:6.2f} µs, {us / base:.2f} times {name}")
