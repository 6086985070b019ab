"""The tensors and settings of the formats that `convert` writes."""

import dataclasses
from typing import Any, get_args

import torch
from torch import Tensor

from narrowcast._api import quantize
from narrowcast._checkpoint import FileFormat
from narrowcast._checkpoint.packing import words_of_codes
from narrowcast._module import check_schemes
from narrowcast._quantized import Quantized
from narrowcast._scheme import GROUP_SIZES, PRESETS, Scheme, as_scheme, label, scheme


def _arguments(of: Scheme, *, weights: bool) -> dict[str, Any]:
    """compressed-tensors' words for a scheme."""
    arguments: dict[str, Any] = {
        "num_bits": 4 if of.format in ("int4", "e2m1") else 8,
        "type": "int" if of.format.startswith("int") else "float",
        "symmetric": True,
        "dynamic": not weights,
    }
    if of.scale_format != "fp32":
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


@dataclasses.dataclass(frozen=True)
class Writer:
    weights: Scheme
    activations: Scheme | None
    format: FileFormat

    def scheme_for(self, k: int) -> Scheme | None:
        """compressed-tensors has no partial groups. Smaller ones may do, where the format allows them."""
        of, inputs = self.weights, self.activations
        if self.format == "fp8":
            return of
        if inputs is not None and k % inputs.block[1] != 0:
            return None
        if of.block[0] != 1 or k % of.block[1] == 0:
            return of
        if of.scale_format != "fp32" or inputs is not None:
            return None
        size = next((size for size in GROUP_SIZES[:-1] if k % size == 0), None)
        return None if size is None else scheme(of, block=(1, size))

    def encode(
        self, weight: Tensor, of: Scheme, shared_amax: Tensor | None
    ) -> tuple[Quantized, dict[str, Tensor]]:
        """The weight as a reader will understand it, and the tensors to store."""
        extra = {}
        if shared_amax is None:
            q = quantize(weight, of)
        else:
            # The files hold the reciprocal, so the codes are made for what a reader gets back from that.
            divisor = torch.full((1,), 448.0 * 6) / shared_amax.cpu()
            divisor = divisor.clamp(max=2.0**126) if shared_amax > 0 else torch.ones(1)
            q = quantize(weight, of, global_scale=(torch.ones(1) / divisor).to(weight.device))
            extra["weight_global_scale"] = divisor
        data, layout = q.data.cpu(), self._layout()
        scale = q.scale.cpu().view(torch.uint8) if of.scale_format == "e8m0" else q.scale.cpu()
        if layout == "pack-quantized":
            data = words_of_codes(data, 4 if of.format == "int4" else 8)
            extra["weight_shape"] = torch.tensor(weight.shape)
        data_name = "weight_packed" if layout.endswith("pack-quantized") else "weight"
        return q, {
            data_name: data,
            "weight_scale_inv" if self.format == "fp8" else "weight_scale": scale,
            **extra,
        }

    def settings(self, layers: dict[Scheme, list[str]], left: list[str]) -> dict[str, Any]:
        """quantization_config, given the names of the layers that have each scheme, and of all others."""
        if self.format == "fp8":
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": list(self.weights.block),
                "modules_to_not_convert": left,
                "ignored_layers": left,
            }
        groups = [
            {
                "targets": ["Linear"] if of == self.weights or len(layers) == 1 else names,
                "weights": _arguments(of, weights=True),
                "input_activations": self.activations and _arguments(self.activations, weights=False),
                "format": self._layout(),
            }
            for of, names in layers.items()
        ]
        return {
            "quant_method": "compressed-tensors",
            "format": self._layout(),
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": left,
        }

    def _layout(self) -> str:
        of = self.weights
        if of.format == "e2m1":
            return "nvfp4-pack-quantized" if of.two_level else "mxfp4-pack-quantized"
        if of.format == "e4m3":
            return "mxfp8-quantized" if of.scale_format == "e8m0" else "float-quantized"
        return "pack-quantized" if self.activations is None else "int-quantized"


def writer_for(weights: str, activations: str | None, format: FileFormat | None) -> Writer:
    of, inputs = as_scheme(weights), None if activations is None else as_scheme(activations)
    if of not in PRESETS.values() or inputs not in (None, *PRESETS.values()):
        raise ValueError("a checkpoint's schemes must be presets")
    if of.format == "hif8":
        raise ValueError("no checkpoint format holds HiFloat8; use quantize_model, and save its state dict")
    blocks = of == PRESETS["fp8_block128"]
    inputs = inputs or (PRESETS["fp8_group128"] if blocks else None)
    format = format or ("fp8" if blocks and inputs == PRESETS["fp8_group128"] else "compressed-tensors")
    if format not in get_args(FileFormat):
        raise ValueError(f"format is {format!r}; it must be {' or '.join(map(repr, get_args(FileFormat)))}")
    if format == "fp8" and not (blocks and inputs == PRESETS["fp8_group128"]):
        raise ValueError(
            "the fp8 format holds fp8_block128 weights for fp8_group128 activations, and no others"
        )
    if inputs is not None and inputs.block[0] > 1:
        raise ValueError(f"no checkpoint format has {label(inputs)} activations; use fp8_group128")
    check_schemes(of, inputs)
    # The rule by which compressed-tensors rounds the MX formats' scales.
    return Writer(scheme(of, pow2="even") if of.pow2 else of, inputs, format)
