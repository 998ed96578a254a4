import numpy as np
import pytest
import torch

from tests.inference.networks import CLASSES, blocks
from wsseg.data import PALETTE
from wsseg.inference import overlay
from wsseg.inference.overlay import draw_overlay


def legend_values(picture, photo_height):
    colours = {tuple(colour) for colour in np.asarray(picture)[photo_height:].reshape(-1, 3).tolist()}
    return {value for value in range(1, 255) if PALETTE[value] in colours and len(set(PALETTE[value])) > 1}


def test_objects_are_tinted_and_only_their_classes_are_in_the_legend():
    photo, mask = blocks(120, 200)
    picture = draw_overlay(photo, mask, CLASSES)
    pixels = np.asarray(picture)
    assert pixels[110, 10].tolist() == photo[:, 110, 10].tolist()
    np.testing.assert_allclose(
        pixels[30, 50], 0.45 * photo[:, 30, 50].numpy() + 0.55 * np.array(PALETTE[1]), atol=1
    )
    assert legend_values(picture, 120) == {1, 3}


def test_strips_leave_no_seams(monkeypatch):
    photo, mask = blocks(120, 200)
    whole = draw_overlay(photo, mask, CLASSES)
    monkeypatch.setattr(overlay, "_STRIP_PIXELS", 1000)
    assert draw_overlay(photo, mask, CLASSES).tobytes() == whole.tobytes()


def test_a_reduced_overlay_keeps_the_aspect_ratio():
    picture = draw_overlay(*blocks(400, 800), CLASSES, max_side=200)
    assert picture.width == 200 and legend_values(picture, 100) == {1, 3}


@pytest.mark.parametrize("name", ["<b>", "=1+1", "${oc.env:HOME}", "café 猫", "two\nlines", "long " * 500])
def test_any_class_name_fits_beside_the_smallest_photo(name):
    picture = draw_overlay(torch.zeros(3, 1, 1, dtype=torch.uint8), np.ones((1, 1), np.uint8), [name])
    assert picture.width == 160 and picture.height < 40
    assert legend_values(picture, 1) == {1}


@pytest.mark.slow
def test_the_legend_wraps_to_hold_every_class():
    mask = np.arange(256, dtype=np.uint8).reshape(16, 16)
    picture = draw_overlay(torch.zeros(3, 16, 16, dtype=torch.uint8), mask, [f"c{n}" for n in range(254)])
    assert legend_values(picture, 16) == {value for value in range(1, 255) if len(set(PALETTE[value])) > 1}
