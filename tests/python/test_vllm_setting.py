"""The plug-in's entry point, which needs no vLLM until it is switched on."""

import ast
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

import narrowcast as nc
import narrowcast_vllm

PLUG_IN = sorted(Path(nc.__file__).with_name("_vllm").glob("*.py"))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_installing_registers_it():
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="narrowcast")
    assert entry.load() is narrowcast_vllm.register


@pytest.mark.parametrize("value", ["", "0"])
def test_off_it_imports_nothing(value):
    program = "import os, sys; old = set(sys.modules); import narrowcast_vllm as it; it.register()"
    program += "; print(*set(sys.modules) - old)"
    environment = os.environ | {"NARROWCAST_VLLM": value}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [
        b"narrowcast_vllm"
    ]


def test_a_mistyped_setting_is_refused(monkeypatch):
    monkeypatch.setenv("NARROWCAST_VLLM", "yes")
    with pytest.raises(ValueError, match="NARROWCAST_VLLM is 'yes'; it must be 0, 1 or all"):
        narrowcast_vllm.register()


def test_one_file_imports_vllm_and_none_the_inside_of_narrowcast():
    imports = {(path.name, name) for path in PLUG_IN for name in imports_of(path)}
    assert {file for file, name in imports if name.partition(".")[0] == "vllm"} == {"internals.py"}
    assert {name.split(".")[1] for _, name in imports if name.startswith("narrowcast.")} == {"_vllm"}
