"""data=voc."""

import re

import numpy as np
import pytest

from tests.data.files import names_in, the_one
from tests.datasets import tiny_shapes, write_voc
from wsseg.data import Box, check_dataset, open_dataset, write_mask

IDS = [f"train_{number:05d}" for number in range(4)]


@pytest.fixture
def root(tmp_path):
    return write_voc(tmp_path / "VOCdevkit" / "VOC2012", num_train=4, num_val=2)


def open_voc(root, **settings):
    return open_dataset({"name": "voc", "root": str(root), **settings})


def annotate(root, *objects, encoding="utf-8"):
    text = f'<?xml version="1.0" encoding="{encoding}"?>\r\n<annotation>{"".join(objects)}</annotation>'
    (root / "Annotations/val_00000.xml").write_bytes(text.encode(encoding))


def thing(name, box=(1, 2, 10, 20), more=""):
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
    return f"<object>{more}<name>{name}</name><bndbox>{edges}</bndbox></object>"


def test_tags_masks_and_boxes_are_those_written(root):
    photo_set, source = open_voc(root), tiny_shapes(4, 2)
    assert len(photo_set.classes) == 20
    for split in ("train", "val"):
        for record, original in zip(photo_set.split(split), source.split(split), strict=True):
            assert (record.tags, record.read_boxes()) == (original.tags, original.read_boxes())
            assert np.array_equal(record.read_mask(), original.read_mask())


@pytest.mark.parametrize("levels_up", [1, 2])
def test_root_may_lie_above_the_year(root, levels_up):
    assert open_voc(root.parents[levels_up - 1]).fingerprint() == open_voc(root).fingerprint()


@pytest.mark.parametrize(
    "line",
    [
        "/JPEGImages/{0}.jpg /SegmentationClassAug/{0}.png\n",
        "VOC2012\\JPEGImages\\{0}.jpg\tVOC2012\\SegmentationClass\\{0}.png\r\n",
        "{0}.jpg\n",
        " {0} \r\n\r\n",
        "{0}\n{0}\n",
        "{0} -1\n",
    ],
)
def test_list_variant_reads_as_bare_ids(root, line):
    fingerprint = open_voc(root).fingerprint()
    (root / "ImageSets/Segmentation/train.txt").write_bytes(
        "".join(map(line.format, IDS)).encode("utf-8-sig")
    )
    assert open_voc(root).fingerprint() == fingerprint


def test_other_lists_by_name_or_path(root, tmp_path):
    (root / "ImageSets/Segmentation/train_aug.txt").write_text(IDS[1])
    (tmp_path / "mine.txt").write_text(IDS[2])
    photo_set = open_voc(root, train_list="train_aug", val_list=str(tmp_path / "mine.txt"))
    assert names_in(photo_set, "train") + names_in(photo_set, "val") == [f"{IDS[1]}.jpg", f"{IDS[2]}.jpg"]
    with pytest.raises(FileNotFoundError, match="no list test.txt. It has: train, train_aug, val"):
        photo_set.split("test")


def test_extra_masks_fill_gaps_but_replace_none(root):
    (root / "SegmentationClass/val_00001.png").unlink()
    for name in ("val_00000", "val_00001"):
        write_mask(root / f"SegmentationClassAug/{name}.png", np.full((32, 32), 20))
    assert [bool((record.read_mask() == 20).all()) for record in open_voc(root).split("val")] == [False, True]


def test_photo_without_xml_takes_its_tags_from_its_mask(root):
    tags = [record.tags for record in open_voc(root).split("val")]
    for name in ("val_00000", IDS[0]):
        (root / f"Annotations/{name}.xml").unlink()
    records = open_voc(root).split("val")
    assert [record.tags for record in records] == tags
    assert records[0].read_boxes() is None
    assert IDS[0] in the_one(check_dataset(open_voc(root)).warnings, "tags from masks")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "iso-8859-1"])
def test_difficult_objects_are_tags_and_parts_are_not(root, encoding):
    hand = thing("hand").replace("object", "part")
    hard = thing("dog", (3.5, 1, 9, 9), "<difficult>1</difficult><pose>é</pose>")
    annotate(root, thing(" Person ", more=hand), hard, encoding=encoding)
    record = open_voc(root).split("val")[0]
    assert record.tags == (11, 14)
    assert record.read_boxes() == [Box(14, 0, 1, 10, 20), Box(11, 2.5, 0, 9, 9, difficult=True)]


def test_a_box_that_cvat_turned_may_start_outside_the_image(root):
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    annotate(root, thing("dog", (11, -5, 14, 14), turn))
    assert open_voc(root).split("val")[0].read_boxes() == [Box(11, 2, 2, 22, 6)]


def test_own_classes(root):
    (root / "classes.txt").write_text("background\nbird\nbicycle\naeroplane\nkite\n")
    annotate(root, thing("kite"), thing("bird"))
    assert open_voc(root).split("val")[0].tags == (0, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (thing("airplane"), "the nearest class is 'aeroplane'"),
        (thing(""), "<object> with no <name>"),
        (thing("dog", (9, 1, 2, 5)), "xmin <= xmax"),
        (thing("dog", ("1,5", 1, 2, 5)), "needs numbers"),
        ("<object>", "not valid XML"),
    ],
)
def test_bad_annotation_is_named(root, content, message):
    annotate(root, content)
    assert message in the_one(check_dataset(open_voc(root)).errors, "val_00000.xml")


def test_all_missing_files_are_in_one_message(root):
    for name in (f"JPEGImages/{IDS[1]}.jpg", f"Annotations/{IDS[2]}.xml", f"SegmentationClass/{IDS[2]}.png"):
        (root / name).unlink()
    photo_set = open_voc(root)
    assert len(photo_set.split("val")) == 2  # Scoring does not need the training files.
    with pytest.raises(
        ValueError, match=re.compile(f"line 2: .*{IDS[1]}.*{IDS[2]}.xml is missing", re.DOTALL)
    ):
        photo_set.split("train")


def test_root_without_one_voc_set_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no JPEGImages folder.*data=folder"):
        open_voc(tmp_path)
    for year in ("VOC2007", "VOC2010"):
        (tmp_path / year / "JPEGImages").mkdir(parents=True)
    with pytest.raises(ValueError, match="several VOC sets.*VOC2007.*VOC2010"):
        open_voc(tmp_path)
