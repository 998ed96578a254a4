"""Find wrong tags: predict each image's tags from all the other images, by ridge regression."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # for features of unit length; the best predictor is used
_ROWS_AT_ONCE = 8192


def pool(features: Tensor) -> Tensor:
    """Features (..., D, P) at P places -> each channel's mean, highest and lowest value (..., 3 D)."""
    return torch.cat([features.mean(dim=-1), features.amax(dim=-1), features.amin(dim=-1)], dim=-1)


def expected_tags(pooled: Tensor, tags: Tensor, device: torch.device | None = None) -> Tensor:
    """The logit of each image's tags, as the other images predict them. A tag far from it is doubtful.

    Args:
        pooled: (N, D), one vector for each of at least two images, such as `pool` gives.
        tags: bool (N, C).
        device: Where to compute. The default is where `pooled` is.

    Returns:
        float32 (N, C), on the CPU.

    Example:
        >>> logits = expected_tags(pool(features.flatten(2)), tags)
        >>> doubt = torch.where(tags, -logits, logits).sigmoid()  # the probability that a tag is wrong
    """
    tags = tags.float().cpu()
    fits = [_platt_scaled(scores, tags) for scores in _left_out_scores(pooled, tags, device or pooled.device)]
    return min(fits, key=lambda logits: float(F.binary_cross_entropy_with_logits(logits, tags)))


def _left_out_scores(pooled: Tensor, tags: Tensor, device: torch.device) -> Tensor:
    """(penalties, N, C): each image's prediction with that image left out, in closed form."""
    sample = pooled[:: 1 + len(pooled) // _ROWS_AT_ONCE].to(device, torch.float64)
    mean, deviation = sample.mean(dim=0), sample.std(dim=0, correction=0) + 1e-6
    centre = F.normalize((sample - mean) / deviation, dim=1).mean(dim=0)

    def features(rows: Tensor) -> Tensor:
        return F.normalize((rows.to(device, torch.float64) - mean) / deviation, dim=1) - centre

    chunks = pooled.split(_ROWS_AT_ONCE)
    targets = (tags - tags.mean(dim=0)).to(device, torch.float64).split(_ROWS_AT_ONCE)
    if len(pooled) < pooled.shape[1]:
        _, singular, axes = torch.linalg.svd(features(pooled), full_matrices=False)
        variances, axes = singular.square(), axes.T
    else:
        variances, axes = torch.linalg.eigh(sum(rows.T @ rows for rows in map(features, chunks)))
    moments = axes.T @ sum(features(rows).T @ part for rows, part in zip(chunks, targets, strict=True))
    inverses = 1 / (variances + variances.new_tensor(_PENALTIES)[:, None])  # (penalties, D)

    errors = []
    for rows, part in zip(chunks, targets, strict=True):
        rotated = features(rows) @ axes
        leverage = inverses @ rotated.square().T + 1 / len(pooled)
        residuals = part - rotated @ (inverses[:, :, None] * moments)
        errors.append((residuals / (1 - leverage[:, :, None]).clamp(min=1e-9)).float().cpu())
    return tags - torch.cat(errors, dim=1)


def _platt_scaled(scores: Tensor, tags: Tensor) -> Tensor:
    """Scores (N, C) as logits. A ridge shrinks rare tags towards 0, so a missing one would not stand out."""
    inputs = torch.stack([torch.ones_like(scores), 4 * scores], dim=2)
    step = 1 + len(scores) // _ROWS_AT_ONCE
    x, y = inputs[::step].flatten(0, 1).double(), tags[::step].flatten().double()
    weights = x.new_zeros(2)
    for _ in range(15):  # Newton's method, with a slight penalty
        p = (x @ weights).sigmoid()
        curvature = (x.T * p * (1 - p)) @ x + 0.1 * torch.eye(2)
        weights -= torch.linalg.solve(curvature, x.T @ (p - y) + 0.1 * weights)
    if weights[1] < 0:  # with nothing to learn, leaving an image out makes its own tags seem less likely
        return torch.logit(tags.mean(dim=0), eps=1e-3).expand_as(scores)
    return inputs @ weights.float()
