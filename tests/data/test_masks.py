"""A mask holds the same values in each form that tools save it in."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from wsseg.data import PALETTE, mask_names, read_mask, write_mask

VALUES = np.array([[0, 0, 2, 2], [0, 3, 3, 255], [0, 0, 0, 255]], np.uint8)
COLOURS = np.array(PALETTE, np.uint8)[VALUES]
REGION = (VALUES == 2).astype(np.uint8)
BLACK, WHITE, RED = (0, 0, 0), (255, 255, 255), (255, 0, 0)


def with_palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([level for colour in colours for level in colour])
    return image


def read_back(image, *arguments):
    image.save("mask.png")
    return read_mask("mask.png", *arguments).numpy()


SEVERAL_CLASSES = {
    "palette": with_palette(VALUES, PALETTE),
    "another palette": with_palette(VALUES, PALETTE[::-1]),
    "optimised palette": with_palette(
        np.searchsorted([0, 2, 3, 255], VALUES), [PALETTE[v] for v in (0, 2, 3, 255)]
    ),
    "grey": Image.fromarray(VALUES),
    "grey with alpha": Image.fromarray(VALUES).convert("LA"),
    "grey as RGB": Image.fromarray(VALUES).convert("RGB"),
    "16 bits": Image.fromarray(VALUES.astype(np.uint16)),
    "VOC's colours": Image.fromarray(COLOURS),
    "transparent background": Image.fromarray(
        np.dstack([COLOURS | (VALUES == 0)[..., None], 255 * VALUES.clip(0, 1)])
    ),
}
ONE_CLASS = {
    "0/1": Image.fromarray(REGION),
    "0/255": Image.fromarray(REGION * 255),
    "0/255 as RGB": Image.fromarray(REGION * 255).convert("RGB"),
    "0/65535": Image.fromarray(REGION.astype(np.uint16) * 65535),
    "one bit": Image.fromarray(REGION > 0),
    "palette": with_palette(REGION, PALETTE),
    "black and white palette": with_palette(REGION, [BLACK, WHITE]),
    "white and black palette": with_palette(1 - REGION, [WHITE, BLACK]),
    "red on white palette": with_palette(REGION, [WHITE, RED]),
    "grey palette": Image.fromarray(REGION * 255).convert("P"),
    "web palette": Image.fromarray(REGION * 255).convert("RGB").convert("P"),
}


@pytest.mark.parametrize("form", SEVERAL_CLASSES)
def test_forms_with_several_classes(form):
    assert np.array_equal(read_back(SEVERAL_CLASSES[form], 3), VALUES)


@pytest.mark.parametrize("form", ONE_CLASS)
def test_forms_with_one_class(form):
    assert np.array_equal(read_back(ONE_CLASS[form], 1), REGION)


@pytest.mark.parametrize(
    ("values", "colours", "num_classes"),
    [
        (REGION * 255, PALETTE, 1),  # VOC's "ignored", on a photo without the class
        (REGION * 0, [WHITE, RED], 1),
        (REGION, [BLACK, PALETTE[2], PALETTE[1]], 2),
    ],
)
def test_indices_win_over_colours_that_only_show_them(values, colours, num_classes):
    assert np.array_equal(read_back(with_palette(values, colours), num_classes), values)


def test_written_mask_is_a_palette_png_of_its_values(tmp_path):
    values = np.arange(256).reshape(8, 32)
    write_mask(tmp_path / "new/a.png", values)
    with Image.open(tmp_path / "new/a.png") as image:
        assert image.mode == "P"
        assert image.getpalette()[:9] == [0, 0, 0, 128, 0, 0, 0, 128, 0]
        assert np.array_equal(image, values)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Image.new("RGB", (4, 3), (10, 200, 30)), r"unknown colour \(10, 200, 30\)"),
        (Image.new("L", (4, 3), 4), "holds the value 4, but .* 1 to 3"),
        (Image.new("I;16", (4, 3), 257), "holds the value 257"),
        (Image.new("L", (3, 4)), "is 3x4, but the upright image is 4x3"),
    ],
)
def test_bad_mask_is_named(image, message):
    with pytest.raises(ValueError, match=f"mask.png .*{message}"):
        read_back(image, 3, (3, 4))


def test_photos_keep_their_extension_only_where_masks_would_collide():
    assert mask_names(["a.jpg", "A.png", "a.jpg.png", "b.jpg"]) == [
        *("a.jpg.png", "A.png.png", "a.jpg.png.png", "b.png"),
    ]


def test_a_boolean_array_saved_by_tifffile_marks_its_true_pixels():
    tifffile.imwrite("mask.tif", REGION > 0)
    assert np.array_equal(read_mask("mask.tif", 1), REGION)
