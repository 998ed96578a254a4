"""Scores of a validation loop, from counts that add up over batches and ranks."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DistributedSampler

from wsseg.inference.predictor import Prediction, Predictor
from wsseg.metrics.counts import mean_of_defined
from wsseg.metrics.segmentation import confusion_matrix, mean_iou
from wsseg.metrics.tags import count_tags, empty_tag_histogram, tag_average_precision
from wsseg.training.batches import checked_images, checked_tags


class Validation:
    """Counts as `wsseg-evaluate` does, with the same test-time settings."""

    def __init__(self, predictor: Predictor, trainer: Trainer) -> None:
        self._predictor, self._trainer = predictor, trainer
        size = len(predictor.classes)
        self._confusion = np.zeros((size + 1, size + 1), np.int64)
        self._tags = empty_tag_histogram(size)
        # Lightning's sampler repeats some images, to give every rank the same number.
        sampler = getattr(
            trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders, "sampler", None
        )
        self._left: float = math.inf
        if isinstance(sampler, DistributedSampler):
            self._left = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]

    def add(self, batch: Mapping[str, Any]) -> None:
        size = len(self._predictor.classes)
        images, tags = checked_images(batch), checked_tags(batch, size).cpu().numpy() > 0
        truths = batch.get("mask", [None] * len(images))
        for found, present, truth in zip(self._predictor.segment(images), tags, truths, strict=True):
            self._left -= 1
            if self._left < 0:
                break
            count_tags(self._tags, found.tags, present)
            if truth is not None:
                self._confusion += confusion_matrix(truth.byte().cpu().numpy(), found.mask, size)

    def scores(self, prefix: str) -> dict[str, float]:
        """Over all ranks, from 0 to 100. Without masks there is no mIoU."""
        strategy = self._trainer.strategy
        confusion, tags = (
            strategy.reduce(torch.from_numpy(counts).to(strategy.root_device), reduce_op="sum").cpu().numpy()
            for counts in (self._confusion, self._tags)
        )
        scores = {f"{prefix}/tag_map": mean_of_defined(tag_average_precision(tags))}
        if confusion.any():
            scores[f"{prefix}/miou"] = mean_iou(confusion, self._predictor.settings.background)
            scores[f"{prefix}/foreground_miou"] = mean_iou(confusion, False)
            if not (confusion[1:].any() or self._trainer.sanity_checking):
                rank_zero_warn(
                    f"The true masks show no object, so {prefix}/miou says nothing of the classes."
                )
        return scores


class Predictions(list[Prediction]):
    def to(self, *_: Any, **__: Any) -> "Predictions":
        """They are on the CPU already. Without this, Lightning would try to move their frozen fields."""
        return self
