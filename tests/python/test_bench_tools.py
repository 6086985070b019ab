"""The binary and the package share their lists and their JSON, and regressions.py compares such files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from narrowcast._cli import main
from narrowcast._tools import shapes
from narrowcast._tools.bench.operations import EXPERT_LAYERS, PRODUCTS, QUANTIZERS

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "bench" / "regressions.py"
BINARY = Path(os.environ.get("NARROWCAST_BUILD", ROOT / "build/test"), "bench", "narrowcast-bench")
needs_binary = pytest.mark.skipif(not BINARY.exists(), reason="needs narrowcast-bench")


def from_binary(device="Card", **times):
    runs = [
        {"name": f"{op}/1x8/iterations:1/manual_time", "run_type": "iteration", "us": us}
        for op, us in times.items()
    ]
    return json.dumps({"context": {"device": device}, "benchmarks": runs})


def from_script(us):
    """As `bench linear` wrote it in release 0.1."""
    times = {
        "_scaled_mm": 1,
        "gated": us,
        "fp8_block128": 2,
        "fp8_block128 by DeepGEMM": 3,
        "weights_nvfp4": 4,
    }
    return json.dumps({"device": "Card", "results": [{"shape": [1, 8, 8], "us": times}]})


def from_quantize(us):
    """As `bench quantize` wrote it in release 0.1."""
    result = {"operation": "a", "shape": [1, 8], "us": {"narrowcast": us, "eager": 9}, "bytes_differing": {}}
    return json.dumps({"device": "Card", "results": [result], "host_us": {"torch.abs": 9}})


def of_today(shape, variant="", **times):
    results = [
        {"operation": name, "shape": shape, "variant": variant, "us": {"narrowcast": us, "eager": 99}}
        for name, us in times.items()
    ]
    return json.dumps({"device": "Card", "versions": {}, "results": results, "failures": []})


@pytest.mark.parametrize(
    ("old", "new", "code", "message"),
    [
        (from_binary(a=1, b=2), from_binary(a=1.04, b=1), 0, "b: -50.0% over 1 shapes"),
        (from_binary(a=1, b=2), from_binary(a=1.06, b=2), 1, "SLOWER   a/1x8: 1.00 to 1.06"),
        (from_binary(a=1, b=2), from_binary(a=1), 1, "MISSING  b/1x8"),
        (from_script(1), "\ufeff" + from_script(2), 1, "SLOWER   gated_fp8_tensor/1x8x8"),
        (from_binary(a=1), from_binary("Other", a=1), 2, "Card and Other"),
        (from_binary(a=1), from_script(1), 2, "no result in common"),
        (from_binary(a=0), from_binary(a=1), 1, "old.json holds a time"),
        (from_binary(a=1), "[3]", 1, "new.json is not"),
        (
            from_script(1),
            of_today([1, 8, 8], gated_fp8_tensor=1, linear_fp8_block128=2, weights_nvfp4=2),
            0,
            "weights_nvfp4: -50.0%",
        ),
        (from_quantize(2), of_today([1, 8], a=1), 0, "a: -50.0%"),
        (from_binary(a=1), of_today([1, 8], a=2), 1, "SLOWER   a/1x8:"),
        (from_quantize(2), of_today([1, 8], "between", a=1), 2, "no result in common"),
    ],
    ids=range(12),
)
def test_regressions(tmp_path, old, new, code, message):
    paths = tmp_path / "old.json", tmp_path / "new.json"
    for path, text in zip(paths, (old, new), strict=True):
        path.write_text(text, encoding="utf-8")
    result = subprocess.run([sys.executable, SCRIPT, *paths], capture_output=True, text=True)
    assert result.returncode == code
    assert message in result.stdout + result.stderr


def listed_by_binary(*options):
    command = [BINARY, "--device=cpu", "--benchmark_list_tests", *options]
    return [
        line.split("/")[:2]
        for line in subprocess.check_output(command, text=True).splitlines()
        if "/" in line
    ]


@needs_binary
def test_the_binary_has_the_packages_operations_and_shapes():
    assert [name for name, _ in listed_by_binary("--ops=all", "--shapes=1x2")] == list(QUANTIZERS)
    names = [each.name for each in (*PRODUCTS.values(), *EXPERT_LAYERS.values())]
    assert [name for name, _ in listed_by_binary(f"--ops={','.join(names)}")] == names
    standard = [f"{m}x{k}" for m, k in shapes.SHAPES if m <= 1024]
    assert [shape for _, shape in listed_by_binary("--ops=mxfp4")] == standard


@needs_binary
def test_the_binary_and_the_package_write_one_form(tmp_path):
    options = ["--ops=silu_int8_token_zp", "--shapes=2x64", "--device=cpu"]
    subprocess.run([BINARY, *options, "--force=0:0:0", f"--json={tmp_path / 'binary.json'}"], check=True)
    assert main(["bench", "quantize", *options, f"--json={tmp_path / 'package.json'}"]) == 0
    binary, package = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("binary", "package"))
    assert binary.keys() == package.keys()
    (first,), (second,) = binary["results"], package["results"]
    assert first.keys() == second.keys() - {"bytes_differing"}
    assert (first["operation"], first["shape"], first["variant"]) == (second["operation"], [2, 64], "0:0:0")
    assert first["us"].keys() == second["us"].keys()
    refused = subprocess.run([BINARY, *options, f"--json={tmp_path}"], capture_output=True, text=True)
    assert (refused.returncode, "cannot be written" in refused.stderr) == (1, True)
