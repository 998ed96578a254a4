"""Cues from how well each token matches in a bank of other images, with and without a tag."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.method.projection import Projection
from wsseg.ops import best_matches

_SAME_IMAGE = 0.995  # a mean best match that only the image itself reaches


class Bank:
    """B images' tokens (B, h, w, J) and tags (B, C). The last `width` channels are the deepest features'."""

    def __init__(self, tokens: Tensor, tags: Tensor, width: int, whiten: Projection) -> None:
        self._tags, self._width, self._whiten = tags, width, whiten
        self._tokens = self._spaces(tokens)
        centred = (tags - tags.mean(dim=0)).cpu()
        gram = centred.T @ centred + torch.eye(centred.shape[1])
        self._regression = torch.linalg.solve(gram, centred.T).T.to(tags.device)  # (B, C)

    def cues(self, tokens: Tensor, tags: Tensor, neighbours: int) -> dict[str, Tensor]:
        """Maps (N, C, h, w) of any range, for tokens (N, h, w, J) and their tags (N, C)."""
        deep, whitened = map(_matches_in_others, self._spaces(tokens), self._tokens)
        cues = {
            "ridge": (deep @ self._regression).mT,
            "rare_ridge": (whitened @ self._regression).mT,
            "novelty": self._novelty(deep, tags, neighbours),
        }
        return {name: maps.unflatten(2, tokens.shape[1:3]) for name, maps in cues.items()}

    def _spaces(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The deepest features' tokens and all depths' whitened ones, each (N, hw, width) of length 1."""
        tokens = tokens.flatten(1, 2)
        dtype = torch.float16 if tokens.is_cuda else torch.float32  # bf16 has too few digits for matches
        return F.normalize(tokens[..., -self._width :].float(), dim=2).to(dtype), self._whiten(tokens).to(
            dtype
        )

    def _novelty(self, matches: Tensor, tags: Tensor, neighbours: int) -> Tensor:
        """Best matches (N, hw, B) -> (N, C, hw), for the tagged classes alone."""
        novelty = matches.new_zeros(*tags.shape, matches.shape[1])
        images = torch.arange(len(tags), device=tags.device)
        for classes in tags.topk(max(1, int(tags.sum(dim=1).max())), dim=1).indices.T:
            negatives = matches.masked_fill(self._tags.T[classes][:, None] > 0, -1)
            novelty[images, classes] = 1 - _highest(negatives, min(neighbours, matches.shape[2])).mean(dim=2)
        return novelty


def _highest(values: Tensor, count: int) -> Tensor:
    """`values.topk(count, dim=2).values`, overwriting them. On a GPU, topk takes several times as long."""
    found = []
    for _ in range(count):
        value, place = values.max(dim=2, keepdim=True)
        values.scatter_(2, place, -math.inf)
        found.append(value)
    return torch.cat(found, dim=2)


def _matches_in_others(tokens: Tensor, bank: Tensor) -> Tensor:
    """(N, hw, B) in float32. An image's match with itself says nothing, and becomes its usual match."""
    matches = best_matches(tokens, bank).float()
    is_itself = matches.mean(dim=1, keepdim=True) > _SAME_IMAGE
    return torch.where(is_itself, matches.mean(dim=2, keepdim=True), matches)
