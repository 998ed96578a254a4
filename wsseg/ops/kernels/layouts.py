"""Tensors as kernels with 16-byte accesses need them: without gaps, and aligned."""

import torch
from torch import Tensor


def contiguous(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy, contiguous and aligned."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def is_channels_last(maps: Tensor) -> bool:
    return maps.is_contiguous(memory_format=torch.channels_last) and maps.data_ptr() % 16 == 0


def channels_last(maps: Tensor) -> Tensor:
    """`maps` (N, C, H, W), or a copy, in channels_last and aligned."""
    return maps if is_channels_last(maps) else maps.clone(memory_format=torch.channels_last)
