"""Times the quantizers' options and every preset on large inputs, beside the floor."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

import narrowcast as nc
from narrowcast._tools import shapes
from narrowcast._tools.bench import quantizers
from narrowcast._tools.bench.operations import QUANTIZERS
from narrowcast._tools.bench.quantizer_work import Work
from narrowcast._tools.bench.record import OURS, Record, sizes
from narrowcast._tools.bench.verdict import admit

_PLAIN, _RAGGED = shapes.listed("large")
_BY_ROW = ("fp8_token", "int8_token", "fp8_group128")
_DTYPES = {"fp16": torch.float16, "fp32": torch.float32}
_GAP = 1536
_LIMIT, _TRANSPOSED_LIMIT = 1.25, 1.6


class Case(NamedTuple):
    operation: str
    shape: tuple[int, int] = _PLAIN
    variant: str = ""  # a type of values, "slice", or "tiled" for the scales
    limit: float | None = None  # over the floor


def cases() -> Iterator[Case]:
    yield from (Case(name, limit=_LIMIT) for name in QUANTIZERS if name.endswith("_zp") and name[:3] == "int")
    yield from (Case(f"smoothed_{name}", limit=_LIMIT) for name in _BY_ROW)
    yield from (Case("rms_norm_fp8_token", each, limit=_LIMIT) for each in (*shapes.listed("heads"), _RAGGED))
    yield Case("rms_norm_fp8_token", variant="fp32", limit=_LIMIT)
    yield Case("fp8_block128", _RAGGED, limit=_LIMIT)
    yield from (Case(f"transposed_{name}", limit=_TRANSPOSED_LIMIT) for name in (*_BY_ROW, "fp8_block128"))
    yield from (Case(f"scattered_{name}", shapes.listed("heads")[1]) for name in ("fp8_token", "fp8_static"))
    for name in _BY_ROW:
        yield from (Case(name, shape) for shape in shapes.listed("awkward"))
        yield from (Case(name, variant=variant) for variant in ("slice", *_DTYPES))
    yield from (Case(name) for name in (*nc.PRESETS, "nvfp4_dynamic") if not name.endswith("_zp"))
    yield from (Case(f"dequantize_{name}") for name in nc.PRESETS)
    yield from (Case(name, variant="tiled") for name in ("nvfp4", "mxfp4", "mxfp8"))


def _work(case: Case, device: torch.device) -> Work:
    operation = QUANTIZERS[case.operation]
    if case.variant == "tiled":
        operation = operation._replace(scheme=nc.scheme(operation.scheme, scale_layout="tiled_128x4"))
    dtype = _DTYPES.get(case.variant, torch.bfloat16)
    return Work(operation, case.shape, device, dtype, _GAP if case.variant == "slice" else 0)


def run(record: Record, some: Sequence[Case]) -> None:
    print("Our time over the floor, with a * where it is over its limit\n")
    over = 0
    for case in some:
        work = _work(case, record.device)
        admit(case.operation, case.shape, work.fault())
        us, floor = quantizers.measure(work, {OURS: work.call}, [""], record.failures)[""]
        record.add(case.operation, case.shape, us, case.variant, floor_us=floor, limit=case.limit)
        ratio = us[OURS] / floor
        slow = case.limit is not None and ratio > case.limit
        over += slow
        where = f"{case.operation:30}{sizes(case.shape):12}{case.variant:6}"
        print(f"{where}{us[OURS]:9.2f} µs{ratio:7.2f}{'*' * slow}", flush=True)
        del work
        torch.cuda.empty_cache()
    print(f"\n{over} of {sum(case.limit is not None for case in some)} are over their limit")
