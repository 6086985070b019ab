"""Reads the lists that this package shares with the benchmarks' binary."""

from pathlib import Path


def lines(file: str, first_word: str) -> list[list[str]]:
    """The other words of each line that starts with that one."""
    every = map(str.split, Path(__file__).with_name(file).read_text(encoding="utf-8").splitlines())
    return [words[1:] for words in every if words[:1] == [first_word]]
