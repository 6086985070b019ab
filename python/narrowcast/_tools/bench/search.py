"""Times the search for scales on all the weights of a model's layers."""

import time

import torch

from narrowcast._tools.bench.operations import QUANTIZERS
from narrowcast._tools.bench.quantizer_work import Work
from narrowcast._tools.bench.record import OURS, Record
from narrowcast._tools.bench.verdict import admit

MODEL = "llama3_8b"
# A model's nvfp4 weights find their own global scales.
USUAL = ["searched_int4_group128", "searched_nvfp4_dynamic"]


def weight_shapes(model: dict[str, int]) -> list[tuple[int, int]]:
    """Those of one layer: q, k, v, o, gate, up and down."""
    hidden, inner = model["hidden_size"], model["intermediate_size"]
    q, kv = (model[heads] * model["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    return [(q, hidden), (kv, hidden), (kv, hidden), (hidden, q), *[(inner, hidden)] * 2, (hidden, inner)]


def weight_count(model: dict[str, int]) -> int:
    return model["num_hidden_layers"] * sum(n * k for n, k in weight_shapes(model))


def _microseconds(operation: str, model: dict[str, int], device: torch.device) -> float:
    works = {shape: Work(QUANTIZERS[operation], shape, device) for shape in {*weight_shapes(model)}}
    for work in works.values():
        admit(operation, work.shape, work.fault())
    start = time.perf_counter()
    for index, shape in enumerate(weight_shapes(model) * model["num_hidden_layers"]):
        works[shape].call(index)
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) * 1e6


def run(record: Record, operations: list[str], model: dict[str, int]) -> None:
    count = weight_count(model)
    for operation in operations:
        pair = {OURS: operation, "rounding": operation.removeprefix("searched_")}
        us = {name: _microseconds(each, model, record.device) for name, each in pair.items()}
        record.add(operation, [count], us, MODEL)
        seconds = f"{us[OURS] / 1e6:.3f} s, where rounding to nearest takes {us['rounding'] / 1e6:.3f} s"
        print(f"{operation}: {count / 1e9:.2f} billion weights in {seconds}", flush=True)
