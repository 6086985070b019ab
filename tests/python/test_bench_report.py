"""bench/report.py, on made-up times for just the cases that its parts ask for."""

import importlib
import itertools
import json
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from narrowcast._cli import make_parser
from narrowcast._tools import shapes
from narrowcast._tools.bench import cliffs, expert_peers, paths, product_peers, products, search
from narrowcast._tools.bench.operations import EXPERT_LAYERS, PRODUCTS
from narrowcast._tools.bench.record import Record
from narrowcast._tools.bench.verdict import excusing

pytest.importorskip("matplotlib")
pytest.importorskip("transformers")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("report")


def times(*peers):
    """We take 4 µs, the first peer 6, and each other one longer."""
    return {"narrowcast": 4.0} | {name: 6.0 + index for index, name in enumerate(peers)}


def make_up(record, command):
    what, asked = command[4], make_parser().parse_args(command[3:])
    if what == "quantize":
        for name, shape in itertools.product(asked.ops, itertools.chain(*asked.shapes)):
            record.add(name, shape, times(*asked.peers), floor_us=2.0)
            if asked.device is None:
                record.add(name, shape, times(*asked.peers) | {"narrowcast": 8.0}, "between", floor_us=2.0)
    if what == "linear":
        for name, m, layer in itertools.product(asked.ops, asked.rows, asked.layers):
            peers = [p.name for p in product_peers.PEERS if p.operation == name and m <= p.most_rows]
            others = [*(each for each in peers if each in asked.peers), products.yardstick(name)]
            record.add(
                PRODUCTS[name].name, (m, *layer), times(*others, *["batch_invariant"] * asked.batch_invariant)
            )
    if what == "experts":
        for name, t, layer, routing in itertools.product(
            asked.ops, asked.tokens, asked.layers, asked.routings
        ):
            peers = [each for each in asked.peers if name in expert_peers.PEERS[each].multiples]
            record.add(EXPERT_LAYERS[name].name, (t, *layer), times(*peers), routing)
    for case, m in itertools.product(cliffs.cases(), asked.rows) if what == "cliffs" else ():
        record.add(
            "linear", (m, *case.size), {"narrowcast": 3.0, "bf16": 2.0}, case.name, limit=case.limit(m)
        )
    for case in paths.cases() if what == "paths" else ():
        record.add(case.operation, case.shape, times(), case.variant, floor_us=2.0)


@pytest.fixture
def folder(report, tmp_path):
    (tmp_path / "docs").mkdir()
    marks = "".join(f"<!-- {name} -->\nold\n<!-- end -->\n" for name in report.TABLES)
    (tmp_path / "README.md").write_text(marks, encoding="utf-8")
    records = {name: Record(torch.device("cpu"), tmp_path / f"{name}.json") for name in report.parts(Path())}
    for name, part in report.parts(Path()).items():
        if part.command[1:2] == ["-m"]:
            make_up(records[name], part.command)
    for operation, shape in itertools.product(report.quantizer_tables.QUANTIZERS, shapes.listed("sample")):
        records["dependent"].add(operation, shape, times())
        records["plain"].add(operation, shape, {"narrowcast": 5.0})
    for operation in search.USUAL:
        records["search"].add(operation, [6979321856], {"narrowcast": 2e6, "rounding": 1e5}, "llama3_8b")
    records["host"].add("fp8_token", [1, 8], times("torch.abs"))
    sizes = {"layer": 3e8, "state_dict": 1e8, "cpu": 0}
    records["checkpoint"].add("weights_int4_group128", [48], {"narrowcast": 14e6}, bytes=sizes)
    for count, step in itertools.product((1000, 10000), ("convert", "load")):
        records["loading"].add(
            "weights_int4_group128", [count], {"narrowcast": count * len(step) * 1e2}, step
        )
    records["loading"].add(
        "weights_int4_group128", [8], {}, "peak on cpu", bytes={"peak": 3e8, "model": 2e8, "layer": 1e7}
    )
    for name in ("bfloat16", *report.model_tables.SCHEMES):
        for suffix, loss in (("", 0.5), (", calibrated", 0.25)):
            score = {"bytes": 1e8, "perplexity": 10 + loss, "divergence": loss}
            records["schemes"].add(name + suffix, [1024], {}, score=score)
    for operation, (model, _) in report.model_tables._SERVED.items():
        for case in report.model_tables.CASES.values():
            for batch in case.batches:
                records["models"].add(operation, (batch, case.depth), times("bf16"), case.variant, bytes=0.5)
        for load in shapes.listed("loads"):
            us = times("marlin", "deep_gemm/triton")
            records["serving"].add(operation, load, us, f"{model}, in vLLM", start_seconds=us)
    for record in records.values():
        record.save()
    return tmp_path


def rewritten(report, folder):
    report.rewrite(folder, folder / "docs")
    text = (folder / "README.md").read_text(encoding="utf-8")
    return dict(re.findall(r"<!-- (\w+) -->\n(.*?)\n<!-- end -->", text, re.DOTALL))


def test_the_parts_give_every_table_and_plot(report, folder):
    tables = rewritten(report, folder)
    assert [name for name, text in tables.items() if not text.startswith("|")] == []
    expected = {
        "quantizers": "| FP8 per token | 1.50 | 1.50 | **0.75** | **0.75** |",
        "quantizer_peers": "| int8 per token | 1.50 / **0.75** | 1.75 / **0.88** | 2.00 / 1.00 |",
        "floor": "| FP8 per token | 4.00 | 4.00 | 4.00 | 4.00 | 4.00 | 2.00 |",
        "launches": "| FP8 per token | 1.25 |",
        "products": "| int4 weights | the best of Machete, Humming, Marlin and torch | 1.50 |",
        "weights": "| 1.75 |\n|  | Marlin | 1.17 |",
        "invariance": "| int4 weights | 1.75 |",
        "cliffs": "and the slowest takes 1.50.",
        "experts": "| FP8 by mxfp4 weights | Humming | 1.50 |",
        "serving": "| Llama 3 8B, int4 | 1.50 |",
        "engines": "|  | DeepGEMM, with experts by Triton | 142857 |",
        "models": "| Llama 3 8B, 32 layers, eager, batch 1 | 1.50 | 1.50 | 50% | 50% |",
        "search": "| `nvfp4` | 2.000 | 0.100 |",
        "skew": "| int4 weights | 1.00 (1.00) |",
        "loading": "| 10,000 | 7.0 s | 4.0 s |",
        "schemes": "| `nvfp4` | 100 | 10.50 | 0.500 | 10.25 | 0.250 |",
    }
    assert {name: tables[name] for name, text in expected.items() if text not in tables[name]} == {}
    assert "SGLang" in (folder / "docs/plots/between.svg").read_text(encoding="utf-8")


def test_a_table_waits_for_all_its_results_which_may_come_in_pieces(report, folder, capsys):
    (folder / "serving.json").unlink()
    whole = json.loads((folder / "experts.json").read_text())
    whole["versions"] = {"vllm": "0.36.0+cu130", "sglang": "1.0"}
    (folder / "experts.json").write_text(json.dumps(whole | {"results": whole["results"][1:]}))
    tables = rewritten(report, folder)
    assert {name for name, text in tables.items() if text == "old"} == {
        "serving",
        "engines",
        "experts",
        "worst_experts",
    }
    assert "kept experts, since experts.json lacks experts_fp8_block128/1x128x8" in capsys.readouterr().out
    (folder / "experts.rest.json").write_text(json.dumps(whole | {"results": whole["results"][:1]}))
    assert rewritten(report, folder)["experts"].endswith(", with vLLM 0.36.0.")
    (folder / "experts.rest.json").write_text(json.dumps(whole | {"device": "Another"}))
    with pytest.raises(SystemExit, match="are not of one device"):
        rewritten(report, folder)


@pytest.mark.parametrize("name", ["models", "search", "cpu", "loading", "schemes"])
def test_a_run_that_was_cut_short_takes_no_row_out_of_a_table(report, folder, name):
    whole = json.loads((folder / f"{name}.json").read_text())
    first = [result for result in whole["results"] if result["shape"] == whole["results"][0]["shape"]]
    (folder / f"{name}.json").write_text(json.dumps(whole | {"results": first[: len(whole["results"]) - 1]}))
    assert rewritten(report, folder)[name] == "old"


def test_the_schemes_table_takes_what_its_script_measures(report, folder, monkeypatch):
    from checkpoints import TEXT, small_model, with_tokenizer

    with_tokenizer(small_model(), folder / "small")
    (folder / "text").write_text(TEXT, encoding="utf-8")
    monkeypatch.chdir(folder)
    options = ["--model=small", "--text=text", "--calibration=text", "--json=schemes.json"]
    monkeypatch.setattr(sys, "argv", ["schemes.py", *options])
    importlib.import_module("schemes").main()
    divergences = dict(
        re.findall(r"^\| `?([\w:]+)`? \| \d+ \| \S+ \| (\S+) ", rewritten(report, folder)["schemes"], re.M)
    )
    assert len(divergences) == 12
    assert 0 == float(divergences["bf16"]) < float(divergences["mxfp4"])


def test_a_caption_names_a_peer_that_failed(report, folder):
    whole = json.loads((folder / "products.json").read_text())
    with excusing("humming", "fp8_int4 1x4096x4096", whole["failures"]):
        raise RuntimeError("no kernel")
    (folder / "products.json").write_text(json.dumps(whole))
    assert rewritten(report, folder)["products"].endswith("leave out `humming`, which failed there.")


def test_a_part_that_is_interrupted_has_time_to_save(report, tmp_path, request):
    # A shell's background job ignores interrupts.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    part = report.Part(["sh", "-c", f"kill -INT $PPID; sleep 1; touch {tmp_path}/saved"])
    with pytest.raises(KeyboardInterrupt):
        report.measure("slow", part, tmp_path, 1)
    for _ in range(300):
        time.sleep(0 if (tmp_path / "saved").exists() else 0.1)
    assert (tmp_path / "saved").exists()


def test_a_part_compiles_first_and_a_failure_does_not_stop_the_next(report, tmp_path, monkeypatch):
    def logging(word):
        return ["sh", "-c", f"echo {word} $0 $NARROWCAST_DISABLE >>log"]

    parts = {
        "broken": report.Part([sys.executable, "-c", "raise SystemExit(3)"]),
        "good": report.Part(logging("timed"), [logging("compiled")], {"NARROWCAST_DISABLE": "sm90"}),
        "other": report.Part(logging("unwanted")),
    }
    monkeypatch.setattr(report, "parts", lambda _: parts)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NARROWCAST_DISABLE", raising=False)
    Path("docs").mkdir()
    options = ["--parts", "broken", "good", "--jobs=2", "--results=out", "--docs=docs"]
    monkeypatch.setattr(sys, "argv", ["report.py", *options])
    with pytest.raises(SystemExit, match=r"these parts failed: broken$"):
        report.main()
    assert Path("log").read_text().splitlines() == [
        "compiled --check-only",
        "timed --json=out/good.json sm90",
    ]


def test_every_compiling_run_parses(report):
    commands = [command for part in report.parts(Path()).values() for command in part.compilers]
    assert {make_parser().parse_args([*each[3:], "--check-only"]).check_only for each in commands} == {True}


def test_the_manual_has_a_mark_for_each_table_and_no_other(report):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    marks = {mark for page in pages for mark in re.findall(r"<!-- (\w+) -->", page.read_text("utf-8"))}
    assert marks == {*report.TABLES, "end"}
