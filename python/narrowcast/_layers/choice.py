"""Decides which layers are quantized. `quantize_model`, `convert` and the quantizer all ask here."""

import collections
import dataclasses
import fnmatch
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from narrowcast._layers.behaviour import only_multiplies, weights_read_by
from narrowcast._layers.blueprint import Blueprint, projection_names
from narrowcast._layers.hosts import adapter_names, is_conv1d, is_pretrained
from narrowcast._layers.probing import expert_modules

_ROUTERS = {"gate", "router", "shared_expert_gate"}
# The usual names of adapters that peft does not wrap.
_ADAPTERS = re.compile(r"lora_(a|b|up|down)", re.IGNORECASE)
HEAD = "lm_head"


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if name and (isinstance(module, nn.Linear) or is_conv1d(module))
    }


def has_usual_forward(layer: nn.Module) -> bool:
    return is_conv1d(layer) or type(layer).forward is nn.Linear.forward


def own_state(layer: nn.Module) -> list[str]:
    """The names of the tensors and modules that it holds beside its weight and bias."""
    names = (*layer._parameters, *layer._buffers, *layer._modules)
    return [name for name in names if name not in ("weight", "bias", "parametrizations")]


def as_patterns(skip: str | Iterable[str]) -> tuple[str, ...]:
    patterns = (skip,) if isinstance(skip, str) else tuple(skip)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip is {skip!r}; it must hold modules' names")
    return patterns


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


class _Structure:
    """A model's answers about its layers. The model may be on the meta device."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._models = {name: module for name, module in self._modules.items() if is_pretrained(module)}
        self._outputs = {id(each.get_output_embeddings()) for each in self._models.values()}
        self._owners = collections.Counter(
            id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False)
        )
        # While a model loads, its tied weights are still apart.
        self._tied = {
            f"{name}.{key}".removeprefix(".")
            for name, each in self._models.items()
            for pair in getattr(each, "all_tied_weights_keys", {}).items()
            for key in pair
        }

    def _ancestors(self, name: str) -> Iterator[tuple[Any, str]]:
        """Each with the layer's name inside it, the parent first."""
        parts = name.split(".")
        for index in reversed(range(len(parts))):
            yield self._modules[".".join(parts[:index])], ".".join(parts[index:])

    def is_output(self, name: str) -> bool:
        """Whether the layer is in a task's head, and not in the body that the head stands on."""
        if id(self._modules[name]) in self._outputs:
            return True
        for model, inside in self._ancestors(name):
            if is_pretrained(model):
                if model.base_model is not model:
                    return inside.partition(".")[0] != str(model.base_model_prefix)
                return re.search("For[A-Z]", type(model).__name__) is not None and "." not in inside
        return False

    def is_tied(self, name: str, leaf: str = "weight") -> bool:
        weight = self._modules[name]._parameters.get(leaf)
        return f"{name}.{leaf}" in self._tied or self._owners[id(weight)] > 1

    def is_needed_as_floats(self, name: str, leaf: str = "weight", within: str | None = None) -> bool:
        """The code of the module `within`, and of those inside it, is replaced too."""
        for module, inside in self._ancestors(name):
            child = inside.partition(".")[0]
            if isinstance(module, nn.MultiheadAttention):
                return True
            if child in adapter_names(module) or _ADAPTERS.fullmatch(child):
                return True
            if child == "prompt_encoder" and hasattr(module, "peft_config"):
                return True
            # A small error in a router changes the choice of experts.
            if child in _ROUTERS and hasattr(module, "experts"):
                return True
            for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
                patterns = getattr(module, attribute, None) if is_pretrained(module) else None
                if any(re.search(each.replace("*", ".*"), f"{inside}.{leaf}") for each in patterns or ()):
                    return True
            kind: Any = type(module)
            replaced = within is not None and len(name) - len(inside) > len(within)
            read = None if adapter_names(module) or replaced else weights_read_by(kind, leaf)
            if read is not None and read.fullmatch(inside):
                return True
        return False

    def lost_behaviour(self, name: str) -> str | None:
        """What a quantized layer could not take over from this one."""
        layer, (parent, _) = self._modules[name], next(self._ancestors(name))
        if reason := _own_call(layer):
            return reason
        if "weight" in vars(layer):
            return "a hook computes its weight, as weight_norm and pruning do"
        if names := own_state(layer):
            return f"it also holds {names[0]}"
        if adapter_names(parent) and getattr(parent, "lora_variant", None):
            return "its adapter computes with its weight, as DoRA does"
        return None

    def needs_float_experts(self, name: str, blueprint: Blueprint) -> bool:
        places = [f"{name}.{each}".rpartition(".")[::2] for each in blueprint.parameters]
        return any(self.is_tied(*each) or self.is_needed_as_floats(*each, name) for each in places)

    def lost_by_experts(self, name: str) -> str | None:
        if adapter_names(next(self._ancestors(name))[0]):
            return "its adapter is added to its weights"
        return _own_call(self._modules[name])


def _own_call(layer: nn.Module) -> str | None:
    # accelerate keeps the forward that it wraps, and its hook is attached again.
    forward = vars(layer).get("_old_forward" if hasattr(layer, "_hf_hook") else "forward")
    if forward is not None and getattr(forward, "__func__", None) is not type(layer).forward:
        return "its forward was replaced"
    if type(layer).__call__ is not nn.Module.__call__:
        return "its class has its own __call__"
    return None


def _skipped_share(pattern: str, names: Iterable[str], blueprint: Blueprint | None) -> float:
    """Of a module's experts. A pattern may name its stacks, or projections as checkpoints store them."""
    if any(_matches(name, pattern) for name in names):
        return 1
    if blueprint is None:
        return 0
    # A bare number is meant for a layer of the model.
    indices = range(blueprint.count) if "expert" in pattern else ["*"]
    spellings = [[stack.name for stack in blueprint.stacks]] + [
        [f"{index}.{leaf}" for index in indices for leaf in each.values()]
        for each in projection_names(blueprint)[:2]
    ]
    return max(
        sum(_matches(f"{name}.{part}", pattern) for part in parts) / len(parts)
        for name in names
        for parts in spellings
    )


@dataclasses.dataclass(frozen=True)
class Choice:
    quantized: dict[str, nn.Module]
    # Plain layers that the model needs as floats. Release 0.1 quantized them, so state dicts may differ.
    spared: dict[str, nn.Module]
    # Those that nobody expects to be quantized: the skipped, and the output layers.
    exempt: dict[str, nn.Module]
    # The modules of experts that are quantized, each as a whole.
    experts: dict[str, Blueprint]

    def modules(self, model: nn.Module) -> list[nn.Module]:
        return [*self.quantized.values(), *map(model.get_submodule, self.experts)]


def choose(
    model: nn.Module, skip: str | Iterable[str], other_names: Mapping[str, str] | None = None
) -> Choice:
    """A pattern may also match a layer's other name. `lm_head` stays only if `skip` says so."""
    layers, structure, patterns = linear_layers(model), _Structure(model), as_patterns(skip)
    mixtures, other_names = expert_modules(model), other_names or {}
    skipped: set[str] = set()
    shares: dict[str, float] = collections.defaultdict(float)
    for pattern in patterns:
        matched = [
            name
            for name in layers
            if _matches(name, pattern) or _matches(other_names.get(name, name), pattern)
        ]
        for name, blueprint in mixtures.items():
            if share := _skipped_share(pattern, {name, other_names.get(name, name)}, blueprint):
                shares[name] += share
                matched.append(name)
        # The default, which many models lack.
        if not matched and pattern != HEAD:
            warnings.warn(f"skip holds {pattern!r}, which matches no linear layer", stacklevel=3)
        skipped.update(matched)

    choice, lost = Choice({}, {}, {}, {}), collections.defaultdict(list)
    for name, layer in layers.items():
        head = _matches(name, HEAD)
        output = not head and structure.is_output(name)
        if output or name in skipped:
            choice.exempt[name] = layer
        if name in skipped or not (has_usual_forward(layer) or only_multiplies(layer)):  # type: ignore[arg-type]
            continue
        stays = output or (structure.is_tied(name) and not head) or structure.is_needed_as_floats(name)
        if not stays and (reason := structure.lost_behaviour(name)):
            lost[reason].append(name)
            stays = True
        if not stays:
            choice.quantized[name] = layer
        elif has_usual_forward(layer):
            choice.spared[name] = layer

    for name, blueprint in mixtures.items():
        if name in skipped:
            choice.exempt[name] = model.get_submodule(name)
            if shares[name] < 0.999:
                lost["skip names a part of it, and experts are quantized together"].append(name)
        elif blueprint is None:
            lost["narrowcast cannot reproduce what its experts compute"].append(name)
        elif reason := structure.lost_by_experts(name):
            lost[reason].append(name)
        elif not structure.needs_float_experts(name, blueprint):
            choice.experts[name] = blueprint

    for reason, names in lost.items():
        others = f", and so do {len(names) - 1} more layers" if len(names) > 1 else ""
        warnings.warn(f"{names[0]} stays in floats, since {reason}{others}", stacklevel=3)
    if patterns and (head_name := next((name for name in choice.quantized if _matches(name, HEAD)), None)):
        warnings.warn(
            f"{head_name} is quantized too, which costs accuracy: skip replaces the default, "
            f"so add {HEAD!r} to it",
            stacklevel=3,
        )
    return choice


def warn_if_little(model: nn.Module, quantized: Collection[nn.Module], exempt: Iterable[nn.Module]) -> None:
    """When most of the matrices that a user would expect to shrink do not. Call it on the float layers."""

    def ids(modules: Iterable[nn.Module]) -> set[int]:
        return {id(parameter) for module in modules for parameter in module.parameters()}

    sizes = {name: (id(each), each.numel(), each.dim()) for name, each in model.named_parameters()}
    done = ids(quantized)
    expected = ids([*exempt, *(module for module in model.modules() if isinstance(module, nn.Embedding))])
    count = sum(size for key, size, _ in sizes.values() if key in done)
    left = {
        name: size
        for name, (key, size, rank) in sizes.items()
        if rank > 1 and key not in done and key not in expected
    }
    if sum(left.values()) > count:
        share = count / sum(size for _, size, _ in sizes.values())
        warnings.warn(
            f"only {share:.0%} of the parameters are quantized; the largest that stays in floats is "
            + max(left, key=left.__getitem__),
            stacklevel=3,
        )
