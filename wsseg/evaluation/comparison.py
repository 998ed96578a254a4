"""Two models on the same images."""

from __future__ import annotations

from typing import Any

from wsseg.evaluation.scores import Scores
from wsseg.metrics.intervals import compare_pixels


def compare(scores: Scores, baseline: Scores) -> dict[str, Any]:
    """The entry `baseline` of metrics.json: by how much `scores` are higher, on the classes of both."""
    if scores.tally.names != baseline.tally.names:
        raise ValueError(
            "The baseline was scored on other images. To compare it with a folder, give a mask for each."
        )
    names = [name for name in scores.classes if name in baseline.classes]
    ours, theirs = (
        each.tally.pixels[scores.tally.has_mask][:, [each.classes.index(name) for name in names]]
        for each in (scores, baseline)
    )
    by_class, mean = compare_pixels(ours, theirs)
    own = baseline.as_dict()
    return {
        **{key: own["protocol"][key] for key in ("ckpt", "inference", "photos_trained_on")},
        **{key: own[key] for key in ("miou", "foreground_miou", "tag_map", "iou", "decisions")},
        "foreground_miou_difference": mean.difference,
        "foreground_miou_difference_interval": mean.interval,
        "iou_difference": {name: one.difference for name, one in zip(names, by_class, strict=True)},
        "iou_difference_interval": {name: one.interval for name, one in zip(names, by_class, strict=True)},
    }
