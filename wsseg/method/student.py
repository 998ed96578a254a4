"""The student's pseudo-labels: a frozen teacher's, which then switch to the student's own moving average."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from wsseg.config.method import MethodSettings
from wsseg.method.maps import IGNORE, log_shares, one_hot, refine, resize
from wsseg.method.pseudo_labels import threshold
from wsseg.method.step import Step
from wsseg.models import Network
from wsseg.ops import balanced_kl

_FAINTEST_PEAK = 0.05  # a map that stays below this is noise, and is not raised to 1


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
    maps = maps / (maps * valid).amax(dim=(2, 3), keepdim=True).clamp(min=_FAINTEST_PEAK)
    maps = maps.clamp_(max=1) * tagged.values[:, :, None, None]
    value, winner = refine(images, maps, method.teach_refine_iterations).max(dim=1, keepdim=True)
    index = tagged.indices[rows[:, :, None, None], winner]
    return torch.cat([(value * 255).round(), index], dim=1).to(torch.uint8)


def student_labels(
    step: Step, taught: Tensor, average_logits: Tensor | None, switch: nn.Module, method: MethodSettings
) -> Tensor:
    """From the step's crops (N, 2, H / 4, W / 4) of `teacher_labels`, and the average's mask logits, if any.

    A tagged class that the average finds in a crop switches to a blend of the two. Alone, the average would
    compound any bias of the losses, until a class had swallowed its neighbours.
    """
    maps = one_hot(taught[:, 1:], step.tags.shape[1]) * (taught[:, :1] / 255)
    unswitched = threshold(step, maps, method)
    if average_logits is None:
        return unswitched
    own = log_shares(average_logits, step.tags, step.background)[:, 1:].exp()
    loss = balanced_kl(average_logits, unswitched, IGNORE)
    peaks = (own * step.valid).amax(dim=(2, 3))
    blend = torch.logit(torch.lerp(maps, own, method.average_weight), eps=1e-4)
    switched = switch(maps.contiguous(), blend, loss, step.tags, peaks)
    return threshold(step, switched, method)


@torch.no_grad()
def update_average(average: Network, network: Network, rate: float) -> None:
    """Move the weights and statistics of `average` towards those of `network`. Those they share stay."""
    pairs = zip(*([*each.parameters(), *each.buffers()] for each in (average, network)), strict=True)
    old, new = zip(*((a, b) for a, b in pairs if a is not b and a.is_floating_point()), strict=True)
    torch._foreach_lerp_(old, new, rate)
