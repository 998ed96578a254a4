"""Rank a set's images: those whose masks would teach the most, and those whose tags are probably wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.data import Record
from wsseg.evaluation.survey import Doubts, Sketch, evenly_by_weight
from wsseg.evaluation.training_set import tag_matrix
from wsseg.method.tag_noise import expected_tags
from wsseg.ops import best_matches

_MEMBERS = 512  # of each class, that stand for it and may be chosen
_PLACES = 2048  # of each class, that their masks should stand for


class DoubtfulTag(NamedTuple):
    image: int  # its index
    label: int
    change: Literal["add", "remove"]
    doubt: float  # the probability that the change is right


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
    sketches: Sequence[Sketch], labelled: Sequence[bool], count: int
) -> list[tuple[int, float]]:
    """The indices of up to `count` images that are not `labelled`, each with what it adds to those before it.

    This is greedy facility location on each class's doubtful places: an image gains by the places of other
    images that it matches better than any labelled one does. So it favours the typical over outliers, and
    never takes two of a kind.
    """
    is_labelled = torch.tensor(labelled)
    means = [one.pooled.chunk(3)[0] for one in sketches[:: 1 + len(sketches) // _PLACES]]
    centre = torch.stack(means).float().mean(dim=0)
    members: dict[int, list[int]] = {}
    for index, sketch in enumerate(sketches):
        for label in sketch.doubts:
            members.setdefault(label, []).append(index)
    teaches, covered, gains = {}, {}, dict[int, Tensor]()
    for label, own in members.items():
        teaches[label] = _matches([sketches[index].doubts[label] for index in own], centre)
        covered[label] = (teaches[label] * is_labelled[own, None]).amax(dim=0)

    chosen, open_to_choice = [], ~is_labelled
    for _ in range(min(count, int(open_to_choice.sum()))):
        for label in members.keys() - gains.keys():
            gains[label] = torch.zeros(len(sketches))
            gains[label][members[label]] = (teaches[label] - covered[label]).clamp(min=0).mean(dim=1)
        total = sum((gains[label] for label in members), torch.zeros(len(sketches)))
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


def doubtful_tags(
    records: Sequence[Record],
    sketches: Sequence[Sketch],
    num_classes: int,
    device: torch.device | None = None,
) -> list[DoubtfulTag]:
    """The most doubtful tag of each of at least two images, the most doubtful image first."""
    tags = torch.from_numpy(tag_matrix(records, num_classes))
    expected = expected_tags(torch.stack([sketch.pooled for sketch in sketches]), tags, device)
    logits, suspects = torch.where(tags, -expected, expected).max(dim=1)
    labels, doubts = suspects.tolist(), logits.sigmoid().tolist()
    return [
        DoubtfulTag(
            image, labels[image], "remove" if labels[image] in records[image].tags else "add", doubts[image]
        )
        for image in logits.argsort(descending=True, stable=True).tolist()
    ]
