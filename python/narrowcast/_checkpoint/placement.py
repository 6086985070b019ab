"""Which stored tensor belongs where in a model, by transformers' rules for renaming and converting them."""

import copy
import re
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from narrowcast._checkpoint.expert_keys import ExpertFinder, ExpertKeys
from narrowcast._checkpoint.experts import separate_experts
from narrowcast._checkpoint.source import Source, owner
from narrowcast._checkpoint.stored_experts import is_quantized
from narrowcast._layers.blueprint import Blueprint
from narrowcast._layers.choice import linear_layers
from narrowcast._layers.probing import expert_modules


class Reshaping:
    """Stored tensors that transformers splits, joins or transposes as it loads them."""

    def __init__(self, rule: Any, first: str) -> None:
        self._rule, self._first = rule, first
        self.patterns: dict[str, str] = {}  # the one that matched each stored name
        self.targets = [first.replace(rule.target_patterns[0], each) for each in rule.target_patterns]

    def run(self, source: Source, model: Any) -> dict[str, Tensor]:
        rule = copy.deepcopy(self._rule)
        for key, pattern in self.patterns.items():
            rule.add_tensor(self._first, key, pattern, source.tensor(key))
        results = rule.convert(self._first, model=model, config=model.config)
        return {
            name: (value[0] if isinstance(value, list) else value).contiguous().clone()
            for name, value in results.items()
        }


class Placement:
    """With `separate`, experts that the checkpoint has one by one become linear layers of the model."""

    def __init__(
        self, model: Any, source: Source, key_mapping: dict[str, str] | None = None, *, separate: bool = False
    ) -> None:
        self.model, self.source = model, source
        rules = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._converters, self._by_pattern = converters, by_pattern
        renamed = {key: self._renamed(key) for key in sorted(source.stored, key=dot_natural_key)}
        # The experts that transformers does not load itself, by their modules' names.
        self.experts: dict[str, ExpertKeys] = {}
        # All the modules of experts that still hold stacks.
        self.blueprints = {name: each for name, each in expert_modules(model).items() if each is not None}
        self.separated: dict[str, Blueprint] = {}
        for keys in self._find_experts(renamed):
            if not separate and (keys.singles or is_quantized(keys, source)):
                self.experts[keys.name] = keys
                for key in keys.stored():
                    del renamed[key]
            elif separate and keys.has_layers_named(renamed):
                separate_experts(model, keys)
                self.separated[keys.name] = self.blueprints.pop(keys.name)

        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        # By each module's name in the model, and then the last part of a tensor's name: its stored name.
        self.stored: dict[str, dict[str, str]] = {}
        self.reshapings: dict[str, Reshaping] = {}
        # The patterns of the conversions whose results the model no longer has.
        self.bypassed: set[str] = set()
        prefix, layers = model.base_model_prefix, linear_layers(model)
        for key, new in renamed.items():
            target, pattern = rename_source_key(new, [], converters, prefix, self.state)
            if pattern is not None and target in self.state:
                if target not in self.reshapings:
                    self.reshapings[target] = Reshaping(by_pattern[pattern], target)
                self.reshapings[target].patterns[key] = pattern
                continue
            module, _, leaf = (name := self._in_model(new, key)).rpartition(".")
            if name not in self.state and module not in layers:
                # A rule may rename only `weight`, and the layer's scales must follow it.
                weight = f"{owner(key)}.weight"
                home = owner(self._in_model(self._renamed(weight), weight))
                module = home if home in layers else module
            self.stored.setdefault(module, {})[leaf] = key
            if module in self.modules:
                target, pattern = rename_source_key(f"{module}.weight", [], converters, prefix, self.state)
                if pattern is not None and target not in self.state and f"{module}.weight" in self.state:
                    self.bypassed.add(pattern)
        # The quantized layers that transformers converts, by the stored names that their weights would have.
        self.reshaped_layers = dict(self._reshaped_layers())

    def _reshaped_layers(self) -> Iterator[tuple[str, tuple[dict[str, str], tuple[int, int]]]]:
        """Each with its tensors and its shape, if the conversion joins or splits rows."""
        for module, leaves in self.stored.items():
            if module in self.modules or not any("scale" in leaf for leaf in leaves):
                continue
            arguments = self._converters, self.model.base_model_prefix, self.state
            target, pattern = rename_source_key(f"{module}.weight", [], *arguments)
            if pattern is None or target not in self.state or self.state[target].dim() != 2:
                continue
            key = f"{owner(next(iter(leaves.values())))}.weight"
            keys = leaves | ({"weight": key} if key in self.source.stored else {})
            shapes = {leaf: self.source.stored[each].shape for leaf, each in keys.items()}
            if rows := shapes.get("weight") or shapes.get("weight_packed") or shapes.get("qweight", ())[1:]:
                count = shapes.get("scales", rows[:1])[-1]  # AWQ packs its rows into words
                reshaping = self.reshapings.setdefault(target, Reshaping(self._by_pattern[pattern], target))
                reshaping.patterns[key] = pattern
                yield key, (keys, (count, self.state[target].shape[1]))

    def _find_experts(self, renamed: dict[str, str]) -> Iterable[ExpertKeys]:
        prefix, state = self.model.base_model_prefix, self.model.state_dict(keep_vars=True)

        def follow(key: str) -> tuple[str, Any, str | None]:
            name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, state)
            return name, self._by_pattern.get(pattern), pattern

        finder = ExpertFinder(self.blueprints, prefix, follow)
        for key, new in renamed.items():
            finder.add(key, new)
        return finder.found.values()

    def _renamed(self, key: str) -> str:
        return str(rename_source_key(key, self._renamings, [])[0])

    def _in_model(self, new: str, key: str) -> str:
        prefix = f"{self.model.base_model_prefix}."
        names = (new, prefix + new, new.removeprefix(prefix), key, prefix + key, key.removeprefix(prefix))
        for name in names:
            if name in self.state:
                return name
        return next((name for name in names if owner(name) in self.modules), new)

    def stored_key(self, name: str) -> str | None:
        module, _, leaf = name.rpartition(".")
        return self.stored.get(module, {}).get(leaf)

    def key_for_weight(self, layer: str) -> str:
        """A name that transformers takes for the layer's weight: like the stored ones, if there is such."""
        keys = (f"{owner(key)}.weight" for key in self.stored[layer].values())
        name = f"{layer}.weight"
        return next((key for key in keys if self._in_model(self._renamed(key), key) == name), name)

    def float_keys(self, absent: Collection[str] = ()) -> set[str]:
        """The stored names of the model's tensors, but for those in `absent`. Each is checked."""
        wanted = {name: empty for name, empty in self.state.items() if name not in absent}
        keys, found = set(), set()
        for name, empty in wanted.items():
            if (key := self.stored_key(name)) is not None:
                stored = self.source.stored[key]
                if stored.shape != empty.shape:
                    raise ValueError(
                        f"{key} in {stored.path} has shape {list(stored.shape)}, "
                        f"and config.json needs {list(empty.shape)}"
                    )
                self._check_values([key], empty)
                keys.add(key)
                found.add(name)
        for first, reshaping in self.reshapings.items():
            floats = [key for key in reshaping.patterns if key not in self.reshaped_layers]
            self._check_values(floats, self.state[first])
            keys.update(floats)
            found.update(reshaping.targets)
        # Tied tensors need only one between them.
        ties = self.model.all_tied_weights_keys
        found |= {source for target, source in ties.items() if target in found}
        found |= {target for target, source in ties.items() if source in found}
        shared = {id(self.state[name]) for name in found if name in self.state}
        missing = [name for name, empty in wanted.items() if id(empty) not in shared]
        if missing := self._unexcused(missing_keys=missing).missing_keys:
            name = min(missing, key=dot_natural_key)
            raise ValueError(f"the tensor {name} is missing from {self.source.folder}")
        return keys

    def _check_values(self, keys: Iterable[str], empty: Tensor) -> None:
        for key in keys:
            if empty.is_floating_point() and not (stored := self.source.stored[key]).holds_values:
                raise ValueError(
                    f"{key} is {stored.dtype}, but the tensor that holds its scales is missing from "
                    f"{self.source.folder}, or it is not the weight of one linear layer of the model"
                )

    def unused(self, used: Collection[str]) -> list[str]:
        """The other stored names, but for what the model works out itself, such as masks."""
        derived = {name for name, _ in self.model.named_buffers(remove_duplicate=False)}
        names = {
            key: f"{module}.{leaf}".removeprefix(".")
            for module, leaves in self.stored.items()
            for leaf, key in leaves.items()
            if key not in used
        }
        names |= {key: key for each in self.experts.values() for key in each.stored() if key not in used}
        left = self._unexcused(unexpected_keys=[*names, *names.values()]).unexpected_keys - derived
        return [key for key, name in names.items() if {key, name} <= left and not _is_mask(key)]

    def _unexcused(self, missing_keys: Iterable[str] = (), unexpected_keys: Iterable[str] = ()) -> Any:
        info = types.SimpleNamespace(missing_keys=set(missing_keys), unexpected_keys=set(unexpected_keys))
        self.model._adjust_missing_and_unexpected_keys(info)
        return info


def _is_mask(key: str) -> bool:
    """Older releases of transformers stored these constants."""
    return re.search(r"\.(masked_bias|inv_freq)$", key) is not None
