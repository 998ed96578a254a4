from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image

import wsseg
from tests.inference.networks import blocks, clouds, colour_predictor, make_checkpoint, to_pil
from wsseg.cli.predict import main
from wsseg.data import PixelFormat


def model_with(pixels):
    checkpoint = make_checkpoint()
    checkpoint["wsseg"]["pixels"] = pixels.as_dict()
    torch.save(checkpoint, "model.ckpt")
    return wsseg.load("model.ckpt", "cpu")


def test_the_checkpoints_range_and_bands_apply_to_files_and_arrays():
    photo = clouds(40, 50)
    expected = model_with(PixelFormat()).predict(photo).mask
    values = np.zeros((40, 50, 5), np.uint16)
    values[..., [4, 2, 1]] = photo.permute(1, 2, 0).numpy().astype(np.uint16) * 4 + 1000
    tifffile.imwrite("field.tif", values, photometric="minisblack", planarconfig="contig")
    model = model_with(PixelFormat((1000, 2020), (5, 3, 2)))
    for image in ("field.tif", values, values.transpose(2, 0, 1), values * 1.0, torch.from_numpy(values)):
        assert np.array_equal(model.predict(image).mask, expected) and expected.any()
    main(["ckpt=model.ckpt", "input=.", "out=out"])
    assert np.array_equal(Image.open("out/masks/field.png"), expected)


def test_a_checkpoint_with_no_pixel_format_reads_16_bits_as_the_release_did():
    grey = clouds(40, 50)[0].numpy()
    Image.fromarray(grey * np.uint16(257)).save("deep.png")
    model = wsseg.load(Path(__file__).parent / "samples/format_1.ckpt", "cpu")
    assert not model.reduces_jpegs
    assert (
        model.predict("deep.png").tags
        == model.predict(grey * np.uint16(257)).tags
        == model.predict(grey).tags
    )


@pytest.mark.parametrize(
    ("reduces", "tile", "decoded"),
    [(True, None, 1001), (True, 999, 2001), (False, None, 2001)],
)
@pytest.mark.slow
def test_a_large_jpeg_is_decoded_small_unless_detail_or_an_old_checkpoint_forbids(reduces, tile, decoded):
    photo, _ = blocks(2001, 1203)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    to_pil(photo).rotate(90, expand=True).save("large.jpg", exif=exif)
    predictor = colour_predictor(size=256, tile=tile)
    predictor.reduces_jpegs = reduces
    read = predictor.reader.read("large.jpg")
    assert read.size == (2001, 1203) and read.pixels.shape[1] == decoded
    prediction = predictor.predict("large.jpg")
    assert (prediction.mask == predictor.predict(Image.open("large.jpg")).mask).mean() > 0.998
    assert prediction.overlay().width == 1203 and prediction.probabilities.shape == (3, 2001, 1203)


def with_no_data(image, where):
    values = image.permute(1, 2, 0).numpy().copy()
    values[where] = 0
    tifffile.imwrite("collar.tif", values, photometric="rgb", extratags=[(42113, "s", 0, "0")])  # GDAL's tag
    return "collar.tif"


def test_another_bit_depth_gives_the_same_mask_or_is_refused_with_the_key(capsys):
    image = clouds(40, 50).permute(1, 2, 0).numpy()
    expected = model_with(PixelFormat()).predict(image).mask
    for bits in (12, 16):
        tifffile.imwrite(
            f"{bits}.tif", np.rint(image * ((2**bits - 1) / 255)).astype(np.uint16), photometric="rgb"
        )
    with pytest.raises(SystemExit):
        main(["ckpt=model.ckpt", "input=.", "out=out"])
    assert "range=[0,4095]" in capsys.readouterr().err and not Path("out/masks/12.png").exists()
    main(["ckpt=model.ckpt", "input=12.tif", "range=[0,4095]", "out=typed"])
    for mask in (Image.open("out/masks/16.png"), Image.open("typed/masks/12.png")):
        assert np.array_equal(mask, expected)
    assert np.array_equal(wsseg.load("model.ckpt", "cpu", range=(0, 4095)).predict("12.tif").mask, expected)


@pytest.mark.parametrize("settings", [{}, {"tile": 48}, {"background": False}, {"min_region": 0.01}])
def test_no_class_is_found_where_there_is_no_data(settings):
    image, truth = blocks(64, 96)
    has_data = np.ones((64, 96), bool)
    has_data[20:, 30:] = False  # all of the blue block, and a corner of the red one
    prediction = colour_predictor(**settings).predict(with_no_data(image, ~has_data))
    assert not prediction.mask[~has_data].any() and not prediction.probabilities[:, ~has_data].any()
    assert (prediction.mask[(truth == 1) & has_data] == 1).mean() > 0.95
    assert prediction.area_share["red"] == (prediction.mask == 1).sum() / has_data.sum()
    assert not prediction.present["blue"] or "background" in settings


def test_an_image_with_no_data_at_all_shows_nothing():
    always = {"rules": [[0.0, 0.0, 0.0, 9.0]] * 3, "fitted_on": ""}
    prediction = (
        colour_predictor(min_region=0.1).with_presence(always).predict(with_no_data(clouds(20, 20), ...))
    )
    assert not (
        prediction.mask.any() or any(prediction.present.values()) or any(prediction.area_share.values())
    )
