"""The tensors of the standard formats that we write."""

import dataclasses
import math
from collections.abc import Iterable
from typing import get_args

import torch
from torch import Tensor

from narrowcast._checkpoint import FileFormat
from narrowcast._checkpoint.packing import codes_of_fields, words_of_codes
from narrowcast._core import blocks
from narrowcast._core.layouts import FLOAT_DTYPES, SCALE_DTYPES
from narrowcast._core.pairs import has_8_bit_kernel
from narrowcast._core.quantized import Quantized
from narrowcast._core.scheme import GROUP_SIZES, PRESETS, Scheme, as_scheme, label, scheme
from narrowcast._functions.quantize import quantize
from narrowcast._layers.linear import Linear

BITS = {"int4": 4, "e2m1": 4, "int8": 8, "e4m3": 8}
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
        return "pack-quantized" if self.activations is None or of.format == "int4" else "int-quantized"


def has_float_scales(of: Scheme) -> bool:
    return SCALE_DTYPES[of.scale_format] in FLOAT_DTYPES


def _is_block_fp8(weights: Scheme, activations: Scheme | None) -> bool:
    return (
        (weights.format, weights.block) == ("e4m3", (128, 128))
        and activations is not None
        and scheme(activations, pow2=None) == PRESETS["fp8_group128"]
        and activations.pow2 in (None, "up")
    )


def _is_small_float(of: Scheme) -> bool:
    return (of.format, of.block, of.scale_format) in _SMALL_FLOATS and of.two_level == (of.block[1] == 16)


def _holds_weights(of: Scheme) -> bool:
    usual = of.format in ("e4m3", "int8", "int4") and has_float_scales(of)
    return (usual or _is_small_float(of)) and (of.block[0] <= 1 or of.format == "e4m3")


def _holds_activations(inputs: Scheme) -> bool:
    plain = inputs == Scheme(inputs.format, inputs.block, zero_point=inputs.zero_point)
    return plain and inputs.block[0] <= 1 and inputs.format in ("e4m3", "int8")


def _holds_zero_points(q: Quantized) -> bool:
    """Files keep them as codes, and one that a user gave may be any integer."""
    half = 2 ** (BITS[q.scheme.format] - 1)
    return q.zero_point is None or bool(-half <= q.zero_point.min() <= q.zero_point.max() < half)


def form_of(name: str, layer: Linear) -> Form:
    """One that means exactly what the layer does."""
    of, k, q = layer.scheme, layer.in_features, layer._unpacked()
    inputs = layer.activations and scheme(layer.activations, scale_layout="row_major")
    if layer.input_order is not None:
        raise UnwritableError(f"the reordered columns of {name}")
    if hasattr(layer, "input_factors"):
        raise UnwritableError(f"the factors of the input of {name}")
    if not _holds_weights(of) or q.offset is not None:
        raise UnwritableError(f"the {label(of)} weights of {name}")
    if not _holds_zero_points(q):
        raise UnwritableError(f"the zero points of {name}")
    if (
        inputs
        and not (_holds_activations(inputs) and k % inputs.block[1] == 0)
        and not _is_block_fp8(of, inputs)
    ):
        raise UnwritableError(f"{label(inputs)} activations of width {k}, as {name} has")
    if inputs and not has_8_bit_kernel(inputs, of):
        raise UnwritableError(f"{label(inputs)} activations for {label(of)} weights, as {name} has")
    usual = not _is_small_float(of)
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
    of, bits, packed = form.weights, BITS[form.weights.format], form.layout == "pack-quantized"

    def on_grid(part: Tensor) -> Tensor:
        return part if of.block[1] == -1 else blocks.refined(part, q.shape, q.scheme.block, of.block)

    scale = on_grid(q.scale)
    if format == "mxfp4":
        return {"blocks": q.data.unflatten(1, (-1, 16)), "scales": scale.view(torch.uint8)}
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
        if not has_float_scales(of) or inputs is not None:
            return None
        size = next((size for size in GROUP_SIZES[:-1] if k % size == 0), None)
        return None if size is None else scheme(of, block=(1, size))

    @staticmethod
    def shares_scales(of: Scheme) -> bool:
        """Whether an engine keeps one scale for the layers that it joins, and would round them again."""
        return of.two_level or (of.format, of.block) == ("e4m3", (-1, -1))

    def encode(
        self, weight: Tensor, of: Scheme, shared_amax: Tensor | None, importance: Tensor | None
    ) -> tuple[Quantized, dict[str, Tensor]]:
        """The weight as a reader will understand it, and the tensors to store.

        A weight that is a whole stack of experts has a row of `importance` for each.
        """
        divisor = None
        if importance is not None and importance.dim() == 2:
            q = quantize(weight.unflatten(0, (len(importance), -1)), of, importance=importance)
            q = Quantized(q.data.flatten(0, 1), q.scale.flatten(0, 1), of)
        elif shared_amax is None:
            q = quantize(weight, of, importance=importance)
        elif not of.two_level:
            q = quantize(weight, of, amax=shared_amax.to(weight.device))
        else:
            # The files hold the reciprocal, so the codes are made for what a reader gets back from that.
            # A search needs room for larger block scales.
            divisor = torch.full((1,), 6 * (448.0 if importance is None else 224.0)) / shared_amax
            divisor = divisor.clamp(max=2.0**126) if shared_amax > 0 else torch.ones(1)
            q = quantize(
                weight, of, global_scale=(torch.ones(1) / divisor).to(weight.device), importance=importance
            )
        return q, _tensors(q.to("cpu"), Form(of, self.activations), self.format, divisor)


def writer_for(weights: str | Scheme, activations: str | Scheme | None, format: FileFormat | None) -> Writer:
    of, inputs = as_scheme(weights), None if activations is None else as_scheme(activations)
    if of in PRESETS.values() and of.pow2:
        of = scheme(of, pow2="even")  # the rule by which compressed-tensors rounds the MX formats' scales
    of, inputs = scheme(of, scale_layout="row_major"), inputs and scheme(inputs, scale_layout="row_major")
    if not _holds_weights(of):
        kind = "HiFloat8" if of.format == "hif8" else f"{label(of)} weights with {of.scale_format} scales"
        raise ValueError(f"no checkpoint format holds {kind}; use quantize_model and save_pretrained")
    if (of.format, of.block) == ("e4m3", (128, 128)):
        inputs = inputs or PRESETS["fp8_group128"]
    in_blocks = _is_block_fp8(of, inputs)
    format = format or ("fp8" if in_blocks else "compressed-tensors")
    if format not in get_args(FileFormat):
        raise ValueError(f"format is {format!r}; it must be {' or '.join(map(repr, get_args(FileFormat)))}")
    if format == "fp8" and not in_blocks:
        raise ValueError(
            "the fp8 format holds fp8_block128 weights for fp8_group128 activations, and no others"
        )
    if format == "mxfp4" and (inputs is not None or (of.format, of.scale_format) != ("e2m1", "e8m0")):
        raise ValueError("the mxfp4 format holds mxfp4 weights for 16-bit activations, and no others")
    if inputs is not None and format != "fp8" and not _holds_activations(inputs):
        raise ValueError(f"no checkpoint format has {label(inputs)} activations; use fp8_group128")
    if inputs is not None and not has_8_bit_kernel(inputs, of):
        raise ValueError(
            f"no 8-bit kernel multiplies {label(inputs)} activations by {label(of)} weights, so a checkpoint "
            "would be served with 16-bit ones; leave the activations out"
        )
    return Writer(of, inputs, format)
