"""Leaves a quantized weight with accelerate, whose hooks themselves offload only parameters."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class Offload:
    """A module's entries of the state dict that accelerate keeps, in the host's memory or on a disk."""

    def __init__(self, hook: Any, buffers: Sequence[str]) -> None:
        self._hook = hook
        self._names = {name for name in (*buffers, "bias") if name in hook.weights_map}
        self.home = hook.original_devices[buffers[0]]
        # When it is removed, the hook would put plain codes in the place of prepacked ones.
        hook.original_devices = {
            name: device for name, device in hook.original_devices.items() if name not in buffers
        }

    def fetch(self, name: str) -> Tensor | None:
        """A copy on the device that runs the module."""
        return self._hook.weights_map[name].to(self._hook.execution_device) if name in self._names else None


def offload_of(hook: Any, buffers: Sequence[str]) -> Offload | None:
    """None unless the hook offloads its module, and has the first two buffers: plain codes and scales."""
    for each in getattr(hook, "hooks", [hook]):
        if getattr(each, "offload", False) and all(name in each.weights_map for name in buffers[:2]):
            return Offload(each, buffers)
    return None
