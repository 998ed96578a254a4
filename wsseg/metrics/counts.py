"""Arithmetic that the scores share. NaN stands for a score that the data does not define."""

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]


def percent(part: NDArray[np.number], whole: NDArray[np.number]) -> NDArray[np.float64]:
    return np.divide(100.0 * part, whole, out=np.full(np.shape(part), np.nan), where=whole > 0)


def mean_of_defined(scores: NDArray[np.float64]) -> float:
    defined = scores[~np.isnan(scores)]
    return float(defined.mean()) if len(defined) else np.nan


def average_precision(histogram: Counts) -> float:
    """Area under the uninterpolated precision-recall curve.

    `histogram` (2, bins) counts the negatives, then the positives, by rising score. A bin's members tie.
    """
    negatives, positives = histogram[:, ::-1]
    if not positives.any():
        return np.nan
    found, mistaken = positives.cumsum(), negatives.cumsum()
    precision = found / np.maximum(found + mistaken, 1)
    return float(100 * (precision * positives).sum() / found[-1])
