"""narrowcast eval."""

import json

import pytest
import torch

import narrowcast as nc
from checkpoints import TEXT, small_model, small_t5, transformers, with_tokenizer
from narrowcast._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*(transformers|vLLM)")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    return with_tokenizer(small_model(dtype=torch.float32, initializer_range=0.2), tmp_path / "float")


def results(capsys, model, *options, device="cpu"):
    text = model.with_name("text")
    assert (
        main(["eval", str(model), "--text", str(text), "--json", "--device", str(device), *map(str, options)])
        == 0
    )
    document = json.loads(capsys.readouterr().out)
    return document["tokens"], {row.pop("name"): row for row in document["results"]}


@torch.no_grad()
def test_the_figures_are_the_models_own(capsys, device, folder):
    count, rows = results(
        capsys, folder, "--scheme", "int4_group32", "fp8_token:fp8_token", "--window=200", device=device
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    windows = torch.tensor([tokenizer(TEXT.strip()).input_ids], device=device).split(200, 1)
    assert count == sum(each.numel() - 1 for each in windows)
    assert 1 < windows[-1].numel() < 200

    def run(*schemes):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
        model = nc.quantize_model(model, *schemes) if schemes else model
        outputs = [model(each, labels=each) for each in windows]
        loss = sum(each.loss * (each.logits.shape[1] - 1) for each in outputs) / count
        return loss.exp().item(), torch.distributions.Categorical(
            logits=torch.cat([each.logits[0, :-1] for each in outputs])
        )

    perplexity, exact = run()
    assert rows["float32"] | {"bytes": 0} == pytest.approx(
        {"bytes": 0, "perplexity": perplexity, "divergence": 0, "agreement": 1}, rel=1e-4
    )
    for name, share in (("int4_group32", 5 / 32), ("fp8_token:fp8_token", 1 / 4)):
        perplexity, actual = run(*name.split(":"))
        assert rows[name].pop("bytes") == pytest.approx(share * rows["float32"]["bytes"], rel=0.2)
        expected = {
            "perplexity": perplexity,
            "divergence": torch.distributions.kl_divergence(exact, actual).mean().item(),
            "agreement": (exact.mode == actual.mode).float().mean().item(),
        }
        assert rows[name] == pytest.approx(expected, rel=1e-3)


def test_each_window_has_the_special_tokens_and_no_text_is_lost(folder):
    from tokenizers import Tokenizer, processors

    from narrowcast._checkpoint.texts import windows_of

    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 1)])
    tokenizer.save(path)
    words = [word for word in TEXT.split() if word in ("cat", "sat", "the")]
    windows = windows_of(" ".join(words), folder, small_model().config, 10)
    assert {(int(each[0, 0]), int(each[0, -1])) for each in windows} == {(1, 1)}
    assert {each.numel() for each in windows[:-1]} == {10}
    assert [tokenizer.id_to_token(int(token)) for each in windows for token in each[0, 1:-1]] == words


def test_a_checkpoint_scores_as_its_scheme_does(capsys, tmp_path, folder):
    nc.convert(folder, out := tmp_path / "out", "int4_group32", calibration=tmp_path / "text", progress=False)
    options = [
        "--scheme",
        "int4_group32",
        "fp8_block128",
        "--checkpoint",
        out,
        "--calibration",
        tmp_path / "text",
    ]
    _, rows = results(capsys, folder, *options)
    assert list(rows) == ["float32", "int4_group32", "int4_group32, calibrated", "fp8_block128", str(out)]
    assert rows[str(out)] == pytest.approx(rows["int4_group32, calibrated"])
    assert rows[str(out)] != pytest.approx(rows["int4_group32"])
    assert results(capsys, out)[1] == {str(out): rows[str(out)] | {"divergence": None, "agreement": None}}


def test_the_table_and_its_progress(capsys, tmp_path, folder):
    assert main(["eval", str(folder), "--text", str(tmp_path / "text"), "--scheme", "nvfp4"]) == 0
    out, progress = capsys.readouterr()
    *_, heading, floats, quantized = out.splitlines()
    assert heading.split()[:4] == ["weights", "size", "perplexity", "divergence"]
    assert floats.split()[3:] == ["0.0000", "100.0%"]
    assert quantized.startswith("nvfp4")
    assert len(heading) == len(quantized)
    assert "nvfp4" in progress


def test_refusals(capsys, tmp_path, folder):
    nc.convert(folder, out := tmp_path / "out", "int8_token", progress=False)
    nc.convert(
        with_tokenizer(small_model(vocab_size=40), tmp_path / "b"),
        tmp_path / "other",
        "int8_token",
        progress=False,
    )
    (tmp_path / "word").write_text("cat")
    text = ["--text", tmp_path / "text"]
    for arguments, message in [
        ([out, *text, "--scheme", "nvfp4"], "pass this one as --checkpoint"),
        ([folder, *text, "--checkpoint", folder], "is not quantized"),
        ([folder, *text, "--checkpoint", tmp_path / "other"], "another vocabulary"),
        (
            [folder, *text, "--scheme", "fp8_tensor", "--calibration", tmp_path / "text"],
            "--calibration needs",
        ),
        ([folder, "--text", tmp_path / "word"], "only one token"),
        ([folder, "--text", tmp_path / "absent"], "absent"),
        ([with_tokenizer(small_t5(), tmp_path / "t5"), *text], "does not predict"),
    ]:
        assert main(["eval", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["eval", str(folder), *map(str, text), "--scheme", "nvfp4:fp9"])
    assert "there is no preset 'fp9'" in capsys.readouterr().err
