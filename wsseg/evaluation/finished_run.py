"""The end of a training run: calibrate `present` on val's tags, and score the model on val."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsseg.data import Record
from wsseg.evaluation.calibration import fit_rules, log_odds, tags_digest
from wsseg.evaluation.decisions import count_errors
from wsseg.evaluation.examples import sample_by_class
from wsseg.evaluation.localizing import Localization
from wsseg.evaluation.scores import Scores
from wsseg.evaluation.scoring import add_decisions, count_images, evaluate, examples_of, predict, scores_of
from wsseg.evaluation.tally import ImageCounts, Tally
from wsseg.evaluation.training_set import describe_training_set, tag_matrix, trained_on
from wsseg.inference.predictor import Predictor
from wsseg.metrics.segmentation import mean_iou

_SHOWN_WITHOUT_VAL = 12


def calibrate_and_score(
    predictor: Predictor, train: Sequence[Record], val: Sequence[Record]
) -> tuple[dict[str, Any] | None, Scores]:
    """The checkpoint's entry `presence`, and the scores of the model with it. Every rank must call this.

    Rules that `predictor` has are left aside, so a second call gives the same. `val` may be empty.
    """
    plain, classes = predictor.with_presence(None).with_feature_store(), predictor.classes
    if not val:
        presence, scores = None, _without_val(plain, train)
    elif plain.settings.min_tag_probability is not None:  # the user's own rule
        presence, scores = None, evaluate(plain, val)
    else:
        presence, scores = _calibrated(plain, val, tag_matrix(train, len(classes)).mean(axis=0))
    scores.training_set = describe_training_set(train, len(classes))
    scores.trained_on = trained_on(val, scores.training_set)
    return presence, scores


def _calibrated(
    plain: Predictor, val: Sequence[Record], train_shares: NDArray[np.float64]
) -> tuple[dict[str, Any], Scores]:
    """One pass with no rule gives the evidence. Only the masks that a rule changes are then made again."""
    classes, settings, totals = plain.classes, plain.settings, Localization(len(plain.classes))

    def counted(
        model: Predictor, which: NDArray[np.bool_], task: str, **limits: Any
    ) -> dict[int, ImageCounts]:
        source = functools.partial(predict, model, val, **limits)
        return count_images(source, np.flatnonzero(which).tolist(), totals, task)

    def tally_of(counts: dict[int, ImageCounts]) -> Tally:
        return Tally(val, list(counts.values()), len(classes), settings.background)

    counts = counted(plain, np.ones(len(val), dtype=bool), "Scoring val")
    before = tally_of(counts)
    assert before.evidence is not None and before.present is not None
    rules = fit_rules(before.evidence, before.tags, train_shares)
    presence = {"rules": rules, "fitted_on": tags_digest(val)}
    model = plain.with_presence(presence)

    odds = log_odds(before.evidence, rules) + np.log(settings.miss_cost)
    # These settings let a class change the mask without ending up in it.
    contends = (
        before.evidence[..., 1] > settings.cutoff
        if settings.min_region or settings.sharpen
        else before.present
    )
    counts = {index: one._replace(present=one.present | (odds[index] >= 0)) for index, one in counts.items()}
    counts |= counted(model, (contends & (odds < 0)).any(axis=1), "Applying the rule for present")
    scores = scores_of(tally_of(counts), totals, functools.partial(predict, model, val), val, classes, "val")
    scores.protocol["inference"] = settings.as_dict()
    add_decisions(scores, model, val)

    assert scores.decisions is not None
    allowed = scores.decisions.allowed()
    differs = before.has_mask & (contends & (allowed == (odds < 0))).any(axis=1)
    limits = [np.flatnonzero(row).tolist() for row in allowed]
    cross_fitted = tally_of(counts | counted(plain, differs, "Cross-validating", limits=limits))
    misses, false_alarms = count_errors(before.present, before.tags).T.tolist()
    scores.calibration = {
        "foreground_miou_cross_validated": _foreground_miou(cross_fitted),
        "foreground_miou_without_rule": _foreground_miou(before),
        "misses_without_rule": dict(zip(classes, misses, strict=True)),
        "false_alarms_without_rule": dict(zip(classes, false_alarms, strict=True)),
    }
    return presence, scores


def _without_val(predictor: Predictor, train: Sequence[Record]) -> Scores:
    """No score, but pictures of training images."""
    classes, settings = predictor.classes, predictor.settings
    source = functools.partial(predict, predictor, train)
    tally = Tally([], [], len(classes), settings.background)
    scores = scores_of(tally, Localization(len(classes)), source, [], classes, "val")
    scores.protocol["inference"] = settings.as_dict()
    shown = sample_by_class(tag_matrix(train, len(classes)), _SHOWN_WITHOUT_VAL)
    scores.examples = examples_of(source, dict.fromkeys(shown, "sample"))
    return scores


def _foreground_miou(tally: Tally) -> float | None:
    return mean_iou(tally.confusion, background=False) if tally.has_objects else None
