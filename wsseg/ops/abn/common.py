"""What ABN's kernels, its reference and their callers agree on."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS = ("identity", "relu", "leaky_relu", "elu", "relu6", "silu", "hardswish")
IDENTITY, RELU, LEAKY_RELU, ELU = range(4)  # in step with `Kind` in csrc/abn.cuh
RELU6, SILU, HARDSWISH = range(4, 7)
# These follow the kernel as torch's own ops: the function, and its backward from (gradient, input).
UNFUSED: dict[int, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    RELU6: (F.relu6, lambda grad, x: torch.ops.aten.hardtanh_backward(grad, x, 0, 6)),
    SILU: (F.silu, torch.ops.aten.silu_backward),
    HARDSWISH: (F.hardswish, torch.ops.aten.hardswish_backward),
}

# The rows of `stats`, the (6, C) tensor that forward leaves for backward; in step with csrc/abn.cuh.
# Before its activation, the output is (x - MEAN) * SCALE + BIAS. The normalised input is (x - MEAN) * UNIT,
# or, where backward starts from the output, (the value before the activation - BIAS) * UNIT.
# SHARE is 1 / (values per channel on all ranks), and VARIANCE is unbiased.
MEAN, SCALE, BIAS, UNIT, SHARE, VARIANCE = range(6)
STATS_ROWS = 6

# torch's strided copy takes its time by the value, not by the byte.
WIDEST = torch.complex128


class Activation(NamedTuple):
    kind: int
    slope: float = 0.0


NO_ACTIVATION = Activation(IDENTITY)


class Norm(NamedTuple):
    """One batch norm's state and settings. `training` means that the batch's own statistics are used."""

    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    batches: Tensor | None
    training: bool
    momentum: float | None
    eps: float
    activation: Activation
    invert: bool = False
    group: "dist.ProcessGroup | None" = None


class Gradients(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def dense_format(x: Tensor) -> torch.memory_format:
    if x.dim() in (4, 5) and x.stride(1) == 1 and not x.is_contiguous():
        return torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return torch.contiguous_format


def dense(x: Tensor) -> Tensor:
    """`x`, or a copy in the nearest memory format, with no gaps and aligned for 16-byte accesses."""
    is_dense = x.is_contiguous(memory_format=torch.channels_last) or x.is_contiguous(
        memory_format=dense_format(x)
    )
    return x if is_dense and x.data_ptr() % 16 == 0 else x.clone(memory_format=dense_format(x))


def laid_out_like(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor`, or a copy, with the strides and dtype of the dense tensor `like`."""
    if tensor.stride() == like.stride() and tensor.dtype == like.dtype and tensor.data_ptr() % 16 == 0:
        return tensor
    return torch.empty_like(like).copy_(tensor)


def to_keep(x: Tensor, out: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor | None]:
    """The tensors that backward needs: its `kept` and `joined`."""
    if norm.invert:
        return out, residual
    return x, None if residual is None or norm.activation.kind == IDENTITY else out


def refuse_second_derivatives() -> None:
    """For a backward. `once_differentiable` can drop a gradient penalty without a word."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "ABN layers have no second derivatives, so they refuse create_graph=True. "
            "Call wsseg.nn.revert_batchnorm(model) first."
        )


def gather(moments: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Stacks every rank's tensor. A sum does it, since every back end can sum on every device."""
    gathered = moments.new_zeros((dist.get_world_size(group), *moments.shape))
    gathered[dist.get_rank(group)] = moments
    dist.all_reduce(gathered, group=group)
    return gathered


def sum_over_ranks(first: Tensor, second: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, Tensor]:
    both = torch.cat([first, second])
    dist.all_reduce(both, group=group)
    return both[: len(first)], both[len(first) :]
