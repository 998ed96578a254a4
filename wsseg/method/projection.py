"""Frozen features as short tokens of unit length, on which small layers are quick to fit."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.method.step import Step

_MOST_TOKENS = 100_000  # for a PCA; more would not change it
IMAGES_FOR_PCA = 96


class Projection:
    """PCA of tokens (..., D) to `width` dimensions, fitted to a sample. Its results have unit length."""

    def __init__(self, sample: Tensor, width: int, whiten: bool = False) -> None:
        rows = sample.flatten(0, -2)
        rows = rows[:: (len(rows) // _MOST_TOKENS) | 1].float()  # An odd stride visits every column.
        self.mean = rows.mean(dim=0)
        rows = F.normalize(rows - self.mean, dim=1)
        # On the host, since loading the GPU's solver takes longer than solving.
        variances, axes = torch.linalg.eigh((rows.T @ rows / len(rows)).cpu())
        axes = axes / variances.clamp(min=1e-6).sqrt() if whiten else axes
        self.axes = axes[:, -width:].to(rows.device)

    def __call__(self, tokens: Tensor) -> Tensor:
        # `out` rounds once, and spares a float32 copy.
        centred = torch.sub(tokens, self.mean, out=tokens.new_empty(tokens.shape))
        reduced = centred @ self.axes.to(tokens.dtype)
        lengths = torch.linalg.vector_norm(reduced, dim=-1, keepdim=True, dtype=torch.float32)
        return reduced.div_(lengths.clamp_(min=1e-12))


class TokenReducer:
    """A step's features at every depth, each projected to at most `width`, side by side: (N, h, w, J)."""

    def __init__(self, steps: Iterable[Step], width: int) -> None:
        depths = [torch.cat(parts) for parts in zip(*(step.levels.by_depth() for step in steps), strict=True)]
        channels = depths[0].shape[3]
        self.width = min(width, max(8, channels // len(depths)), channels)
        self._projections = [Projection(tokens, self.width) for tokens in depths]

    def __call__(self, step: Step) -> Tensor:
        pairs = zip(self._projections, step.levels.by_depth(), strict=True)
        return torch.cat([project(tokens) for project, tokens in pairs], dim=3) / math.sqrt(
            len(self._projections)
        )
