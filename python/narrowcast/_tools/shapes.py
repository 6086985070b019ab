"""The sizes in shapes.txt."""

from typing import Any

from narrowcast._tools.lists import lines


def named(name: str) -> dict[str, Any]:
    """A list's entries, each as a number or a tuple. One that has no name is found by its text."""
    entries: dict[str, Any] = {}
    for entry in (word for words in lines("shapes.txt", name) for word in words):
        key, _, text = entry.rpartition("=")
        sizes = tuple(map(int, text.split("x")))
        entries[key or text] = sizes if len(sizes) > 1 else sizes[0]
    return entries


def listed(name: str) -> list[Any]:
    return list(named(name).values())


SHAPES: list[tuple[int, int]] = listed("standard")
LAYERS: list[tuple[int, int]] = listed("layers")
ODD_LAYERS: list[tuple[int, int]] = listed("odd_layers")
DECODE: list[int] = listed("decode")
PREFILL: list[int] = listed("prefill")
ROWS: list[int] = listed("rows")
EXPERTS: dict[str, tuple[int, int, int, int]] = named("experts")
TOKENS: list[int] = listed("tokens")
