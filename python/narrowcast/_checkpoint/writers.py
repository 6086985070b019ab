"""The tensors and settings of the standard formats that we write."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, get_args

import torch
from torch import Tensor

from narrowcast._checkpoint import FileFormat
from narrowcast._checkpoint.packing import codes_of_fields, words_of_codes
from narrowcast._core import blocks
from narrowcast._core.layouts import FLOAT_DTYPES, SCALE_DTYPES
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import GROUP_SIZES, PRESETS, Scheme, as_scheme, label, scheme
from narrowcast._functions.quantize import quantize
from narrowcast._layers.linear import Linear, check_schemes

_BITS = {"int4": 4, "e2m1": 4, "int8": 8, "e4m3": 8}
# The element format, the block and the scales' format of NVFP4, MXFP4 and MXFP8.
_SMALL_FLOATS = {("e2m1", (1, 16), "e4m3"), ("e2m1", (1, 32), "e8m0"), ("e4m3", (1, 32), "e8m0")}


class UnwritableError(Exception):
    """It names what no standard format holds."""


@dataclasses.dataclass(frozen=True)
class Form:
    """What a checkpoint's settings say of one layer."""

    weights: Scheme
    activations: Scheme | None
    static: bool = False

    @property
    def layout(self) -> str:
        of = self.weights
        if of.format == "e2m1":
            return "nvfp4-pack-quantized" if of.two_level else "mxfp4-pack-quantized"
        if of.format == "e4m3":
            return "mxfp8-quantized" if of.scale_format == "e8m0" else "float-quantized"
        return "pack-quantized" if self.activations is None else "int-quantized"


def _has_float_scales(of: Scheme) -> bool:
    return SCALE_DTYPES[of.scale_format] in FLOAT_DTYPES


def _is_block_fp8(weights: Scheme, activations: Scheme | None) -> bool:
    return (
        (weights.format, weights.block) == ("e4m3", (128, 128))
        and activations is not None
        and scheme(activations, pow2=None) == PRESETS["fp8_group128"]
        and activations.pow2 in (None, "up")
    )


def form_of(name: str, layer: Linear) -> Form:
    """One that means exactly what the layer does."""
    of, k, q = layer.scheme, layer.in_features, layer._unpacked()
    inputs = layer.activations and scheme(layer.activations, scale_layout="row_major")
    if layer.input_order is not None:
        raise UnwritableError(f"the reordered columns of {name}")
    usual = of.format in ("e4m3", "int8", "int4") and _has_float_scales(of)
    small = (of.format, of.block, of.scale_format) in _SMALL_FLOATS and of.two_level == (of.block[1] == 16)
    if not (usual or small) or q.offset is not None or (of.block[0] > 1 and of.format != "e4m3"):
        raise UnwritableError(f"the {label(of)} weights of {name}")
    if q.zero_point is not None:
        half = 2 ** (_BITS[of.format] - 1)
        if not -half <= q.zero_point.min() <= q.zero_point.max() < half:
            raise UnwritableError(f"the zero points of {name}")
    if inputs is not None:
        plain = inputs == Scheme(inputs.format, inputs.block, zero_point=inputs.zero_point)
        whole = inputs.block[0] <= 1 and k % inputs.block[1] == 0
        if not (plain and whole and inputs.format in ("e4m3", "int8")) and not _is_block_fp8(of, inputs):
            raise UnwritableError(f"{label(inputs)} activations of width {k}, as {name} has")
    block: blocks.Block | None = of.block
    if of.block[0] == 1 and k % of.block[1] != 0:
        # compressed-tensors has no partial groups, but the scales can repeat over smaller ones.
        block = blocks.block_within(1, math.gcd(k, of.block[1])) if usual and inputs is None else None
        block = (1, -1) if block is None and usual and k < of.block[1] else block
    if block is None:
        raise UnwritableError(f"a partial group of {label(of)}, as {name} has with its {k} columns")
    stored = Scheme(of.format, block, zero_point=of.zero_point) if usual else of
    return Form(stored, inputs, layer.input_scale is not None)


def format_for(forms: Iterable[Form]) -> FileFormat:
    first, *others = set(forms)
    return "fp8" if not others and _is_block_fp8(first.weights, first.activations) else "compressed-tensors"


def _tensors(q: Quantized, form: Form, format: FileFormat, divisor: Tensor | None) -> dict[str, Tensor]:
    """Of a weight on the CPU. compressed-tensors stores the reciprocal of a global scale, as `divisor`."""
    of, bits, packed = form.weights, _BITS[form.weights.format], form.layout == "pack-quantized"

    def on_grid(part: Tensor) -> Tensor:
        return part if of.block[1] == -1 else blocks.refined(part, q.shape, q.scheme.block, of.block)

    scale = on_grid(q.scale)
    tensors = {
        "weight_packed" if form.layout.endswith("pack-quantized") else "weight": (
            words_of_codes(q.data, bits) if packed else q.data
        ),
        "weight_scale_inv" if format == "fp8" else "weight_scale": (
            scale.view(torch.uint8) if of.scale_format == "e8m0" else scale
        ),
    }
    if divisor is not None:
        tensors["weight_global_scale"] = divisor
    if packed:
        tensors["weight_shape"] = torch.tensor(q.shape)
    if q.zero_point is not None:
        zeros = on_grid(q.zero_point)
        if packed and of.block[0] == 1:
            fields = (zeros.T + 2 ** (bits - 1)).to(torch.uint8).clone(memory_format=torch.contiguous_format)
            tensors["weight_zero_point"] = words_of_codes(codes_of_fields(fields, bits), bits).T.contiguous()
        else:
            tensors["weight_zero_point"] = zeros.to(torch.int8)
    return tensors


def layer_tensors(layer: Linear, form: Form, format: FileFormat) -> dict[str, Tensor]:
    """On the CPU, and without the bias."""
    q = layer._unpacked().to("cpu")
    tensors = _tensors(q, form, format, None if q.global_scale is None else q.global_scale.reciprocal())
    return tensors if layer.input_scale is None else {**tensors, "input_scale": layer.input_scale.cpu()}


def _arguments(of: Scheme, *, weights: bool, static: bool) -> dict[str, Any]:
    """compressed-tensors' words for a scheme."""
    arguments: dict[str, Any] = {
        "num_bits": _BITS[of.format],
        "type": "int" if of.format.startswith("int") else "float",
        "symmetric": not of.zero_point,
        "dynamic": not static,
    }
    if not _has_float_scales(of):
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


def settings(format: FileFormat, layers: dict[Form, list[str]], left: list[str]) -> dict[str, Any]:
    """quantization_config, given the names of the layers that have each form, and of all others."""
    usual = max(layers, key=lambda form: len(layers[form]))
    if format == "fp8":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(usual.weights.block),
            "modules_to_not_convert": left,
            "ignored_layers": left,
            **({"scale_fmt": "ue8m0"} if usual.activations and usual.activations.pow2 else {}),
        }
    groups = [
        {
            "targets": ["Linear"] if form == usual else names,
            "weights": _arguments(form.weights, weights=True, static=True),
            "input_activations": form.activations
            and _arguments(form.activations, weights=False, static=form.static),
            "format": form.layout,
        }
        # The class comes last, or compressed-tensors reports each name as unmatched.
        for form, names in sorted(layers.items(), key=lambda item: item[0] == usual)
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": usual.layout if all(form.layout == usual.layout for form in layers) else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": left,
    }


@dataclasses.dataclass(frozen=True)
class Writer:
    """Quantizes float weights for a file."""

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
        divisor = None
        if shared_amax is None:
            q = quantize(weight, of)
        else:
            # The files hold the reciprocal, so the codes are made for what a reader gets back from that.
            divisor = torch.full((1,), 448.0 * 6) / shared_amax.cpu()
            divisor = divisor.clamp(max=2.0**126) if shared_amax > 0 else torch.ones(1)
            q = quantize(weight, of, global_scale=(torch.ones(1) / divisor).to(weight.device))
        return q, _tensors(q.to("cpu"), Form(of, self.activations), self.format, divisor)


def writer_for(weights: str, activations: str | None, format: FileFormat | None) -> Writer:
    of, inputs = as_scheme(weights), None if activations is None else as_scheme(activations)
    if of not in PRESETS.values() or inputs not in (None, *PRESETS.values()):
        raise ValueError("a checkpoint's schemes must be presets")
    if of.format == "hif8":
        raise ValueError("no checkpoint format holds HiFloat8; use quantize_model and save_pretrained")
    in_blocks = of == PRESETS["fp8_block128"]
    inputs = inputs or (PRESETS["fp8_group128"] if in_blocks else None)
    format = format or ("fp8" if in_blocks and inputs == PRESETS["fp8_group128"] else "compressed-tensors")
    if format not in get_args(FileFormat):
        raise ValueError(f"format is {format!r}; it must be {' or '.join(map(repr, get_args(FileFormat)))}")
    if format == "fp8" and not (in_blocks and inputs == PRESETS["fp8_group128"]):
        raise ValueError(
            "the fp8 format holds fp8_block128 weights for fp8_group128 activations, and no others"
        )
    if inputs is not None and inputs.block[0] > 1:
        raise ValueError(f"no checkpoint format has {label(inputs)} activations; use fp8_group128")
    check_schemes(of, inputs)
    # The rule by which compressed-tensors rounds the MX formats' scales.
    return Writer(scheme(of, pow2="even") if of.pow2 else of, inputs, format)
