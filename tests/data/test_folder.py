"""data=folder: finding photos and masks, tags from folders, and splits."""

import re
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from tests.data.files import add_photos, check_folder, names_in, open_folder, tags_by_photo, the_one
from wsseg.data import mask_names, open_dataset, write_mask


def table_of(names, tag="dog"):
    return "image,tags\n" + "".join(f'"{name}",{tag}\n' for name in names)


def test_awkward_names_are_all_read_and_get_masks_of_their_own(tmp_path):
    names = [
        "my dog (1).jpg",
        "café.jpg",
        "v1.2.final.jpg",
        "IMG.JPG",
        "a/1.jpg",
        "b/1.jpg",
        "x.jpg",
        "x.png",
    ]
    add_photos(tmp_path, *names)
    photo_set = open_folder(tmp_path, table_of(name.replace("/", "\\") for name in names), val_fraction=0)
    records = photo_set.split("train")
    assert [record.name for record in records] == sorted(names)
    assert len({record.read_photo().numpy().tobytes() for record in records}) == len(names)
    assert mask_names(names) == [
        *("my dog (1).png", "café.png", "v1.2.final.png", "IMG.png", "a/1.png", "b/1.png"),
        *("x.jpg.png", "x.png.png"),
    ]


@pytest.mark.parametrize(
    "written",
    [
        "./May/Café 1.jpg",
        "may\\café 1.JPG",
        "May/Café 1",
        "Café 1.jpg",
        "Café\u00a01.jpg",
        unicodedata.normalize("NFD", "May/Café 1.jpg"),
        "pets/May/Café 1.jpg",
        "/home/me/pets/May/Café 1.jpg",
        "C:\\Users\\me\\May\\Café 1.jpg",
        "s3://bucket/May/Café 1.jpg",
    ],
)
def test_name_as_written_finds_its_photo(tmp_path, written):
    add_photos(tmp_path / "pets", "May/Café 1.jpg", "May/2.jpg")
    assert tags_by_photo(open_folder(tmp_path / "pets", table_of([written]))) == {"May/Café 1.jpg": {"dog"}}


@pytest.mark.parametrize(
    ("photos", "rows", "message"),
    [
        (["a/1.jpg", "b/1.jpg"], ["1.jpg"], "row 2: '1.jpg' could be any of a/1.jpg, b/1.jpg"),
        (["b/1.jpg"], ["b/1.jpg", "1.jpg"], "row 3: the image '1.jpg' is missing"),
        (["b/1.jpg"], ["b/1", "./1.jpg"], "row 3: the image './1.jpg' is missing"),
        (["b/1.jpg"], ["a/1.jpg"], "row 2: the image 'a/1.jpg' is missing"),
        (["1.jpg"], ["/old/a/1.jpg", "/old/1.jpg"], "row 2: the image '/old/a/1.jpg' is missing"),
        (["1.png"], ["1.jpg"], "Did you mean 1.png?"),
        (["1.jpg", "masks/2.png"], ["masks/2.png"], "in a folder, that is not read for images"),
    ],
)
def test_row_never_tags_another_photo(tmp_path, photos, rows, message):
    add_photos(tmp_path, *photos, "z.jpg")
    the_one(open_folder(tmp_path, table_of([*rows, "z.jpg"])).faults.errors, message)


def test_table_of_another_folder_gives_one_message(tmp_path):
    add_photos(tmp_path, "a.jpg")
    with pytest.raises(
        FileNotFoundError, match="None of the 500 rows .* first has '0.jpg', .* names like 'a.jpg'"
    ):
        open_folder(tmp_path, table_of(f"{number}.jpg" for number in range(500)))


def test_photo_without_a_row_is_left_out_with_a_warning(tmp_path):
    add_photos(tmp_path, "a.jpg", "b.jpg")
    photo_set = open_folder(tmp_path, table_of(["a.jpg"]))
    assert list(tags_by_photo(photo_set)) == ["a.jpg"]
    assert "b.jpg" in the_one(photo_set.faults.warnings, "no row")


@pytest.mark.parametrize("prefix", ["", "images/"])
def test_one_folder_per_class(tmp_path, prefix):
    tags = {"Dog/1.jpg": {"Dog"}, "Dog/old/2.jpg": {"Dog"}, "007/1.jpg": {"007"}, "train/1.jpg": {"train"}}
    tags |= {"background/1.jpg": set(), "negatives/1.jpg": set(), "loose.jpg": set()}
    add_photos(tmp_path / prefix, *tags)
    photo_set = open_folder(tmp_path)
    assert photo_set.classes == ("007", "Dog", "train")
    assert tags_by_photo(photo_set) == {prefix + name: classes for name, classes in tags.items()}
    assert "loose.jpg" in the_one(photo_set.faults.warnings, "no class's folder")


def test_split_folders_above_class_folders(tmp_path):
    add_photos(tmp_path, "train/cat/1.jpg", "train/dog/1.jpg", "Valid/dog/2.jpg", "test/cat/3.jpg")
    photo_set = open_folder(tmp_path)
    assert photo_set.classes == ("cat", "dog")
    assert [names_in(photo_set, split) for split in photo_set.split_names] == [
        ["train/cat/1.jpg", "train/dog/1.jpg"],
        ["Valid/dog/2.jpg"],
        ["test/cat/3.jpg"],
    ]


def test_system_files_link_loops_and_our_own_results_are_passed_over(tmp_path):
    add_photos(tmp_path, "dog/1.jpg", ".trash/2.jpg", "runs/a/pictures/3.jpg", "guess/overlays/dog/1.jpg")
    (tmp_path / "runs/a/checkpoints").mkdir()
    (tmp_path / "__MACOSX").mkdir()
    for name in (
        ".DS_Store",
        "dog/._1.jpg",
        "__MACOSX/1.jpg",
        "runs/a/config.yaml",
        "guess/predictions.json",
    ):
        (tmp_path / name).write_bytes(b"\0\5\x16\7")
    (tmp_path / "dog/again").symlink_to(tmp_path)
    photo_set = open_folder(tmp_path)
    assert tags_by_photo(photo_set) == {"dog/1.jpg": {"dog"}}
    assert photo_set.faults.warnings == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "holds no images"),
        (["tags.csv"], "holds tags.csv but no images"),
        (["a.jpg"], "no tags.csv, and no folder of images for each class"),
        (["a.jpg", "labels.csv"], "If labels.csv holds the tags, save it as tags.csv"),
        (["May/a.jpg", "tags.xlsx"], "has tags.xlsx but no tags.csv"),
        (["pets/a.jpg", "pets/tags.csv"], "Did you mean data.root="),
        (["JPEGImages/a.jpg", "ImageSets/train.txt"], "Use data=voc"),
        (["dataset/img/a.jpg", "dataset/cls/a.mat"], "Use data=voc"),
        (["training/a-[1 0].png"], "data.format=names"),
        (["train2017/a.jpg", "annotations/instances_train2017.json"], "Use data=coco"),
    ],
)
def test_wrong_layout_is_named(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(table_of(["a.jpg"]))
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(message)):
        open_folder(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "folder"}, "Give data.root="),
        ({"name": "folder", "root": "nowhere"}, "nowhere does not exist"),
        ({"name": "folder", "root": __file__}, "is a file"),
        ({"name": "folder", "root": ".", "val_fraction": 15}, "data.val_fraction must be"),
        ({"name": "folder", "size": 3}, "Unknown key 'data.size'"),
        ({"name": "yolo"}, "choose from shapes, voc, coco, folder"),
    ],
)
def test_wrong_setting_is_named(settings, message):
    with pytest.raises((ValueError, OSError), match=message):
        open_dataset(settings)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("Train", " validation", "TEST"), {"train": "a", "val": "b", "test": "c"}),
        (("", "val", ""), {"train": "ac", "val": "b"}),
        (("train", "train", "test"), {"train": "ab", "val": "c"}),
        (("train", "train", "train"), {"train": "abc", "val": ""}),
    ],
)
def test_split_column(tmp_path, cells, expected):
    add_photos(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    photo_set = open_folder(tmp_path, "image,split,tags\na,{},dog\nb,{},dog\nc,{},dog\n".format(*cells))
    initials = {
        split: "".join(name[0] for name in names_in(photo_set, split)) for split in photo_set.split_names
    }
    assert initials == expected
    with pytest.raises(ValueError, match="has the splits train, val.* not 'dev'"):
        photo_set.split("dev")


def test_held_out_photos_stay_when_photos_are_added_or_the_folder_moves(tmp_path):
    names = [f"dog/{number}.jpg" for number in range(300)]
    add_photos(tmp_path / "old", *names[:100])
    before = open_folder(tmp_path / "old")
    fingerprint = before.fingerprint()
    root = shutil.move(tmp_path / "old", tmp_path / "new")
    assert open_folder(root).fingerprint() == fingerprint

    add_photos(root, *names[100:])
    after = open_folder(root)
    assert after.fingerprint() != fingerprint
    assert set(names_in(after, "val")) & set(names[:100]) == set(names_in(before, "val"))
    assert 30 <= len(after.split("val")) <= 60
    # Released runs depend on the draw itself.
    assert names_in(before, "val")[:3] == ["dog/13.jpg", "dog/16.jpg", "dog/21.jpg"]


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_tiny_set_has_photos_on_both_sides(tmp_path, fraction):
    add_photos(tmp_path, "dog/1.jpg", "dog/2.jpg")
    photo_set = open_folder(tmp_path, val_fraction=fraction)
    assert [len(photo_set.split(split)) for split in ("train", "val")] == [1, 1]


@pytest.mark.parametrize(
    "mask", ["masks/dog/a.png", "masks/dog/a.jpg.png", "Masks/A.PNG", "masks/a_mask.png"]
)
def test_mask_finds_its_photo(tmp_path, mask):
    add_photos(tmp_path, "dog/a.jpg", "dog/b.jpg")
    write_mask(tmp_path / mask, np.eye(6, 8))
    with_mask, without = open_folder(tmp_path, val_fraction=0).split("train")
    assert with_mask.has_mask and np.array_equal(with_mask.read_mask(), np.eye(6, 8))
    assert not without.has_mask and without.read_mask() is None


def test_masks_that_fit_no_one_photo_are_named(tmp_path):
    add_photos(tmp_path, "cat/1.jpg", "dog/1.jpg", "dog/2.jpg", "dog/3.jpg", "masks/3.jpg")
    for name in ("1.png", "2.png", "dog/2.png", "9.png"):
        write_mask(tmp_path / "masks" / name, np.zeros((6, 8)))
    report = check_folder(tmp_path)
    the_one(report.errors, "'1' could be any of cat/1.jpg, dog/1.jpg")
    the_one(report.errors, "dog/2.jpg has several masks")
    the_one(report.errors, "3.jpg: a mask must be a PNG")
    assert "9.png" in the_one(report.warnings, "match no image")


@pytest.mark.parametrize(("level", "on_untagged"), [(255, 0), (1, 255)])
def test_one_class_plus_untagged_photos(tmp_path, level, on_untagged):
    """Where the class is drawn as 1, the 255 on an untagged photo is "ignored" and not the class."""
    add_photos(tmp_path, "a.jpg", "b.jpg")
    (tmp_path / "masks").mkdir()
    diagonal = np.eye(6, 8, dtype=np.uint8)
    Image.fromarray(diagonal * level).save(tmp_path / "masks/a.png")
    Image.fromarray(diagonal * on_untagged).save(tmp_path / "masks/b.png")
    tagged, untagged = open_folder(tmp_path, "image,tags\na.jpg,crack\nb.jpg,\n", val_fraction=0).split(
        "train"
    )
    assert (tagged.tags, untagged.tags) == ((0,), ())
    assert np.array_equal(tagged.read_mask(), diagonal)
    assert np.array_equal(untagged.read_mask(), diagonal * on_untagged)
