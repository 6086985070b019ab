"""How each command in the manual's shell blocks gets run. A command that is not listed here fails a test."""

import dataclasses
import importlib.util
import os
import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
BINARIES = Path(os.environ.get("NARROWCAST_BUILD", ROOT / "build/test"), "bench")
AVAILABLE = {
    "a GPU": torch.cuda.is_available(),
    "Hopper": torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0),
    "narrowcast-bench": (BINARIES / "narrowcast-bench").exists(),
    **{name: bool(importlib.util.find_spec(name)) for name in ("compressed_tensors", "transformers", "vllm")},
}


@dataclasses.dataclass
class Here:
    """test_docs.py runs it. The options come last, and cut a long run down to seconds."""

    options: str = ""
    needs: tuple[str, ...] = ()


@dataclasses.dataclass
class Elsewhere:
    """It builds, installs or serves, so another check runs it. That file must still hold the text."""

    file: str
    text: str


GPU = ("a GPU",)
FITTING = ("Hopper", "narrowcast-bench")
# The first pattern that matches a whole command counts.
COMMANDS = {
    r"export \w+=\S+": Here(),
    r"narrowcast (info|verify --quick .*)": Here(),
    r"narrowcast (convert|eval) .*": Here(needs=("transformers",)),
    r"narrowcast tune .*": Here("--m-max 16", GPU),
    r"narrowcast bench linear.*": Here("--layers 256x512 --rows 16 --no-peers", GPU),
    r"narrowcast bench experts.*": Here("--layers 4x2x256x256 --tokens 16 --peers", GPU),
    r"narrowcast-bench .*--plans=all.*": Here("--ops=linear_int8_token --shapes=20x144x384", FITTING),
    r"narrowcast-fit-\w+ < \S+": Here(needs=FITTING),
    r"python bench/loading.py": Here("--tensors 0 --layers 2", ("transformers",)),
    r"python bench/serving.py": Here("--cases llama-fp8 --layers 1 --rounds 1", ("Hopper", "vllm")),
    r"python tests/python/architectures.py": Here("llama", ("transformers", "compressed_tensors")),
    r"python tests/python/published.py \S+": Here(needs=("transformers",)),
    r"scripts/demo": Elsewhere(".ci/run", "\nscripts/demo\n"),
    r"scripts/test": Elsewhere(".ci/run", " scripts/test "),
    r"scripts/release": Elsewhere(".ci/run", " scripts/release build/wheel\n"),
    r"scripts/lint": Elsewhere(".ci/run", "\nscripts/lint\n"),
    r"scripts/check_gpu": Elsewhere("scripts/check_gpu", "tests/python/test_docs.py"),
    r"pip install (\.|'\.\[models\]')": Elsewhere("scripts/setup.sh", "pip_install --no-build-isolation"),
    r"cmake -S \. -B (\S+) && cmake --build \1": Elsewhere("scripts/setup.sh", 'cmake -S . -B "$folder"'),
    r"cmake --install \S+ --prefix \S+": Elsewhere("scripts/check_packages", "cmake --install"),
    r"NARROWCAST_VLLM=1 vllm serve \S+": Elsewhere("tests/python/test_vllm_engine.py", '"serve", folder'),
    r"NARROWCAST_VLLM=1 vllm serve \S+ --quantization narrowcast(:\w+){1,2}": Elsewhere(
        "tests/python/test_vllm_layers.py", '{"quantization": f"narrowcast:{choice}"}'
    ),
}


def commands_in(block: str) -> list[tuple[str, Here | Elsewhere | None]]:
    """Each command without its comment, and the way that it is run, or None."""
    lines = (re.sub(r"(^|\s+)#.*", "", line) for line in re.sub(r"\\\n *", "", block).splitlines())
    return [
        (line, next((way for pattern, way in COMMANDS.items() if re.fullmatch(pattern, line)), None))
        for line in lines
        if line
    ]
