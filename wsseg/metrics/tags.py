"""Scores of the tag probabilities, which need no masks."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from wsseg.metrics.counts import Counts, average_precision

# Bins are even in the logit, as trained probabilities crowd at 0 and 1. Each is 0.005 wide.
_BINS = 2**13
_MAX_LOGIT = 20.0


def empty_tag_histogram(num_classes: int) -> Counts:
    """(C, 2, bins): for each class, the images without and with the tag, by rising probability."""
    return np.zeros((num_classes, 2, _BINS), dtype=np.int64)


def count_tags(histogram: Counts, probabilities: NDArray[np.floating], tags: NDArray[np.bool_]) -> None:
    """Add the probabilities and true tags of one image (C,), or of several (N, C), to `histogram`."""
    position = (logit(probabilities.astype(np.float64)) / _MAX_LOGIT + 1) * (_BINS / 2)
    bins = position.clip(0, _BINS - 1).astype(np.intp)
    np.add.at(histogram, (np.arange(len(histogram)), tags.astype(np.intp), bins), 1)


def tag_average_precision(histogram: Counts) -> NDArray[np.float64]:
    """(C,); NaN for a class that no image shows."""
    return np.array([average_precision(row) for row in histogram])


def tag_confusions(present: NDArray[np.bool_], tags: NDArray[np.bool_]) -> Counts:
    """(C, C) from answers and true tags (N, C): the images that miss a row's class, and give a column's."""
    missed, wrong = tags & ~present, present & ~tags
    return (missed.T.astype(np.float64) @ wrong).astype(np.int64)
