"""Quantizes one tensor with every preset, and then a small language model."""

import copy
import statistics
import time

import torch

import narrowcast as nc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"


def microseconds(x: torch.Tensor, preset: str) -> float:
    calls = 50 if x.is_cuda else 1
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls):
            nc.quantize(x, preset)
        if x.is_cuda:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times)


def show_presets(on_gpu: bool) -> None:
    x = torch.randn(16384 if on_gpu else 1024, 4096, dtype=torch.bfloat16, device="cuda" if on_gpu else "cpu")
    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(f"narrowcast {nc.__version__} on {where}: {list(x.shape)} normal bf16 values\n")
    print(f"{'preset':17}{'bits a value':>13}{'relative error':>16}{'µs':>11}{'GB/s':>9}")
    for preset in nc.PRESETS:
        q = nc.quantize(x, preset)
        stored = sum(part.nbytes for part in (q.data, q.scale, q.zero_point) if part is not None)
        error = float((nc.dequantize(q) - x).norm() / x.float().norm())
        elapsed = microseconds(x, preset)
        speed = (x.nbytes + stored) / elapsed / 1000
        print(f"{preset:17}{8 * stored / x.numel():13.2f}{error:16.2%}{elapsed:11.1f}{speed:9.1f}")


def megabytes(model: torch.nn.Module) -> float:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers())) / 1e6


@torch.no_grad()
def show_model(device: str) -> None:
    try:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        floats = transformers.AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    except Exception as error:  # the errors of a missing network change with the HTTP client
        reason = str(error).partition("\n")[0]
        print(f"\nSkipping the model, since {MODEL} needs transformers and a network: {reason}")
        return
    model = nc.quantize_model(copy.deepcopy(floats), "fp8_token", "fp8_token")
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(device)
    tokens, start = model.generate(**prompt, max_new_tokens=32, do_sample=False), prompt.input_ids.shape[1]
    ours, exact = (each(tokens).logits[0, start - 1 : -1].float().log_softmax(-1) for each in (model, floats))
    divergence = torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
    print(f"\n{MODEL} in FP8 takes {megabytes(model):.0f} MB, from {megabytes(floats):.0f} MB.")
    print(f"> {QUESTION}\n{tokenizer.decode(tokens[0, start:], skip_special_tokens=True)}")
    print(f"Its divergence from the bf16 model on that answer is {divergence:.4f} nats a token.")


if __name__ == "__main__":
    show_presets(torch.cuda.is_available())
    show_model("cuda" if torch.cuda.is_available() else "cpu")
