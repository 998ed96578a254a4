"""The student's pseudo-labels: a frozen teacher's, which then switch to the student's own moving average."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wsseg.config.method import MethodSettings
from wsseg.method.losses import Lesson, probabilities
from wsseg.method.maps import IGNORE, log_shares, one_hot, refine, resize
from wsseg.method.pseudo_labels import threshold
from wsseg.method.step import Step
from wsseg.method.targets import soft_targets
from wsseg.models import Network
from wsseg.ops import balanced_kl


@torch.no_grad()
def teacher_labels(
    network: Network,
    images: Tensor,
    valid: Tensor,
    tags: Tensor,
    most_tags: int,
    sides: Sequence[float],
    method: MethodSettings,
) -> Tensor:
    """Whole canvases (N, 3, S, S) -> uint8 (N, 2, S, S): the winner's probability in 255ths, and its index.

    The network sees each canvas at every one of `sides`, and mirrored. Two planes are enough for the targets,
    and keep an image's labels small whatever the number of classes. No image has over `most_tags` tags.
    """
    side, multiple = images.shape[2], network.size_multiple
    views = []
    for view_side in sides:
        view = resize(images, max(1, round(view_side / multiple)) * multiple, antialias=True)
        view = view.contiguous(memory_format=torch.channels_last)
        views.append(network(view)[0])
        if method.flip:
            views.append(network(view.flip(3))[0].flip(3))
    # Only the tagged classes matter, and at full size the rest would cost far more than they do.
    tagged = tags.topk(most_tags, dim=1)  # (N, K)
    rows = torch.arange(len(tags), device=tags.device)[:, None]
    maps = torch.stack([resize(view[rows, tagged.indices].float(), side).sigmoid() for view in views]).mean(0)
    # A tag says that its class is there, however unsure the network is.
    maps = maps / (maps * valid).amax(dim=(2, 3), keepdim=True).clamp(min=method.teach_least_peak)
    maps = maps.clamp_(max=1) * tagged.values[:, :, None, None]
    value, winner = refine(images, maps, method.teach_refine_iterations).max(dim=1, keepdim=True)
    index = tagged.indices[rows[:, :, None, None], winner]
    return torch.cat([(value * 255).round(), index], dim=1).to(torch.uint8)


def size_factors(taught: Tensor, known: Tensor, method: MethodSettings) -> Tensor:
    """(C,): how many times larger the labels (L, C, S, S) draw each class than the teacher's (L, 2, S, S)."""
    true = (known == 1).sum(dim=(2, 3))
    drawn = ((_maps(taught, known.shape[1]) > 0.5) & (known != IGNORE)).sum(dim=(2, 3))
    is_shown = true > 0
    most, prior = method.size_most_factor, method.size_prior_images
    logs = ((true + 1) / (drawn + 1)).clamp(1 / most, most).log() * is_shown
    shared = logs.sum() / is_shown.sum().clamp(min=1)
    return ((logs.sum(dim=0) + prior * shared) / (is_shown.sum(dim=0) + prior)).exp()


class FirstLabels(NamedTuple):
    """What the teacher says of a step's crops."""

    maps: Tensor  # (N, C, H / 4, W / 4)
    sizes: Tensor  # (N, C): the pixels that each class should cover

    @classmethod
    def of(cls, step: Step, taught: Tensor, factors: Tensor) -> "FirstLabels":
        """From crops (N, 2, H / 4, W / 4) of `teacher_labels`, and `size_factors`."""
        maps = _maps(taught, len(factors))
        covered = (maps > 0.5) * factors[:, None, None]
        if step.known is not None:
            covered = torch.where(step.known == IGNORE, covered, step.known)
        return cls(maps, covered.sum(dim=(2, 3)))


def student_lesson(
    step: Step, first: FirstLabels, maps: Tensor, fine_known: Tensor | None, method: MethodSettings
) -> Lesson:
    """From the first labels' maps or the switched ones. `fine_known` is `step.known` at twice the side."""
    labels = threshold(step, maps, method)
    if method.teach_power is None:
        lesson = Lesson.of(step, labels)
    else:
        lesson = Lesson(labels, *soft_targets(step, maps, fine_known, method.teach_power))
    if method.kl_until is not None:
        lesson = lesson._replace(kl_weights=kl_weights(step, first, method.kl_until))
    return lesson


def switched_maps(
    step: Step, first: FirstLabels, average_logits: Tensor, switch: nn.Module, method: MethodSettings
) -> Tensor:
    """A tagged class that the average finds in a crop switches to a blend of its map and the first label.

    One that has outgrown its first label does not. Alone, the average would compound any bias, until a class
    had swallowed its neighbours.
    """
    own = log_shares(average_logits, step.tags, step.background)[:, 1:].exp() * step.valid
    # Its doubts would else shrink a thing a little more with each step.
    highest = own.amax(dim=(2, 3)).clamp(min=method.switch_least_peak)
    own = own / torch.where(first.sizes > 0, highest, 1)[:, :, None, None]
    most = method.switch_growth * first.sizes.clamp(min=method.switch_least_size * own[0, 0].numel())
    peaks = own.amax(dim=(2, 3)) * ((own > 0.5).sum(dim=(2, 3)) <= most)
    loss = balanced_kl(average_logits, threshold(step, first.maps, method), IGNORE)
    blend = torch.logit(torch.lerp(first.maps, own, method.average_weight), eps=1e-4)
    return switch(first.maps.contiguous(), blend, loss, step.tags, peaks)


def kl_weights(step: Step, first: FirstLabels, until: float) -> Tensor:
    """(N, C): 0 where the student's mask is over `until` times its size in the first labels.

    Learning from its own average wears thin things away, and balanced KL makes things grow, so the two meet
    at that size. Like Dice, it is here a mean over classes: as a sum, it floods a set that has many.
    """
    found = (probabilities(step.mask_logits) > 0.5) & step.valid
    return (found.sum(dim=(2, 3)) <= until * first.sizes) / step.tags.shape[1]


def _maps(taught: Tensor, num_classes: int) -> Tensor:
    return one_hot(taught[:, 1:], num_classes) * (taught[:, :1] / 255)


@torch.no_grad()
def update_average(average: Network, network: Network, rate: float) -> None:
    """Move the weights and statistics of `average` towards those of `network`. Those they share stay."""
    pairs = zip(*([*each.parameters(), *each.buffers()] for each in (average, network)), strict=True)
    old, new = zip(*((a, b) for a, b in pairs if a is not b and a.is_floating_point()), strict=True)
    torch._foreach_lerp_(old, new, rate)
