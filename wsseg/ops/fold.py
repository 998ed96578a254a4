"""Folds the per-channel steps round a linear layer into its weights, as they are cast to 16 bits.

A batch has far more tokens than a layer has rows. So this saves passes over the tokens, and the copies of
them that the gradients of those steps would need.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from wsseg.ops.kernels.layouts import contiguous
from wsseg.ops.kernels.rows import fits_row_kernels, launch_on_rows, launch_summing_rows


class Folded(NamedTuple):
    weight: Tensor  # (outputs, inputs), in the dtype of the product
    bias: Tensor  # (outputs,), in the parameters' dtype


def fold_norm(weight: Tensor, bias: Tensor, gain: Tensor, shift: Tensor, dtype: torch.dtype) -> Folded:
    """The linear layer that maps x to `linear(x * gain + shift, weight, bias)`."""
    if _fits(dtype, weight, bias, gain, shift):
        return Folded(*_FoldNorm.apply(dtype, *map(contiguous, (weight, bias, gain, shift))))
    return Folded((weight * gain).to(dtype), bias.addmv(weight, shift))


def fold_scale(weight: Tensor, bias: Tensor, scale: Tensor, dtype: torch.dtype) -> Folded:
    """The linear layer that maps x to `linear(x, weight, bias) * scale`."""
    if _fits(dtype, weight, bias, scale):
        return Folded(*_FoldScale.apply(dtype, *map(contiguous, (weight, bias, scale))))
    return Folded((weight * scale[:, None]).to(dtype), bias * scale)


def _fits(dtype: torch.dtype, *parameters: Tensor) -> bool:
    return all(each.dtype == torch.float32 for each in parameters) and fits_row_kernels(parameters[0], dtype)


class _FoldNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, dtype: torch.dtype, weight: Tensor, bias: Tensor, gain: Tensor, shift: Tensor
    ) -> tuple[Tensor, Tensor]:
        folded = torch.empty_like(weight, dtype=dtype), torch.empty_like(bias)
        launch_on_rows("fold_norm", folded[0], weight, bias, gain, shift, *folded)
        ctx.save_for_backward(weight, gain, shift)
        return folded

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *folded_grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, gain, shift = ctx.saved_tensors
        grads, weight_grad = [*map(contiguous, folded_grads)], torch.empty_like(weight)
        gain_grad, shift_grad = launch_summing_rows(
            "fold_norm_backward", grads[0], *grads, weight, gain, shift, weight_grad, sums=2
        )
        return None, weight_grad, grads[1], gain_grad, shift_grad


class _FoldScale(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, dtype: torch.dtype, weight: Tensor, bias: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        folded = torch.empty_like(weight, dtype=dtype), torch.empty_like(bias)
        launch_on_rows("fold_scale", folded[0], weight, bias, scale, *folded)
        ctx.save_for_backward(weight, bias, scale)
        return folded

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *folded_grads: Tensor) -> tuple[Tensor | None, ...]:
        parameters, grads = ctx.saved_tensors, [*map(contiguous, folded_grads)]
        results = [torch.empty_like(each) for each in parameters]
        launch_on_rows("fold_scale_backward", grads[0], *grads, *parameters, *results)
        return None, *results
