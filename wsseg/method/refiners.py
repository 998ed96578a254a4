"""Refiners: from rough maps to ones that follow the image."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from wsseg.config.fields import Count
from wsseg.method.maps import min_max, refine
from wsseg.method.protocols import Part
from wsseg.method.step import Step
from wsseg.models.affinity import random_walk


@dataclass(eq=False)
class RandomWalk(Part):
    """Average maps over the features' affinity, and min-max normalise each.

    A classifier fires on an object's most telling part, and this carries that evidence to the rest of it. The
    outline then follows from the image's features, whether the seed was a little too large or too small.
    Maps (N, C, any, any) come back at the features' size, (N, C, h, w).

    Example:
        >>> wsseg.WeakSegmenter(classes, refiners=[RandomWalk(steps=7), MyRefiner()])
    """

    steps: Count = 10
    """How often to average. 0 leaves the maps as they are."""

    replay_safe = True

    @property
    def coarse(self) -> bool:
        return self.steps > 0

    def forward(self, step: Step, maps: Tensor) -> Tensor:
        if not self.steps:
            return maps
        valid = step.coarse_valid
        if maps.shape[2:] != valid.shape[2:]:
            maps = F.interpolate(maps, valid.shape[2:], mode="bilinear", antialias=True)
        return min_max(random_walk(maps, step.affinity, self.steps), valid)


@dataclass(eq=False)
class ColourRefinement(Part):
    """Move the edges of maps (N, C, h, w) onto the image's colour edges, with `wsseg.ops.refine_masks`.

    Example:
        >>> wsseg.WeakSegmenter(classes, refiners=[ColourRefinement(iterations=5)])
    """

    iterations: Count = 2
    """Steps of the refinement."""

    replay_safe = True

    def forward(self, step: Step, maps: Tensor) -> Tensor:
        return refine(step.images, maps, self.iterations)
