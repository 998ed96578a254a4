"""The few images that have masks, boxes or points, and how far any maps are from those labels."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.method.targets import IGNORE

_DENSE = 0.5  # the labelled share of an image from which its mask shows outlines, unlike scribbles
# By whether there is a background. Without one, classes are stuff, such as roads, which fills any share.
_BOX_FILL = {True: (0.55, 0.8), False: (0.0, 1.0)}  # the least and the most of its box that a class covers
_GAP_WEIGHT = {True: 0.15, False: 0.3}  # beside cross-entropy and Dice
_IMPOSSIBLE = -1e4


class Labelled(NamedTuple):
    """L images, at the size of the mask head's maps."""

    images: Tensor  # (L, 3, S, S), from 0 to 1
    tags: Tensor  # (L, C)
    known: Tensor  # (L, C, S, S): 1 where the labels put a class, 0 where they rule it out, or IGNORE
    is_boxed: Tensor  # (L,): it has boxes, and no mask that says more
    is_sparse: Tensor  # (L,): it has only clicks or scribbles

    @classmethod
    def of(cls, images: Tensor, tags: Tensor, known: Tensor, has_boxes: Tensor) -> "Labelled":
        is_open = known == IGNORE
        is_dense = (~is_open.any(dim=1)).float().mean(dim=(1, 2)) > _DENSE
        is_boxed = has_boxes & (is_open.sum(dim=(1, 2, 3)) > (known == 1).sum(dim=(1, 2, 3)))
        return cls(images, tags, known, is_boxed, ~(has_boxes | is_dense))

    def rows(self, index: Tensor) -> "Labelled":
        return Labelled(*(field[index] for field in self))

    def on_tokens(self, grid: tuple[int, int]) -> Tensor:
        """`known` as (L, C, *grid). A class that shows in a quarter of a token's known pixels has it."""
        present, seen = (
            F.adaptive_avg_pool2d(planes.float(), grid) for planes in (self.known == 1, self.known != IGNORE)
        )
        # A token that a box touches may show the object in its unknown part.
        is_sure = torch.where(self.is_boxed[:, None, None, None], (seen > 0.99) | (present > 0), seen > 0)
        return torch.where(is_sure, (present > seen / 4).float(), IGNORE)


def log_shares(logits: Tensor, tags: Tensor, background: bool) -> Tensor:
    """Logits (N, C, S, S) -> the log softmax (N, 1 + C, S, S) of a background at 0 and the tagged classes."""
    logits = logits.masked_fill(tags[:, :, None, None] == 0, _IMPOSSIBLE)
    return F.pad(logits, (0, 0, 0, 0, 1, 0), value=0 if background else _IMPOSSIBLE / 10).log_softmax(dim=1)


def misfit(
    logits: Tensor, labelled: Labelled, background: bool, free_area: Tensor, spill_weight: float = 0.5
) -> Tensor:
    """A scalar that falls as logits (L, C, S, S) come to agree with the labels, whatever their kind.

    Clicks and scribbles are met best by a mask of everything. So with them, a class pays `spill_weight` for
    what it covers beyond its `free_area` (L, C), in pixels. It gains nothing by covering less: people click
    on middles.
    """
    known, logs = labelled.known, log_shares(logits, labelled.tags, background)
    shares, is_marked = logs[:, 1:].exp(), known == 1
    is_possible = (known > 0) & (labelled.tags[:, :, None, None] > 0)

    choices = torch.cat([~is_marked.any(dim=1, keepdim=True) & background, is_possible], dim=1)
    counted = (known != IGNORE).any(dim=1) & choices.any(dim=1)  # (L, S, S)
    errors = (-logs.masked_fill(~choices, _IMPOSSIBLE).logsumexp(dim=1) * counted).sum(dim=(1, 2))
    if background:
        spill = ((shares.sum(dim=(2, 3)) + 1) / (free_area + 1)).log().relu() * is_marked.sum(dim=(2, 3))
        errors = errors + spill_weight * spill.sum(dim=1) * labelled.is_sparse

    outlined = is_possible & (is_marked | labelled.is_boxed[:, None, None, None])
    is_outlined = ~labelled.is_sparse[:, None, None, None]
    shares = shares * (outlined | (known == 0)) * is_outlined
    outlines = _outline_misfit(shares, outlined & is_outlined, labelled.is_boxed, background)
    return (errors / counted.sum(dim=(1, 2)).clamp(min=1)).mean() + outlines


def _outline_misfit(shares: Tensor, regions: Tensor, is_boxed: Tensor, background: bool) -> Tensor:
    """Shares (L, C, S, S) should cover the regions, or much of a box, and touch every row and column."""
    inside, areas = shares * regions, regions.sum(dim=(2, 3))
    covered = inside.sum(dim=(2, 3))
    least, most = (areas * torch.where(is_boxed[:, None], fill, 1.0) for fill in _BOX_FILL[background])
    wanted = covered.detach().clamp(least, most)
    overlap = torch.minimum(covered, wanted).sum(dim=0)
    by_class = 1 - 2 * overlap / (shares.sum(dim=(0, 2, 3)) + wanted.sum(dim=0) + 1)
    for across in (2, 3):
        lines = regions.any(dim=across)
        gaps = -(inside.amax(dim=across) + 1e-4).log() * lines
        mean_gaps = gaps.sum(dim=(0, 2)) / lines.sum(dim=(0, 2)).clamp(min=1)
        by_class = by_class + _GAP_WEIGHT[background] * mean_gaps
    shown = wanted.sum(dim=0) > 0
    return (by_class * shown).sum() / shown.sum().clamp(min=1)
