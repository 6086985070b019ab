"""Lets a function take its original's keywords beside its own."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def also_spelt(ours: dict[str, str]) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """`ours` maps each other spelling to the parameter's name."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Result:
            renamed: dict[str, Any] = {}
            for spelling, value in keywords.items():
                name = ours.get(spelling, spelling)
                if name in renamed:
                    raise TypeError(f"{name} was given 2 times; pass it once, under either spelling")
                renamed[name] = value
            return function(*arguments, **renamed)

        return call

    return decorate
