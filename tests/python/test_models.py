"""quantize_model on transformers' models."""

import math
from pydoc_data.topics import topics

import pytest
import torch

import narrowcast as nc
from checkpoints import TOKENS, logits, quantized_layers, relative_error, small_model, transformers
from helpers import assert_same_quantized


@pytest.mark.parametrize(
    ("kind", "dtype", "count"), [("llama", torch.bfloat16, 14), ("gpt2", torch.float32, 8)]
)
@pytest.mark.parametrize(
    ("weights", "activations", "bound"),
    [("int8_token", None, 0.02), ("fp8_block128", "fp8_group128", 0.08), ("int4_group128", None, 0.25)],
)
def test_logits_stay_close_and_generate_runs(device, kind, dtype, count, weights, activations, bound):
    model = small_model(kind, dtype).to(device)
    before = logits(model)
    assert len(quantized_layers(nc.quantize_model(model, weights, activations))) == count
    assert 0 < relative_error(logits(model), before) < bound
    tokens = TOKENS.to(device)
    generated = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=4, do_sample=False
    )
    assert generated.shape == (2, 16)
    last = logits(model)[:, -1]
    torch.testing.assert_close(
        last.gather(1, generated[:, 12:13].cpu())[:, 0], last.amax(1), rtol=0.02, atol=0
    )


def test_conv1d_is_quantized_by_output_channel():
    model = small_model("gpt2")
    weight = model.transformer.h[0].mlp.c_fc.weight
    nc.quantize_model(model, "int8_token")
    assert_same_quantized(model.transformer.h[0].mlp.c_fc.weight, nc.quantize(weight.T, "int8_token"))


@pytest.mark.parametrize(("weights", "activations"), [("fp8_token", "fp8_token"), ("int4_group128", None)])
def test_a_model_compiles_whole(device, weights, activations):
    torch.compiler.reset()
    model = nc.quantize_model(small_model(num_hidden_layers=1).to(device), weights, activations)
    options = {"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(model, fullgraph=True, **options)
    for _ in range(3):  # the last replays a graph
        with torch.no_grad():
            actual = compiled(TOKENS.to(device), use_cache=False).logits.cpu()
        assert relative_error(actual, logits(model)) < 0.03


@pytest.mark.download
@pytest.mark.parametrize("weights", ["fp8_token", "int8_token"])
def test_a_real_model_keeps_its_perplexity(real_model, weights):
    text = " ".join(topics["exceptions"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(real_model)(text, return_tensors="pt").input_ids
    # Most CPUs are far slower in bf16.
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    with torch.no_grad():
        before = model(tokens, labels=tokens).loss
        after = nc.quantize_model(model, weights)(tokens, labels=tokens).loss
    assert math.exp(after - before) < 1.03


@pytest.mark.download
def test_a_real_model_converts_by_name_and_answers(real_model, tmp_path):
    nc.convert(real_model, tmp_path / "out", "int8_group128", progress=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    assert "Paris" in tokenizer.decode(nc.load(tmp_path / "out").generate(**prompt, max_new_tokens=3)[0])
