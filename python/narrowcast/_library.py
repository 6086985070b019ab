"""Loads the compiled module, which needs torch's libraries to be loaded first."""

import torch

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 11):
    raise ImportError(f"narrowcast needs torch 2.11 or later, and found {torch.__version__}; upgrade torch")

import narrowcast._native as native

# Two HIP runtimes in one process would not know each other's streams or memory.
if (
    native.backend == "hip"
    and torch.version.hip
    and int(torch.version.hip.split(".")[0]) != native.runtime_major
):
    raise ImportError(
        f"narrowcast was built with ROCm {native.runtime_major}, and torch with {torch.version.hip}; "
        "build narrowcast again with torch's version of ROCm"
    )

__all__ = ["native"]
