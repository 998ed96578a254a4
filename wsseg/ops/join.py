"""Where the mask head's context meets its detail."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.ops.kernels.backend import launch, needs_dispatcher, uses_kernels
from wsseg.ops.kernels.layouts import channels_last, is_channels_last

_ROWS = torch.channels_last
_ACCESS = 8  # channels
_MOST_VALUES = 2**31
_resize_backward = torch.ops.aten.upsample_bilinear2d_backward


def joined(coarse: Tensor, fine: Tensor) -> Tensor:
    """Maps (N, A, h, w), resized bilinearly, and then maps (N, B, H, W) -> (N, A + B, H, W)."""
    if _suits_kernels(coarse, fine):
        return _Join.apply(coarse, fine)
    with torch.autocast(coarse.device.type, enabled=False):  # autocast would widen this to float32
        coarse = F.interpolate(coarse, fine.shape[2:], mode="bilinear")
    return torch.cat([coarse, fine], dim=1)


def convolve_joined(layer: nn.Conv2d, coarse: Tensor, fine: Tensor) -> Tensor:
    """`layer(joined(coarse, fine))`, for a 3x3 convolution with a padding of 1.

    Training on a CPU is bound by arithmetic. Resizing is linear, so there each of the nine taps is applied to
    the coarse maps first, and the results are resized and shifted, in a quarter of the products.
    """
    if not (coarse.is_cpu and layer.training) or torch.compiler.is_compiling():
        return layer(joined(coarse, fine))
    on_coarse, on_fine = layer.weight.split([coarse.shape[1], fine.shape[1]], dim=1)
    down, across = (_resizing_by_tap(coarse.shape[dim], fine.shape[dim]).to(coarse.dtype) for dim in (2, 3))
    taps = torch.einsum("nahw,oayx->nhywxo", coarse, on_coarse)
    rows = down @ taps.flatten(3).flatten(1, 2)  # (N, H, w * 3 * outputs)
    resized = across @ rows.unflatten(2, (-1, layer.out_channels))  # (N, H, W, outputs)
    return F.conv2d(fine, on_fine, layer.bias, padding=1).add_(resized.permute(0, 3, 1, 2))


def _resizing_by_tap(length: int, resized: int) -> Tensor:
    """(resized, length * 3): each value's weight before, at and after each resized place."""
    weights = F.interpolate(torch.eye(length, dtype=torch.float64)[None], resized, mode="linear")[0]
    return F.pad(weights, (1, 1)).unfold(1, 3, 1).transpose(0, 1).flatten(1)


def _suits_kernels(coarse: Tensor, fine: Tensor) -> bool:
    return (
        not needs_dispatcher(coarse)
        and uses_kernels(coarse)
        and coarse.dtype == fine.dtype
        and coarse.element_size() == 2
        and all(is_channels_last(each) and each.shape[1] % _ACCESS == 0 for each in (coarse, fine))
        and 0 < fine[:, 0].numel() * (coarse.shape[1] + fine.shape[1]) < _MOST_VALUES
    )


def _sizes(coarse: torch.Size, out: torch.Size) -> tuple[int, ...]:
    return out[0], coarse[1] // _ACCESS, *coarse[2:], out[1] // _ACCESS, *out[2:]


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, coarse: Tensor, fine: Tensor) -> Tensor:
        shape, ctx.shape = (len(fine), coarse.shape[1] + fine.shape[1], *fine.shape[2:]), coarse.shape
        out = torch.empty(shape, dtype=fine.dtype, device=fine.device, memory_format=_ROWS)
        launch("join", out, out.dtype, *_sizes(coarse.shape, out.shape), coarse, fine, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        resized, grad_fine = grad.tensor_split([ctx.shape[1]], dim=1)
        if torch.is_grad_enabled():  # for a second derivative
            return _resize_backward(resized, grad.shape[2:], ctx.shape, False), grad_fine
        grad = channels_last(grad)
        grad_coarse = torch.empty(ctx.shape, dtype=grad.dtype, device=grad.device, memory_format=_ROWS)
        launch("join_backward", grad, grad.dtype, *_sizes(ctx.shape, grad.shape), grad, grad_coarse)
        return grad_coarse, grad_fine
