"""The manual's figures for the quantizers. Each function gives the text between two marks."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure
from parts import ON_CPU, QUANTIZERS
from results import OURS
from runs import OVER_BEST_PEER, PEERS, Run, lead, mean, over_floor, speed_up, table, time_ratios

import narrowcast as nc
from narrowcast._tools import shapes
from narrowcast._tools.bench import paths
from narrowcast._tools.bench.quantizers import BETWEEN
from narrowcast._tools.bench.record import sizes
from narrowcast._tools.bench.search import MODEL, USUAL, weight_count

_SAMPLE = shapes.listed("sample")
_WAYS = {"": "back to back", BETWEEN: "with a torch kernel between"}
_PLOTS = {"": "back_to_back.svg", BETWEEN: "between.svg"}
_RIVALS = ("vllm", "sglang", "compile")


def quantizers(run: Run) -> str:
    def cells(operation: str, way: str) -> list[str]:
        ratios = [OVER_BEST_PEER(case) for case in run.some(operation, _SAMPLE, way)]
        return [lead(mean(ratios)), lead(min(filter(None, ratios), default=None))]

    heading = [text for way in _WAYS.values() for text in (way, "its worst shape")]
    rows = [[title, *cells(name, ""), *cells(name, BETWEEN)] for name, title in QUANTIZERS.items()]
    return f"{table(['Speed-up over the best peer', *heading], rows)}\n\n{run.caption()}"


def quantizer_peers(run: Run) -> str:
    def cell(operation: str, peer: str) -> str:
        each = (mean(map(speed_up(peer), run.some(operation, _SAMPLE, way))) for way in _WAYS)
        return " / ".join(filter(None, map(lead, each)))

    rows = [[title, *(cell(name, peer) for peer in _RIVALS)] for name, title in QUANTIZERS.items()]
    plots = (
        f"![Each library's time on each shape, {_WAYS[way]}](plots/{name})" for way, name in _PLOTS.items()
    )
    return "\n\n".join([table(["Speed-up over", *(PEERS[peer][0] for peer in _RIVALS)], rows), *plots])


def floor(run: Run) -> str:
    columns = [(m, 4096) for m in (1, 32, 128, 1024, 16384)]
    rows: list[list[object]] = [["the floor", *(case["floor_us"] for case in run.some("fp8_token", columns))]]
    rows[0].append(None)
    for name, title in QUANTIZERS.items():
        times = (case["us"][OURS] for case in run.some(name, columns))
        rows.append([title, *times, mean(map(over_floor, run.some(name, shapes.SHAPES)))])
    heading = ["Rows of 4096 values", *(f"{m}, in µs" for m, _ in columns), "all shapes, in floors"]
    return f"{table(heading, rows)}\n\n{run.caption()}"


def launches(dependent: Run, plain: Run) -> str:
    rows = [
        [title, mean(time_ratios(plain.some(name, _SAMPLE), dependent.some(name, _SAMPLE)))]
        for name, title in QUANTIZERS.items()
    ]
    return f"{table(['', 'speed-up from dependent launch'], rows)}\n\n{plain.caption()}"


def _in_floors(run: Run, operation: str, variant: str = "") -> float:
    return over_floor(run.case(operation, shapes.named("large")["plain"], variant))


def options(run: Run) -> str:
    rows = [
        [
            f"`{case.operation}`",
            sizes(case.shape).replace("x", " \N{MULTIPLICATION SIGN} ")
            + (case.variant and f", {case.variant}"),
            over_floor(run.case(case.operation, case.shape, case.variant)),
        ]
        for case in paths.options()
    ]
    return f"{table(['Operation', 'Input', 'Time, in floors'], rows)}\n\n{run.caption()}"


def awkward(run: Run) -> str:
    rows: list[list[object]] = [
        [f"rows of {shape[1]} values", *(over_floor(run.case(name, shape)) for name in paths.BY_ROW)]
        for shape in shapes.listed("awkward")
    ]
    for variant, title in {"slice": "a slice of wider rows", "fp16": "fp16", "fp32": "fp32"}.items():
        rows.append([title, *(_in_floors(run, name, variant) for name in paths.BY_ROW)])
    return table(["Time, in floors", *(QUANTIZERS[name] for name in paths.BY_ROW)], rows)


def presets(run: Run) -> str:
    rows: list[list[object]] = [
        [
            f"`{name}`",
            _in_floors(run, name),
            _in_floors(run, name, "tiled") if name in paths.TILED else None,
            _in_floors(run, f"dequantize_{name}"),
        ]
        for name in nc.PRESETS
    ]
    rows.append(["`nvfp4`, finding its global scale", _in_floors(run, "nvfp4_dynamic"), None, None])
    return table(["Time, in floors", "quantize", "with scales in `tiled_128x4`", "dequantize"], rows)


def search(run: Run) -> str:
    count = weight_count(shapes.named(MODEL))
    rows = [
        [f"`{operation.removeprefix('searched_').removesuffix('_dynamic')}`"]
        + [f"{run.case(operation, [count], MODEL)['us'][name] / 1e6:.3f}" for name in (OURS, "rounding")]
        for operation in USUAL
    ]
    return f"{table(['Seconds', 'with the search', 'rounding to nearest'], rows)}\n\n{run.caption()}"


def host(run: Run) -> str:
    rows = []
    for key, case in run.cases.items():
        (_, ours), (name, other) = case["us"].items()
        title = f"`{key.operation}`{', as an `nc.Linear`' if name == 'nn.Linear' else ''}"
        rows.append([title, f"{ours:.1f}", f"{other:.1f} for `{name}`"])
    return f"{table(['µs on the host', 'narrowcast', 'torch'], rows)}\n\n{run.caption()}"


def cpu(run: Run) -> str:
    rows = [
        [title, *(f"{run.case(operation, ON_CPU)['us'][name] / 1000:.1f}" for name in (OURS, "eager"))]
        for operation, title in QUANTIZERS.items()
    ]
    return f"{table(['Milliseconds', 'narrowcast', 'eager PyTorch'], rows)}\n\n{run.caption()}"


def plot(run: Run, folder: Path) -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "narrowcast", "font.size": 8})
    titles = {OURS: OURS} | {name: PEERS[name][0].strip("`") for name in _RIVALS}
    for way, name in _PLOTS.items():
        figure = Figure(figsize=(10, 5), layout="constrained")
        *panels, spare = figure.subplots(2, 4).flat
        lines = {}
        for axes, (operation, title) in zip(panels, QUANTIZERS.items(), strict=True):
            cases = run.some(operation, _SAMPLE, way)
            for index, (contender, label) in enumerate(titles.items()):
                if all(contender in case["us"] for case in cases):
                    ratios = [case["us"][contender] / case["floor_us"] for case in cases]
                    style = f"C{index}{'os^v'[index]}-"
                    (lines[label],) = axes.plot([*map(sizes, _SAMPLE)], ratios, style, markersize=3)
            axes.set(title=title, ylabel="time, in floors", ylim=(0.8, None))
            axes.tick_params("x", rotation=90)
            axes.grid(alpha=0.3)
        spare.axis("off")
        spare.legend(lines.values(), lines, loc="center", title=f"{_WAYS[way]};\nlower is better")
        folder.mkdir(exist_ok=True)
        figure.savefig(folder / name, metadata={"Date": None, "Creator": None})
