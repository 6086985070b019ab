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

# Kernels' names give a format by its number in the C++ enumeration.
_SCHEME_HEADER = (Path(__file__).parents[1] / "include/narrowcast/scheme.hpp").read_text(encoding="utf-8")
FORMATS = re.findall(r"\w+", re.findall(r"enum class Format : \w+ {(.*)}", _SCHEME_HEADER)[0])

# For each target and format, the instructions that encode and decode it.
_PTX_FP8 = {"e4m3": (r"F2FP\.SATFINITE\.E4M3", r"F2FP\.F16\.E4M3")}
_PTX_FP4 = {"e2m1": (r"F2FP\.SATFINITE\.E2M1", r"F2FP\.F16\.E2M1")}
_AMD_FP8 = ("v_cvt_pk_fp8_f32", "v_cvt_pk_f32_fp8")
NATIVE: dict[str, dict[str, tuple[str, str]]] = {
    "sm_80": {},
    "sm_89": _PTX_FP8,
    "sm_90a": _PTX_FP8,
    "sm_100a": _PTX_FP8 | _PTX_FP4,
    "sm_120a": _PTX_FP8 | _PTX_FP4,
    "gfx90a": {},
    "gfx942": {"e4m3fnuz": _AMD_FP8},
    "gfx950": {"e4m3": _AMD_FP8, "e2m1": ("v_cvt_scalef32_pk_fp4_f32", "v_cvt_scalef32_pk_f32_fp4")},
    "gfx1201": {"e4m3": _AMD_FP8},
}


# For each target, the general matmul's instructions for int8, FP8 and 16-bit values.
_CDNA3 = ("v_mfma_i32", r"v_mfma_f32_\w+_fp8_fp8", r"v_mfma_f32_\w+bf16")
MATRIX: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(("sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"), ("IMMA", None, "HMMA")),
    "gfx90a": ("v_mfma_i32", None, r"v_mfma_f32_\w+bf16"),
    "gfx942": _CDNA3,
    "gfx950": _CDNA3,
    "gfx1201": (None, None, None),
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
        products = re.findall(r"GMMA\..*", kernel.code)
        if not products or 4 * sum("gsb0" in product for product in products) > len(products):
            yield "has no wgmma, or waits for each one"
    elif mma_type := re.search(r"general_linear<\([\w:]+\)(\d)", kernel.name):
        wanted = MATRIX[kernel.target][int(mma_type[1])]
        if wanted and not re.search(wanted, kernel.code):
            yield f"has no {wanted}"


def faults(kernel: Kernel) -> Iterator[str]:
    def has(pattern: str) -> bool:
        return re.search(pattern, kernel.code) is not None

    if kernel.scratch_bytes:
        yield "spills, or uses scratch memory"
    if kernel.target in ("sm_90a", "sm_100a", "sm_120a"):
        first = re.search(r"\b(ACQBULK|LDG|STG|LD|ST|LDGSTS|UTMALDG|UTMASTG|UBLKCP)\b", kernel.code)
        if first is None or first[1] != "ACQBULK":
            yield "touches global memory before the dependent-launch wait"
    if kernel.target == "gfx950" and has(r"v_pk_fma_f32 .*op_sel:\[0,1,0\]"):
        yield "has a packed FMA of a form that is reported to fail on this chip"

    if re.search("kernels::(sm90::|general::|prepack_weight)", kernel.name):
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
