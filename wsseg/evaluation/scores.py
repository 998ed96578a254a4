"""The outcome of an evaluation, and its form in metrics.json."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from wsseg.checkpoint import without_absolute_paths
from wsseg.data import some_of
from wsseg.evaluation.decisions import Decisions
from wsseg.evaluation.examples import Example
from wsseg.evaluation.localizing import Localization
from wsseg.evaluation.summary import summarise
from wsseg.evaluation.tally import Tally
from wsseg.evaluation.verdicts import TARGET_IOU, TagFacts, judge
from wsseg.metrics.counts import Counts, mean_of_defined
from wsseg.metrics.intervals import estimate_from_pixels
from wsseg.metrics.segmentation import iou_per_class
from wsseg.metrics.tags import count_tags, empty_tag_histogram, tag_average_precision

_PATH = re.compile(r"(?<![\w.])(/|[A-Z]:\\)\S+")  # an absolute one, in a sentence


class Stage(NamedTuple):
    """The pseudo-labels as one part of the method leaves them."""

    name: str
    confusion: Counts  # (C + 1, C + 1)

    def as_dict(self, classes: Sequence[str]) -> dict[str, Any]:
        iou = iou_per_class(self.confusion * self.confusion[1:].any())[1:]
        mean = _named(["foreground_miou"], [mean_of_defined(iou)])
        return {"name": self.name, **mean, "iou": _named(classes, iou)}


@dataclass(eq=False)
class Scores:
    """All that is known of one model, or one folder of masks, on one split. Only rank 0 has `examples`."""

    classes: tuple[str, ...]
    tally: Tally
    localization: Localization
    protocol: dict[str, Any]
    examples: list[Example] = field(default_factory=list)
    decisions: Decisions | None = None
    training_set: Mapping[str, Tensor] | None = None  # from `describe_training_set`
    trained_on: NDArray[np.bool_] | None = None  # (N,), if that is known
    target_iou: float | None = TARGET_IOU  # None: give no verdicts
    baseline: dict[str, Any] | None = None  # from `compare`
    calibration: dict[str, Any] | None = None  # what fitting the rules changed, at the end of a run
    stages: list[Stage] | None = None
    notes: list[str] = field(default_factory=list)  # warnings that the counts do not show

    def as_dict(self) -> dict[str, Any]:
        """The content of metrics.json. A score that was not asked for, or that the data lacks, is None."""
        tally, classes = self.tally, self.classes
        iou = iou_per_class(tally.confusion * tally.has_objects)
        if not self.tally.background:
            iou[0] = np.nan
        pixels = tally.pixels[tally.has_mask] * tally.has_objects
        estimates = dict(zip(classes, estimate_from_pixels(pixels), strict=True))
        tag_ap = self._tag_average_precision()
        means = {"miou": iou, "foreground_miou": iou[1:], "tag_map": tag_ap}
        totals = {key: mean_of_defined(scores) for key, scores in means.items()} | self.localization.scores()
        regions = np.median(tally.regions, axis=0) if len(tally.regions) else (np.nan, np.nan)
        return {
            **_named(totals, totals.values()),
            "warnings": self.warnings(),
            "iou": _named(("background", *classes), iou),
            "iou_interval": {name: one.interval for name, one in estimates.items()},
            "iou_images": {name: one.images for name, one in estimates.items()},
            "area_error": {name: one.area_error for name, one in estimates.items()},
            "median_area_error": {name: one.median_area_error for name, one in estimates.items()},
            "median_regions": _named(("predicted", "true"), regions),
            "tag_ap": _named(classes, tag_ap),
            "corloc_true_tags_per_class": _named(classes, self.localization.corloc),
            "decisions": self.decisions and self.decisions.as_dict(),
            "calibration": self.calibration,
            "stages": self.stages and [stage.as_dict(classes) for stage in self.stages],
            "trust": self.verdicts(),
            "baseline": without_absolute_paths(self.baseline),
            "protocol": {
                **without_absolute_paths(self.protocol),
                "photos": len(tally),
                "photos_with_masks": int(tally.has_mask.sum()),
                "photos_trained_on": None if self.trained_on is None else int(self.trained_on.sum()),
                "background": self.tally.background,
                "target_iou": self.target_iou,
            },
            "confusion": tally.confusion.tolist() if tally.has_mask.any() else None,
        }

    def summary(self, run: str | None = None) -> str:
        """For the terminal. The commands in it name `run`, which may be an absolute path."""
        return summarise(self.as_dict() | {"trust": self.verdicts(run)})

    def figures(self) -> dict[str, float]:
        """For loggers, such as "val/miou" and "val/iou_low/crack". What is not measured is left out."""
        metrics = self.as_dict()
        figures = {key: metrics[key] for key in ("miou", "foreground_miou", "tag_map")}
        for key in ("iou", "area_error"):
            figures |= {f"{key}/{name}": value for name, value in metrics[key].items()}
        for name, interval in metrics["iou_interval"].items():
            figures[f"iou_low/{name}"], figures[f"iou_high/{name}"] = interval or (None, None)
        for name, decision in (metrics["decisions"] or {}).items():
            figures |= {f"{key}/{name}": decision[key] for key in ("misses", "false_alarms")}
        return {
            f"{self.protocol['split']}/{key}": value for key, value in figures.items() if value is not None
        }

    def verdicts(self, run: str | None = None) -> dict[str, dict[str, Any]] | None:
        """By class, from the masks of images that the model did not train on. The cures name `run`."""
        held_out = self.tally.has_mask if self.trained_on is None else self.tally.has_mask & ~self.trained_on
        if self.target_iou is None or (self.tally.has_mask.any() and not held_out.any()):
            return None
        run = run or without_absolute_paths(self.protocol.get("ckpt"))
        command = f"wsseg-label {shlex.quote(f'ckpt={run}') if run else 'ckpt=<run>'}"
        verdicts = {}
        for label, estimate in enumerate(estimate_from_pixels(self.tally.pixels[held_out])):
            facts = TagFacts.of(label, self.classes, self.training_set)
            verdicts[self.classes[label]] = judge(
                estimate, facts, self.target_iou, self.tally.background, command
            )
        return verdicts

    def warnings(self) -> list[str]:
        """Why a score is missing, or means less than it seems to."""
        tally, confusion, found = self.tally, self.tally.confusion, []
        if fault := self._fault_of_true_masks():
            found.append(fault)
        if tally.has_objects and not confusion[:, 1:].any():
            found.append("Every predicted mask is empty: mIoU comes from the background alone.")
        if tally.has_objects and not self.tally.background and confusion[0].any():
            found.append(
                f"There is no background, but {confusion[0].sum() / confusion.sum():.1%} of the true pixels "
                "are 0. They count against the class predicted there: mark them 255 to leave them out."
            )
        if self.trained_on is not None and self.trained_on.any():
            found.append(
                f"The model trained on {self.trained_on.sum():,} of these {len(tally):,} images, "
                "so the scores do not say how it does on new ones."
            )
        return found + [_PATH.sub(lambda path: without_absolute_paths(path[0]), note) for note in self.notes]

    def _fault_of_true_masks(self) -> str | None:
        tally = self.tally
        tagged = tally.tags & tally.has_mask[:, None]
        never_shown = tagged.any(axis=0) & ~(tagged & tally.shown).any(axis=0)
        lacking = [self.classes[label] for label in np.flatnonzero(never_shown)]
        cause = "A class's pixels must hold its number, counted from 1."
        if tally.has_ignored.any():
            cause = "Pixels of 255 are ignored, and a class's pixels must hold its number, counted from 1."
        if tally.has_mask.any() and not tally.has_objects:
            cure = cause if lacking or tally.has_ignored.any() else "Score images that show a class."
            return f"The true masks hold no object that can be scored, so there is no mIoU. {cure}"
        if lacking:
            return f"No true mask shows {some_of(lacking)} on an image with that tag. {cause}"
        if ignored := (tally.has_ignored & tagged.any(axis=1) & ~tally.shown.any(axis=1)).sum():
            return (
                f"All the objects of {ignored:,} tagged images are 255, and are left out of the scores. "
                "White is a class only on an image with one tag: give the others masks of class numbers."
            )
        return None

    def _tag_average_precision(self) -> NDArray[np.float64]:
        histogram = empty_tag_histogram(len(self.classes))
        if self.tally.evidence is not None:
            count_tags(histogram, self.tally.evidence[..., 0], self.tally.tags)
        return tag_average_precision(histogram)


def _named(names: Iterable[str], scores: Iterable[float]) -> dict[str, float | None]:
    return {
        name: None if math.isnan(score) else float(score) for name, score in zip(names, scores, strict=True)
    }
