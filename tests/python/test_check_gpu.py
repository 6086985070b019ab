"""scripts/check_gpu judges its steps rightly. Small scripts stand in for its tools and the C++ tests."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check_gpu"
PASSES = "echo '[       OK ] Suite.Test/gpu0_sm_90'; echo '[  PASSED  ] 1 test.'"
IS_SKIPPED = "echo 'this GPU does not run sm90'"


@pytest.fixture
def check_gpu(tmp_path):
    def run(tests, *arguments, sanitizer='"${@:7}"', nvidia_smi="echo GPU 0"):
        folder = tmp_path / "gpu/tests"
        folder.mkdir(parents=True)
        (tmp_path / "gpu-racecheck").symlink_to("gpu")
        programs = {"narrowcast-tests": tests, "compute-sanitizer": sanitizer, "nvidia-smi": nvidia_smi}
        for name, code in programs.items():
            (folder / name).write_text(f"#!/usr/bin/env bash\n{code}\n")
            (folder / name).chmod(0o755)
        return subprocess.run(
            [SCRIPT, "--built", "gpu", "--logs", "logs", *arguments],
            cwd=tmp_path,
            # In CI, a heading would show the time, and count as one of CI's own steps.
            env={**os.environ, "CI": "", "STEP_LOG": "", "PATH": f"{folder}:{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )

    return run


@pytest.mark.parametrize(
    ("tests", "step", "verdict"),
    [
        (PASSES, "memcheck/mma", "ok: 1 test"),
        (f"{PASSES}; echo 'RACECHECK SUMMARY: 2'", "racecheck/mma", "FAILED: racecheck warns of hazards"),
        (f"{PASSES}; exit 3", "memcheck/mma", "FAILED: exit status 3"),
        ("echo '[  PASSED  ] 0 tests.'", "memcheck/mma", "FAILED: no test ran on the GPU"),
        ("echo '[       OK ] Suite.Test/cpu'", "cpp/0", "FAILED: no test ran on the GPU"),
        (IS_SKIPPED, "memcheck/sm90", "skipped: this GPU does not run sm90"),
        (IS_SKIPPED, "cpp/0", "FAILED: no test ran on the GPU"),
    ],
)
def test_a_step_passes_only_if_a_test_passed_on_the_gpu(check_gpu, tests, step, verdict):
    result = check_gpu(tests, step)
    assert f" s  {verdict}\n" in result.stdout
    assert result.returncode == verdict.startswith("FAILED")


def test_a_step_that_hangs_is_stopped(check_gpu):
    result = check_gpu(f"{PASSES}; sleep 100", "--timeout", "1", "cpp/0")
    assert "FAILED: out of time" in result.stdout
    assert result.returncode == 1


def test_one_tools_finding_fails_the_run_and_the_other_steps_go_on(check_gpu, tmp_path):
    result = check_gpu(PASSES, "mma", sanitizer='"${@:7}"; [[ $2 != racecheck ]] || exit $4')
    assert "2 steps passed, 0 were skipped and 1 failed: racecheck/mma\n" in result.stdout
    assert result.returncode == 1
    assert len(list(tmp_path.glob("logs/*-mma.log"))) == 3


def test_the_samples_are_those_that_the_cpp_tests_have(check_gpu, tmp_path):
    result = check_gpu(f'echo "$1" >>{tmp_path}/filters; {PASSES}', "memcheck")
    lines = "".join(path.read_text() for path in SCRIPT.parents[1].glob("tests/cpp/*_test.cpp")).splitlines()
    names = [line.split(", ")[1].split(")")[0] for line in lines if ", SampleOf" in line]
    filters = (tmp_path / "filters").read_text().split()
    assert sorted(filters) == sorted(f"--gtest_filter=*.{name}/gpu0*" for name in names)
    assert result.returncode == 0


def test_racecheck_alone_runs_the_build_that_is_made_for_it(check_gpu, tmp_path):
    assert check_gpu(f'echo "$0"; {PASSES}', "sm90-grouped").returncode == 0
    for tool, build in (("racecheck", "gpu-racecheck"), ("memcheck", "gpu"), ("synccheck", "gpu")):
        assert (
            f"/{build}/tests/narrowcast-tests\n" in (tmp_path / f"logs/{tool}-sm90-grouped.log").read_text()
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mem"], "no step is named mem"),
        (["--timeout", "soon"], "whole seconds"),
        (["--timeout"], "needs a value"),
        (["cpp"], "finds no GPU"),
    ],
)
def test_what_cannot_run_is_refused(check_gpu, arguments, message):
    result = check_gpu(PASSES, *arguments, nvidia_smi="exit 9")
    assert message in result.stdout
    assert result.returncode == 2
