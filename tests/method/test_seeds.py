"""Seeds, and their spreading over places that look alike."""

import math

import pytest
import torch

from tests.method.sets import step_with
from wsseg.method import CamSeeds, CpgSeeds, RandomWalk
from wsseg.models import Features, build_network


def walk(seeds, deep, valid, steps):
    return RandomWalk(steps)(step_with(levels=Features(deep), coarse_valid=valid), seeds)


def cpg_seeds(network, images, scores):
    step = step_with(network=network, images=images, tags=torch.ones_like(scores), tag_logits=scores.logit())
    seeds = CpgSeeds(classes=2, tau=0.5)(step)
    return seeds, seeds.amax(dim=(2, 3)) > 0


def all_valid(height, width):
    return torch.ones(1, 1, height, width, dtype=torch.bool)


def test_cam_seeds_peak_at_one_and_leave_out_absent_classes_and_padding():
    logits = torch.tensor([[1.0, 1 - math.log(3), 9.0], [9.0, 9.0, 9.0]]).view(1, 2, 1, 3)
    valid = torch.tensor([True, True, False]).view(1, 1, 1, 3)

    seeds = CamSeeds()(step_with(class_logits=logits, tags=torch.tensor([[1.0, 0.0]]), coarse_valid=valid))

    torch.testing.assert_close(seeds.view(2, 3), torch.tensor([[1.0, 0.5, 0.0], [0.0, 0.0, 0.0]]))


@pytest.mark.parametrize("columns", [slice(3, 4), slice(2, 6), slice(1, 7)], ids=["small", "exact", "large"])
def test_spreading_finds_the_same_outline_from_a_seed_of_any_size(columns):
    thing = torch.zeros(1, 1, 4, 12)
    thing[..., 2:6] = 1
    seeds = torch.zeros_like(thing)
    seeds[..., columns] = 1
    deep = torch.cat([thing, 1 - thing], dim=1)

    torch.testing.assert_close(walk(seeds, deep, all_valid(4, 12), 3), thing, atol=1e-3, rtol=0)


def test_padding_takes_no_part_in_spreading_and_an_absent_class_stays_empty():
    torch.manual_seed(0)
    deep, seeds = torch.randn(1, 8, 4, 5), torch.rand(1, 2, 4, 5)
    seeds[:, 1] = 0
    valid = all_valid(4, 5)
    valid[:, :, 3:] = False

    padded = walk(seeds, deep, valid, 2)
    cut = walk(seeds[:, :, :3], deep[:, :, :3], all_valid(3, 5), 2)

    torch.testing.assert_close(padded[:, :, :3], cut)
    assert padded[:, 0].max() == 1 and not padded[:, 1].any() and not padded[:, :, 3:].any()


def test_gradient_seeds_are_for_the_likeliest_wanted_classes_and_leave_the_network_alone():
    torch.manual_seed(0)
    network = build_network({"name": "resnet_tiny", "head_channels": 16}, 3).train()
    before = {name: value.clone() for name, value in network.state_dict().items()}
    images, wanted = torch.rand(2, 3, 32, 32), torch.tensor([[0.7, 0.9, 0.8], [0.0, 0.0, 0.9]])

    seeds, seeded = cpg_seeds(network, images, wanted)
    alone, _ = cpg_seeds(network, images[1:], wanted[1:])

    assert seeded.tolist() == [[False, True, True], [False, False, True]]
    assert torch.equal(seeds.amax(dim=(2, 3)) > 0.6, seeded) and not seeds[~seeded].any()
    torch.testing.assert_close(seeds[1:], alone, atol=1e-3, rtol=0)
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert network.training and all(p.requires_grad and p.grad is None for p in network.parameters())
