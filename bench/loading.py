"""Times load and convert on many small tensors, and measures the memory of quantizing while loading."""

import argparse
import concurrent.futures
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

import narrowcast as nc
from narrowcast._tools.bench.record import OURS, Record
from narrowcast.transformers import NarrowcastConfig

SCHEME = "int4_group128"
LAYERS = 8
MAX_SECONDS, MAX_GROWTH = 5.0, 12.0
_TENSORS_PER_LAYER = 23  # two norms, and three for each of seven packed weights


def write_llama(folder: Path, layers: int, hidden: int, inner: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=2,
        architectures=["LlamaForCausalLM"],
        dtype=torch.bfloat16,
    )
    with torch.device("meta"):
        state = transformers.LlamaForCausalLM(config).state_dict()
    values = torch.randn(max(each.numel() for each in state.values())).bfloat16() / 50
    config.save_pretrained(folder)
    tensors = {name: values[: each.numel()].view(each.shape).clone() for name, each in state.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def times(root: Path, tensors: int) -> tuple[int, float, float]:
    """The tensors in the quantized checkpoint, and the seconds to convert to it and to load it."""
    source, result = root / f"float-{tensors}", root / f"quantized-{tensors}"
    write_llama(source, -(-tensors // _TENSORS_PER_LAYER), 32, 64)
    converting = seconds(nc.convert, source, result, SCHEME, progress=False)
    with safetensors.safe_open(result / "model.safetensors", "pt") as file:
        count = len(file.keys())
    return count, converting, seconds(nc.load, result)


def _resident(field: str) -> int:
    status = Path("/proc/self/status").read_text(encoding="ascii")
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def peak_bytes(small: Path, large: Path, device: str) -> tuple[int, int, int]:
    """The peak while loading, the quantized model, and its largest layer in 16 bits."""

    def load(folder: Path) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=NarrowcastConfig(SCHEME), device_map=device
        )

    transformers.logging.disable_progress_bar()
    load(small)  # imports, and loads kernels
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5", encoding="ascii")
        before = _resident("VmRSS")
        model = load(large)
        peak = _resident("VmHWM") - before
    else:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model = load(large)
        peak = torch.cuda.max_memory_allocated() - before
    layers = [module for module in model.modules() if isinstance(module, nc.Linear)]
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return peak, size, max(2 * layer.in_features * layer.out_features for layer in layers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=4679, help="then ten times as many; 0 times nothing")
    parser.add_argument("--layers", type=int, default=LAYERS, help="of the model whose memory is measured")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    record = Record(torch.device("cpu"), arguments.json)
    transformers.logging.disable_progress_bar()
    met = []

    def report(what: str, value: float, limit: float, unit: str) -> None:
        met.append(value < limit)
        print(f"{what}: {value:.2f} {unit}, {'under' if met[-1] else 'OVER'} {limit:.2f}", flush=True)

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        if arguments.tensors:
            times(root, 1)  # imports
            few, many = times(root, arguments.tensors), times(root, 10 * arguments.tensors)
            for index, step in enumerate(("convert", "load"), 1):
                for each in (few, many):
                    record.add(f"weights_{SCHEME}", [each[0]], {OURS: each[index] * 1e6}, step)
                report(f"{step}, {few[0]} tensors", few[index], MAX_SECONDS, "s")
                what = f"{step}, {many[0]} tensors in {many[index]:.1f} s"
                report(what, many[index] / few[index], MAX_GROWTH, "times as long")

        write_llama(root / "small", 1, 128, 128)
        write_llama(root / "large", arguments.layers, 2048, 8192)
        for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peak, size, layer = pool.submit(peak_bytes, root / "small", root / "large", device).result()
            what = f"peak on {device}, for a model of {size / 1e6:.0f} MB with layers of {layer / 1e6:.0f} MB"
            report(what, peak / 1e6, (size + 2 * layer) / 1e6, "MB")
            sizes = {"peak": peak, "model": size, "layer": layer}
            record.add(f"weights_{SCHEME}", [arguments.layers], {}, f"peak on {device}", bytes=sizes)
    record.save()
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
