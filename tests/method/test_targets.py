"""Targets and losses on cases worked by hand."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.method.sets import step_with
from wsseg.config.method import MethodSettings
from wsseg.method.losses import background_loss, cross_entropy_loss, kl_loss, tag_loss
from wsseg.method.maps import resize_valid
from wsseg.method.pseudo_labels import threshold
from wsseg.method.targets import Targets, soft_targets


def to_targets(maps, tags, valid):
    return threshold(step_with(tags=tags, valid=valid), maps, MethodSettings(low=0.4, high=0.6))


def test_winners_are_positive_the_band_between_the_thresholds_and_padding_are_ignored():
    maps = torch.tensor([[0.9, 0.7, 0.5, 0.1, 0.9], [0.2, 0.8, 0.1, 0.3, 0.0], [0.0] * 5]).view(1, 3, 1, 5)
    valid = torch.tensor([True] * 4 + [False]).view(1, 1, 1, 5)

    targets = to_targets(maps, torch.tensor([[1.0, 1.0, 0.0]]), valid)

    assert targets.view(3, 5).tolist() == [[1, 0, 0.5, 0, 0.5], [0, 1, 0.5, 0, 0.5], [0, 0, 0, 0, 0.5]]


def test_a_map_keeps_its_value_up_to_the_padding():
    valid = torch.tensor([[True, True], [False, False]]).view(1, 1, 2, 2)

    assert resize_valid(torch.ones(1, 1, 2, 2), valid, 8)[:, :, :4].min() == pytest.approx(1)


def test_cross_entropy_is_torchs_with_a_background_logit_of_zero():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 4, 4), torch.randint(4, (2, 4, 4))
    targets = F.one_hot(labels).permute(0, 3, 1, 2)[:, 1:].float()
    targets[:, 1, 0], labels[:, 0] = 0.5, -100

    expected = F.cross_entropy(F.pad(logits, (0, 0, 0, 0, 1, 0)), labels)

    torch.testing.assert_close(cross_entropy_loss(logits, Targets.of(targets)), expected)


def test_the_background_is_the_lowest_share_of_the_image_by_its_own_tags():
    logits = torch.tensor([[1.0, 5.0, 1 + math.log(3), 7.0, -9.0, -9.0], [50.0] * 6]).view(1, 2, 1, 6)
    valid = torch.tensor([True] * 4 + [False] * 2).view(1, 1, 1, 6)

    loss = background_loss(logits, torch.tensor([[1.0, 0.0]]), valid, share=0.5, border_bias=0)

    assert loss.item() == pytest.approx((math.log(2) + math.log(4)) / 2 / 2)


def test_an_undecided_image_takes_its_background_from_its_own_border():
    logits = torch.zeros(1, 1, 7, 7)
    logits[..., 2, 3] = -1
    valid = torch.zeros(1, 1, 7, 7, dtype=torch.bool)
    valid[..., :5, 1:6] = True
    border = valid.clone()
    border[..., 1:4, 2:5] = False

    loss = background_loss(logits.requires_grad_(), torch.ones(1, 1), valid, share=0.65, border_bias=3)
    loss.backward()

    assert torch.equal(logits.grad > 0, border)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-1)))


def test_the_margin_loss_gives_scores_a_sign():
    tags = torch.tensor([[1.0, 0.0], [0.0, 0.0]])

    assert tag_loss(torch.tensor([[1.0, -1.0], [-1.0, -1.0]]), tags, "margin") == 0
    assert tag_loss(torch.tensor([[5.0, 3.0], [-1.0, -1.0]]), tags, "margin") > 0
    assert tag_loss(torch.tensor([[1.0, -1.0], [1.0, -1.0]]), tags, "margin") > 0


@pytest.mark.parametrize("tagged", [0.0, 1.0], ids=["no tags", "tagged"])
@pytest.mark.parametrize("shown", [False, True], ids=["all ignored", "shown"])
def test_every_loss_and_gradient_is_finite_on_an_empty_batch(tagged, shown):
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    tags, valid = torch.full((2, 3), tagged), torch.full((2, 1, 4, 4), shown)
    targets = to_targets(torch.zeros(2, 3, 4, 4), tags, valid)

    loss = kl_loss(logits, targets) + cross_entropy_loss(logits, Targets.of(targets))
    loss += background_loss(logits, tags, valid, 0.3, 3)
    loss += sum(tag_loss(logits.mean(dim=(2, 3)), tags, kind) for kind in ("bce", "margin"))
    loss.backward()

    assert loss.isfinite() and logits.grad.isfinite().all()


def soft_row(maps, known=None, tags=(1.0, 1.0), **fields):
    """The targets of one row of pixels. `known` has two values for each."""
    maps = torch.tensor(maps).view(1, 2, 1, -1)
    step = step_with(tags=torch.tensor([tags]), valid=torch.ones_like(maps[:, :1]) > 0, **fields)
    return soft_targets(step, maps, known and torch.tensor(known).view(1, 2, 1, -1).expand(-1, -1, 2, -1), 2)


def test_soft_targets_sharpen_the_tagged_maps_and_ignore_no_outline():
    targets, true = soft_row([[1, 0.75, 0.5, 0.25], [1, 0.2, 0.2, 0.2]], tags=(1.0, 0.0))
    assert targets.shares.flatten().tolist() == pytest.approx([1, 0.9, 0.5, 0.1, 0, 0, 0, 0])
    assert targets.counted.all() and true is None


def test_soft_targets_leave_nothing_to_a_background_that_is_not_there():
    targets, _ = soft_row([[0.3, 0.2, 0], [0.1, 0, 0]], background=False)
    assert targets.shares.flatten().tolist() == pytest.approx([0.9, 1, 0, 0.1, 0, 0])
    assert targets.counted.flatten().tolist() == [True, True, False]


def test_a_mask_gives_a_pixel_the_share_that_it_covers_and_a_box_only_rules_out():
    # Half drawn; in a box of the first class; unknown.
    known = [[1, 0, 0.5, 0.5, 0.5, 0.5], [0, 0, 0, 0, 0.5, 0.5]]
    targets, true = soft_row([[0, 0.75, 0], [1, 1, 0.75]], known)
    assert targets.shares.flatten().tolist() == pytest.approx([0.5, 0.9, 0, 0, 0, 0.9])
    assert true.counted.flatten().tolist() == [True, False, False] and true.shares[0, 0, 0, 0] == 0.5
