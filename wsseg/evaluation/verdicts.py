"""Each class's verdict, from its measured IoU, and the facts about its training tags that work against it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from wsseg.metrics.intervals import ENOUGH_IMAGES, Estimate

TARGET_IOU = 50.0
NOT_MEASURED = "not measured"

_MIN_IMAGES = 10
_NEARLY_ALL = 0.98
_MOSTLY = 0.9
_ENOUGH_LABELLED = 3  # images, whose labels then tell apart what the tags cannot

# For each fact: its reason, to be filled in from `TagFacts`, and its cure.
_FACTS = {
    "few_images": ("only {images} training images have its tag", "Tag more images that show it."),
    "everywhere": (
        "its tag is on {tag_share:.0%} of the training images",
        "Add similar images that lack it, or label a few masks.",
    ),
    "never_alone": (
        "{companion_share:.0%} of its training images also have the tag {companion!r}",
        "Add images that show one of the two without the other, or label a few masks.",
    ),
}
_CURES = {
    NOT_MEASURED: f"Label {ENOUGH_IMAGES} held-out images for each class",
    "uncertain": "Label more held-out images, to narrow the interval",
    "doubtful": "Correct the masks of about ten training images, and train again",
}


@dataclass(frozen=True)
class TagFacts:
    """Of one class in the training images. Shares run from 0 to 1. A checkpoint of format 1 gives None."""

    images: int | None = None  # that have the tag
    tag_share: float | None = None  # the same, as a share of all images
    labelled: int | None = None  # those that also have a mask, boxes or points
    companion: str | None = None  # the class that it most often comes with
    companion_share: float | None = None  # of its images, those with the companion
    mutual_share: float | None = None  # of the companion's images, those with this class

    @classmethod
    def of(cls, label: int, classes: Sequence[str], training_set: Mapping[str, Tensor] | None) -> TagFacts:
        if training_set is None:
            return cls()
        pairs = training_set["tag_pairs"].numpy()
        images = int(pairs[label, label])
        alone = images, images / max(1, len(training_set["digests"])), int(training_set["labelled"][label])
        others = [other for other in np.flatnonzero(pairs[label]).tolist() if other != label]
        if not others:
            return cls(*alone)
        companion = max(others, key=lambda other: (pairs[label, other], -pairs[other, other]))
        both = int(pairs[label, companion])
        return cls(*alone, classes[companion], both / images, both / max(1, int(pairs[companion, companion])))

    def failed(self, background: bool) -> list[str]:
        """The keys of `_FACTS` that hold."""
        from_tags_alone = (self.labelled or 0) < _ENOUGH_LABELLED
        # With no background, the companion claims its own pixels, if it is ever seen apart.
        has_no_rival = background or (self.mutual_share or 0) > _MOSTLY
        holds = {
            "few_images": self.images is not None and self.images < _MIN_IMAGES,
            "everywhere": from_tags_alone and (self.tag_share or 0) > _NEARLY_ALL,
            "never_alone": from_tags_alone and has_no_rival and (self.companion_share or 0) > _NEARLY_ALL,
        }
        return [name for name in _FACTS if holds[name]]


def verdict_of(estimate: Estimate, target_iou: float) -> str:
    """Where the interval lies: `ok` above the target, `doubtful` below it, and `uncertain` across it."""
    if not estimate.images or estimate.low is None or estimate.high is None:
        return NOT_MEASURED
    return "ok" if estimate.low >= target_iou else "doubtful" if estimate.high < target_iou else "uncertain"


def judge(
    estimate: Estimate, facts: TagFacts, target_iou: float, background: bool, command: str
) -> dict[str, Any]:
    """One class's entry in `trust`. `command` opens the labelling page."""
    verdict = verdict_of(estimate, target_iou)
    failed = [] if verdict == "ok" else facts.failed(background)  # a good score outweighs them
    is_likely_poor = estimate.images and (estimate.iou or 0) < target_iou
    cures = [] if verdict == "ok" else [f"{_CURES['doubtful' if is_likely_poor else verdict]}: {command}"]
    return {
        "verdict": verdict,
        "failed": failed,
        "reasons": [_FACTS[name][0].format(**asdict(facts)) for name in failed],
        "cures": cures + [_FACTS[name][1] for name in failed],
        "evidence": asdict(facts),
    }
