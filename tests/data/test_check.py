"""The check's report, and the command that prints it."""

import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.data.files import add_photos, check_folder, open_folder, the_one
from tests.datasets import write_coco, write_folder, write_voc
from wsseg.cli.check_data import main
from wsseg.data import check_dataset, write_mask


def check_tagged(root, train, val=()):
    """`train` and `val` hold one cell of tags for each photo."""
    cells = [(tags, split) for split, photos in (("train", train), ("val", val)) for tags in photos]
    add_photos(root, *(f"{number}.png" for number in range(len(cells))))
    rows = [f"{number}.png,{tags},{split}\n" for number, (tags, split) in enumerate(cells)]
    return check_folder(root, "image,tags,split\n" + "".join(rows))


def test_report_of_sound_data(tmp_path):
    write_mask(tmp_path / "masks/23.png", np.ones((6, 8)))
    report = check_tagged(tmp_path, ["<b>"] * 10 + ["猫"] * 11 + ["<b>|猫", ""], ["<b>", "猫"])
    assert str(report).splitlines() == [
        f"Data:    {tmp_path}",
        "Tags:    tags.csv, the column 'tags'",
        "Classes: in alphabetical order, with numbers by their value",
        "Splits:  as given",
        "Scores:  tags, and mIoU on the masks of 1 of 2 val images",
        "",
        "    class           train       val",
        "-----------------------------------",
        "  1 <b>                11         1",
        "  2 猫                 12         1",
        "-----------------------------------",
        "    no tags             1         0",
        "    with a mask         0         1",
        "    all images         23         2",
    ]


@pytest.mark.parametrize(
    ("train", "val", "warning"),
    [
        (
            ["rail|train"] * 10 + ["car"] * 10 + [""],
            ["rail|train|car"],
            "together: 'rail' and 'train' (10 of 10 images)",
        ),
        (["cat"] * 10 + ["dog"] * 3, ["cat|dog"], "too few examples (under 10 training images): 'dog' (3)"),
        (["cat"] * 10 + [""], ["cat|dog"], "no training image: 'dog'"),
        (["cat"] * 10 + ["dog"] * 10, ["cat"], "no val image: 'dog'"),
        (["cat"] * 10, ["cat"], "in every training image: 'cat'"),
        (["cat"] * 10 + [""], [], "The val split has no images"),
        (["dog", "dogs"] * 10, ["dog|dogs"], "spelt two ways: 'dog' (11) and 'dogs' (11)"),
        (["hot dog", "hot_dog"] * 10, ["hot dog|hot_dog"], "spelt two ways"),
    ],
)
def test_tags_get_just_the_warning_that_fits(tmp_path, train, val, warning):
    report = check_tagged(tmp_path, train, val)
    assert report.errors == []
    assert report.warnings == [the_one(report.warnings, warning)]


@pytest.mark.parametrize(
    ("common", "rare", "is_slip"),
    [
        *[("dog", "dgo", True), ("dog", "dog.", True), ("rabbit", "rabit", True), ("horse", "horze", True)],
        *[("cat", "car", False), ("type 1", "type 2", False), ("c", "c++", False), ("dog", "horse", False)],
    ],
)
def test_rare_tag_one_slip_from_a_common_one(tmp_path, common, rare, is_slip):
    report = check_tagged(tmp_path, [common] * 10 + [rare])
    assert any("spelt two ways" in warning for warning in report.warnings) == is_slip


def test_set_without_a_training_tag_is_an_error(tmp_path):
    assert check_tagged(tmp_path, ["", ""], ["dog"]).errors == ["No training image has a tag."]


def test_copies_are_named(tmp_path):
    add_photos(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    shutil.copy(tmp_path / "a.jpg", tmp_path / "a copy.jpg")
    shutil.copy(tmp_path / "b.jpg", tmp_path / "b copy.jpg")
    rows = ["a,dog,train", "a copy,dog,val", "b,dog,train", "b copy,cat,train", "c,cat,train", "c,cat,val"]
    report = check_folder(tmp_path, "\n".join(["image,tags,split", *rows]))
    assert report.errors == []
    leaks = the_one(report.warnings, "same image")
    assert "a.jpg (train) = a copy.jpg (val), c.jpg (train) = c.jpg (val)." in leaks
    assert "b copy.jpg = b.jpg" in the_one(report.warnings, "different tags")


def test_photos_that_differ_in_one_pixel_are_not_copies(tmp_path):
    image = Image.new("RGB", (100, 100))
    image.save(tmp_path / "a.bmp")
    image.putpixel((50, 25), (1, 1, 1))
    image.save(tmp_path / "b.bmp")
    report = check_folder(tmp_path, "image,tags,split\na,dog,train\nb,dog,val\n")
    assert not any("same image" in warning for warning in report.warnings)


@pytest.fixture
def faulty(tmp_path):
    names = ["good", "empty", "cut", "page", "wide", "painted", "typo"]
    add_photos(tmp_path, *(f"{name}.jpg" for name in names), size=(64, 48))
    (tmp_path / "empty.jpg").write_bytes(b"")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:1000])
    for name in ("page.jpg", ".DS_Store", "._good.jpg"):
        (tmp_path / name).write_text("<html>")
    (tmp_path / "link.jpg").symlink_to("nowhere.jpg")
    write_mask(tmp_path / "masks/wide.png", np.ones((48, 65)))
    Image.new("RGB", (64, 48), "orange").save(tmp_path / "masks/painted.png")
    rows = [f"{name}.jpg,{'dgo' if name == 'typo' else 'dog'}" for name in [*names, "gone", "link"]]
    open_folder(tmp_path, "\n".join(["image,tags", *rows]), "dog")
    return tmp_path


FAULTS = [
    *("empty.jpg is empty", "cut.jpg cannot be decoded", "page.jpg is not an image", "'gone.jpg' is missing"),
    *("link.jpg is missing", "wide.png is 65x48", "painted.png is an RGB mask", "row 8: the tag 'dgo'"),
]


def test_one_message_lists_every_bad_file(faulty):
    with pytest.raises(ValueError, match="The data has 8 errors") as error:
        check_folder(faulty).raise_for_errors()
    for fault in FAULTS:
        the_one(str(error.value).splitlines(), fault)


def test_command_lists_the_faults_fails_and_changes_nothing(faulty, capsys, working_folder):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in faulty.rglob("*")}

    before = contents()
    with pytest.raises(SystemExit, match="1"):
        main(["data=folder", f"data.root={faulty}"])
    output = capsys.readouterr()
    for fault in FAULTS:
        assert the_one(output.out.splitlines(), fault).startswith("Error: ")
    assert "fix the 8 errors above" in output.err
    assert contents() == before
    assert list(working_folder.iterdir()) == []


@pytest.mark.parametrize(
    ("layout", "write"), [("folder", write_folder), ("voc", write_voc), ("coco", write_coco)]
)
def test_command_passes_each_layout(tmp_path, capsys, layout, write):
    main([f"data={layout}", f"data.root={write(tmp_path / 'my photos (été) a=1')}", "decode=true"])
    lines = capsys.readouterr().out.splitlines()
    assert the_one(lines, "all images").split()[-2:] == ["12", "4"]
    assert lines[-1].startswith("The data is ready for training")


def test_decoding_finds_damage_in_the_middle_of_a_file(tmp_path):
    add_photos(tmp_path, "dog/a.png", size=(64, 48))
    content = (tmp_path / "dog/a.png").read_bytes()
    (tmp_path / "dog/a.png").write_bytes(content[:2000] + content[4000:])
    assert check_dataset(open_folder(tmp_path)).errors == []
    the_one(check_dataset(open_folder(tmp_path), decode=True).errors, "a.png cannot be decoded")


@pytest.mark.parametrize(("shape", "errors"), [((8, 6), 0), ((6, 8), 1)])
def test_mask_must_fit_the_upright_photo(tmp_path, shape, errors):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (8, 6)).save(tmp_path / "a.jpg", exif=exif)
    write_mask(tmp_path / "masks/a.png", np.ones(shape))
    assert len(check_folder(tmp_path, "image,tags\na.jpg,dog").errors) == errors


def test_masks_that_would_mislead_the_score_get_a_warning(tmp_path):
    for name, value in (("0", 1), ("1", 2), ("2", 2), ("3", 1), ("4", 255)):
        write_mask(tmp_path / f"masks/{name}.png", np.full((6, 8), value))
    report = check_tagged(tmp_path, ["cat", "dog", "dog"], ["dog", "cat", "cat"])
    assert "3.png" in the_one(report.warnings, "1 of 2 val masks show a class that the image's tags lack")
    assert "4.png" in the_one(report.warnings, "1 of 2 val masks show none of the image's tags")
    the_one(report.warnings, "More masks belong to training images (3) than to val images (2)")


def test_control_characters_in_names_do_not_reach_the_terminal(tmp_path):
    add_photos(tmp_path, "a.jpg", "\x1b[2J.jpg")
    (tmp_path / "\x1b[1m.jpg").touch()
    report = check_folder(tmp_path, "image,tags\na.jpg,dog\n\x1b[1m.jpg,dog\n")
    assert "\x1b" not in str(report)
    assert "\\x1b[2J.jpg" in str(report) and "\\x1b[1m.jpg is empty" in str(report)
