"""Logged areas, and the warnings about them."""

import pytest
import torch

from wsseg.models.heads import winners
from wsseg.training.metrics import TrainMetrics, sum_areas


def masks_covering(*percents):
    return (torch.arange(100) < torch.tensor(percents)[:, None]).view(1, -1, 10, 10).expand(20, -1, -1, -1)


def test_flooded_classes_are_named_once_and_only_after_settling():
    metrics = TrainMetrics(["fine", "large", "everywhere", "untagged"])
    tags, valid = torch.tensor([[1.0] * 3 + [0.0]] * 20), torch.ones(20, 1, 10, 10, dtype=torch.bool)

    def log(judge):
        metrics.add({"areas": sum_areas(masks_covering(30, 60, 95, 0), tags, valid)})
        return metrics.read(judge), [line.split(":")[0] for line in metrics.warnings()]

    areas, early = log(judge=False)

    assert areas["area/fine"] == pytest.approx(0.3) and "area/untagged" not in areas and early == []
    assert log(judge=True)[1] == ["The masks of 'everywhere' have flooded"]
    assert log(judge=True)[1] == []


def test_a_pixel_counts_only_for_the_class_that_wins_it():
    logits = torch.tensor([[5.0, 5, 1, -1], [2, 2, 3, -2]]).view(1, 2, 2, 2)
    _, areas = sum_areas(winners(logits), torch.ones(1, 2), torch.ones(1, 1, 2, 2, dtype=torch.bool))
    assert areas.tolist() == [0.5, 0.25]
