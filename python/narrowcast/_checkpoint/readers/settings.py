"""Checks of a checkpoint's settings, and the rules that give some layers settings of their own."""

import fnmatch
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Generic, TypeVar

from narrowcast._checkpoint.layer import LayerParts, StoredLayer
from narrowcast._core.blocks import Block

Settings = dict[str, Any]
Read = Callable[[StoredLayer], LayerParts]
# Layers with equal settings get the same function, so that one of them can be tried for all.
Choose = Callable[[StoredLayer], Read]
T = TypeVar("T")

WHOLE, ROW = (-1, -1), (1, -1)
_OPERATOR = re.compile(r"[(\[{?|+]|\\\.\*")
_WHOLE_NUMBER = re.compile(r"(?:\\\.|[A-Za-z_]\.)(\d+)(?=\\\.\\?\w|\.[A-Za-z_]|\\\.$|\\\.\.\*)")


class UnlistedError(ValueError):
    """The settings say nothing of a quantized layer."""

    def __init__(self, layer: StoredLayer, where: str) -> None:
        super().__init__(f"{layer.names[-1]} is quantized, but is {where}")


def refusal(name: str, value: Any, needed: str) -> ValueError:
    return ValueError(f"the checkpoint's {name} is {value!r}; narrowcast reads {needed}")


def choice(settings: Settings, name: str, known: Collection[Any], default: Any = None) -> Any:
    value = default if settings.get(name) is None else settings[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in list(known):
        raise refusal(name, settings.get(name), " or ".join(map(repr, known)))
    return value


def as_object(name: str, value: Any) -> Settings:
    if not isinstance(value, dict):
        raise refusal(name, value, "a JSON object")
    return value


def object_in(settings: Settings, name: str) -> Settings:
    """It may be absent, or null."""
    return as_object(name, settings.get(name) or {})


def as_block(name: str, value: Any) -> Block:
    if not isinstance(value, list) or len(value) != 2 or not all(type(n) is int and n > 0 for n in value):
        raise refusal(name, value, "two positive integers")
    return value[0], value[1]


def group_in(settings: Settings, default: int | None = None) -> Block:
    size = default if settings.get("group_size") is None else settings["group_size"]
    if type(size) is not int or not (size > 0 or size == -1):
        raise refusal("group_size", size, "a positive integer, or -1")
    return 1, size


def refuse_rotations(settings: Settings, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise ValueError(f"the checkpoint has a {name}; narrowcast does not apply its rotations")


def for_all(read: Read) -> Choose:
    return lambda _: read


def for_each(settings_of: Callable[[StoredLayer], Settings], build: Callable[[Settings], Read]) -> Choose:
    """Settings are checked when a layer needs them, since they may be for layers that the model lacks."""
    built: dict[str, Read] = {}
    # The value keeps the object alive, and so its id unique.
    seen: dict[int, tuple[Settings, Read]] = {}

    def choose(layer: StoredLayer) -> Read:
        if id(settings := settings_of(layer)) not in seen:
            # A group lists every layer that it is for.
            text = json.dumps({key: value for key, value in settings.items() if key != "targets"})
            try:
                built[text] = built.get(text) or build(settings)
            except ValueError as error:
                raise ValueError(f"for {layer.names[-1]}, {error}") from None
            seen[id(settings)] = settings, built[text]
        return seen[id(settings)][1]

    return choose


def with_parents(names: Iterable[str]) -> Iterator[str]:
    for name in names:
        while name:
            yield name
            name = name.rpartition(".")[0]


class Patterns(Generic[T]):
    """The value of the first pattern that matches the start of a name.

    A checkpoint may have a pattern for each of its experts. So patterns are filed under the numbers of the
    layer and the expert that they spell out, and a name meets only those that its own numbers allow.
    """

    def __init__(self) -> None:
        self._filed: dict[tuple[str, ...], list[tuple[int, re.Pattern[str], T]]] = {}
        self._count = 0

    def add_regex(self, setting: str, pattern: str, value: T) -> None:
        try:
            compiled = re.compile(pattern)
        except re.error:
            raise refusal(setting, pattern, "a valid regular expression") from None
        self._add(pattern, compiled, value)

    def add_glob(self, pattern: str, value: T) -> None:
        spelling = pattern.replace(".", r"\.").replace("*", ".*")
        self._add(spelling, re.compile(fnmatch.translate(pattern)), value)

    def _add(self, spelling: str, compiled: re.Pattern[str], value: T) -> None:
        has_branches = "|" in re.sub(r"\([^()]*\)", "", spelling)
        # An operator may make the character before it optional, so that one is dropped too.
        head, *rest = _OPERATOR.split(spelling, maxsplit=1)
        numbers = () if has_branches else tuple(_WHOLE_NUMBER.findall(head[:-1] if rest else head)[:2])
        self._filed.setdefault(numbers, []).append((self._count, compiled, value))
        self._count += 1

    def first(self, names: Iterable[str]) -> T | None:
        found = {}
        for name in names if self._count else ():
            numbers = [part for part in name.split(".") if part.isdigit()]
            for key in [(), *zip(numbers, strict=True), *itertools.combinations(numbers, 2)]:
                for rank, pattern, value in self._filed.get(key, ()):
                    if pattern.match(name):
                        found[rank] = value
                        break
        return found[min(found)] if found else None
