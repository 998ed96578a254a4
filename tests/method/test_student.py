"""The student's labels, and its moving average."""

import math

import pytest
import torch

from tests.method.sets import step_with
from wsseg.config.method import MethodSettings
from wsseg.method.losses import kl_loss
from wsseg.method.student import (
    FirstLabels,
    kl_weights,
    size_factors,
    student_lesson,
    switched_maps,
    update_average,
)
from wsseg.models import build_network
from wsseg.nn import CPGSwitch


def taught_row(values, classes=None):
    return torch.tensor([[255.0 * each for each in values], classes or [0] * len(values)]).view(1, 2, 1, -1)


def labels_for(taught, probabilities, tags=(1.0,), weight=0.67, growth=2, least=0.01, **fields):
    """One row of pixels. The first class has the `taught` values, and the average gives `probabilities`."""
    taught = taught_row(taught)
    logits = torch.tensor(probabilities).logit().view(1, len(tags), 1, -1)
    step = step_with(
        tags=torch.tensor([tags]), valid=torch.ones_like(taught[:, :1]) > 0, mask_logits=logits, **fields
    )
    first = FirstLabels.of(step, taught, torch.ones(len(tags)))
    method = MethodSettings(average_weight=weight, switch_growth=growth, switch_least_size=least)
    maps = switched_maps(step, first, logits, CPGSwitch(0.7, math.inf), method)
    return student_lesson(step, first, maps, None, method).labels[0, :, 0].tolist()


def test_the_average_overrules_the_first_labels_only_where_it_is_sure():
    assert labels_for([0, 0, 0, 1, 1, 1], [0.95, 0.75, 0.55, 0.45, 0.25, 0.05]) == [[1, 0.5, 0, 1, 0.5, 0]]


def test_at_full_weight_the_average_alone_labels_what_it_finds():
    assert labels_for([0, 0, 1, 1], [0.95, 0.6, 0.5, 0.3], weight=1) == [[1, 1, 0.5, 0]]


def test_a_class_that_the_average_misses_keeps_its_first_labels():
    assert labels_for([0, 1, 1], [0.2, 0.01, 0.01]) == [[0, 1, 1]]


def test_a_faint_map_is_raised_only_for_a_thing_that_the_first_labels_show():
    assert labels_for([0, 1, 1], [0.4, 0.38, 0.01], weight=1) == [[1, 1, 0]]
    assert labels_for([0, 0, 0], [0.4, 0.38, 0.01], weight=1, least=1) == [[0, 0, 0]]


def test_a_class_that_has_outgrown_its_first_label_keeps_it():
    assert labels_for([1, 0, 0, 0], [0.99, 0.99, 0.01, 0.01]) == [[1, 1, 0, 0]]
    assert labels_for([1, 0, 0, 0], [0.99, 0.99, 0.99, 0.01]) == [[1, 0, 0, 0]]
    assert labels_for([1, 0, 0, 0], [0.99, 0.99, 0.99, 0.01], growth=3) == [[1, 1, 1, 0]]


def test_the_average_may_find_a_speck_that_the_teacher_missed():
    assert labels_for([0] * 100, [0.99] + [0.01] * 99) == [[1] + [0] * 99]
    assert labels_for([0] * 100, [0.99] + [0.01] * 99, least=0) == [[0] * 100]


def test_labels_say_how_much_wider_each_class_is_drawn():
    taught = taught_row([1] * 99 + [0] * 100 + [1] * 99, [0] * 199 + [1] * 99)
    known = torch.zeros(1, 3, 1, 298)
    known[0, 0, 0, :199] = known[0, 1, 0, 199:248] = 1

    assert size_factors(
        taught.expand(200, -1, -1, -1), known.expand(200, -1, -1, -1), MethodSettings()
    ).tolist() == pytest.approx([2, 0.5, 1], abs=0.02)
    for keys, factor in (
        ({}, 2 ** (1 / 3)),
        ({"size_prior_images": 1}, 2 ** (1 / 2)),
        ({"size_most_factor": 1.5}, 1.5 ** (1 / 3)),
    ):
        found = size_factors(taught, known, MethodSettings(**keys))
        assert found.tolist() == pytest.approx([factor, 1 / factor, 1])


@pytest.mark.parametrize(("drawn", "factor", "pulls"), [(1, 1, True), (3, 1, False), (3, 2, True)])
def test_balanced_kl_pulls_only_on_a_thing_that_is_drawn_too_small(drawn, factor, pulls):
    logits = torch.where(torch.arange(6) < drawn, 2.0, -2.0).view(1, 1, 1, 6).requires_grad_()
    step = step_with(tags=torch.ones(1, 1), valid=torch.ones_like(logits) > 0, mask_logits=logits)
    first = FirstLabels.of(step, taught_row([1, 1, 0, 0, 0, 0]), torch.tensor([factor]))

    [gradient] = torch.autograd.grad(kl_loss(logits, first.maps, kl_weights(step, first, 1)), logits)

    assert gradient.any() == pulls


def test_the_average_is_held_to_the_tags_and_to_true_labels():
    known = torch.tensor([[0.5, 0.5, 0], [0.5, 0.5, 0]]).view(1, 2, 1, 3)
    found = labels_for([0, 1, 1], [[0.99, 0.01, 0.99], [0.9999] * 3], tags=(1.0, 0.0), known=known)
    assert found == [[1, 0, 0], [0, 0, 0]]


def test_the_average_moves_weights_and_statistics_by_its_rate():
    average, network = (build_network({"name": "resnet_tiny", "head_channels": 16}, 1) for _ in range(2))
    network(torch.rand(2, 3, 32, 32))
    before = {name: value.clone() for name, value in average.state_dict().items()}

    update_average(average, network, 0.25)

    for name, value in network.state_dict().items():
        expected = torch.lerp(before[name], value, 0.25) if value.is_floating_point() else before[name]
        assert average.state_dict()[name] == pytest.approx(expected)
