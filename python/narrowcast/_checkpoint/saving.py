"""Makes `save_pretrained` write a checkpoint that can be loaded again."""

import copy
import functools
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, revert_weight_conversion

from narrowcast._checkpoint import native, writers
from narrowcast._checkpoint.caveats import transformers_caveats
from narrowcast._checkpoint.quantizer import InferenceQuantizer
from narrowcast._checkpoint.scaled_activation import ScaledActivation
from narrowcast._checkpoint.settings import settings
from narrowcast._checkpoint.source import owner
from narrowcast._checkpoint.stored_experts import GUARD_SHAPE
from narrowcast._layers.blueprint import projection_names
from narrowcast._layers.choice import linear_layers
from narrowcast._layers.holder import WeightHolder
from narrowcast._layers.hosts import is_conv1d
from narrowcast._layers.linear import Linear
from narrowcast._layers.mixture import Mixture, SeparateExperts


def _drop_conversions(model: Any, names: Collection[str]) -> list[str]:
    """transformers joins and splits tensors to restore a file's layout, and cannot undo that beside codes.

    Only the conversions that loading would apply to the model's own names stay. It returns those names.
    """
    rules = getattr(model, "_weight_conversions", None)
    if rules is None:
        rules = get_model_conversion_mapping(model, add_legacy=False)
        rules = [rule for rule in rules if not isinstance(rule, PrefixChange)]

    def converted(rule: Any) -> list[str]:
        return [new for new, pattern in map(rule.rename_source_key, names) if pattern and new in names]

    results = {id(rule): converted(rule) for rule in rules if isinstance(rule, WeightConverter)}
    model._weight_conversions = [rule for rule in rules if results.get(id(rule), True)]
    return [name for each in results.values() for name in each]


def _with_stored_names(model: Any, names: list[str]) -> list[str]:
    """Tools know a layer by its name in the files or by that in the model, so this gives both."""
    renaming = copy.copy(model)
    renaming._weight_conversions = [
        rule for rule in model._weight_conversions if not isinstance(rule, WeightConverter)
    ]
    stored = revert_weight_conversion(renaming, {f"{name}.weight": torch.empty(0) for name in names})
    return sorted({*names, *map(owner, stored)})


def _own_config(model: Any) -> Any:
    """Models that were built from one config share it, and only this one is quantized."""
    shared = model.config
    if not hasattr(shared, "quantization_config"):
        own = copy.copy(shared)
        for module in model.modules():
            if vars(module).get("config") is shared:
                module.config = own
    return model.config


def _untie(model: Any, layers: dict[str, Linear]) -> Iterator[str]:
    ties = model.all_tied_weights_keys
    broken = [target for target, source in ties.items() if owner(target) in layers or owner(source) in layers]
    if broken and len(broken) < len(ties):
        yield f"transformers cannot load {owner(broken[0])}, which is quantized and was tied; nc.load does"
    elif getattr(model.config, "tie_word_embeddings", False) and (
        broken or (not ties and isinstance(model.get_output_embeddings(), Linear))
    ):
        model.config.tie_word_embeddings = False


def _empty_twin(model: Any) -> Any:
    """The model that transformers will build for the checkpoint, with its float layers."""
    config = copy.deepcopy(model.config)
    try:
        with torch.device("meta"):
            return type(model)(config)
    except Exception:  # a subclass may need more arguments, and then transformers cannot load it alone
        return PreTrainedModel(config)


def _adds_bias(layer: Linear) -> bool:
    return layer.bias is not None and (layer.bias.is_meta or bool(layer.bias.any()))


class Saver(InferenceQuantizer):
    def __init__(self, model: Any) -> None:
        super().__init__(getattr(model.config, "quantization_config", None))

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # transformers saves only the adapters
        modules = dict(model.named_modules(remove_duplicate=False))
        layers = {name: module for name, module in modules.items() if isinstance(module, Linear)}
        config = _own_config(model)
        caveats = list(_untie(model, layers))
        state = _float_state(model)
        for name, module in modules.items():
            if isinstance(module, Mixture):
                layers |= _layers_of_experts(model, name, module, state)
        reshaped = _drop_conversions(model, state)
        try:
            if scaled := [name for name, each in modules.items() if isinstance(each, ScaledActivation)]:
                raise writers.UnwritableError(f"the scales of the activation {scaled[0]}")
            forms = {name: writers.form_of(name, layer) for name, layer in layers.items()}
        except writers.UnwritableError as error:
            caveats = [
                f"no standard format holds {error}, so the model is saved in narrowcast's own; "
                "open it with nc.load, or import narrowcast.transformers before from_pretrained"
            ]
            config.quantization_config = native.settings_of(layers)
            parts = {name: native.tensors_of(layer) for name, layer in layers.items()}
            _guard_experts(modules, parts, state)
        else:
            format = writers.format_for(forms.values())
            named: dict[writers.Form, list[str]] = {}
            for name, form in forms.items():
                named.setdefault(form, []).append(name)
            left = {owner(key) for key, tensor in state.items() if tensor.dim() >= 2} - {""}
            config.quantization_config = settings(
                format,
                {form: _with_stored_names(model, names) for form, names in named.items()},
                [name for name in _with_stored_names(model, list(left)) if name not in layers],
            )
            parts = {
                name: writers.layer_tensors(layer, forms[name], format) for name, layer in layers.items()
            }
            twin = _empty_twin(model)
            for name, layer in linear_layers(twin).items():
                if name in parts and is_conv1d(layer):
                    parts[name].setdefault("weight", native.guard())
                # GPTQ's tools may add a bias to any layer.
                if layer.bias is None and name in layers and _adds_bias(layers[name]):
                    caveats.append("transformers ignores the biases that its model lacks; nc.load does not")
            caveats += transformers_caveats(twin, forms, format, reshaped, model.dtype)
        for caveat in dict.fromkeys(caveats):
            warnings.warn(caveat, stacklevel=3)
        # A layer that has several names is stored under each, and transformers refuses shared memory.
        seen: set[int] = set()
        for name, layer in layers.items():
            state |= {
                f"{name}.{leaf}": part.clone() if id(layer) in seen else part
                for leaf, part in parts[name].items()
            }
            seen.add(id(layer))
        return state, {}


def _float_state(model: Any) -> dict[str, Tensor]:
    """Without the quantized weights, of which it would make a second plain copy."""

    def bias_only(layer: nn.Module, destination: dict[str, Tensor], prefix: str, _: bool) -> None:
        if isinstance(layer, Linear) and (bias := layer.bias) is not None:
            # A copy, since a layer may have several names. transformers fetches one that is offloaded.
            destination[f"{prefix}bias"] = bias.detach().clone()

    layers = [module for module in model.modules() if isinstance(module, WeightHolder | Mixture)]
    try:
        for layer in layers:
            vars(layer)["_save_to_state_dict"] = functools.partial(bias_only, layer)
        return dict(model.state_dict())
    finally:
        for layer in layers:
            vars(layer).pop("_save_to_state_dict", None)


def _layers_of_experts(
    model: Any, name: str, experts: Mixture, state: dict[str, Tensor]
) -> dict[str, Linear]:
    """One for each projection, named as this model's checkpoints name them. Their biases join `state`."""
    rules = get_model_conversion_mapping(model, add_legacy=False)
    known = " ".join(pattern for rule in rules for pattern in rule.source_patterns).replace("\\", "")
    spellings = projection_names(experts.blueprint)
    leaves = next((each for each in spellings if f"*.{each['up']}." in known), spellings[0])
    layers = {f"{name}.{index}.{leaves[role]}": layer for index, role, layer in experts.layers()}
    state |= {f"{key}.bias": layer.bias.detach() for key, layer in layers.items() if layer.bias is not None}
    return layers


def _guard_experts(
    modules: dict[str, nn.Module], parts: dict[str, dict[str, Tensor]], state: dict[str, Tensor]
) -> None:
    """transformers' model has stacks in the place of the experts' layers, so the guards go there."""
    for name, module in modules.items():
        if isinstance(module, Mixture | SeparateExperts):
            state |= {f"{name}.{each}": torch.zeros(GUARD_SHAPE) for each in module.blueprint.parameters}
    for name, tensors in parts.items():
        if isinstance(modules.get(owner(owner(name))), Mixture | SeparateExperts):
            del tensors["weight"]


class _SaverOfQuantizedModels:
    """The `hf_quantizer` of every model that holds a quantized layer and has no other.

    It is on the class since a layer cannot know its model: `quantize_model` may be given only a part of one.
    """

    def __get__(self, model: Any, _: Any = None) -> Saver:
        if model is None or not any(isinstance(module, Linear | Mixture) for module in model.modules()):
            raise AttributeError("hf_quantizer")
        return Saver(model)


PreTrainedModel.hf_quantizer = _SaverOfQuantizedModels()
