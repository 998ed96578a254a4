"""What is written is what is read; what is damaged is read or named, and never crashes a reader."""

import csv
import io
import json
import random
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from tests.data.files import ROUNDS, add_photos, damaged, open_folder, tags_by_photo
from tests.datasets import run_lengths, write_coco, write_folder, write_voc
from wsseg.data import check_dataset, mask_names, open_dataset, read_mask, read_photo, write_mask
from wsseg.data.files import fold
from wsseg.data.masks.drawings import _expand_counts

PHOTOS = ["a.jpg", "b c.JPG", "é,ü;.jpg", 'say "x".jpg', "x/1.jpg", "y/1.jpg"]
CLASSES = ["dog", "hot dog", "Na", "None", "007", "=1+1", "<b>", "猫", '12" pizza', "it's"]
SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=40)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    add_photos(root, *PHOTOS)
    return root


@settings(max_examples=150)
@given(
    tags=st.fixed_dictionaries(dict.fromkeys(PHOTOS, st.sets(st.sampled_from(CLASSES), max_size=3))),
    layout=st.sampled_from(["cells", "rows", "flags"]),
    delimiter=st.sampled_from(",;\t|"),
    separator=st.sampled_from([",", ", ", ";", "|", " | "]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from([[], [["My photos"]], [["Tags", "May"], []]]),
    mark=st.sampled_from(["", "\ufeff"]),
    rng=st.randoms(use_true_random=False),
)
def test_any_saved_table_gives_its_tags(
    photos, tags, layout, delimiter, separator, line_end, quoting, title, mark, rng
):
    tags["a.jpg"].add("dog")
    header, rows = {
        "cells": (["Image", "Tags"], [[name, separator.join(sorted(tags[name]))] for name in tags]),
        "rows": (["image", "tag"], [[name, tag] for name in tags for tag in sorted(tags[name]) or [""]]),
        "flags": (
            ["IMAGE", *CLASSES],
            [[name, *(int(tag in tags[name]) for tag in CLASSES)] for name in tags],
        ),
    }[layout]
    rows += [[], ["", ""]]
    rng.shuffle(rows)
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_end, quoting=quoting).writerows(
        [*title, header, *rows]
    )
    assert tags_by_photo(open_folder(photos, mark + text.getvalue())) == tags


@given(arrays(np.uint8, SHAPES))
def test_any_mask_is_read_as_written(values):
    write_mask("mask.png", values)
    assert np.array_equal(read_mask("mask.png"), values)


@given(arrays(bool, SHAPES))
def test_compressed_run_lengths_expand_to_the_plain_ones(region):
    coco_masks = pytest.importorskip("pycocotools.mask")
    text = coco_masks.encode(np.asfortranarray(region, np.uint8))["counts"].decode()
    assert _expand_counts(text) == run_lengths(region)["counts"]


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from(
            [
                "a" + "".join(parts)
                for parts in product(["", ".jpg", ".png"], [".jpg", ".png"], [".jpg", ".png"])
            ]
            + ["a.jpg", "a.png"]
        ),
        unique=True,
    )
)
def test_no_two_photos_share_a_mask_name(names):
    assert len(set(map(fold, mask_names(names)))) == len(names)


def is_usable(settings):
    """False if the data is refused. Data that passes the check must then be readable in full."""
    try:
        photo_set = open_dataset(settings)
    except (ValueError, OSError) as error:
        assert settings["root"].name in str(error) or "tags.csv" in str(error)
        return False
    report = check_dataset(photo_set, decode=True)
    if report.errors:
        return False
    for record in (record for split in photo_set.split_names for record in photo_set.split(split)):
        photo, mask = record.read_photo(), record.read_mask()
        assert mask is None or mask.shape == photo.shape[1:]
        labels = [*record.tags, *(box.label for box in record.read_boxes() or ())]
        assert all(0 <= label < len(photo_set.classes) for label in labels)
    return True


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("folder", "tags.csv"),
        ("folder", "classes.txt"),
        ("folder", "photos/val_00000.jpg"),
        ("folder", "masks/photos/val_00000.png"),
        ("voc", "ImageSets/Segmentation/val.txt"),
        ("voc", "Annotations/val_00000.xml"),
        ("coco", "annotations/instances_val2017.json"),
    ],
)
@pytest.mark.slow
def test_damaged_file_is_usable_or_refused(tmp_path, layout, name):
    root = {"folder": write_folder, "voc": write_voc, "coco": write_coco}[layout](
        tmp_path, num_train=1, num_val=2, size=16
    )
    content, rng = (root / name).read_bytes(), random.Random(name)
    outcomes = set()
    for version in [content, *(damaged(content, rng) for _ in range(ROUNDS))]:
        (root / name).write_bytes(version)
        outcomes.add(is_usable({"name": layout, "root": root}))
    assert outcomes == {True, False}


@pytest.mark.slow
def test_coco_with_a_wrong_value_anywhere_is_usable_or_refused(tmp_path):
    path = write_coco(tmp_path, num_train=1, num_val=1, size=16) / "annotations/instances_val2017.json"
    text, rng = path.read_text(), random.Random(0)
    wrong = [None, True, -1, 0.5, 1e30, 10**30, float("nan"), "", "x", [], [[]], [1], [[1], 2], {}, {"a": 1}]
    outcomes = set()
    for _ in range(3 * ROUNDS):
        document = parent = json.loads(text)
        if rng.random() < 0.5:
            document["annotations"][0]["segmentation"] = [[1, 1, 9, 1, 9, 9]]
        while True:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not isinstance(parent[key], dict | list) or rng.random() < 0.2:
                break
            parent = parent[key]
        parent[key] = rng.choice(wrong)
        path.write_text(json.dumps(document))
        outcomes.add(is_usable({"name": "coco", "root": tmp_path}))
    assert outcomes == {True, False}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["png", "bmp", "gif", "tif", "webp", "ppm"])
def test_damaged_photo_is_read_or_named(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    add_photos(tmp_path, path.name)
    content, rng = path.read_bytes(), random.Random(suffix)
    for _ in range(ROUNDS):
        path.write_bytes(damaged(content, rng))
        try:
            assert len(read_photo(path)) == 3
        except ValueError as error:
            assert path.name in str(error)
