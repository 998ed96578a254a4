"""Crops show the same window of a photo, its labels and its padding."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from wsseg.training.augment import Crop, jitter_colours


@given(st.integers(0, 2**31))
def test_photo_labels_and_padding_stay_aligned(seed):
    torch.manual_seed(seed)
    labels = torch.zeros(4, 1, 32, 32, dtype=torch.uint8)
    labels[:, :, :24, :10], labels[:, :, :24, 10:] = 1, 2
    crop = Crop.random(torch.tensor([[0.75, 1.0]] * 4), torch.rand(4, 4), (0.4, 1.5), flip=True)

    seen = crop.labels(labels, 20)
    photos = crop.images((labels * 100).expand(-1, 3, -1, -1), 20)

    assert torch.equal(crop.valid(20), seen > 0)
    assert ((photos[:, :1] * 2.55).round() == seen)[seen > 0].float().mean() > 0.85


def test_a_mirrored_crop_is_the_flipped_photo():
    photo = torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8)
    draws = torch.tensor([[0.5, 0.5, 0.5, 0.0]])

    for flip, expected in ((True, photo.flip(3)), (False, photo)):
        crop = Crop.random(torch.ones(1, 2), draws, (1, 1), flip)
        torch.testing.assert_close(crop.images(photo, 8), expected / 255)


def test_each_photo_gets_its_own_colours():
    photos = torch.full((2, 3, 2, 2), 0.5)

    jittered = jitter_colours(photos, torch.tensor([[0.5, 0.5, 0.5], [0.5, 0.5, 1.0]]), 0.4)

    torch.testing.assert_close(jittered.mean(dim=(1, 2, 3)), torch.tensor([0.5, 0.7]))
