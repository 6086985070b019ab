"""tokenspeed's FP8 quantizers, which return the codes' values as float32 and drop the scales."""

from torch import Tensor

import narrowcast as nc

_GROUP = nc.scheme("fp8_group128", min_scale=1e-10)
_TOKEN = nc.scheme("fp8_token", min_scale=1e-10)
_TENSOR = nc.scheme("fp8_tensor", min_scale=1e-10)


def fp8_token_group_128(x: Tensor) -> Tensor:
    return nc.quantize(x, _GROUP).data.float()


def fp8_token(x: Tensor) -> Tensor:
    return nc.quantize(x, _TOKEN).data.float()


def fp8_tensor(x: Tensor) -> Tensor:
    return nc.quantize(x, _TENSOR).data.float()
