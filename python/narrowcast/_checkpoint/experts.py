"""Experts as separate layers. transformers joins them into one parameter, which checkpoints do not."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

# Of the gate, up and down projections.
_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Experts(nn.ModuleList):
    """Takes the place of `joined`, with its arguments. It reads the routing on the host."""

    def __init__(self, joined: Any, names: tuple[str, str, str]) -> None:
        count, hidden, inner = joined.down_proj.shape
        sizes = (hidden, inner), (hidden, inner), (inner, hidden)
        options = {"bias": False, "device": "meta", "dtype": joined.down_proj.dtype}
        super().__init__(
            nn.ModuleDict(
                {name: nn.Linear(*size, **options) for name, size in zip(names, sizes, strict=True)}
            )
            for _ in range(count)
        )
        self._names = names
        # A bound method would be pickled by a name that its class lacks.
        self._apply_gate = functools.partial(type(joined)._apply_gate, joined)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = torch.zeros_like(hidden_states)
        for index in top_k_index.unique().tolist():
            gate, up, down = (self[index].get_submodule(name) for name in self._names)
            tokens, ranks = torch.where(top_k_index == index)
            x = hidden_states[tokens]
            y = down(self._apply_gate(torch.cat([gate(x), up(x)], -1))) * top_k_weights[tokens, ranks, None]
            result.index_add_(0, tokens, y.to(result.dtype))
        return result


def separate_experts(model: nn.Module, stored_modules: Collection[str]) -> None:
    """Wherever the checkpoint has them one by one."""
    for name, module in list(model.named_modules()):
        usual = getattr(module, "is_concatenated", True) and not (
            getattr(module, "has_bias", True) or getattr(module, "is_transposed", True)
        )
        if usual and hasattr(module, "gate_up_proj"):
            for names in _NAMES:
                if f"{name}.0.{names[0]}" in stored_modules:
                    # Before any is built, since config.json may ask for millions.
                    if (last := f"{name}.{len(module.down_proj) - 1}.{names[0]}") not in stored_modules:
                        raise ValueError(
                            f"config.json needs the expert {last}, which is missing from the checkpoint"
                        )
                    model.set_submodule(name, Experts(module, names))
                    # Some parents initialise the joined weights, which are gone. Only buffers need that step.
                    parent: Any = model.get_submodule(name.rpartition(".")[0])
                    parent._is_hf_initialized = not parent._non_persistent_buffers_set
