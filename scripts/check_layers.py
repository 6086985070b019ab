"""Checks that each C++ file includes only its own layer and those before it, as in docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Each name is a folder, with all that is inside it and is not named itself.
LAYERS = [
    ["include/narrowcast"],
    ["include/narrowcast/formats"],
    ["include/narrowcast/device"],
    ["include/narrowcast/kernels"],
    ["include/narrowcast/plan", "src/plan"],
    ["src/cpu_ref"],
    ["src/gpu", "src/cuda", "src/hip"],
    ["src/api"],
    ["python"],
    ["support"],
    ["tests", "bench"],
]
RANKS = {Path(folder): rank for rank, folders in enumerate(LAYERS) for folder in folders}
# The reference shares no kernel code, or the two would agree in their mistakes.
REFERENCE_MAY_USE = {Path("include/narrowcast"), Path("include/narrowcast/formats"), Path("src/cpu_ref")}
VENDOR_MACRO = re.compile(r"\b__(HIP|CUDA|gfx|GFX)")
FOREIGN_HEADER = re.compile(r"#include <(cuda|hip|torch|pybind11)")


def folder_of(path: Path) -> Path:
    return next(parent for parent in path.parents if parent in RANKS)


def faults(root: Path, path: Path) -> Iterator[str]:
    folder, text = folder_of(path), (root / path).read_text(encoding="utf-8")
    for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
        found = [Path(base, name) for base in ("include", "src", ".") if (root / base / name).is_file()]
        if not found:
            yield f"includes {name}, which is not a path from include, src or the root"
        elif RANKS[folder_of(found[0])] > RANKS[folder]:
            yield f"includes {name}, which is in a later layer"
        elif folder == Path("src/cpu_ref") and folder_of(found[0]) not in REFERENCE_MAY_USE:
            yield f"includes {name}, which is kernel code"
        elif path.parts[0] == "include" and found[0].parts[0] != "include":
            yield f"includes {name}, which is not installed"
    portable_header = path.parts[0] == "include" and folder.name != "device"
    if portable_header and (vendor := VENDOR_MACRO.search(text) or FOREIGN_HEADER.search(text)):
        yield f"has {vendor[0]}, which belongs in the device layer"


def main(root: Path) -> int:
    paths = {path.relative_to(root) for folder in RANKS for path in (root / folder).rglob("*.[hc]pp")}
    found = [f"{path} {fault}" for path in sorted(paths) for fault in faults(root, path)]
    print(*found, f"{len(paths)} files, {len(found)} faults in the order of layers", sep="\n")
    return int(bool(found) or not paths)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]))
