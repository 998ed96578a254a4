"""Choosing between candidate masks: can a linear student find them in new images, and do labels agree?"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.config.fields import Count, Fraction, Positive, PositiveCount, Settings
from wsseg.method.descent import descend, draw_batches
from wsseg.method.label_loss import Labels
from wsseg.method.maps import min_max, refine, resize

_IMAGES_AT_ONCE = 32


@dataclass(frozen=True)
class Selection(Settings):
    """How K candidates are weighed for each of C classes: by a softmax over their scores plus biases."""

    images: PositiveCount = 1024
    """That candidates are scored on. A CPU takes half."""
    steps: PositiveCount = 100
    """Of each linear student."""
    lr: Positive = 0.5
    """Its rate."""
    temperature: Positive = 0.04
    """Of the softmax. Candidates that score alike fail in different places, so their mean beats each."""
    own_share: Fraction = 0.15
    """Of a class's own scores, beside the mean over classes. A rare class's own are mostly noise."""
    long_walk_bias: float = 0.15
    """For candidates after the long walk. A class's most telling part is easier to learn than all of it."""
    biases: dict[str, float] = field(default_factory=dict)
    """By blend."""
    biases_if_small: dict[str, float] = field(default_factory=lambda: {"broad": 0.05})
    """On top of those, where the first candidate is small: it may be only the few tokens that a tag needs."""
    biases_if_large: dict[str, float] = field(default_factory=lambda: {"cam": 0.08})
    """Elsewhere, for the long walk alone. A large CAM has the least of an object's surroundings in it."""
    small_area: Fraction = 0.08
    """Small means that the median class covers less of its images."""
    labelled_images: PositiveCount = 48
    """The most labelled images that also judge the candidates."""
    prior_images: Positive = 2.0
    """So many labelled images count as much as the scores from tags."""
    labelled_own_share: Fraction = 0.5
    """As `own_share`, for a candidate's Dice score on those images."""
    levels: tuple[Fraction, ...] = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
    """That score is taken at the best of these levels, as refiners will move the outline."""
    refine_iterations: Count = 2
    """And after so many steps of colour refinement."""

    @torch.no_grad()
    def learnability(
        self, tokens: Tensor, rows: Tensor, masks: Tensor, tags: Tensor, generator: torch.Generator
    ) -> Tensor:
        """(K, C) from -1 to 1: a student's Dice, less its masks' size without the tag over that with it.

        Boolean `masks` (M, K, C, h, w) and tags (M, C) belong to those `rows` (M,) of tokens (N, h, w, J).
        Each half of the images is predicted by a student of the other half, which is not told the tags.
        """
        shape, tags = masks.shape[1:3], tags.repeat(1, masks.shape[1])
        masks = masks.flatten(1, 2).flatten(2).mT.contiguous()  # (M, hw, K * C)
        order = torch.arange(len(rows), device=rows.device)
        overlap, found = tags.new_zeros(2, *tags.shape)
        for learnt, held_out in (
            ((order[::2], order[1::2]), (order[1::2], order[::2])) if len(rows) > 1 else ()
        ):
            student = self._student(tokens, rows, masks, learnt, generator)
            for some in held_out.split(_IMAGES_AT_ONCE):
                probabilities = student(some).float().sigmoid()
                overlap[some], found[some] = (
                    (probabilities * masks[some]).sum(dim=1),
                    probabilities.sum(dim=1),
                )
        dice = 2 * overlap.sum(dim=0) / (found + count_true(masks, (1,))).sum(dim=0).clamp(min=1)
        # Dice alone would forgive false masks wherever few images lack the tag.
        stray, wanted = (
            (found * side).sum(dim=0) / side.sum(dim=0).clamp(min=1) for side in (1 - tags, tags)
        )
        return (dice - (stray / wanted.clamp(min=1e-6)).clamp(max=1)).view(shape)

    def from_tags(self, scores: Tensor, is_seen: Tensor, blends: Sequence[str], is_small: bool) -> Tensor:
        """The learnability (K, C) of each blend's short walk and then each long one, pooled and biased."""
        always, if_small, if_large = (
            scores.new_tensor([biases.get(name, 0) for name in blends])
            for biases in (self.biases, self.biases_if_small, self.biases_if_large)
        )
        short = always + is_small * if_small
        long = short + self.long_walk_bias + (not is_small) * if_large
        return _pooled(scores, is_seen, self.own_share) + torch.cat([short, long])[:, None]

    def with_labels(self, scores: Tensor, candidates: Tensor, images: Tensor, labels: Labels) -> Tensor:
        """Scores (K, C) give way to the Dice score of candidates (L, K, C, h, w) on L labelled images.

        Clicks only add to them: every candidate that is in the right place meets those.
        """

        def best_dice(maps: Tensor) -> Tensor:
            maps = min_max(refine(images, resize(maps, labels.known.shape[2]), self.refine_iterations))
            return torch.stack([labels.dice(maps > level) for level in self.levels]).amax(dim=0)

        dice = torch.stack([best_dice(maps) for maps in candidates.unbind(dim=1)])
        dice = _pooled(dice, labels.regions().flatten(2).any(dim=2).any(dim=0), self.labelled_own_share)
        outlined, labelled = (~labels.is_sparse).sum(), len(images)
        prior = self.prior_images
        return prior / (prior + outlined) * scores + labelled / (prior + labelled) * dice

    def weights(self, scores: Tensor) -> Tensor:
        return (scores / self.temperature).softmax(dim=0)

    def _student(
        self, tokens: Tensor, rows: Tensor, masks: Tensor, learnt: Tensor, generator: torch.Generator
    ) -> Callable[[Tensor], Tensor]:
        weight = torch.zeros(masks.shape[2], tokens.shape[3], device=masks.device, requires_grad=True)
        bias = torch.full((masks.shape[2],), -3.0, device=masks.device, requires_grad=True)

        def logits(some: Tensor) -> Tensor:
            chosen = tokens.index_select(0, rows[some]).flatten(1, 2)
            return F.linear(chosen, weight.to(tokens.dtype), bias.to(tokens.dtype))

        def losses() -> Iterable[Tensor]:
            for some in learnt[draw_batches(len(learnt), self.steps, _IMAGES_AT_ONCE, generator)]:
                wanted = masks[some].to(tokens.dtype)
                yield F.binary_cross_entropy_with_logits(logits(some), wanted, reduction="sum")

        descend([weight, bias], losses(), self.steps, self.lr)
        return logits


def _pooled(scores: Tensor, is_seen: Tensor, own_share: float) -> Tensor:
    """Scores (K, C), drawn to their mean over classes. `is_seen` (C,) is 0 for those that mean nothing."""
    shared = (scores * is_seen).sum(dim=1, keepdim=True) / is_seen.sum().clamp(min=1)
    return torch.lerp(shared, scores, own_share * is_seen)


def count_true(masks: Tensor, dims: tuple[int, ...]) -> Tensor:
    """A few images at a time, since a sum first widens booleans to eight bytes each."""
    return torch.cat([some.sum(dim=dims) for some in masks.split(_IMAGES_AT_ONCE)])
