"""The runs that the manual's figures come from. Each writes one JSON file, which has the part's name."""

import dataclasses
import sys
from collections.abc import Iterable
from pathlib import Path

from narrowcast._tools import shapes
from narrowcast._tools.bench import expert_peers, product_peers, products
from narrowcast._tools.bench.record import sizes

QUANTIZERS = {
    "fp8_token": "FP8 per token",
    "int8_token": "int8 per token",
    "fp8_group128": "FP8 in groups of 128",
    "fp8_static": "FP8, static scale",
    "fp8_tensor": "FP8 per tensor",
    "rms_norm_fp8_token": "RMSNorm, then FP8 per token",
    "silu_fp8_group128": "SiLU gate, then FP8 in groups of 128",
}
ON_CPU = 1024, 4096
INVARIANT = ("fp8_token", "fp8_block128", "weights_int4_group128", "fp8_mxfp4")
EXPERTS = ("fp8_block128", "fp8_token", "weights_int4_group128", "weights_mxfp4", "fp8_mxfp4")
MMA = ("weights_int4_group128", "weights_mxfp4", "weights_nvfp4", "int8_token")

_MMA_ALONE = {"NARROWCAST_DISABLE": "sm90,library"}
# Else glibc may give eager's temporaries back after each call, and page faults make it six times slower.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**31)}

Command = list[str]


@dataclasses.dataclass(frozen=True)
class Part:
    command: Command
    # Peers compile at first use, mostly on one core. These runs fill their caches side by side.
    compilers: list[Command] = dataclasses.field(default_factory=list)
    environment: dict[str, str] = dataclasses.field(default_factory=dict)


def _bench(name: str, **options: Iterable[object]) -> Command:
    words = (str(word) for flag, values in options.items() for word in (f"--{flag}", *values))
    return [sys.executable, "-m", "narrowcast", "bench", name, *words]


def _script(name: str) -> Part:
    return Part([sys.executable, str(Path(__file__).with_name(name))])


def _quantizers() -> Part:
    # Importing vLLM changes Inductor's settings, and so the keys of its cache.
    compilers = [
        _bench("quantize", ops=[operation], shapes=["sample"], peers=peers)
        for peers in (["vllm", "compile"], ["sglang"])
        for operation in QUANTIZERS
    ]
    peers = ["vllm", "sglang", "compile"]
    return Part(_bench("quantize", ops=QUANTIZERS, shapes=["sample"], peers=peers), compilers)


def _products() -> Part:
    compiling = [([name], "humming") for name in product_peers.HUMMING if name != "fp8_mxfp4_fast"]
    compilers = [
        _bench("linear", ops=operations, layers=[sizes(layer)], rows=shapes.ROWS, peers=[peer])
        for operations, peer in (*compiling, (["fp8_block128", "gated"], "vllm_deepgemm"))
        for layer in shapes.LAYERS
    ]
    return Part(_bench("linear", ops=products.USUAL, rows=shapes.ROWS), compilers)


def _experts() -> Part:
    # A driver compiles Marlin's kernels, which serve every layer.
    compilers = [
        _bench("experts", ops=[operation], layers=[layer], routings=["uniform"], peers=[peer])
        for peer in ("marlin", "humming_indexed", "humming_grouped", "deepgemm", "triton")
        for operation in EXPERTS
        if operation in expert_peers.PEERS[peer].multiples
        for layer in list(shapes.EXPERTS)[: 1 if peer == "marlin" else None]
    ]
    return Part(_bench("experts", ops=EXPERTS, routings=["uniform"]), compilers)


def parts(binary: Path) -> dict[str, Part]:
    sample = ",".join(map(sizes, shapes.listed("sample")))
    launches = [str(binary), "--device=0", f"--ops={','.join(QUANTIZERS)}", f"--shapes={sample}"]
    marlin = _bench("experts", ops=["weights_mxfp4"], routings=["uniform"], peers=["marlin"])
    return {
        "quantizers": _quantizers(),
        "floor": Part(_bench("quantize", ops=QUANTIZERS, shapes=["standard"], peers=[])),
        "dependent": Part(launches),
        "plain": Part([*launches, "--launch=plain"]),
        "paths": Part(_bench("paths")),
        "search": Part(_bench("search")),
        "host": Part(_bench("host")),
        "products": _products(),
        "invariance": Part(
            [*_bench("linear", ops=INVARIANT, rows=shapes.ROWS, peers=[]), "--batch-invariant"]
        ),
        "cliffs": Part(_bench("cliffs")),
        "experts": _experts(),
        "routing": Part(_bench("experts", ops=[*EXPERTS, "weights_nvfp4"], peers=[])),
        "mma": Part(_bench("linear", ops=MMA, rows=shapes.ROWS, peers=["marlin"]), environment=_MMA_ALONE),
        "library": Part(
            _bench("linear", ops=MMA[:1], rows=shapes.ROWS, peers=[]),
            environment={"NARROWCAST_DISABLE": "sm90"},
        ),
        "mma_experts": Part(marlin, environment=_MMA_ALONE),
        "models": _script("model.py"),
        "checkpoint": _script("large_checkpoint.py"),
        "serving": _script("serving.py"),
        "loading": _script("loading.py"),
        "schemes": _script("schemes.py"),
        "cpu": Part(
            _bench("quantize", ops=QUANTIZERS, shapes=[sizes(ON_CPU)], peers=["eager"], device=["cpu"]),
            environment=_KEEP_MEMORY,
        ),
    }
