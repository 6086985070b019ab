"""Times nc.load on an int4 checkpoint of Qwen3-30B-A3B's shape, and measures the memory of moving it."""

import argparse
import concurrent.futures
import json
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
import transformers
from model import config_of
from torch import Tensor

import narrowcast as nc
from narrowcast._tools.bench.record import OURS, Record

MODEL = "qwen3_30b"
GROUP = 128
MAX_SECONDS = 60.0
WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP, "symmetric": True}
SETTINGS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
    "ignore": ["lm_head", r"re:.*mlp\.gate$"],
}


def packed(name: str, n: int, k: int) -> dict[str, Tensor]:
    return {
        f"{name}.weight_packed": torch.empty(n, k // 16, dtype=torch.int64).random_().view(torch.int32),
        f"{name}.weight_scale": torch.full((n, k // GROUP), 0.003, dtype=torch.bfloat16),
        f"{name}.weight_shape": torch.tensor([n, k]),
    }


def stored(name: str, empty: Tensor) -> dict[str, Tensor]:
    """As llm-compressor stores one of the float model's tensors."""
    module, _, leaf = name.rpartition(".")
    if empty.dim() == 3:
        leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        names = [f"{module}.{index}.{each}" for index in range(len(empty)) for each in leaves]
        n, k = empty.shape[1] // len(leaves), empty.shape[2]
        return {key: part for each in names for key, part in packed(each, n, k).items()}
    if module.endswith("_proj"):
        return packed(module, *empty.shape)
    values = torch.empty(empty.shape, dtype=torch.bfloat16)
    return {name: values.fill_(1) if empty.dim() == 1 else values.uniform_(-0.02, 0.02)}


def write(folder: Path, layers: int) -> None:
    config = config_of(MODEL, layers)
    with torch.device("meta"):
        state = list(transformers.AutoModelForCausalLM.from_config(config).state_dict().items())

    def write_shard(index: int) -> dict[str, str]:
        share = state[index * len(state) // layers : (index + 1) * len(state) // layers]
        tensors = {key: part for each in share for key, part in stored(*each).items()}
        safetensors.torch.save_file(tensors, folder / f"{index}.safetensors", {"format": "pt"})
        return dict.fromkeys(tensors, f"{index}.safetensors")

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        files = {key: name for shard in pool.map(write_shard, range(layers)) for key, name in shard.items()}
    config.update({"quantization_config": SETTINGS, "dtype": "bfloat16"})
    config.save_pretrained(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}), encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=48, help="(default: 48, which takes 17 GB)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    record = Record(torch.device("cuda"), arguments.json)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), arguments.layers)
        start = time.perf_counter()
        model = nc.load(folder, device="cuda")
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    with torch.no_grad():
        assert model(torch.arange(8, device="cuda")[None]).logits.isfinite().all()
    print(f"{record.title}: loaded in {seconds:.1f} s; the limit is {MAX_SECONDS:.0f} s")
    met, layer = seconds < MAX_SECONDS, sum(each.nbytes for each in model.model.layers[0].buffers())
    result = record.add("weights_int4_group128", [arguments.layers], {OURS: seconds * 1e6}, f"{MODEL}, load")
    result["bytes"] = {"layer": layer}
    for step in (model.state_dict, model.cpu):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        spare = torch.cuda.max_memory_allocated() - before
        print(f"{step.__name__}() needs {spare / 1e6:.0f} MB more; a layer takes {layer / 1e6:.0f} MB")
        met &= spare <= layer
        result["bytes"][step.__name__] = spare
    record.save()
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
