"""Tables of public data sets and labelling tools, unedited."""

import json

import pytest

from tests.data.files import add_photos, names_in, open_folder, tags_by_photo, the_one
from wsseg.data import open_dataset

TAGS = {"a.jpg": {"dog"}, "b.jpg": {"cat", "dog"}, "c.jpg": set(), "d e.jpg": {"cat"}}
CHOICES = '"{""choices"": [""cat"", ""dog""]}"'
# The table, its settings, and a word from each warning.
TABLES = {
    "NIH": (
        "Image Index,Finding Labels,Follow-up #\na.jpg,dog,0\nb.jpg,cat|dog,1\n"
        "c.jpg,No Finding,0\nd e.jpg,cat,1",
        {"negative_tags": "no finding"},
        ["'Follow-up #'"],
    ),
    "Planet": ("image_name,tags\na,dog\nb,cat dog\nc,\nd e,cat", {}, ["data.tag_separator"]),
    "any separator": ("image,tags\na,dog\nb,cat/dog\nc,\nd e,cat", {"tag_separator": "/"}, []),
    "Open Images": (
        "ImageID,Source,LabelName,Confidence\na,v,dog,1\na,v,cat,0\nb,v,cat,1\nb,v,dog,1\nc,v,dog,0"
        "\nd e,v,cat,1\nz,v,fox,1",
        {"missing": "skip"},
        ["'Source'"],
    ),
    "Label Studio": (
        f"id,image,choice\n1,/data/upload/1/0a1b2c3d-a.jpg,dog\n2,/data/local-files/?d=pets/b.jpg,{CHOICES}\n"
        "3,https://host/c.jpg?key=1,\n4,/data/upload/1/ffffffff-d_e.jpg,cat",
        {},
        [],
    ),
    "CheXpert": (
        "Path,Age,cat,dog\na.jpg,1,-1.0,1.0\nb.jpg,60,1.0,1.0\nc.jpg,35,,0.0\nd e.jpg,41,1.0,",
        {},
        ["'Age'", "-1 (uncertain)"],
    ),
    "category and flags": (
        "image,category,cat,dog\na,x,0,1\nb,y,1,1\nc,x,0,0\nd e,x,1,0",
        {},
        ["'category'"],
    ),
    "named columns": (
        "Bild,Tier,label\na,dog,x\nb,cat;dog,x\nc,,y\nd e,cat,y",
        {"columns": {"image": "bild", "tags": "Tier"}},
        ["'label'"],
    ),
    "named flags": (
        "image,cat,blurred,dog\na,0,1,1\nb,1,0,1\nc,0,1,0\nd e,1,0,0",
        {"columns": {"tags": ["cat", "dog"]}},
        ["'blurred'"],
    ),
}


@pytest.fixture
def root(tmp_path):
    add_photos(tmp_path, *TAGS)
    return tmp_path


@pytest.mark.parametrize("case", TABLES)
def test_table_gives_its_tags_and_names_what_it_passes_over(root, case):
    text, settings, warnings = TABLES[case]
    (root / "export.csv").write_text(text)
    photo_set = open_table(root, settings)
    assert (photo_set.classes, tags_by_photo(photo_set)) == (("cat", "dog"), TAGS)
    assert photo_set.faults.warnings == [the_one(photo_set.faults.warnings, word) for word in warnings]


def open_table(root, settings, table="export.csv"):
    return open_dataset({"name": "folder", "root": root, "table": table, **settings})


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_tables_of_objects(root, suffix):
    rows, path = [{"file_name": name, "labels": sorted(TAGS[name])} for name in TAGS], root / f"t.{suffix}"
    if suffix == "parquet":
        pytest.importorskip("pyarrow.parquet").write_table(
            pytest.importorskip("pyarrow").Table.from_pylist(rows), path
        )
    else:
        path.write_text(json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    assert tags_by_photo(open_table(root, {}, path)) == TAGS


def test_a_table_for_each_split(root):
    (root / "train_labels.csv").write_text("image,tags\na,dog\nb,cat\nc,\n")
    (root / "valid.csv").write_text("image,tags\nd e,cat\n")
    assert names_in(open_table(root, {}, ["train_labels.csv", "valid.csv"]), "val") == ["d e.jpg"]


def test_severstal_s_images_with_no_row_are_sound_but_its_test_images_are_unknown(tmp_path):
    add_photos(tmp_path, "train_images/a.jpg", "train_images/b.jpg", "test_images/c.jpg")
    runs = "2 3" + " 48 1" * 30_000
    (tmp_path / "train.csv").write_text(f"ImageId,ClassId,EncodedPixels\na.jpg,3,{runs}\na.jpg,1,7 1\n")
    photo_set = open_table(tmp_path, {"val_fraction": 0}, "train.csv")
    assert tags_by_photo(photo_set) == {"train_images/a.jpg": {"1", "3"}, "train_images/b.jpg": set()}
    marked, sound = (record.read_mask() for record in photo_set.split("train"))
    assert marked[:, :2].T.tolist() == [[0, 2, 2, 2, 0, 0], [1, 0, 0, 0, 0, 0]] and not sound.any()
    the_one(photo_set.faults.warnings, "test_images/c.jpg")


@pytest.mark.parametrize("cells", [("early blight", "late blight", "leaf mould"), ("hot dog", "dog", "cat")])
def test_names_of_several_words_stay_whole(root, cells):
    photo_set = open_folder(root, "image,tags\na,{}\nb,{}\nc,{}\nd e,\n".format(*cells))
    assert (set(photo_set.classes), photo_set.faults.warnings) == (set(cells), [])


def test_group_stays_on_one_side(tmp_path):
    names = [f"{number}.png" for number in range(60)]
    add_photos(tmp_path, *names)
    rows = "".join(f"{name},dog,P{number // 3},\n" for number, name in enumerate(names))
    photo_set = open_folder(tmp_path, "image,tags,Patient ID,split\n" + rows, columns={"group": "patient id"})
    train, val = ({int(name[:-4]) // 3 for name in names_in(photo_set, split)} for split in ("train", "val"))
    assert train and val and not train & val

    rows = "0,dog,a,val\n1,dog,a,\n2,dog,b,train\n3,dog,b,val\n4,dog,7,val\n5,dog,7.0,\n"
    photo_set = open_folder(tmp_path, "image,tags,group,split\n" + rows)
    assert names_in(photo_set, "val") == ["0.png", "1.png", "3.png", "4.png", "5.png"]
    the_one(photo_set.faults.warnings, "several splits, which flatters the score: b (train, val)")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": {"group": "ward"}}, "data.columns.group: .* no column 'ward'. It has 'image', 'tags'"),
        ({"columns": {"label": "tags"}}, "Unknown key 'data.columns.label'"),
        ({"table": "gone.csv"}, "data.table: gone.csv does not exist"),
        ({"missing": "yes"}, "data.missing must be error or skip"),
    ],
)
def test_wrong_key_is_named(root, settings, message):
    (root / "tags.csv").write_text("image,tags\na,dog\n")
    with pytest.raises((ValueError, OSError), match=message):
        open_dataset({"name": "folder", "root": root, **settings})


def test_tags_that_a_program_joined_with_spaces_are_parted(root):
    table = "image,tags\na,haze primary\nb,clear primary water\nc,clear primary\nd e,cloudy\n"
    the_one(open_folder(root, table).faults.warnings, "data.tag_separator=space")
    assert open_folder(root, tag_separator="space").classes == ("clear", "cloudy", "haze", "primary", "water")


def test_label_studio_s_annotator_is_no_class(root):
    with pytest.raises(ValueError, match="'defect': name one with data.columns.tags"):
        open_folder(root, "annotator,defect,image\n1,dog,a\n1,cat,b\n1,fox,c\n")
