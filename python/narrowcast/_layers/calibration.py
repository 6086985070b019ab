"""Measures how large each column of each layer's input is, for the search for scales."""

import collections
import contextlib
import functools
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from narrowcast._core.checks import describe
from narrowcast._layers.blueprint import Blueprint, Role
from narrowcast._layers.choice import linear_layers
from narrowcast._layers.hosts import is_pretrained
from narrowcast._layers.linear import float_weight
from narrowcast._layers.probing import expert_modules

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")


class _Squares:
    """For each of a layer's matrices: the sum of its input's squares in each column, and the rows in that."""

    def __init__(self, matrices: int, columns: int) -> None:
        self.sums = torch.zeros(matrices, columns, dtype=torch.float64, device="cpu")
        self.rows = torch.zeros(matrices, 1, dtype=torch.float64, device="cpu")

    def add(self, rows: Tensor, matrix: int = 0) -> None:
        self.sums[matrix] += rows.float().square().sum(0).cpu()
        self.rows[matrix] += len(rows)


class _Recorder:
    """Hooks a model's layers until `stack` closes."""

    def __init__(self, model: nn.Module, stack: contextlib.ExitStack) -> None:
        # For a padded batch: which of its flattened tokens are real.
        self.real: Tensor | None = None
        self.linear: dict[str, _Squares] = {}
        self.experts: dict[str, _Squares] = {}
        seen: dict[nn.Module, Any] = {}
        for name, layer in linear_layers(model).items():
            if layer not in seen:
                seen[layer] = _Squares(1, float_weight(layer).shape[1])
                hook = functools.partial(self._on_linear, seen[layer])
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            self.linear[name] = seen[layer]
        for name, blueprint in expert_modules(model).items():
            if blueprint is None:
                continue
            if (module := model.get_submodule(name)) not in seen:
                seen[module] = [_Squares(blueprint.count, k) for k in (blueprint.hidden, blueprint.inner)]
                hook = functools.partial(self._on_experts, blueprint, *seen[module])
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            self.experts |= {f"{name}.{role}": seen[module][role == "down"] for role in blueprint.roles}

    def _without_padding(self, rows: Tensor, copies: int = 1) -> Tensor:
        """A layer that gets only some of the tokens does not show which they are."""
        if self.real is None or len(rows) != copies * len(self.real):
            return rows
        return rows[self.real.to(rows.device).repeat(copies)]

    def _on_linear(self, squares: _Squares, _: nn.Module, args: Any, named: Any) -> None:
        x = (*args, *named.values())[0]
        # A subclass may take something else than its weight's input.
        if isinstance(x, Tensor) and x.shape[-1:] == squares.sums.shape[1:]:
            squares.add(self._without_padding(x.reshape(x.shape[:-1].numel(), x.shape[-1])))

    def _on_experts(
        self, blueprint: Blueprint, first: _Squares, down: _Squares, module: nn.Module, args: Any, named: Any
    ) -> None:
        with _fetched(module):
            weights, biases = blueprint.weights(module), blueprint.biases(module)

        def project(index: int, role: Role, rows: Tensor) -> Tensor:
            if role != "gate":
                (down if role == "down" else first).add(rows, index)
            weight, bias = weights[role][index], biases[role][index] if role in biases else None
            if role == "down":
                return rows.new_zeros(len(rows), blueprint.hidden)
            return nn.functional.linear(rows.to(weight), weight, bias).to(rows.device)

        def routed(x: Tensor, *routing: Tensor) -> Tensor:
            copies = blueprint.count if blueprint.call == "copies" else 1
            blueprint.one_by_one(project, *(self._without_padding(each, copies) for each in (x, *routing)))
            return x

        blueprint.answer(routed, *blueprint.in_order(args, named))


def _fetched(module: nn.Module) -> Any:
    """accelerate fetches offloaded weights only after the hooks have run."""
    if not hasattr(module, "_hf_hook"):
        return contextlib.nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)


def calibrate(model: nn.Module, batches: Iterable[Any], *, progress: bool = True) -> dict[str, Tensor]:
    """Runs a float model, and returns the mean square of each input column of each layer that ran.

    That is the `importance` of `quantize_model`: [K] for a linear layer, and [E, K] for the projections of a
    module of experts, under its name with .gate, .up or .down.

    Args:
        batches: each is passed as model(batch). A transformers model also takes what its tokenizer returns,
            and then padding does not count.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {describe(model)}; it must be an nn.Module")
    if isinstance(batches, Tensor | Mapping | str):
        raise TypeError(f"batches is {describe(batches)}; it must hold several inputs, so put this in a list")
    with contextlib.ExitStack() as stack, torch.no_grad():
        recorder = _Recorder(model, stack)
        if not recorder.linear and not recorder.experts:
            raise ValueError("the model holds no float linear layer or experts; calibrate before quantizing")
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for batch in tqdm(batches, desc="Calibrating", unit=" batches", leave=False, disable=not progress):
            _run(model, batch, recorder)
    return _means(recorder)


def _run(model: Any, batch: Any, recorder: _Recorder) -> None:
    if isinstance(batch, str):
        raise TypeError("a batch is text; pass what the model's tokenizer returns for it")
    if not is_pretrained(model):
        model(batch)
        return
    inputs = dict(batch) if isinstance(batch, Mapping) else {model.main_input_name: batch}
    # A decoder's tokens are not those of the mask.
    mask = None if model.config.is_encoder_decoder else inputs.get("attention_mask")
    recorder.real = mask.flatten() != 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None
    device = "cpu" if model.device.type == "meta" else model.device
    model(**{key: each.to(device) if isinstance(each, Tensor) else each for key, each in inputs.items()})


def _means(recorder: _Recorder) -> dict[str, Tensor]:
    # Experts that are layers of their own are pooled as those of one module are.
    pools = collections.defaultdict(list)
    for name, squares in (recorder.linear | recorder.experts).items():
        pools[_EXPERT_NUMBER.sub("*", name), squares.sums.shape].append((name, squares))
    result, unreached = {}, []
    for pool in pools.values():
        sums, rows = (torch.cat([getattr(each, part) for _, each in pool]) for part in ("sums", "rows"))
        if not rows.any():
            continue
        means = torch.where(rows > 0, sums / rows, sums.sum(0) / rows.sum()).float()
        for (name, squares), mean in zip(pool, means.chunk(len(pool)), strict=True):
            if not mean.isfinite().all():
                raise ValueError(f"the input of {name} is not finite; try the model in bfloat16 or float32")
            result[name] = (mean if name in recorder.experts else mean[0]).clone()
            if name in recorder.linear and not squares.rows.any():
                unreached.append(name)
            elif name.endswith(".down"):
                missed = torch.where(squares.rows[:, 0] == 0)[0].tolist()
                unreached += [f"{name.removesuffix('.down')}.{index}" for index in missed]
    if not result:
        raise ValueError("no token reached a layer; batches must hold at least one input")
    if unreached:
        others = f" and {len(unreached) - 1} more" if len(unreached) > 1 else ""
        warnings.warn(
            f"no token reached the expert {unreached[0]}{others}, which get their layer's mean; more text, "
            "and more varied, reaches more experts",
            stacklevel=3,
        )
    return result
