"""Experts as separate layers, for converting a checkpoint that has them one by one."""

from typing import Any

from torch import nn

from narrowcast._checkpoint.expert_keys import ExpertKeys
from narrowcast._layers.mixture import SeparateExperts
from narrowcast._layers.probing import blueprint_of


class Experts(SeparateExperts):
    """Release 0.1 loaded experts as this, and its pickles name it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        gate, names = state.pop("_apply_gate"), state.pop("_names")
        blueprint: Any = blueprint_of(gate.__self__ if hasattr(gate, "__self__") else gate.args[0])
        super().__setstate__(  # type: ignore[no-untyped-call]
            state | {"blueprint": blueprint, "names": dict(zip(blueprint.roles, names, strict=True))}
        )
        self.__class__ = SeparateExperts  # type: ignore[assignment]


def separate_experts(model: nn.Module, keys: ExpertKeys) -> None:
    """Each projection becomes a float layer on the meta device."""
    blueprint, names = keys.blueprint, keys.names()
    # Before any is built, since config.json may ask for a great many.
    if (blueprint.count - 1, names["up"]) not in keys.singles:
        last = f"{keys.name}.{blueprint.count - 1}.{names['up']}"
        raise ValueError(f"config.json needs the expert {last}, which is missing from the checkpoint")
    layers: dict[Any, list[nn.Module]] = {}
    for stack in blueprint.stacks:
        dtype = blueprint.module.get_parameter(stack.name).dtype
        for role in stack.roles:
            n, k = blueprint.shape(role)
            layers[role] = [nn.Linear(k, n, bool(stack.bias), "meta", dtype) for _ in range(blueprint.count)]
    model.set_submodule(keys.name, SeparateExperts(blueprint, names, layers))
    # Some parents initialise the joined weights, which are gone. Only buffers need that step.
    parent: Any = model.get_submodule(keys.name.rpartition(".")[0])
    parent._is_hf_initialized = not parent._non_persistent_buffers_set
