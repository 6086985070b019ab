"""Threads, streams, long runs, failures and huge tensors."""

import contextlib
import gc
import json
import random
import re
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import narrowcast as nc
from helpers import assert_same_bytes, randn
from narrowcast._tools.verify import quantizers
from narrowcast._tools.verify.inputs import SCHEMES, Input

TABLE = Path(__file__).parent / "fixtures" / "tuning-v1.json"


def operations(x):
    """One for each way through the bindings. Each returns a tensor."""
    q, packed = nc.quantize(x, "fp8_token"), nc.prepack(nc.quantize(x, "int4_group128"))
    shifted, w = nc.quantize(x, nc.scheme("int8_token", zero_point=True)), nc.quantize(x, "int8_token")
    out, mx = nc.quantize(x, "fp8_token"), nc.quantize(x, "mxfp4")
    return [
        lambda: nc.quantize(x, "fp8_tensor").data,
        lambda: nc.quantize(x, "nvfp4").data,
        lambda: nc.quantize(x.T, "int8_token", num_rows=x.shape[1]).data,
        lambda: nc.quantize(x, "fp8_token", out=out).data,
        lambda: nc.rms_norm_quantize(x, x[0], "fp8_group128").data,
        lambda: nc.gated_quantize(x, "mxfp8").data,
        lambda: nc.dequantize(q),
        lambda: nc.amax(x),
        lambda: nc.cast(x, "e5m2"),
        lambda: mx.with_layout("tiled_8x4").scale,
        lambda: q.to_fnuz().data,
        lambda: nc.linear(q, q),
        lambda: nc.linear(shifted, w),
        lambda: nc.gated_linear(x, packed, packed),
        lambda: packed.unpack().data,
    ]


def refusals(x):
    """These fail in C++, some after it has copied or allocated."""
    q, narrow = nc.quantize(x, "fp8_token"), nc.quantize(x[:, :64], "fp8_token")
    return [
        lambda: nc.quantize(x.T, "fp8_tensor", channel_scale=x[0]),
        lambda: nc.quantize(x, "fp8_token", out=narrow),
        lambda: nc.rms_norm_quantize(x, x[0], "fp8_token", residual=x),
        lambda: nc.linear(q, narrow),
        lambda: nc.linear(q, q, x[0]),
    ]


def refuse(call):
    with contextlib.suppress(ValueError):
        call()
        pytest.fail("the call was accepted")


def test_threads_on_their_own_streams_agree_with_one_thread(device):
    threads, rounds = 8, 200 if device.type == "cuda" else 8
    inputs = [
        randn(40, 2048 if device.type == "cuda" else 256, device=device) * (1 + i) for i in range(threads)
    ]
    expected = [[call().clone().view(torch.uint8) for call in operations(x)] for x in inputs]
    start = threading.Barrier(threads)
    if device.type == "cuda":
        torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            calls, bad = operations(inputs[index]), refusals(inputs[index])
            wrong = torch.zeros((), dtype=torch.bool, device=device)
            start.wait(60)
            for step in range(rounds):
                for call, right in zip(calls, expected[index], strict=True):
                    wrong |= (call().view(torch.uint8) != right).any()
                refuse(bad[step % len(bad)])
                if index == 0:
                    nc.load_tuning(TABLE if step % 2 else None)
            return bool(wrong)

    try:
        with warnings.catch_warnings(), ThreadPoolExecutor(threads) as pool:
            warnings.simplefilter("ignore", nc.TuningWarning)
            assert not any(pool.map(work, range(threads)))
    finally:
        nc.load_tuning()


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's memory counters")
def test_100000_calls_leak_nothing(device):
    x = randn(2, 128, device=device)
    calls, bad = operations(x), refusals(x)

    def usage_after(count):
        for step in range(count):
            calls[step % len(calls)]()
            if step % 20 == 0:
                refuse(bad[step // 20 % len(bad)])
        gc.collect()
        resident = 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        on_gpu = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) if x.is_cuda else None
        return resident, sys.getallocatedblocks(), (sys.getrefcount(x), x._use_count(), on_gpu)

    before, after = usage_after(5000), usage_after(100_000)
    # One tensor lost by one of these calls would come to several times this.
    assert after[0] - before[0] < 2**19
    assert after[1] - before[1] < 500
    assert after[2] == before[2]


def test_failures_leave_every_operation_usable(device):
    x = randn(8, 4096, device=device)
    calls = operations(x)
    expected = [call().clone() for call in calls]
    for call in refusals(x):
        refuse(call)
    # Each needs a terabyte. A CPU may promise that much, and then end the process.
    if x.is_cuda:
        tall = nc.Quantized(x[:1, :16].to(torch.int8).expand(2**19, 16), 1.0, "int8_tensor")
        wide = x[:1, :1].float().expand(2**26, 4096)
        for call in (
            lambda: nc.linear(tall, tall, out_dtype=torch.float32),
            lambda: nc.gated_quantize(wide, "fp8_token"),
            lambda: nc.amax(wide),
        ):
            with pytest.raises(torch.OutOfMemoryError):
                call()
    for call, right in zip(calls, expected, strict=True):
        assert_same_bytes(call(), right)


def test_any_damage_to_a_tuning_table_gives_a_warning_at_worst(tmp_path):
    rng, path, whole = random.Random(0), tmp_path / "tuning.json", TABLE.read_bytes()
    strange = [
        None,
        True,
        -1,
        2**63,
        2**63 - 1,
        1.0,
        float("nan"),
        "",
        "\0",
        "\udc80",
        "wide:1x1:" + "9" * 30,
        [],
        {},
    ]
    warned = 0
    try:
        for _ in range(2000):
            table = json.loads(whole)
            for _ in range(rng.randrange(3)):
                owner = rng.choice([table, *json.loads(whole)["entries"]])
                owner[rng.choice(list(owner))] = rng.choice(strange)
                if owner is not table and isinstance(table["entries"], list):
                    table["entries"] = [*table["entries"], owner]
            data = bytearray(json.dumps(table).encode())
            for _ in range(rng.choice([0, 0, 1, 5])):
                at = rng.randrange(len(data))
                data[at : at + rng.randrange(4)] = rng.choice(
                    [rng.randbytes(2), b"9" * 5000, b"\\", b'"', b""]
                )
            path.write_bytes(data)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                nc.load_tuning(path)
            assert all(
                each.category is nc.TuningWarning and str(path) in str(each.message) for each in caught
            )
            warned += bool(caught)
    finally:
        nc.load_tuning()
    assert 1000 < warned < 1900


# Its last row begins past 2^31 elements. Between them, these and test_gpu.py's reach every family of kernels.
HUGE, HUGE_RAGGED = Input(2**19 + 1, 4096), Input(2**19 + 1, 4097, gap=1)
PAST_TWO_TO_THE_31 = {
    "static": (quantizers.quantize, SCHEMES["fp8_tensor"], {"scale": 0.02}, HUGE),
    "ragged rows": (quantizers.quantize, SCHEMES["fp8_token"], {}, HUGE_RAGGED),
    "ragged groups": (quantizers.quantize, SCHEMES["fp8_group128"], {}, HUGE_RAGGED),
    "long rows": (quantizers.quantize, SCHEMES["int8_token"], {}, Input(2**14 + 1, 2**17)),
    "row slices": (quantizers.quantize, SCHEMES["fp8_token"], {}, Input(3, 8192, gap=2**30)),
    "general": (quantizers.quantize, SCHEMES["int4/32, zero point"], {}, HUGE_RAGGED),
    "tiled": (quantizers.quantize, SCHEMES["nvfp4, tiled_128x4"], {}, HUGE),
    "general dequantize": (quantizers.dequantize, SCHEMES["int8_token, zero point"], HUGE_RAGGED),
    "norm": (quantizers.norm, SCHEMES["fp8_token"], {}, HUGE),
    "general norm": (quantizers.norm, SCHEMES["fp8_group128"], {}, HUGE_RAGGED),
    "gate": (quantizers.gate, SCHEMES["fp8_group128"], {}, "silu", HUGE),
    "gated rows": (quantizers.gate, SCHEMES["int8_token"], {}, "gelu", HUGE),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", PAST_TWO_TO_THE_31)
def test_past_two_to_the_31(large_gpu, name):
    check, *arguments = PAST_TWO_TO_THE_31[name]
    check(large_gpu, *arguments)


@pytest.mark.gpu
def test_the_other_kernels_past_two_to_the_31(large_gpu):
    x = HUGE.make(large_gpu)
    x[-1, -1] = 1000
    assert nc.amax(x).item() == 1000
    assert_same_bytes(nc.cast(x, "hif8")[-2:], nc.cast(x[-2:].cpu(), "hif8"))
    q = nc.quantize(x, "fp8_token")
    assert_same_bytes(q.to_fnuz().data[-2:], nc.quantize(x[-2:].cpu(), "fp8_token").to_fnuz().data)
    # Rows of 4095 bytes take the portable matmul.
    a = nc.quantize(x[:, 1:], "int8_token")
    w = nc.quantize(x[:16, 1:], "int8_token")
    torch.testing.assert_close(
        nc.linear(a, w)[-2:].cpu(), nc.linear(nc.quantize(x[-2:, 1:], "int8_token").to("cpu"), w.to("cpu"))
    )
    del x, q, a
    scales = torch.randint(0, 255, (2**21 + 1, 1024), dtype=torch.uint8, device=large_gpu)
    codes = scales.new_zeros(1, 8192).expand(len(scales), -1)
    q = nc.Quantized(codes, scales, nc.Scheme("e2m1", (1, 16), "e8m0", "up"))
    assert torch.equal(q.with_layout("tiled_128x4").with_layout("row_major").scale.view(torch.uint8), scales)
