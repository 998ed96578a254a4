"""Masks, boxes and points to train on, from each tool that makes them."""

import base64
import io
import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.data.files import add_photos, check_folder, open_folder, the_one
from tests.datasets import run_lengths, write_coco, write_voc
from wsseg.data import Box, check_dataset, open_dataset, write_mask
from wsseg.data.records import Point

TABLE = "image,tags,split\nimg/a.jpg,crack|hole,train\n"
TABLE += "img/b.jpg,hole,train\nimg/c.jpg,,train\nimg/v.jpg,hole,val\n"
MASK = np.zeros((12, 16), np.uint8)
MASK[1:4, 2:10], MASK[6:11, 8:13] = 1, 2
CORNERS = {"crack": [2, 1, 10, 1, 10, 4, 2, 4], "hole": [8, 6, 13, 6, 13, 11, 8, 11]}


@pytest.fixture
def root(tmp_path):
    add_photos(tmp_path / "data/img", "a.jpg", "b.jpg", "c.jpg", "v.jpg", size=(16, 12))
    open_folder(tmp_path / "data", TABLE)
    return tmp_path / "data"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def plain(out):
    write_mask(out / "img/a.png", MASK)
    return out


def predicted(out):
    write_mask(out / "masks/a.png", np.array([0, 3, 1])[MASK])
    add_photos(out, "overlays/a.jpg")
    write(out / "predictions.json", json.dumps({"classes": ["hole", "rust", "crack"]}))
    return out


def cvat(out):
    colours = {"background": (0, 0, 0), "crack": (250, 50, 83), "Hole": (128, 0, 0), "rust": (1, 2, 3)}
    rows = [f"{name}:{','.join(map(str, colour))}::" for name, colour in sorted(colours.items())]
    write(out / "labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *rows]))
    write(out / "ImageSets/Segmentation/default.txt", "task/img/a\n")
    for folder in ("SegmentationClass", "SegmentationObject"):
        (out / folder / "task/img").mkdir(parents=True)
        Image.fromarray(np.array(list(colours.values()), np.uint8)[MASK]).save(
            out / folder / "task/img/a.png"
        )
    return out


def coco(out):
    annotations = [
        {"image_id": 7, "category_id": 9, "segmentation": [CORNERS["crack"]]},
        {"image_id": 7, "category_id": 2, "segmentation": run_lengths(MASK == 2), "iscrowd": 1},
    ]
    document = {
        "images": [{"id": 7, "file_name": "0a1b2c3d-a.jpg", "height": 12, "width": 16}],
        "categories": [{"id": 0, "name": "defects"}, {"id": 2, "name": "hole"}, {"id": 9, "name": "crack"}],
        "annotations": annotations,
    }
    return write(out / "coco.json", json.dumps(document))


def yolo(out):
    write(out / "data.yaml", "names:\n  0: hole\n  1: crack\n")
    inward = [(0, 0), (1, 0), (1, 1), (0, 1)]  # YOLO's polygons run through the outermost pixels
    polygons = [(np.reshape(CORNERS[name], (-1, 2)) - inward) / (16, 12) for name in ("hole", "crack")]
    lines = [" ".join(map(str, [number, *points.ravel()])) for number, points in enumerate(polygons)]
    write(out / "labels/train/a.txt", "\n".join(lines))
    return out


def labelme(out):
    patch = io.BytesIO()
    Image.new("L", (5, 5), 1).save(patch, "PNG")
    shapes = [
        {"label": "crack", "shape_type": "polygon", "points": [[2, 1], [9, 1], [9, 3], [2, 3]]},
        {"label": "hole", "shape_type": "mask", "points": [[8, 6], [12, 10]]}
        | {"mask": base64.b64encode(patch.getvalue()).decode()},
    ]
    add_photos(out, "a.jpg")
    write(out / "a.json", json.dumps({"shapes": shapes, "imageHeight": 12, "imageWidth": 16}))
    return out


def labels_of(photo_set):
    records = pickle.loads(pickle.dumps(photo_set.split("train")))
    return {record.name: record.read_labels() for record in records if record.has_labels}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("export", [plain, predicted, cvat, coco, yolo, labelme])
def test_each_export_gives_the_same_mask(root, tmp_path, export, zipped):
    path = export(tmp_path / "export")
    path = shutil.make_archive(tmp_path / "export", "zip", tmp_path / "export") if zipped else path
    photo_set = open_folder(root, train_masks=str(path))
    ((name, labels),) = labels_of(photo_set).items()
    assert (name, labels.boxes, labels.points) == ("img/a.jpg", None, ())
    assert np.array_equal(labels.mask, MASK)
    report = check_dataset(photo_set)
    assert report.errors == [] and "Labels:  masks for 1 of the training images" in str(report)


@pytest.mark.parametrize(
    "points",
    [
        "image,class,x,y\nimg/a.jpg,crack,3.5,2\nimg/a.jpg,background,0,0\n",
        "\ufeffClicks\r\nY;X;Label;File name\r\n2;3,5; Crack ;img\\A.JPG\r\n;;;\r\n0;0;Background;img/a\r\n",
    ],
)
def test_points_and_boxes(root, tmp_path, points):
    boxes = write(tmp_path / "boxes.csv", "image,class,xmin,ymin,xmax,ymax\nb.jpg,hole,8,-1,17,11\nc.jpg\n")
    labels = labels_of(open_folder(root, train_points=write(tmp_path / "p.csv", points), train_boxes=boxes))
    assert {name: (each.mask, each.boxes, each.points) for name, each in labels.items()} == {
        "img/a.jpg": (None, None, (Point(1, 3.5, 2), Point(0, 0, 0))),
        "img/b.jpg": (None, (Box(1, 8, 0, 16, 11),), ()),
        "img/c.jpg": (None, (), ()),
    }


@pytest.mark.parametrize(
    ("key", "row", "message"),
    [
        ("points", "v.jpg,hole,1,2", "held out for scoring: img/v.jpg (val)"),
        ("boxes", "v.jpg,hole,1,2,3,4", "held out for scoring: img/v.jpg (val)"),
        ("points", "z.jpg,hole,1,2", "'z.jpg' is missing"),
        ("points", "a.jpg,hoel,1,2", "row 2: the class 'hoel' is not in the data's classes"),
        ("points", "a.jpg,hole,16,2", "16x12, so the point (16, 2) lies outside"),
        ("points", "a.jpg,hole,0.5,0.25", "seems to hold fractions"),
        ("points", 'a.jpg,hole,"1,024",2', "could be 1024 or 1.024"),
        ("points", "a.jpg,hole,nan,2", "'nan' is not a number"),
        ("points", "a.jpg,hole,1,5,2,5", "more cells than the header"),
        ("points", "", "holds no labels"),
        ("boxes", "a.jpg,hole,8,6,5,5", "corners, not a size"),
    ],
)
def test_bad_row_is_refused(root, tmp_path, key, row, message):
    header = {"points": "image,class,x,y", "boxes": "image,class,x0,y0,x1,y1"}[key]
    table = write(tmp_path / "labels.csv", f"{header}\n{row}\n")
    the_one(check_folder(root, **{f"train_{key}": table}).errors, message)


def test_masks_that_do_not_fit_are_refused(root, tmp_path):
    for name, mask in (("v", MASK), ("a", MASK[1:]), ("z", MASK)):
        write_mask(tmp_path / f"few/{name}.png", mask)
    errors = check_folder(root, train_masks=tmp_path / "few").errors
    for message in ("img/v.jpg (val)", "a.png is 16x11", "'z.png' is missing"):
        the_one(errors, message)


def test_labels_that_contradict_the_tags_are_named(root, tmp_path):
    write_mask(tmp_path / "few/a.png", 0 * MASK)
    write_mask(tmp_path / "few/b.png", MASK == 1)
    points = write(tmp_path / "points.csv", "image,class,x,y\nc.jpg,hole,2,2\n")
    photo_set = open_folder(root, train_masks=tmp_path / "few", train_points=points)
    report = check_dataset(photo_set)
    assert report.errors == []
    assert "img/b.jpg (mask: 'crack'), img/c.jpg (points: 'hole')" in the_one(report.warnings, "tags lack")
    assert "img/b.jpg (mask: 'hole')" in the_one(report.warnings, "lack a class")
    assert "img/a.jpg" in the_one(report.warnings, "not drawn yet")
    assert list(labels_of(photo_set)) == ["img/b.jpg", "img/c.jpg"]


@pytest.mark.parametrize(
    ("drawn", "settings", "expected"),
    [
        ((MASK == 2) * 255, {}, (MASK == 2) * 2),
        ((MASK == 0) * 255, {}, (MASK == 0) * 255),  # strokes on the background only
        (np.where(MASK == 2, 2, 255), {}, np.where(MASK == 2, 2, 255)),
        (MASK, {"background": False}, np.where(MASK, MASK, 255)),
    ],
)
def test_what_is_unlabelled(root, tmp_path, drawn, settings, expected):
    (tmp_path / "few").mkdir()
    Image.fromarray(drawn.astype(np.uint8)).save(tmp_path / "few/b.png")
    labels = labels_of(open_folder(root, train_masks=tmp_path / "few", **settings))
    assert np.array_equal(labels["img/b.jpg"].mask, expected)


def test_only_named_labels_count_and_scoring_does_not_need_them(root, tmp_path):
    before = open_folder(root).fingerprint()
    plain(root / "masks")
    assert labels_of(open_folder(root)) == {} and open_folder(root).fingerprint() == before
    labelled = open_folder(root, train_masks=plain(tmp_path / "few")).fingerprint()
    write_mask(tmp_path / "few/img/a.png", MASK[::-1])
    assert len({before, labelled, open_folder(root, train_masks=tmp_path / "few").fingerprint()}) == 3
    assert len(open_folder(root, train_masks="gone").split("val")) == 1


@pytest.mark.parametrize("name", ["shapes", "voc", "coco"])
def test_every_kind_of_data_takes_labels(tmp_path, name):
    settings = {"name": name, "size": 32, "num_train": 2, "num_val": 1}
    if name != "shapes":
        settings = {"name": name, "root": {"voc": write_voc, "coco": write_coco}[name](tmp_path / "data")}
    write_mask(tmp_path / "few/train_00001.png", np.eye(32))
    (labels,) = labels_of(open_dataset(settings | {"train_masks": tmp_path / "few"})).values()
    assert np.array_equal(labels.mask, np.eye(32))


def test_undrawn_masks_are_no_labels_but_keep_the_fingerprint_that_wsseg_0_2_stored(tmp_path):
    for number, value in ((0, 1), (1, 0), (9, 0)):
        Image.new("L", (16, 16), value).save(tmp_path / f"train_{number:05}.bmp")
    photo_set = open_dataset({"name": "shapes", "size": 16, "num_train": 10, "train_masks": tmp_path})
    assert list(labels_of(photo_set)) == ["train_00000.png"]
    assert photo_set.fingerprint(["train"]) == "60e7ff1485b35e76"
