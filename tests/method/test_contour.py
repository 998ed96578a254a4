import torch
import torch.nn.functional as F

from tests.method.sets import step_of, training_set
from wsseg.method import ContourLevel
from wsseg.method.maps import min_max

SIDE = 48


def discs():
    """Maps that fall off evenly from a centre, where one class's disc ends at level 0.7 and one's at 0.3."""
    generator, rows = torch.Generator().manual_seed(0), torch.arange(SIDE)
    tags = F.one_hot(torch.arange(60) % 2, 3).float()
    y, x = torch.randint(20, 28, (2, 60, 1, 1, 1), generator=generator)
    cones = (1 - ((rows[:, None] - y) ** 2 + (rows - x) ** 2).sqrt() / 20).relu()
    truth = (cones > torch.tensor([0.7, 0.3, 1.0])[:, None, None]) & (tags[:, :, None, None] > 0)
    images = 0.6 * truth.any(dim=1, keepdim=True) + 0.1 * torch.rand(60, 3, SIDE, SIDE, generator=generator)
    step = step_of(cones.permute(0, 2, 3, 1), tags, images=images, background=True)
    return step, truth


def maps_of(step):
    return step.features * step.tags[:, :, None, None]


def test_each_class_gets_the_level_of_its_own_edges():
    (step, truth), part = discs(), ContourLevel()

    levels = part.fit(training_set(step, maps=maps_of))["levels"]

    masks = part(step, maps_of(step)) > 0.5
    ious = (masks & truth).sum(dim=(0, 2, 3)) / (masks | truth).sum(dim=(0, 2, 3))
    assert ious[:2].min() > 0.75  # The level 0.5 gives 0.36 and 0.51.
    assert levels["b"] < 0.35 < 0.65 < levels["a"]
    assert 0.2 <= levels["c"] <= 0.8  # no image shows it


def test_maps_are_only_normalised_if_they_are_unknown_before_training():
    (step, _), part = discs(), ContourLevel()

    assert part.fit(training_set(step)) is None
    assert torch.equal(part(step, maps_of(step) / 2), min_max(maps_of(step) / 2))


def test_blank_images_and_empty_maps_leave_the_level_in_the_middle():
    step = step_of(torch.zeros(4, 8, 8, 1), torch.ones(4, 1), images=torch.zeros(4, 3, 8, 8), background=True)

    assert ContourLevel().fit(training_set(step, maps=maps_of)) == {"levels": {"a": 0.5}}


def test_a_spot_does_not_become_the_sharper_leaf_that_it_is_on():
    rows = torch.arange(SIDE)
    distance = ((rows[:, None] - 24) ** 2 + (rows - 24) ** 2).sqrt().expand(8, 1, -1, -1)
    leaf, spot = distance < 20, distance < 5
    maps = torch.maximum(0.3 * leaf, 1 - distance / 12)
    images = (0.7 * leaf + 0.1 * spot).expand(-1, 3, -1, -1)
    step, part = (
        step_of(maps.permute(0, 2, 3, 1), torch.ones(8, 1), images=images, background=True),
        ContourLevel(),
    )

    part.fit(training_set(step, maps=maps_of))

    assert 0.7 < (part(step, maps) > 0.5).sum() / spot.sum() < 1.4
