"""Folders and files named as public data sets and tools name them."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter

from tests.data.files import add_photos, check_folder, names_in, open_folder, tags_by_photo, the_one
from tests.data.layouts import CLASSES, Plate, append, plates, save
from tests.datasets import write_coco, write_voc
from wsseg.cli import evaluate
from wsseg.data import PixelFormat, check_dataset, open_dataset, read_photo, sampled_pixel_warnings
from wsseg.data.masks import write_prediction
from wsseg.inference.image_files import list_images


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train", "eval"),
        ("TrainingSet", "ValidationSet"),
        ("xray_train", "xray_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_splits_never_become_classes(tmp_path, train, val):
    add_photos(tmp_path, f"{train}/crack/1.jpg", f"{train}/hole/2.jpg", f"{val}/hole/3.jpg")
    photo_set = open_folder(tmp_path)
    assert (photo_set.classes, names_in(photo_set, "val")) == (CLASSES, [f"{val}/hole/3.jpg"])


def test_classes_may_hold_a_split_s_word(tmp_path):
    add_photos(tmp_path, "test_tube/1.jpg", "train_station/2.jpg")
    assert open_folder(tmp_path).classes == ("test_tube", "train_station")


def test_a_share_of_a_lone_training_folder_is_held_out(tmp_path):
    add_photos(tmp_path, "train/crack/1.jpg", "train/crack/2.jpg", "test/3.jpg")
    assert len(open_folder(tmp_path).split("val")) == 1


@pytest.mark.parametrize(
    "name", ["ok_front", "Tomato___healthy", "NonDefective", "Uninfected", "no DR found", "false"]
)
def test_a_class_that_reads_as_nothing_names_the_key(tmp_path, name):
    add_photos(tmp_path, f"{name}/1.jpg", "notch/2.jpg", "nose/3.jpg")
    the_one(check_folder(tmp_path).warnings, f"data.negative_tags=[{name!r}]")


@pytest.mark.parametrize(
    ("name", "write", "folder"), [("voc", write_voc, "JPEGImages"), ("coco", write_coco, "val2017")]
)
def test_voc_and_coco_name_unlisted_files_and_take_negative_tags(tmp_path, name, write, folder):
    write(tmp_path)
    photo_set = open_dataset({"name": name, "root": tmp_path})
    assert "Unused" not in check_dataset(photo_set).origin
    add_photos(next(tmp_path.rglob(folder)), "forgotten.jpg")
    assert f"{folder}/forgotten.jpg (not in data." in check_dataset(photo_set).origin["Unused"]

    dropped = photo_set.classes[-1]
    fewer = open_dataset({"name": name, "root": tmp_path, "negative_tags": [dropped]})
    assert tags_by_photo(fewer) == {
        image: tags - {dropped} for image, tags in tags_by_photo(photo_set).items()
    }


@pytest.mark.parametrize("pattern", ["mask_{}.png", "{}_lab.png", "{}.bmp", "{}.tif", "{}_unet.png"])
def test_masks_beside_their_images_are_never_images(tmp_path, pattern):
    for plate in plates():
        save(tmp_path / plate.folder() / f"{plate.stem}.jpg", plate.photo)
        save(tmp_path / plate.folder() / pattern.format(plate.stem), plate.white)
    report = check_folder(tmp_path, val_fraction=0)
    is_true = "unet" not in pattern
    assert report.counts["train"] == (9, 3, 9 * is_true, [3, 3])
    assert any("may be predicted" in text for text in report.warnings) != is_true


def test_yolo_s_background_images_may_have_a_folder_of_their_own(tmp_path):
    add_photos(tmp_path, "images/train/a.jpg", "images/train/empty/b.jpg", "images/test/c.jpg")
    append(tmp_path / "labels/train/a.txt", "0 0.5 0.5 0.2 0.2")
    append(tmp_path / "data.yaml", "train: images/train", "test: images/test", "names: [crack]")
    photo_set = open_folder(tmp_path)
    assert tags_by_photo(photo_set) == {"images/train/a.jpg": {"crack"}, "images/train/empty/b.jpg": set()}
    the_one(photo_set.faults.warnings, "images/test/c.jpg")


def test_label_studio_s_full_export_gives_its_annotations_and_not_its_predictions(tmp_path):
    add_photos(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    crack, hole = ({"result": [{"value": {"choices": [name]}}, {"type": "relation"}]} for name in CLASSES)
    annotations = {"a": [crack], "b": [{"result": []}], "c": [{**crack, "was_cancelled": True}]}
    tasks = [
        {"data": {"image": f"/data/upload/1/0a1b2c3d-{stem}.jpg"}, "annotations": made, "predictions": [hole]}
        for stem, made in annotations.items()
    ]
    append(tmp_path / "project.json", json.dumps(tasks))
    photo_set = open_dataset({"name": "folder", "root": tmp_path, "table": "project.json"})
    assert tags_by_photo(photo_set) == {"a.jpg": {"crack"}, "b.jpg": set()}
    the_one(photo_set.faults.warnings, "c.jpg")


def write_scored_set(root, mask_of):
    """Plates with one tag, two and none, all in val, and their right masks in `root`/../guess."""
    written = [Plate(f"p{n}", tags, "val") for n, tags in enumerate([("crack",), ("hole",), CLASSES, ()])]
    for plate in written:
        save(root / "a/b" / f"{plate.stem}.png", plate.photo)
        save(root / "masks/a/b" / f"{plate.stem}.png", mask_of(plate))
        write_prediction(root.parent / "guess" / f"{plate.stem}.png", plate.mask)
        append(root / "tags.csv", f"{plate.stem},{'|'.join(plate.tags)},val", header="image,tags,split")
    return written


def score(root, predictions):
    evaluate.main(
        [f"predictions={predictions}", "data=folder", f"data.root={root}", f"out={root.parent}/out"]
    )
    return json.loads((root.parent / "out/metrics.json").read_text())


def soft(plate):
    return np.asarray(Image.fromarray(plate.white).filter(ImageFilter.GaussianBlur(0.4)))


@pytest.mark.parametrize("mask_of", [lambda plate: plate.white // 255, soft])
def test_two_tone_masks_show_the_one_tag_and_two_tags_are_flagged(tmp_path, mask_of):
    written = write_scored_set(tmp_path / "set", mask_of)
    for record, plate in zip(open_folder(tmp_path / "set").split("val"), written, strict=True):
        assert np.array_equal(record.read_mask(), plate.white if plate.tags[1:] else plate.mask)
    metrics = score(tmp_path / "set", tmp_path / "guess")
    assert metrics["miou"] == 100
    the_one(metrics["warnings"], "objects of 1 tagged images are 255")


def test_white_on_an_untagged_image_is_named(tmp_path):
    write_scored_set(tmp_path / "set", lambda _: Plate("", CLASSES, "").white)
    assert "p3.png" in the_one(check_folder(tmp_path / "set").warnings, "white on an image with no tag")


def test_predicted_masks_are_known_wherever_they_are_moved(tmp_path, capsys):
    root = tmp_path / "set"
    write_scored_set(root, lambda plate: plate.mask)
    (tmp_path / "guess").replace(root / "masks/a/c")
    for path in (root / "masks/a/c").iterdir():
        path.replace(root / "masks/a/b" / path.name)
    append(root / "stray.csv", "x")
    the_one(check_folder(root).warnings, "predicted by wsseg")
    warnings = score(root, root / "masks")["warnings"]
    assert warnings == [the_one(warnings, "predicted by wsseg"), the_one(warnings, "true masks themselves")]
    assert "stray.csv" in capsys.readouterr().out


def test_a_prediction_written_into_a_class_s_folder_leaves_its_images(tmp_path):
    add_photos(tmp_path, "crack/1.jpg", "hole/2.jpg", "hole/overlays/2.jpg")
    append(tmp_path / "hole/predictions.json", "{}")
    assert tags_by_photo(open_folder(tmp_path)) == {"crack/1.jpg": {"crack"}, "hole/2.jpg": {"hole"}}


@pytest.mark.parametrize(
    ("dtype", "odd", "is_known"), [("f4", -9999, True), ("u2", 65535, True), ("f4", -70000, False)]
)
def test_no_data_values_and_hot_pixels_cost_no_contrast_in_silence(tmp_path, dtype, odd, is_known):
    values = Plate("a", (), "").photo[..., 0].astype(dtype)
    values[0] = odd
    save(tmp_path / "crack/a.tif", values)
    photo_set = open_folder(tmp_path)
    assert (photo_set.pixels.range == (0, 255)) == is_known
    assert any("data.range" in text for text in check_dataset(photo_set).warnings) != is_known


@pytest.mark.parametrize(
    "folder", ["predictions/{}", "guess/overlays/{}", "annotations/{}", "visualizations"]
)
def test_pictures_made_from_the_images_are_no_class(tmp_path, folder):
    for name in CLASSES:
        add_photos(tmp_path, f"{name}/{name}.jpg", f"{folder.format(name)}/{name}.jpg", size=(24, 24))
    add_photos(tmp_path, "scores/pictures/worst_1.jpg")
    append(tmp_path / "scores/metrics.json", json.dumps({"tag_map": 1}))
    photo_set = open_folder(tmp_path)
    assert photo_set.classes == CLASSES
    assert folder.partition("/")[0] in the_one(photo_set.faults.warnings, "left out")


def test_a_class_that_is_named_like_masks_or_results_is_named(tmp_path):
    add_photos(tmp_path, "crack/1.jpg", "labels/2.jpg", "results/3.jpg", size=(24, 24))
    the_one(open_folder(tmp_path).faults.warnings, "labels/, results/ is read as a class")


def masks_by_stem(photo_set):
    records = (record for split in photo_set.split_names for record in photo_set.split(split))
    return {record.path.stem: record.read_mask().numpy() for record in records}


def halves(plate):
    """The plate's object, in a left and a right part."""
    middle = int(np.nonzero(plate.mask)[1].mean())
    left = plate.white * (np.arange(plate.mask.shape[1]) < middle)
    return left, plate.white - left


@pytest.mark.parametrize(
    ("image", "parts"),
    [
        ("{0}/{1}.png", ["{0}/{1}_mask.png", "{0}/{1}_mask_1.png"]),  # BUSI
        ("test/{0}/{1}.png", ["ground_truth/{0}/{1}/000.png", "ground_truth/{0}/{1}/001.png"]),  # MVTec LOCO
        ("{0}/{1}/images/{1}.png", ["{0}/{1}/masks/left.png", "{0}/{1}/masks/right.png"]),
        ("{0}/{1}_img.png", ["{0}/{1}_gt1.png", "{0}/{1}_gt2.png"]),
    ],
)
def test_the_parts_of_a_mask_are_joined_and_not_predicted(tmp_path, image, parts):
    written = [plate for plate in plates() if plate.tags]
    for plate in written:
        save(tmp_path / image.format(plate.folder(), plate.stem), plate.photo)
        for name, half in zip(parts, halves(plate), strict=True):
            save(tmp_path / name.format(plate.folder(), plate.stem), half)
    masks = masks_by_stem(open_folder(tmp_path))
    assert len(masks) == len(written)
    for plate in written:
        assert np.array_equal(masks.get(plate.stem, masks.get(f"{plate.stem}_img")), plate.mask)
    with pytest.warns(UserWarning, match="masks of other images"):
        listed = {file.name for file in list_images(tmp_path)}
    assert listed == {image.format(plate.folder(), plate.stem) for plate in written}


def test_the_parts_of_a_mask_to_train_on_are_joined(tmp_path):
    plate = Plate("a", ("crack",), "")
    save(tmp_path / "set/crack/a.png", plate.photo)
    for name, half in zip(("a_mask.png", "a_mask_1.png"), halves(plate), strict=True):
        save(tmp_path / "drawn" / name, half)
    [record] = open_folder(tmp_path / "set", train_masks=str(tmp_path / "drawn")).split("train")
    assert np.array_equal(record.read_labels().mask, plate.mask)


def test_visa_s_numbered_defects_are_its_one_class(tmp_path):
    root = tmp_path / "candle"
    for plate in plates():
        kind = "Anomaly" if plate.tags else "Normal"
        image, mask = (f"candle/Data/{folder}/{kind}/{plate.stem}.png" for folder in ("Images", "Masks"))
        save(tmp_path / image, plate.photo)
        if plate.tags:
            save(tmp_path / mask, plate.mask * 3)
        append(root / "anno.csv", f"{image},{kind},{mask if plate.tags else ''}", header="image,label,mask")
    table = {"name": "folder", "root": root, "table": "anno.csv", "negative_tags": ["normal"]}
    for settings in (table, {"name": "folder", "root": root}):
        assert "data.binary_masks=true" in check_dataset(open_dataset(settings)).errors[0]
        photo_set = open_dataset({**settings, "binary_masks": True})
        masks = masks_by_stem(photo_set)
        assert all(np.array_equal(masks[plate.stem], plate.mask > 0) for plate in plates())


def test_folders_with_blank_and_drawn_masks_are_parts_and_no_classes(tmp_path):
    for number, plate in enumerate(plates()):
        save(tmp_path / f"kos{number // 3}/{plate.stem}.jpg", plate.photo)
        save(tmp_path / f"kos{number // 3}/{plate.stem}_label.bmp", plate.white)
    the_one(check_folder(tmp_path).errors, "data.format=masks")
    photo_set = open_folder(tmp_path, format="masks", group_by="^[^/]+")
    assert photo_set.classes == ("object",) and len(photo_set.split("val")) == 3
    assert len({name.partition("/")[0] for name in names_in(photo_set, "val")}) == 1


def test_a_mask_is_never_cut_to_its_first_page(tmp_path):
    add_photos(tmp_path, "crack/a.png")
    (tmp_path / "masks").mkdir()
    tifffile.imwrite(tmp_path / "masks/a.tif", np.ones((2, 6, 8), np.uint8), photometric="minisblack")
    the_one(check_folder(tmp_path).errors, "several pages")


def test_runs_may_count_from_the_run_before(tmp_path):
    add_photos(tmp_path, "a.png")
    [record] = open_folder(tmp_path, "ImageId, EncodedPixels\na, 7 2 4 2 4 1\n").split("train")
    with pytest.raises(ValueError, match="data.relative_runs=true"):
        record.read_mask()
    [record] = open_folder(tmp_path, relative_runs=True).split("train")
    assert np.flatnonzero(record.read_mask().T).tolist() == [7, 8, 13, 14, 19]


@pytest.mark.parametrize(
    ("table", "tags", "warning"),
    [
        ("ImageID,LabelName,Confidence\na,x,0.9\na,y,0.1\nb,y,0.5\n", {"a": "x", "b": "y"}, None),
        ("image,tags\na,1 0\nb,5\n", {"a": "01", "b": "5"}, "tag_separator"),
        ("annotation_id,annotator,choice,image\n1,1,x,a\n,,,b\n", {"a": "x"}, "b.png"),
        ("annotation_id,annotator,choice,image\n1,1,x,a\n2,2,y,a\n3,1,,b\n", {"a": "xy", "b": ""}, "differ"),
    ],
)
def test_rows_that_are_unsure_or_unlabelled_give_no_tag_in_silence(tmp_path, table, tags, warning):
    add_photos(tmp_path, "a.png", "b.png")
    photo_set = open_folder(tmp_path, table)
    assert tags_by_photo(photo_set) == {f"{stem}.png": set(own) for stem, own in tags.items()}
    assert the_one(photo_set.faults.warnings, warning) if warning else not photo_set.faults.warnings


def test_deep_ppm_and_signed_bytes_keep_their_contrast(tmp_path):
    levels = np.arange(256).reshape(16, 16)
    ppm, tiff = tmp_path / "ppm/crack/a.ppm", tmp_path / "tiff/crack/a.tif"
    for path in (ppm, tiff):
        path.parent.mkdir(parents=True)
    ppm.write_bytes(b"P6 16 16 65535\n" + np.dstack([levels * 4095 // 255] * 3).astype(">u2").tobytes())
    tifffile.imwrite(tiff, (levels - 128).astype(np.int8))
    for path in (ppm, tiff):
        assert np.array_equal(open_folder(path.parents[1]).split("train")[0].read_photo()[0], levels)


def test_what_is_lost_on_the_way_to_a_trained_model_is_named(tmp_path):
    dark = np.arange(64, dtype=np.uint16).reshape(8, 8)
    save(tmp_path / "crack/a.png", dark)
    thermal = PixelFormat(range=(29_000, 30_000))
    photo_set = open_dataset({"name": "folder", "root": tmp_path}, thermal)
    the_one(sampled_pixel_warnings(photo_set, photo_set.split("train")), "data.range")
    with pytest.warns(UserWarning, match="a.png is nearly flat in the range 29000 to 30000"):
        read_photo(tmp_path / "crack/a.png", thermal)

    save(tmp_path / "b.png", np.dstack([dark.astype(np.uint8)] * 4))
    with pytest.warns(UserWarning, match="taken for transparency"):
        read_photo(tmp_path / "b.png")
    append(tmp_path / "c.jp2", "")
    with pytest.warns(UserWarning, match="passed over: c.jp2"):
        assert len(list_images(tmp_path)) == 2


def test_predictions_that_are_mostly_white_are_not_empty(tmp_path):
    for plate in write_scored_set(tmp_path / "set", lambda plate: plate.mask):
        save(tmp_path / "flood" / f"{plate.stem}.png", np.full_like(plate.mask, 255))
    metrics = score(tmp_path / "set", tmp_path / "flood")
    assert metrics["foreground_miou"] > 0
    assert metrics["warnings"] == [the_one(metrics["warnings"], "black and white")]
