"""Class activation maps."""

import math

from torch import Tensor, nn

from wsseg.method.maps import peak_at_one
from wsseg.method.step import Step
from wsseg.models.heads import against_background


class CamSeeds(nn.Module):
    """The tag head's map of each tagged class, scaled to peak at 1: `Step` -> (N, C, h, w).

    Example:
        >>> wsseg.WeakSegmenter(classes, seeds=CamSeeds())
    """

    replay_safe = True

    def forward(self, step: Step) -> Tensor:
        present = step.class_logits.masked_fill(step.tags[:, :, None, None] == 0, -math.inf)
        return peak_at_one(against_background(present) * step.coarse_valid)
