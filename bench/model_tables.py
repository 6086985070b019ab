"""The manual's figures for whole models. Each function gives the text between two marks."""

from collections.abc import Iterator

from loading import LAYERS, SCHEME
from model import CASES, OPERATIONS
from results import OURS
from runs import PEERS, Case, Missing, Run, lead, speed_up, table
from schemes import SCHEMES, WINDOW

from narrowcast._tools import shapes
from narrowcast._tools.bench.operations import PRODUCTS
from narrowcast._tools.evaluation import can_calibrate

_MODELS = {"llama3_8b": "Llama 3 8B", "qwen3_30b": "Qwen3-30B-A3B"}
_SERVED = {
    "linear_fp8_token": ("llama3_8b", "FP8 per token"),
    "weights_int4_group128": ("llama3_8b", "int4"),
    "linear_fp8_block128": ("qwen3_30b", "FP8 in blocks"),
}
_LOADS = [name.replace("_", " ") for name in shapes.named("loads")]


def _served(run: Run) -> Iterator[tuple[str, list[Case]]]:
    for operation, (model, title) in _SERVED.items():
        yield f"{_MODELS[model]}, {title}", run.some(operation, shapes.listed("loads"), f"{model}, in vLLM")


def serving(run: Run) -> str:
    rows = [
        [title, *(lead(speed_up(*case["us"].keys() - {OURS})(case)) for case in cases)]
        for title, cases in _served(run)
    ]
    heading = ["Speed-up over vLLM's best kernels", *_LOADS]
    return f"{table(heading, rows)}\n\n{run.caption('vllm')}"


def engines(run: Run) -> str:
    def kernels(engine: str) -> str:
        return ", with experts by ".join(
            PEERS[name][0] if name in PEERS else name for name in engine.split("/")
        )

    rows = [
        [
            title if engine == OURS else "",
            kernels(engine),
            *(f"{1e6 / case['us'][engine]:.0f}" for case in cases),
            f"{seconds:.0f}",
        ]
        for title, cases in _served(run)
        for engine, seconds in cases[0]["start_seconds"].items()
    ]
    return table(["Tokens a second", "Kernels", *_LOADS, "seconds to start"], rows)


def models(run: Run) -> str:
    rows = []
    for case in CASES.values():
        for batch in case.batches:
            pair = [run.case(PRODUCTS[name].name, (batch, case.depth), case.variant) for name in OPERATIONS]
            title = f"{_MODELS[case.model]}, {case.depth} layers, {case.way}, batch {batch}"
            sizes = (f"{each['bytes']:.0%}" for each in pair)
            rows.append([title, *(lead(speed_up("bf16")(each)) for each in pair), *sizes])
    heading = ["Speed-up over bf16", "FP8", "int4", "size in FP8", "size in int4"]
    return f"{table(heading, rows)}\n\n{run.caption('transformers')}"


def _megabytes(case: Case) -> dict[str, str]:
    return {name: f"{size / 1e6:.0f} MB" for name, size in case["bytes"].items()}


def checkpoint(run: Run) -> str:
    for key, case in run.cases.items():
        megabytes = _megabytes(case)
        rows = [
            [f"`nc.load` of {key.shape[0]} layers", f"{case['us'][OURS] / 1e6:.1f} s"],
            ["spare GPU memory that `state_dict()` needs", megabytes["state_dict"]],
            ["spare GPU memory that `cpu()` needs", megabytes["cpu"]],
            ["one layer, for comparison", megabytes["layer"]],
        ]
        return f"{table(['Measure', 'Result'], rows)}\n\n{run.caption('transformers')}"
    raise Missing("checkpoint.json is empty")


def loading(run: Run) -> str:
    operation = f"weights_{SCHEME}"
    counts = [key.shape for key in run.cases if key.variant == "convert"]
    if not counts:
        raise Missing("loading.json has no times")
    rows = [
        [
            f"{count[0]:,}",
            *(f"{run.case(operation, count, step)['us'][OURS] / 1e6:.1f} s" for step in ("convert", "load")),
        ]
        for count in counts
    ]
    sizes = _megabytes(run.case(operation, [LAYERS], "peak on cpu"))
    return (
        f"{table(['Tensors in the checkpoint, all small', '`convert` takes', '`load` takes'], rows)}\n\n"
        f"{run.caption('transformers')}\n"
        f"Quantizing while loading peaks at {sizes['peak']}, for a result of {sizes['model']} "
        f"whose largest layer is {sizes['layer']} in bf16."
    )


def schemes(run: Run) -> str:
    def losses(name: str) -> list[str]:
        score = run.case(name, [WINDOW])["score"]
        return [f"{score['perplexity']:.2f}", f"{score['divergence']:.3f}"]

    def row(name: str, title: str, calibrated: bool) -> list[str]:
        size = run.case(name, [WINDOW])["score"]["bytes"]
        return [
            title,
            f"{size / 1e6:.0f}",
            *losses(name),
            *(losses(f"{name}, calibrated") if calibrated else ["", ""]),
        ]

    rows = [
        row("bfloat16", "bf16", False),
        *(row(name, f"`{name}`", can_calibrate(name)) for name in SCHEMES),
    ]
    heading = ["Scheme, as `WEIGHTS` or `WEIGHTS:ACTIVATIONS`", "Size in MB", "Perplexity", "Divergence"]
    heading += ["Perplexity, calibrated", "Divergence, calibrated"]
    return f"{table(heading, rows)}\n\n{run.caption('transformers')}"
