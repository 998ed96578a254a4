"""Each format, read back by a reader that is not ours."""

import csv
import io
import json
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from tests.inference.networks import RESNET, clouds, save_checkpoint, to_pil
from wsseg.cli.predict import main
from wsseg.export.outlines import outline, run_lengths

CLASSES = ["no", "=1+1", "café: au lait"]
NAMES = ["-a b.png", "wide.png", "é.v2.png"]


@pytest.fixture(autouse=True)
def photos(working_folder):
    save_checkpoint("model.ckpt", RESNET, CLASSES)
    Path("photos").mkdir()
    for seed, name in enumerate(NAMES):
        to_pil(clouds(48, 64 + 20 * seed, seed)).save(f"photos/{name}")


def predict(*arguments):
    main(["ckpt=model.ckpt", "input=photos", "out=out", "overlays=false", *arguments])
    masks = {name: np.asarray(Image.open(f"out/masks/{name}")) for name in NAMES}
    assert set(np.concatenate([mask.ravel() for mask in masks.values()])) == {0, 1, 2, 3}
    return masks


def test_the_table_has_a_row_for_each_image_and_class_and_no_formula():
    masks = predict("min_region=0.01")
    rows = iter(csv.DictReader(io.StringIO(Path("out/predictions.csv").read_text("utf-8-sig"))))
    for entry in json.loads(Path("out/predictions.json").read_text())["photos"]:
        for value, name in enumerate(CLASSES, 1):
            inside = masks[entry["image"]] == value
            assert next(rows) == {
                "image": entry["image"].replace("-a", "'-a"),
                "class": name.replace("=", "'="),
                "probability": str(entry["tags"][name]),
                "area": str(inside.sum()),
                "regions": str(ndimage.label(inside, np.ones((3, 3)))[1]),
                "present": str(int(inside.any())),
                "area_share": str(float(f"{inside.mean():.6g}")),
            }
    assert next(rows, None) is None


def test_pycocotools_reads_the_masks_and_boxes():
    tools = pytest.importorskip("pycocotools.coco")
    masks = predict("formats=coco")
    coco = tools.COCO("out/coco.json")
    assert [category["name"] for category in coco.loadCats([1, 2, 3])] == CLASSES
    for number, image in coco.imgs.items():
        notes = coco.imgToAnns[number]
        found = sum(coco.annToMask(note) * note["category_id"] for note in notes)
        assert np.array_equal(found, masks[image["file_name"]])
        for note in notes:
            assert tools.maskUtils.toBbox(note["segmentation"]).tolist() == note["bbox"]
            assert tools.maskUtils.area(note["segmentation"]) == note["area"]
        assert max(note["score"] for note in notes) > 0.5


@pytest.mark.slow
def test_supervision_reads_the_yolo_polygons():
    supervision = pytest.importorskip("supervision")
    masks = predict("formats=[yolo]")
    dataset = supervision.DetectionDataset.from_yolo("photos", "out/yolo/labels", "out/yolo/data.yaml", True)
    assert dataset.classes == CLASSES and len(dataset) == 3
    for path, _, found in dataset:
        painted = (found.mask * (found.class_id + 1)[:, None, None]).max(axis=0)
        assert np.array_equal(painted, masks[Path(path).name])


def test_the_cvat_archive_has_its_label_map_list_and_colours(capsys):
    masks = predict("formats=[cvat]")
    assert "Warning: cvat.zip cannot hold the class 'café: au lait'" in capsys.readouterr().err
    with zipfile.ZipFile("out/cvat.zip") as archive:
        _, *labels = (line.split(":") for line in archive.read("labelmap.txt").decode().splitlines())
        assert [label[0] for label in labels] == ["background", "no", "=1+1", "café_ au lait"]
        colours = np.array([label[1].split(",") for label in labels], int)
        stems = archive.read("ImageSets/Segmentation/default.txt").decode().splitlines()
        assert [f"{stem}.png" for stem in stems] == NAMES
        for name, mask in masks.items():
            assert np.array_equal(Image.open(archive.open(f"SegmentationClass/{name}")), colours[mask])


@pytest.mark.slow
def test_a_geotiffs_mask_keeps_its_place_and_is_not_taken_for_an_image(capsys):
    rasterio = pytest.importorskip("rasterio")
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_100_000)}
    with rasterio.open("photos/field.tif", "w", "GTiff", 64, 48, 3, dtype="uint8", **place) as raster:
        raster.write(clouds(48, 64).numpy())
    predict("formats=[geotiff]", "tile=40")
    assert "3 of 4 images, such as -a b.png, have no place" in capsys.readouterr().err
    assert [path.name for path in Path("out/geotiff").iterdir()] == ["field.tif"]
    with rasterio.open("out/geotiff/field.tif") as raster:
        assert (raster.crs, raster.transform) == (place["crs"], place["transform"])
        assert np.array_equal(raster.read(1), Image.open("out/masks/field.png"))
    Path("out").rename("photos/earlier")
    predict()
    assert len(list(Path("out/masks").rglob("*"))) == 4


def test_no_data_stays_no_data_in_a_geotiff():
    rasterio = pytest.importorskip("rasterio")
    place = {
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_100_000),
        "nodata": 0,
    }
    image = clouds(48, 64).numpy().clip(min=1)
    image[:, :8] = 0
    with rasterio.open("field.tif", "w", "GTiff", 64, 48, 3, dtype="uint8", **place) as raster:
        raster.write(image)
    main(["ckpt=model.ckpt", "input=field.tif", "out=out", "formats=[geotiff]", "background=false"])
    mask = np.asarray(Image.open("out/masks/field.png"))
    with rasterio.open("out/geotiff/field.tif") as raster:
        found = raster.read(1, masked=True)
    assert (
        np.array_equal(found.mask, image[0] == 0) and np.array_equal(found.filled(0), mask) and mask[8:].all()
    )


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ("[voc]", "Choose from maps, coco"),
        ("[coco]", "pip install pycocotools"),
        ("[cvat]", "never replaced"),
    ],
)
def test_a_format_that_cannot_be_written_is_refused_before_the_work(capsys, monkeypatch, formats, message):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    Path("out").mkdir()
    Path("out/cvat.zip").write_text("corrected")
    with pytest.raises(SystemExit):
        predict(f"formats={formats}")
    assert message in capsys.readouterr().err and not Path("out/masks").exists()


@given(st.integers(0, 2**16), st.integers(1, 12), st.integers(1, 12), st.integers(0, 1), st.integers(0, 1))
def test_run_lengths_are_those_of_pycocotools(seed, height, width, before, after):
    tools = pytest.importorskip("pycocotools.mask")
    inside = np.random.default_rng(seed).random((height, width)) < 0.7
    whole = np.pad(inside, (before, after))
    runs = {"size": whole.shape, "counts": run_lengths(inside, before, before, whole.shape)}
    assert tools.frPyObjects(runs, *whole.shape) == tools.encode(np.asfortranarray(whole, np.uint8))


def test_a_polygon_keeps_holes_and_has_three_points():
    inside = np.zeros((40, 60), bool)
    inside[2:38, 2:50] = True
    inside[6:20, 6:20] = inside[25:30, 30:45] = False
    assert np.array_equal(cv2.fillPoly(np.zeros((40, 60), np.uint8), [outline(inside)], 1), inside)
    assert outline(np.ones((1, 1), bool)).tolist() == [[0, 0]] * 3


def test_images_that_yolo_cannot_tell_apart_are_named(capsys):
    to_pil(clouds(48, 64)).save("photos/wide.jpg")
    main(["ckpt=model.ckpt", "input=photos", "out=out", "formats=[yolo]"])
    assert "Copy wide.jpg to yolo/images/ as wide.jpg.jpg" in capsys.readouterr().err
    assert Path("out/yolo/labels/wide.jpg.txt").exists() and Path("out/yolo/labels/wide.png.txt").exists()
