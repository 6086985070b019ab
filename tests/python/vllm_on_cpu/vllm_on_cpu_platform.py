"""Apart from the entry points, since vLLM is still being imported when it reads those."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchOnly(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def get_cpu_architecture(cls):
        """On x86, later releases ask for a Triton that compiles for CPUs."""
        return CpuArchEnum.OTHER

    @classmethod
    def check_and_update_config(cls, vllm_config):
        compilation = vllm_config.compilation_config
        mode, backend = compilation.mode, compilation.backend
        super().check_and_update_config(vllm_config)
        # vLLM's own compiler, with its passes and its cache, as a GPU has it.
        compilation.mode, compilation.backend, compilation.custom_ops = mode, backend, ["none"]
        compilation.pass_config.fuse_norm_quant = compilation.pass_config.fuse_act_quant = False
        compilation.compile_sizes = []
        compilation.ir_enable_torch_wrap = not vllm_config.model_config.enforce_eager
        # A forked worker need not import vLLM again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
