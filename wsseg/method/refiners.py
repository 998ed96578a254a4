"""Refiners: from rough maps to ones that follow the image."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch.nn.functional as F
from torch import Tensor

from wsseg.config.fields import Count, NonNegative, Range
from wsseg.method.maps import min_max, refine
from wsseg.method.protocols import Part
from wsseg.method.step import Step
from wsseg.models.affinity import random_walk

_Level = Annotated[float, Range(0.01, 0.99)]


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


@dataclass(eq=False)
class ContourLevel(Part):
    """Min-max normalise maps (N, C, h, w), and raise each to the power that puts its outline at 0.5.

    Coarse features blur a small thing into a larger one, and mark only the best parts of a large one. So the
    outline is the contour at `level - slope * log(area)`, with the area above 0.5 in rows of features.
    With no background, classes only compete with each other, and the maps are just normalised.

    Example:
        >>> wsseg.WeakSegmenter(classes, refiners=["colour", ContourLevel(level=0.65), "correction"])
    """

    level: _Level = 0.6
    """The outline of a map that covers as much as one row of the features."""
    slope: NonNegative = 0.075
    """How much lower it lies for a map that is e times as large."""
    lowest: _Level = 0.5
    """The outline of the largest maps."""
    highest: _Level = 0.75
    """The outline of the smallest."""

    replay_safe = True

    def forward(self, step: Step, maps: Tensor) -> Tensor:
        maps = min_max(maps)
        if not step.background:
            return maps
        rows = (maps > 0.5).float().mean(dim=(2, 3), keepdim=True) * step.features.shape[2]
        outline = (self.level - self.slope * rows.clamp(min=1e-3).log()).clamp(self.lowest, self.highest)
        return maps ** (math.log(0.5) / outline.log())
