"""The quantization_config of the standard formats that we write."""

import collections
from typing import Any

from narrowcast._checkpoint import FileFormat
from narrowcast._checkpoint.joins import experts_of, experts_pattern, joined_with
from narrowcast._checkpoint.writers import BITS, Form, has_float_scales
from narrowcast._core.scheme import Scheme


def _arguments(of: Scheme, *, weights: bool, static: bool) -> dict[str, Any]:
    """compressed-tensors' words for a scheme."""
    arguments: dict[str, Any] = {
        "num_bits": BITS[of.format],
        "type": "int" if of.format.startswith("int") else "float",
        "symmetric": not of.zero_point,
        "dynamic": not static,
    }
    if not has_float_scales(of):
        arguments["scale_dtype"] = "torch.float8_e4m3fn" if of.two_level else "torch.uint8"
    if of.block[0] > 1:
        return {**arguments, "strategy": "block", "block_structure": list(of.block)}
    if of.block[1] > 0:
        return {
            **arguments,
            "strategy": "tensor_group" if of.two_level else "group",
            "group_size": of.block[1],
        }
    return {**arguments, "strategy": "tensor" if of.block[0] == -1 else "channel" if weights else "token"}


def _is_packed_by_row(form: Form) -> bool:
    return (form.layout, form.weights.block) == ("pack-quantized", (1, -1))


def _usual(layers: dict[Form, list[str]]) -> Form | None:
    """The form whose target is the class. vLLM gives it to every joined layer, so they must all have it."""
    dense = {form: [name for name in names if not experts_of(name)] for form, names in layers.items()}
    joined = [form for form, names in dense.items() if any(map(joined_with, names))]
    if len(joined) > 1:
        return None
    return joined[0] if joined else max(layers, key=lambda form: len(dense[form]))


def _unambiguous_patterns(lists: list[list[str]]) -> set[str]:
    """Of experts that are all in one list. vLLM looks for them under names of its own."""
    counts = collections.Counter(each for names in lists for each in {*map(experts_pattern, names)})
    return {pattern for pattern, count in counts.items() if pattern is not None and count == 1}


def settings(format: FileFormat, layers: dict[Form, list[str]], left: list[str]) -> dict[str, Any]:
    """Given the names of the layers that have each form, and of all other layers and modules of experts."""
    first = next(iter(layers))
    if format == "mxfp4":
        return {"quant_method": "mxfp4", "modules_to_not_convert": left}
    if format == "fp8":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(first.weights.block),
            "modules_to_not_convert": left,
            "ignored_layers": left,
            **({"scale_fmt": "ue8m0"} if first.activations and first.activations.pow2 else {}),
        }
    usual, patterns = _usual(layers), _unambiguous_patterns([*layers.values(), left])

    def shortened(names: list[str]) -> list[str]:
        pairs = zip(names, map(experts_pattern, names), strict=True)
        return list(dict.fromkeys(pattern if pattern in patterns else name for name, pattern in pairs))

    groups = [
        {
            "targets": ["Linear"] if form == usual else shortened(names),
            # vLLM 0.26 fails on packed experts that have no group_size.
            "weights": ({"group_size": -1} if _is_packed_by_row(form) else {})
            | _arguments(form.weights, weights=True, static=True),
            "input_activations": form.activations
            and _arguments(form.activations, weights=False, static=form.static),
            "format": form.layout,
        }
        # The class comes last, or compressed-tensors reports each name as unmatched.
        for form, names in sorted(layers.items(), key=lambda item: item[0] == usual)
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": first.layout if all(form.layout == first.layout for form in layers) else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": list(dict.fromkeys([*left, *shortened(left)])),
    }
