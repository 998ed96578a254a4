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
    """Planes (..., K, H, W) -> uint8 mask and its probabilities (..., H, W).

    They are of `classes` (K,) or (..., K), or of all.
    """
    best, winner = planes.max(dim=-3)
    if classes is not None:
        winner = (
            classes[winner] if classes.dim() == 1 else classes.gather(-1, winner.flatten(-2)).view_as(best)
        )
    return (winner + 1).mul_(best > threshold).byte(), best


def label_pixels(maps: Tensor, shape: Shape, threshold: float, classes: Tensor | None = None) -> Tensor:
    """Upsample `maps` (..., K, h, w), of `classes` (..., K) or of all. Each pixel gets its likeliest.

    Returns:
        uint8 (..., 2, *shape) on the maps' device: the mask, and its objects' probability times 255.
    """
    # At the maps' own size, a GPU reads all planes in less time than choosing some takes.
    if maps.is_cuda and shape_of(maps) == shape:
        mask, best = label_planes(maps, None if classes is None else classes.byte(), threshold)
        return torch.stack([mask, best.mul_(255).round_().byte()], dim=-3)
    height, width = shape
    labelled = torch.zeros((*maps.shape[:-3], 2, height, width), dtype=torch.uint8, device=maps.device)
    images = zip(maps.reshape(-1, *maps.shape[-3:]), labelled.view(-1, 2, *shape), strict=True)
    for number, (own, out) in enumerate(images):
        if len(chosen := contenders(own[None], threshold)):
            planes, rows = own[chosen], max(1, STRIP_VALUES // (len(chosen) * width))
            named = chosen if classes is None else classes.reshape(-1, len(own))[number, chosen]
            for top in range(0, height, rows):
                bottom = min(top + rows, height)
                mask, best = label_planes(upsampled_rows(planes, shape, top, bottom), named, threshold)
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
