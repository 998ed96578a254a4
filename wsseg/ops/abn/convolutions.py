"""A residual block's convolutions. The plain 1x1 ones go straight to cuBLAS where they can.

cuDNN picks the same kernels for them, but takes far longer to start them, and that limits a ResNet's step.
"""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from wsseg.ops.abn.common import Norm, address, dense
from wsseg.ops.abn.rebuild import Geometry, convolution_backward
from wsseg.ops.kernels.backend import DTYPE_CODES, launch_raw, uses_kernels
from wsseg.ops.kernels.layouts import is_channels_last

PLAIN = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)


class Stage(NamedTuple):
    """A convolution with no bias, and the exact ABN after it."""

    weight: Tensor
    geometry: Geometry
    is_pointwise: bool
    norm: Norm


class Convolutions:
    """Runs stages on tensors of x's dtype and device. It is tied to the current thread and stream."""

    def __init__(self, x: Tensor) -> None:
        self.blas = _blas_for(x)

    def forward(self, x: Tensor, weight: Tensor, stage: Stage) -> Tensor:
        """The dense output. `weight` is the stage's, in x's dtype."""
        product = self._as_product(x, weight, stage)
        if product is None:
            return dense(torch.convolution(x, weight, None, *stage.geometry))
        (samples, _, height, width), outputs = x.shape, product[-1]
        strides = (height * width * outputs, 1, width * outputs, outputs)
        out = x.new_empty_strided((samples, outputs, height, width), strides)
        launch_raw("pointwise_forward", *product, x.data_ptr(), weight.data_ptr(), out.data_ptr())
        return out

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor,
        stage: Stage,
        needs_x: bool,
        needs_weight: bool,
        add_to: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of `x` and of the weight. With `add_to`, the first is added to that tensor."""
        if not (needs_x or needs_weight):
            return None, None
        product = self._as_product(x, weight, stage)
        if product is None or not is_channels_last(grad) or not (add_to is None or is_channels_last(add_to)):
            mask = (needs_x, needs_weight, False)
            grad_x, grad_weight, _ = convolution_backward(grad, x, weight, None, *stage.geometry, mask)
            if needs_x and add_to is not None:
                grad_x = add_to.add_(grad_x)
            return grad_x if needs_x else None, grad_weight if needs_weight else None
        grad_x = None if not needs_x else torch.empty_like(x) if add_to is None else add_to
        like = (
            stage.weight if stage.weight.dtype == torch.float32 and stage.weight.is_contiguous() else weight
        )
        grad_weight = torch.empty_like(like) if needs_weight else None
        # fmt: off
        launch_raw(
            "pointwise_backward", *product, grad.data_ptr(), x.data_ptr(), weight.data_ptr(),
            address(grad_x), add_to is not None, address(grad_weight), DTYPE_CODES[like.dtype],
        )
        # fmt: on
        return grad_x, grad_weight

    def _as_product(self, x: Tensor, weight: Tensor, stage: Stage) -> tuple[int, ...] | None:
        """The launchers' leading arguments, if the convolution is a matrix product that cuBLAS takes."""
        if self.blas is None or not stage.is_pointwise or stage.geometry != PLAIN:
            return None
        (samples, channels, height, width), (outputs, inputs, _, _) = x.shape, weight.shape
        pixels = samples * height * width
        fits = channels == inputs and 0 < pixels < 2**31 and weight.get_device() == self.blas[0]
        return (
            (*self.blas, pixels, inputs, outputs)
            if fits and is_channels_last(x) and weight.is_contiguous()
            else None
        )


def cast_weights(weights: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    if all(weight.dtype == dtype for weight in weights):
        return weights
    copies = [torch.empty_like(weight, dtype=dtype) for weight in weights]
    torch._foreach_copy_(copies, weights)  # one launch for all
    return copies


def _blas_for(x: Tensor) -> tuple[int, int, int, int] | None:
    """The device, cublasGemmEx, its handle for the current thread and stream, and the dtype.

    None where cuBLAS is not to be used. float32 stays with cuDNN and its TF32 setting.
    """
    device = x.get_device()
    if x.element_size() != 2 or not uses_kernels(x) or not has_blas(device):
        return None
    return device, blas_function("cublasGemmEx"), torch._C._cuda_getCurrentBlasHandle(), DTYPE_CODES[x.dtype]


def has_blas(device: int) -> bool:
    """torch's handle is for the current device only."""
    return device == torch._C._cuda_getDevice() and _has_bfloat16_products(device)


@functools.cache
def _has_bfloat16_products(device: int) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0) and blas_function("cublasGemmEx") != 0


@functools.cache
def blas_function(name: str) -> int:
    """The address of a function in the cuBLAS that torch loaded, or 0."""
    library = Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"
    if not library.is_file():
        return 0
    return ctypes.cast(getattr(ctypes.CDLL(str(library)), name, 0), ctypes.c_void_p).value or 0
