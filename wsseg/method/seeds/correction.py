"""A small network that learns from a few labelled images where the seeds go wrong, and corrects them all.

The mask head cannot do that itself: it learns the few by heart, and follows the seeds everywhere else.
"""

from collections.abc import Iterable
from typing import NamedTuple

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
_LEARNING_SEED_GAIN, _SEED_GAIN = 3.0, 12.0
# The mask head averages out the seeds' errors, but not those that a few images teach. So the correction has
# its full say only if it fits the labels far better than the seeds do.
_LEAST_SAY, _SAY_PER_MISFIT = 0.4, 1.5
_IMAGES_FOR_FULL_SAY = 4  # One image alone may be the rare one on which the seeds fail.
# From a few images alone, it would learn that whatever they do not show is background. So it must also keep
# the cores of other images' seeds, as far as the labels bear such cores out.
_CORE, _CORE_WEIGHT, _TRUST_POWER = 0.8, 0.2, 3
# Clicks may enlarge seeds that show only part of a thing, but must leave out by a margin what they deny.
_SPILL_WEIGHT, _DENIAL_MARGIN = 0.15, 2.0


class Seeded(NamedTuple):
    """M images, of which the labelled ones come first."""

    tokens: Tensor  # (M, h, w, D)
    images: Tensor  # (M, 3, S, S)
    tags: Tensor  # (M, C)
    maps: Tensor  # (M, C, S, S): the refined seeds


class Correction:
    """Adds to the maps' logits a linear layer on the tokens, and a few units that also see each pixel.

    It starts at 0, so a class that no labelled image shows keeps its seeds.
    """

    def __init__(
        self, labelled: Labelled, seeded: Seeded, background: bool, generator: torch.Generator
    ) -> None:
        tokens, maps = seeded.tokens, seeded.maps[: len(labelled.tags)]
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
        # From clicks, units that see pixels would learn to draw specks. So they serve only outlined classes.
        self._is_outlined = (labelled.tags * ~labelled.is_sparse[:, None]).amax(dim=0)[:, None, None]
        weights = [*self._linear, self._context, *self._colours, *self._hidden, self._out]

        batches = draw_batches(len(maps), _DESCENT.steps, _IMAGES_PER_STEP, generator).to(maps.device)
        exposures = 1 + noise(*batches.shape, 1, 1, 1, scale=_EXPOSURE_SPREAD)
        areas = (maps > 0.5).sum(dim=(2, 3))
        trust = _borne_out(_cores(maps), labelled.known) ** _TRUST_POWER
        tagged = seeded.tags.amax(dim=1).cpu() + 1e-9
        others = torch.multinomial(tagged, batches.numel(), True, generator=generator).to(maps.device)

        def lost_cores(rows: Tensor) -> Tensor:
            """Each image counts alike, and by a bounded amount, since some seeds are wholly wrong."""
            own, tags = seeded.maps[rows], seeded.tags[rows]
            coarse, fine = self._logits(tokens[rows], seeded.images[rows])
            logits = coarse + fine + _LEARNING_SEED_GAIN * (own - 0.5)
            cores, lost = _cores(own), 1 - log_shares(logits, tags, background)[:, 1:].exp()
            by_class = (lost * cores).sum(dim=(2, 3)) / cores.sum(dim=(2, 3)).clamp(min=1)
            return (trust * by_class).sum() / tags.sum().clamp(min=1)

        def losses() -> Iterable[Tensor]:
            for rows, exposure, other_rows in zip(batches, exposures, others.view_as(batches), strict=True):
                some = labelled.rows(rows)
                coarse, fine = self._logits(tokens[rows], some.images * exposure)
                is_sparse = some.is_sparse[:, None, None, None]
                logits = coarse + torch.where(
                    is_sparse, fine.detach() + _DENIAL_MARGIN * (some.known == 0), fine
                )
                logits = logits + _LEARNING_SEED_GAIN * (maps[rows] - 0.5)
                loss = misfit(logits, some, background, areas[rows], _SPILL_WEIGHT)
                yield loss + _CORE_WEIGHT * lost_cores(other_rows)

        descend([each.requires_grad_() for each in weights], losses(), _DESCENT)
        self._say = self._earned_say(tokens[: len(maps)], labelled, maps) if background else 1.0

    @torch.no_grad()
    def __call__(self, tokens: Tensor, images: Tensor, tags: Tensor, maps: Tensor) -> Tensor:
        """Maps (N, C, S, S) from 0 to 1, of images (N, 3, any, any) -> the same, corrected."""
        coarse, fine = self._logits(tokens, resize(images, maps.shape[2], antialias=True))
        logits = self._say * (coarse + fine) + _SEED_GAIN * (maps - 0.5)
        shares = log_shares(logits, tags, self._background)[:, 1:].exp()
        return stretch(shares) if self._background else shares

    @torch.no_grad()
    def _earned_say(self, tokens: Tensor, labelled: Labelled, maps: Tensor) -> float:
        seeds, areas = _SEED_GAIN * (maps - 0.5), (maps > 0.5).sum(dim=(2, 3))
        coarse, fine = self._logits(tokens, labelled.images)
        before, after = (misfit(each, labelled, True, areas, 0) for each in (seeds, seeds + coarse + fine))
        say = float((_SAY_PER_MISFIT * (before - after)).clamp(_LEAST_SAY, 1))
        return min(say, len(maps) / _IMAGES_FOR_FULL_SAY)

    def _logits(self, tokens: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """The linear layer's and the pixel units', each (N, C, S, S)."""
        tokens = tokens.float()
        linear, context = (
            resize(maps.permute(0, 3, 1, 2), images.shape[2])
            for maps in (_LINEAR_GAIN * F.linear(tokens, *self._linear), F.linear(tokens, self._context))
        )
        colours = F.conv2d((images - self._mean) / self._deviation, *self._colours, padding=1).relu()
        hidden = F.conv2d(torch.cat([_CONTEXT_GAIN * context, colours], dim=1), *self._hidden).relu()
        return linear, F.conv2d(hidden, self._out) * self._is_outlined


def _cores(maps: Tensor) -> Tensor:
    return (maps > _CORE) & (maps == maps.amax(dim=1, keepdim=True))


def _borne_out(masks: Tensor, known: Tensor) -> Tensor:
    """(C,): the share of masks (L, C, S, S) that the labels do not deny; 0 if none shows the class."""
    return (masks & (known > 0)).sum(dim=(0, 2, 3)) / masks.sum(dim=(0, 2, 3)).clamp(min=1)
