"""Choose the test-time settings under which a model best draws the user's own training masks.

Colour refinement sharpens an outline that follows an edge, and wears away one that is drawn wide of it. Only
masks can say which the user wants.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsseg.data import IGNORED, Record
from wsseg.evaluation.examples import sample_by_class
from wsseg.evaluation.training_set import tag_matrix
from wsseg.inference.predictor import Predictor
from wsseg.metrics.segmentation import confusion_matrix, mean_iou
from wsseg.progress import progress

CHOICES: dict[str, tuple[Any, ...]] = {"refine": (True, False), "threshold": (0.3, 0.4, 0.5)}

_LEAST_MASKS, _MOST_MASKS = 5, 24
_LEAST_DRAWN = 0.5  # of a mask; scribbles say nothing of outlines
_MOST_PIXELS = 2**25  # of all the masks, as each setting sees them again


def choose_outline_settings(
    predictor: Predictor, train: Sequence[Record], keys: Collection[str]
) -> dict[str, Any]:
    """The best values of those `keys` of `CHOICES`. Nothing, if `train` has too few full masks."""
    masks = _full_masks(train, len(predictor.classes)) if keys else []
    if len(masks) < _LEAST_MASKS:
        return {}
    plain = predictor.with_presence(None).with_settings(sharpen=None).with_feature_store()
    records, truths = zip(*masks, strict=True)
    images = list(map(plain.reader.read, records))

    def score(settings: dict[str, Any]) -> float:
        results = plain.with_settings(**settings).segment(images, [record.tags for record in records])
        pairs = zip(truths, results, strict=True)
        confusions = [confusion_matrix(truth, result.mask, len(plain.classes)) for truth, result in pairs]
        return mean_iou(np.sum(confusions, axis=0), background=False)

    # The present values go first, and so win a tie.
    values = (dict.fromkeys([getattr(plain.settings, key), *CHOICES[key]]) for key in keys)
    candidates = [dict(zip(keys, each, strict=True)) for each in itertools.product(*values)]
    return max(progress(candidates, "Fitting outlines to the masks", len(candidates), "settings"), key=score)


def _full_masks(train: Sequence[Record], num_classes: int) -> list[tuple[Record, NDArray[np.uint8]]]:
    masked = [record for record in train if record.tags and record.label_source and record.label_source.mask]
    found, pixels = [], 0
    for index in sample_by_class(tag_matrix(masked, num_classes), _MOST_MASKS):
        labels = masked[index].read_labels()
        assert labels is not None and labels.mask is not None
        if ((mask := labels.mask.numpy()) != IGNORED).mean() >= _LEAST_DRAWN:
            found.append((masked[index], mask))
            pixels += mask.size
        if pixels > _MOST_PIXELS and len(found) >= _LEAST_MASKS:
            break
    return found
