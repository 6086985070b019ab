"""What released programs and files rely on. A change may add to interface.txt, but never alter a line."""

import argparse
import contextlib
import importlib
import importlib.util
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch

import narrowcast as nc
import narrowcast.compat
from helpers import assert_same_bytes
from narrowcast._cli import make_parser

FIXTURES = Path(__file__).parent / "fixtures"


def parameters(name, function):
    """A line for each, so that a new one at the end changes no old line."""
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = f"argument {position}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}({each.name}{default}): {place}"


def members(name, value):
    yield name
    if inspect.isfunction(value):
        yield from parameters(name, value)
    elif inspect.isclass(value):
        own = [each for each in value.__mro__ if each.__module__.startswith("narrowcast")]
        fields = [name for each in own for name in (*vars(each), *inspect.get_annotations(each))]
        fields += getattr(value, "__members__", ())
        for member in (each for each in dict.fromkeys(fields) if not each.startswith("_")):
            yield from members(f"{name}.{member}", getattr(value, member, None))
        if inspect.isfunction(vars(value).get("__init__")):
            yield from parameters(name, value)


def python_interface():
    for name in nc.__all__:
        yield from members(name, getattr(nc, name))
    yield from (f"PRESETS[{name}] = {scheme}" for name, scheme in nc.PRESETS.items())
    for found in pkgutil.iter_modules(narrowcast.compat.__path__):
        if found.name.startswith("_"):
            continue
        module = importlib.import_module(f"narrowcast.compat.{found.name}")
        for name, value in vars(module).items():
            if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__:
                yield from members(f"compat.{found.name}.{name}", value)


def transformers_interface():
    if importlib.util.find_spec("transformers"):
        module = importlib.import_module("narrowcast.transformers")
        for name in module.__all__:
            yield from members(f"transformers.{name}", getattr(module, name))


def command_line(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield command.prog
                yield from command_line(command)
        elif action.dest != "help":
            flag = f"{parser.prog} {' '.join(action.option_strings) or action.dest}"
            count = "" if action.nargs is None else f", takes {action.nargs}"
            # Other defaults are paths, or lists that may grow.
            default = f", default {action.default}" if isinstance(action.default, str | int) else ""
            yield f"{flag}{count}{default}{', required' * action.required}"
            yield from (f"{flag} = {choice}" for choice in action.choices or ())


def still_parses(line):
    """A flag with too many choices to list checks them in a function, so only parsing tells."""
    command, _, choice = line.partition(" = ")
    if line.startswith("narrowcast ") and choice:
        with contextlib.suppress(SystemExit):
            return bool(make_parser().parse_args([*command.split()[1:], choice]))
    return False


def test_the_public_interface_is_the_pinned_one():
    actual = {*python_interface(), *transformers_interface(), *command_line(make_parser())}
    pinned = set((FIXTURES / "interface.txt").read_text(encoding="utf-8").splitlines())
    if not importlib.util.find_spec("transformers"):
        pinned = {line for line in pinned if not line.startswith("transformers.")}
    lost = sorted(line for line in pinned - actual if not still_parses(line))
    assert lost == [], "these were released, and must keep working"
    assert sorted(actual - pinned) == [], "add these to interface.txt"


STORED_LAYERS = {
    "fp8": ("fp8_block128", "fp8_group128"),
    "int4": (nc.Scheme("int4", (1, 32), "fp16", zero_point=True), None),
    "nvfp4": ("nvfp4", None),
}


def test_a_stored_state_dict_loads_whole(device):
    stored = pytest.importorskip("safetensors.torch").load_file(FIXTURES / "state-v1.safetensors")
    layers = {name: nc.Linear.from_float(torch.nn.Linear(64, 8), *of) for name, of in STORED_LAYERS.items()}
    model = torch.nn.ModuleDict(layers).to(device)
    model.load_state_dict({key: value for key, value in stored.items() if not key.startswith("expected.")})
    for name, layer in layers.items():
        assert_same_bytes(nc.dequantize(layer.weight), stored[f"expected.{name}"])
        assert_same_bytes(layer.bias, stored[f"{name}.bias"])


@pytest.mark.parametrize("name", ["fp8_block128", "int4_group128"])
def test_a_stored_checkpoint_loads_whole(device, name):
    from checkpoints import files, logits, quantized_layers, relative_error

    model = nc.load(FIXTURES / "converted-v1" / name, device=device)
    expected = files.load_file(FIXTURES / "converted-v1" / "expected.safetensors")
    layers = quantized_layers(model)
    assert len(layers) == 7
    for key, layer in layers.items():
        assert_same_bytes(nc.dequantize(layer.weight, torch.bfloat16), expected[f"{name}.{key}"])
    assert relative_error(logits(model), expected[name]) < 0.03
