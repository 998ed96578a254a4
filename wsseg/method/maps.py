"""Small operations on class maps (N, C, h, w)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.ops import refine_masks

IGNORE = 0.5  # in targets, beside 0 and 1
IMPOSSIBLE = -1e4  # as a logit


def peak_at_one(maps: Tensor) -> Tensor:
    return maps / maps.amax(dim=(2, 3), keepdim=True).clamp(min=1e-20)


def min_max(maps: Tensor, valid: Tensor | None = None) -> Tensor:
    """Each plane, normalised to run from 0 to 1. `valid` (N, 1, h, w) is false on padding."""
    if valid is None:
        return peak_at_one(maps - maps.amin(dim=(2, 3), keepdim=True))
    return peak_at_one((maps - maps.masked_fill(~valid, 1).amin(dim=(2, 3), keepdim=True)) * valid)


def resize(maps: Tensor, side: int, antialias: bool = False) -> Tensor:
    if maps.shape[2:] == (side, side):
        return maps
    return F.interpolate(maps, (side, side), mode="bilinear", antialias=antialias)


def resize_valid(maps: Tensor, valid: Tensor, side: int) -> Tensor:
    """`resize`, in which the padding beside an image does not dim the maps at its border."""
    if maps.shape[2] == side:
        return maps
    return resize(maps * valid, side) / resize(valid.to(maps.dtype), side).clamp(min=1e-3)


def refine(images: Tensor, maps: Tensor, iterations: int) -> Tensor:
    """Move the maps' edges onto those of images (N, 3, H, W)."""
    if iterations == 0:
        return maps
    return refine_masks(resize(images, maps.shape[2], antialias=True), maps, iterations)


def log_shares(logits: Tensor, tags: Tensor, background: bool) -> Tensor:
    """Logits -> the log softmax (N, 1 + C, h, w) of a background at 0 and the classes in tags (N, C)."""
    logits = logits.masked_fill(tags[:, :, None, None] == 0, IMPOSSIBLE)
    return F.pad(logits, (0, 0, 0, 0, 1, 0), value=0 if background else IMPOSSIBLE / 10).log_softmax(dim=1)


def one_hot(index: Tensor, num_classes: int) -> Tensor:
    """Class indices (N, 1, h, w) -> bool (N, C, h, w)."""
    return index == torch.arange(num_classes, device=index.device)[:, None, None]
