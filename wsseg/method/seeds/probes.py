"""Linear layers on frozen tokens (N, h, w, D), trained on tags (N, C) through each image's top tokens.

Only the top tokens get a gradient, so a layer that starts on the wrong ones can stay there: on the organ,
and never on its lesion. So each is trained from two starts. The broad one first pools all the tokens.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.config.fields import Count, Fraction, NonNegative, Positive, PositiveCount, Range, Settings
from wsseg.method.descent import descend, draw_batches
from wsseg.method.label_loss import Labels
from wsseg.method.losses import background_loss, tag_loss
from wsseg.method.maps import IGNORE
from wsseg.models.heads import BACKGROUND_LOGIT, against_background, top_k_logits


class Linear(NamedTuple):
    weight: Tensor  # (C, D). Transposed, a CPU takes eight times as long over so few classes.
    bias: Tensor
    gain: float  # on the weight

    def __call__(self, tokens: Tensor) -> Tensor:
        """(N, h, w, D) -> float32 logits (N, C, h, w)."""
        logits = F.linear(tokens, (self.gain * self.weight).to(tokens.dtype)).float()
        return (logits + self.bias).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class TopTokenFit(Settings):
    """How to train a layer through each image's top tokens."""

    top_percent: Annotated[int, Range(1, 100)] = 2
    """Of an image's tokens, which stand for it in the tag scores."""
    narrowing: Annotated[float, Range(high=1, above=0)] = 0.3
    """The share of the steps in which a broad start's pooling comes down to that."""
    steps: PositiveCount = 200
    """Of AdamW."""
    batch_size: PositiveCount = 64
    """Images in a step."""
    lr: Positive = 0.1
    """AdamW's rate."""
    weight_decay: NonNegative = 0.02
    """AdamW's decay."""

    def pool(self, logits: Tensor, percent: int) -> Tensor:
        """Logits (N, C, h, w) -> tag logits (N, C), from their top `percent`."""
        logits = logits.flatten(2)
        return logits.topk(math.ceil(logits.shape[2] * percent / 100), dim=2).values.mean(dim=2)

    def broad_percent(self, step: int, steps: int) -> int:
        """What a broad start pools: all tokens at first, and `top_percent` once it has narrowed."""
        return round(100 * (self.top_percent / 100) ** min(1, step / (self.narrowing * steps)))


@dataclass(frozen=True)
class Probe(TopTokenFit):
    """How to train a layer with one independent score for each class."""

    broad_below: Fraction = 0.75
    """A class takes the broad start under this share of the narrow one's loss. Narrow masks are tighter."""
    epochs: Count = 0
    """In a large sample, it takes as many more than `steps` as show each image this often."""
    labelled_batch_size: PositiveCount = 16
    """Labelled images in a step besides, if there are any."""

    zero = 0.0  # the logit above which a token is of the class

    def fit(self, tokens: Tensor, tags: Tensor, labels: Labels | None, generator: torch.Generator) -> Linear:
        """`labels` are those of the first images."""
        outputs = 2 * tags.shape[1]  # of the narrow start, and then of the broad one
        weight = tags.new_zeros(outputs, tokens.shape[3], requires_grad=True)
        both = Linear(weight, tags.new_zeros(outputs, requires_grad=True), self.gain(tokens))
        steps = max(self.steps, self.epochs * len(tags) // self.batch_size)
        known = tags[:0] if labels is None else labels.on_tokens((tokens.shape[1], tokens.shape[2]))
        batches = draw_batches(len(tags), steps, self.batch_size, generator).to(tags.device)
        labelled = draw_batches(max(1, len(known)), steps, self.labelled_batch_size, generator).to(
            tags.device
        )

        def losses() -> Iterable[Tensor]:
            for step, (rows, few) in enumerate(zip(batches, labelled, strict=True)):
                percent = self.broad_percent(step, steps)
                narrow, broad = both(tokens.index_select(0, rows)).chunk(2, dim=1)
                # From here on, the two starts are two halves of a batch.
                pooled = torch.cat([self.pool(narrow, self.top_percent), self.pool(broad, percent)])
                wanted = tags[rows].repeat(2, 1)
                total = tag_loss(pooled, wanted, "bce") + self.further_loss(
                    torch.cat([narrow, broad]), wanted
                )
                if len(known):
                    logits = torch.cat(both(tokens[few]).chunk(2, dim=1)) - self.zero
                    total = total + _known_loss(logits, known[few].repeat(2, 1, 1, 1))
                yield 2 * total

        descend([both.weight, both.bias], losses(), steps, self.lr, self.weight_decay)
        return self._better_start(both, tokens, tags)

    def further_loss(self, logits: Tensor, tags: Tensor) -> Tensor | float:
        return 0.0

    def gain(self, tokens: Tensor) -> float:
        return 1.0

    @torch.no_grad()
    def _better_start(self, both: Linear, tokens: Tensor, tags: Tensor) -> Linear:
        losses = tags.new_zeros(2, tags.shape[1])
        for some, wanted in zip(tokens.split(self.batch_size), tags.split(self.batch_size), strict=True):
            for loss, logits in zip(losses, both(some).chunk(2, dim=1), strict=True):
                pooled = self.pool(logits, self.top_percent)
                loss += F.binary_cross_entropy_with_logits(pooled, wanted, reduction="none").sum(dim=0)
        takes_broad = losses[1] < self.broad_below * losses[0]
        outputs = torch.arange(tags.shape[1], device=tags.device) + tags.shape[1] * takes_broad
        return both._replace(weight=both.weight[outputs], bias=both.bias[outputs])


@dataclass(frozen=True)
class CamProbe(Probe):
    """How to train a tag head, whose classes compete with each other and with a background."""

    broad_below: Fraction = 0.9
    steps: PositiveCount = 350
    epochs: Count = 11
    lr: Positive = 2e-3
    weight_decay: NonNegative = 3.0
    token_length: Positive = 47.0
    """Tokens count as if of this length, DINOv2's, so that the same rates suit any backbone."""
    background_weight: NonNegative = 5.0
    """As `method.background_weight`."""
    background_share: Fraction = 0.3
    """As `method.background_share`."""
    background_border_bias: NonNegative = 3.0
    """As `method.background_border_bias`."""

    zero = BACKGROUND_LOGIT

    def pool(self, logits: Tensor, percent: int) -> Tensor:
        return top_k_logits(against_background(logits).flatten(2), percent)

    def further_loss(self, logits: Tensor, tags: Tensor) -> Tensor:
        valid = torch.ones_like(logits[:, :1], dtype=torch.bool)
        loss = background_loss(logits, tags, valid, self.background_share, self.background_border_bias)
        return self.background_weight * loss

    def gain(self, tokens: Tensor) -> float:
        return self.token_length / float(tokens[: self.batch_size].float().norm(dim=3).mean().clamp(min=1e-6))


def _known_loss(logits: Tensor, known: Tensor) -> Tensor:
    """Both are (N, C, h, w). Every image and class counts alike, however little of it is known."""
    counted = known != IGNORE
    errors = F.binary_cross_entropy_with_logits(logits, known, counted, reduction="none")
    return (errors.sum(dim=(2, 3)) / counted.sum(dim=(2, 3)).clamp(min=1)).mean()
