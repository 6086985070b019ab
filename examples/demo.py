"""Quantizes one tensor with every preset, and prints the error and the time that each takes."""

import statistics
import time

import torch

import narrowcast as nc


def microseconds(x: torch.Tensor, preset: str) -> float:
    calls = 50 if x.is_cuda else 1
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls):
            nc.quantize(x, preset)
        if x.is_cuda:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    x = torch.randn(16384 if on_gpu else 1024, 4096, dtype=torch.bfloat16, device="cuda" if on_gpu else "cpu")
    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"narrowcast {nc.__version__} on {where}: {list(x.shape)} normal bf16 values\n")
    print(f"{'preset':15}{'bits a value':>13}{'relative error':>16}{'µs':>11}{'GB/s':>9}")
    for preset in nc.PRESETS:
        q = nc.quantize(x, preset)
        stored = q.data.nbytes + q.scale.nbytes
        error = float((nc.dequantize(q) - x).norm() / x.float().norm())
        elapsed = microseconds(x, preset)
        speed = (x.nbytes + stored) / elapsed / 1000
        print(f"{preset:15}{8 * stored / x.numel():13.2f}{error:16.2%}{elapsed:11.1f}{speed:9.1f}")


if __name__ == "__main__":
    main()
