"""Which stored tensors belong to a model's experts, one by one or in stacks, and to which projection."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from narrowcast._checkpoint.source import owner
from narrowcast._layers.blueprint import Blueprint, Role, projection_names

# A stack's other tensors are named after it, and not after `weight`.
_OF_THE_WEIGHT = {"", "scale", "scale_inv", "packed", "zero_point", "global_scale", "shape", "g_idx"}
_JOINED = "gate_up_proj"

# For a stored name: its name in the model, and the converter that leads there with its pattern, if one does.
Follow = Callable[[str], tuple[str, Any, str | None]]


class StoredStack(NamedTuple):
    """How a file lays out a tensor with a matrix for each expert."""

    name: str
    roles: tuple[Role, ...]
    transposed: bool  # unless the shapes say otherwise
    interleaved: bool


@dataclasses.dataclass
class ExpertKeys:
    """The stored names for one module. Each group has them by the names that a linear layer gives them."""

    name: str
    blueprint: Blueprint
    # By the expert's index, and the projection's name.
    singles: dict[tuple[int, str], dict[str, str]] = dataclasses.field(default_factory=dict)
    stacks: dict[StoredStack, dict[str, str]] = dataclasses.field(default_factory=dict)

    def stored(self) -> list[str]:
        return [key for group in (*self.singles.values(), *self.stacks.values()) for key in group.values()]

    def names(self) -> dict[Role, str]:
        """The spelling that the file's projections have."""
        stored = {name for _, name in self.singles}
        return max(projection_names(self.blueprint), key=lambda names: len(stored & {*names.values()}))

    def has_layers_named(self, renamed: dict[str, str]) -> bool:
        """Whether the stored names, once renamed, are those of a layer for each projection in this module."""
        name = self.names()["up"]
        key = self.singles.get((0, name), {}).get("weight")
        return key is not None and renamed[key] == f"{self.name}.0.{name}.weight"

    def roles_by_name(self) -> dict[str, tuple[Role, ...]]:
        names: dict[str, tuple[Role, ...]] = {name: (role,) for role, name in self.names().items()}
        if "gate" in self.blueprint.roles and any(name == _JOINED for _, name in self.singles):
            return {_JOINED: ("gate", "up"), self.names()["down"]: ("down",)}
        return names


class ExpertFinder:
    def __init__(self, blueprints: dict[str, Blueprint], prefix: str, follow: Follow) -> None:
        self.found = {name: ExpertKeys(name, blueprint) for name, blueprint in blueprints.items()}
        self._prefix, self._follow = f"{prefix}.", follow
        self._homes = functools.cache(self._homes_of)
        self._names = {_JOINED}.union(
            *(names.values() for each in blueprints.values() for names in projection_names(each))
        )
        self._stacks: dict[str, tuple[str, StoredStack]] = {}
        for name, blueprint in blueprints.items():
            apart = [
                StoredStack(leaf, (role,), blueprint.stacks[0].transposed, False)
                for role, leaf in projection_names(blueprint)[0].items()
            ]
            own = [
                StoredStack(each.name, each.roles, each.transposed, blueprint.interleaved)
                for each in blueprint.stacks
            ]
            self._stacks |= {f"{name}.{each.name}": (name, each) for each in (*apart, *own)}

    def add(self, key: str, renamed: str) -> None:
        if self.found and not self._add_single(key, renamed):
            self._add_stack(key)

    def _homes_of(self, module: str, name: str) -> list[ExpertKeys]:
        """The modules that share a list of stored experts, in their order."""
        for inner in (module, module.removesuffix(".experts")):
            for each in (inner, self._prefix + inner, inner.removeprefix(self._prefix)):
                if each in self.found:
                    return [self.found[each]]
        first, rule, _ = self._follow(f"{module}.0.{name}.weight")
        if rule is None:
            return []
        targets = [owner(first.replace(rule.target_patterns[0], each)) for each in rule.target_patterns]
        return [self.found[each] for each in targets] if self.found.keys() >= {*targets} else []

    def _add_single(self, key: str, renamed: str) -> bool:
        if renamed.count(".") < 3:
            return False
        module, number, name, leaf = renamed.rsplit(".", 3)
        if name.isdecimal():  # as in down_projs.0
            number, name = name, number.removesuffix("s")
        if not number.isdecimal() or name not in self._names or not (homes := self._homes(module, name)):
            return False
        index = int(number)
        for home in homes:
            if index < home.blueprint.count or home is homes[-1]:
                home.singles.setdefault((index, name), {})[leaf] = key
                break
            index -= home.blueprint.count
        return True

    def _add_stack(self, key: str) -> None:
        for stem, leaf in _readings(key):
            target, rule, pattern = self._follow(stem)
            if target in self._stacks:
                name, stack = self._stacks[target]
                if (stored := stack if rule is None else _before(rule, pattern, stack)) is not None:
                    self.found[name].stacks.setdefault(stored, {})[leaf] = key
                return


def _readings(key: str) -> Iterator[tuple[str, str]]:
    """Each name that the tensor's weight may have, with the tensor's own as a linear layer's."""
    module, _, last = key.rpartition(".")
    words = last.split("_")
    for cut in range(1, len(words) + 1):
        suffix = "_".join(words[cut:])
        leaf = f"weight_{suffix}".removesuffix("_") if suffix in _OF_THE_WEIGHT else suffix
        yield f"{module}.{'_'.join(words[:cut])}", last if words[:cut] == ["weight"] else leaf
    yield f"{module}.weight", last
    yield module, last


def _before(rule: Any, pattern: str | None, stack: StoredStack) -> StoredStack | None:
    """The layout that a converter takes to this one. None if it does more than to move values."""
    for operation in rule.operations:
        kind = type(operation).__name__
        if kind == "Transpose":
            stack = stack._replace(transposed=stack.transposed == operation.check_dims)
        elif kind == "Interleave" and operation.dim == 1:
            stack = stack._replace(interleaved=True)
        elif kind == "Concatenate" and len(rule.source_patterns) == len(stack.roles):
            role = stack.roles[rule.source_patterns.index(pattern)]
            stack = stack._replace(name=f"{role}_proj", roles=(role,))
        else:
            return None
    return stack
