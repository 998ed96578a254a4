"""What becomes a class or a tag, in which order, and whether there is a background."""

import shutil

import numpy as np
import pytest

from tests.data.files import add_photos, check_folder, names_in, open_folder, tags_by_photo, the_one
from tests.data.layouts import CLASSES, plates, save
from wsseg.data import check_dataset, write_mask

MIXED = (("crack",), ("hole",), CLASSES, ())


@pytest.fixture
def root(tmp_path):
    add_photos(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    return tmp_path


@pytest.mark.parametrize(
    "ordered", [("2", "9", "10"), ("-1", "0.25", "0.5"), ("grade 2", "grade 10", "rust")]
)
def test_numbers_keep_their_order(root, ordered):
    assert open_folder(root, "image,tags\na,{2}\nb,{0}\nc,{1}".format(*ordered)).classes == ordered


def test_a_number_that_pandas_made_a_float_is_the_same_class(root):
    records = open_folder(root, "image,tags\na,2\nb,2.0\nc,10", val_fraction=0).split("train")
    assert [record.tags for record in records] == [(0,), (0,), (1,)]


@pytest.mark.parametrize("mark", ["\uff0c", "\u3001", "\uff1b"])
def test_full_width_marks_separate_tags(root, mark):
    assert open_folder(root, f"image,tags\na,猫{mark}犬\nb,犬\nc,").classes == ("犬", "猫")


def test_tags_of_two_words_stay_whole_under_any_heading(root):
    photo_set = open_folder(root, "image_name,tags\na,early blight\nb,late blight\nc,")
    assert (photo_set.classes, photo_set.faults.warnings) == (("early blight", "late blight"), [])


@pytest.mark.parametrize("mark", ["NA", "#N/A", "nan", "NULL"])
def test_a_mark_for_an_empty_cell_is_a_class_only_if_listed(root, mark):
    photo_set = open_folder(root, f"image,tags\na,dog\nb,{mark}\nc,")
    assert tags_by_photo(photo_set) == {"a.jpg": {"dog"}, "b.jpg": set(), "c.jpg": set()}
    the_one(photo_set.faults.warnings, "classes.txt")
    assert tags_by_photo(open_folder(root, None, f"dog\n{mark}"))["b.jpg"] == {mark}


@pytest.mark.parametrize(
    "heading", ["fold", "kfold", "Reviewed", "is_duplicate", "holdout", "cv_fold", "split_idx"]
)
def test_bookkeeping_is_a_class_only_if_listed(root, heading):
    photo_set = open_folder(root, f"image,dent,{heading}\na,1,0\nb,0,1\nc,1,1")
    assert photo_set.classes == ("dent",)
    the_one(photo_set.faults.warnings, repr(heading))
    assert open_folder(root, None, f"dent\n{heading}").classes == ("dent", heading)


def test_a_flag_may_give_the_split(root):
    photo_set = open_folder(root, "image,dent,is_test\na,1,0\nb,0,0\nc,1,1")
    assert (photo_set.classes, names_in(photo_set, "val")) == (("dent",), ["c.jpg"])


@pytest.mark.parametrize("heading", ["train", "Val", "test", "valid", "test_set"])
def test_a_flag_with_a_split_s_bare_name_needs_its_role_given(root, heading):
    for table in (f"image,tags,{heading}\na,dent,1\nb,,0", f"image,dent,{heading}\na,1,1\nb,0,0"):
        with pytest.raises(ValueError, match=rf"data.columns.split=\[{heading}\].*classes.txt"):
            open_folder(root, table)
    photo_set = open_folder(root, columns={"split": heading})
    assert photo_set.classes == ("dent",)
    assert names_in(photo_set, "train") == ["a.jpg" if heading == "train" else "b.jpg"]
    assert open_folder(root, columns={"tags": ["dent", heading]}).classes == ("dent", heading)
    assert open_folder(root, None, f"dent\n{heading}").classes == ("dent", heading)


@pytest.mark.parametrize(("start", "given"), [("", ["val", "test", "train"]), ("is_", None)])
def test_each_split_may_have_its_own_flag(root, start, given):
    table = f"image,dent,{start}train,{start}val,{start}test\na,1,1,0,0\nb,0,0,1,0\nc,1,0,0,1"
    photo_set = open_folder(root, table, columns={"split": given})
    assert [names_in(photo_set, side) for side in ("train", "val", "test")] == [
        ["a.jpg"],
        ["b.jpg"],
        ["c.jpg"],
    ]


@pytest.mark.parametrize(("second", "read"), [("0,1", "ab"), (",1", "abc")])
def test_a_blank_row_is_a_negative_only_where_no_row_writes_its_zeros(root, second, read):
    photo_set = open_folder(root, f"image,cat,dog\na,1,1\nb,{second}\nc,,")
    assert sorted(tags_by_photo(photo_set)) == [f"{stem}.jpg" for stem in read]
    assert any("not filled in" in text for text in photo_set.faults.warnings) == ("c" not in read)


def test_one_image_in_two_class_folders_has_both_tags_and_both_masks(tmp_path):
    written = plates(MIXED)
    for plate in written:
        for tag in plate.tags or ["negative"]:
            save(tmp_path / tag / f"{tag[0]}{plate.stem}.png", plate.photo)
            save(
                tmp_path / tag / f"{tag[0]}{plate.stem}_mask.png",
                plate._replace(tags=plate.tags and (tag,)).white,
            )
    records = open_folder(tmp_path, val_fraction=0).split("train")
    found = {record.path.stem[1:]: record for record in records}
    assert len(records) == len(written)
    for plate in written:
        assert tuple(CLASSES[tag] for tag in found[plate.stem].tags) == plate.tags
        assert np.array_equal(found[plate.stem].read_mask(), plate.mask)


@pytest.mark.parametrize("name", ["overlays", "outputs", "masks", "wandb"])
def test_a_folder_of_photographs_is_a_class_whatever_its_name(tmp_path, name):
    add_photos(tmp_path, "gloves/1.jpg", f"{name}/2.jpg", size=(24, 24))
    assert open_folder(tmp_path).classes == ("gloves", name)


@pytest.mark.parametrize("has_table", [True, False])
@pytest.mark.parametrize(("folder", "level"), [("masks/{}", 255), ("{}_masks", 1)])
def test_a_folder_of_masks_for_each_class(tmp_path, has_table, folder, level):
    written = [plate for plate in plates(MIXED) if plate.tags]
    for plate in written:
        save(tmp_path / "images" / f"{plate.stem}.jpg", plate.photo)
        for tag in plate.tags:
            region = plate.mask == CLASSES.index(tag) + 1
            save(tmp_path / folder.format(tag) / f"{plate.stem}.png", region * np.uint8(level))
    table = "image,tags\n" + "".join(f"{plate.stem},{'|'.join(plate.tags)}\n" for plate in written)
    photo_set = open_folder(tmp_path, table if has_table else None, val_fraction=0)
    masks = {record.path.stem: record.read_mask() for record in photo_set.split("train")}
    assert photo_set.classes == CLASSES and len(masks) == len(written)
    assert all(np.array_equal(masks[plate.stem], plate.mask) for plate in written)


def test_another_view_beside_the_images_is_never_an_image(tmp_path):
    for plate in plates():
        folder = tmp_path / ("test" if plate.tags else "train") / plate.folder("good")
        save(folder / "rgb" / f"{plate.stem}.png", plate.photo)
        save(folder / "xyz" / f"{plate.stem}.tiff", plate.photo[..., 0] / np.float32(9))
        save(folder / "gt" / f"{plate.stem}.png", plate.white)
    photo_set = open_folder(tmp_path)
    assert len(tags_by_photo(photo_set)) == 9 and all("/rgb/" in name for name in tags_by_photo(photo_set))
    the_one(photo_set.faults.warnings, "/xyz/")


@pytest.mark.parametrize(
    ("tags", "drawn"),
    [
        (["a", "b", "c", "a|c", "b|c"], [[1], [1], [1], [2, 1], [1, 2]]),  # numbered anew in each mask
        (["a|b", "a|c", "b|c", "b|c"], [[1, 2]] * 4),
        (["a", "b", "c", "a"], [[2], [3], [1], [2]]),  # in another order
    ],
)
def test_masks_that_number_the_classes_otherwise_are_refused(tmp_path, tags, drawn):
    add_photos(tmp_path, *(f"{n}.jpg" for n in range(len(tags))))
    for number, values in enumerate(drawn):
        write_mask(tmp_path / f"masks/{number}.png", np.resize([0, *values], (6, 8)))
    report = check_folder(tmp_path, "image,tags\n" + "".join(f"{n},{own}\n" for n, own in enumerate(tags)))
    assert report.errors and all("numbering may change" in error for error in report.errors)


def test_a_set_whose_masks_have_no_background_has_none(root):
    table = "image,tags\na,land|water\nb,land|water\nc,land|water"
    the_one(check_folder(root, table).warnings, "data.background=false")
    for stem, values in (("a", [1, 2]), ("b", [2, 255, 1]), ("c", [1, 2])):
        write_mask(root / f"masks/{stem}.png", np.resize(values, (6, 8)))
    assert not open_folder(root).background and "data.background" in str(check_dataset(open_folder(root)))
    assert open_folder(root, background=True).background
    shutil.copytree(root / "masks", root / "other")
    write_mask(root / "other/c.png", np.eye(6, 8))
    assert open_folder(root, masks="other").background


@pytest.mark.parametrize(
    "masks",
    [
        [[255]] * 6,  # black and white, where the object fills its image
        [[1], [2]] * 3,  # the same, with class numbers
        [[1, 1, 1, 255], [2, 2, 2, 255]] * 3,  # and with VOC's borders
        [[1, 2, 1, 255]] * 3 + [[1, 255, 255, 255], [2, 255, 255, 255]] * 2,  # The rest is left unlabelled.
        [[1, 2]] * 2,
    ],
)
def test_masks_that_only_happen_to_lack_background_keep_it(tmp_path, masks):
    rows = ["image,tags"]
    for number, values in enumerate(masks):
        add_photos(tmp_path, f"{number}.jpg")
        save(tmp_path / f"masks/{number}.png", np.resize(values, (6, 8)).astype(np.uint8))
        tags = [CLASSES[value - 1] for value in set(values) - {255}] or [CLASSES[number % 2]]
        rows.append(f"{number},{'|'.join(tags)}")
    photo_set = open_folder(tmp_path, "\n".join(rows))
    assert photo_set.background and "data.background=false" in str(check_dataset(photo_set))
