"""The losses of the tag head and of the mask head."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.config.method import MethodSettings
from wsseg.method.maps import IGNORE
from wsseg.method.step import Step
from wsseg.method.targets import Targets
from wsseg.models.heads import BACKGROUND_LOGIT
from wsseg.ops import balanced_kl, multilabel_margin_loss, reduce_back_mean, reduce_front_mean

LOSS_NAMES = ("loss_tags", "loss_background", "loss_kl", "loss_cross_entropy", "loss_dice", "loss_labels")


class Lesson(NamedTuple):
    """What the mask head learns in a step."""

    labels: Tensor  # (N, C, h, w): 1, 0 or IGNORE
    targets: Targets
    true_targets: Targets | None  # from the user's labels alone
    kl_weights: Tensor | None = None  # (N, C)

    @classmethod
    def of(cls, step: Step, labels: Tensor) -> "Lesson":
        return cls(labels, Targets.of(labels), None if step.known is None else Targets.of(step.known))


def step_losses(
    step: Step, lesson: Lesson | None, method: MethodSettings, with_labels: bool
) -> dict[str, Tensor]:
    """The weighted losses that apply to `step`, by the names under which they are logged."""
    losses = {"loss_tags": tag_loss(step.tag_logits, step.tags, method.tag_loss)}
    if method.background_weight:
        share, bias = method.background_share, method.background_border_bias
        loss = background_loss(step.class_logits, step.tags, step.coarse_valid, share, bias)
        losses["loss_background"] = method.background_weight * loss
    if lesson is None:
        return losses
    logits, targets = step.mask_logits, lesson.targets
    if method.kl_weight:
        losses["loss_kl"] = method.kl_weight * kl_loss(logits, lesson.labels, lesson.kl_weights)
    if method.cross_entropy_weight:
        losses["loss_cross_entropy"] = method.cross_entropy_weight * cross_entropy_loss(logits, targets)
    if method.dice_weight:
        losses["loss_dice"] = method.dice_weight * dice_loss(logits, targets)
    if with_labels and lesson.true_targets is not None:  # They are too few to count among the pseudo-labels.
        loss = cross_entropy_loss(logits, lesson.true_targets) + dice_loss(logits, lesson.true_targets)
        losses["loss_labels"] = float(method.label_weight) * loss
    return losses


def tag_loss(tag_logits: Tensor, tags: Tensor, kind: str) -> Tensor:
    """Logits and 0/1 tags, both (N, C) -> a scalar."""
    if kind == "bce":
        return F.binary_cross_entropy_with_logits(tag_logits, tags)
    # A margin only ranks. An extra class fixed at 0, once absent and once present, gives the scores a sign,
    # which tag probabilities and images with no tags both need.
    scores, present = F.pad(tag_logits, (0, 1)), tags > 0
    rows = torch.cat([F.pad(present, (0, 1), value=False), F.pad(present, (0, 1), value=True)])
    return multilabel_margin_loss(scores.repeat(2, 1), rows)


def background_loss(
    class_logits: Tensor, tags: Tensor, valid: Tensor, share: float, border_bias: float
) -> Tensor:
    """Call the `share` of each image that looks least like its tags background. Logits are (N, C, h, w).

    Tags alone reward anything that comes with a class, such as the sky round an aeroplane. Negatives from the
    same image share that context with the object, so it stops paying. Tags would be met as well by giving up
    the aeroplane, so the choice leans to the image's border, by `border_bias` logits. Scaled like `tag_loss`.
    """
    present = class_logits.masked_fill(tags[:, :, None, None] == 0, -1e4)
    bias = border_bias * _centrality(valid)
    biased = (present.logsumexp(dim=1, keepdim=True) + bias).masked_fill(~valid, math.inf).flatten(1)
    lowest = biased.topk(int(share * biased.shape[1]), dim=1, largest=False)  # padding sorts last
    losses = F.softplus(lowest.values - bias.flatten(1).gather(1, lowest.indices) - BACKGROUND_LOGIT)
    lengths = (share * valid.flatten(1).sum(dim=1)).long().clamp(max=losses.shape[1])
    return reduce_back_mean(losses, lengths=lengths).mean() / tags.shape[1]


def _centrality(valid: Tensor) -> Tensor:
    """(N, 1, h, w): from 0 at the image's border to 1 at its centre."""

    def along(dim: int, across: int) -> Tensor:
        shown = valid.any(dim=across, keepdim=True).long()
        place = (shown.cumsum(dim) - 0.5) / shown.sum(dim, keepdim=True).clamp(min=1)
        return 1 - (2 * place - 1).abs()

    return torch.minimum(along(2, across=3), along(3, across=2))


def kl_loss(mask_logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Balanced KL of logits and targets (N, C, h, w), averaged over images and summed over classes.

    `weights` (N, C) scale each plane's loss.
    """
    losses = balanced_kl(mask_logits, targets, IGNORE)
    return reduce_front_mean(losses if weights is None else losses * weights).sum()


def cross_entropy_loss(mask_logits: Tensor, targets: Targets) -> Tensor:
    """Softmax cross-entropy against a background logit of 0.

    Written out, because torch's own has no deterministic form for images on the GPU.
    """
    counted = targets.counted[:, 0]
    losses = F.softplus(mask_logits.logsumexp(dim=1)) - (mask_logits * targets.shares).sum(dim=1)
    return (losses * counted).sum() / counted.sum().clamp(min=1)


def dice_loss(mask_logits: Tensor, targets: Targets) -> Tensor:
    """One less the Dice score over the whole batch, averaged over the classes that it shows."""
    found, shares = probabilities(mask_logits) * targets.counted, targets.shares * targets.counted
    overlap, found, wanted = (planes.sum(dim=(0, 2, 3)) for planes in (found * shares, found, shares))
    shown = wanted >= 1
    return ((1 - 2 * overlap / (found + wanted + 1)) * shown).sum() / shown.sum().clamp(min=1)


def probabilities(mask_logits: Tensor) -> Tensor:
    """Each class's share of a softmax with a background logit of 0."""
    return (mask_logits - F.softplus(mask_logits.logsumexp(dim=1, keepdim=True))).exp()
