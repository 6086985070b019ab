"""The command that compares two benchmark files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "bench" / "regressions.py"


def from_binary(device="Card", **times):
    runs = [
        {"name": f"{op}/1x8/iterations:1/manual_time", "run_type": "iteration", "us": us}
        for op, us in times.items()
    ]
    return json.dumps({"context": {"device": device}, "benchmarks": runs})


def from_script(us):
    return json.dumps({"device": "Card", "results": [{"shape": [1, 8, 8], "us": {"gated": us}}]})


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
    ],
    ids=range(8),
)
def test_regressions(tmp_path, old, new, code, message):
    paths = tmp_path / "old.json", tmp_path / "new.json"
    for path, text in zip(paths, (old, new), strict=True):
        path.write_text(text, encoding="utf-8")
    result = subprocess.run([sys.executable, SCRIPT, *paths], capture_output=True, text=True)
    assert result.returncode == code
    assert message in result.stdout + result.stderr
