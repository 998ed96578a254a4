"""The parts of a transformer block in mixed precision, on tokens (N, T, D) and `Folded` linear layers.

Each kernel makes one pass over the tokens, and gives a bias's gradient from that same pass.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from wsseg.ops.fold import Folded
from wsseg.ops.kernels.layouts import contiguous
from wsseg.ops.kernels.rows import fits_row_kernels, launch_on_rows, launch_summing_rows

_WIDEST_TOKEN = 1536  # that a warp holds in its registers
_KEPT_SHARE = 1 / 128  # of the GPU's memory, for one block's hidden layer: under a tenth for twelve blocks


def add_and_norm(tokens: Tensor, update: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`tokens + update + bias`, and its layer norm without the affine step.

    The sum has the dtype of `tokens`, and the norm that of `update`. Backward keeps only the norm, which
    the next layer keeps anyway.
    """
    is_narrow = tokens.dtype == update.dtype and not torch.is_grad_enabled()
    has_kernel = (is_narrow or tokens.dtype == torch.float32) and tokens.shape[2] <= _WIDEST_TOKEN
    if has_kernel and fits_row_kernels(update, update.dtype):
        return _AddAndNorm.apply(contiguous(tokens), contiguous(update), contiguous(bias.float()), eps)
    sums = tokens + update + bias.to(tokens.dtype)
    return sums, F.layer_norm(sums, sums.shape[2:], eps=eps).to(update.dtype)


def project_three(normed: Tensor, layer: Folded) -> tuple[Tensor, ...]:
    """The thirds of the layer's output, each (N, T, D): query, key and value from one product."""
    if fits_row_kernels(normed, normed.dtype):
        return _ProjectThree.apply(normed, *layer)
    return _linear(normed, *layer).chunk(3, dim=2)


def feed_forward(normed: Tensor, first: Folded, second_weight: Tensor) -> Tensor:
    """Two linear layers round a GELU, without the second's bias.

    The kernels take GELU's tanh form, which cuBLAS can apply as it writes. It is off by under 0.0005.
    """
    if not fits_row_kernels(normed, normed.dtype):
        return F.linear(F.gelu(_linear(normed, *first)), second_weight)
    if any(each.requires_grad for each in (normed, *first, second_weight)):
        return _FeedForward.apply(normed, *first, second_weight)
    bias = first.bias.to(normed.dtype)
    activated = torch._addmm_activation(bias, normed.flatten(0, 1), first.weight.T, use_gelu=True)
    return F.linear(activated.unflatten(0, normed.shape[:2]), second_weight)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(inputs, weight, bias.to(weight.dtype))


def _weight_grad(output_grad: Tensor, inputs: Tensor) -> Tensor:
    return output_grad.flatten(0, 1).T @ inputs.flatten(0, 1)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, update: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        sums, normed = torch.empty_like(tokens), torch.empty_like(update)
        inverse_stds = bias.new_empty(tokens.shape[:2])
        is_wide = tokens.dtype == torch.float32
        launch_on_rows("add_and_norm", update, is_wide, tokens, update, bias, eps, sums, normed, inverse_stds)
        ctx.save_for_backward(normed, inverse_stds)
        return sums, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        normed, inverse_stds = ctx.saved_tensors
        grads = [*map(contiguous, output_grads)]
        results = [torch.empty_like(each) for each in grads]
        [bias_grad] = launch_summing_rows(
            "add_and_norm_backward", normed, *grads, normed, inverse_stds, *results
        )
        return *results, bias_grad, None


class _ProjectThree(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, normed: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(normed, weight)
        return _linear(normed, weight, bias).chunk(3, dim=2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        normed, weight = ctx.saved_tensors
        grad = normed.new_empty((*normed.shape[:2], len(weight)))
        [bias_grad] = launch_summing_rows("join_three", grad, *map(contiguous, output_grads), grad)
        return (
            grad @ weight if ctx.needs_input_grad[0] else None,
            _weight_grad(grad, normed) if ctx.needs_input_grad[1] else None,
            bias_grad,
        )


class _FeedForward(torch.autograd.Function):
    """Backward computes the GELU again, and on a small card the hidden layer too."""

    @staticmethod
    def forward(ctx: Any, normed: Tensor, weight: Tensor, bias: Tensor, second_weight: Tensor) -> Tensor:
        hidden = _linear(normed, weight, bias)
        ctx.save_for_backward(normed, weight, bias, second_weight, hidden if _has_room_for(hidden) else None)
        return F.linear(F.gelu(hidden, approximate="tanh"), second_weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        normed, weight, bias, second_weight, hidden = ctx.saved_tensors
        hidden = _linear(normed, weight, bias) if hidden is None else contiguous(hidden)
        activated, grad = torch.empty_like(hidden), output_grad @ second_weight
        [bias_grad] = launch_summing_rows("gelu_backward", hidden, hidden, activated, grad)  # changes `grad`
        return (
            grad @ weight if ctx.needs_input_grad[0] else None,
            _weight_grad(grad, normed) if ctx.needs_input_grad[1] else None,
            bias_grad,
            _weight_grad(output_grad, activated) if ctx.needs_input_grad[3] else None,
        )


def _has_room_for(hidden: Tensor) -> bool:
    card = torch.cuda.get_device_properties(hidden.device).total_memory
    return hidden.nbytes <= _KEPT_SHARE * card * torch.cuda.get_per_process_memory_fraction(hidden.device)
