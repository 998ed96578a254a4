"""Averaging class maps over the places of an image that look alike."""

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.models.features import Features

_TEMPERATURE = 0.1  # on cosines; lower keeps the average to closer matches


@torch.no_grad()
def affinity(features: Features, valid: Tensor | None = None) -> Tensor:
    """Weights (N, hw, hw) whose rows sum to 1. `valid` (N, 1, h, w) is false on padding."""
    if features.middle is None:
        tokens = features.deep
    else:  # ReLU's outputs all point the same way until they are centred
        tokens = features.middle - features.middle.mean(dim=(2, 3), keepdim=True)
    tokens = F.normalize(tokens.flatten(2).mT, dim=2).to(tokens.dtype)  # (N, hw, D)
    scores = (tokens / _TEMPERATURE) @ tokens.mT
    if valid is not None:
        scores.masked_fill_(~valid.flatten(2), -1e4)
    return scores.softmax(dim=2, dtype=scores.dtype)


def random_walk(maps: Tensor, weights: Tensor, steps: int) -> Tensor:
    """Maps (N, C, h, w), averaged `steps` times with the weights of `affinity`."""
    # Tensor cores want rows of 16 bytes.
    values = F.pad(maps.flatten(2).mT, (0, -maps.shape[1] % 8)).to(weights.dtype)  # (N, hw, C)
    for _ in range(steps):
        values = weights @ values
    return values[:, :, : maps.shape[1]].mT.to(maps.dtype).contiguous().view(maps.shape)
