"""A few images with their masks, at a size fit for looking at."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from wsseg.evaluation.tally import ImageResult, Tally
from wsseg.inference.overlay import draw_overlay

SIDE = 320
GROUPS = ("worst", "sample", "best")

_PER_GROUP = 6
_MOST_SAMPLES = 24


@dataclass(frozen=True, eq=False)
class Example:
    index: int  # in the split
    name: str
    group: str  # one of `GROUPS`
    image: NDArray[np.uint8]  # (h, w, 3)
    prediction: NDArray[np.uint8]  # (h, w)
    truth: NDArray[np.uint8] | None  # (h, w)
    tags: tuple[int, ...]

    @classmethod
    def of(cls, result: ImageResult, group: str) -> Example:
        assert result.mask is not None
        record, truth = result.record, result.read_truth()
        return cls(
            result.index,
            record.name,
            group,
            image=reduced_image(record.read_photo()),
            prediction=reduced_mask(result.mask),
            truth=None if truth is None else reduced_mask(truth),
            tags=record.tags,
        )


def choose_examples(tally: Tally) -> dict[int, str]:
    """Image index -> group. Images rank by their own mIoU or, with no masks, by their worst tag's error."""
    if tally.has_mask.any():
        quality, finds_some = tally.miou, tally.pixels[..., 0].sum(axis=1) > 0
    elif tally.evidence is not None and tally.present is not None:
        errors = np.abs(tally.evidence[..., 0] - tally.tags).max(axis=1)
        quality = -errors - (tally.present != tally.tags).any(axis=1)
        finds_some = np.zeros(len(tally), dtype=bool)  # agreeing with its tags does not make a mask good
    else:
        return {}
    ranked = [index for index in np.argsort(quality, kind="stable").tolist() if not np.isnan(quality[index])]
    worst = ranked[: min(_PER_GROUP, (len(ranked) + 1) // 2)]
    others = ranked[len(worst) :]
    best = [index for index in reversed(others) if finds_some[index]][:_PER_GROUP]
    others = sorted(set(others) - set(best))
    sample = [others[at] for at in sample_by_class(tally.tags[others], _PER_GROUP * (1 if best else 2))]
    return dict.fromkeys(worst, "worst") | dict.fromkeys(sample, "sample") | dict.fromkeys(best, "best")


def sample_by_class(tags: NDArray[np.bool_], count: int) -> list[int]:
    """Seeded rows of `tags` (N, C), each class in turn: `count` of them, or more so as to show each class."""
    order = np.random.default_rng(0).permutation(len(tags))
    by_class = [order[column[order]][:_MOST_SAMPLES].tolist() for column in tags.T if column.any()]
    by_turns = (index for turn in itertools.zip_longest(*by_class) for index in turn if index is not None)
    chosen = dict.fromkeys([*by_turns, *order[:count].tolist()])
    return list(chosen)[: max(count, min(len(by_class), _MOST_SAMPLES))]


def overlay(image: NDArray[np.uint8], mask: NDArray[np.uint8], classes: Sequence[str]) -> Image.Image:
    """Of an image (h, w, 3) and its mask (h, w)."""
    return draw_overlay(torch.from_numpy(image).permute(2, 0, 1), mask, classes)


def reduced_image(image: Tensor) -> NDArray[np.uint8]:
    """uint8 (3, H, W) -> (h, w, 3), with a long side of `SIDE`."""
    return _resized(image.permute(1, 2, 0).cpu().numpy(), Image.Resampling.BILINEAR)


def reduced_mask(mask: NDArray[np.uint8]) -> NDArray[np.uint8]:
    small = _resized(mask, Image.Resampling.NEAREST)
    if not small.any():  # a speck must not vanish between the pixels that are kept
        (rows, columns), (height, width) = mask.nonzero(), small.shape
        small[rows * height // mask.shape[0], columns * width // mask.shape[1]] = mask[rows, columns]
    return small


def _resized(pixels: NDArray[np.uint8], resampling: Image.Resampling) -> NDArray[np.uint8]:
    height, width = (max(1, round(side * SIDE / max(pixels.shape[:2]))) for side in pixels.shape[:2])
    return np.array(Image.fromarray(pixels).resize((width, height), resampling))
