"""Programs that release 0.1 exported and objects that it pickled still load, and mean the same."""

import pickle
import subprocess
import sys
from pathlib import Path, PurePosixPath

import pytest
import torch
from torch.export.passes import move_to_device_pass

import narrowcast as nc
from helpers import assert_same_bytes, assert_same_quantized

EXPORTED = Path(__file__).parent / "fixtures" / "exported-v1"
PICKLED = Path(__file__).parent / "fixtures" / "pickled-v1"


def assert_same_product(actual, expected):
    """Back ends add in different orders, so an output may round the other way."""
    assert actual.dtype == expected.dtype
    if expected.dtype == torch.int8:
        rtol, atol = 0, 1
    else:
        rtol, atol = torch.finfo(expected.dtype).eps, 2**-7 * expected.float().abs().max().item()
    torch.testing.assert_close(actual.cpu().float(), expected.float(), rtol=rtol, atol=atol)


def assert_same_result(actual, expected):
    (assert_same_quantized if isinstance(expected, nc.Quantized) else assert_same_bytes)(actual, expected)


def run_program(name, device):
    inputs, expected = torch.load(EXPORTED / "calls.pt", weights_only=True)[name]
    program = move_to_device_pass(torch.export.load(EXPORTED / f"{name}.pt2"), device)
    return program.module()(*(each.to(device) for each in inputs)), expected


def test_every_released_operator_takes_its_old_arguments():
    for line in (EXPORTED / "schemas.txt").read_text(encoding="utf-8").splitlines():
        old = torch._C.parse_schema(line)
        operator = getattr(torch.ops.narrowcast, old.name.removeprefix("narrowcast::")).default
        assert operator._schema.is_backward_compatible_with(old), line


def test_exported_quantizers_give_the_same_bytes(device):
    actual, expected = run_program("quantizers", device)
    assert actual.keys() == expected.keys()
    if device.type != "cpu":
        del expected["normalized"]  # Back ends may differ in a norm's last place.
    for name, results in expected.items():
        for pair in zip(
            *(each if name == "normalized" else [each] for each in (actual[name], results)), strict=True
        ):
            assert_same_result(*pair)


def test_exported_products_give_the_same_values(device):
    actual, expected = run_program("products", device)
    assert_same_quantized(actual.pop("unpacked"), expected.pop("unpacked"))
    assert actual.keys() == expected.keys()
    for name, product in expected.items():
        assert_same_product(actual[name], product)


def test_an_exported_model_gives_the_same_values(device):
    assert_same_product(*run_program("model", device))


def test_pickled_schemes_and_weights(device):
    stored = torch.load(PICKLED / "objects.pt", map_location=device, weights_only=True)
    for name, fields in stored["fields"].items():
        assert stored["schemes"][name] == nc.Scheme(**fields)
    for name, values in stored["values"].items():
        assert_same_bytes(nc.dequantize(stored["quantized"][name]), values)
    for name, weight in stored["prepacked"].items():
        assert isinstance(weight, nc.Prepacked)
        assert_same_quantized(weight.unpack(), stored["quantized"][name])


@pytest.mark.parametrize("name", ["block", "static", "reordered", "offset", "mxfp4", "model"])
def test_a_pickled_module_runs_and_can_be_stored_again(device, name):
    module, x, expected = torch.load(PICKLED / "modules.pt", weights_only=False)[name]
    assert_same_product(module(x), expected)
    module.to(device).load_state_dict(module.state_dict())
    for each in (module, pickle.loads(pickle.dumps(module))):
        assert_same_product(each(x.to(device)), expected)
    assert "weights=" in repr(module)


def test_pickles_find_the_public_names():
    stored = pickle.loads((PICKLED / "others.pickle").read_bytes())
    assert stored["public"] == {name: getattr(nc, name) for name in stored["public"]}
    assert stored["tuned"] == nc.Tuned(128, 256, 1, 16, "narrow:16x64:1", 2.0, 3.0)
    layer = nc.ConvertedLayer("up_proj", (8, 64), nc.PRESETS["nvfp4"], 0.125, 1024, 292)
    assert stored["conversion"] == nc.Conversion(PurePosixPath("out"), (layer,), 2048, 1316)
    module, x, expected = stored["layer"]
    assert_same_product(module(x), expected)
    codes, scale = stored["aiter"](torch.tensor([[254.0, -5.0]]))
    assert (codes.tolist(), scale.tolist()) == ([[127, -2]], [[2]])


def test_an_old_pickle_imports_the_package_itself():
    code = "import pickle; print(pickle.loads(b'cnarrowcast._api\\nquantize\\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "quantize\n"


def test_new_pickles_name_no_private_module():
    assert b"narrowcast._" not in pickle.dumps(
        [getattr(nc, name) for name in nc.__all__ if name != "PRESETS"]
    )
