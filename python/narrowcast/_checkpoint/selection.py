"""Which of a float checkpoint's matrices a conversion quantizes, and the names that they get."""

import dataclasses
from collections.abc import Iterable

from torch import Tensor

from narrowcast._checkpoint.placement import Placement
from narrowcast._checkpoint.source import owner
from narrowcast._layers.blueprint import Blueprint, Stack, projection_names
from narrowcast._layers.choice import HEAD, as_patterns, choose, linear_layers
from narrowcast._layers.hosts import is_conv1d
from narrowcast._layers.linear import float_weight


@dataclasses.dataclass(frozen=True)
class Matrix:
    name: str  # of its layer, in the model
    shape: tuple[int, int]
    source: str  # the stored tensor for which `Selection.floats` gives it
    module: str  # its layer, or the experts that it was cut from
    conv1d: bool = False


class Selection:
    """Experts that are stored in stacks get a layer for each projection, which is what engines read.

    With `whole_stacks`, only they are taken, each stack as one matrix.
    """

    def __init__(self, placement: Placement, skip: str | Iterable[str], *, whole_stacks: bool) -> None:
        self._placement, self._whole_stacks, model = placement, whole_stacks, placement.model
        placement.float_keys()  # refuses what is missing or misshapen
        self._makers = {name: each for each in placement.reshapings.values() for name in each.targets}
        keys = {name: placement.stored_key(f"{name}.weight") for name in linear_layers(model)}
        stored_names = {name: owner(key) for name, key in keys.items() if key is not None}
        stored_names |= {name: self._stored_module(name, each) for name, each in placement.blueprints.items()}
        self.choice = choose(model, (*as_patterns(skip), HEAD), stored_names)
        # By their layers' names in the result.
        self.matrices: dict[str, Matrix] = {}
        self._stacks: dict[str, tuple[str, Blueprint, str]] = {}
        for name, layer in {} if whole_stacks else self.choice.quantized.items():
            if (source := self._source_of(f"{name}.weight")) is not None:
                n, k = float_weight(layer).shape
                self.matrices[stored_names.get(name, name)] = Matrix(
                    name, (n, k), source, name, is_conv1d(layer)
                )
        for name, blueprint in self.choice.experts.items():
            for stack in blueprint.stacks:
                self._add_stack(name, stored_names[name], blueprint, stack)
        self.keep(self.matrices)

    def _source_of(self, parameter: str) -> str | None:
        if (maker := self._makers.get(parameter)) is not None:
            return next(iter(maker.patterns))
        return self._placement.stored_key(parameter)

    def _stored_module(self, name: str, blueprint: Blueprint) -> str:
        leaf = f".{blueprint.stacks[-1].name}"
        key = self._source_of(name + leaf) or ""
        return key.removesuffix(leaf) if key.endswith(name.rpartition(".")[2] + leaf) else name

    def _add_stack(self, name: str, stored: str, blueprint: Blueprint, stack: Stack) -> None:
        if (source := self._source_of(f"{name}.{stack.name}")) is None:
            return
        for parameter in filter(None, (stack.name, stack.bias)):
            full = f"{name}.{parameter}"
            self._stacks[self._placement.stored_key(full) or full] = stored, blueprint, parameter
        n, k = blueprint.shape(stack.roles[0])
        if self._whole_stacks:
            rows = blueprint.count * len(stack.roles) * n
            self.matrices[f"{stored}.{stack.name}"] = Matrix(f"{name}.{stack.name}", (rows, k), source, name)
            return
        leaves = projection_names(blueprint)[0]
        for index in range(blueprint.count):
            for role in stack.roles:
                inside = f"{index}.{leaves[role]}"
                self.matrices[f"{stored}.{inside}"] = Matrix(f"{name}.{inside}", (n, k), source, name)

    def keep(self, names: Iterable[str]) -> None:
        """The tensors of all other matrices stay as they are stored."""
        self._kept = {name: self.matrices[name] for name in names}
        modules = {each.module for each in self._kept.values()}
        self._cut = {name.rsplit(".", 1 if self._whole_stacks else 2)[0] for name in self._kept}
        # Where transformers splits or joins a layer's weight, the result has it as the model does.
        made = {
            each
            for name, each in self._makers.items()
            if owner(name) in modules or self._stacks.get(name, ("",))[0] in self._cut
        }
        self._reshaping_of = {key: each for each in made for key in each.patterns}
        self.reshaped_floats = [name for name, each in self._placement.reshapings.items() if each not in made]

    def floats(self, key: str) -> dict[str, Tensor]:
        """What the result holds in the place of a stored tensor, before it is quantized."""
        source = self._placement.source
        if (reshaping := self._reshaping_of.get(key)) is None:
            tensors = {key: source.tensor(key)}
        else:
            first = key == next(iter(reshaping.patterns))
            tensors = reshaping.run(source, self._placement.model) if first else {}
        return {name: part for each in tensors.items() for name, part in self._pieces(*each).items()}

    def _pieces(self, key: str, tensor: Tensor) -> dict[str, Tensor]:
        if key not in self._stacks or self._stacks[key][0] not in self._cut:
            conv1d = key.endswith(".weight") and owner(key) in self._kept and self._kept[owner(key)].conv1d
            return {key: tensor.T if conv1d else tensor}
        stored, blueprint, parameter = self._stacks[key]
        is_bias = all(parameter != stack.name for stack in blueprint.stacks)
        if self._whole_stacks:
            return {key: tensor} if is_bias else {f"{key}.weight": tensor.mT.flatten(0, 1)}
        leaves = projection_names(blueprint)[0]
        return {
            f"{stored}.{index}.{leaves[role]}.{'bias' if is_bias else 'weight'}": (
                each.clone() if is_bias else each  # safetensors refuses tensors that share memory
            )
            for role, views in blueprint.split(parameter, tensor).items()
            for index, each in enumerate(views)
        }
