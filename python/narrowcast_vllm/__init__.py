"""The entry point of the plug-in for vLLM. Outside narrowcast, it imports nothing when it is off."""

import os

SETTING = "NARROWCAST_VLLM"


def register() -> None:
    """vLLM calls this in each of its processes."""
    value = os.environ.get(SETTING) or "0"
    if value not in ("0", "1", "all"):
        raise ValueError(f"{SETTING} is {value!r}; it must be 0, 1 or all")
    if value != "0":
        from narrowcast._vllm import switch_on

        switch_on(also_untuned=value == "all")
