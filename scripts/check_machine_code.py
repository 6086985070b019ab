"""Checks the compiled kernels of a CUDA or HIP build: vector accesses, native instructions, and no spills.

A slip in any of these leaves every result right and the kernel slow, so no other test would see it.
"""

import argparse
import dataclasses
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from k_loops import MATRIX, k_loops


def enumerators(header: str, name: str) -> list[str]:
    """Kernels' names give these by their numbers."""
    text = (Path(__file__).parents[1] / "include/narrowcast" / header).read_text(encoding="utf-8")
    body = re.findall(rf"enum class {name} : \w+ {{(.*?)}}", text, re.DOTALL)[0]
    return re.findall(r"\w+", re.sub("//.*", "", body))


FORMATS = enumerators("scheme.hpp", "Format")
DTYPES = enumerators("tensor.hpp", "DType")
DECODINGS = enumerators("kernels/matmul/weights/arguments.hpp", "Decoding")
INPUTS = enumerators("kernels/quantize/arguments.hpp", "Input")
LOOPS = enumerators("kernels/matmul/mma/arguments.hpp", "Loop")

# For each target and format, the instructions that encode and decode it.
_PTX_FP8 = {"e4m3": (r"F2FP\.SATFINITE\.E4M3", r"F2FP\.F16\.E4M3")}
_PTX_FP4 = {"e2m1": (r"F2FP\.SATFINITE\.E2M1", r"F2FP\.F16\.E2M1")}
_AMD_FP8 = ("v_cvt_pk_fp8_f32", "v_cvt_pk_f32_fp8")
# A family target, such as sm_120f, is listed without its letter.
_BLACKWELL = ("sm_100", "sm_100a", "sm_103a", "sm_120", "sm_120a", "sm_121a")
NATIVE: dict[str, dict[str, tuple[str, str]]] = {
    "sm_80": {},
    "sm_89": _PTX_FP8,
    "sm_90a": _PTX_FP8,
    **dict.fromkeys(_BLACKWELL, _PTX_FP8 | _PTX_FP4),
    "gfx90a": {},
    "gfx942": {"e4m3fnuz": _AMD_FP8},
    "gfx950": {"e4m3": _AMD_FP8, "e2m1": ("v_cvt_scalef32_pk_fp4_f32", "v_cvt_scalef32_pk_f32_fp4")},
    "gfx1100": {},
    "gfx1201": {"e4m3": _AMD_FP8},
}


class Unit(NamedTuple):
    """A target's matrix instructions, and what the mma family may spend around them."""

    int8: str
    fp8: str | None  # if it is absent, FP8 is widened to fp16
    halves: str
    # The other instructions in a wave's step of K: for int8 sums, scaled sums and weight-only products.
    budgets: tuple[int, int, int]


_MFMA = "v_mfma_i32", r"v_mfma_f32_\w+_[bf][pf]8", r"v_mfma_f32_\w+f16"
_WMMA = "v_wmma_i32", r"v_wmma_f32_\w+_[bf][pf]8", r"v_wmma_f32_\w+f16"
# Widening e4m3 sets the budgets of scaled sums, and on AMD, which has no packed bf16, rounding sets the last.
UNITS = {
    "sm_80": Unit("IMMA", None, "HMMA", (110, 1200, 840)),
    "sm_89": Unit("IMMA", "QMMA", "HMMA", (110, 400, 760)),
    **dict.fromkeys(("sm_90a", *_BLACKWELL[:3]), Unit("IMMA", None, "HMMA", (140, 560, 760))),
    **dict.fromkeys(_BLACKWELL[3:], Unit("IMMA", "QMMA", "HMMA", (140, 400, 760))),
    "gfx90a": Unit(_MFMA[0], None, _MFMA[2], (120, 1060, 850)),
    "gfx942": Unit(*_MFMA, (120, 1060, 850)),
    "gfx950": Unit(*_MFMA, (120, 350, 850)),
    "gfx1100": Unit(_WMMA[0], None, _WMMA[2], (150, 2600, 1800)),
    "gfx1201": Unit(*_WMMA, (130, 440, 1000)),
}

# For each target, the general matmul's instructions for int8, FP8 and 16-bit values.
_CDNA3 = ("v_mfma_i32", r"v_mfma_f32_\w+_fp8_fp8", r"v_mfma_f32_\w+bf16")
GENERAL: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(("sm_80", "sm_89", "sm_90a", *_BLACKWELL), ("IMMA", None, "HMMA")),
    "gfx90a": (_CDNA3[0], None, _CDNA3[2]),
    **dict.fromkeys(("gfx942", "gfx950"), _CDNA3),
    **dict.fromkeys(("gfx1100", "gfx1201"), (None, None, None)),
}

WIDE_LOAD = r"LDG\.E\.128|global_load_(dwordx4|b128)"


@dataclasses.dataclass
class Kernel:
    target: str
    name: str
    code: str
    scratch_bytes: int


def run(*command: str | Path, cwd: Path | None = None, text: str | None = None) -> str:
    return subprocess.run(command, cwd=cwd, input=text, check=True, capture_output=True, text=True).stdout


def sections(text: str, heading: str) -> Iterator[tuple[str, str]]:
    """What `heading` captures, and the text up to the next heading."""
    parts = re.split(heading, text, flags=re.MULTILINE)
    return zip(parts[1::2], parts[2::2], strict=True)


def cuda_kernels(library: Path) -> Iterator[Kernel]:
    listing = run("c++filt", text=run("cuobjdump", "-sass", library))
    for target, code in sections(listing, r"^\s*code for (\w+)$"):
        for name, body in sections(code, r"^\s*Function : (.*)$"):
            yield Kernel(target, name, body, scratch_bytes=4 * len(re.findall(r"\b(?:LDL|STL)\b", body)))


def hip_kernels(library: Path, llvm_suffix: str) -> Iterator[Kernel]:
    objdump = f"llvm-objdump{llvm_suffix}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("ar", "x", library.resolve(), cwd=folder)
        for host_object in folder.glob("*.hip.o"):
            run(objdump, "--offloading", host_object)
        for device_object in folder.glob("*--gfx*"):
            notes = run("c++filt", text=run(f"llvm-readelf{llvm_suffix}", "--notes", device_object))
            scratch = dict(re.findall(r"\.name: +(.*)\n +\.private_segment_fixed_size: (\d+)", notes))
            for kernel, body in sections(
                run("c++filt", text=run(objdump, "-d", device_object)), r"^\w+ <(.*)>:$"
            ):
                # A function that is no kernel was not inlined, and calling it needs a stack.
                yield Kernel(device_object.name.split("--")[-1], kernel, body, int(scratch.get(kernel, 1)))


def matmul_faults(kernel: Kernel) -> Iterator[str]:
    if re.search("sm90_(grouped_)?linear", kernel.name):
        # The assembler waits after each product if it thinks that their registers are misused.
        waits = ["gsb0" in product for product in re.findall(r"GMMA\..*", kernel.code)]
        shape = re.search(r"WeightOnlyShape<\([\w:]+\)(\d+), \([\w:]+\)(\d+)", kernel.name)
        # FP8 by mxfp4 has a second loop, for weights that do not fold, which waits for each by design.
        folds = shape and (DECODINGS[int(shape[1])], DTYPES[int(shape[2])]) == ("e2m1", "e4m3")
        if all(waits) or (not folds and 4 * sum(waits) > len(waits)):
            yield "has no wgmma, or waits for each one"
    elif mma_type := re.search(r"general_linear<\([\w:]+\)(\d)", kernel.name):
        wanted = GENERAL[kernel.target][int(mma_type[1])]
        if wanted and not re.search(wanted, kernel.code):
            yield f"has no {wanted}"


def mma_faults(kernel: Kernel, loop: str, dtype: str) -> Iterator[str]:
    unit = UNITS[kernel.target]
    wanted = unit.int8 if dtype == "int8" else unit.halves
    # gfx942's FP8 instructions mean e4m3fnuz, and no others do.
    if dtype.startswith("e") and (dtype == "e4m3fnuz") == (kernel.target == "gfx942"):
        wanted = unit.fp8 or wanted
    elif dtype == "e4m3fnuz":
        return
    turns = list(k_loops(kernel.code))
    if not turns:
        yield "has no loop with one barrier and matrix instructions"
    budget = unit.budgets[LOOPS.index(loop)]
    for turn in turns:
        if not any(re.search(wanted, each) for each in turn):
            yield f"has no {wanted} in its K loop"
        if (others := sum(not MATRIX.search(each) for each in turn)) > budget:
            yield f"has {others} other instructions in its K loop, and may have {budget}"
    on_amd = kernel.target.startswith("gfx")
    for access in (WIDE_LOAD, r"ds_(read|load)_b128") if on_amd else (r"LDGSTS\S*\.128", "LDSM"):
        if not re.search(access, kernel.code):
            yield f"has no {access}"


def launch_faults(kernel: Kernel) -> Iterator[str]:
    code = kernel.code
    # A second pass may read its values early, past L1, since the first starts it only after its own wait.
    if "quantize_given_amax" in kernel.name:
        code = code.replace("LDG.E.128.STRONG.GPU", "")
    if "partial_maxima" in kernel.name and code.rfind("PREEXIT") < code.rfind("ACQBULK"):
        yield "lets the second pass start before its own wait"
    first = re.search(r"\b(ACQBULK|LDG|STG|LD|ST|LDGSTS|UTMALDG|UTMASTG|UBLKCP)\b", code)
    if first is None or first[1] != "ACQBULK":
        yield "touches global memory before the dependent-launch wait"


def faults(kernel: Kernel) -> Iterator[str]:
    def has(pattern: str) -> bool:
        return re.search(pattern, kernel.code) is not None

    variant = re.search(r"mma::Variant<\([\w:]+\)(\d+), \([\w:]+\)(\d+)", kernel.name)
    if variant and not has(r"\bBAR\.|s_barrier"):
        return  # this target's policy has no such shape
    if kernel.scratch_bytes:
        yield "spills, or uses scratch memory"
    if kernel.target in ("sm_90a", *_BLACKWELL):
        yield from launch_faults(kernel)
    if kernel.target == "gfx950" and has(r"v_pk_fma_f32 .*op_sel:\[0,1,0\]"):
        yield "has a packed FMA of a form that is reported to fail on this chip"

    if variant:
        yield from mma_faults(kernel, LOOPS[int(variant[1])], DTYPES[int(variant[2])])
        return
    if re.search("kernels::(sm90::|general::|prepack_weight|expand_weight|mma::reduce_splits)", kernel.name):
        yield from matmul_faults(kernel)
        return
    if re.search("kernels::(route_tokens|sort_slots|spread_tokens|combine_rows)", kernel.name):
        if re.search(r"combine_rows<\([\w:]+\)[1-9]", kernel.name) and not has(WIDE_LOAD):
            yield "has no 16-byte load"
        return
    recipe = re.search(r"::(\w+)<.*Recipe<\d+, \d+, \([\w:]+\)(\d+), \([\w:]+\)(\d+)", kernel.name)
    if recipe is None:
        yield "has a name that does not show its recipe"
        return
    if recipe[2] == "0":
        return  # a general kernel
    family, format = recipe[1], FORMATS[int(recipe[3])]
    if format == "e4m3fnuz" and format not in NATIVE[kernel.target]:
        # A build that includes gfx942 has these for its other targets too, as bare traps.
        if has("global_load|LDG"):
            yield "is compiled for a target that never runs it"
        return
    if family == "dequantize":
        if not has(r"STG\.E\.128|global_store_(dwordx4|b128)"):
            yield "has no 16-byte store"
    elif f"Input){INPUTS.index('by_fours')}," in kernel.name:
        if not has(r"LDG\.E\.64|global_load_(dwordx2|b64)"):
            yield "has no 8-byte load"
    elif not has(WIDE_LOAD):
        yield "has no 16-byte load"
    native = NATIVE[kernel.target].get(format)
    if native and family != "partial_maxima" and not has(native[family == "dequantize"]):
        yield f"does not use the target's {format} conversion"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="a build's libnarrowcast.a")
    parser.add_argument("targets", nargs="+", choices=NATIVE, help="which it must hold")
    parser.add_argument("--llvm-suffix", default="", help="of the LLVM tools' names, as in --llvm-suffix=-22")
    arguments = parser.parse_args()
    on_amd = arguments.targets[0].startswith("gfx")

    kernels = defaultdict(list)
    for kernel in (
        hip_kernels(arguments.library, arguments.llvm_suffix) if on_amd else cuda_kernels(arguments.library)
    ):
        kernels[kernel.target].append(kernel)
    failed = False
    for target in arguments.targets:
        found = [f"{target}: {kernel.name} {fault}" for kernel in kernels[target] for fault in faults(kernel)]
        print(*found, f"{target}: {len(kernels[target])} kernels, {len(found)} faults", sep="\n")
        failed |= bool(found) or not kernels[target]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
