"""Each layout is read whole, and whatever is not read is named."""

import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from tests.data import layouts
from tests.data.files import (
    ROUNDS,
    add_photos,
    check_folder,
    damaged,
    names_in,
    open_folder,
    tags_by_photo,
    the_one,
)
from tests.data.layouts import CLASSES, EXTENTS, LAYOUTS, ONE_TAG, append, plates, save
from wsseg.data import check_dataset, open_dataset, write_mask

MIXED = (("crack",), ("hole",), ("crack", "hole"), ())


def write(root, layout):
    written = plates() if layout in ONE_TAG else plates(MIXED)
    for plate in written:
        layout(root, plate)
    return {plate.stem: plate for plate in written}


def open_layout(root, layout):
    if layout is layouts.sbd:
        return open_dataset({"name": "voc", "root": root})
    return open_folder(root, format="names" if layout is layouts.flags_in_names else "auto")


def stem_of(record):
    return Path(record.name).stem.partition("-")[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_read_whole(tmp_path, layout):
    written = write(tmp_path, layout)
    photo_set = open_layout(tmp_path, layout)
    assert photo_set.classes == CLASSES
    assert {
        stem_of(record): (tuple(CLASSES[tag] for tag in record.tags), split)
        for split in photo_set.split_names
        for record in photo_set.split(split)
    } == {stem: (plate.tags, plate.split) for stem, plate in written.items()}
    for record in pickle.loads(pickle.dumps(photo_set.split("val"))):
        plate, boxes = written[stem_of(record)], record.read_boxes()
        assert record.has_mask == ("masks" in LAYOUTS[layout]) and (boxes is None) != (
            "boxes" in LAYOUTS[layout]
        )
        assert not record.has_mask or np.array_equal(record.read_mask(), plate.mask)
        expected = [(CLASSES.index(tag), *EXTENTS[tag]) for tag in plate.tags]
        short = (
            (0, 0, 0, 1, 1) if layout is layouts.yolo_polygons else 0
        )  # A box spans the polygon's corners.
        assert (
            boxes is None or not expected or np.allclose(np.add([box[:5] for box in boxes], short), expected)
        )
        assert boxes is None or len(boxes) == len(expected)
    report = check_dataset(photo_set, decode=True)
    assert report.errors == []
    assert [text for text in report.warnings if "too few" not in text and "mask" not in text] == []
    assert not any(record.has_labels for record in photo_set.split("train"))


STRAYS = ["notes.docx", "extra/depth.npy", "train/scan.nii.gz", "labels/lost.txt", "sizes.csv", "README.txt"]
STRAYS += ["preview.jpg", "misc/shot.jpg", "masks/orphan.png", "train/lone_mask.png", "notes/seen.md"]
STRAYS += ["scores/pictures/worst.jpg", "guess/masks/guessed.png", "test/blind.jpg", "val/clip.mp4"]


@pytest.mark.parametrize("seed", range(60))
def test_no_file_is_left_unaccounted_for(tmp_path, seed):
    """A file is an image, or is named in the report, or else the data set is not the same without it."""
    rng = random.Random(seed)
    layout = [layout for layout in LAYOUTS if layout is not layouts.sbd][seed % (len(LAYOUTS) - 1)]
    write(tmp_path, layout)
    strays = rng.sample(STRAYS, 3)
    for name in strays:
        if name.endswith((".jpg", ".png")):
            plate = layouts.Plate(name, ("hole",), "")
            save(tmp_path / name, plate.white if name.endswith(".png") else plate.photo)
        else:
            append(tmp_path / name, "text")
    for mark in {"scores": ("metrics.json", "report.html"), "guess": ("predictions.json",)}.items():
        for name in mark[1] if (tmp_path / mark[0]).exists() else ():
            append(tmp_path / mark[0] / name, "{}")

    def read():
        try:
            photo_set = open_layout(tmp_path, layout)
        except (ValueError, OSError) as error:
            return str(error), [], ()
        records = [r for split in photo_set.split_names for r in photo_set.split_with_faults(split).records]
        said = str([*photo_set.faults.errors, *photo_set.faults.warnings, photo_set.origin.get("Unused")])
        return said, records, photo_set.classes

    said, records, classes = read()
    # A folder of photographs may be a class, but one that holds splits is not taken for one in silence.
    assert records and all(f"{name}/ is read as a class" in said for name in {*classes} - {*CLASSES, "misc"})
    used = {record.path for record in records} | {record.mask.path for record in records if record.mask}
    for path in sorted(path for path in tmp_path.rglob("*") if path.is_file() and path not in used):
        name = path.relative_to(tmp_path).as_posix()
        folders = [f"{folder.as_posix()}/" for folder in Path(name).parents[:-1]]
        is_named = name in said or any(f"{folder}{end}" in said for folder in folders for end in (" (", ","))
        if not (is_named or (name.startswith("SegmentationObject/") and "single objects" in said)):
            content = path.read_bytes()
            path.write_bytes(b"\xff")
            assert read() != (said, records, classes), f"{layout.__name__}: {name}"
            path.write_bytes(content)


def test_mvtec_s_defects_are_shared_out_so_that_there_is_something_to_learn(tmp_path):
    for plate in plates():
        split = "test" if plate.tags or plate.split == "val" else "train"
        save(tmp_path / "tile" / split / plate.folder("good") / f"{plate.stem}.png", plate.photo)
        if plate.tags:
            save(tmp_path / "tile/ground_truth" / plate.folder() / f"{plate.stem}_mask.png", plate.white)
    for root in (tmp_path, tmp_path / "tile"):
        report = check_folder(root)
        assert (report.classes, report.errors) == (CLASSES, [])
        assert (report.counts["train"].per_class, report.counts["val"]) == ([2, 2], (3, 1, 3, [1, 1]))
        the_one(report.warnings, "shared out")
    add_photos(tmp_path, "wood/train/good/1.png", "wood/test/knot/1.png")
    with pytest.raises(ValueError, match="several data sets.*tile, wood.*data.root="):
        open_folder(tmp_path)


def test_cvat_s_colours_are_read_as_voc_too(tmp_path):
    written = write(tmp_path, layouts.cvat)
    photo_set = open_dataset({"name": "voc", "root": tmp_path})
    assert photo_set.classes == CLASSES
    assert all(np.array_equal(r.read_mask(), written[stem_of(r)].mask) for r in photo_set.split("val"))


def test_good_is_a_class_until_the_key_says_otherwise(tmp_path):
    add_photos(tmp_path, "crack/1.jpg", "Good/2.jpg")
    photo_set = open_folder(tmp_path)
    assert photo_set.classes == ("crack", "Good")
    the_one(check_dataset(photo_set).warnings, "data.negative_tags=['Good']")
    photo_set = open_folder(tmp_path, negative_tags=["good", "fine"])
    assert tags_by_photo(photo_set) == {"crack/1.jpg": {"crack"}, "Good/2.jpg": set()}
    assert photo_set.faults.warnings == ["data.negative_tags: no image has the tag 'fine'."]


def test_photographs_are_never_taken_for_masks(tmp_path):
    names = ["mask/1.png", "no_mask/1.png", "no_mask/1.jpg", "no_mask/1_mask.png", "labels/1.png"]
    add_photos(tmp_path, *names, size=(24, 24))
    assert tags_by_photo(open_folder(tmp_path)) == {name: {name.partition("/")[0]} for name in names}


def test_images_of_a_split_with_no_classes_are_left_out(tmp_path):
    add_photos(tmp_path, "cat/1.jpg", "dog/2.jpg", "test/3.jpg")
    photo_set = open_folder(tmp_path)
    assert (photo_set.classes, list(tags_by_photo(photo_set)).count("test/3.jpg")) == (("cat", "dog"), 0)
    assert "test/3.jpg" in the_one(photo_set.faults.warnings, "left out")
    assert open_folder(tmp_path, ignore="Test/").faults.warnings == []


def test_predicted_masks_are_never_taken_for_true_ones(tmp_path):
    add_photos(tmp_path, "dog/1.jpg", "overlays/dog/1.jpg")
    write_mask(tmp_path / "masks/dog/1.png", np.eye(6, 8))
    append(tmp_path / "predictions.json", json.dumps({"classes": ["dog"]}))
    photo_set = open_folder(tmp_path)
    assert [record.has_mask for record in photo_set.split("train")] == [False]
    the_one(photo_set.faults.warnings, "data.masks=masks")
    assert open_folder(tmp_path, masks="masks").split("train")[0].has_mask


@pytest.mark.parametrize("folder", ["few", "dog"])
def test_labels_inside_the_root_are_neither_images_nor_a_class(tmp_path, folder):
    add_photos(tmp_path, "dog/1.jpg", "dog/2.jpg")
    if folder == "few":
        write_mask(tmp_path / "few/1.png", np.eye(6, 8))
    else:
        append(
            tmp_path / "dog/1.json",
            json.dumps({"shapes": [{"label": "dog", "shape_type": "point", "points": [[2, 2]]}]}),
        )
    photo_set = open_folder(tmp_path, val_fraction=0, train_masks=folder)
    assert (names_in(photo_set, "train"), photo_set.faults.warnings) == (["dog/1.jpg", "dog/2.jpg"], [])
    assert [record.has_labels for record in photo_set.split("train")] == [True, False]


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_white_is_the_one_tag_and_soft_edges_are_cut_at_half(tmp_path, suffix, mode):
    plate = layouts.Plate("a", ("hole",), "val")
    soft = Image.fromarray(plate.white).filter(ImageFilter.GaussianBlur(0.7))
    save(tmp_path / "a.png", plate.photo)
    (tmp_path / "masks").mkdir()
    soft.convert(mode).save(tmp_path / f"masks/a.{suffix}", quality=100)
    (record,) = open_folder(tmp_path, "image,tags\na.png,hole\n", "crack\nhole").split("train")
    assert np.array_equal(record.read_mask(), (np.asarray(soft) >= 128) * 2)


def test_greys_that_stand_for_classes_are_not_cut_at_half(tmp_path):
    plate = layouts.Plate("a", CLASSES, "val")
    save(tmp_path / "a.png", plate.photo)
    save(tmp_path / "masks/a.png", np.array([0, 128, 255], np.uint8)[plate.mask])
    the_one(check_folder(tmp_path, "image,tags\na.png,hole\n").errors, "holds the value 128")


@pytest.mark.parametrize(
    ("line", "message"),
    [("5 0.5 0.5 0.1 0.1", "has the class 5"), ("0 12 12 4 4", "in fractions"), ("0 0.5", "in fractions")],
)
def test_bad_yolo_line_is_named(tmp_path, line, message):
    write(tmp_path, layouts.yolo_polygons)
    append(tmp_path / "train/labels/plate_0.txt", line)
    assert "plate_0.txt, line 2" in the_one(check_folder(tmp_path).errors, message)


@pytest.mark.parametrize(
    ("layout", "name", "edit"),
    [
        (layouts.roboflow_tags, "valid/_classes.csv", lambda text: text.replace("filename", "FILENAME")),
        (layouts.yolo_polygons, "data.yaml", lambda text: "\ufeff" + text.replace("\n", "\r")),
        (layouts.imagefolder, "data/train/metadata.jsonl", lambda text: text.replace("[1]", "[1.0]")),
        (layouts.cvat, "labelmap.txt", lambda text: "\ufeff" + text.replace("::\n", "\r\n")),
    ],
)
def test_export_that_was_saved_again_reads_the_same(tmp_path, layout, name, edit):
    write(tmp_path, layout)
    before, text = open_folder(tmp_path).fingerprint(), (tmp_path / name).read_text()
    assert edit(text) != text
    (tmp_path / name).write_bytes(edit(text).encode())
    assert open_folder(tmp_path).fingerprint() == before


def test_label_map_with_a_broken_colour_is_named(tmp_path):
    write(tmp_path, layouts.cvat)
    append(tmp_path / "labelmap.txt", "rust:0,,0::")
    with pytest.raises(ValueError, match="labelmap.txt, line 5"):
        open_folder(tmp_path)


def test_anomalib_s_masks_belong_to_the_faulty_namesake(tmp_path):
    faulty, sound = layouts.Plate("a", ("crack",), ""), layouts.Plate("b", (), "")
    for name, pixels in (("abnormal", faulty.photo), ("normal", sound.photo), ("mask", faulty.white)):
        save(tmp_path / name / "000.png", pixels)
    photo_set = open_folder(tmp_path, val_fraction=0)
    assert tags_by_photo(photo_set) == {"abnormal/000.png": {"abnormal"}, "normal/000.png": set()}
    assert np.array_equal(
        [record.read_mask() for record in photo_set.split("train")], [faulty.mask, sound.mask]
    )


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (layouts.yolo_polygons, "data.yaml"),
        (layouts.yolo_polygons, "valid/labels/v.txt"),
        (layouts.cvat, "labelmap.txt"),
        (layouts.roboflow_masks, "valid/_classes.csv"),
        (layouts.imagefolder, "data/validation/metadata.jsonl"),
        (layouts.run_lengths, "tags.csv"),
    ],
)
@pytest.mark.slow
def test_damaged_export_is_usable_or_refused(tmp_path, layout, name):
    for stem, split in (("t", "train"), ("v", "val")):
        layout(tmp_path, layouts.Plate(stem, CLASSES, split))
    content, rng, outcomes = (tmp_path / name).read_bytes(), random.Random(name), set()
    for version in [content, *(damaged(content, rng) for _ in range(ROUNDS // 2))]:
        (tmp_path / name).write_bytes(version)
        try:
            photo_set = open_folder(tmp_path)
        except (ValueError, OSError) as error:
            assert tmp_path.name in str(error) or Path(name).name in str(error)
            outcomes.add(False)
        else:
            outcomes.add(not check_dataset(photo_set, decode=True).errors)
    assert outcomes == {True, False}


@pytest.mark.parametrize("folder", ["drawn", "predicted_masks"])
def test_masks_of_unknown_origin_are_neither_a_class_nor_the_truth(tmp_path, folder):
    for plate in plates():
        save(tmp_path / plate.folder() / f"{plate.stem}.jpg", plate.photo)
        save(tmp_path / folder / f"{plate.stem}.png", plate.mask)
    report = check_folder(tmp_path)
    assert (report.classes, report.counts["train"].with_mask) == (CLASSES, 0)
    assert f"{folder}/" in the_one(report.warnings, "data.masks")
    assert all(record.has_mask for record in open_folder(tmp_path, masks=folder).split("train"))


@pytest.mark.parametrize("masks", ["export", "export/SegmentationClass"])
def test_cvat_s_masks_score_a_tagged_folder(tmp_path, masks):
    written = write(tmp_path / "export", layouts.cvat)
    (tmp_path / "export/JPEGImages").rename(tmp_path / "data")
    table = "image,tags\n" + "".join(f"{stem},{'|'.join(plate.tags)}\n" for stem, plate in written.items())
    records = open_folder(tmp_path / "data", table, "hole\ncrack", masks=tmp_path / masks).split("train")
    assert all(np.array_equal(r.read_mask(), np.array([0, 2, 1])[written[stem_of(r)].mask]) for r in records)


def test_a_label_map_may_name_the_white_of_grey_masks(tmp_path):
    plate = layouts.Plate("a", ("crack",), "")
    save(tmp_path / "images/a.jpg", plate.photo)
    save(tmp_path / "masks/a.png", plate.white)
    append(tmp_path / "labelmap.txt", "background:0,0,0::", "crack:255,255,255::")
    [record] = open_folder(tmp_path).split("train")
    assert record.tags == (0,) and np.array_equal(record.read_mask(), plate.mask)
