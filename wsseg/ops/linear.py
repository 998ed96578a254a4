"""A linear layer for inference on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.ops.kernels.backend import needs_dispatcher

# torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD's processors. oneDNN uses it on any.
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, through the faster of torch's two libraries where no gradient is needed."""
    if _suits_onednn(inputs):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def _suits_onednn(inputs: Tensor) -> bool:
    return (
        _PREFERS_ONEDNN
        and not needs_dispatcher(inputs)
        and bool(torch.backends.mkldnn.enabled)
        and inputs.is_cpu
        and inputs.dtype == torch.float32
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )
