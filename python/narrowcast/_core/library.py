"""Loads the compiled module, which needs torch's libraries to be loaded first."""

import warnings

import torch

_REBUILD = "install it again from its source, with pip install --force-reinstall --no-deps --no-cache-dir"

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < (2, 11):
    raise ImportError(f"narrowcast needs torch 2.11 or later, and found {torch.__version__}; upgrade torch")

try:
    import narrowcast._native as native
except ImportError as error:
    raise ImportError(
        f"narrowcast's compiled module does not load with this Python and torch ({error}); {_REBUILD}"
    ) from None

# Two HIP runtimes in one process would not know each other's streams or memory.
if (
    native.backend == "hip"
    and torch.version.hip
    and int(torch.version.hip.split(".")[0]) != native.runtime_major
):
    raise ImportError(
        f"narrowcast was built with ROCm {native.runtime_major}, and torch with {torch.version.hip}; "
        f"select torch's version of ROCm, and {_REBUILD}"
    )


def _torch_backend() -> str:
    return "hip" if torch.version.hip else "cuda" if torch.version.cuda else "none"


def mismatch() -> str | None:
    """Why the GPU tensors of this torch cannot reach this build's kernels."""
    wanted = _torch_backend()
    if wanted == native.backend:
        return None
    if wanted == "none":
        return f"this torch is CPU-only; to use a GPU, install one for {native.backend}"
    return (
        f"torch is for {wanted}, and narrowcast has no {wanted} back end; "
        f"to use a GPU, set NARROWCAST_BACKEND={wanted}, and {_REBUILD}"
    )


# With the other vendor's runtime, the first call would only say that it finds no GPU.
if {_torch_backend(), native.backend} == {"cuda", "hip"}:
    warnings.warn(str(mismatch()), stacklevel=1)

__all__ = ["mismatch", "native"]
