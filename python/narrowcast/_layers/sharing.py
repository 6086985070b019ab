"""Quantizes once an input that several layers read, as those of q, k and v do."""

import collections
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import Scheme


def _state(x: Tensor) -> tuple[int, int]:
    """It changes when x is written to, and when the work moves to a stream that may not have its codes."""
    return x._version, torch._C._cuda_getCurrentRawStream(x.get_device()) if x.is_cuda else 0


class SharedInput:
    """The latest input that a module's children have quantized, for as long as that module's call lasts.

    Between calls a tensor may change unseen, as when a graph is replayed. Pickled models name this class.
    """

    def __init__(self) -> None:
        self._open = False
        self._latest: tuple[Tensor, tuple[int, int], Quantized] | None = None

    # The compiler finds shared inputs itself, by `ops.quantize_once`.
    def open(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._open = True

    def close(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._open, self._latest = False, None

    def find(self, x: Tensor, of: Scheme) -> Quantized | None:
        if (latest := self._latest) is None or latest[0] is not x or latest[1] != _state(x):
            return None
        return latest[2] if latest[2].scheme is of or latest[2].scheme == of else None

    def keep(self, x: Tensor, q: Quantized) -> None:
        # An inference tensor does not count its changes.
        if self._open and not x.is_inference():
            self._latest = x, _state(x), q


def share_inputs(model: nn.Module) -> None:
    """Call it once a model's layers are quantized."""
    for parent in model.modules():
        alike = collections.defaultdict(list)
        for layer in parent.children():
            if getattr(layer, "_can_share_input", False):
                alike[layer.in_features, layer.activations].append(layer)
        layers: list[Any] = [layer for group in alike.values() if len(group) > 1 for layer in group]
        # A container has no call of its own, or hands each child another input.
        if not layers or type(parent).forward in (nn.Module.forward, nn.Sequential.forward):
            continue
        hooks = (getattr(hook, "__self__", None) for hook in parent._forward_pre_hooks.values())
        if (shared := next((each for each in hooks if isinstance(each, SharedInput)), None)) is None:
            shared = SharedInput()
            parent.register_forward_pre_hook(shared.open)
            parent.register_forward_hook(shared.close, always_call=True)
        for layer in layers:
            layer._shared = shared
