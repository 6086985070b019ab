"""Times the quantizers beside eager PyTorch, torch.compile and any installed peer."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowcast as nc
from narrowcast._tools import timing
from narrowcast._tools.bench import quantizer_peers as peers
from narrowcast._tools.bench.quantizer_reference import QuantizerReference
from narrowcast._tools.bench.verdict import admit

PEERS = ("eager", "compile", "vllm", "sgl_kernel", "torchao")
OPERATIONS = tuple(peers.formulas(torch.ones(1), torch.ones(1)))


def ours(operation: str, given: Tensor, weight: Tensor) -> Callable[[Tensor], nc.Quantized]:
    if operation == "fp8_static":
        return lambda x: nc.quantize(x, "fp8_tensor", scale=given)
    if operation == "nvfp4":
        return lambda x: nc.quantize(x, "nvfp4", global_scale=given)
    if operation == "rms_norm_fp8_token":
        return lambda x: nc.rms_norm_quantize(x, weight, "fp8_token")
    if operation == "silu_fp8_group128":
        return lambda x: nc.gated_quantize(x, "fp8_group128")
    return lambda x: nc.quantize(x, operation)


def wall_time(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e6


def time_call(function: Callable[[Tensor], Any], inputs: Tensor) -> float:
    """Median microseconds for one call: on a GPU, in a graph that takes the inputs in turn."""
    function(inputs[0])
    if not inputs.is_cuda:
        return statistics.median(wall_time(lambda: function(inputs[0])) for _ in range(7))
    calls = min(max(2**32 // inputs[0].nbytes, 4), 128)
    outputs = [None] * len(inputs)  # kept alive, so that they rotate too

    def call(index: int) -> None:
        outputs[index % len(inputs)] = None
        outputs[index % len(inputs)] = function(inputs[index % len(inputs)])

    return timing.median_times([timing.Chain(call, calls)])[0]


def compare(
    operation: str, shape: tuple[int, int], device: torch.device, wanted: Sequence[str]
) -> dict[str, Any]:
    given = torch.tensor([5 / (448 * 6 if operation == "nvfp4" else 448)], device=device)
    copies = min(math.ceil(2**27 / math.prod(shape)), 64) if device.type == "cuda" else 1
    inputs = torch.randn(copies, *shape, dtype=torch.bfloat16, device=device)
    weight = torch.randn_like(inputs[0, 0])
    formula = peers.formulas(given, weight)[operation]
    torch.compiler.reset()
    others = {"eager": formula, "compile": torch.compile(formula, fullgraph=True, dynamic=False)}
    others |= {name: table[operation] for name, table in peers.libraries(given).items() if operation in table}

    q = ours(operation, given, weight)(inputs[0])
    reference = QuantizerReference(operation, inputs[0], given, weight)
    admit(operation, shape, reference.fault(q.data, q.scale))
    times = {"narrowcast": time_call(ours(operation, given, weight), inputs)}
    differing = {}
    for name in (name for name in wanted if name in others):
        codes, scales = others[name](inputs[0])
        if admit(f"{operation} by {name}", shape, reference.fault(codes, scales), peer=True):
            unequal = codes.view(torch.uint8).flatten() != q.data.view(torch.uint8).flatten()
            differing[name] = unequal.float().mean().item()
            times[name] = time_call(others[name], inputs)
    return {"operation": operation, "shape": shape, "us": times, "bytes_differing": differing}


def host_times(device: torch.device) -> dict[str, float]:
    """Microseconds that the calling thread spends in one eager call on one row."""
    x = torch.randn(1, 4096, dtype=torch.bfloat16, device=device)
    given = torch.ones(1, device=device)
    q = nc.quantize(x, "fp8_token")
    calls: dict[str, Callable[[Tensor], Any]] = {"torch.abs": lambda x: torch.abs(x)}
    calls |= {operation: ours(operation, given, x[0]) for operation in OPERATIONS}
    w = nc.quantize(x.expand(256, -1), "fp8_token")
    calls["linear"] = lambda _: nc.linear(q, w)
    calls |= {
        "fp8_token, out=": lambda x: nc.quantize(x, "fp8_token", out=q),
        "dequantize": lambda _: nc.dequantize(q),
    }

    def burst(call: Callable[[Tensor], Any]) -> None:
        for _ in range(200):
            call(x)

    # Interleaved, so that a change of clock touches all alike; short, so that the queue never fills.
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(51):
        for name, call in calls.items():
            samples[name].append(wall_time(functools.partial(burst, call)) / 200)
            torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}


def run(
    operations: Sequence[str], shapes: Sequence[tuple[int, int]], wanted: Sequence[str], device: torch.device
) -> dict[str, Any]:
    """Prints as it goes. Without `shapes`, it takes a few of 4096 columns."""
    on_gpu = device.type == "cuda"
    shapes = shapes or [(rows, 4096) for rows in (1, 128, 1024, 16384) if on_gpu or rows <= 1024]
    title = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{title}; torch {torch.__version__}; bf16 values")
    print("µs a call; in brackets, the share of a peer's code bytes that differ from ours\n")

    results = []
    for operation in operations:
        rows = [compare(operation, shape, device, wanted) for shape in shapes]
        for row in rows:
            cells = [
                f"{name} {row['us'][name]:.2f} ({share:.2%})"
                for name, share in row["bytes_differing"].items()
            ]
            shape = "x".join(map(str, row["shape"]))
            print(f"{operation:20}{shape:12}narrowcast {row['us']['narrowcast']:<9.2f}", *cells, sep="  ")
        for name in (name for name in rows[0]["bytes_differing"] if all(name in row["us"] for row in rows)):
            ratio = statistics.geometric_mean(row["us"][name] / row["us"]["narrowcast"] for row in rows)
            print(f"{operation:20}{name} takes {ratio:.2f} times as long (geometric mean)", flush=True)
        results += rows

    host = host_times(device) if on_gpu else {}
    for name, microseconds in host.items():
        ratio = microseconds / host["torch.abs"]
        print(f"host time  {name:20}{microseconds:6.2f} µs  {ratio:.2f} times torch.abs")
    return {"device": title, "results": results, "host_us": host}
