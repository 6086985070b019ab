"""The library's tables of formats and activations, and what must follow them."""

import shutil
import subprocess
from pathlib import Path
from typing import get_args

import pytest

from narrowcast._core.activation import FORMULAS, Activation
from narrowcast._core.library import native
from narrowcast._core.scheme import Format

ROOT = Path(__file__).parents[2]


def test_the_names_for_type_checkers_are_the_librarys():
    assert list(get_args(Format)) == list(native.formats)
    assert list(get_args(Activation)) == list(FORMULAS)
    assert {*FORMULAS, "swiglu"} == set(native.activations)


NEW_ACTIVATION = ("activation.hpp", "  identity,\n", "  identity,\n  novel,\n")
ITS_NAME = (
    "activation.hpp",
    "switch (activation) {",
    'switch (activation) { case Activation::novel: return "novel";',
)
USES_ACTIVATIONS = """
#include "narrowcast/kernels/activation.hpp"
void use(narrowcast::Activation a, float (&x)[1]) { narrowcast::kernels::activate(a, {}, x); }
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(
    ("edits", "source", "complaint"),
    [
        ([("scheme.hpp", "{ e4m3,", "{ novel, e4m3,")], '#include "narrowcast/formats/table.hpp"', "novel"),
        ([NEW_ACTIVATION], '#include "narrowcast/activation.hpp"', "novel"),
        ([NEW_ACTIVATION, ITS_NAME], '#include "cpu_ref/activation.hpp"', "novel"),
        ([NEW_ACTIVATION, ITS_NAME], USES_ACTIVATIONS, "novel"),
    ],
    ids=["format", "name", "reference", "kernels"],
)
def test_an_enumerator_without_its_case_does_not_compile(tmp_path, edits, source, complaint):
    flag = "-Werror=switch-enum"
    assert flag in (ROOT / "cmake/targets.cmake").read_text()
    shutil.copytree(ROOT / "include", tmp_path, dirs_exist_ok=True)
    for name, old, new in edits:
        header = tmp_path / "narrowcast" / name
        header.write_text(header.read_text().replace(old, new, 1))
    command = [
        "g++",
        "-std=c++20",
        "-fsyntax-only",
        flag,
        *(f"-I{path}" for path in (tmp_path, ROOT / "src", ROOT)),
    ]
    command += ['-DNC_DEVICE_BACKEND_HEADER="tests/simulator/backend.hpp"', "-xc++", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    errors = [line for line in result.stderr.splitlines() if "error:" in line]
    assert errors
    assert all(complaint in line for line in errors)
