"""Lets vLLM's wheel for CUDA run on a CPU, for tests. torch stands in for the compiled operators that it lacks."""

import torch


def platform_class():
    return "vllm_on_cpu_platform.TorchOnly"


def _write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, slots in a block, head size]."""
    blocks, places = slots.div(key_cache.shape[2], rounding_mode="floor"), slots.remainder(key_cache.shape[2])
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache.transpose(1, 2).index_put_((blocks, places), new[: len(slots)])


def _attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    """Causal, with any sinks. No test's prompt is longer than a sliding window."""
    group, counts = query.shape[1] // key_cache.shape[1], query_start_loc.diff().tolist()
    for q, out, length, table in zip(
        query.split(counts), output.split(counts), seq_lens, block_table, strict=False
    ):
        positions = torch.arange(length)
        where = table[positions // key_cache.shape[2]].long(), positions % key_cache.shape[2]
        k, v = (
            each.transpose(1, 2)[where].repeat_interleave(group, 1).float()
            for each in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", q.float(), k) * options["scale"]
        scores.masked_fill_(positions > positions[-len(q) :, None], -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if (sinks := options.get("s_aux")) is not None:
            total = torch.logaddexp(total, sinks.float()[:, None, None])
        out.copy_(torch.einsum("hqk,khd->qhd", (scores - total).exp(), v).view(out.shape))


def _find_slots(query_start_loc, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(query_start_loc.diff())
    positions = positions[: len(requests)]
    slots[: len(requests)] = (
        block_table[requests, positions // block_size] * block_size + positions % block_size
    )


def supply_operators():
    from vllm import _custom_ops

    vars(_custom_ops).update(
        cpu_attn_get_scheduler_metadata=lambda **_: None,
        cpu_attn_reshape_and_cache=_write_cache,
        cpu_attention_with_kv_cache=_attention,
    )
    # Layers look some operators up when they are built, and never call them here.
    vars(torch.ops._C).update(
        compute_slot_mapping_kernel_impl=_find_slots, init_cpu_memory_env=lambda _: None, silu_and_mul=None
    )
