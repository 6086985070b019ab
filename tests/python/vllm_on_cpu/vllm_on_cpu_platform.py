"""Apart from the entry points, since vLLM is still being imported when it reads those."""

import os

from vllm.platforms.cpu import CpuPlatform


class TorchOnly(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """There are none."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]
        # A forked worker need not import vLLM again.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
