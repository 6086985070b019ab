"""The manual's Python examples run."""

import re
from pathlib import Path

import pytest

import narrowcast as nc

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page",
    [pytest.param("README.md", marks=pytest.mark.gpu), "docs/python.md", "docs/compat.md", "docs/matmul.md"],
)
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def test_every_preset_is_documented():
    text = (ROOT / "docs/numerics.md").read_text(encoding="utf-8")
    assert [name for name in nc.PRESETS if f"`{name}`" not in text] == []
