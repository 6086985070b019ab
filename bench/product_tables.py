"""The manual's figures for matmuls and layers of experts. Each function gives the text between two marks."""

from collections.abc import Callable, Iterable

from parts import EXPERTS, INVARIANT, MMA
from results import OURS
from runs import OVER_BEST_PEER, Case, Ratio, Run, joined, lead, mean, peers_in, speed_up, table, time_ratios

from narrowcast._tools import shapes
from narrowcast._tools.bench import cliffs as sweep
from narrowcast._tools.bench.expert_peers import PRODUCTS_ALONE
from narrowcast._tools.bench.operations import EXPERT_LAYERS, PRODUCTS
from narrowcast._tools.shapes import LAYERS, ROWS, TOKENS

_TITLES = {
    "fp8_tensor": "FP8 per tensor",
    "fp8_token": "FP8 per token and channel",
    "int8_token": "int8 per token and channel",
    "fp8_block128": "FP8 in blocks of 128",
    "gated": "FP8 per tensor, gated",
    "weights_int4_group128": "int4 weights",
    "weights_nvfp4": "nvfp4 weights",
    "weights_mxfp4": "mxfp4 weights",
    "weights_int8_token": "int8 weights",
    "weights_fp8_token": "FP8 weights",
    "weights_hif8_token": "HiFloat8 weights",
    "fp8_int4": "FP8 by int4 weights",
    "fp8_mxfp4": "FP8 by mxfp4 weights",
    "fp8_mxfp4_fast": "FP8 by mxfp4 weights, `fast_accum`",
}
_FP8_CUBLAS, _BF16 = speed_up("_scaled_mm", "_scaled_mm and gate"), speed_up("bf16")


def _dense(run: Run, operation: str) -> list[list[Case]]:
    """For each count of tokens, the standard layers."""
    return [run.some(PRODUCTS[operation].name, [(m, *layer) for layer in LAYERS]) for m in ROWS]


def _mixtures(run: Run, operation: str, routing: str = "uniform") -> list[list[Case]]:
    name = EXPERT_LAYERS[operation].name
    return [run.some(name, [(t, *layer) for layer in shapes.EXPERTS.values()], routing) for t in TOKENS]


def _leads(columns: list[list[Case]], ratio: Ratio) -> list[str]:
    return [lead(mean(map(ratio, cases))) for cases in columns]


def _beside_peers(operation: str, columns: list[list[Case]]) -> list[list[str]]:
    """One row, or none if no peer ran."""
    names = peers_in(case for cases in columns for case in cases)
    rival = f"the best of {joined(names)}" if len(names) > 1 else "".join(names)
    return [[_TITLES[operation], rival, *_leads(columns, OVER_BEST_PEER)]] if names else []


def _costs(columns: Iterable[list[Case]], others: Iterable[list[Case]]) -> list[float | None]:
    return [mean(time_ratios(*pair)) for pair in zip(columns, others, strict=True)]


def _captioned(run: Run, heading: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    return f"{table(heading, rows)}\n\n{run.caption()}"


def products(run: Run) -> str:
    rows = [[_TITLES["fp8_token"], "cuBLAS, per tensor", *_leads(_dense(run, "fp8_token"), _FP8_CUBLAS)]]
    four_bits = "weights_int4_group128", "weights_nvfp4", "weights_mxfp4", "fp8_int4", "fp8_mxfp4"
    for name in ("fp8_token", "int8_token", "fp8_block128", *four_bits, "fp8_mxfp4_fast"):
        rows += _beside_peers(name, _dense(run, name))
    int4 = "weights_int4_group128"
    rows.append([_TITLES[int4], "cuBLAS in bf16", *_leads(_dense(run, int4), _BF16)])
    return _captioned(run, ["Speed-up of", "over", "1 token", *ROWS[1:]], rows)


def eight_bits(run: Run) -> str:
    rows = [[_TITLES[name], *_leads(_dense(run, name), _FP8_CUBLAS)] for name in list(_TITLES)[:5]]
    return table(["Speed-up over FP8 cuBLAS", "1 token", *ROWS[1:]], rows)


def _over_bf16(run: Run, operations: Iterable[str]) -> list[list[object]]:
    def of_peer(name: str) -> Callable[[Case], float | None]:
        return lambda case: case["us"]["bf16"] / case["us"][name] if name in case["us"] else None

    rows: list[list[object]] = []
    for operation in operations:
        columns = _dense(run, operation)
        for name in (name for name in columns[-1][0]["us"] if name != "bf16"):
            kernels = ["", *peers_in([{"us": [name]}])] if name != OURS else [_TITLES[operation], OURS]
            rows.append([*kernels, *(mean(map(of_peer(name), cases)) for cases in columns)])
    return rows


def weights(run: Run) -> str:
    heading = ["Speed-up over bf16 cuBLAS", "Kernels", "1 token", *ROWS[1:]]
    return table(heading, _over_bf16(run, list(_TITLES)[5:]))


def epilogues(run: Run) -> str:
    rows = [
        [
            f"a bias and {title}",
            *_costs(_dense(run, f"fp8_tensor_{title.lower()}"), _dense(run, "fp8_tensor")),
        ]
        for title in ("GELU", "SiLU")
    ]
    return table(["Relative time", "1 token", *ROWS[1:]], rows)


def invariance(run: Run) -> str:
    cost = speed_up("batch_invariant")
    rows = [[_TITLES[name], *(mean(map(cost, cases)) for cases in _dense(run, name))] for name in INVARIANT]
    return _captioned(run, ["Relative time", "1 token", *ROWS[1:]], rows)


def cliffs(run: Run) -> str:
    def row(case: sweep.Case) -> list[Case]:
        return run.some("linear", [(m, *case.size) for m in ROWS], case.name)

    ratio = sweep.over_bf16
    rows = [[case.name, *map(ratio, row(case))] for case in sweep.cases([])]
    every = [each for case in sweep.cases() for each in row(case)]
    over, worst = sum(ratio(case) > case["limit"] for case in every), max(map(ratio, every))
    count = f"Of all {len(every)} cases, {over} are over their limit, and the slowest takes {worst:.2f}."
    return f"{_captioned(run, ['Time, where bf16 takes 1', '1 token', *ROWS[1:]], rows)}\n{count}"


def mma(run: Run, library: Run) -> str:
    int4, *_, int8 = MMA
    rows = _over_bf16(run, MMA[:-1])
    # An 8-bit product is timed beside FP8 cuBLAS, so bf16's time comes from another result of its shape.
    columns = [zip(*pair, strict=True) for pair in zip(_dense(run, int4), _dense(run, int8), strict=True)]
    leads = (mean(other["us"]["bf16"] / case["us"][OURS] for other, case in pairs) for pairs in columns)
    rows.append([_TITLES[int8], OURS, *leads])
    rows.append([_TITLES[int4], "narrowcast, with cuBLAS", *_over_bf16(library, [int4])[0][2:]])
    return _captioned(run, ["Speed-up over bf16 cuBLAS", "Kernels", "1 token", *ROWS[1:]], rows)


def _experts(run: Run, operations: Iterable[str]) -> str:
    rows = [row for name in operations for row in _beside_peers(name, _mixtures(run, name))]
    return _captioned(run, ["Speed-up of", "over", "1 token", *TOKENS[1:]], rows)


def experts(run: Run) -> str:
    return _experts(run, EXPERTS)


def mma_experts(run: Run) -> str:
    return _experts(run, ["weights_mxfp4"])


def worst_experts(run: Run) -> str:
    def row(operation: str, ratio: Ratio) -> list[str]:
        return [lead(min(filter(None, map(ratio, each)), default=None)) for each in _mixtures(run, operation)]

    rows = [[_TITLES[name], *row(name, OVER_BEST_PEER)] for name in EXPERTS]
    rows.append(["the same, over Humming's two products alone", *row("fp8_mxfp4", speed_up(PRODUCTS_ALONE))])
    return table(
        ["Speed-up on the worst layer", "1 token", *TOKENS[1:]], (each for each in rows if any(each[1:]))
    )


def expert_times(run: Run) -> str:
    rows = [
        [
            f"`{layer}`, {_TITLES[name]}",
            *(f"{cases[index]['us'][OURS]:.0f}" for cases in _mixtures(run, name)),
        ]
        for index, layer in enumerate(shapes.EXPERTS)
        for name in ("fp8_block128", "weights_int4_group128", "weights_mxfp4", "weights_nvfp4", "fp8_mxfp4")
    ]
    return _captioned(run, ["Microseconds", "1 token", *TOKENS[1:]], rows)


def skew(run: Run) -> str:
    def column(operation: str, tokens: int, routing: str) -> list[Case]:
        layers = [(tokens, *layer) for layer in shapes.EXPERTS.values()]
        return run.some(EXPERT_LAYERS[operation].name, layers, routing)

    def cost(operation: str, tokens: int) -> str:
        ratios = time_ratios(column(operation, tokens, "skewed"), column(operation, tokens, "uniform"))
        return f"{mean(ratios):.2f} ({max(ratios):.2f})"

    rows = [[_TITLES[name], *(cost(name, tokens) for tokens in TOKENS[1:])] for name in EXPERTS]
    return table(["Relative time", f"{TOKENS[1]} tokens", *TOKENS[2:]], rows)
