"""Deep, multi-band and multi-page images keep their contrast, and nothing of them is dropped in silence."""

import pickle
import random

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from tests.data.files import ROUNDS, damaged, open_folder, the_one
from wsseg.data import (
    PixelFormat,
    check_dataset,
    find_photos,
    open_dataset,
    photo_size,
    read_image,
    read_mask,
    read_photo,
    read_quietly,
    write_mask,
)

GREY = np.linspace(20, 240, 20 * 24).astype(np.uint8).reshape(20, 24)
RGB = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])
TWELVE_BITS = np.rint(RGB * (4095 / 255)).astype(np.uint16)


def levels(photo):
    return photo.permute(1, 2, 0).numpy()


def tiff(values, **options):
    return ".tif", lambda path: tifffile.imwrite(path, values, **options)


def png(values):
    return ".png", lambda path: path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))


def dicom(values, colours="MONOCHROME2", **elements):
    def write(path):
        pydicom = pytest.importorskip("pydicom")
        scan = pydicom.Dataset()
        scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
        scan.set_pixel_data(np.ascontiguousarray(values), colours, 12 if values.itemsize > 1 else 8)
        scan.update({"SOPInstanceUID": "2.25.1", **elements})
        scan.save_as(path, enforce_file_format=True)

    return ".dcm", write


def one_image(root, kind, **settings):
    suffix, write = kind
    write(root / f"a{suffix}")
    return open_folder(root, "image,tags\na,crack\n", **settings)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (png(TWELVE_BITS[..., 0]), GREY),
        (png(TWELVE_BITS), RGB),
        (png(np.rint(GREY * (1023 / 255)).astype(np.uint16)), GREY),
        (tiff(TWELVE_BITS, photometric="rgb", compression="lzw"), RGB),
        (tiff(TWELVE_BITS.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), RGB),
        (tiff(np.tile(TWELVE_BITS, 4), photometric="minisblack", planarconfig="contig"), RGB),
        (tiff(np.tile(TWELVE_BITS, 4)), RGB),
        (tiff(np.dstack([RGB, GREY // 8]), photometric="rgb", extrasamples=[2]), RGB),
        (tiff(np.dstack([RGB, GREY // 8]), photometric="rgb", extrasamples=[1]), RGB),
        (tiff((255 - GREY).astype(np.uint16) * 257, photometric="miniswhite"), GREY),
        (tiff(GREY.astype(np.float32)), GREY),
        (tiff(RGB / 255, photometric="rgb"), RGB),
        (dicom(TWELVE_BITS[..., 0]), GREY),
        (dicom(4095 - TWELVE_BITS[..., 0], "MONOCHROME1"), GREY),
        (dicom(RGB, "RGB"), RGB),
        (dicom(TWELVE_BITS[..., 0], RescaleSlope=None, RescaleIntercept=None), GREY),
        (tiff(np.stack([RGB, 0 * RGB]).transpose(3, 0, 1, 2), ome=True, metadata={"axes": "CZYX"}), RGB),
        (tiff(np.dstack([255 - RGB, 0 * GREY]) * np.uint16(257), photometric="separated"), RGB),
        (tiff(RGB, compression="webp", compressionargs={"lossless": True}), RGB),
        (tiff(GREY, colormap=np.tile(np.arange(256, dtype="u2")[::-1] * 257, (3, 1))), 255 - GREY),
    ],
)
def test_image_is_read_as_a_viewer_shows_it(tmp_path, kind, expected):
    (record,) = one_image(tmp_path, kind).split("train")
    assert photo_size(record.path) == (20, 24)
    photo = pickle.loads(pickle.dumps(record)).read_photo()
    assert np.array_equal(levels(photo), np.broadcast_to(np.atleast_3d(expected), RGB.shape))


def test_one_range_is_measured_on_the_training_images(tmp_path):
    for name, low in (("a", 29_000), ("b", 30_000), ("c", 5)):
        Image.fromarray(GREY.astype(np.uint16) + low).save(tmp_path / f"{name}.png")
    photo_set = open_folder(tmp_path, "image,tags,split\na,hot,train\nb,hot,train\nc,hot,val\n")
    assert photo_set.pixels.range == (29_020, 30_240)
    cold, warm = (record.read_photo() for record in photo_set.split("train"))
    assert (cold.min(), cold.max(), warm.min(), warm.max()) == (0, 46, 209, 255)


def test_range_is_in_the_modality_s_units_and_leaves_out_missing_data(tmp_path):
    scan = dicom(TWELVE_BITS[..., 0], RescaleSlope=1, RescaleIntercept=-1024)
    assert one_image(tmp_path, scan).pixels.range == (321 - 1024, 3854 - 1024)
    (tmp_path / "a.dcm").unlink()
    heights = np.where(GREY == 20, -9999, GREY + 1000.0).astype(np.float32)
    assert one_image(tmp_path, tiff(heights, extratags=[(42113, "s", 0, "-9999")])).pixels.range == (
        1021,
        1240,
    )


def test_checkpoint_s_format_replaces_the_measured_one(tmp_path):
    assert one_image(tmp_path, png(TWELVE_BITS[..., 0])).pixels == PixelFormat((0, 4095))
    settings = {"name": "folder", "root": tmp_path}
    for stored, brightest in ((PixelFormat((0, 65535)), 15), (PixelFormat((0, 8190)), 120)):
        photo_set = open_dataset(settings, PixelFormat.from_dict(stored.as_dict()))
        assert photo_set.split("train")[0].read_photo().max() == brightest
    assert open_dataset(settings | {"range": [0, 9]}, stored).pixels == PixelFormat((0, 9))


def test_a_tiff_s_alpha_is_laid_over_white_only_on_request(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.dstack([RGB, 0 * GREY]), photometric="rgb", extrasamples=[2])
    assert read_photo(tmp_path / "a.tif", PixelFormat(tiff_alpha=True)).min() == 255
    with pytest.warns(UserWarning, match="a.tif has 4 bands.*data.bands"):
        assert np.array_equal(levels(read_photo(tmp_path / "a.tif")), RGB)


@pytest.mark.parametrize(
    "kind",
    [
        png(np.dstack([RGB, 255 - GREY])),
        tiff(np.dstack([RGB, 255 - GREY]), photometric="rgb"),
        tiff(np.stack([*RGB.transpose(2, 0, 1), 255 - GREY]), photometric="minisblack"),
    ],
)
def test_bands_are_picked(tmp_path, kind):
    photo = one_image(tmp_path, kind, bands=[4, 1, 2]).split("train")[0].read_photo()
    assert np.array_equal(levels(photo), np.dstack([255 - GREY, RGB[..., :2]]))
    with pytest.raises(ValueError, match=r"has 4 bands, but data.bands is \[5\]"):
        one_image(tmp_path, kind, bands=[5]).split("train")[0].read_photo()


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_further_pages_are_named(tmp_path, suffix):
    first, second = Image.fromarray(GREY), Image.fromarray(255 - GREY)
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.warns(UserWarning, match="has 2 pages"):
        assert np.array_equal(read_photo(tmp_path / f"a.{suffix}")[0], GREY)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_tiff_is_turned_upright(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "a.tif", RGB / 255, photometric="rgb", extratags=[(274, "H", 1, orientation)])
    shown = Image.fromarray(RGB)
    shown.getexif()[274] = orientation
    assert np.array_equal(levels(read_photo(tmp_path / "a.tif")), ImageOps.exif_transpose(shown))


@pytest.mark.parametrize("values", [TWELVE_BITS, TWELVE_BITS.astype(np.float32), RGB, RGB / 255])
def test_arrays_are_scaled_as_files_are(values):
    assert np.array_equal(levels(read_quietly(values, PixelFormat((0, 4095)))), RGB)


@pytest.mark.parametrize(
    "settings",
    [{"range": [9, 1]}, {"range": 4095}, {"bands": [0, 1, 2]}, {"bands": [1, 2]}, {"background": 0}],
)
def test_wrong_setting_is_named(tmp_path, settings):
    with pytest.raises(ValueError, match=f"data.{next(iter(settings))} must be"):
        open_folder(tmp_path, **settings)


@pytest.mark.parametrize(
    ("kind", "settings", "warning"),
    [
        (tiff(np.dstack([RGB, GREY]), photometric="rgb"), {}, "a.tif has 4 bands"),
        (tiff(np.stack([GREY, GREY])), {}, "a.tif has 2 pages"),
        (dicom(np.stack([GREY, GREY])), {}, "a.dcm has 2 pages"),
        (png(np.dstack([RGB, GREY])), {}, "taken for transparency"),
        (png(TWELVE_BITS), {"range": [5000, 9000]}, "mostly clipped"),
        (png(GREY), {"range": [0, 99]}, "data.range has no effect"),
        (png(np.zeros((2, 4096), np.uint8)), {}, "shrink about 9 times"),
        (png(np.zeros((2, 4096), np.uint8)), {"tile": 512}, None),
        (tiff(np.dstack([RGB, GREY]), photometric="rgb"), {"bands": [1, 2, 3]}, None),
    ],
)
def test_check_names_the_key_for_what_the_pixels_lose(tmp_path, kind, settings, warning):
    report = check_dataset(one_image(tmp_path, kind, **settings))
    about_pixels = [text for text in report.warnings if "data." in text]
    assert report.errors == []
    assert about_pixels == ([the_one(about_pixels, warning)] if warning else [])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        tiff(np.tile(TWELVE_BITS[:4, :4], 2), planarconfig="contig", photometric="minisblack"),
        dicom(TWELVE_BITS[:4, :4, 0]),
        png(TWELVE_BITS[:4, :4]),
    ],
)
def test_damaged_deep_image_is_read_or_named(tmp_path, kind):
    path, rng = one_image(tmp_path, kind).split("train")[0].path, random.Random(0)
    content = path.read_bytes()
    for _ in range(ROUNDS):
        path.write_bytes(damaged(content, rng))
        try:
            assert len(read_photo(path)) == 3
        except ValueError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("name", ["IM0001", "1.2.840.7"])
def test_dicom_needs_no_extension(tmp_path, name):
    _, write = dicom(TWELVE_BITS[..., 0])
    write(tmp_path / name)
    write(tmp_path / "DICOMDIR")
    (record,) = open_folder(tmp_path, f"image,tags\n{name},crack\n").split("train")
    assert find_photos(tmp_path) == [record.path]
    assert record.read_photo().shape[1:] == TWELVE_BITS.shape[:2]


@pytest.mark.parametrize("place", ["table", "shared group", "frame's group"])
def test_dicom_values_are_in_the_modality_s_units_wherever_it_keeps_them(tmp_path, place):
    pydicom = pytest.importorskip("pydicom")
    item, group = pydicom.Dataset(), pydicom.Dataset()
    if place == "table":
        item.add_new("LUTDescriptor", "US", [256, 0, 16])
        item.add_new("LUTData", "US", list(range(1000, 1512, 2)))
        elements = {"ModalityLUTSequence": [item]}
    else:
        item.RescaleSlope, item.RescaleIntercept, group.PixelValueTransformationSequence = 2, 1000, [item]
        elements = {f"{'Shared' if 'shared' in place else 'PerFrame'}FunctionalGroupsSequence": [group]}
    (record,) = one_image(tmp_path, dicom(GREY.astype(np.uint16), **elements), range=[1000, 1510]).split(
        "train"
    )
    assert np.array_equal(record.read_photo()[0], GREY)


COLLAR = np.indices(GREY.shape)[1] < 5


def with_mask_file(path):
    tifffile.imwrite(path, RGB)
    tifffile.imwrite(f"{path}.msk", ~COLLAR * np.uint8(255))


def with_mask_band(path):
    with tifffile.TiffWriter(path) as file:
        file.write(RGB, metadata=None)
        file.write(~COLLAR, subfiletype=4, photometric="mask", metadata=None)


@pytest.mark.parametrize(
    "kind",
    [
        tiff(RGB * ~COLLAR[..., None], extratags=[(42113, "s", 0, "0")]),
        tiff(
            np.where(COLLAR[..., None], -9999, RGB.astype("i2")),
            photometric="rgb",
            extratags=[(42113, "s", 0, "-9999")],
        ),
        tiff(np.where(COLLAR[..., None], np.nan, RGB), photometric="rgb"),
        tiff(np.dstack([RGB, ~COLLAR * np.uint8(255)]), photometric="rgb", extrasamples=[2]),
        (".tif", with_mask_band),
        (".tif", with_mask_file),
    ],
)
def test_declared_no_data_is_neither_seen_nor_scored(tmp_path, kind):
    write_mask(tmp_path / "masks/a.png", np.ones(GREY.shape))
    (record,) = one_image(tmp_path, kind).split("train")
    image, no_data, _ = read_image(record.path, record.pixels)
    assert np.array_equal(no_data, COLLAR) and np.array_equal(record.read_mask(), np.where(COLLAR, 255, 1))
    assert np.array_equal(levels(image), np.where(COLLAR[..., None], RGB[~COLLAR].mean(axis=0).round(), RGB))
    assert np.array_equal(record.read_photo(), image)


def test_a_dicom_s_padding_is_no_data(tmp_path):
    write_mask(tmp_path / "masks/a.png", np.ones(GREY.shape))
    scan = dicom(np.where(COLLAR, 7, GREY.astype("u2") + 1000).astype("u2"), PixelPaddingValue=7)
    (record,) = one_image(tmp_path, scan).split("train")
    assert record.pixels.range[0] > 1000 and np.array_equal(record.read_mask(), np.where(COLLAR, 255, 1))


@pytest.mark.parametrize(
    ("dtype", "gap"), [("i1", -1), ("u2", 9999), ("i4", -9999), ("u8", 9999), ("f2", np.nan), ("f8", -9999)]
)
def test_a_mask_of_any_type_ignores_its_no_data(dtype, gap):
    values = np.where(COLLAR, gap, GREY % 3 + 0.0).astype(dtype)
    tifffile.imwrite("mask.tif", values, extratags=[(42113, "s", 0, str(gap))])
    assert np.array_equal(read_mask("mask.tif", 2), np.where(COLLAR, 255, GREY % 3))


def in_bits(bits):
    return (
        RGB
        if bits == 8
        else RGB / 255
        if bits is float
        else np.rint(RGB * ((2**bits - 1) / 255)).astype("u2")
    )


@pytest.mark.parametrize("trained", [8, 12, 16])
@pytest.mark.parametrize("given", [8, 10, 12, 14, 16, float])
def test_another_bit_depth_reads_the_same_or_is_refused_with_its_cure(tmp_path, trained, given):
    pixels = PixelFormat.from_dict(one_image(tmp_path, png(in_bits(trained))).pixels.as_dict())
    tifffile.imwrite("new.tif", in_bits(given), photometric="rgb")
    if given not in (8, float, trained) and (trained, given) != (8, 16):
        with pytest.raises(ValueError, match=rf"new.tif .*range=\[0,{2**given - 1}\]"):
            read_image("new.tif", pixels)
        pixels = pixels.with_keys(range=[0, 2**given - 1])
    assert np.array_equal(levels(read_image("new.tif", pixels).image), RGB)


def test_a_grey_image_for_a_model_of_colour_ones_draws_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="grey"):
        read_image(GREY, one_image(tmp_path, png(RGB)).pixels)
