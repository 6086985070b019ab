"""Keeps a kernel that is fast and wrong out of the results."""

from collections.abc import Sequence


def admit(name: str, shape: Sequence[int], fault: str | None, *, peer: bool = False) -> bool:
    """Whether to time it. A peer's fault is not ours to mend, so only that does not end the run."""
    if fault is None:
        return True
    message = f"{name} is wrong at {'x'.join(map(str, shape))}: {fault}"
    if not peer:
        raise RuntimeError(message)
    print(f"{message}; it is left out")
    return False


def leave_out(name: str, where: str, error: Exception) -> None:
    reason = f"{type(error).__name__}: {error}".splitlines()[0]
    print(f"{name} failed at {where}, and is left out: {reason}", flush=True)
