"""Lets vLLM's wheel for CUDA run on a CPU, for tests. torch stands in for its compiled operators."""

import enum
import re
import sys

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


def _route(weights, ids, _, logits, renormalize, *__, **___):
    best = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


class _Absent:
    """A GPU kernel, which vLLM chooses as it builds a quantized layer. A layer that runs it fails."""

    __name__ = "Absent"
    is_monolithic = input_quant_key = staticmethod(lambda: None)

    def __init__(self, *_, **__):
        pass


def _marlin_for(select):
    """The layout and padding of experts' parameters follow the back end, and Marlin's differ most."""
    module = vars(sys.modules[select.__module__])
    kinds = (each for each in module.values() if isinstance(each, enum.EnumMeta))
    backends = next(each for each in kinds if each.__name__.lower().endswith("moebackend"))
    return lambda *_, **__: (backends.__members__.get("MARLIN") or backends.TRITON, _Absent)


def _supply_kernels():
    from vllm.model_executor.layers.quantization import get_quantization_config

    get_quantization_config("fp8")  # imports the module of each format
    for module in [
        vars(each) for name, each in sys.modules.items() if name.startswith("vllm.model_executor")
    ]:
        for name, function in list(module.items()):
            if getattr(function, "__module__", None) == __name__:
                continue
            if re.fullmatch(r"init_\w+_linear_kernel|verify_marlin_supported", name):
                module[name] = _Absent
            elif name == "choose_mp_linear_kernel":
                module[name] = lambda *_, **__: _Absent
            elif re.fullmatch(r"select_(fp8|int8|wna16|nvfp4|\w*mxfp4|mxfp8)_moe_backend", name):
                module[name] = _marlin_for(function)


def supply_operators():
    from vllm import _custom_ops
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass

    _supply_kernels()
    FixFunctionalizationPass.__call__ = lambda *_: None  # it rewrites only the operators that are absent
    vars(_custom_ops).update(
        topk_softmax=_route,
        cpu_attn_get_scheduler_metadata=lambda **_: None,
        cpu_attn_reshape_and_cache=_write_cache,
        cpu_attention_with_kv_cache=_attention,
    )
    # Layers look some operators up when they are built, and never call them here.
    vars(torch.ops._C).update(
        compute_slot_mapping_kernel_impl=_find_slots, init_cpu_memory_env=lambda _: None, silu_and_mul=None
    )
