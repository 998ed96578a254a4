"""A small network that learns from a few labelled images where the seeds go wrong, and corrects them all.

The mask head cannot do that itself: it learns the few by heart, and follows the seeds everywhere else.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.method.seeds.descent import Descent, descend, draw_batches
from wsseg.method.seeds.labelled import Labelled, log_shares, misfit
from wsseg.method.targets import resize, stretch

_DESCENT, _IMAGES_PER_STEP = Descent(steps=150, rate=0.02), 6
_CONTEXT, _COLOURS, _HIDDEN = 8, 8, 16  # channels
_LINEAR_GAIN, _CONTEXT_GAIN = 3.0, 0.5  # on their weights, and so on how fast they learn
_EXPOSURE_SPREAD = 0.15  # Two images of a class would else teach their brightness.
# Seeds count for less while it learns, so that it forms a view of its own and the two errors average out.
_SEED_GAINS = 3.0, 12.0  # while it learns, and afterwards
# Good seeds count for more: the head averages out their errors, but learns the bias of a few outlines.
_GOOD_SEED_GAINS, _MOST_ERRORS_OF_GOOD_SEEDS = (9.0, 24.0), 0.4
# Clicks may enlarge seeds that show only part of a thing, but must leave out by a margin what they deny.
_SPILL_WEIGHT, _DENIAL_MARGIN = 0.15, 2.0


class Correction:
    """Adds to the maps' logits a linear layer on the tokens, and a few units that also see each pixel.

    It starts at 0, so a class that no labelled image shows keeps its seeds. `maps` (L, C, S, S) are
    those of the labelled images, with which `tokens` (N, h, w, D) begin.
    """

    def __init__(
        self, labelled: Labelled, tokens: Tensor, maps: Tensor, background: bool, generator: torch.Generator
    ) -> None:
        self._background, classes, width = background, maps.shape[1], tokens.shape[3]
        deviation, self._mean = torch.std_mean(labelled.images, dim=(0, 2, 3), keepdim=True)
        self._deviation = deviation.clamp(min=0.01)

        def noise(*shape: int, scale: float = 0.0) -> Tensor:
            return (scale * torch.randn(shape, generator=generator)).to(maps.device)

        self._linear = noise(classes, width), noise(classes)
        self._context = noise(_CONTEXT, width, scale=0.1)
        self._colours = noise(_COLOURS, 3, 3, 3, scale=0.2), noise(_COLOURS)
        self._hidden = noise(_HIDDEN, _CONTEXT + _COLOURS, 1, 1, scale=0.3), noise(_HIDDEN)
        self._out = noise(classes, _HIDDEN, 1, 1)
        weights = [*self._linear, self._context, *self._colours, *self._hidden, self._out]

        batches = draw_batches(len(maps), _DESCENT.steps, _IMAGES_PER_STEP, generator).to(maps.device)
        exposures = 1 + noise(*batches.shape, 1, 1, 1, scale=_EXPOSURE_SPREAD)
        areas = (maps > 0.5).sum(dim=(2, 3))
        are_good = background and _errors(maps > 0.5, labelled.known) < _MOST_ERRORS_OF_GOOD_SEEDS
        learning_gain, self._seed_gain = _GOOD_SEED_GAINS if are_good else _SEED_GAINS

        def losses() -> Iterable[Tensor]:
            for rows, exposure in zip(batches, exposures, strict=True):
                some = labelled.rows(rows)
                coarse, fine = self._logits(tokens[rows], some.images * exposure)
                # From clicks, units that see pixels would learn to draw specks.
                is_sparse = some.is_sparse[:, None, None, None]
                logits = coarse + torch.where(is_sparse, _DENIAL_MARGIN * (some.known == 0), fine)
                logits = logits + learning_gain * (maps[rows] - 0.5)
                yield misfit(logits, some, background, areas[rows], _SPILL_WEIGHT)

        descend([each.requires_grad_() for each in weights], losses(), _DESCENT)

    @torch.no_grad()
    def __call__(self, tokens: Tensor, images: Tensor, tags: Tensor, maps: Tensor) -> Tensor:
        """Maps (N, C, S, S) from 0 to 1, of images (N, 3, any, any) -> the same, corrected."""
        coarse, fine = self._logits(tokens, resize(images, maps.shape[2], antialias=True))
        logits = coarse + fine + self._seed_gain * (maps - 0.5)
        shares = log_shares(logits, tags, self._background)[:, 1:].exp()
        return stretch(shares) if self._background else shares

    def _logits(self, tokens: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """The linear layer's and the pixel units', each (N, C, S, S)."""
        tokens = tokens.float()
        linear, context = (
            resize(maps.permute(0, 3, 1, 2), images.shape[2])
            for maps in (_LINEAR_GAIN * F.linear(tokens, *self._linear), F.linear(tokens, self._context))
        )
        colours = F.conv2d((images - self._mean) / self._deviation, *self._colours, padding=1).relu()
        hidden = F.conv2d(torch.cat([_CONTEXT_GAIN * context, colours], dim=1), *self._hidden).relu()
        return linear, F.conv2d(hidden, self._out)


def _errors(masks: Tensor, known: Tensor) -> float:
    """The share of the labels that masks (L, C, S, S) miss or, if larger, of theirs that is denied."""
    marked, denied = known == 1, known == 0
    found, missed, wrong = (
        each.sum(dim=(0, 2, 3)) for each in (masks & (known > 0), ~masks & marked, masks & denied)
    )
    return float(torch.fmax(missed / marked.sum(dim=(0, 2, 3)), wrong / (found + wrong)).nanmean())
