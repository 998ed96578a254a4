"""Rank a set's images: those whose masks would teach the most, and those whose tags are probably wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.data import Record
from wsseg.evaluation.survey import Doubts, Sketch, evenly_by_weight
from wsseg.ops import best_matches

_MEMBERS = 512  # of each class, that stand for it and may be chosen
_PLACES = 2048  # of each class, that their masks should stand for
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # of the ridge, for features of unit length
_ROWS_AT_ONCE = 8192


def candidates(records: Sequence[Record], count: int) -> dict[int, list[int]]:
    """Record index -> the classes that it stands for. A large class has a sample stand for it."""
    found: dict[int, list[int]] = {}
    taken: Counter[tuple[int, bool]] = Counter()
    for index in torch.randperm(len(records), generator=torch.Generator().manual_seed(0)).tolist():
        for label in records[index].tags:
            taken[group := (label, records[index].has_labels)] += 1
            if taken[group] <= max(_MEMBERS, count):
                found.setdefault(index, []).append(label)
    return found


def images_to_label(
    records: Sequence[Record], sketches: Sequence[Sketch], count: int
) -> list[tuple[int, float]]:
    """Up to `count` unlabelled records' indices, each with what it adds to the labels before it.

    This is greedy facility location on each class's doubtful places: an image gains by the places of other
    images that it matches better than any labelled one does. So it favours the typical over outliers, and
    never takes two of a kind.
    """
    labelled = torch.tensor([record.has_labels for record in records])
    means = [one.pooled.chunk(3)[0] for one in sketches[:: 1 + len(sketches) // _PLACES]]
    centre = torch.stack(means).float().mean(dim=0)
    members: dict[int, list[int]] = {}
    for index, sketch in enumerate(sketches):
        for label in sketch.doubts:
            members.setdefault(label, []).append(index)
    teaches, covered, gains = {}, {}, dict[int, Tensor]()
    for label, own in members.items():
        teaches[label] = _matches([sketches[index].doubts[label] for index in own], centre)
        covered[label] = (teaches[label] * labelled[own, None]).amax(dim=0)

    chosen, open_to_choice = [], ~labelled
    for _ in range(min(count, int(open_to_choice.sum()))):
        for label in members.keys() - gains.keys():
            gains[label] = torch.zeros(len(records))
            gains[label][members[label]] = (teaches[label] - covered[label]).clamp(min=0).mean(dim=1)
        total = sum((gains[label] for label in members), torch.zeros(len(records)))
        index = int(total.masked_fill(~open_to_choice, -1).argmax())
        chosen.append((index, float(total[index])))
        open_to_choice[index] = False
        for label in sketches[index].doubts:
            covered[label] = covered[label].maximum(teaches[label][members[label].index(index)])
            del gains[label]
    return chosen


def _matches(doubts: Sequence[Doubts], centre: Tensor) -> Tensor:
    """(M, places): how well each of M images' masks would stand for places drawn from all of them."""
    features = F.normalize(torch.stack([one.features for one in doubts]) - centre, dim=2)  # (M, K, D)
    amounts = torch.tensor([one.amount for one in doubts]).repeat_interleave(features.shape[1])
    places = evenly_by_weight(amounts, _PLACES)
    matches = best_matches(features.flatten(0, 1)[places], features).T.clamp(min=0)
    # An outlier must not gain by matching itself.
    is_own = torch.arange(len(doubts))[:, None] == places // features.shape[1]
    matches = torch.where(is_own, matches.mean(dim=0), matches)
    return 2 + matches  # Only a class's first mask wins the constant, so every class comes before any twice.


def expected_tags(sketches: Sequence[Sketch], tags: Tensor, device: torch.device) -> Tensor:
    """(N, C): the logit of each tag, as the other images' tags (N, C) predict it from pooled features."""
    fits = [_calibrated(scores, tags.float()) for scores in _left_out_scores(sketches, tags, device)]
    return min(fits, key=lambda logits: float(F.binary_cross_entropy_with_logits(logits, tags.float())))


def _calibrated(scores: Tensor, tags: Tensor) -> Tensor:
    """Platt scaling. A ridge shrinks rare tags towards 0, so that a missing one would never stand out."""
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


def _left_out_scores(sketches: Sequence[Sketch], tags: Tensor, device: torch.device) -> Tensor:
    """(penalties, N, C): ridge regressions on the tags, each image left out in turn, in closed form."""
    pooled = torch.stack([sketch.pooled for sketch in sketches])
    sample = pooled[:: 1 + len(pooled) // _ROWS_AT_ONCE].to(device, torch.float64)
    mean, deviation = sample.mean(dim=0), sample.std(dim=0, correction=0) + 1e-6
    centre = F.normalize((sample - mean) / deviation, dim=1).mean(dim=0)

    def features(rows: Tensor) -> Tensor:
        return F.normalize((rows.to(device, torch.float64) - mean) / deviation, dim=1) - centre

    chunks, share = pooled.split(_ROWS_AT_ONCE), tags.to(device, torch.float64).mean(dim=0)
    targets = (tags.to(device, torch.float64) - share).split(_ROWS_AT_ONCE)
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
    return tags.float() - torch.cat(errors, dim=1)
