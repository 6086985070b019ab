"""The operations in operations.txt."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import narrowcast as nc
from narrowcast._tools.lists import lines

_CHANGES: dict[str, dict[str, Any]] = {
    "": {},
    "zero_point": {"zero_point": True},
    "bf16": {"scale_format": "bf16"},
}


class Quantizer(NamedTuple):
    name: str
    scheme: nc.Scheme
    given: str  # the keyword of `quantize` that gets a static value, or a dash
    prefix: str = ""

    @property
    def fused(self) -> bool:
        return self.prefix in ("rms_norm", "silu")


class Product(NamedTuple):
    name: str
    activations: nc.Scheme | None
    weights: nc.Scheme
    option: str = "-"


def _scheme(text: str) -> nc.Scheme:
    preset, _, change = text.partition("/")
    return nc.scheme(preset, **_CHANGES[change])


def _quantizers() -> Iterator[Quantizer]:
    for name, scheme, given, prefixes in lines("operations.txt", "quantize"):
        yield Quantizer(name, _scheme(scheme), given)
        yield from (Quantizer(f"{each}_{name}", _scheme(scheme), given, each) for each in prefixes.split(","))


def _products(kind: str) -> dict[str, Product]:
    return {
        short: Product(name, None if a == "-" else _scheme(a), _scheme(w), option)
        for name, short, a, w, option in lines("operations.txt", kind)
    }


QUANTIZERS = {each.name: each for each in _quantizers()}
# These two are by short name.
PRODUCTS = _products("linear") | {
    f"weights_{name}": Product(f"weights_{name}", None, scheme) for name, scheme in nc.PRESETS.items()
}
EXPERT_LAYERS = _products("experts")
