"""How far an IoU that was measured on some images may lie from the IoU on all images of their kind.

An IoU is a ratio of sums over images, so its variance follows from each image's pull on that ratio. With
one to three images of a class, their own spread says little, and a bootstrap is far too narrow. So the
spread is pooled with that of a few imagined images, which count less as real ones are added.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri

from wsseg.metrics.counts import Counts
from wsseg.metrics.segmentation import class_pixels

ENOUGH_IMAGES = 5  # of a class, for a first estimate that says something

_TAILS = (0.05, 0.95)
_IMAGINED_IMAGES = 2
_IMAGINED_SPREAD = 0.3  # their variance, as a share of that of images which are all right or all wrong


class Estimate(NamedTuple):
    """One class's score, from 0 to 100. The numbers are None where no mask holds the class.

    Attributes:
        iou: Over all the pixels of the images.
        low, high: Its 90% interval: 0 to 100 if only predicted masks hold the class.
        images: How many of the true masks show the class.
        area_error: By how many percent the summed predicted area is larger than the true one.
        median_area_error: By how many percent it is off, either way, on an image that shows the class.
    """

    iou: float | None = None
    low: float | None = None
    high: float | None = None
    images: int = 0
    area_error: float | None = None
    median_area_error: float | None = None

    @property
    def interval(self) -> list[float] | None:
        return None if self.low is None or self.high is None else [self.low, self.high]

    def __str__(self) -> str:
        if not self.images:
            return f"not measured: label {ENOUGH_IMAGES} more"
        images = f"{self.images:,} image{'s' * (self.images > 1)}"
        return f"IoU {self.iou:.0f}, between {self.low:.0f} and {self.high:.0f}, on {images}"


class Difference(NamedTuple):
    """Of two models' IoUs, in points, with its 90% interval. None where no true mask shows the class."""

    difference: float | None = None
    interval: list[float] | None = None


def estimate_iou(confusions: Counts) -> list[Estimate]:
    """Each class's estimate, from one `confusion_matrix` for each of N random images, (N, C + 1, C + 1).

    Example:
        >>> confusions = np.stack([confusion_matrix(truth, mask, len(classes)) for truth, mask in pairs])
        >>> for name, estimate in zip(classes, estimate_iou(confusions)):
        ...     print(f"{name}: {estimate}")
    """
    return estimate_from_pixels(class_pixels(confusions))


def estimate_from_pixels(pixels: Counts) -> list[Estimate]:
    """As `estimate_iou`, from each image's `class_pixels`, (N, C, 3)."""
    return [_estimate(one_class) for one_class in pixels.swapaxes(0, 1)]


def compare_pixels(first: Counts, second: Counts) -> tuple[list[Difference], Difference]:
    """IoU of `first` less that of `second`, two models' `class_pixels` (N, C, 3) on the same images.

    Returns the difference for each class, and their mean. An image that is hard for both cancels out.
    """
    by_class, measured = [Difference()] * first.shape[1], np.flatnonzero(first[..., 1].any(axis=0))
    total, pulls, imagined = 0.0, np.zeros(len(first)), 0.0
    for label in measured:
        ours, theirs = _Ratio.of(first[:, label]), _Ratio.of(second[:, label])
        unions, pull = ours.unions + theirs.unions, ours.pulls - theirs.pulls
        count = _effective_count(unions, first[:, label, 1])
        change = np.average(np.abs(ours.ious - theirs.ious), weights=unions)
        variance = _pooled_variance(pull, count, limit=float(change))
        by_class[label] = _difference(ours.iou - theirs.iou, variance)
        total, pulls = total + ours.iou - theirs.iou, pulls + pull
        imagined += max(variance - float(pull @ pull), 0)
    if not (classes := len(measured)):
        return by_class, Difference()
    return by_class, _difference(total / classes, (float(pulls @ pulls) + imagined) / classes**2)


class _Ratio(NamedTuple):
    """One class's IoU from 0 to 1, and each of the N images' part in it."""

    iou: float
    unions: Counts  # (N,)
    ious: NDArray[np.float64]  # (N,)
    pulls: NDArray[np.float64]  # (N,): by about how much the image raises `iou`

    @classmethod
    def of(cls, pixels: Counts) -> _Ratio:
        overlaps, true, predicted = pixels.T
        unions = true + predicted - overlaps
        iou = float(overlaps.sum() / unions.sum())
        return cls(iou, unions, overlaps / np.maximum(unions, 1), (overlaps - iou * unions) / unions.sum())


def _estimate(pixels: Counts) -> Estimate:
    _, true, predicted = pixels.T
    if not true.any():
        return Estimate(0.0, 0.0, 100.0) if predicted.any() else Estimate()
    ratio = _Ratio.of(pixels)
    iou, count = ratio.iou, _effective_count(ratio.unions, true)
    limit = max(iou * (1 - iou), 0.01)
    # The interval of a proportion, from as many trials as would give this variance. It stays within 0 and 1.
    trials = max(limit / _pooled_variance(ratio.pulls, count, limit), count)
    low, high = betaincinv(iou * trials + 1, (1 - iou) * trials + 1, _TAILS).tolist()
    return Estimate(
        100 * iou,
        100 * min(low, iou),
        100 * max(high, iou),
        images=int(np.count_nonzero(true)),
        area_error=float(100 * (predicted.sum() / true.sum() - 1)),
        median_area_error=float(100 * np.median(np.abs(predicted[true > 0] / true[true > 0] - 1))),
    )


def _effective_count(unions: Counts, true: Counts) -> float:
    """Kish's: one large object among small ones counts as about one. False alarms add none."""
    shares = unions / unions.sum()
    return float(min(1 / (shares @ shares), np.count_nonzero(true)))


def _pooled_variance(pulls: NDArray[np.float64], count: float, limit: float) -> float:
    """Of the ratio. `limit` is the variance that one image would have if it were all right or all wrong."""
    seen, imagined = count**2 * (pulls @ pulls), _IMAGINED_IMAGES * _IMAGINED_SPREAD * limit
    return float((seen + imagined) / (count - 1 + _IMAGINED_IMAGES) / count)


def _difference(difference: float, variance: float) -> Difference:
    ends = np.clip(difference + ndtri(_TAILS) * np.sqrt(variance), -1, 1)
    return Difference(100 * difference, (100 * ends).tolist())
