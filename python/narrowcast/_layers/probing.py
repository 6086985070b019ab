"""Finds a model's modules of experts, and learns what each computes by running a small copy of it."""

import copy
import dataclasses
import functools
import inspect
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from narrowcast._core.activation import FORMULAS, Gate, SwiGLU
from narrowcast._layers.blueprint import Blueprint, Call, Role, Stack, with_parameters

_SPELLINGS: tuple[dict[str, tuple[Role, ...]], ...] = (
    {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)},
    {"gate_proj": ("gate",), "up_proj": ("up",), "down_proj": ("down",)},
    {"up_proj": ("up",), "down_proj": ("down",)},
    {"fc1.weight": ("gate", "up"), "fc2.weight": ("down",)},
    {"mlp.w1": ("gate",), "mlp.v1": ("up",), "mlp.w2": ("down",)},
)
_CALLS: dict[int, tuple[Call, ...]] = {3: ("routed", "batched"), 2: ("logits",), 1: ("copies",)}
# The trial has as many experts as the module.
_MAX_EXPERTS = 2**16
_TOKENS = 24


def _parameter(module: Any, name: str) -> Tensor | None:
    *path, leaf = name.split(".")
    for child in path:
        if (module := module._modules.get(child)) is None:
            return None
    result: Tensor | None = module._parameters.get(leaf)
    return result


def _spelling(module: nn.Module) -> dict[str, tuple[Role, ...]] | None:
    ranks = (2, 3) if isinstance(vars(module).get("num_experts"), int) else (3,)
    for names in _SPELLINGS:
        tensors = (_parameter(module, name) for name in names)
        if all(each is not None and each.dim() in ranks for each in tensors):
            return names
    return None


def expert_modules(model: nn.Module) -> dict[str, Blueprint | None]:
    """Those with a stack of matrices for each projection. None stands for one that we cannot follow."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: blueprint_of(module) for name, module in modules if name and _spelling(module)}


def blueprint_of(module: nn.Module) -> Blueprint | None:
    """The first description that gives the module's own results."""
    with torch.device("cpu"), torch.no_grad():
        for layout in _layouts(module):
            if found := _arithmetic(layout):
                return found
    return None


def _layouts(module: Any) -> Iterator[Blueprint]:
    """Each reading of the parameters' shapes and of the arguments."""
    if (names := _spelling(module)) is None:
        return
    tensors = {name: module.get_parameter(name) for name in names}
    *_, first, down = tensors.values()
    count = len(down) if down.dim() == 3 else module.num_experts
    if not 0 < count <= _MAX_EXPERTS or not all(each.dtype.itemsize > 1 for each in tensors.values()):
        return
    shapes = [
        each.shape[1:] if each.dim() == 3 else (len(each) // count, each.shape[1])
        for each in tensors.values()
    ]
    biases = {name: f"{name}_bias" for name in names if _parameter(module, f"{name}_bias") is not None}
    own = [*names, *biases.values()]
    empty = with_parameters(module, own, lambda _, tensor: torch.empty_like(tensor, device="meta"))
    normalises = bool(getattr(module, "has_post_expert_norm", False))
    # The norm's own tensors stay in use. Any others would be lost.
    if any("." not in name or not normalises for name in module.state_dict().keys() - own):
        return
    arguments = tuple(inspect.signature(type(module).forward).parameters)[1:]
    for flips in ((False, False), (True, True), (False, True), (True, False)):
        hidden, inner = shapes[-1][::-1] if flips[1] else shapes[-1]
        stacks = tuple(
            Stack(name, roles, flips["down" in roles], biases.get(name)) for name, roles in names.items()
        )
        needed = (len(stacks[0].roles) * inner, hidden)
        if all(tuple(shape[::-1] if flips[0] else shape) == needed for shape in shapes[:-1]):
            identities = len(first) - count if first.dim() == 3 else 0
            for call in _CALLS.get(len(arguments), ()):
                yield Blueprint(
                    empty,
                    count,
                    hidden,
                    inner,
                    stacks,
                    call,
                    arguments,
                    normalises=normalises,
                    identities=identities,
                )


def _small(layout: Blueprint, generator: torch.Generator) -> Blueprint:
    """With few rows and columns of random weights. Sizes that were equal stay so."""
    hidden = 12
    inner = {layout.hidden: hidden, layout.hidden / 2: hidden // 2}.get(layout.inner, 10)
    sizes = {layout.hidden: hidden, layout.inner: inner, 2 * layout.inner: 2 * inner}

    def values(name: str, tensor: Tensor) -> Tensor:
        flat = tensor.dim() == 2 and not name.endswith("_bias")
        rows = layout.count * sizes[len(tensor) // layout.count] if flat else len(tensor)
        shape = rows, *(sizes[size] for size in tensor.shape[1:])
        return torch.randint(-8, 9, shape, generator=generator, dtype=torch.float64) / 16

    trial = with_parameters(layout.module, layout.parameters, values)
    for owner in {trial, *(trial.get_submodule(name.rpartition(".")[0]) for name in layout.parameters)}:
        owner.training = False
        for name, value in vars(owner).items():
            if type(value) is int and re.search("size|dim|features", name):
                vars(owner)[name] = sizes.get(value, value)
    if hasattr(config := getattr(trial, "config", None), "_experts_implementation_internal"):
        trial.config = copy.copy(config)
        trial.config._experts_implementation_internal = "eager"
    if layout.normalises:
        trial._apply_post_expert_norm = lambda rows, ids: rows.asinh() * (1 + ids.reshape(-1, 1))
    return dataclasses.replace(layout, module=trial, hidden=hidden, inner=inner)


def _arguments(trial: Blueprint, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Tokens of many magnitudes, since a clamp shows only in large ones, and a smooth bend in small ones."""
    x = torch.randint(-8, 9, (_TOKENS, trial.hidden), generator=generator, dtype=torch.float64)
    x = x * 2.0 ** torch.arange(-6, _TOKENS - 6)[:, None]
    total = trial.count + trial.identities
    ids = torch.tensor([0, total - 1] if total > 1 else [0]).repeat(_TOKENS, 1)
    ids[::2] = ids[::2].flip(1)
    weights = torch.rand(ids.shape, generator=generator, dtype=torch.float64)
    if trial.call in ("routed", "batched"):
        return x if trial.call == "routed" else x.unflatten(0, (2, -1)), ids, weights
    scores = x.new_zeros(_TOKENS, total).scatter_(1, ids, weights)
    return (x, scores) if trial.call == "logits" else ((scores.T[..., None] * x).flatten(0, 1),)


def _nonlinearities(trial: Blueprint) -> Iterator[Gate]:
    """A clamped gate's numbers are among the module's attributes, if it has any."""
    yield from sorted(FORMULAS, key=lambda name: name != "silu")  # type: ignore[misc]
    numbers = {
        float(value)
        for name, value in vars(trial.module).items()
        if type(value) is float or (type(value) is int and "limit" in name)
        if 0 < value < math.inf
    }
    if "gate" in trial.roles:
        for each in itertools.product([1.0, *sorted(numbers)], [None, *sorted(numbers)], (0.0, 1.0)):
            yield SwiGLU(*each)


def _arithmetic(layout: Blueprint) -> Blueprint | None:
    generator = torch.Generator().manual_seed(0)
    try:
        trial = _small(layout, generator)
        arguments = _arguments(trial, generator)
        expected = type(trial.module).forward(trial.module, *(each.clone() for each in arguments))
    except Exception:  # a forward that does something else may fail in any way
        return None
    if not isinstance(expected, Tensor) or expected.shape != arguments[0].shape:
        return None

    def agrees(**guess: Any) -> bool:
        candidate = dataclasses.replace(trial, **guess)
        weights, biases = candidate.weights(trial.module), candidate.biases(trial.module)

        def project(index: int, role: Role, x: Tensor) -> Tensor:
            return nn.functional.linear(
                x, weights[role][index], biases[role][index] if role in biases else None
            )

        try:
            actual = candidate.answer(functools.partial(candidate.one_by_one, project), *arguments)
        except Exception:  # it lacks the method that this guess calls
            return False
        return bool(((actual - expected).norm(dim=-1) <= 1e-5 * expected.norm(dim=-1)).all())

    stated = not getattr(layout.module, "is_concatenated", True)
    own_gate = agrees(interleaved=stated, own_gate=True)
    for interleaved, nonlinearity in itertools.product((stated, not stated), _nonlinearities(trial)):
        if agrees(interleaved=interleaved, nonlinearity=nonlinearity):
            own_gate &= interleaved == stated
            return dataclasses.replace(
                layout, interleaved=interleaved, nonlinearity=nonlinearity, own_gate=own_gate
            )
    return dataclasses.replace(layout, interleaved=stated, own_gate=True) if own_gate else None
