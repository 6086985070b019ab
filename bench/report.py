"""Runs the benchmarks on this GPU, and rewrites the tables and plots of the manual."""

import argparse
import csv
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import results
from matplotlib import rcParams
from matplotlib.figure import Figure

HERE = Path(__file__).parent
FAMILIES = {
    "fp8_token": "FP8 per token",
    "int8_token": "int8 per token",
    "fp8_group128": "FP8 1x128",
    "fp8_static": "FP8 static",
    "fp8_tensor": "FP8 dynamic per tensor",
    "rms_norm_fp8_token": "RMSNorm + FP8 per token",
    "silu_fp8_group128": "SiLU × up + FP8 1x128",  # noqa: RUF001
}
PEERS = {"vllm": "vLLM", "sglang": "SGLang"}
AWKWARD = {"32768x1368": "K = 1368", "16384x3421": "K = 3421", "512x131072": "K = 131072"}
LARGE = "--shapes=16384x4096"
BY_ROW = "--ops=fp8_token,int8_token,fp8_group128"
ROWS = (1, 32, 128, 512, 1024, 4096, 32768)
RUNS = {
    "dependent": [f"--ops={','.join(FAMILIES)}"],
    "plain": [f"--ops={','.join(FAMILIES)}", "--launch=plain"],
    "awkward": [BY_ROW, f"--shapes={','.join(AWKWARD)}"],
    "slice": [BY_ROW, LARGE, "--gap=1536"],
    "fp16": [BY_ROW, LARGE, "--dtype=fp16"],
    "fp32": [BY_ROW, LARGE, "--dtype=fp32"],
}

# Time over the floor, by (M, K).
Ratios = dict[tuple[int, int], float]


def peer_ratios(family: str, peer: str) -> Ratios:
    with (HERE / "data" / "h100_peers_us.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["op"] == family and row[peer]]
    return {(int(row["m"]), int(row["k"])): float(row[peer]) / float(row["floor"]) for row in rows}


def our_ratios(family: str, run: results.Results, floors: results.Results) -> Ratios:
    """On the shapes that the peers have."""
    names = {(m, k): f"{family}/{m}x{k}" for m, k in peer_ratios(family, "vllm")}
    return {shape: run.times[name] / floors.floors[name] for shape, name in names.items()}


def table(heading: Iterable[str], rows: dict[str, list[float | None]]) -> str:
    lines = [list(heading)]
    lines.append(["---"] * len(lines[0]))
    lines += [
        [name, *("" if cell is None else f"{cell:.2f}" for cell in cells)] for name, cells in rows.items()
    ]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def mean(ratios: Ratios) -> float | None:
    return statistics.geometric_mean(ratios.values()) if ratios else None


def quantizer_tables(runs: dict[str, results.Results]) -> dict[str, str]:
    dependent, plain = runs["dependent"], runs["plain"]
    means, times = {}, {}
    ms = (1, 32, 128, 1024, 16384)
    times["floor"] = [dependent.floors.get(f"fp8_token/{m}x4096") for m in ms]
    for family, title in FAMILIES.items():
        ours, peers = our_ratios(family, dependent, dependent), [peer_ratios(family, peer) for peer in PEERS]
        rivals = [*peers, peer_ratios(family, "torch_compile")]  # which has only some of the shapes
        best = {shape: min(peer[shape] for peer in rivals if shape in peer) for shape in ours}
        modes = ours, our_ratios(family, plain, dependent), our_ratios(family, plain, plain)
        means[title] = [*map(mean, (*modes, *peers, best)), max(ours[shape] / best[shape] for shape in ours)]
        times[title] = [dependent.times.get(f"{family}/{m}x4096") for m in ms]
    cases = [(title, "awkward", shape) for shape, title in AWKWARD.items()]
    cases += [
        (title, run, "16384x4096")
        for run, title in (("slice", "a column slice"), ("fp16", "fp16"), ("fp32", "fp32"))
    ]
    by_row = list(FAMILIES)[:3]
    awkward: dict[str, list[float | None]] = {
        title: [runs[run].times[f"{op}/{shape}"] / runs[run].floors[f"{op}/{shape}"] for op in by_row]
        for title, run, shape in cases
    }
    heading = [
        "",
        "narrowcast",
        "plain launch",
        "plain, over a plain floor",
        *PEERS.values(),
        "best peer",
        "worst shape, over the best peer",
    ]
    headline = {
        name: [row[column] for row in means.values()]
        for name, column in (("**narrowcast**", 0), ("vLLM", 3), ("SGLang", 4))
    }
    return {
        "headline": table(["", *means], headline),
        "means": table(heading, means),
        "times": table(["M, at K = 4096", *map(str, ms)], times),
        "awkward": table(["Input", *(FAMILIES[op] for op in by_row)], awkward),
    }


def product_tables(run: results.Results) -> dict[str, str]:
    def ratio(name: str, base: str, *ms: int) -> float | None:
        shapes = [
            key.partition("/")[2] for key in run.times if key.startswith(tuple(f"{name}/{m}x" for m in ms))
        ]
        shapes = [shape for shape in shapes if f"{base}/{shape}" in run.times]
        each = [run.times[f"{name}/{shape}"] / run.times[f"{base}/{shape}"] for shape in shapes]
        return statistics.geometric_mean(each) if each else None

    groups = [*((m,) for m in ROWS), (1, 32, 128), (1024, 4096, 32768)]
    heading = ["M", *map(str, ROWS), "decode", "prefill"]
    pairs = {
        "FP8 per tensor": ("fp8_tensor", "_scaled_mm"),
        "FP8 per token and channel": ("fp8_token", "_scaled_mm"),
        "int8 per token and channel": ("int8_token", "_scaled_mm"),
        "FP8 1x128 by 128x128": ("fp8_block128", "_scaled_mm"),
        "the same, over DeepGEMM": ("fp8_block128", "fp8_block128 by vLLM's DeepGEMM"),
        "gated, to FP8": ("gated", "_scaled_mm and gate"),
        "bias and GELU, over ours without": ("fp8_tensor_gelu", "fp8_tensor"),
        "bias and SiLU, over ours without": ("fp8_tensor_silu", "fp8_tensor"),
    }
    products = {title: [ratio(*pair, *group) for group in groups] for title, pair in pairs.items()}
    names = dict.fromkeys(key.partition("/")[0] for key in run.times if key.startswith("weights_"))
    titles = {name: name.removeprefix("weights_") for name in names} | {
        "fp8_mxfp4": "FP8 by mxfp4",
        "fp8_mxfp4_fast": "the same with `fast_accum`",
        "fp8_int4": "FP8 by int4",
    }
    weights = {
        title: [(over := ratio(name, "bf16", m)) and 1 / over for m in ROWS] for name, title in titles.items()
    }
    return {"products": table(heading, products), "weights": table(heading[:-2], weights)}


def model_table(path: Path) -> str:
    rows: dict[str, list[float | None]] = {}
    variants: list[str] = []
    for title, row in json.loads(path.read_bytes())["models"].items():
        float_ms, variants = row.pop("bf16")["token_ms"], list(row)
        rows[title] = [float_ms, *(float_ms / each["token_ms"] for each in row.values())]
    return table(["", "ms a token in bf16", *(f"speed-up with {each}" for each in variants)], rows)


def plot(family: str, runs: dict[str, results.Results], path: Path) -> None:
    dependent = runs["dependent"]
    series = {
        "narrowcast": our_ratios(family, dependent, dependent),
        "narrowcast, plain launch": our_ratios(family, runs["plain"], dependent),
        **{title: peer_ratios(family, peer) for peer, title in PEERS.items()},
    }
    figure = Figure(figsize=(4.2, 2.8), layout="constrained")
    axes = figure.subplots()
    for (title, ratios), style in zip(series.items(), ("C0o-", "C0--", "C1s-", "C2^-"), strict=True):
        ms = sorted({m for m, k in ratios if k == 4096})
        if ms:
            axes.plot(ms, [ratios[m, 4096] for m in ms], style, label=title, markersize=3)
    axes.set(
        xscale="log",
        xlabel="M, at K = 4096",
        ylabel="time over the floor",
        title=FAMILIES[family],
        ylim=(0.9, None),
    )
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def measure(binary: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, flags in RUNS.items():
        subprocess.run([binary, "--device=0", *flags, f"--benchmark_out={folder / name}.json"], check=True)
    linear = ["bench", "linear", f"--json={folder / 'products.json'}", "--rows", *map(str, ROWS)]
    subprocess.run([sys.executable, "-m", "narrowcast", *linear], check=True)
    subprocess.run([sys.executable, HERE / "model.py", f"--json={folder / 'models.json'}"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=HERE.parent / "build/test/bench/narrowcast-bench")
    parser.add_argument("--results", type=Path, default=HERE.parent / "build/results", metavar="FOLDER")
    parser.add_argument(
        "--reuse", action="store_true", help="read the results that are there, and run nothing"
    )
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs", metavar="FOLDER")
    arguments = parser.parse_args()
    if not arguments.reuse:
        try:
            measure(arguments.binary, arguments.results)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(f"a benchmark did not run: {error}") from None
    runs = {name: results.read(arguments.results / f"{name}.json") for name in (*RUNS, "products")}
    parts = {
        "card": f"Measured on one {runs['dependent'].device}.",
        **quantizer_tables(runs),
        **product_tables(runs["products"]),
        "models": model_table(arguments.results / "models.json"),
    }

    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    pages = arguments.docs / "performance.md", arguments.docs.parent / "README.md"
    for page in filter(Path.exists, pages):
        text = marked.sub(lambda match: f"{match[1]}{parts[match[2]]}\n{match[3]}", page.read_text("utf-8"))
        page.write_text(text, encoding="utf-8")
    (arguments.docs / "plots").mkdir(exist_ok=True)
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "narrowcast"})
    for family in FAMILIES:
        plot(family, runs, arguments.docs / "plots" / f"{family}.svg")
    print(f"Wrote the tables and plots in {arguments.docs}")


if __name__ == "__main__":
    main()
