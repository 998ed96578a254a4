"""Which contour of a class's maps is its outline, told with no true mask."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.config.fields import NonNegative, Positive, PositiveCount, Range
from wsseg.method.maps import IMPOSSIBLE, min_max, resize
from wsseg.method.protocols import Part, TrainingSet
from wsseg.method.step import Step

_Level = Annotated[float, Range(0.01, 0.99)]
_LEAST = 0.02  # under a logarithm, so that one flat map or image cannot decide for all


@dataclass(eq=False)
class ContourLevel(Part):
    """Min-max normalise maps (N, C, h, w), and raise each to the power that puts its class's outline at 0.5.

    Coarse features blur a thin thing into a wider one, and mark only the best parts of a large one, so no one
    level suits all classes. An outline is the contour whose area changes least with the level, and which lies
    on the images' strongest edges. With no background, or with seeds that are not static, it only
    normalises.

    Example:
        >>> wsseg.WeakSegmenter(classes, refiners=["colour", ContourLevel(lowest=0.4), "correction"])
    """

    lowest: _Level = 0.2
    """The lowest level that is tried."""
    highest: _Level = 0.8
    """The highest."""
    spacing: _Level = 0.05
    """Between two levels."""
    edge_weight: NonNegative = 1.0
    """Of the log of the edges' strength along a contour, against that of its change in area."""
    most_growth: Positive = 2.0
    """Times the area above 0.5. A larger contour is of another thing, such as the leaf round a spot."""
    images: PositiveCount = 256
    """The most tagged images that levels are tried on."""
    prior_images: NonNegative = 10.0
    """A class with this many images counts its own costs as much as those of all classes."""
    temperature: Positive = 0.05
    """Of the softmax over the levels."""

    replay_safe = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._levels: Tensor | None = None  # (C,)

    def forward(self, step: Step, maps: Tensor) -> Tensor:
        maps = min_max(maps)
        return maps if self._levels is None else maps ** (math.log(0.5) / self._levels.log())[:, None, None]

    def fit(self, data: TrainingSet) -> dict[str, Any] | None:
        """Returns each class's level."""
        rows = data.draw(len(data.tags), data.generator())
        rows = rows[data.tags[rows].any(dim=1)][: self.images]
        if data.maps is None or not data.background or not len(rows):
            return None
        costs = [self._costs(step.images, data.maps(step), step.tags) for step in data.steps(rows)]
        self._levels = self._cheapest(torch.cat(costs, dim=1), data.tags[rows].to(data.device))
        levels = (round(level, 3) for level in self._levels.tolist())
        return {"levels": dict(zip(data.classes, levels, strict=True))}

    def _tried(self) -> Tensor:
        return torch.arange(self.lowest, max(self.lowest, self.highest) + 1e-6, self.spacing)

    def _costs(self, images: Tensor, maps: Tensor, tags: Tensor) -> Tensor:
        """(2, P, L): each level's cost and log growth, for each of the P ones in `tags` (N, C)."""
        smooth = F.avg_pool2d(resize(images, maps.shape[2], antialias=True), 3, 1, 1, count_include_pad=False)
        edges = _steps(smooth).sum(dim=1)  # (N, pairs of neighbours)
        edges = (edges / edges.mean(dim=1, keepdim=True).clamp(min=1e-6))[tags.nonzero()[:, 0]]
        maps = min_max(maps.float())[tags > 0]  # (P, h, w)

        def log_area(level: float) -> Tensor:
            return (maps > level).sum(dim=(1, 2)).log1p()

        def cost(level: float) -> Tensor:
            change = log_area(level - self.spacing) - log_area(level + self.spacing)
            contour = _steps((maps > level).float())
            strength = (contour * edges).sum(dim=1) / contour.sum(dim=1).clamp(min=1)
            own = (change + _LEAST).log() - self.edge_weight * (strength + _LEAST).log()
            return torch.stack([own, log_area(level) - log_area(0.5)])

        return torch.stack([cost(level) for level in self._tried().tolist()], dim=2)

    def _cheapest(self, costs: Tensor, tags: Tensor) -> Tensor:
        """(C,): levels. Where all cost the same, the middle one."""
        is_of_class = F.one_hot(tags.nonzero()[:, 1], tags.shape[1]).T.float()  # (C, P)
        shared = costs.sum(dim=1, keepdim=True) / max(1, costs.shape[1])
        counts = is_of_class.sum(dim=1, keepdim=True) + self.prior_images
        cost, growth = (is_of_class @ costs + self.prior_images * shared) / counts.clamp(min=1)
        logits = (-cost / self.temperature).masked_fill(growth > math.log(self.most_growth), IMPOSSIBLE)
        return logits.softmax(dim=1) @ self._tried().to(costs.device)


def _steps(planes: Tensor) -> Tensor:
    """(..., h, w) -> (..., pairs): how much each two neighbours differ."""
    return torch.cat([planes.diff(dim=dim).flatten(-2) for dim in (-2, -1)], dim=-1).abs()
