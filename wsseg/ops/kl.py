"""A KL loss for masks that weighs each plane's positive and negative pixels equally."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.ops.checks import check_choice, check_device, check_dtype, check_planes, check_shape, sum_dtype
from wsseg.ops.kernels.backend import launch, uses_kernels
from wsseg.ops.kernels.registration import register

FORMS = ("bernoulli", "foreground")

_BLOCK_ELEMENTS = 16384
_MOST_INTERLEAVED = 256  # The kernel reads channels_last with at most one channel for each of its threads.


def balanced_kl(
    logits: Tensor, targets: Tensor, ignore_value: float = 0.5, form: str = "bernoulli"
) -> Tensor:
    """Each plane's mean divergence over its positive pixels plus that over its negative pixels.

    Args:
        logits: (N, C, H, W).
        targets: (N, C, H, W), from 0 to 1; above 0.5 is positive. They get no gradient.
        ignore_value: Pixels with this target are left out.
        form: With p = sigmoid(logit), "foreground" is t·log(t/p), which can only raise logits.
            "bernoulli" adds (1 - t)·log((1 - t)/(1 - p)).

    Returns:
        (N, C) in float32, or in float64 for float64 logits. A group with no pixels adds 0.

    Example:
        loss = balanced_kl(torch.randn(2, 3, 8, 8), torch.rand(2, 3, 8, 8)).mean()
    """
    check_planes("logits", logits)
    check_dtype("targets", targets)
    check_shape("targets", targets, logits.shape)
    check_device("targets", targets, logits.device)
    check_choice("form", form, FORMS)
    targets = targets.detach()
    if not uses_kernels(logits):
        return reference(logits, targets, ignore_value, form)
    if targets.dtype not in (logits.dtype, sum_dtype(logits)):
        targets = targets.to(sum_dtype(logits)).masked_fill(targets == ignore_value, ignore_value)
    layout = _layout(logits)
    logits, targets = logits.contiguous(memory_format=layout), targets.contiguous(memory_format=layout)
    return _forward_op(logits, targets, float(ignore_value), form == "bernoulli")[0]


def reference(logits: Tensor, targets: Tensor, ignore_value: float, form: str) -> Tensor:
    ignored = targets == ignore_value
    x = logits.to(sum_dtype(logits)).masked_fill(ignored, 0)
    t = targets.to(x.dtype).masked_fill(ignored, 0)
    divergence = torch.xlogy(t, t) - t * F.logsigmoid(x)
    if form == "bernoulli":
        divergence = divergence + torch.xlogy(1 - t, 1 - t) - (1 - t) * F.logsigmoid(-x)

    def mean_over(group: Tensor) -> Tensor:
        return torch.where(group, divergence, 0).sum((2, 3)) / group.sum((2, 3)).clamp(min=1)

    positive = t > 0.5
    return mean_over(positive) + mean_over(~(positive | ignored))


def _layout(logits: Tensor) -> torch.memory_format:
    if logits.is_contiguous() or logits.shape[1] > _MOST_INTERLEAVED:
        return torch.contiguous_format
    return torch.channels_last if logits.stride(1) == 1 else torch.contiguous_format


def _as_runs(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, tuple[int, int, int, int]]:
    """The inputs in one dense layout, and the fields of `Runs` in csrc/kl.cu that describe it."""
    images, classes, height, width = logits.shape
    layout = _layout(logits)
    runs, channels = (images, classes) if layout == torch.channels_last else (images * classes, 1)
    length = height * width * channels
    chunks = -(-length // _BLOCK_ELEMENTS)
    logits, targets = logits.contiguous(memory_format=layout), targets.contiguous(memory_format=layout)
    return logits, targets, (runs, length, channels, chunks)


def _empty_loss(logits: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    planes, dtype = logits.shape[:2], sum_dtype(logits)
    return logits.new_empty(planes, dtype=dtype), logits.new_empty((*planes, 2), dtype=dtype)


def _forward(logits: Tensor, targets: Tensor, ignore_value: float, bernoulli: bool) -> tuple[Tensor, Tensor]:
    """The loss (N, C), and one over each plane's count of positives and of negatives (N, C, 2)."""
    logits, targets, runs = _as_runs(logits, targets)
    loss, shares = _empty_loss(logits)
    partials = loss.new_empty((loss.numel(), runs[-1], 4))
    inputs = (logits, logits.dtype, targets, targets.dtype, *runs, ignore_value, bernoulli)
    launch("balanced_kl_forward", logits, *inputs, partials, loss, shares)
    return loss, shares


def _empty_gradient(logits: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(logits, memory_format=_layout(logits))


def _gradient(
    logits: Tensor, targets: Tensor, shares: Tensor, grad_loss: Tensor, ignore_value: float, bernoulli: bool
) -> Tensor:
    grad_logits = _empty_gradient(logits)
    logits, targets, runs = _as_runs(logits, targets)
    inputs = (logits, logits.dtype, targets, targets.dtype, *runs, ignore_value, bernoulli)
    launch("balanced_kl_backward", logits, *inputs, shares, grad_loss.contiguous(), grad_logits)
    return grad_logits


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[2:]


def _backward(ctx: Any, grad_loss: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_logits = None if grad_loss is None else _gradient_op(*ctx.saved_tensors, grad_loss, *ctx.settings)
    return grad_logits, None, None, None


_gradient_op = register("balanced_kl_backward", _gradient, _empty_gradient)
_forward_op = register("balanced_kl", _forward, _empty_loss, _save, _backward)
