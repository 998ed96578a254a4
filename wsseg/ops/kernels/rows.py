"""Launching the kernels that walk matrices by rows, as csrc/rows.cuh lays out."""

import torch
from torch import Tensor

from wsseg.ops.kernels.backend import launch, needs_dispatcher, uses_kernels

_ROWS_PER_PART, _MOST_PARTS = 32, 256


def fits_row_kernels(matrix: Tensor, dtype: torch.dtype) -> bool:
    """Whether they can work on `matrix` (..., width) with the 16-bit type `dtype`."""
    is_supported = dtype in (torch.float16, torch.bfloat16) and matrix.shape[-1] % 8 == 0
    return is_supported and not needs_dispatcher(matrix) and uses_kernels(matrix)


def launch_on_rows(name: str, like: Tensor, *arguments: object) -> None:
    """`like` (..., width) gives the kernel its 16-bit type and its sizes."""
    launch(name, like, like.dtype, like.shape[:-1].numel(), like.shape[-1], *arguments)


def launch_summing_rows(name: str, like: Tensor, *arguments: object, sums: int = 1) -> Tensor:
    """`launch_on_rows` for a kernel that also adds up rows, in parts. -> float32 (sums, width)."""
    parts = min(1 + like.shape[:-1].numel() // _ROWS_PER_PART, _MOST_PARTS)
    partials = like.new_empty((sums, parts, like.shape[-1]), dtype=torch.float32)
    launch_on_rows(name, like, parts, partials, *arguments)
    totals = partials.new_empty((sums, like.shape[-1]))
    launch("add_parts", like, *partials.shape, partials, totals)
    return totals
