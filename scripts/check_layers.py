"""Checks that each file uses only its own layer and those under it, as docs/architecture.md draws them."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom. Each name is a folder, with all that is inside it and is not named itself.
LAYERS = [
    ["include/narrowcast"],
    ["include/narrowcast/formats"],
    ["include/narrowcast/problem"],
    ["include/narrowcast/device"],
    ["include/narrowcast/kernels"],
    ["include/narrowcast/plan", "src/plan"],
    ["src/cpu_ref"],
    ["src/gpu", "src/cuda", "src/hip"],
    ["src/matmul"],
    ["src/api"],
    ["python"],
    ["support"],
    ["tests", "bench"],
]
RANKS = {Path(folder): rank for rank, folders in enumerate(LAYERS) for folder in folders}
# The reference shares no kernel code, or the two would agree in their mistakes.
REFERENCE_MAY_USE = {
    *(Path("include/narrowcast", folder) for folder in ("", "formats", "problem")),
    Path("src/cpu_ref"),
}
VENDOR_MACRO = re.compile(r"\b__(HIP|CUDA|gfx|GFX)")
FOREIGN_HEADER = re.compile(r"#include <(cuda|hip|torch|Python)")

# Each tuned matmul family, with the words for it. Only its own folders and the list may include its headers.
FAMILIES = {"sm90": re.compile("sm90|hopper", re.IGNORECASE), "mma": re.compile("mma family|mma::")}
FAMILY_LIST = Path("src/matmul/families.cpp")
MAX_FILES_NAMING_A_FAMILY = 8

PACKAGE = Path("python/narrowcast")
# From the bottom. Layers from compat up may also import the whole package, and use its public names.
PYTHON_LAYERS = [
    ["_native", "_pickling", "_core"],
    ["_functions"],
    ["_layers"],
    ["_checkpoint", "transformers"],
    ["compat", "_vllm"],
    ["_tools"],
    ["_cli"],
    ["__init__", "__main__"],
]
PYTHON_RANKS = {name: rank for rank, names in enumerate(PYTHON_LAYERS) for name in names}
MAX_LOOSE_MODULES = 8


def folder_of(path: Path) -> Path:
    return next(parent for parent in path.parents if parent in RANKS)


def cpp_faults(root: Path, path: Path, text: str) -> Iterator[str]:
    folder = folder_of(path)
    for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
        found = [Path(base, name) for base in ("include", "src", ".") if (root / base / name).is_file()]
        if not found:
            yield f"includes {name}, which is not a path from include, src or the root"
        elif RANKS[folder_of(found[0])] > RANKS[folder]:
            yield f"includes {name}, which is in a higher layer"
        elif folder == Path("src/cpu_ref") and folder_of(found[0]) not in REFERENCE_MAY_USE:
            yield f"includes {name}, which is kernel code"
        elif path.parts[0] == "include" and found[0].parts[0] != "include":
            yield f"includes {name}, which is not installed"
        elif (
            FAMILIES.keys() & {*found[0].parts} - {*path.parts} and not is_test(path) and path != FAMILY_LIST
        ):
            yield f"includes {name}, which is a matmul family's own"
    portable_header = path.parts[0] == "include" and folder.name != "device"
    if portable_header and (vendor := VENDOR_MACRO.search(text) or FOREIGN_HEADER.search(text)):
        yield f"has {vendor[0]}, which belongs in the device layer"


def python_faults(path: Path, text: str) -> Iterator[str]:
    own = Path(path.relative_to(PACKAGE).parts[0]).stem
    if own not in PYTHON_RANKS:
        yield "is in no layer"
        return
    imported = re.findall(r"^ *(?:from|import) narrowcast\.(\w+)", text, re.MULTILINE)
    for names in re.findall(r"^ *from narrowcast import (.+)", text, re.MULTILINE):
        imported += re.findall(r"\w+", names)
    for name in imported:
        if PYTHON_RANKS.get(name, 0) > PYTHON_RANKS[own]:
            yield f"imports {name}, which is in a higher layer"
    whole = re.search(r"^ *import narrowcast( as \w+)?$", text, re.MULTILINE)
    if whole and PYTHON_RANKS[own] < PYTHON_RANKS["compat"]:
        yield "imports the whole package, which holds higher layers"


def is_test(path: Path) -> bool:
    return path.parts[0] == "tests"


def faults(root: Path, texts: dict[Path, str]) -> Iterator[str]:
    for path, text in texts.items():
        found = python_faults(path, text) if path.suffix == ".py" else cpp_faults(root, path, text)
        yield from (f"{path} {fault}" for fault in found)
    for family, words in FAMILIES.items():
        outside = (path for path in texts if family not in path.parts and not is_test(path))
        naming = [str(path) for path in outside if words.search(texts[path])]
        if len(naming) > MAX_FILES_NAMING_A_FAMILY:
            yield f"too many files outside its folders name {family}: {', '.join(naming)}"
    if sum(path.parent == PACKAGE for path in texts) > MAX_LOOSE_MODULES:
        yield f"{PACKAGE} has over {MAX_LOOSE_MODULES} modules outside its folders"


def main(root: Path) -> int:
    paths = {path for folder in RANKS for path in (root / folder).rglob("*.[hc]pp")}
    paths |= set((root / PACKAGE).rglob("*.py"))
    texts = {path.relative_to(root): path.read_text(encoding="utf-8") for path in sorted(paths)}
    found = list(faults(root, texts))
    print(*found, f"{len(paths)} files, {len(found)} faults in the order of layers", sep="\n")
    return int(bool(found) or not paths)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]))
