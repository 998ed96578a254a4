"""Batch norm and activation as one op that keeps one tensor for backward."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from wsseg.ops.abn.common import (
    ACTIVATIONS,
    ELU,
    IDENTITY,
    LEAKY_RELU,
    NO_ACTIVATION,
    RELU,
    UNFUSED,
    Activation,
    Norm,
    dense,
    laid_out_like,
    refuse_second_derivatives,
    to_keep,
)
from wsseg.ops.abn.rebuild import RebuildableOutput, UnfusedActivation, implementation, is_traced, ordinary
from wsseg.ops.abn.traced import traced_abn
from wsseg.ops.checks import check_choice, check_device, check_dtype, check_shape, sum_dtype


def inplace_abn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    *,
    residual: Tensor | None = None,
    abs_weight: bool = False,
    exact: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """activation(batch_norm(x) + residual) for `x` of shape (N, C, ...). See `wsseg.nn.InPlaceABN`.

    With "leaky_relu", "elu" or "identity", the output overwrites `x` unless `exact` is set. With a `group`,
    training takes its statistics from all of that group's ranks.

    Example:
        out = inplace_abn(torch.randn(2, 8, 4, 4), torch.ones(8), torch.zeros(8), None, None)
    """
    chosen = parse_activation(activation, activation_param)
    if momentum is None:
        raise ValueError("momentum must be a number, got None. InPlaceABN counts batches, and takes None.")
    if abs_weight and weight is not None:
        weight = weight.abs() + eps
    invert = inverts(chosen, exact)
    norm = Norm(weight, bias, running_mean, running_var, None, training, momentum, eps, chosen, invert)
    return normalize(x, residual, norm._replace(group=group) if training and group is not None else norm)


def parse_activation(name: str, slope: float) -> Activation:
    check_choice("activation", name, ACTIVATIONS)
    if name != "leaky_relu":
        return Activation(ACTIVATIONS.index(name))
    if not 0 <= slope < math.inf:
        raise ValueError(f"activation_param is leaky ReLU's slope and must be 0 or more, got {slope}.")
    return Activation(LEAKY_RELU, float(slope)) if slope > 0 else Activation(RELU)


def inverts(activation: Activation, exact: bool) -> bool:
    return not exact and activation.kind in (IDENTITY, LEAKY_RELU, ELU)


def normalize(x: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    x = ordinary(x)
    check_inputs(x, norm)
    if residual is not None:
        residual = ordinary(residual)
        _check_residual(residual, x)
    activation = norm.activation
    if activation.kind in UNFUSED:
        norm = norm._replace(activation=NO_ACTIVATION)
    if is_traced(x):
        out = traced_abn(x, residual, norm) if norm.group is None else _untraced(x, residual, norm)
    else:
        x = dense(x)
        out = _eager(x, residual, norm)
        if not norm.invert and residual is None and out.grad_fn is not None:
            stats = out.grad_fn.stats  # type: ignore[attr-defined]
            if activation.kind in UNFUSED:
                out = UnfusedActivation.apply(out, x.detach(), stats, activation.kind)
            return RebuildableOutput.mark(out, x, stats, activation)
    return (
        UNFUSED[activation.kind][0](out, inplace=not out.requires_grad) if activation.kind in UNFUSED else out
    )


def check_inputs(x: Tensor, norm: Norm) -> None:
    check_dtype("x", x)
    shape = x.shape
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(f"x must have shape (N, C, ...) with C of 1 or more, got {tuple(x.shape)}.")
    usual = (sum_dtype(x), (shape[1],), x.device, True)
    for name, tensor in zip(("weight", "bias", "running_mean", "running_var"), norm[:4], strict=True):
        if tensor is not None and not (
            isinstance(tensor, Tensor)
            and (tensor.dtype, tensor.shape, tensor.device, tensor.is_contiguous()) == usual
        ):
            _check_vector(name, tensor, x)
    mean, variance = norm.running_mean, norm.running_var
    if (mean is None) != (variance is None) or (mean is None and not norm.training):
        raise ValueError("running_mean and running_var must both be tensors; in training, both may be None.")
    if mean is not None and variance is not None and variance.dtype != mean.dtype:
        check_dtype("running_var", variance, (mean.dtype,))
    if norm.training and norm.group is None and x.numel() == shape[1]:
        raise ValueError(f"x must have more than one value per channel in training, got {tuple(x.shape)}.")


def _check_vector(name: str, tensor: Tensor, x: Tensor) -> None:
    check_dtype(name, tensor, (sum_dtype(x), x.dtype))
    shape = (x.shape[1],)
    if tensor.shape != shape:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, so {name} must have shape {shape}, got {tuple(tensor.shape)}."
        )
    check_device(name, tensor, x.device)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got a stride of {tensor.stride(0)}.")


def _check_residual(residual: Tensor, x: Tensor) -> None:
    check_dtype("residual", residual)
    check_shape("residual", residual, x.shape)
    check_device("residual", residual, x.device)
    if residual.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type):
        check_dtype("residual", residual, (x.dtype,))


def _eager(x: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
    x = dense(x)
    if residual is not None:
        residual = laid_out_like(residual, x)
    overwrite = norm.invert and _may_overwrite(x, residual)
    return _Layer.apply(x, norm.weight, norm.bias, residual, norm, overwrite)[0]


_untraced = torch._disable_dynamo(_eager)  # as torch.compiler.disable, which is slow to import


def _may_overwrite(x: Tensor, residual: Tensor | None) -> bool:
    """Autograd forbids writing to a leaf, and a view or the residual shows memory that is not ours."""
    if x._is_view() or (x.is_leaf and x.requires_grad):
        return False
    return residual is None or residual.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


class _Layer(torch.autograd.Function):
    """An overwritten `x` is a second output, so that backward learns of any later use of it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        norm: Norm,
        overwrite: bool,
    ) -> tuple[Tensor, Tensor | None]:
        out = x.detach() if overwrite else torch.empty_like(x)
        ctx.stats, ctx.norm = implementation(x).forward(x, out, residual, norm), norm
        if overwrite:
            ctx.mark_dirty(x)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*to_keep(x, out, residual, norm))
        return out, x if overwrite else None

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_overwritten: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        if grad_overwritten is not None:
            raise RuntimeError(
                "InPlaceABN overwrote its input, and that input was used again afterwards. "
                "Give the layer a clone of it, or set exact=True."
            )
        if grad is None:
            return (None,) * 6
        try:
            kept, joined = ctx.saved_tensors
        except RuntimeError as error:
            if "inplace operation" not in str(error):
                raise
            raise RuntimeError(
                f"The InPlaceABN layer with {grad.shape[1]} channels needs a tensor for backward that was "
                "changed in place, as by `y += x`. Write `y = y + x`. If it is the layer's output that "
                "changes, exact=True allows that too."
            ) from error
        kept = dense(kept)  # saved-tensor hooks may hand back another layout
        _, needs_weight, needs_bias, needs_residual, _, _ = ctx.needs_input_grad
        grads = implementation(kept).backward(
            laid_out_like(grad, kept),
            kept,
            None if joined is None else laid_out_like(joined, kept),
            ctx.stats,
            ctx.norm,
            has_residual=needs_residual,
            needs_parameters=needs_weight or needs_bias,
        )
        grad_weight, grad_bias = grads.weight if needs_weight else None, grads.bias if needs_bias else None
        return grads.x, grad_weight, grad_bias, grads.residual, None, None
