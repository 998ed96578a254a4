import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from wsseg.inference import regions as boxes
from wsseg.inference.regions import Box, find_boxes


def test_regions_worked_by_hand():
    mask = np.array([[1, 0, 0, 2], [0, 1, 0, 2], [0, 0, 0, 2], [1, 0, 0, 0]], np.uint8)
    confidence = np.where(mask == 2, 153, 255).astype(np.uint8)
    assert find_boxes(mask, confidence, ["a", "b"]) == [
        Box("a", 1.0, 0, 0, 2, 2),
        Box("b", 0.6, 3, 0, 4, 3),
        Box("a", 1.0, 0, 3, 1, 4),
    ]


@given(st.integers(1, 13), st.integers(1, 13), st.integers(0, 2**16), st.sampled_from([1, 20, 2**22]))
def test_boxes_are_those_of_scipys_regions(height, width, seed, strip_pixels):
    random = np.random.default_rng(seed)
    mask = random.choice(np.array([0, 0, 1, 1, 2], np.uint8), (height, width))
    confidence = random.integers(128, 256, mask.shape, np.uint8)
    expected = []
    for value, name in enumerate("ab", 1):
        regions, _ = ndimage.label(mask == value, np.ones((3, 3)))
        for number, (rows, columns) in enumerate(ndimage.find_objects(regions), 1):
            score = confidence[regions == number].mean() / 255
            expected.append((name, columns.start, rows.start, columns.stop, rows.stop, round(score, 6)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "_STRIP_PIXELS", strip_pixels)
        found = find_boxes(mask, confidence, "ab")
    assert sorted((box.label, *box[2:], round(box.score, 6)) for box in found) == sorted(expected)
    assert boxes.count_regions(np.where(mask, mask, 255).astype(np.uint8)) == len(expected)


def test_specks_get_no_box_and_the_list_is_capped():
    mask = np.zeros((100, 100), np.uint8)
    mask[::2, ::2] = 1
    assert find_boxes(mask, mask * 255, "a") == []
    assert len(find_boxes(mask[:40, :40], mask[:40, :40] * 255, "a")) == boxes.MAX_BOXES


def test_specks_and_holes_take_the_label_around_them():
    clean = np.zeros((12, 20), np.uint8)
    clean[2:10, 2:9], clean[2:10, 9:16] = 1, 2
    mask = clean.copy()
    mask[0, 0], mask[4, 4:6], mask[7, 4], mask[6, 12], mask[6, 13] = 1, 0, 2, 1, 0
    assert np.array_equal(boxes.absorb_specks(mask, 3), clean)
    assert boxes.absorb_specks(mask, 2)[4, 4] == 0
    assert not boxes.absorb_specks(mask, 241).any()


@given(st.integers(0, 2**16), st.integers(2, 30))
def test_no_small_region_is_left_and_no_large_one_is_touched(seed, least):
    mask = np.random.default_rng(seed).choice(np.array([0, 0, 0, 1, 1, 2], np.uint8), (15, 15))
    cleaned = boxes.absorb_specks(mask, least)
    assert all(regions.areas.min() >= least for regions in boxes.class_regions(cleaned))
    for regions in boxes.class_regions(mask):
        for inside, (x0, y0, x1, y1) in regions.crops():
            assert inside.sum() < least or (cleaned[y0:y1, x0:x1][inside] == regions.value).all()
