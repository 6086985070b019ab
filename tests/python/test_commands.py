"""narrowcast info, verify and bench."""

import functools
import json
import subprocess
import sys

import pytest
import torch

import narrowcast as nc
from narrowcast._cli import main
from narrowcast._core import library


def test_info_names_the_build_and_each_gpu():
    lines = subprocess.check_output([sys.executable, "-m", "narrowcast", "info"], text=True).splitlines()
    assert lines[0].split() == ["narrowcast", nc.__version__]
    assert library.native.architectures in lines[1]
    assert torch.__version__ in lines[2]
    if torch.cuda.is_available():
        assert torch.cuda.get_device_name(0) in lines[4]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("disabled", "ending"),
    [("sm90,mma,library", "matmul families: general"), ("sm9", "can be switched off are: sm90 mma library")],
)
def test_info_shows_what_is_switched_off(monkeypatch, disabled, ending):
    monkeypatch.setenv("NARROWCAST_DISABLE", disabled)
    lines = subprocess.check_output([sys.executable, "-m", "narrowcast", "info"], text=True).splitlines()
    assert ending in lines[4]


@pytest.mark.parametrize(
    ("built", "cuda", "hip", "advice"),
    [
        ("cuda", "13.0", None, None),
        ("cuda", None, None, "this torch is CPU-only"),
        ("cuda", None, "7.1", "set NARROWCAST_BACKEND=hip"),
        ("none", "13.0", None, "set NARROWCAST_BACKEND=cuda"),
    ],
)
def test_info_says_how_to_mend_a_build_for_another_torch(monkeypatch, capsys, built, cuda, hip, advice):
    monkeypatch.setattr(library.native, "backend", built)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert main(["info"]) == 0
    problems = [line for line in capsys.readouterr().out.splitlines() if line.startswith("problem")]
    assert [advice in line for line in problems] == ([True] if advice else [])


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("torch.__version__ = '2.10.0'", "upgrade torch"),
        ("sys.modules['narrowcast._native'] = None", "install it again"),
    ],
)
def test_an_import_that_cannot_work_says_what_to_do(before, message):
    code = f"import sys, torch; {before}; import narrowcast"
    assert message in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_verify_passes(device, capsys):
    assert main(["verify", "--quick", f"--device={device}"]) == 0
    out = capsys.readouterr().out
    names = "quantize dequantize rms_norm_quantize gated_quantize amax cast with_layout to_fnuz"
    names += " linear gated_linear route sort_by_expert combine grouped_linear grouped_gated_linear Experts"
    assert {line.split()[0] for line in out.splitlines() if line.endswith("  ok")} == set(names.split())
    assert ("No GPU is checked" in out) == (device.type == "cpu")


@pytest.mark.parametrize(
    ("function", "only"),
    [("rms_norm_quantize", "rms_norm_quantize fp8_token as e5m2"), ("linear", "by prepacked mxfp4")],
)
def test_verify_finds_one_wrong_bit(device, monkeypatch, capsys, function, only):
    right = getattr(nc, function)

    def wrong(*arguments, **keywords):
        result = right(*arguments, **keywords)
        result.data.view(torch.uint8)[-1:, :1] ^= 1
        return result

    monkeypatch.setattr(nc, function, wrong)
    assert main(["verify", "--quick", f"--device={device}", f"--only={only}"]) == 1
    assert "FAILED" in capsys.readouterr().out


def swapping_two_ids(right, *arguments, **keywords):
    ids, weights = right(*arguments, **keywords)
    ids[-1:] = ids[-1:].roll(1, 1)
    return ids, weights


def reversing_the_sources(right, *arguments, **keywords):
    segments = right(*arguments, **keywords)
    return segments._replace(sources=segments.sources.flip(0))


def reading_skipped_slots(right, rows, segments, weights):
    return right(rows, segments._replace(slot_rows=segments.slot_rows.clamp(min=0)), weights)


def writing_past_a_count(right, a, w, segments, *biases, **keywords):
    return right(a, w, segments._replace(counts=segments.counts.clamp(min=1)), *biases, **keywords)


def with_one_experts_scale(right, a, w_gate, w_up, *arguments, **keywords):
    w_up = nc.Quantized(w_up.data, w_up.scale[:1], w_up.scheme)
    return right(a, w_gate, w_up, *arguments, **keywords)


def without_the_clamp(right, *weights, nonlinearity, **keywords):
    if isinstance(nonlinearity, nc.SwiGLU):
        nonlinearity = nc.SwiGLU(nonlinearity.alpha, None, nonlinearity.up_offset)
    return right(*weights, nonlinearity=nonlinearity, **keywords)


@pytest.mark.parametrize(
    ("only", "wrong", "message"),
    [
        ("route sigmoid", swapping_two_ids, "ids differ"),
        ("sort_by_expert int64", reversing_the_sources, "sources differ"),
        ("combine int32", reading_skipped_slots, "out of bounds"),
        ("grouped_linear int8_group128", writing_past_a_count, "outside the segments"),
        ("grouped_gated_linear fp8_tensor", with_one_experts_scale, "out of bounds"),
        ("Experts fp8_group128 by", without_the_clamp, "tokens are out of bounds"),
    ],
)
def test_verify_finds_faults_in_experts(device, monkeypatch, capsys, only, wrong, message):
    function = only.split()[0]
    monkeypatch.setattr(nc, function, functools.partial(wrong, getattr(nc, function)))
    assert main(["verify", "--quick", f"--device={device}", f"--only={only}"]) == 1
    assert message in capsys.readouterr().out


@pytest.mark.gpu
def test_verify_reaches_every_grouped_tile(monkeypatch):
    if "sm90" not in library.native.matmul_families(0):
        pytest.skip("these are sm90's tiles")
    plans, force = set(), library.native.force_plan
    monkeypatch.setattr(library.native, "force_plan", lambda plan: (plans.add(plan), force(plan)))
    for scheme in ("fp8_group128 by fp8_block128", "16 bits by prepacked mxfp4"):
        plans.clear()
        assert main(["verify", "--quick", f"--only=grouped_gated_linear {scheme}"]) == 0
        assert {"narrow:32x128:1", "narrow:32x128:2", "wide:128x256:1"} <= plans


def test_verify_does_not_pass_what_it_could_not_run(monkeypatch, capsys):
    def no_room(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(nc, "amax", no_room)
    assert main(["verify", "--device=cpu", "--only=amax"]) == 1
    assert "did not fit in memory" in capsys.readouterr().out
    assert main(["verify", "--only=nothing"]) == 1


def test_bench_times_the_quantizers(device, tmp_path):
    options = [
        "--shapes",
        "4x256",
        "--peers",
        "eager",
        f"--device={device}",
        f"--json={tmp_path / 'out.json'}",
    ]
    assert main(["bench", "quantize", "--ops", "int8_token", "mxfp4", *options]) == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert {each["variant"] for each in results} == {"", *["between"] * (device.type == "cuda")}
    results = [each for each in results if each["variant"] == ""]
    assert [(each["operation"], list(each["us"])) for each in results] == [
        (name, ["narrowcast", "eager"]) for name in ("int8_token", "mxfp4")
    ]
    assert all(each["bytes_differing"]["eager"] < 0.01 for each in results)


@pytest.mark.gpu
def test_bench_times_the_matmuls(capsys):
    assert (
        main(["bench", "linear", "--ops", "fp8_token", "weights_nvfp4", "--layers", "256x512", "--rows", "3"])
        == 0
    )
    assert "linear_fp8_token 3x256x512: narrowcast" in capsys.readouterr().out


@pytest.mark.gpu
def test_bench_times_the_experts(tmp_path):
    options = ["--layers=16x2x512x256", "--peers=torch", f"--json={tmp_path / 'out.json'}"]
    assert main(["bench", "experts", *options, "--tokens", "1", "300"]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert len(report["results"]) == 8 * 3
    assert all(each["us"]["narrowcast"] > each["floor_us"] for each in report["results"])
    assert report["failures"] == [] or torch.cuda.get_device_capability() != (9, 0)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--layers=4x8x64x64", "K at most E"), ("--layers=llama", "mixtral"), ("--tokens=0", "positive")],
)
def test_bench_experts_refuses_bad_arguments(option, message, capsys):
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(["bench", "experts", option]))
    assert message in capsys.readouterr().err
