"""From class maps to a mask of any size, in bounded memory."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.inference.views import STRIP_VALUES, Shape, shape_of


def contenders(maps: Tensor, threshold: float, at_least_one: bool = False) -> Tensor:
    """Indices (K,) of the classes of `maps` (N, C, h, w) that pass the threshold somewhere.

    Refinement and upsampling only average a plane's values, so no other class can reach the mask. Working on
    these few makes the cost follow the classes in a photo, not the classes that the model knows.
    """
    peaks = maps.amax(dim=(0, 2, 3))
    if not at_least_one:
        return (peaks > threshold).nonzero()[:, 0]
    classes = ((peaks > threshold) | (peaks == peaks.amax(dim=0))).nonzero()[:, 0]
    torch._check(classes.shape[0] >= 1)  # a trace cannot tell
    return classes


def label_planes(planes: Tensor, classes: Tensor | None, threshold: float) -> tuple[Tensor, Tensor]:
    """Planes (..., K, H, W) of `classes` (K,), or of all -> uint8 mask and its probabilities (..., H, W)."""
    best, winner = planes.max(dim=-3)
    values = winner + 1 if classes is None else (classes + 1)[winner]
    return values.mul_(best > threshold).byte(), best


def label_pixels(maps: Tensor, shape: Shape, threshold: float) -> Tensor:
    """Upsample `maps` (..., C, h, w) to `shape` and give each pixel its likeliest class.

    Returns:
        uint8 (..., 2, H, W) on the maps' device: the mask, and its objects' probability times 255.
    """
    # At the maps' own size, a GPU reads all planes in less time than choosing some takes.
    if maps.is_cuda and shape_of(maps) == shape:
        mask, best = label_planes(maps, None, threshold)
        return torch.stack([mask, best.mul_(255).round_().byte()], dim=-3)
    height, width = shape
    labelled = torch.zeros((*maps.shape[:-3], 2, height, width), dtype=torch.uint8, device=maps.device)
    for own, out in zip(maps.reshape(-1, *maps.shape[-3:]), labelled.view(-1, 2, *shape), strict=True):
        if len(classes := contenders(own[None], threshold)):
            planes, rows = own[classes], max(1, STRIP_VALUES // (len(classes) * width))
            for top in range(0, height, rows):
                bottom = min(top + rows, height)
                mask, best = label_planes(upsampled_rows(planes, shape, top, bottom), classes, threshold)
                out[0, top:bottom], out[1, top:bottom] = mask, best.mul_(255).round_()
    return labelled


def upsampled_rows(planes: Tensor, shape: Shape, top: int, bottom: int) -> Tensor:
    """Rows `top` to `bottom` of what a bilinear resize of `planes` (K, h, w) to `shape` would give."""
    if planes.shape[1:] == shape:
        return planes[:, top:bottom]
    last = planes.shape[1] - 1
    centres = torch.arange(top, bottom, dtype=torch.float32, device=planes.device) + 0.5
    source = (centres * (planes.shape[1] / shape[0]) - 0.5).clamp_(0, last)
    above = source.long()
    below = (above + 1).clamp_(max=last)
    strip = torch.lerp(planes[:, above], planes[:, below], (source - above)[:, None])
    return F.interpolate(strip[None], (bottom - top, shape[1]), mode="bilinear")[0]
