"""The tuning table, the tuner and its command."""

import json
import multiprocessing
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import narrowcast as nc
from helpers import randn
from narrowcast import _cli
from narrowcast._core import tuning_table
from narrowcast._functions import linear
from narrowcast._tools import tune

STORED = Path(__file__).parent / "fixtures" / "tuning-v1.json"


@pytest.fixture
def table(tmp_path):
    yield tmp_path / "tuning.json"
    nc.load_tuning()


def entry(first_m=1, last_m=16, plan="narrow:16x64:2", **changes):
    key = {"device": "Card", "types": "e4m3/1xall e4m3/1xall bf16", "n": 64, "k": 512}
    return {**key, "first_m": first_m, "last_m": last_m, "plan": plan, **changes}


def text_of(*entries, **changes):
    return json.dumps({"format": "narrowcast-tuning", "version": 1, "entries": entries, **changes})


def ranges(path):
    return [(e["first_m"], e["last_m"], e["plan"]) for e in tuning_table.read(path)["entries"]]


@pytest.mark.parametrize(("low", "high"), [(1, 8192), (32, 32768), (5, 5), (17, 100), (1, 2**31 - 1)])
def test_buckets_cover_the_range_once(low, high):
    buckets = tune.buckets(low, high)
    assert [first for first, _ in buckets] == [low, *(last + 1 for _, last in buckets[:-1])]
    assert buckets[-1][1] == high
    assert all(first <= last <= max(2 * first, 32) for first, last in buckets)


def test_a_stored_table_loads(table):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nc.load_tuning(STORED)
    table.write_bytes(STORED.read_bytes())
    tuning_table.merge(table, [entry()])
    assert [e for e in tuning_table.read(table)["entries"] if e != entry()] == json.loads(STORED.read_text())[
        "entries"
    ]


def test_merging_replaces_only_the_new_range(table):
    table.write_text(text_of(entry(1, 100, note="mine"), entry(device="Other"), comment="kept"))
    tuning_table.merge(table, [entry(10, 20, "wide:128x32:2"), entry(90, 200, None)])
    old = "narrow:16x64:2"
    assert ranges(table) == [(1, 9, old), (10, 20, "wide:128x32:2"), (21, 89, old), (1, 16, old)]
    assert tuning_table.read(table)["comment"] == "kept"
    assert tuning_table.read(table)["entries"][0]["note"] == "mine"


def merge_many(path, n):
    for m in range(1, 21):
        tuning_table.merge(path, [entry(m, m, n=n)])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_writers_at_once_lose_nothing(table):
    workers = [
        multiprocessing.get_context("fork").Process(target=merge_many, args=(table, n)) for n in range(4)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert len(ranges(table)) == 80


def test_a_failed_write_leaves_the_table(table, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    table.write_text(text_of(entry()))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        tuning_table.merge(table, [entry(17, 32)])
    assert table.read_text() == text_of(entry())
    assert {path.name for path in table.parent.iterdir()} <= {"tuning.json", "tuning.json.lock"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editors_encoding_reads_the_same(table, encoding):
    table.write_text(STORED.read_text(), encoding=encoding, newline="\r\n")
    assert tuning_table.read(table) == tuning_table.read(STORED)


@pytest.mark.parametrize(
    "text",
    [
        "",
        text_of(entry())[:-9],
        "[" * 100000,
        '{"4096": {"tile": 3}}',
        text_of(version=2),
        text_of(entries=7),
        text_of(entry(n="64")),
        text_of(entry(last_m=2**70)),
        text_of(entry(device="\ud800")),
    ],
    ids=range(9),
)
def test_a_damaged_or_foreign_table_is_named_and_left(table, text):
    table.write_text(text)
    with pytest.warns(nc.TuningWarning, match="tuning.json.*cost model"):
        nc.load_tuning(table)
    with pytest.raises(ValueError, match=r"tuning\.json.*move it away"):
        nc.tune([(64, 128)], table=table)
    assert table.read_text() == text


def test_a_missing_table_and_an_unknown_plan_are_named(table):
    with pytest.warns(nc.TuningWarning, match="there is no tuning table"):
        nc.load_tuning(table)
    table.write_text(text_of(entry(plan="quantum:1")))
    with pytest.warns(nc.TuningWarning, match="quantum:1"):
        nc.load_tuning(table)


class Recorded:
    """Stands in for a GPU's timings."""

    def __init__(self, times, wrong=()):
        self.plans, self._times, self._wrong = list(times), times, wrong

    def is_right(self, plan):
        return plan not in self._wrong

    def times(self, plans, briefly=False):
        return [self._times[plan] for plan in plans]


def test_a_plan_must_be_right_and_win_over_its_whole_range():
    times = {"default": 10, "a": 8, "b": 9, "noise": 9.9}
    assert tune.choose(Recorded(times), []) == ("a", 8, 10)
    assert tune.choose(Recorded(times), [Recorded({"default": 5, "a": 6, "b": 5})]) == ("b", 9, 10)
    with pytest.warns(nc.TuningWarning, match="wrong result"):
        assert tune.choose(Recorded(times, wrong=("a", "b")), []) == (None, 10, 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["4096"], "NxK"),
        (["0x128"], "from 1"),
        (["64x64", "--m-min=9", "--m-max=3"], "m_min"),
        (["64x64", "--experts=0"], "experts is 0"),
    ],
)
def test_the_command_refuses_bad_arguments(table, arguments, message, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(_cli.main(["tune", *arguments, f"--table={table}"]))
    assert message in capsys.readouterr().err
    assert not table.exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_command_says_that_it_needs_a_gpu():
    result = subprocess.run(
        [sys.executable, "-m", "narrowcast", "tune", "64x64"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "needs a GPU" in result.stderr


@pytest.mark.gpu
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--gated", "--out-dtype=e4m3"],
        ["--activations=fp8_group128", "--weights=fp8_block128"],
        ["--activations=fp16", "--weights=nvfp4"],
        ["--experts=8", "--gated", "--activations=fp8_group128", "--weights=fp8_block128"],
        ["--experts=8", "--activations=bf16", "--weights=nvfp4"],
    ],
)
def test_the_command_checks_and_times_every_plan(table, options, capsys):
    assert _cli.main(["tune", "256x1024", "--m-max=40", f"--table={table}", *options]) == 0
    output = capsys.readouterr()
    assert "3/3" in output.err
    assert [line.split()[1] for line in output.out.splitlines()[1:4]] == ["1-16", "17-32", "33-40"]
    assert {e["device"] for e in tuning_table.read(table)["entries"]} <= {torch.cuda.get_device_name()}


@pytest.mark.gpu
def test_products_follow_the_table_and_never_write_it(table):
    a, w = (nc.quantize(randn(rows, 4096, device="cuda"), "fp8_token") for rows in (16, 64))
    out = torch.empty(16, 64, device="cuda")
    device, types, plans = linear.survey(a, [w], out, False)
    untuned = nc.linear(a, w, out=out.clone())
    with tune.forced(plans[-1]):
        slowest = nc.linear(a, w, out=out.clone())
    assert not torch.equal(untuned, slowest)  # they add in different orders
    assert not table.exists()

    table.write_text(text_of(entry(plan=plans[-1], device=device, types=types, k=4096)))
    nc.load_tuning(table)
    assert torch.equal(nc.linear(a, w, out=out), slowest)
    table.write_text(text_of(entry(plan=plans[-1], types=types, k=4096)))
    nc.load_tuning(table)
    with pytest.warns(nc.TuningWarning, match="tuning.json is for Card"):
        assert torch.equal(nc.linear(a, w, out=out), untuned)


@pytest.mark.gpu
def test_a_layer_of_experts_follows_the_tuners_key(table):
    of = nc.scheme("fp8_token")
    trial = tune._Trial(tune._Layer(256, 4096, of, of, True, torch.bfloat16, False, experts=4), 32)
    shapes = (256, 4096), (256, 4096), (4096, 256)
    layer = nc.Experts(
        *(nc.quantize(torch.randn(4, *each, device="cuda"), of) for each in shapes), activations=of
    )
    call = randn(16, 4096, device="cuda"), *nc.route(randn(16, 4, device="cuda"), 2)
    for plan in (trial.plans[0], trial.plans[-1]):
        table.write_text(text_of(entry(32, 32, plan, device=trial.device, types=trial.types, n=256, k=4096)))
        nc.load_tuning(table)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            layer(*call).cpu()
        assert any("general_linear" in each.name for each in profile.events()) == plan.startswith("portable")
