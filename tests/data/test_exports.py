"""Each label key takes each tool's export, and the folder of wsseg-label."""

import csv
import json
import shutil
from itertools import groupby

import numpy as np
import pytest
from PIL import Image

from tests.data.files import add_photos, check_folder, names_in, open_folder, tags_by_photo, the_one
from tests.datasets import run_lengths, write_coco
from wsseg.cli.check_data import main
from wsseg.data import Box, Point, RunSplit, open_dataset, write_mask

WIDTH, HEIGHT = 40, 20
# An upright bar, which tools give as a lying one that is turned by 90 degrees; a square; and a click.
BAR, LYING, SQUARE, CLICK = (10, 2, 14, 18), (4, 8, 20, 12), (24, 4, 34, 14), (30, 10)
MASK = np.zeros((HEIGHT, WIDTH), np.uint8)
MASK[2:18, 10:14], MASK[4:14, 24:34] = 1, 2


@pytest.fixture
def root(tmp_path):
    add_photos(tmp_path / "data", "a.jpg", "b.jpg", "v.jpg", size=(WIDTH, HEIGHT))
    open_folder(tmp_path / "data", "image,tags,split\na,crack|hole,train\nb,hole,train\nv,hole,val")
    return tmp_path / "data"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def corners(x0, y0, x1, y1):
    return [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]


def cvat(out):
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    shapes = [
        '<box label="crack" xtl="{}" ytl="{}" xbr="{}" ybr="{}" rotation="90.00"/>'.format(*LYING),
        '<mask label="hole" rle="12, 10' + ", 1, 10" * 9 + '" left="23" top="3" width="11" height="11"/>',
        '<points label="hole" points="{},{}"/><tag label="daylight"/>'.format(*CLICK),
    ]
    images = f'<image name="task/a.jpg" {size}>{"".join(shapes)}</image><image name="v.jpg" {size}/>'
    return write(out / "annotations.xml", f"<annotations><version>1.1</version>{images}</annotations>")


def packed(region):
    """Label Studio's form of a brush's layer."""
    layer = np.repeat(region.ravel() * 255, 4)
    runs = [f"1{3:02b}{len(list(run)) - 1:016b}{value:08b}" for value, run in groupby(layer.tolist())]
    bits = f"{layer.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}" + "".join(runs)
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


REGIONS = [
    # It turns about its first corner, which is the upright bar's top right one.
    {"x": 35, "y": 10, "width": 40, "height": 20, "rotation": 90, "rectanglelabels": ["crack"]},
    {"format": "rle", "rle": packed(MASK == 2), "brushlabels": ["hole"]},
    {"x": 75, "y": 50, "width": 0.3, "keypointlabels": ["hole"]},
]
SIZE = {"original_width": WIDTH, "original_height": HEIGHT}


def label_studio(out):
    annotations = [{"id": 1, "result": [{"value": region, **SIZE} for region in REGIONS]}]
    tasks = [{"data": {"image": "/data/upload/3/0f1e2d3c-a.jpg"}, "annotations": annotations}]
    return write(out / "project.json", [*tasks, {"data": {"image": "v.jpg"}, "annotations": []}])


def label_studio_csv(out):
    with write(out / "project.csv", "").open("w", newline="") as file:
        cell = json.dumps([region | SIZE for region in REGIONS])
        csv.writer(file).writerows([["annotation_id", "annotator", "image", "mine"], [1, 1, "a.jpg", cell]])
    return out / "project.csv"


def qupath(out):
    def feature(name, kind, coordinates):
        geometry = {"type": kind, "coordinates": coordinates}
        return {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": name}}}

    features = [
        feature("crack", "Polygon", [corners(*BAR)]),
        feature("hole", "MultiPolygon", [[corners(*SQUARE)]]),
    ]
    return write(out / "a.geojson", [*features, feature("hole", "MultiPoint", [CLICK])]).parent


def coco(out):
    bar = {"category_id": 1, "bbox": [4, 8, 16, 4], "segmentation": [], "attributes": {"rotation": 90.0}}
    square = {"category_id": 2, "bbox": [24, 4, 10, 10], "segmentation": [sum(corners(*SQUARE), [])]}
    document = {
        "images": [
            {"id": n, "file_name": f"{s}.jpg", "width": WIDTH, "height": HEIGHT} for n, s in enumerate("abv")
        ],
        "categories": [{"id": 1, "name": "crack"}, {"id": 2, "name": "hole"}],
        "annotations": [{"image_id": 0, **bar}, {"image_id": 0, **square, "keypoints": [*CLICK, 2, 0, 0, 0]}],
    }
    return write(out / "instances.json", document)


def labelme(out):
    shapes = [
        ("crack", "polygon", corners(*BAR)),
        ("hole", "rectangle", corners(*SQUARE)[::2]),
        ("hole", "point", [CLICK]),
    ]
    keys = ("label", "shape_type", "points")
    return write(out / "a.json", {"shapes": [dict(zip(keys, shape, strict=True)) for shape in shapes]}).parent


def yolo(out):
    write(out / "data.yaml", "names: [crack, hole]\nkpt_shape: [1, 3]")
    write(out / "labels/a.txt", "0 0.3 0.5 0.1 0.8 0 0 0\n1 0.725 0.45 0.25 0.5 0.75 0.5 2")
    return out


def labels_of(root, **settings):
    records = open_folder(root, **settings).split("train")
    return {record.name: record.read_labels() for record in records if record.has_labels}


@pytest.mark.parametrize("export", [cvat, label_studio, label_studio_csv, qupath, coco, labelme, yolo])
def test_each_tool_s_export_gives_boxes_and_points(root, tmp_path, export):
    path = export(tmp_path / "export")
    ((name, labels),) = labels_of(root, train_boxes=path, train_points=path).items()
    assert name == "a.jpg"
    assert np.allclose(labels.boxes, [Box(0, *BAR), Box(1, *SQUARE)])
    assert np.allclose(labels.points, [Point(2, *CLICK)])


@pytest.mark.parametrize("export", [cvat, label_studio, label_studio_csv, qupath, coco])
def test_each_tool_s_export_gives_the_mask_with_its_rotation(root, tmp_path, export):
    path = export(tmp_path / "export")
    for given in (path, shutil.make_archive(tmp_path / "export", "zip", tmp_path / "export"))[
        : 2 - (path.suffix == ".csv")
    ]:
        assert np.array_equal(labels_of(root, train_masks=given)["a.jpg"].mask, MASK)


def test_a_polygon_keeps_its_hole(root, tmp_path):
    geometry = {"type": "Polygon", "coordinates": [corners(*SQUARE), corners(26, 6, 30, 9)]}
    feature = {"geometry": geometry, "properties": {"classification": {"name": "Hole"}}}
    expected = MASK * (MASK == 2)
    expected[6:9, 26:30] = 0
    path = write(tmp_path / "b.jpg.geojson", {"type": "FeatureCollection", "features": [feature]})
    assert np.array_equal(labels_of(root, train_masks=path)["b.jpg"].mask, expected)


def test_a_turned_box_scores_as_it_is_turned(root, tmp_path):
    files = {"train_annotations": str(coco(tmp_path)), "train_photos": ".", "val_annotations": None}
    record = open_dataset({"name": "coco", "root": root, **files}).split("train")[0]
    assert record.read_boxes()[0] == Box(0, *BAR)


def test_roboflow_s_coco_files_are_a_data_set(tmp_path):
    write_coco(tmp_path, num_train=4, num_val=2)
    expected = open_dataset({"name": "coco", "root": tmp_path}).classes
    for split, folder in (("train", "train"), ("val", "valid")):
        document = json.loads((tmp_path / f"annotations/instances_{split}2017.json").read_text())
        kinds = [category | {"supercategory": "my-project"} for category in document["categories"]]
        document["categories"] = [{"id": 0, "name": "my-project", "supercategory": "none"}, *kinds]
        write((tmp_path / f"{split}2017").rename(tmp_path / folder) / "_annotations.coco.json", document)
    report = check_folder(tmp_path, ignore="annotations")
    assert (report.classes, report.errors, report.counts["val"].with_mask) == (expected, [], 2)


def test_the_wrong_kind_of_labels_names_the_right_key(root, tmp_path):
    write(tmp_path / "boxes/classes.txt", "crack\nhole")
    write(tmp_path / "boxes/a.txt", "0 0.3 0.5 0.1 0.8")
    the_one(check_folder(root, train_masks=tmp_path / "boxes").errors, "give it as data.train_boxes")
    assert np.allclose(labels_of(root, train_boxes=tmp_path / "boxes")["a.jpg"].boxes, [Box(0, *BAR)])
    write_mask(tmp_path / "brush/task-1-annotation-4-by-1-tag-hole-0.png", MASK > 0)
    the_one(check_folder(root, train_masks=tmp_path / "brush").errors, "Export the project as JSON")


@pytest.mark.parametrize(
    ("rows", "result"),
    [
        ("a;hole;1.205;7,5", "could be 1205 or 1.205"),
        ("a;hole;1.205;7", "could be 1205 or 1.205"),
        ("a;hole;1.205;7.5", (1.205, 7.5)),
        ("a;hole;1,205;7,5", (1.205, 7.5)),
    ],
)
def test_a_mark_that_may_group_thousands_is_not_guessed(root, tmp_path, rows, result):
    path = write(tmp_path / "points.csv", f"image;class;x;y\n{rows}")
    if isinstance(result, str):
        the_one(check_folder(root, train_points=path).errors, result)
    else:
        assert labels_of(root, train_points=path)["a.jpg"].points == (Point(2, *result),)


@pytest.mark.parametrize("corner", ["12.5,8", "12,8"])
def test_percentages_are_refused_unless_declared_pixels(root, tmp_path, corner):
    add_photos(root, "a.jpg", size=(400, 300))
    path = write(tmp_path / "b.csv", f"image,class,x0,y0,x1,y1\na,crack,{corner},60,31\na,hole,55,40,98,77")
    assert "data.in_pixels=true" in the_one(check_folder(root, train_boxes=path).errors, "percentages")
    assert labels_of(root, train_boxes=path, in_pixels=True)["a.jpg"].boxes[1][1:5] == (55, 40, 98, 77)
    stored = RunSplit(open_folder(root).classes, True, {})
    assert (
        not open_dataset({"name": "folder", "root": root, "train_boxes": path}, split=stored)
        .as_read("train")
        .errors
    )


@pytest.mark.parametrize("key", ["train_boxes", "train_masks"])
@pytest.mark.parametrize(
    ("bbox", "cause"),
    [([0.1, 0.2, 0.5, 0.5], "fractions"), ([12.5, 8, 60, 31], "percent"), ([51, 8, 50, 31], "percent")],
)
def test_an_export_in_other_units_is_refused_too(root, tmp_path, key, bbox, cause):
    add_photos(root, "a.jpg", size=(400, 300))
    document = json.loads(coco(tmp_path).read_text())
    document["images"][0] |= {"width": 400, "height": 300}
    x, y, width, height = bbox
    outline = [[x, y, x + width, y, x, y + height]]
    document["annotations"] = [{"image_id": 0, "category_id": 1, "bbox": bbox, "segmentation": outline}] * 2
    the_one(check_folder(root, **{key: write(tmp_path / "units.json", document)}).errors, cause)


def test_labels_from_before_the_exif_rotation_are_refused(root, tmp_path):
    exif = Image.Exif()
    exif[274] = 8
    Image.new("RGB", (WIDTH, HEIGHT)).save(root / "a.jpg", exif=exif)
    write_mask(tmp_path / "few/a.png", MASK)
    boxes = write(tmp_path / "boxes.csv", "image,class,x0,y0,x1,y1\na,hole,12,4,34,14")
    for settings in (
        {"train_masks": tmp_path / "few"},
        {"train_boxes": boxes},
        {"train_points": cvat(tmp_path)},
    ):
        the_one(check_folder(root, **settings).errors, "EXIF rotation")


def test_the_folder_of_the_labelling_page(root, tmp_path):
    labels = tmp_path / "labels"
    tags = {"b.jpg": [], "v.jpg": ["crack"], "joined/new.jpg": ["hole"], "joined/copy.jpg": ["hole"]}
    write(labels / "wsseg-labels.json", {"classes": ["hole", "crack"], "tags": tags})
    add_photos(labels, "joined/new.jpg", "joined/untagged.jpg", size=(WIDTH, HEIGHT))
    shutil.copy(root / "v.jpg", labels / "joined/copy.jpg")
    for name, mask in (("masks/a.jpg", MASK), ("masks/joined/new.jpg", 0 * MASK), ("scoring/v.jpg", MASK)):
        write_mask(labels / f"{name}.png", np.array([0, 2, 1])[mask])
    write_mask(tmp_path / "earlier/a.png", MASK[::-1])
    write_mask(tmp_path / "earlier/b.png", 0 * MASK)

    photo_set = open_folder(root, train_masks=[tmp_path / "earlier", labels])
    assert tags_by_photo(photo_set) == {
        "a.jpg": {"crack", "hole"}, "b.jpg": set(), "joined/new.jpg": {"hole"}, "v.jpg": {"crack"}
    }  # fmt: skip
    masks = [record.read_labels().mask for record in photo_set.split("train")]
    assert np.array_equal(masks, [MASK, 0 * MASK, 0 * MASK])
    [scored] = photo_set.split("val")
    assert np.array_equal(scored.read_mask(), MASK) and not scored.has_labels

    write_mask(labels / "scoring/b.jpg.png", 0 * MASK)
    assert names_in(open_folder(root, train_masks=labels), "val") == ["v.jpg", "b.jpg"]


def test_the_check_draws_the_labels_where_they_lie(root, tmp_path, capsys):
    Image.new("RGB", (WIDTH, HEIGHT)).save(root / "a.jpg")
    write_mask(root / "masks/v.png", MASK * (MASK == 2))
    for _ in range(2):  # Its own pictures never become data.
        main([f"data.root={root}", f"data.train_masks={cvat(tmp_path)}", f"draw={root / 'look'}"])
    assert "look/to_learn/a.jpg, look/to_score/v.jpg (results)" in capsys.readouterr().out
    picture = np.asarray(Image.open(root / "look/to_learn/a.jpg"))[8:320:16, 8::16]
    assert np.array_equal(np.where(picture.max(2) > 50, picture.argmax(2) + 1, 0), MASK)


def test_a_coco_region_with_no_bbox_still_gives_its_box(root, tmp_path):
    document = json.loads(coco(tmp_path).read_text())
    document["annotations"][1] |= {"bbox": [], "segmentation": run_lengths(MASK == 2)}
    boxes = labels_of(root, train_boxes=write(tmp_path / "runs.json", document))["a.jpg"].boxes
    assert boxes == (Box(0, *BAR), Box(1, *SQUARE))
