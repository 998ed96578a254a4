"""Photos of every mode and orientation come out upright, in RGB, at the right brightness."""

import random

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from tests.data.files import add_photos
from wsseg.data import find_photos, photo_from_pil, photo_size, read_photo
from wsseg.data.images import verify_image
from wsseg.models.canvas import PADDING_COLOUR, letterbox

ORANGE = (204, 102, 51)
FLAT = Image.new("RGB", (8, 6), ORANGE)
SIXTEEN_BIT = Image.fromarray(np.full((6, 8), 100 * 257, np.uint16))


def pixels(path):
    return read_photo(path).permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.jpg", Image.new("L", (8, 6), 100), 100),
        ("cmyk.jpg", FLAT.convert("CMYK"), ORANGE),
        ("cmyk.tif", FLAT.convert("CMYK"), ORANGE),
        ("rgba.png", FLAT.convert("RGBA"), ORANGE),
        ("clear.png", Image.new("RGBA", (8, 6), (0, 0, 0, 0)), 255),
        ("grey_alpha.png", Image.new("LA", (8, 6), (100, 255)), 100),
        ("palette.png", FLAT.convert("P"), ORANGE),
        ("palette.gif", FLAT.convert("P"), ORANGE),
        ("one_bit.png", Image.new("1", (8, 6), 1), 255),
        ("deep.png", SIXTEEN_BIT, 100),
        ("deep.tif", SIXTEEN_BIT, 100),
        ("deep.pgm", SIXTEEN_BIT, 100),
        ("float.tif", Image.new("F", (8, 6), 0.4), 102),
        ("plain.bmp", FLAT, ORANGE),
        ("plain.webp", FLAT, ORANGE),
        ("dot.jpg", FLAT.resize((1, 1)), ORANGE),
        ("strip.jpg", FLAT.resize((100, 5)), ORANGE),
    ],
)
@pytest.mark.filterwarnings("ignore:An image has a last band")
def test_mode_keeps_its_brightness(tmp_path, name, image, colour):
    image.save(tmp_path / name, quality=95) if name.endswith("jpg") else image.save(tmp_path / name)
    photo = read_photo(tmp_path / name)
    assert photo.dtype == torch.uint8
    assert (
        photo.shape
        == (3, image.height, image.width)
        == (3, *verify_image(tmp_path / name, decode=False).size)
    )
    assert np.abs(pixels(tmp_path / name) - np.array(colour)).max() <= 3
    assert np.abs(photo_from_pil(image).permute(1, 2, 0).numpy() - np.array(colour)).max() <= 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photo_is_turned_upright(tmp_path, suffix, orientation):
    stored = Image.frombytes("RGB", (16, 8), random.Random(0).randbytes(384))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / f"a.{suffix}"
    stored.save(path, exif=exif)
    with path.open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert expected.shape[:2] == ((16, 8) if orientation > 4 else (8, 16))
    assert np.array_equal(pixels(path), expected)
    assert (
        photo_size(path)
        == verify_image(path, decode=False).size
        == verify_image(path, decode=True).size
        == expected.shape[:2]
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp", "gif", "ppm"])
@pytest.mark.filterwarnings("ignore:Truncated File Read")
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.95])
def test_truncated_photo_is_found_without_being_asked_to_decode(tmp_path, suffix, kept):
    path = tmp_path / f"cut.{suffix}"
    add_photos(tmp_path, path.name, size=(64, 48))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=path.name):
        verify_image(path, decode=False)
    with pytest.raises(ValueError, match=path.name):
        read_photo(path)


def test_phone_photo_with_a_second_frame_and_a_trailer_is_sound(tmp_path):
    FLAT.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[FLAT])
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes() + b"SEFT")
    assert verify_image(tmp_path / "a.jpg", decode=False)[:3] == ((6, 8), 3, 1)


def test_download_that_left_zeros_is_found(tmp_path):
    add_photos(tmp_path, "a.jpg", size=(64, 48))
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:1000].ljust(50_000, b"\0"))
    with pytest.raises(ValueError, match="a.jpg .* truncated"):
        verify_image(tmp_path / "a.jpg", decode=False)


def test_video_appended_by_a_phone_and_a_wrong_suffix_do_no_harm(tmp_path):
    add_photos(tmp_path, "a.jpg", size=(64, 48))
    (tmp_path / "b.png").write_bytes((tmp_path / "a.jpg").read_bytes() + b"ftypmp42" * 100)
    assert verify_image(tmp_path / "b.png", decode=False).size == (48, 64)
    assert np.array_equal(pixels(tmp_path / "b.png"), pixels(tmp_path / "a.jpg"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jpg", b"", "a.jpg is empty"),
        ("a.jpg", b"<html>Not found</html>", "a.jpg is not an image"),
        ("a.HEIC", b"\0\0\0\x18ftypheic", "Convert it to JPEG"),
    ],
)
def test_unreadable_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert find_photos(tmp_path) == [tmp_path / name]
    with pytest.raises(ValueError, match=message):
        read_photo(tmp_path / name)


def test_values_with_no_known_white_are_refused(tmp_path):
    Image.new("F", (4, 4), 700.0).save(tmp_path / "depth.tif")
    with pytest.raises(ValueError, match="depth.tif.*outside 0 to 1"):
        verify_image(tmp_path / "depth.tif", decode=False)


@pytest.mark.parametrize(("size", "covered"), [((1, 1), (16, 16)), ((5, 100), (1, 16)), ((64, 32), (16, 8))])
def test_letterbox_keeps_the_shape(size, covered):
    canvas, extent = letterbox(torch.full((3, *size), 9, dtype=torch.uint8), 16)
    expected = torch.tensor(PADDING_COLOUR, dtype=torch.uint8).view(3, 1, 1).repeat(1, 16, 16)
    expected[:, : covered[0], : covered[1]] = 9
    assert extent == covered
    assert torch.equal(canvas, expected)
