"""Other libraries' interfaces over narrowcast's kernels.

Where the original multiplies by an approximate reciprocal, our division can differ by one code at a tie.
"""

from narrowcast.compat import aiter, fastdeploy, npu, tokenspeed, trtllm

__all__ = ["aiter", "fastdeploy", "npu", "tokenspeed", "trtllm"]
