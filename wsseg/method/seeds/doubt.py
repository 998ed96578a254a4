"""Which images are tagged, or left untagged, by mistake. A few such move the cues from a lesion to its leaf.

A layer learns "has a tag" from each image's top tokens, so that one small defect can decide, and judges only
images that it has not learnt from.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.config.fields import Fraction, Positive, PositiveCount, Range
from wsseg.method.descent import descend, draw_batches
from wsseg.method.seeds.probes import Linear, TopTokenFit

_FOLDS = 4


class Verdict(NamedTuple):
    is_doubtful: Tensor  # bool (N,)
    are_noisy: bool  # the tags. If not, the few doubtful images are more often hard than wrong.


@dataclass(frozen=True)
class Doubt(TopTokenFit):
    """How to find the images whose having a tag, or none, the other images contradict."""

    least_images: PositiveCount = 16
    """With fewer tagged or untagged images than this, none is doubted."""
    noise: Annotated[float, Range(high=0.4, above=0)] = 0.1
    """The share of wrong tags that the layer's loss allows for, so that it need not learn them."""
    most_share: Fraction = 0.65
    """A level of doubt that more of a class or of the untagged images reach says only that they are hard."""
    sure: Fraction = 0.85
    """An image is plainly wrong if the layer contradicts it with a higher probability."""
    noisy_share: Fraction = 0.03
    """If so many are, the tags are noisy, and the whole run leaves out the contradicted. 1: never."""
    blind_share: Fraction = 0.4
    """Unless the layer contradicts more than this. A guess contradicts a half."""
    certain: Fraction = 0.95
    """Otherwise only those above this probability are."""
    steps: PositiveCount = 150
    lr: Positive = 0.3

    def __call__(self, tokens: Tensor, tags: Tensor, generator: torch.Generator) -> Verdict:
        """Of tokens (N, h, w, D) and tags (N, C)."""
        is_tagged = tags.any(dim=1)
        if min(int(is_tagged.sum()), int((~is_tagged).sum())) < self.least_images:
            return Verdict(torch.zeros_like(is_tagged), are_noisy=False)
        logits = self._held_out(tokens, is_tagged.float(), torch.ones_like(is_tagged), generator)
        groups = torch.cat([tags > 0, ~is_tagged[:, None]], dim=1)  # (N, C + 1)

        def contradicted(logits: Tensor, least: float) -> Tensor:
            is_above = torch.where(is_tagged, -logits, logits).sigmoid() > least
            is_faint = (groups & is_above[:, None]).sum(dim=0) > self.most_share * groups.sum(dim=0)
            return is_above & ~(groups & is_faint).any(dim=1)

        def past_the_middle(logits: Tensor) -> Tensor:
            # The layer leans to the larger side, and would rob the smaller one of its hard cases.
            return contradicted(logits - (logits[is_tagged].median() + logits[~is_tagged].median()) / 2, 0.5)

        is_plain = contradicted(logits, self.sure)
        is_suspect = past_the_middle(logits)
        if is_plain.float().mean() < self.noisy_share or is_suspect.float().mean() > self.blind_share:
            return Verdict(is_plain & contradicted(logits, self.certain), are_noisy=False)
        # Even a handful of wrong tags can mislead the cues, and a layer that is spared most finds more.
        logits = self._held_out(tokens, is_tagged.float(), ~is_suspect, generator)
        return Verdict(past_the_middle(logits), are_noisy=True)

    @torch.no_grad()
    def _held_out(
        self, tokens: Tensor, targets: Tensor, is_learnt: Tensor, generator: torch.Generator
    ) -> Tensor:
        """(N,): each image's logit of having a tag, from a layer that has learnt those of the other folds."""
        is_held_out = F.one_hot(targets.argsort(stable=True).argsort() % _FOLDS, _FOLDS) > 0  # (N, folds)
        counted = ~is_held_out & is_learnt[:, None]
        weight = targets.new_zeros(_FOLDS, tokens.shape[3], requires_grad=True)
        layer = Linear(weight, targets.new_zeros(_FOLDS, requires_grad=True), 1.0)

        def losses() -> Iterable[Tensor]:
            batches = draw_batches(len(targets), self.steps, self.batch_size, generator).to(targets.device)
            for step, rows in enumerate(batches):
                logits = self.pool(layer(tokens.index_select(0, rows)), self.broad_percent(step, self.steps))
                given = self.noise + (1 - 2 * self.noise) * logits.sigmoid()
                likelihoods = torch.where(targets[rows, None] > 0, given, 1 - given)
                yield -(likelihoods.log() * counted[rows]).mean()

        descend([layer.weight, layer.bias], losses(), self.steps, self.lr, self.weight_decay)
        found = [self.pool(layer(some), self.top_percent) for some in tokens.split(self.batch_size)]
        return torch.cat(found)[is_held_out]
