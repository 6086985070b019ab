from typing import Any

version: str
backend: str
architectures: str
runtime_major: int

def validate_scheme(
    code: int, code_max: float | None, min_scale: float | None, amax_limit: float | None
) -> None: ...
def presets() -> dict[str, tuple[Any, ...]]: ...
def native_fp8(index: int) -> Any: ...
