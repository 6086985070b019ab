"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch

import narrowcast as nc
from narrowcast._cli import main, make_parser

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def text_of(path):
    return path.read_text(encoding="utf-8")


def examples(language):
    return [
        pytest.param(code, id=f"{name}-{index}", marks=[pytest.mark.download] * ("HuggingFaceTB" in code))
        for name, path in PAGES.items()
        for index, code in enumerate(re.findall(rf"```{language}\n(.*?)```", text_of(path), re.DOTALL))
    ]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, request, tmp_path, monkeypatch):
    if request.node.get_closest_marker("download"):
        request.getfixturevalue("real_model")
    monkeypatch.chdir(tmp_path)
    exec(code if torch.cuda.is_available() else code.replace('"cuda"', '"cpu"'), {})


@pytest.mark.parametrize("code", examples("sh"))
def test_shell_examples_run(code):
    assert {main(shlex.split(line)[1:]) for line in code.splitlines()} == {0}


def test_the_other_commands_parse():
    lines = [
        line for path in PAGES.values() for line in re.findall("^    narrowcast (.*)", text_of(path), re.M)
    ]
    assert lines
    for line in lines:
        assert make_parser().parse_args(shlex.split(line, comments=True)).run


def test_the_cpp_examples_are_quoted_from_programs_that_ci_runs():
    def lines(text):
        return "\n".join(line.strip() for line in text.strip().splitlines())

    programs = lines("\n".join(map(text_of, ROOT.glob("examples/cpp/*.cpp"))))
    quoted = [lines(each.values[0]) for each in examples("cpp")]
    assert quoted
    assert [code for code in quoted if code not in programs] == []


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text_of(PAGES[name])):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", text_of(path).lower(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", each.replace(" ", "-")) for each in headings]


def test_every_preset_and_public_name_is_documented():
    text = text_of(PAGES["numerics.md"])
    assert [name for name in nc.PRESETS if f"`{name}`" not in text] == []
    text = "".join(map(text_of, PAGES.values()))
    assert [name for name in nc.__all__ if not re.search(rf"`(nc\.)?{name}\b", text)] == []
