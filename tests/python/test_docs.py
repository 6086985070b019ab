"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest
import torch

import narrowcast as nc
from manual_commands import AVAILABLE, BINARIES, ROOT, Elsewhere, Here, commands_in
from narrowcast._core import library, tuning_table

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def text_of(path):
    return path.read_text(encoding="utf-8")


def blocks_of(path):
    """Each block's language and code. An indented block holds shell commands."""
    fenced, indented = r"^ *```(\S*)\n(?s:(.*?))^ *```$", r"(?<=\n\n)((?: {4}.*\n)+)"
    for language, code, commands in re.findall(f"{fenced}|{indented}", text_of(path), re.MULTILINE):
        yield "sh" if commands else language, textwrap.dedent(commands or code)


def examples(language):
    def downloads(code):
        return language == "python" and HUB_NAME in code

    return [
        pytest.param(code, id=f"{name}-{index}", marks=[pytest.mark.download] * downloads(code))
        for name, path in PAGES.items()
        for index, code in enumerate(code for kind, code in blocks_of(path) if kind == language)
    ]


def add_small_model(folder, *names):
    """Each name then leads to a model of a few weights, as a folder takes the place of a name on the Hub."""
    from checkpoints import small_model, with_tokenizer

    with_tokenizer(small_model(), folder / "small")
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(folder / "small")


@pytest.mark.parametrize("name", PAGES)
def test_every_block_is_of_a_kind_that_is_checked(name):
    """`text` is for formulas, diagrams and output."""
    assert {kind for kind, _ in blocks_of(PAGES[name])} <= {"python", "sh", "cpp", "cmake", "json", "text"}


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code, request, tmp_path, monkeypatch):
    if request.node.get_closest_marker("download"):
        try:
            request.getfixturevalue("real_model")
        except pytest.skip.Exception:  # a machine with a GPU may have no network
            add_small_model(tmp_path, HUB_NAME)
    monkeypatch.chdir(tmp_path)
    exec(code if torch.cuda.is_available() else code.replace('"cuda"', '"cpu"'), {})


def fill_placeholders(folder):
    from checkpoints import TEXT

    add_small_model(folder, HUB_NAME, "MODEL", "SRC")
    for name in ("FILE", "GPL-3", "Apache-2.0"):
        (folder / name).write_text(TEXT, encoding="utf-8")
    config = json.loads(text_of(folder / "small/config.json"))
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "NAME_config.json").write_text(json.dumps(config), encoding="utf-8")


@pytest.mark.parametrize("code", examples("sh"))
def test_shell_examples_run(code, tmp_path):
    commands = commands_in(code)
    assert [line for line, way in commands if way is None] == [], "add these to manual_commands.py"
    for line, way in commands:
        if isinstance(way, Elsewhere):
            assert way.text in text_of(ROOT / way.file), f"{way.file} no longer runs {line}"

    here = [(line, way) for line, way in commands if isinstance(way, Here)]
    needs = {need for _, way in here for need in way.needs}
    if missing := sorted(need for need in needs if not AVAILABLE[need]):
        pytest.skip(f"needs {' and '.join(missing)}")
    if "transformers" in needs:
        fill_placeholders(tmp_path)
    for name in ("bench", "scripts", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    functions = 'python() { "$PYTHON" "$@"; }; narrowcast() { python -m narrowcast "$@"; }'
    script = "\n".join([functions, *(f"{line} {way.options}" for line, way in here)])
    environment = os.environ | {
        "PYTHON": sys.executable,
        "PATH": f"{BINARIES}:{os.environ['PATH']}",
        "NARROWCAST_TUNING": str(tmp_path / "tuning.json"),
    }
    assert subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment).returncode == 0


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


@pytest.mark.parametrize("code", examples("cpp"))
def test_cpp_examples_are_quoted_from_the_program_that_ci_runs(code):
    assert "\n".join(lines(code)) in "\n".join(lines(text_of(ROOT / "examples/cpp/main.cpp")))


@pytest.mark.parametrize("code", examples("cmake"))
def test_cmake_examples_are_lines_of_that_programs_project(code):
    assert {*lines(code)} <= {*lines(text_of(ROOT / "examples/cpp/CMakeLists.txt"))}


@pytest.mark.parametrize("code", examples("json"))
def test_json_examples_are_tuning_tables(code, tmp_path):
    (tmp_path / "table.json").write_text(code, encoding="utf-8")
    entries = tuning_table.read(tmp_path / "table.json")["entries"]
    assert {library.native.is_plan(entry["plan"]) for entry in entries} == {True}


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
