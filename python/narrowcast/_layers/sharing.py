"""Quantizes once an input that several layers read, as those of q, k and v do."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast._layers.hosts import is_pretrained


class Call:
    """A model's call, and the latest input that was quantized in it. Pickled models name this class.

    Between calls a tensor may change unseen, as when a graph is replayed, so nothing outlasts one.
    """

    def __init__(self) -> None:
        self.is_open = False
        # The input, its state, its quantized form, and the layers that have taken that.
        self.latest: tuple[Tensor, tuple[Any, ...], Any, list[nn.Module]] | None = None

    # The compiler finds shared inputs itself, by `ops.quantize_once`.
    def open(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.is_open = True

    def close(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.is_open, self.latest = False, None


@dataclasses.dataclass(eq=False)
class SharedInput:
    """What the like children of one module have in common. Pickled models name this class."""

    call: Call

    def _state(self, x: Tensor, form: Any) -> tuple[Any, ...]:
        """Another stream may not have the codes yet."""
        device = x.get_device()
        return self, form, x._version, torch._C._cuda_getCurrentRawStream(device) if device >= 0 else 0

    def find(self, layer: nn.Module, x: Tensor, form: Any) -> Any:
        """What a sibling kept for x with an equal `form`, which stands for the scheme."""
        latest = self.call.latest
        # A layer that comes again is in another step, for which a kernel may have filled x unseen.
        if latest is None or latest[0] is not x or layer in latest[3] or latest[1] != self._state(x, form):
            return None
        latest[3].append(layer)
        return latest[2]

    def keep(self, layer: nn.Module, x: Tensor, form: Any, quantized: Any) -> None:
        # An inference tensor does not count its changes.
        if self.call.is_open and not x.is_inference():
            self.call.latest = x, self._state(x, form), quantized, [layer]


def _is_container(module: nn.Module) -> bool:
    """It has no call of its own, or hands each child another input."""
    return type(module).forward in (nn.Module.forward, nn.Sequential.forward)


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    if type(module).forward is not nn.Module.forward:
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def share_inputs(model: nn.Module) -> None:
    """Call it once a model's layers are quantized."""
    call, found = Call(), False
    for parent in (module for module in model.modules() if not _is_container(module)):
        alike: dict[Any, list[Any]] = collections.defaultdict(list)
        for layer in parent.children():
            if getattr(layer, "_can_share_input", False) and layer._shared is None:
                alike[layer.in_features, layer.activations].append(layer)
        for layers in (layers for layers in alike.values() if len(layers) > 1):
            shared, found = SharedInput(call), True
            for layer in layers:
                layer._shared = shared
    # Hooks on every parent would cost the host as much time as sharing saves.
    for module in {*_outermost(model), *filter(is_pretrained, model.modules())} if found else ():
        module.register_forward_pre_hook(call.open)
        module.register_forward_hook(call.close, always_call=True)
