"""The ResNet stem's convolution and max pooling."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.ops.abn.common import WIDEST, dense, dense_format, refuse_second_derivatives
from wsseg.ops.abn.rebuild import convolution_dtype, is_traced, ordinary
from wsseg.ops.checks import FLOATS
from wsseg.ops.kernels.backend import launch, uses_kernels

# cuDNN is slow on three channels. So a cell of 2 x 8 pixels, padded to 4 bands, counts as one pixel of
# 64 channels. Then the stem is a 4x2 convolution, which gives four of its outputs side by side.
_CELL_WIDTH = 8


def suits_stem_convolution(x: Tensor, weight: Tensor) -> bool:
    return (
        not is_traced(x)
        and uses_kernels(x)
        and convolution_dtype(x, weight).itemsize == 2
        and x.is_contiguous(memory_format=torch.channels_last)
        and x.numel() > 0
        and (x.shape[1], *weight.shape[1:]) == (3, 3, 7, 7)
        and x.shape[3] % _CELL_WIDTH == 0
    )


def stem_convolution(x: Tensor, weight: Tensor) -> Tensor:
    """`conv2d(x, weight, stride=2, padding=3)` for a 7x7 weight."""
    samples, _, height, width = x.shape
    pixels = x.permute(0, 2, 3, 1).to(convolution_dtype(x, weight))
    padded = F.pad(pixels, (0, 1, 3, 5, 3, 3 + height % 2))
    rows = padded.reshape(samples, -1, 2, width // _CELL_WIDTH + 1, 32).transpose(2, 3)
    cells = rows.flatten(3) if rows.requires_grad else rows.view(WIDEST).flatten(3).view(rows.dtype)
    # A copy of the weight for each of the four outputs, shifted by its stride: (O, band, 8, copy, 16).
    copies = F.pad(weight, (6, 9, 0, 1, 0, 1)).unfold(3, 2 * _CELL_WIDTH, 2).flip(3)
    wide = copies.view(-1, 4, 4, 2, 4, 2, _CELL_WIDTH).permute(4, 0, 2, 5, 3, 6, 1).reshape(-1, 4, 2, 64)
    out = F.conv2d(cells.permute(0, 3, 1, 2), wide.permute(0, 3, 1, 2))
    return out.permute(0, 2, 3, 1).reshape(samples, -1, width // 2, len(weight)).permute(0, 3, 1, 2)


def stem_pool(x: Tensor) -> Tensor:
    """`max_pool2d(x, 3, stride=2, padding=1)`, which keeps a byte per output, not its input and indices."""
    x = ordinary(x)
    if is_traced(x) or x.dim() != 4 or x.numel() == 0 or x.dtype not in FLOATS:
        return torch.nn.functional.max_pool2d(x, 3, 2, 1)
    return _KernelPool.apply(x) if uses_kernels(x) else _ReferencePool.apply(x)


def _as_images(shape: torch.Size, memory_format: torch.memory_format) -> tuple[int, int, int, int]:
    """The shape as channels_last images; a contiguous tensor is N * C images of one channel."""
    samples, channels, height, width = shape
    if memory_format == torch.channels_last:
        return samples, height, width, channels
    return samples * channels, height, width, 1


class _KernelPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = dense(x)
        ctx.shape, ctx.format = x.shape, dense_format(x)
        samples, channels, height, width = x.shape
        shape = (samples, channels, (height + 1) // 2, (width + 1) // 2)
        out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=ctx.format)
        winners = torch.empty_like(out, dtype=torch.uint8)
        launch("stem_pool_forward", x, x.dtype, x, out, winners, *_as_images(x.shape, ctx.format))
        ctx.save_for_backward(winners)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        refuse_second_derivatives()
        grad, winners = (
            dense(each.contiguous(memory_format=ctx.format)) for each in (grad, *ctx.saved_tensors)
        )
        grad_x = torch.empty(ctx.shape, dtype=grad.dtype, device=grad.device, memory_format=ctx.format)
        launch(
            "stem_pool_backward", grad, grad.dtype, grad, winners, grad_x, *_as_images(ctx.shape, ctx.format)
        )
        return grad_x


class _ReferencePool(torch.autograd.Function):
    """Keeps torch's indices, but not the input: torch's backward reads only its shape."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out, indices = torch.nn.functional.max_pool2d(x, 3, 2, 1, return_indices=True)
        ctx.shape, ctx.format = x.shape, dense_format(x)
        ctx.save_for_backward(indices)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        refuse_second_derivatives()
        like = torch.empty(ctx.shape, dtype=grad.dtype, device=grad.device, memory_format=ctx.format)
        return torch.ops.aten.max_pool2d_with_indices_backward.default(
            grad, like, (3, 3), (2, 2), (1, 1), (1, 1), False, *ctx.saved_tensors
        )
