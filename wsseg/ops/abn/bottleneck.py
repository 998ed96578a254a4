"""`block` for the common case: a bottleneck under autocast, on a GPU, in channels_last.

The host, not the GPU, limits a ResNet's step. So each pass only allocates three buffers, and replays its
launches from a `BottleneckPlan`. The kernels and the results are `block`'s.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wsseg.ops.abn.bottleneck_plan import BottleneckPlan
from wsseg.ops.abn.common import refuse_second_derivatives
from wsseg.ops.abn.convolutions import has_blas
from wsseg.ops.kernels.layouts import channels_last


def planned_bottleneck(x: Tensor, plan: BottleneckPlan, parameters: Sequence[Tensor]) -> Tensor | None:
    """The block's output, if its libraries can run. `parameters` are each stage's weight, scale and bias."""
    can_run = has_blas(plan.device) and torch.backends.cudnn.enabled
    return _Bottleneck.apply(x, plan, *parameters) if can_run else None


class _Bottleneck(torch.autograd.Function):
    """The names are those of `BottleneckPlan`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: BottleneckPlan, *_: Tensor) -> Tensor:
        x, out = channels_last(x), x.new_empty_strided(*plan.outer)
        state = x.new_empty(plan.state.size, dtype=torch.uint8)  # bytes, which no hook may round
        plan.forward(state, state.new_empty(plan.forward_scratch.size), x, out)
        ctx.plan = plan
        ctx.save_for_backward(state, x, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        plan, (state, x, out) = ctx.plan, ctx.saved_tensors
        x, out, grad = map(channels_last, (x, out, grad))  # hooks may hand back another layout
        grads, grad_x = x.new_empty(plan.grads.size // 4, dtype=torch.float32), torch.empty_like(x)
        scratch = state.new_empty(plan.backward_scratch.size)
        plan.backward(state, scratch, x, out, grad, grads, grad_x)
        return grad_x, None, *(grads.as_strided(*view) for view in plan.grad_views)
