"""Which layers serving engines join into one weight, and so need alike."""

import re

# By the last parts of their names, in the order of their rows.
_JOINS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_LAST_STEPS = re.compile(r"(o|out|output|down|c)(_proj|_linear)?|w2|wo|fc2|dense|proj")
_EXPERT = re.compile(r"((?:.*\.)?(\w+\.\d+)\.(?:.*\.)?experts)(\.\d+\.\w+)?")


def joined_with(name: str) -> list[str]:
    """The layer and its partners, which may not all exist. Empty if no engine is known to join it."""
    parent, dot, leaf = name.rpartition(".")
    return [parent + dot + each for each in next((names for names in _JOINS if leaf in names), ())]


def may_be_joined(name: str) -> bool:
    """With siblings of the same width. New models bring new names, so only a last step is ruled out."""
    return not _LAST_STEPS.fullmatch(name.rpartition(".")[2])


def experts_of(name: str) -> str | None:
    """The module of experts that has this name, or that holds this projection."""
    return match[1] if (match := _EXPERT.fullmatch(name)) else None


def experts_pattern(name: str) -> str | None:
    """A target of compressed-tensors for all of those experts, whatever an engine calls them."""
    match = _EXPERT.fullmatch(name)
    return rf"re:(.*\.)?{re.escape(match[2])}\.(.*\.)?experts\.\d+\." if match else None
