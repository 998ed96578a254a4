"""Linear layers on frozen tokens (N, h, w, D), trained on tags (N, C) through each image's top tokens.

Only the top tokens get a gradient, so a layer that starts on the wrong ones can stay there: on the organ,
and never on its lesion. So each is trained from two starts. The broad one first pools all the tokens.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.method.losses import background_loss, tag_loss
from wsseg.method.seeds.descent import Descent, descend, draw_batches
from wsseg.method.seeds.labelled import Labelled
from wsseg.method.settings import Method
from wsseg.method.targets import IGNORE
from wsseg.models.heads import BACKGROUND_LOGIT, against_background, top_k_logits

_TOP_PERCENT = 2  # of an image's tokens, which stand for it in the tag scores
_NARROWING = 0.3  # of the steps, in which the broad start comes down to that
_CLEARLY_LOWER = 0.75  # of the narrow start's tag loss; at a like loss, its masks are the tighter
_IMAGES_PER_STEP, _LABELLED_PER_STEP = 64, 16
_CAM_STEPS, _CAM_EPOCHS, _CAM_RATE = 350, 11, 2e-3
_TOKEN_LENGTH = 47.0  # DINOv2's
_PROBE_DESCENT = Descent(200, 0.1, 0.02)


class Linear(NamedTuple):
    weight: Tensor  # (D, C)
    bias: Tensor
    gain: float = 1.0  # on the weight
    centred: bool = False  # whether it sees tokens less their image's mean

    def __call__(self, tokens: Tensor) -> Tensor:
        """(N, h, w, D) -> float32 logits (N, C, h, w)."""
        logits = (tokens @ (self.gain * self.weight).to(tokens.dtype)).float()
        if self.centred:
            logits = logits - logits.mean(dim=(1, 2), keepdim=True)
        return (logits + self.bias).permute(0, 3, 1, 2)


class _Task(NamedTuple):
    pool: Callable[[Tensor, int], Tensor]  # logits (N, C, h, w) and a percentage -> tag logits (N, C)
    descent: Descent
    further_loss: Callable[[Tensor, Tensor], Tensor] | None = None  # of logits and tags
    zero: float = 0.0  # the logit above which a token is of the class
    gain: float = 1.0
    centred: bool = False


def fit_cam(
    tokens: Tensor, tags: Tensor, labelled: Labelled | None, method: Method, generator: torch.Generator
) -> Linear:
    """A tag head, whose classes compete with each other and with a background."""

    def pool(logits: Tensor, percent: int) -> Tensor:
        return top_k_logits(against_background(logits).flatten(2), percent)

    def background(logits: Tensor, tags: Tensor) -> Tensor:
        valid = torch.ones_like(logits[:, :1], dtype=torch.bool)
        loss = background_loss(logits, tags, valid, method.background_share, method.background_border_bias)
        return method.background_weight * loss

    length = float(tokens[:_IMAGES_PER_STEP].float().norm(dim=3).mean().clamp(min=1e-6))
    gain = _TOKEN_LENGTH / length  # the same descent at any length
    steps = max(_CAM_STEPS, _CAM_EPOCHS * len(tokens) // _IMAGES_PER_STEP)
    task = _Task(pool, Descent(steps, _CAM_RATE, method.tag_weight_decay), background, BACKGROUND_LOGIT, gain)
    return _better_start(_train(task, tokens, tags, labelled, generator), task, tokens, tags)


def fit_probe(
    tokens: Tensor, tags: Tensor, labelled: Labelled | None, generator: torch.Generator, centred: bool = False
) -> Linear:
    """A layer with one independent score for each class."""

    def pool(logits: Tensor, percent: int) -> Tensor:
        logits = logits.flatten(2)
        return logits.topk(math.ceil(logits.shape[2] * percent / 100), dim=2).values.mean(dim=2)

    task = _Task(pool, _PROBE_DESCENT, centred=centred)
    return _better_start(_train(task, tokens, tags, labelled, generator), task, tokens, tags)


def _train(
    task: _Task, tokens: Tensor, tags: Tensor, labelled: Labelled | None, generator: torch.Generator
) -> Linear:
    """A layer with 2 C outputs: those of the narrow start, and then those of the broad one."""
    steps, outputs = task.descent.steps, 2 * tags.shape[1]
    weight = tags.new_zeros(tokens.shape[3], outputs, requires_grad=True)
    both = Linear(weight, tags.new_zeros(outputs, requires_grad=True), task.gain, task.centred)
    known = tags[:0] if labelled is None else labelled.on_tokens((tokens.shape[1], tokens.shape[2]))
    batches = draw_batches(len(tags), steps, _IMAGES_PER_STEP, generator).to(tags.device)
    labelled_batches = draw_batches(max(1, len(known)), steps, _LABELLED_PER_STEP, generator).to(tags.device)

    def losses() -> Iterable[Tensor]:
        for step, (rows, few) in enumerate(zip(batches, labelled_batches, strict=True)):
            broad = round(100 * (_TOP_PERCENT / 100) ** min(1, step / (_NARROWING * steps)))
            starts, wanted = both(tokens[rows]).chunk(2, dim=1), tags[rows].repeat(2, 1)
            pooled = [task.pool(*each) for each in zip(starts, (_TOP_PERCENT, broad), strict=True)]
            # From here on, the two starts are two halves of a batch.
            total = tag_loss(torch.cat(pooled), wanted, "bce")
            if task.further_loss is not None:
                total = total + task.further_loss(torch.cat(starts), wanted)
            if len(known):
                logits = torch.cat(both(tokens[few]).chunk(2, dim=1)) - task.zero
                total = total + _label_loss(logits, known[few].repeat(2, 1, 1, 1))
            yield 2 * total

    descend([both.weight, both.bias], losses(), task.descent)
    return both


def _label_loss(logits: Tensor, known: Tensor) -> Tensor:
    """Both are (N, C, h, w). Every image and class counts alike, however little of it is known."""
    counted = known != IGNORE
    errors = F.binary_cross_entropy_with_logits(logits, known, counted, reduction="none")
    return (errors.sum(dim=(2, 3)) / counted.sum(dim=(2, 3)).clamp(min=1)).mean()


@torch.no_grad()
def _better_start(both: Linear, task: _Task, tokens: Tensor, tags: Tensor) -> Linear:
    """For each class the narrow start, unless the broad one meets its tags clearly better."""
    losses = tags.new_zeros(2, tags.shape[1])
    for some, wanted in zip(tokens.split(_IMAGES_PER_STEP), tags.split(_IMAGES_PER_STEP), strict=True):
        for loss, logits in zip(losses, both(some).chunk(2, dim=1), strict=True):
            pooled = task.pool(logits, _TOP_PERCENT)
            loss += F.binary_cross_entropy_with_logits(pooled, wanted, reduction="none").sum(dim=0)
    takes_broad = losses[1] < _CLEARLY_LOWER * losses[0]
    outputs = torch.arange(tags.shape[1], device=tags.device) + tags.shape[1] * takes_broad
    return both._replace(weight=both.weight[:, outputs], bias=both.bias[outputs])
