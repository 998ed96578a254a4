"""From the network's batches to masks on the host, in an order that lets a GPU work without a pause."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.inference.batches import Seen
from wsseg.inference.masks import label_pixels
from wsseg.inference.old_workers import in_order
from wsseg.inference.pipeline import Pipeline
from wsseg.inference.transfers import Download
from wsseg.inference.views import Shape, resize_photos, shape_of

_DOWNLOADS_AHEAD = 64
_ROUNDING = 1e-4  # by which upsampling may lift a probability
_ABSENT = -1e4  # a logit whose probability is 0


class Finished(NamedTuple):
    """One image's result as arrays, without its maps. Its specks are not yet absorbed."""

    number: int  # the image's place in the stream
    mask: NDArray[np.uint8]  # (H, W)
    confidence: NDArray[np.uint8]  # (H, W)
    tags: NDArray[np.float32]  # (C,)


def finish_batches(
    pipeline: Pipeline, batches: Iterable[Seen], own_shape: Callable[[int], Shape]
) -> Iterator[Finished]:
    """Only the classes that can reach an image's mask are upsampled. `own_shape` takes its number."""
    settings = pipeline.settings

    def summary(batch: Seen) -> tuple[Download[tuple[Seen, Tensor]], int]:
        """The tags, and which classes' logits are high enough anywhere, (N, C)."""
        peaks = pipeline.average([scale.amax(dim=(3, 4), keepdim=True) for scale in batch.logits], (1, 1))
        contend = pipeline.filter(peaks, batch.tags).flatten(1) > max(settings.cutoff - _ROUNDING, 0)
        return Download((batch, contend), torch.stack([batch.tags, contend])), 0

    def downloads() -> Iterator[tuple[Download[list[tuple[int, NDArray[np.float32]]]], int]]:
        for (batch, contend), summed_up in in_order(map(summary, batches), 1):  # the next is queued meanwhile
            probabilities, contending = summed_up.numpy().copy()
            most = int(contending.sum(axis=1).max())
            classes, logits = _chosen(batch.logits, contend, max(1, most))
            row = 0
            for seen in batch._replace(logits=logits).parts():
                [photos] = seen.stacks
                maps = pipeline.average(seen.logits, shape_of(photos))
                if settings.refines and most:
                    maps = pipeline.refine(maps, resize_photos(photos, shape_of(maps), maps.device))
                # JPEGs that were reduced to one shape may have had several.
                for shape, alike in itertools.groupby(seen.numbers, own_shape):
                    numbers = list(alike)
                    rows = slice(row, row := row + len(numbers))
                    labelled = label_pixels(maps[: len(numbers)], shape, settings.cutoff, classes[rows])
                    notes, maps = list(zip(numbers, probabilities[rows], strict=True)), maps[len(numbers) :]
                    yield Download(notes, labelled), len(notes) * math.prod(shape)

    for notes, labelled in in_order(downloads(), _DOWNLOADS_AHEAD):
        for (number, tags), (mask, confidence) in zip(notes, labelled.numpy(), strict=True):
            yield Finished(number, mask, confidence, tags)


def _chosen(logits: list[Tensor], contend: Tensor, count: int) -> tuple[Tensor, list[Tensor]]:
    """`count` classes (N, K) of each image, those that contend first, and their logits (N, flips, K, h, w).

    The others get maps of zeros, which cost nothing to refine.
    """
    is_idle, classes = (each[:, :count] for each in (~contend).byte().sort(dim=1, stable=True))
    places, is_idle = classes[:, None, :, None, None], is_idle[:, None, :, None, None] > 0
    return classes, [scale.take_along_dim(places, 2).masked_fill_(is_idle, _ABSENT) for scale in logits]
