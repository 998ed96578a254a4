"""Fit each class's rule for `present` on held-out images' tags. No mask is read."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import expit, logit

from wsseg.data import Record
from wsseg.inference.presence import Rule, features

Evidence = NDArray[np.float32]  # (N, C, 3), as `wsseg.inference.presence.EVIDENCE`
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

# A normal prior on the weights of `features`, which holds a rule in shape where there are few images.
_PRIOR_MEAN = np.array([0.5, 0.5, 0.2, 0.0])
_PRIOR_PRECISION = np.array([16.0, 16.0, 16.0, 1.0])
_NEWTON_STEPS = 25

_MIN_IMAGES = 3  # with the tag, and without it
_MIN_Z = 2.33  # of the rank-sum test, which tags that say nothing pass once in a hundred times
_MIN_SHARE_OF_TRAIN = 1 / 3  # a tag that is rarer than this, for its share in training, is mostly blank
_MIN_KEPT = 0.75  # of the tagged images that get a mask with no rule
_FOLDS = 5


def fit_rules(evidence: Evidence, tags: Flags, train_shares: Floats) -> list[Rule]:
    """A rule for each class whose held-out tags (N, C) can teach one, and None for the others.

    `train_shares` (C,) is the share of the training images that have each tag.
    """
    rules: list[Rule] = []
    for label, train_share in enumerate(train_shares):
        own, tagged = evidence[:, label], tags[:, label]
        can_teach = (
            min(tagged.sum(), (~tagged).sum()) >= _MIN_IMAGES
            and tagged.mean() >= _MIN_SHARE_OF_TRAIN * train_share
            and _rank_sum_z(_features(own) @ _PRIOR_MEAN, tagged) >= _MIN_Z
        )
        weights = _fit_rule(own, tagged) if can_teach else None
        rules.append(weights.round(6).tolist() if weights is not None and weights[:-1].any() else None)
    return rules


def log_odds(evidence: Evidence, rules: Sequence[Rule]) -> Floats:
    """(N, C), by which `present` decides. NaN for a class with no rule."""
    weights = np.array([rule or np.full_like(_PRIOR_MEAN, np.nan) for rule in rules])
    return (_features(evidence) * weights).sum(axis=2)


def cross_validate(evidence: Evidence, tags: Flags, rules: Sequence[Rule]) -> Floats:
    """As `log_odds`, but each image's are those of a rule that is fitted on the other folds."""
    odds, shuffled = np.full(tags.shape, np.nan), np.random.default_rng(0).permutation(len(tags))
    for label in (label for label, rule in enumerate(rules) if rule):
        own, tagged = evidence[:, label], tags[:, label]
        by_tag = shuffled[np.argsort(tagged[shuffled], kind="stable")]  # so that the folds share them evenly
        for fold in (by_tag[start::_FOLDS] for start in range(_FOLDS)):
            weights = _fit_rule(np.delete(own, fold, axis=0), np.delete(tagged, fold))
            odds[fold, label] = _features(own[fold]) @ weights
    return odds


def tags_digest(records: Sequence[Record]) -> str:
    """Tells whether a set of images, with their tags, is the one that some rules were fitted on."""
    entries = sorted((record.photo_digest(), record.tags) for record in records)
    return hashlib.sha256(repr(entries).encode()).hexdigest()[:16]


def _features(evidence: Evidence) -> Floats:
    return features(torch.tensor(evidence)).double().numpy()


def _fit_rule(evidence: Evidence, tagged: Flags) -> Floats:
    """One class's weights (4,), from its evidence (N, 3). The last is shifted to put the threshold at 0.

    The threshold is the one with the best expected F1, which is half of that F1. The one with the fewest
    errors would make a rare, hard class vanish.
    """
    inputs = _features(evidence)
    weights = _logistic_regression(inputs, tagged)
    odds = inputs @ weights
    ranked = np.sort(expit(odds))[::-1]
    f1 = 2 * ranked.cumsum() / (np.arange(1, len(ranked) + 1) + ranked.sum())
    threshold = logit(f1.max() / 2)
    if (found := tagged & (evidence[:, 2] > 0)).any():
        threshold = min(threshold, np.quantile(odds[found], 1 - _MIN_KEPT, method="lower") - 1e-3)
    weights[-1] -= threshold
    return weights


def _logistic_regression(inputs: Floats, tagged: Flags) -> Floats:
    """The likeliest weights under the prior. More evidence must never mean less, so none is negative."""
    used = np.ones(len(_PRIOR_MEAN), dtype=bool)
    while True:
        x, mean, precision = inputs[:, used], _PRIOR_MEAN[used], _PRIOR_PRECISION[used]
        weights = np.zeros(len(used))
        for _ in range(_NEWTON_STEPS):
            p = expit(x @ weights[used])
            gradient = x.T @ (p - tagged) + precision * (weights[used] - mean)
            step = np.linalg.solve((x.T * p * (1 - p)) @ x + np.diag(precision), gradient)
            weights[used] -= step
            if np.abs(step).max() < 1e-6:
                break
        if weights[:-1].min() >= 0:
            return weights
        used[weights[:-1].argmin()] = False


def _rank_sum_z(scores: Floats, tagged: Flags) -> float:
    """By how many standard deviations the tagged images outrank the others more often than by chance."""
    others, count = np.sort(scores[~tagged]), int(tagged.sum())
    wins = (others.searchsorted(scores[tagged], "left") + others.searchsorted(scores[tagged], "right")) / 2
    pairs = count * len(others)
    return float((wins.sum() - pairs / 2) / np.sqrt(pairs * (len(scores) + 1) / 12))
