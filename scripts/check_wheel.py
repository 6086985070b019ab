"""Checks that a wheel loads wherever torch does: on Python from 3.10, beside its oldest C++ library."""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# As far as torch 2.11's own wheels go.
NEWEST = {"GLIBCXX": (3, 4, 22), "CXXABI": (1, 3, 11)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        module = archive.extract("narrowcast/_native.abi3.so", folder)
        symbols = subprocess.check_output(["nm", "--dynamic", "--demangle", module], text=True)
    faults = [
        f"needs {name} of {library}_{version}"
        for name, library, version in re.findall(r" U (.*)@(GLIBCXX|CXXABI)_([\d.]+)", symbols)
        if tuple(map(int, version.split("."))) > NEWEST[library]
    ]
    if "-cp310-abi3-" not in wheel.name:
        faults.append("is not tagged for every Python from 3.10")
    print(*(f"{wheel.name} {fault}" for fault in faults or ["is portable"]), sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
