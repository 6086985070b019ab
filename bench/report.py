"""Runs the benchmarks on this GPU, and rewrites the marked tables and the plots of the manual."""

import argparse
import concurrent.futures
import functools
import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import model_tables
import product_tables
import quantizer_tables
from parts import Command, Part, parts
from runs import Missing, Run

ROOT = Path(__file__).parents[1]
_MARKED = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# A mark in a page has the name of the function that fills it, from the results of these parts.
_SOURCES: dict[Callable[..., str], str] = {
    quantizer_tables.quantizers: "quantizers",
    quantizer_tables.quantizer_peers: "quantizers",
    quantizer_tables.floor: "floor",
    quantizer_tables.launches: "dependent plain",
    quantizer_tables.options: "paths",
    quantizer_tables.awkward: "paths",
    quantizer_tables.presets: "paths",
    quantizer_tables.search: "search",
    quantizer_tables.host: "host",
    quantizer_tables.cpu: "cpu",
    product_tables.products: "products",
    product_tables.eight_bits: "products",
    product_tables.weights: "products",
    product_tables.epilogues: "products",
    product_tables.invariance: "invariance",
    product_tables.cliffs: "cliffs",
    product_tables.mma: "mma library",
    product_tables.mma_experts: "mma_experts",
    product_tables.experts: "experts",
    product_tables.worst_experts: "experts",
    product_tables.expert_times: "routing",
    product_tables.skew: "routing",
    model_tables.serving: "serving",
    model_tables.engines: "serving",
    model_tables.models: "models",
    model_tables.checkpoint: "checkpoint",
    model_tables.loading: "loading",
    model_tables.schemes: "schemes",
}
TABLES = {make.__name__: (make, names.split()) for make, names in _SOURCES.items()}


def _compile(command: Command) -> None:
    """A failure here shows again in the timed run, which reports it."""
    subprocess.run([*command, "--check-only"], capture_output=True, check=False)


def measure(name: str, part: Part, folder: Path, jobs: int) -> bool:
    start = time.monotonic()
    print(f"\n== {name}", flush=True)
    if jobs > 1 and part.compilers:
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            list(pool.map(_compile, part.compilers))
        print(f"The peers compiled for {time.monotonic() - start:.0f} s", flush=True)
    command = [*part.command, f"--json={folder / name}.json"]
    environment = os.environ | {"NARROWCAST_DISABLE": ""} | part.environment
    try:
        # On an interrupt, subprocess.run would kill the part before it has saved its results.
        if status := subprocess.Popen(command, env=environment).wait():
            raise subprocess.CalledProcessError(status, command)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"== {name} failed: {error}", flush=True)
        return False
    for piece in folder.glob(f"{name}.*.json"):
        piece.unlink()  # it is of an older run, and would override this one
    print(f"== {name} took {time.monotonic() - start:.0f} s", flush=True)
    return True


def rewrite(folder: Path, docs: Path) -> None:
    """A table whose results are absent or incomplete stays as it is."""
    run = functools.cache(functools.partial(Run, folder))

    def filled(page: Path, match: re.Match[str]) -> str:
        if match[2] not in TABLES:
            raise SystemExit(f"{page} has the mark {match[2]}, which is none of {', '.join(TABLES)}")
        make, names = TABLES[match[2]]
        try:
            text = make(*map(run, names))
        except Missing as reason:
            print(f"{page.name}: kept {match[2]}, since {reason}")
            return match[0]
        print(f"{page.name}: wrote {match[2]}")
        return f"{match[1]}{text}\n{match[3]}"

    for page in (*docs.parent.glob("README.md"), *sorted(docs.glob("*.md"))):
        page.write_text(_MARKED.sub(functools.partial(filled, page), page.read_text("utf-8")), "utf-8")
    try:
        quantizer_tables.plot(run("quantizers"), docs / "plots")
    except Missing as reason:
        print(f"kept the plots, since {reason}")


def main() -> None:
    names = list(parts(Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=names, default=names, metavar="PART", help=f"of {', '.join(names)}")
    add(
        "--jobs",
        type=int,
        default=min(os.cpu_count() or 1, 16),
        help="that compile the peers' kernels at once",
    )
    add("--binary", type=Path, default=ROOT / "build/test/bench/narrowcast-bench")
    add("--results", type=Path, default=ROOT / "build/results", metavar="FOLDER")
    add("--reuse", action="store_true", help="read the results that are there, and run nothing")
    add("--docs", type=Path, default=ROOT / "docs", metavar="FOLDER")
    arguments = parser.parse_args()
    for folder in (arguments.docs, *[arguments.results] * arguments.reuse):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    arguments.results.mkdir(parents=True, exist_ok=True)
    every = parts(arguments.binary)
    chosen = [] if arguments.reuse else arguments.parts
    failed = [name for name in chosen if not measure(name, every[name], arguments.results, arguments.jobs)]
    rewrite(arguments.results, arguments.docs)
    if failed:
        raise SystemExit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
