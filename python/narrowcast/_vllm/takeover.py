"""Chooses the layers of a loaded model that narrowcast runs, and reports on all of them."""

import collections
import functools
import hashlib
from typing import Any

import torch
from torch import nn

import narrowcast as nc
from narrowcast._vllm import internals, log, methods
from narrowcast._vllm.parameters import UnfitError


def take_over(model: nn.Module, *, also_untuned: bool) -> None:
    taken, left = collections.Counter[tuple[str, str]](), collections.Counter[tuple[str, str]]()
    # All that a compiled graph depends on, beside vLLM's own settings.
    key = hashlib.sha256(nc.__version__.encode())
    for name, layer in model.named_modules():
        if not isinstance(layer, internals.LinearBase | internals.RoutedExperts):
            continue
        kind = "linear" if isinstance(layer, internals.LinearBase) else "expert"
        if is_ours := isinstance(layer.quant_method, methods.Method):
            layer.quant_method.process_weights_after_loading(layer)
        try:
            if not is_ours:
                _take(layer, also_untuned)
        except ValueError as error:
            left[kind, str(error)] += 1
        except AttributeError as error:
            left[kind, f"this release has moved a name: {error}"] += 1
        else:
            ours = layer.quant_method.layers
            taken[kind, _label(ours[0])] += 1
            key.update(repr((name, ours, [each.shape for each in ours[0].buffers()])).encode())
    internals.key_compile_cache(model, key.hexdigest()[:16])
    log.info("narrowcast runs %s; vLLM keeps %s", _listed(taken), _listed(left))


def _take(layer: Any, also_untuned: bool) -> None:
    """It changes nothing if it raises."""
    internals.check_place(layer)
    format, is_linear = internals.format_of(layer), isinstance(layer, internals.LinearBase)
    make = functools.partial(methods.read_linear if is_linear else methods.read_experts, format)
    ours: list[Any] = make(layer)
    # A CPU has no tuned kernels, and the plug-in runs there for tests alone.
    if not (also_untuned or next(ours[0].buffers()).is_cpu or all(map(_is_faster, ours))):
        raise UnfitError(f"narrowcast has no faster kernel for {_label(ours[0])} on this card")
    method = methods.LinearMethod(make) if is_linear else methods.ExpertsMethod(make, layer)
    internals.replace_method(layer, method)
    method.hold(layer, ours)


def _is_faster(layer: nc.Linear | nc.Experts) -> bool:
    """Our mma family competes with Marlin. vLLM tunes its other kernels for each card."""
    if (family := layer.matmul_family) == "mma":
        return layer.activations is None and torch.version.hip is None
    return family == "sm90"


def _label(layer: nc.Linear | nc.Experts) -> str:
    def words(of: nc.Scheme) -> str:
        block = {(-1, -1): "per tensor", (1, -1): "per row"}.get(of.block) or "{}x{}".format(*of.block)
        return f"{of.format} {block}"

    weights = words(layer.scheme if isinstance(layer, nc.Linear) else layer.up.scheme) + " weights"
    return weights if layer.activations is None else f"{weights}, {words(layer.activations)} activations"


def _listed(counts: collections.Counter[tuple[str, str]]) -> str:
    parts = [f"{count} {kind} layer{'s' * (count > 1)} ({note})" for (kind, note), count in counts.items()]
    return ", ".join(parts) or "no layers"
