"""data=coco."""

import json
import pickle

import numpy as np
import pytest

from tests.data.files import add_photos, the_one
from tests.datasets import run_lengths, tiny_shapes, write_coco
from wsseg.data import Box, check_dataset, open_dataset

coco_masks = pytest.importorskip("pycocotools.mask")

CROWD = np.zeros((6, 8), bool)
CROWD[3:, 2:] = True


@pytest.fixture
def document():
    """A dog partly in front of a crowd of people, and a photo of nothing."""
    return {
        "categories": [{"id": 18, "name": "dog"}, {"id": 1, "name": "person"}, {"id": 90, "name": "kite"}],
        "images": [
            {"id": 7, "file_name": "a.jpg", "height": 6, "width": 8},
            {"id": 9, "file_name": "b.jpg", "height": 6, "width": 8},
        ],
        "annotations": [
            {
                "image_id": 7,
                "category_id": 18,
                "bbox": [0, 0, 4, 4],
                "segmentation": [[0, 0, 4, 0, 4, 4, 0, 4]],
            },
            {
                "image_id": 7,
                "category_id": 1,
                "bbox": [2, 3, 6, 3],
                "segmentation": run_lengths(CROWD),
                "iscrowd": 1,
            },
        ],
    }


def open_document(root, document):
    add_photos(root, "photos/a.jpg", "photos/b.jpg")
    (root / "all.json").write_text(
        json.dumps(document) if isinstance(document, dict) else document, "utf-8-sig"
    )
    files = {"train_annotations": "all.json", "train_photos": "photos"}
    files |= {"val_annotations": "all.json", "val_photos": "photos"}
    return open_dataset({"name": "coco", "root": str(root), **files})


def compressed(region):
    encoded = coco_masks.encode(np.asfortranarray(region, np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


@pytest.mark.parametrize("form", ["plain", "compressed", "numbers as text"])
def test_classes_are_contiguous_crowds_ignored_and_empty_photos_kept(tmp_path, document, form):
    if form == "compressed":
        document["annotations"][1]["segmentation"] = compressed(CROWD)
    elif form == "numbers as text":
        document = json.loads(json.dumps(document), parse_int=str)
    photo_set = open_document(tmp_path, document)
    busy, empty = pickle.loads(pickle.dumps(photo_set.split("val")))  # as they reach a worker
    expected = CROWD * 255
    expected[:4, :4] = 2
    assert photo_set.classes == ("person", "dog", "kite")
    assert (busy.tags, empty.tags) == ((0, 1), ())
    assert np.array_equal(busy.read_mask(), expected)
    assert busy.read_boxes() == (Box(1, 0, 0, 4, 4), Box(0, 2, 3, 8, 6, difficult=True))
    assert np.array_equal(empty.read_mask(), np.zeros((6, 8))) and empty.read_boxes() == ()


def test_standard_layout_gives_what_was_written(tmp_path):
    photo_set, source = open_dataset({"name": "coco", "root": write_coco(tmp_path)}), tiny_shapes()
    assert photo_set.classes == source.classes
    assert check_dataset(photo_set, decode=True).errors == []
    for split in ("train", "val"):
        for record, original in zip(photo_set.split(split), source.split(split), strict=True):
            assert (record.tags, list(record.read_boxes())) == (original.tags, original.read_boxes())
            assert np.array_equal(record.read_mask(), original.read_mask())


def test_photos_under_images_and_no_val_file(tmp_path):
    write_coco(tmp_path / "set", num_train=2, num_val=0)
    (tmp_path / "set/annotations/instances_val2017.json").unlink()
    (tmp_path / "set/images").mkdir()
    (tmp_path / "set/train2017").rename(tmp_path / "set/images/train2017")
    report = check_dataset(open_dataset({"name": "coco", "root": tmp_path / "set", "val_annotations": None}))
    assert (report.errors, report.counts["train"].photos, report.counts["val"].photos) == ([], 2, 0)


def test_small_object_lies_in_front_of_a_large_one(tmp_path, document):
    document["annotations"][1] |= {"iscrowd": 0, "segmentation": run_lengths(np.ones((6, 8), bool))}
    assert open_document(tmp_path, document).split("val")[0].read_mask()[0].tolist() == [2] * 4 + [1] * 4


def test_file_of_boxes_alone_gives_tags_and_no_masks(tmp_path, document):
    for annotation in document["annotations"]:
        annotation["segmentation"] = []
    records = open_document(tmp_path, document).split("val")
    assert [(record.tags, record.has_mask) for record in records] == [((0, 1), False), ((), False)]


def test_name_cannot_lead_an_output_out_of_its_folder(tmp_path, document):
    document["images"][0]["file_name"] = "..\\photos\\a.jpg"
    record = open_document(tmp_path, document).split("val")[1]
    assert (record.name, record.read_photo().shape) == ("photos/a.jpg", (3, 6, 8))


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("images", {"file_name": "gone.jpg"}, "gone.jpg is missing"),
        ("images", {"file_name": "a.jpg"}, "listed twice"),
        ("images", {"id": 7}, "two images have the same id"),
        ("images", {"height": 8, "width": 6}, "b.jpg is 6x8, but the upright image is 8x6"),
        ("images", {"height": None}, "height and width must be whole numbers"),
        ("annotations", {"image_id": 8}, "the image id 8"),
        ("annotations", {"category_id": 2}, "the category id 2"),
        ("annotations", {"bbox": [0, 0, None, 1]}, "a bbox must be [x, y, width, height]"),
        ("annotations", {"bbox": [0, 0, -1, 1]}, "a bbox must be"),
        ("annotations", {"segmentation": [[0, 0, 1e9, 0, 4, 4]]}, "in or near the image"),
        ("annotations", {"segmentation": {"size": [6, 8], "counts": [5, 5]}}, "do not add up"),
        ("annotations", {"segmentation": {"size": [8, 6], "counts": [48]}}, "its size is [8, 6]"),
        ("annotations", {"segmentation": {"size": [6, 8], "counts": "5~"}}, "damaged"),
    ],
)
def test_bad_entry_is_named(tmp_path, document, section, change, message):
    document[section][1] |= change
    the_one(check_dataset(open_document(tmp_path, document)).errors, message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"images": [', "not valid JSON"),
        ('[{"image_id": 1}]', "not a COCO instances file"),
        ('{"images": [], "annotations": [], "categories": [{"id": 1, "name": null}]}', "needs a name"),
    ],
)
def test_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"all.json.*{message}"):
        open_document(tmp_path, text)


def test_missing_file_names_its_key(tmp_path):
    with pytest.raises(FileNotFoundError, match="instances_val2017.json is missing.*data.val_annotations="):
        open_dataset({"name": "coco", "root": tmp_path})
