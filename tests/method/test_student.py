"""The student's labels, and its moving average."""

import math

import pytest
import torch

from tests.method.sets import step_with
from wsseg.config.method import MethodSettings
from wsseg.method.student import student_labels, update_average
from wsseg.models import build_network
from wsseg.nn import CPGSwitch


def labels_for(taught, probabilities, tags=(1.0,), weight=0.67, **fields):
    """One row of pixels. The first class has the `taught` values, and the average gives `probabilities`."""
    taught = torch.tensor([taught, [0] * len(taught)]).view(1, 2, 1, -1) * 255.0
    logits = torch.tensor(probabilities).logit().view(1, len(tags), 1, -1)
    step = step_with(tags=torch.tensor([tags]), valid=torch.ones_like(taught[:, :1]) > 0, **fields)
    found = student_labels(
        step, taught, logits, CPGSwitch(0.7, math.inf), MethodSettings(average_weight=weight)
    )
    return found[0, :, 0].tolist()


def test_the_average_overrules_the_first_labels_only_where_it_is_sure():
    assert labels_for([0, 0, 0, 1, 1, 1], [0.95, 0.75, 0.55, 0.45, 0.25, 0.05]) == [[1, 0.5, 0, 1, 0.5, 0]]


def test_at_full_weight_the_average_alone_labels_what_it_finds():
    assert labels_for([0, 0, 1, 1], [0.95, 0.6, 0.5, 0.4], weight=1) == [[1, 1, 0.5, 0]]


def test_a_class_that_the_average_misses_keeps_its_first_labels():
    assert labels_for([0, 1, 1], [0.6, 0.01, 0.01]) == [[0, 1, 1]]


def test_the_average_is_held_to_the_tags_and_to_true_labels():
    known = torch.tensor([[0.5, 0.5, 0], [0.5, 0.5, 0]]).view(1, 2, 1, 3)
    found = labels_for([0, 0, 1], [[0.99, 0.01, 0.99], [0.9999] * 3], tags=(1.0, 0.0), known=known)
    assert found == [[1, 0, 0], [0, 0, 0]]


def test_the_average_moves_weights_and_statistics_by_its_rate():
    average, network = (build_network({"name": "resnet_tiny", "head_channels": 16}, 1) for _ in range(2))
    network(torch.rand(2, 3, 32, 32))
    before = {name: value.clone() for name, value in average.state_dict().items()}

    update_average(average, network, 0.25)

    for name, value in network.state_dict().items():
        expected = torch.lerp(before[name], value, 0.25) if value.is_floating_point() else before[name]
        assert average.state_dict()[name] == pytest.approx(expected)
