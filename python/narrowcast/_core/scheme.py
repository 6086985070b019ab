"""How a tensor is quantized."""

import dataclasses
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, get_args

import torch

from narrowcast._core.library import native

# This is for type checkers. At run time, all facts about formats come from the library's table.
Format = Literal["e4m3", "e4m3fnuz", "e5m2", "int8", "int4", "e2m1", "hif8"]

# Each lists its names in the order of the C++ enumeration.
ScaleFormat = Literal["fp32", "bf16", "fp16", "e4m3", "e8m0"]
Pow2 = Literal[None, "up", "floor", "even"]
ScaleLayout = Literal[
    "row_major", "column_major", "column_major_aligned", "tiled_128x4", "tiled_8x4", "tiled_amd"
]
Rounding = Literal["nearest_even", "toward_zero"]

GROUP_SIZES = (256, 128, 64, 32, 16)

# In a scheme's code each of these takes four bits, and the block's sizes follow. csrc/scheme_code.hpp agrees.
# Exported programs hold codes, so new names go at the end.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "format": tuple(native.formats),
    "scale_format": get_args(ScaleFormat),
    "pow2": get_args(Pow2),
    "scale_layout": get_args(ScaleLayout),
    "rounding": get_args(Rounding),
    "zero_point": (False, True),
}
_NUMBERS = ("code_max", "min_scale", "amax_limit")
_FIELDS = ("format", "block", "scale_format", "pow2", "scale_layout", *_NUMBERS, "rounding", "zero_point")


@dataclasses.dataclass(frozen=True)
class Scheme:
    """An element format, the block that shares a scale, and how that scale is chosen and stored.

    `block` is (rows, columns), where -1 means all. docs/numerics.md gives the formula behind each field.
    """

    format: Format
    block: tuple[int, int]
    scale_format: ScaleFormat = "fp32"
    pow2: Pow2 = None
    scale_layout: ScaleLayout = "row_major"
    code_max: float | None = None
    min_scale: float | None = None
    amax_limit: float | None = None
    rounding: Rounding = "nearest_even"
    zero_point: bool = False
    _code: int = dataclasses.field(init=False, repr=False, compare=False)
    _brief: bool = dataclasses.field(init=False, repr=False, compare=False)  # no numbers and no zero point
    _two_level: bool = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        block = self.block
        if (
            not isinstance(block, tuple | list)
            or len(block) != 2
            or not all(isinstance(size, int) for size in block)
        ):
            raise TypeError(f"block is {block!r}; it must be two integers, as in (1, 128)")
        if not all(-1 <= size < 65535 for size in block):
            raise ValueError(f"block is {block!r}; each size must be -1, for all, or at most 256")
        code = (block[0] + 1) * 2**24 + (block[1] + 1) * 2**40
        for position, (name, choices) in enumerate(_CHOICES.items()):
            value = getattr(self, name)
            if value not in choices:
                raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, choices))}")
            code += choices.index(value) * 16**position
        numbers = [getattr(self, name) for name in _NUMBERS]
        for name, number in zip(_NUMBERS, numbers, strict=True):
            if number is not None and not isinstance(number, int | float):
                raise TypeError(f"{name} is {number!r}; it must be a float or None")
        # The compiler cannot trace native code. There, the operator makes the same check.
        if not torch.compiler.is_compiling():
            native.validate_scheme(code, self.code_max, self.min_scale, self.amax_limit)
        object.__setattr__(self, "block", (block[0], block[1]))
        object.__setattr__(self, "_code", code)
        object.__setattr__(self, "_brief", not self.zero_point and all(number is None for number in numbers))
        object.__setattr__(self, "_two_level", self.scale_format == "e4m3" and self.pow2 is None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scheme, tuple(getattr(self, name) for name in _FIELDS)

    @property
    def two_level(self) -> bool:
        """Whether a global scale multiplies the block scales, as in NVFP4."""
        return self._two_level


def scheme_from_code(code: int, *numbers: float | None) -> Scheme:
    """No shape depends on the three numbers, so they may be left out."""
    fields = {
        name: choices[code // 16**position % 16] for position, (name, choices) in enumerate(_CHOICES.items())
    }
    fields |= dict(zip(_NUMBERS, numbers, strict=False))
    return Scheme(block=(code // 2**24 % 2**16 - 1, code // 2**40 - 1), **fields)


_PRESETS = {name: scheme_from_code(code) for name, code in native.presets()}
PRESETS: Mapping[str, Scheme] = MappingProxyType(_PRESETS)


def as_scheme(value: str | Scheme) -> Scheme:
    if isinstance(value, str):
        if value in _PRESETS:
            return _PRESETS[value]
        raise ValueError(
            f"there is no preset {value!r}; use one of {', '.join(_PRESETS)}, or a narrowcast.Scheme"
        )
    if isinstance(value, Scheme):
        return value
    raise TypeError(f"scheme is {value!r}; it must be a preset's name or a narrowcast.Scheme")


def label(of: Scheme) -> str:
    """A preset's name, or else the few fields that say most."""
    for name, preset in _PRESETS.items():
        if of == preset:
            return name
    block = {(-1, -1): "tensor", (1, -1): "token"}.get(of.block) or "{}x{}".format(*of.block)
    return f"{of.format}/{block}{'+zero_point' if of.zero_point else ''}"


def scheme(preset: str | Scheme, /, **changes: Any) -> Scheme:
    """A preset, or another scheme, with some fields changed."""
    base = as_scheme(preset)
    for name in changes:
        if name not in _FIELDS:
            raise TypeError(f"a scheme has no field {name!r}; its fields are {', '.join(_FIELDS)}")
    return Scheme(*[changes.get(name, getattr(base, name)) for name in _FIELDS]) if changes else base
