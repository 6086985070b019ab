"""Any two schemes multiply. These say which pairs do so on 8-bit tensor cores."""

from narrowcast._core.layouts import FLOAT_DTYPES, SCALE_DTYPES
from narrowcast._core.scheme import Scheme

_FP8 = ("e4m3", "e4m3fnuz", "e5m2")


def _has_wide_blocks(of: Scheme) -> bool:
    return of.block[1] == -1 or of.block[1] >= 128


def multiplies_codes(activations: Scheme, weights: Scheme) -> bool:
    """Whether both sides' codes are multiplied as they are. Any other pair wants its weight prepacked."""
    pair, formats = (activations, weights), {activations.format, weights.format}
    if any(of.zero_point for of in pair) and any(of.block[1] > 0 for of in pair):
        return False
    return (formats <= {*_FP8} or formats == {"int8"}) and all(map(_has_wide_blocks, pair))


def decodes_to_fp8(activations: Scheme, weights: Scheme) -> bool:
    """Whether FP8 tensor cores can take these 4-bit weights exactly, with FP8 activations."""
    if activations.format != "e4m3" or activations.block[1] != -1 or weights.zero_point:
        return False
    if weights.format == "int4":
        return _has_wide_blocks(weights) and SCALE_DTYPES[weights.scale_format] in FLOAT_DTYPES
    return (weights.format, weights.block, weights.scale_format) == ("e2m1", (1, 32), "e8m0")


def has_8_bit_kernel(activations: Scheme, weights: Scheme) -> bool:
    """Without one, quantizing the activations only costs time and accuracy."""
    return multiplies_codes(activations, weights) or decodes_to_fp8(activations, weights)


def check_batch_invariant(value: object, activations: Scheme | None, *, static: bool = False) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"batch_invariant is {value!r}; it must be True or False")
    if value and activations and not static and (activations.block[0] != 1 or activations.two_level):
        raise ValueError(
            "batch_invariant is refused with a dynamic scale that tokens share, as a per-tensor one is; "
            "quantize the activations per token or in groups, or give a static input_scale"
        )
