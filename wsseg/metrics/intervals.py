"""How far an IoU that was measured on some images may lie from the IoU on all images of their kind."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from wsseg.metrics.counts import Counts
from wsseg.metrics.segmentation import class_pixels

LEVEL = 0.9
ENOUGH_IMAGES = 5  # of a class, for a first estimate that says something


class Estimate(NamedTuple):
    """One class's score, from 0 to 100. The numbers are None where no mask holds the class.

    Attributes:
        iou: Over all the pixels of the images.
        low, high: Its 90% interval.
        images: How many of the true masks show the class.
        area_error: By how many percent the summed predicted area is larger than the true one.
    """

    iou: float | None = None
    low: float | None = None
    high: float | None = None
    images: int = 0
    area_error: float | None = None

    def __str__(self) -> str:
        if not self.images:
            return f"not measured: label {ENOUGH_IMAGES} more"
        images = f"{self.images:,} image{'s' * (self.images > 1)}"
        return f"IoU {self.iou:.0f}, between {self.low:.0f} and {self.high:.0f}, on {images}"


def estimate_iou(confusions: Counts) -> list[Estimate]:
    """Each class's estimate, from one `confusion_matrix` for each of N random images, (N, C + 1, C + 1).

    Example:
        >>> confusions = np.stack([confusion_matrix(truth, mask, len(classes)) for truth, mask in pairs])
        >>> print(*map("{}: {}".format, classes, estimate_iou(confusions)), sep="\\n")
    """
    return estimate_from_pixels(class_pixels(confusions))


def estimate_from_pixels(pixels: Counts) -> list[Estimate]:
    """As `estimate_iou`, from each image's `class_pixels`, (N, C, 3)."""
    return [_estimate(*counts) for counts in pixels.transpose(1, 2, 0)]


def _estimate(overlap: Counts, true: Counts, predicted: Counts) -> Estimate:
    union = true + predicted - overlap
    if not union.any():
        return Estimate()
    iou, shares = overlap.sum() / union.sum(), union / union.sum()
    count = 3 / (shares**2).sum()
    low, high = betaincinv(iou * count + 0.5, (1 - iou) * count + 0.5, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    area_error = float(100 * (predicted.sum() / true.sum() - 1)) if true.any() else None
    scores = (100 * float(score) for score in (iou, min(low, iou), max(high, iou)))
    return Estimate(*scores, int(np.count_nonzero(true)), area_error)
