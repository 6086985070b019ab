"""Seeded damage to checkpoints and tuning tables. Each opens or is refused by name, within caps."""

import contextlib
import copy
import json
import math
import random
import re
import resource
import signal
import struct
import warnings
from pathlib import Path

import pytest

import makers
import narrowcast as nc
from checkpoints import small_model

SEEDS, SECONDS, BYTES = 250, 20, 2**30
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    3,
    2**31,
    10**30,
    0.5,
    1e999,
    "",
    "x",
    "re:(",
    "\ud800",
    [],
    [[]],
    [0, -1],
    [2**40] * 2,
    {},
    {"x": 1},
]
_GPTQ = {"bits": 4, "group_size": 32, "sym": False, "desc_act": False}
MADE = {
    "fp8": (
        makers.fp8,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "gptq": (makers.gptq, {"quant_method": "gptq", **_GPTQ}),
    "awq": (
        makers.awq,
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    ),
    "auto-round": (
        makers.gptq,
        {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "extra_config": {}, **_GPTQ},
    ),
    "modelopt": (
        makers.nvfp4,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]},
    ),
}
SAVED = {
    "compressed-tensors": ("int4_group32_zp", None),
    "w8a8": ("int8_token", "int8_token"),
    "native": ("hif8_token", None),
}


class TooSlow(BaseException):
    """No handler of the library's may turn it into a refusal."""


@contextlib.contextmanager
def capped():
    def stop(*_):
        raise TooSlow

    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    limits, handler = resource.getrlimit(resource.RLIMIT_DATA), signal.signal(signal.SIGALRM, stop)
    resource.setrlimit(resource.RLIMIT_DATA, (used + BYTES, limits[1]))
    signal.alarm(SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGALRM, handler)


def places(tree):
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def with_odd_value(document, chooser):
    document = copy.deepcopy(document)
    holder, key = chooser.choice(list(places(document)))
    if chooser.random() < 0.2:
        del holder[key]
    else:
        holder[key] = chooser.choice(ODD_VALUES)
    return document


def with_odd_bytes(data, chooser, reach):
    at = chooser.randrange(reach)
    return chooser.choice(
        [data[:at], data[:at] + chooser.randbytes(2) + data[at + 2 :], data[:at] + data[at + 9 :]]
    )


def damaged_config(data, chooser):
    config = json.loads(data)
    if chooser.random() < 0.1:
        return with_odd_bytes(data, chooser, len(data))
    if chooser.random() < 0.3:
        return json.dumps(with_odd_value(config, chooser)).encode()
    return json.dumps(
        config | {"quantization_config": with_odd_value(config["quantization_config"], chooser)}
    ).encode()


def damaged_shard(data, chooser):
    """Most keep a header that safetensors accepts, so that they reach our readers."""
    end = 8 + struct.unpack("<Q", data[:8])[0]
    if chooser.random() < 0.2:
        return with_odd_bytes(data, chooser, chooser.choice([8, end, len(data)]))
    header = json.loads(data[8:end])
    entry = header[name := chooser.choice([key for key in header if "_proj" in key])]
    shape, twins = (
        entry["shape"],
        [["F32", "I32"], ["BF16", "F16", "I16"], ["U8", "I8", "F8_E4M3", "F8_E5M2", "BOOL"], ["I64", "F64"]],
    )
    match chooser.randrange(4):
        case 0:
            entry["shape"] = chooser.choice([shape[::-1], [1, *shape], [*shape, 1], [math.prod(shape)]])
        case 1:
            entry["dtype"] = chooser.choice(next(each for each in twins if entry["dtype"] in each))
        case 2:
            header[name + "x"] = header.pop(name)
        case 3:
            header = with_odd_value(header, chooser)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[end:]


@pytest.fixture(scope="module", params=[*MADE, *SAVED])
def checkpoint(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("damaged"), small_model(num_hidden_layers=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if request.param in SAVED:
            nc.quantize_model(model, *SAVED[request.param]).save_pretrained(folder)
        else:
            make, settings = MADE[request.param]
            makers.write(folder, model, lambda name: make if "_proj" in name else None, settings)
    assert sum(isinstance(each, nc.Linear) for each in nc.load(folder).modules()) == 7
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "damage"), [("config.json", damaged_config), ("model.safetensors", damaged_shard)]
)
def test_a_damaged_checkpoint(checkpoint, name, damage):
    whole, faults, refused = (checkpoint / name).read_bytes(), {}, 0
    for seed in range(SEEDS):
        (checkpoint / name).write_bytes(damage(whole, random.Random(seed)))
        try:
            with capped():
                nc.load(checkpoint)
        except (Exception, TooSlow) as error:
            refused += 1
            exhausted = re.search("MemoryError|allocate", repr(error) + repr(error.__cause__))
            if not isinstance(error, ValueError) or str(checkpoint) not in str(error) or exhausted:
                faults[seed] = repr(error)
    (checkpoint / name).write_bytes(whole)
    assert faults == {}
    assert refused > SEEDS / 5


def test_a_damaged_tuning_table(tmp_path):
    whole, path, refused = (
        (Path(__file__).parent / "fixtures/tuning-v1.json").read_bytes(),
        tmp_path / "table.json",
        0,
    )
    for seed in range(2000):
        chooser = random.Random(seed)
        odd = json.dumps(with_odd_value(json.loads(whole), chooser)).encode()
        path.write_bytes(data := odd if seed % 2 else with_odd_bytes(whole, chooser, len(whole)))
        with capped(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            nc.load_tuning(path)
        assert all(each.category is nc.TuningWarning and str(path) in str(each.message) for each in caught), (
            seed
        )
        assert path.read_bytes() == data
        refused += bool(caught)
    nc.load_tuning()
    assert refused > 1000
