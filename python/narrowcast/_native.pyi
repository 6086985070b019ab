from typing import Any, TypedDict

class FormatFacts(TypedDict):
    bits: int
    storage: str
    has_nan: bool

version: str
backend: str
architectures: str
runtime_major: int
formats: dict[Any, FormatFacts]
activations: tuple[str, ...]

class DeviceFacts(TypedDict):
    name: str
    architecture: str
    multiprocessors: int
    wave_size: int
    dependent_launch: bool
    native_fp8: Any

def validate_scheme(
    code: int, code_max: float | None, min_scale: float | None, amax_limit: float | None
) -> None: ...
def presets() -> tuple[tuple[str, int], ...]: ...
def is_plan(text: str) -> bool: ...
def force_plan(text: str) -> None: ...
def install_table(*entries: tuple[Any, ...]) -> None: ...
def gpu_count() -> int: ...
def gpu_facts(index: int) -> DeviceFacts: ...
def matmul_families(index: int) -> tuple[str, ...]: ...
def prepack_helps(index: int, code: int, has_offset: bool) -> bool: ...
def prepacked_size(shape: tuple[int, ...], code: int, offset_dtype: int) -> int: ...
