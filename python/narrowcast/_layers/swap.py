"""Puts a quantized layer in a float one's place, with what was attached to that."""

import copy
import dataclasses
from typing import Any

import torch
from torch import nn

from narrowcast._core.scheme import Scheme
from narrowcast._layers.blueprint import WRAPPING
from narrowcast._layers.choice import Choice, has_usual_forward, own_state
from narrowcast._layers.hosts import adapter_names
from narrowcast._layers.linear import Linear

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def _refuse_merge(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "an adapter cannot be merged into a quantized layer, or unmerged; merge first, and then quantize"
    )


def move_hooks(old: Any, layer: nn.Module) -> None:
    # The tables themselves, so that the hooks' handles still remove them.
    vars(layer).update({name: getattr(old, name) for name in _HOOKS})
    if hasattr(old, "_hf_hook") and not hasattr(layer, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, old._hf_hook)


def swap(parent: nn.Module, child: str, layer: nn.Module) -> None:
    old = parent.get_submodule(child)
    # Hooks and parents may read what was set on the layer.
    for name in vars(old).keys() - WRAPPING:
        if not hasattr(layer, name):
            vars(layer)[name] = vars(old)[name]
    move_hooks(old, layer)
    if adapter_names(parent):
        # peft would add to the codes.
        vars(parent).update(merge=_refuse_merge, unmerge=_refuse_merge)
    parent.add_module(child, layer.train(old.training))


def swap_named(model: nn.Module, name: str, layer: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    swap(model.get_submodule(parent), child, layer)


@dataclasses.dataclass
class FollowStateDict:
    """A parent's hook that makes one child quantized, or not, as the state dict being loaded has it.

    Release 0.1 chose other layers. Pickled models name this class.
    """

    child: str
    weights: Scheme
    activations: Scheme | None
    float_layer: nn.Module | None = None  # with no memory

    def __call__(self, parent: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        layer, name = getattr(parent, self.child, None), prefix + self.child
        if isinstance(layer, Linear):
            if self.float_layer is not None and f"{name}.weight" in state:
                restored = copy.deepcopy(self.float_layer).to_empty(device=layer.weight_codes.device)
                parent.add_module(self.child, restored.to(layer.dtype))
        elif layer is not None and f"{name}.weight_codes" in state:
            quantized = Linear.from_float(layer, self.weights, self.activations)
            # Such a layer's hooks read tensors that the quantized one lacks, and release 0.1 dropped them.
            if "weight" in vars(layer) or own_state(layer):
                parent.add_module(self.child, quantized.train(layer.training))
            else:
                swap(parent, self.child, quantized)


def _without_memory(layer: nn.Module) -> nn.Module:
    empty = copy.copy(layer)
    empty._parameters = {
        name: None if each is None else nn.Parameter(torch.empty_like(each, device="meta"))
        for name, each in layer._parameters.items()
    }
    return empty


def accept_older_state_dicts(
    model: nn.Module, choice: Choice, weights: Scheme, activations: Scheme | None
) -> None:
    subclasses = {
        name: _without_memory(layer)
        for name, layer in choice.quantized.items()
        if not has_usual_forward(layer)
    }
    for name in (*choice.spared, *subclasses):
        parent, _, child = name.rpartition(".")
        hook = FollowStateDict(child, weights, activations, subclasses.get(name))
        model.get_submodule(parent).register_load_state_dict_pre_hook(hook)
