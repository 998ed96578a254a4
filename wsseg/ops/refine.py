"""Pixel-adaptive mask refinement (Araslanov and Roth 2020; Ru et al. 2022)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.ops.checks import check_device, check_planes, check_shape, sum_dtype
from wsseg.ops.kernels.backend import launch, uses_kernels
from wsseg.ops.kernels.registration import register

# In step with csrc/refine.cu.
MOST_DILATIONS = 16
_MOST_PIXELS = 2**28
_MOST_VALUES = 2**32  # Of one image.
_GROUP = 4


def refine_masks(
    image: Tensor, masks: Tensor, iterations: int = 10, dilations: Sequence[int] = (1, 2, 4, 8, 12, 24)
) -> Tensor:
    """Moves the masks' edges onto the image's, by averaging each value over neighbours of similar colour.

    Args:
        image: (N, 3, H, W), on any scale.
        masks: (N, K, H, W). Planes that are all zero are skipped.
        iterations: How many times to average.
        dilations: A pixel has eight neighbours at each of these distances, clamped at the border.

    Returns:
        A new (N, K, H, W) tensor in the masks' dtype. No gradient flows.

    Example:
        sharper = refine_masks(torch.rand(1, 3, 64, 64), torch.rand(1, 2, 64, 64), iterations=5)
    """
    check_planes("masks", masks)
    check_planes("image", image)
    check_shape("image", image, (masks.shape[0], 3, *masks.shape[2:]))
    check_device("image", image, masks.device)
    _, planes, height, width = masks.shape
    if height * width > _MOST_PIXELS or planes * height * width > _MOST_VALUES:
        raise ValueError(f"masks may have 2^28 pixels and 2^32 values an image, got {tuple(masks.shape)}.")
    if not isinstance(iterations, int) or iterations < 0:
        raise ValueError(f"iterations must be a whole number, 0 or more, got {iterations!r}.")
    steps = list(dilations) if isinstance(dilations, Sequence) else []
    if not 1 <= len(steps) <= MOST_DILATIONS or not all(isinstance(d, int) and d > 0 for d in steps):
        raise ValueError(f"dilations must be 1 to {MOST_DILATIONS} whole numbers above 0, got {dilations!r}.")
    return _refine_op(image.detach(), masks.detach(), iterations, steps)


def reference(image: Tensor, masks: Tensor, iterations: int, dilations: Sequence[int]) -> Tensor:
    if not masks.is_cpu:  # Finding the planes in use would mean waiting for the device.
        return _propagate(image, masks, iterations, dilations)
    in_use = masks.flatten(2).any(2)  # (N, K)
    refined = masks.new_zeros(masks.shape)
    if most := int(in_use.sum(1).max()):
        samples = in_use.any(1).nonzero()  # (n, 1)
        planes = in_use.argsort(dim=1, descending=True, stable=True)[samples[:, 0], :most]  # (n, most)
        refined[samples, planes] = _propagate(
            image[samples[:, 0]], masks[samples, planes], iterations, dilations
        )
    return refined


def _propagate(image: Tensor, masks: Tensor, iterations: int, dilations: Sequence[int]) -> Tensor:
    values = masks.to(sum_dtype(masks)).contiguous()
    weights = _neighbour_weights(image.to(values.dtype).contiguous(), dilations).unbind()
    for _ in range(iterations):
        neighbours, values = _neighbours(values, dilations), torch.zeros_like(values)
        for weight, neighbour in zip(weights, neighbours, strict=True):
            values.addcmul_(weight, neighbour)
    return values.to(masks.dtype)


def _neighbour_weights(image: Tensor, dilations: Sequence[int]) -> Tensor:
    """(neighbours, N, 1, H, W), summing to 1 over the neighbours."""
    neighbours = _neighbours(image, dilations)
    count = len(neighbours)
    # Moments about one of the neighbours, so that a flat patch has a variance of exactly 0.
    origin = neighbours[0].contiguous()
    total, squares = torch.zeros_like(image), torch.zeros_like(image)
    for neighbour in neighbours[1:]:
        offset = neighbour - origin
        total += offset
        squares.addcmul_(offset, offset)
    deviation = ((squares - total.square() / count).clamp(min=0) / (count - 1)).sqrt()
    sharpness = 1 / (0.3 * deviation + 1e-8)
    distances = [
        (neighbour - image).mul_(sharpness).square_().sum(1, keepdim=True) for neighbour in neighbours
    ]
    return torch.stack(distances).div_(-3).softmax(0)


def _neighbours(planes: Tensor, dilations: Sequence[int]) -> list[Tensor]:
    """For each of a pixel's neighbours, the planes shifted so that it lies on the pixel. These are views."""
    height, width = planes.shape[2:]
    reach_y, reach_x = min(max(dilations), height - 1), min(max(dilations), width - 1)
    padded = F.pad(planes, (reach_x, reach_x, reach_y, reach_y), mode="replicate")
    corners = [
        (reach_y + down * min(dilation, reach_y), reach_x + right * min(dilation, reach_x))
        for dilation in dilations
        for down in (-1, 0, 1)
        for right in (-1, 0, 1)
        if down or right
    ]
    return [padded[:, :, top : top + height, left : left + width] for top, left in corners]


def _run_kernels(image: Tensor, masks: Tensor, iterations: int, dilations: Sequence[int]) -> Tensor:
    samples, planes, height, width = masks.shape
    image = image.to(sum_dtype(masks)).contiguous()
    steps = torch.tensor([min(d, max(height, width)) for d in dilations], dtype=torch.int32, device="cpu")
    order = masks.new_empty((samples, 2 * planes + 1), dtype=torch.int32)
    weights = image.new_empty((samples, 8 * len(steps), height, width))
    packed = image.new_empty((2, samples, -(-planes // _GROUP), height, width, _GROUP))
    refined = masks.new_empty(masks.shape)
    inputs = (image, masks.contiguous(), masks.dtype, *masks.shape, iterations, steps, len(steps))
    launch("refine_masks", masks, *inputs, order, weights, packed, refined)
    return refined


def _refine(image: Tensor, masks: Tensor, iterations: int, dilations: Sequence[int]) -> Tensor:
    # The reference is inside the op too: torch.compile would spend minutes on its unrolled loops.
    if iterations == 0 or masks.numel() == 0:
        return masks.clone(memory_format=torch.contiguous_format)
    return (_run_kernels if uses_kernels(masks) else reference)(image, masks, iterations, dilations)


def _empty_masks(image: Tensor, masks: Tensor, *_: Any) -> Tensor:
    return masks.new_empty(masks.shape)


_refine_op = register("refine_masks", _refine, _empty_masks)
