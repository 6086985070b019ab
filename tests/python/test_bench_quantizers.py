"""narrowcast bench quantize, paths, search and host: their checks, their floor and their summaries."""

import json
import sys

import pytest
import torch

import narrowcast as nc
from narrowcast._cli import main
from narrowcast._tools import shapes, timing
from narrowcast._tools.bench import host, paths, quantizer_peers, quantizers, search
from narrowcast._tools.bench.operations import QUANTIZERS
from narrowcast._tools.bench.quantizer_work import Work
from narrowcast._tools.bench.record import Record


def one_code_off(codes, scales):
    # The lowest bit could be the other side of a tie.
    codes.view(torch.uint8)[-1, -1] ^= 4
    return codes, scales


def one_scale_off(codes, scales):
    if scales.itemsize == 1:
        scales.view(torch.uint8).view(-1)[-1] -= 2
    else:
        scales.view(-1)[-1] *= 1.04
    return codes, scales


def test_every_preset_is_an_operation():
    assert {name: QUANTIZERS[name].scheme for name in nc.PRESETS} == dict(nc.PRESETS)


@pytest.mark.parametrize("operation", QUANTIZERS)
def test_every_operation_is_right_on_a_ragged_shape_and_must_write(device, monkeypatch, operation):
    work = Work(QUANTIZERS[operation], (300, 166), device)
    assert work.fault() is None
    monkeypatch.setattr(work, "call", lambda _: None)
    assert "are not the reference's" in work.fault()


@pytest.mark.parametrize(("damage", "part"), [(one_code_off, "codes"), (one_scale_off, "scales")])
@pytest.mark.parametrize("operation", [*quantizer_peers.OPERATIONS, "fp8_block128", "searched_nvfp4_dynamic"])
def test_one_wrong_code_or_scale_of_ours_ends_the_run(device, monkeypatch, operation, damage, part):
    work = Work(QUANTIZERS[operation], (300, 256), device)
    right, (_, out) = work.call, work.operands[0]
    monkeypatch.setattr(work, "call", lambda index: (right(index), damage(out.data, out.scale)))
    with pytest.raises(RuntimeError, match=f"^{operation} is wrong at 300x256: 1 of .* {part} "):
        quantizers.checked_calls(work, [], [])


@pytest.mark.parametrize("operation", ["int8_token_zp", "rms_norm_int8_token_zp"])
def test_a_wrong_zero_point_is_found(device, monkeypatch, operation):
    work = Work(QUANTIZERS[operation], (3, 256), device)
    right, (_, out) = work.call, work.operands[0]
    monkeypatch.setattr(work, "call", lambda index: (right(index), out.zero_point[-1].add_(5)))
    assert "sampled zero points" in work.fault()


@pytest.mark.parametrize("operation", quantizer_peers.OPERATIONS)
def test_every_installed_peer_is_right(device, operation):
    wanted = [name for name in quantizer_peers.PEERS if quantizer_peers.can_run(name, device)]
    wanted.remove("compile")
    failures = []
    calls, _ = quantizers.checked_calls(Work(QUANTIZERS[operation], (300, 512), device), wanted, failures)
    assert failures == []
    assert "eager" in calls


def test_peers_that_are_wrong_or_broken_or_idle_are_left_out(device, monkeypatch):
    right = quantizer_peers.PEERS["eager"](None, None)["int8_token"]
    peers = {
        "wrong": lambda *tensors: one_code_off(*right(*tensors)),
        "broken": lambda x, *_: x.missing,
        "idle": lambda _, *out: out,
        "right": right,
    }
    for name, peer in peers.items():
        monkeypatch.setitem(quantizer_peers.PEERS, name, lambda *_, peer=peer: {"int8_token": peer})
    failures = []
    calls, _ = quantizers.checked_calls(Work(QUANTIZERS["int8_token"], (2, 128), device), [*peers], failures)
    assert list(calls) == ["narrowcast", "right"]
    assert [each.split()[0] for each in failures] == ["wrong", "broken", "idle"]


@pytest.mark.parametrize("width", [2, 4, 8])
@pytest.mark.parametrize("writes_values", [False, True])
def test_the_floor_writes_every_unit_and_no_more(device, width, writes_values):
    generator = torch.Generator().manual_seed(0)
    before = [torch.randint(256, (301, each), generator=generator).byte().to(device) for each in (16, width)]
    after = [each.clone() for each in before]
    torch.ops.narrowcast.move_bytes(after[0][:-1], after[1][:-1], writes_values)
    changed = [(old != new).any(1).tolist() for old, new in zip(before, after, strict=True)]
    assert changed[writes_values] == [False] * 301
    assert changed[not writes_values] == [True] * 300 + [False]
    with pytest.raises((ValueError, RuntimeError), match="the floor needs"):
        torch.ops.narrowcast.move_bytes(after[0], after[1][:-1], writes_values)


def test_the_summary_has_means_and_worst_shapes_for_both_ways(capsys):
    record = Record(torch.device("cpu"))
    for way, more in (("", 0), ("between", 2)):
        record.add("mxfp4", (1, 8), {"narrowcast": 2 + more, "vllm": 8, "sglang": 16}, way, floor_us=2)
        record.add("mxfp4", (2, 8), {"narrowcast": 8, "vllm": 32, "sglang": 2}, way, floor_us=2)
    quantizers.summarise(record.results)
    rows = [" ".join(line.split()[1:]) for line in capsys.readouterr().out.splitlines() if "mxfp4" in line]
    assert rows == ["2.000 4.000 at 2x8 1.000 0.250 at 2x8", "2.828 4.000 at 2x8 0.707 0.250 at 2x8"]


def test_the_command_takes_any_size(device, tmp_path, capsys):
    options = [
        "bench",
        "quantize",
        f"--device={device}",
        "--peers",
        "eager",
        "sgl_kernel",
        "--shapes",
        "3x77",
    ]
    assert main([*options, "2x128", "--ops=fp8_group128", f"--json={tmp_path / 'out.json'}"]) == 0
    odd, *_, even = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (list(odd["us"]), odd["shape"]) == (["narrowcast"], [3, 77])
    assert even["us"]["eager"] > even["floor_us"] > 0
    assert main([*options, "--ops=mxfp4", "--check-only"]) == 0
    assert capsys.readouterr().out.endswith("mxfp4 3x77: right are narrowcast\n")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--ops=silu_fp8_tensor", "after a prefix that it can take"),
        ("--ops=silu_mxfp4", "K must be even"),
        ("--shapes=0x8", "a shape such as"),
        ("--json=no/such/file.json", "no/such is not a folder"),
    ],
)
def test_the_command_refuses_bad_arguments(option, message, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(["bench", "quantize", "--shapes=2x7", option]))
    assert message in capsys.readouterr().err


def test_paths_marks_what_is_over_its_limit(device, monkeypatch, capsys):
    monkeypatch.setattr(timing, "median_times", lambda *_: [3.0, 2.0])
    cases = [case._replace(shape=(130, 172)) for case in paths.cases()]
    paths.run(record := Record(device), cases)
    assert [each["operation"] for each in record.results] == [case.operation for case in cases]
    marked = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.endswith("1.50*")}
    assert {"smoothed_int8_token", "int8_token_zp", "fp8_block128"} <= marked
    assert not any(name.startswith("transposed") for name in marked)


def test_search_covers_every_weight_of_the_model(device, monkeypatch):
    model = shapes.named(search.MODEL)
    assert 32 * sum(n * k for n, k in search.weight_shapes(model)) == 6_979_321_856
    small = model | {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 96, "head_dim": 2}
    searched, quantize = [], nc.quantize

    def counting(x, *arguments, **options):
        searched.append(x.numel() * ("importance" in options and "out" in options))
        return quantize(x, *arguments, **options)

    monkeypatch.setattr(nc, "quantize", counting)
    search.run(record := Record(device), ["searched_int4_group128"], small)
    checked = sum(n * k for n, k in {*search.weight_shapes(small)})
    assert record.results[0]["shape"] == [sum(searched) - checked]


def test_host_times_each_call_beside_torch(device, monkeypatch):
    monkeypatch.setattr(host, "_CALLS", 1)
    host.run(record := Record(device))
    assert [list(each["us"])[1] for each in record.results] == ["torch.abs"] * 8 + ["nn.Linear"] * 2
