"""Streams, graphs, memory and large tensors."""

import pytest
import torch

import narrowcast as nc
from helpers import assert_same_bytes, assert_same_quantized, randn

pytestmark = pytest.mark.gpu


def every_operation(x, count):
    results = [nc.quantize(x, preset) for preset in nc.PRESETS]
    results += [
        nc.quantize(x, "fp8_tensor", scale=0.02),
        nc.quantize(x, "nvfp4", global_scale=0.01).with_layout("tiled_128x4"),
        nc.quantize(x, "int8_tensor", amax=3.0, num_rows=count, channel_scale=x[0]),
        nc.quantize(x.T, "fp8_token").to_fnuz(),
    ]
    return [*map(nc.dequantize, results), nc.amax(x), nc.cast(x, "e5m2")]


def assert_matches_the_cpu(results, x, count):
    for actual, expected in zip(results, every_operation(x.cpu(), count.cpu()), strict=True):
        assert_same_bytes(actual, expected)


def test_a_graph_captured_on_a_side_stream_follows_its_input():
    x = randn(40, 4096, device="cuda")
    count = torch.tensor([40], dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results = every_operation(x, count)
    for size in (100, 0.1):
        x.copy_(randn(40, 4096) * size)
        graph.replay()
        assert_matches_the_cpu(results, x, count)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_synchronises():
    x = randn(40, 4096, device="cuda")
    count = torch.tensor([40], dtype=torch.int32, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = every_operation(x, count)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches_the_cpu(results, x, count)


def test_two_streams_share_no_scratch():
    inputs = [randn(16, 4096, device="cuda") * size for size in (1, 50)]
    expected = [nc.quantize(x, "int8_tensor").data for x in inputs]
    wrong = [torch.zeros(16, 4096, dtype=torch.bool, device="cuda") for _ in inputs]
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    for _ in range(5000):
        for i, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                wrong[i] |= nc.quantize(inputs[i], "int8_tensor").data != expected[i]
    torch.cuda.synchronize()
    assert not any(flags.any() for flags in wrong)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_launch_follows_the_tensors_device():
    x = randn(40, 4096, device="cuda:1")
    with torch.cuda.device(0):
        q = nc.quantize(x, "fp8_tensor")
        assert torch.cuda.current_device() == 0
    assert_same_quantized(q, nc.quantize(x.cpu(), "fp8_tensor"))


@pytest.mark.parametrize("preset", nc.PRESETS)
def test_a_column_slice_needs_no_memory_but_the_workspace(preset):
    x = randn(512, 2112, device="cuda")[:, 1536:2048]
    torch.cuda.reset_peak_memory_stats()
    q = nc.quantize(x, preset)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 8192
    assert_same_quantized(q, nc.quantize(x.cpu().contiguous(), preset))


@pytest.mark.parametrize("shape", [(262145, 8192), (1048577, 128), (2**26 + 1, 8)])
@pytest.mark.parametrize("preset", ["fp8_tensor", "int8_token", "fp8_group128", "fp8_block128", "nvfp4"])
@pytest.mark.usefixtures("large_gpu")
def test_every_row_of_a_huge_tensor(preset, shape):
    # One band of rows over and over, and a last row that holds the tensor's amax.
    rows, columns = shape
    band = randn(129, columns)
    band[-1] *= 100
    x = torch.cat([band[:128].cuda().repeat(rows // 128, 1), band[128:].cuda()])
    values = nc.dequantize(nc.quantize(x, preset), out=x)
    expected = nc.dequantize(nc.quantize(band, preset), torch.bfloat16).cuda()
    assert (values[:-1].view(-1, 128, columns) == expected[:128]).all()
    assert torch.equal(values[-1], expected[-1])
