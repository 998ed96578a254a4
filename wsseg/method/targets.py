"""What cross-entropy and Dice compare the mask head's maps with."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from wsseg.method.maps import IGNORE
from wsseg.method.step import Step


class Targets(NamedTuple):
    shares: Tensor  # (N, C, h, w): each class's part of a pixel; the background has the rest
    counted: Tensor  # bool (N, 1, h, w)

    @classmethod
    def of(cls, labels: Tensor) -> "Targets":
        """From labels of 0, 1 or `IGNORE`. A pixel counts if no class is ignored there."""
        return cls(labels, (labels != IGNORE).all(dim=1, keepdim=True))


def soft_targets(
    step: Step, maps: Tensor, known: Tensor | None, power: float
) -> tuple[Targets, Targets | None]:
    """Maps (N, C, h, w), sharpened by `power` and overruled by the user's labels; and those labels alone.

    Thresholded maps leave every outline unlearnt, and all of a thin thing is outline. For the same reason
    `known` (N, C, 2h, 2w) is finer than the maps, and gives each pixel the shares that it covers.
    """
    maps = maps * step.tags[:, :, None, None]
    if known is None:
        return _sharpened(step, maps, power), None
    drawn, unknown = (F.avg_pool2d((known == value).float(), 2) for value in (1, IGNORE))
    is_drawn = (unknown == 0).all(dim=1, keepdim=True)
    shares, counted = _sharpened(step, maps * (unknown > 0), power)
    return Targets(drawn + unknown * shares, counted | is_drawn), Targets(drawn, is_drawn)


def _sharpened(step: Step, maps: Tensor, power: float) -> Targets:
    total = maps.sum(dim=1, keepdim=True)
    shares = maps / total.clamp(min=1 if step.background else 1e-6)
    rest = (1 - shares.sum(dim=1, keepdim=True)).clamp(min=0)
    shares, rest = shares**power, rest**power
    counted = step.valid if step.background else step.valid & (total > 0)
    return Targets(shares / (shares.sum(dim=1, keepdim=True) + rest).clamp(min=1e-30), counted)
