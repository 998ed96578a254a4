"""ABN as tracers see it: registered ops that write to none of their inputs."""

from typing import Any

import torch
from torch import Tensor

from wsseg.ops.abn import reference
from wsseg.ops.abn.common import STATS_ROWS, Activation, Norm, dense_format, laid_out_like, to_keep
from wsseg.ops.abn.rebuild import implementation
from wsseg.ops.checks import sum_dtype


def traced_abn(x: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    running = (None, None) if norm.training else (norm.running_mean, norm.running_var)
    kind, slope = norm.activation
    out, stats = _forward_op(
        x, norm.weight, norm.bias, residual, *running, norm.eps, kind, slope, norm.invert
    )
    if norm.training:
        with torch.no_grad():
            reference.update_running_statistics(norm, stats, seen=x.numel() != 0)
    return out


def _empty_dense(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=dense_format(x))


@torch.library.custom_op("wsseg::abn", mutates_args=())
def _forward_op(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    eps: float,
    kind: int,
    slope: float,
    invert: bool,
) -> tuple[Tensor, Tensor]:
    norm = Norm(weight, bias, mean, variance, None, mean is None, 0.0, eps, Activation(kind, slope), invert)
    out = _empty_dense(x)
    residual = None if residual is None else laid_out_like(residual, out)
    return out, implementation(x).forward(laid_out_like(x, out), out, residual, norm)


@_forward_op.register_fake
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_dense(x), x.new_empty((STATS_ROWS, x.shape[1]), dtype=sum_dtype(x))


@torch.library.custom_op("wsseg::abn_backward", mutates_args=())
def _backward_op(
    grad: Tensor,
    kept: Tensor,
    joined: Tensor | None,
    stats: Tensor,
    training: bool,
    kind: int,
    slope: float,
    invert: bool,
    has_residual: bool,
) -> list[Tensor]:
    norm = Norm(None, None, None, None, None, training, 0.0, 0.0, Activation(kind, slope), invert)
    like = _empty_dense(kept)
    grads = implementation(kept).backward(
        laid_out_like(grad, like),
        laid_out_like(kept, like),
        None if joined is None else laid_out_like(joined, like),
        stats.contiguous(),
        norm,
        has_residual=has_residual,
        needs_parameters=True,
        spare=like,
    )
    grad_residual = [laid_out_like(grads.residual, like)] if has_residual else []
    return [laid_out_like(grads.x, like), grads.weight, grads.bias, *grad_residual]


@_backward_op.register_fake
def _(grad: Tensor, kept: Tensor, joined: Tensor | None, stats: Tensor, *settings: Any) -> list[Tensor]:
    grad_residual = [_empty_dense(kept)] if settings[-1] else []
    channels = kept.shape[1]
    return [_empty_dense(kept), stats.new_empty(channels), stats.new_empty(channels), *grad_residual]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, _, residual, mean, _, _, kind, slope, invert = inputs
    out, stats = output
    norm = Norm(None, None, None, None, None, mean is None, 0.0, 0.0, Activation(kind, slope), invert)
    ctx.settings = (norm.training, kind, slope, invert, residual is not None)
    ctx.mark_non_differentiable(stats)
    ctx.save_for_backward(*to_keep(x, out, residual, norm), stats)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grads = [*_backward_op(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 7]
    return tuple(each if needed else None for each, needed in zip(grads, ctx.needs_input_grad, strict=False))


_forward_op.register_autograd(_differentiate, setup_context=_remember)
