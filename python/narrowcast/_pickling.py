"""Keeps pickles readable when the private modules move."""

import sys
from types import ModuleType

# Release 0.1's pickles find public names in these modules.
_FORMER_MODULES = (
    "_api",
    "_distributed",
    "_fused",
    "_linear",
    "_model",
    "_module",
    "_prepack",
    "_scheme",
    "_table",
    "_tune",
)


def pin_names(package: ModuleType) -> None:
    """New pickles name each public class and function by the package, and old ones are sent there."""
    for name in package.__all__:
        if callable(value := getattr(package, name)):
            value.__module__ = package.__name__
    sys.modules.update({f"{package.__name__}.{name}": package for name in _FORMER_MODULES})
