"""The few images that have masks, boxes or points, and how far any maps are from those labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.config.fields import Fraction, NonNegative, Settings
from wsseg.method.maps import IGNORE, IMPOSSIBLE, log_shares
from wsseg.method.step import Step


class Labels(NamedTuple):
    """Of L images, at the size of the mask head's maps."""

    tags: Tensor  # (L, C)
    known: Tensor  # (L, C, S, S): 1 where the labels put a class, 0 where they rule it out, or IGNORE
    is_boxed: Tensor  # (L,): it has boxes, and no mask that says more
    is_sparse: Tensor  # (L,): it has only clicks or scribbles, which leave over half of it unknown

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "Labels":
        columns = zip(*((step.tags, step.known, step.has_boxes) for step in steps), strict=True)
        tags, known, has_boxes = map(torch.cat, columns)
        is_open = known == IGNORE
        is_dense = (~is_open.any(dim=1)).float().mean(dim=(1, 2)) > 0.5
        is_boxed = has_boxes & (is_open.sum(dim=(1, 2, 3)) > (known == 1).sum(dim=(1, 2, 3)))
        return cls(tags, known, is_boxed, ~(has_boxes | is_dense))

    def select(self, rows: Tensor) -> "Labels":
        return Labels(*(field[rows] for field in self))

    def regions(self) -> Tensor:
        """bool (L, C, S, S): each class's masks, clicks or whole boxes."""
        is_boxed = self.is_boxed[:, None, None, None] & (self.known > 0)
        return ((self.known == 1) | is_boxed) & (self.tags[:, :, None, None] > 0)

    def dice(self, masks: Tensor) -> Tensor:
        """(C,): of boolean masks (L, C, S, S) with the regions. A thing counts by the root of its area."""
        regions = self.regions()
        masks = masks & (regions | (self.known == 0))
        overlap, found, wanted = (planes.sum(dim=(2, 3)) for planes in (masks & regions, masks, regions))
        weights = (wanted > 0) * (wanted + 1).rsqrt()
        return (2 * overlap * weights).sum(dim=0) / ((found + wanted) * weights).sum(dim=0).clamp(min=1e-6)

    def on_tokens(self, grid: tuple[int, int]) -> Tensor:
        """`known` as (L, C, *grid). A class that shows in a quarter of a token's known pixels has it."""
        present, seen = (
            F.adaptive_avg_pool2d(planes.float(), grid) for planes in (self.known == 1, self.known != IGNORE)
        )
        # A token that a box touches may show the object in its unknown part.
        is_sure = torch.where(self.is_boxed[:, None, None, None], (seen > 0.99) | (present > 0), seen > 0)
        return torch.where(is_sure, (present > seen / 4).float(), IGNORE)


@dataclass(frozen=True)
class LabelLoss(Settings):
    """A loss that falls as maps come to agree with labels of any kind.

    It is the cross-entropy over the classes that a pixel's label allows, plus Dice and a loss on gaps for
    masks and boxes. Clicks would be met best by a mask of everything, so they also charge for its growth.
    """

    box_fill: tuple[Fraction, ...] = (0.55, 0.8)
    """The least and the most of its box that a class covers. With no background, it may cover any share."""
    gap_weight: NonNegative = 0.15
    """Of the loss on each row and column of a mask or box that a map does not touch."""
    gap_weight_without_background: NonNegative = 0.3
    """The same where all classes are stuff."""
    growth_weight: NonNegative = 0.15
    """Of the log of the factor by which a clicked class outgrows its seeds."""

    def __call__(self, logits: Tensor, labels: Labels, background: bool, seed_areas: Tensor) -> Tensor:
        """Logits (L, C, S, S), and the pixels (L, C) that the seeds cover -> a scalar."""
        known, logs = labels.known, log_shares(logits, labels.tags, background)
        shares, is_marked = logs[:, 1:].exp(), known == 1
        is_possible = (known > 0) & (labels.tags[:, :, None, None] > 0)

        choices = torch.cat([~is_marked.any(dim=1, keepdim=True) & background, is_possible], dim=1)
        counted = (known != IGNORE).any(dim=1) & choices.any(dim=1)  # (L, S, S)
        errors = (-logs.masked_fill(~choices, IMPOSSIBLE).logsumexp(dim=1) * counted).sum(dim=(1, 2))
        if background:  # Covering less gains nothing: people click on middles.
            growth = ((shares.sum(dim=(2, 3)) + 1) / (seed_areas + 1)).log().relu() * is_marked.sum(
                dim=(2, 3)
            )
            errors = errors + self.growth_weight * growth.sum(dim=1) * labels.is_sparse

        regions, is_outlined = labels.regions(), ~labels.is_sparse[:, None, None, None]
        shares = shares * (regions | (known == 0)) * is_outlined
        outlines = self._outline_loss(shares, regions & is_outlined, labels.is_boxed, background)
        return (errors / counted.sum(dim=(1, 2)).clamp(min=1)).mean() + outlines

    def _outline_loss(self, shares: Tensor, regions: Tensor, is_boxed: Tensor, background: bool) -> Tensor:
        """Shares (L, C, S, S) should cover the regions, or much of a box, and touch every row and column."""
        inside, areas = shares * regions, regions.sum(dim=(2, 3))
        covered = inside.sum(dim=(2, 3))
        fills = self.box_fill if background else (0.0, 1.0)
        least, most = (areas * torch.where(is_boxed[:, None], fill, 1.0) for fill in fills)
        wanted = covered.detach().clamp(least, most)
        overlap = torch.minimum(covered, wanted).sum(dim=0)
        by_class = 1 - 2 * overlap / (shares.sum(dim=(0, 2, 3)) + wanted.sum(dim=0) + 1)
        gap_weight = self.gap_weight if background else self.gap_weight_without_background
        for across in (2, 3):
            lines = regions.any(dim=across)
            gaps = -(inside.amax(dim=across) + 1e-4).log() * lines
            by_class = by_class + gap_weight * gaps.sum(dim=(0, 2)) / lines.sum(dim=(0, 2)).clamp(min=1)
        shown = wanted.sum(dim=0) > 0
        return (by_class * shown).sum() / shown.sum().clamp(min=1)
