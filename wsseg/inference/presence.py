"""Whether an image shows a class: the rule that calibration fits on held-out tags, and what it reads."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from wsseg.models.heads import winners

EVIDENCE = ("tag_probability", "peak", "area")
FEATURE_NAMES = ("logit(tag_probability)", "logit(peak)", "log(area)")
FLOOR = 0.001  # probabilities nearer than this to 0 or 1 are not told apart
AREA_FLOOR = 0.0001

Rule = Sequence[float] | None
"""A class's weight for each of `features`. None: the class is present wherever the mask holds it."""


def measure(logits: Sequence[Tensor], tags: Tensor) -> Tensor:
    """`EVIDENCE` (N, C, 3), from each scale's mask logits (N, flips, C, h, w) and tag probabilities (N, C).

    `peak` is a map's highest probability, and `area` the share of it that is above a half and above all other
    classes' maps. Both are means over the views. An image in tiles has each value's maximum over its tiles.
    """
    views = [view for scale in logits for view in scale.unbind(1)]
    peaks = [view.amax(dim=(2, 3)).sigmoid() for view in views]
    areas = [winners(view).float().mean(dim=(2, 3)) for view in views]
    return torch.stack([tags, torch.stack(peaks).mean(dim=0), torch.stack(areas).mean(dim=0)], dim=-1)


def features(evidence: Tensor) -> Tensor:
    """`EVIDENCE` (..., 3) -> logit(tag_probability), logit(peak), log(area) and 1, as (..., 4)."""
    probabilities, area = evidence[..., :2].clamp(FLOOR, 1 - FLOOR), evidence[..., 2:]
    odds = probabilities / (1 - probabilities)
    return torch.cat([odds.log(), area.clamp(min=AREA_FLOOR).log(), torch.ones_like(area)], dim=-1)


class Presence(nn.Module):
    """Each class's `Rule`: a logistic regression, which says yes at a probability of 1 / (1 + miss_cost).

    Args:
        rules: One for each class, as a checkpoint stores them.
        miss_cost: How many false alarms are as bad as one miss.

    Example:
        >>> presence = Presence([[1.0, 0.0, 0.0, 0.0], None])
        >>> allowed = presence(measure(logits, tags))  # only these classes may enter the mask
        >>> present = in_mask | (allowed & presence.fitted)
    """

    weights: Tensor  # (C, 4)
    fitted: Tensor  # bool (C,)

    def __init__(self, rules: Sequence[Rule], miss_cost: float = 1.0) -> None:
        super().__init__()
        self.least = -math.log(miss_cost)
        self.register_buffer("weights", torch.tensor([rule or [0.0] * 4 for rule in rules]).float())
        self.has_rule = np.array([rule is not None for rule in rules])
        self.register_buffer("fitted", torch.tensor(self.has_rule))

    def forward(self, evidence: Tensor) -> Tensor:
        """`EVIDENCE` (..., C, 3) -> bool (..., C). A class with no rule is always allowed."""
        return ((features(evidence) * self.weights).sum(dim=-1) >= self.least) | ~self.fitted
