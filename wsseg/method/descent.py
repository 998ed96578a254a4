"""The short trainings of small layers that parts run in their `fit`. They draw no global random numbers."""

from collections.abc import Iterable

import torch
from torch import Tensor

_WARM_UP_STEPS = 10


def draw_batches(count: int, steps: int, size: int, generator: torch.Generator) -> Tensor:
    """(steps, up to `size`) rows below `count`."""
    return torch.randint(count, (steps, min(size, count)), generator=generator)


def descend(
    weights: list[Tensor], losses: Iterable[Tensor], steps: int, lr: float, weight_decay: float = 0.0
) -> None:
    """A step of AdamW for each of the `steps` losses, with a short warm-up and then a decay to 0."""
    optimizer = torch.optim.AdamW(weights, weight_decay=weight_decay, fused=True)
    with torch.enable_grad():
        for step, loss in enumerate(losses):
            optimizer.param_groups[0]["lr"] = (
                lr * min(1, (step + 1) / _WARM_UP_STEPS) * (1 - step / steps) ** 0.9
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
