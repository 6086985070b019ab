"""Keeps a kernel that is fast and wrong out of the results."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence

from narrowcast._tools.bench.record import sizes


def admit(name: str, shape: Sequence[int], fault: str | None) -> None:
    if fault is not None:
        raise RuntimeError(f"{name} is wrong at {sizes(shape)}: {fault}")


@contextlib.contextmanager
def excusing(name: str, where: str, failures: list[str], *, peer: bool = True) -> Iterator[None]:
    """A peer can fail in any way. That is not ours to mend, so only our own failure ends the run."""
    try:
        yield
    except Exception as error:
        if not peer:
            raise
        failures.append(f"{name} at {where}: {traceback.format_exc()}")
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        print(f"{name} failed at {where}, and is left out: {reason}", flush=True)
