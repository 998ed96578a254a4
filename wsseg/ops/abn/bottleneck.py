"""`block` for the common case: a bottleneck under autocast, on a GPU, in channels_last.

The host, not the GPU, limits a ResNet's step. So a step only allocates, calls cuDNN, and replays the rest
of its launches from a `BottleneckPlan`. The kernels and the results are `block`'s.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wsseg.ops.abn.bottleneck_plan import WORKSPACE_BYTES, BottleneckPlan
from wsseg.ops.abn.common import refuse_second_derivatives
from wsseg.ops.abn.convolutions import has_blas
from wsseg.ops.abn.rebuild import convolution_backward, without_autocast

_ROWS = torch.channels_last
_INPUT_AND_WEIGHT = (True, True, False)
_WORKSPACE_SIZE = WORKSPACE_BYTES // 2
_address = Tensor.data_ptr


def planned_bottleneck(
    x: Tensor, plan: BottleneckPlan, recompute: bool, parameters: Sequence[Tensor]
) -> Tensor | None:
    """The block's output, if cuBLAS can run now. `parameters` are each stage's weight, scale and bias."""
    return _Bottleneck.apply(x, plan, recompute, *parameters) if has_blas(plan.device) else None


def _rows(x: Tensor) -> Tensor:
    if x.is_contiguous(memory_format=_ROWS) and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=_ROWS)


class _Bottleneck(torch.autograd.Function):
    """The names are those of `BottleneckPlan`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: BottleneckPlan, recompute: bool, *_: Tensor) -> Tensor:
        x = _rows(x)
        state, workspace = x.new_empty(plan.state_size), x.new_empty(_WORKSPACE_SIZE)
        buffers = _address(state), _address(workspace)
        activated = x.new_empty_strided(*plan.inner)
        first = activated if recompute else torch.empty_like(activated)
        plan.replays.run(plan.forward_head, *buffers, _address(x), _address(first), _address(activated))

        weight = state.as_strided(*plan.middle_weight)
        middle = _rows(torch.convolution(activated, weight, None, *plan.middle_geometry))
        out = x.new_empty_strided(*plan.outer)
        last = out if recompute else torch.empty_like(out)
        residual, kept = x, [] if recompute else [first, last]
        if plan.shortcut_stride:
            residual, sampled = torch.empty_like(out), _sampled(x, plan)
            shortcut = residual if recompute else torch.empty_like(out)
            plan.replays.run(plan.forward_shortcut, *buffers, *map(_address, (sampled, shortcut, residual)))
            kept += [] if recompute else [shortcut]
        plan.replays.run(
            plan.forward_tail, *buffers, *map(_address, (middle, activated, last, residual, out))
        )
        ctx.plan = plan
        ctx.save_for_backward(state.view(torch.int16), x, middle, out, *kept)  # bits that no hook may round
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        bits, *saved = ctx.saved_tensors
        x, middle, out, *kept = map(_rows, saved)  # hooks may hand back another layout
        plan, state, grad = ctx.plan, bits.view(x.dtype), _rows(grad)
        grads, workspace = x.new_empty(plan.grads_size, dtype=torch.float32), x.new_empty(_WORKSPACE_SIZE)
        buffers = _address(state), _address(grads), _address(workspace)
        activated, grad_middle = x.new_empty_strided(*plan.inner), torch.empty_like(middle)
        grad_last, grad_x = torch.empty_like(out), torch.empty_like(out)
        first, last = kept[:2] or (torch.empty_like(activated), grad_last)
        tensors: tuple[Tensor, ...]
        tensors = x, first, middle, last, out, grad, activated, grad_middle, grad_last, grad_x
        plan.replays.run(plan.backward_tail, *buffers, not kept, *map(_address, tensors))
        if plan.shortcut_stride:
            sampled = _sampled(x, plan)
            grad_residual, grad_x = grad_x, torch.empty_like(sampled)
            tensors = sampled, kept[2] if kept else grad_last, grad_residual, grad_x
            plan.replays.run(plan.backward_shortcut, *buffers, not kept, *map(_address, tensors))
            del sampled, grad_residual
        del tensors, last, grad_last

        weight = state.as_strided(*plan.middle_weight)
        with without_autocast(x):
            grad_activated, grad_weight, _ = convolution_backward(
                grad_middle, activated, weight, None, *plan.middle_geometry, _INPUT_AND_WEIGHT
            )
        del activated, grad_middle
        grad_activated, grad_sampled = _rows(grad_activated), grad_x
        if is_strided := grad_x.shape != x.shape:
            grad_x = torch.empty_like(x)
        tensors = x, first, grad_activated, grad_x
        plan.replays.run(plan.backward_head, *buffers, not is_strided, *map(_address, tensors))
        if is_strided:
            _under_shortcut(grad_x, plan).add_(grad_sampled)

        weights = [grads.as_strided(*view) for view in plan.grad_views]
        weights.insert(1, grad_weight)
        vectors = grads.unsafe_split_with_sizes(plan.grad_splits)[:-1]
        by_stage = zip(weights, vectors[::2], vectors[1::2], strict=True)
        return grad_x, None, None, *itertools.chain(*by_stage)


def _sampled(x: Tensor, plan: BottleneckPlan) -> Tensor:
    return x if plan.shortcut_stride == (1, 1) else _rows(_under_shortcut(x, plan))


def _under_shortcut(x: Tensor, plan: BottleneckPlan) -> Tensor:
    """A view of the pixels that the shortcut reads."""
    down, across = plan.shortcut_stride
    return x[:, :, ::down, ::across]
