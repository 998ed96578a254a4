"""tags.csv and classes.txt, as spreadsheets save them and as people type them."""

import re
import unicodedata

import pytest

from tests.data.files import add_photos, check_folder, open_folder, tags_by_photo, the_one

CLEAN = 'image,tags\na.jpg,dog\nb.jpg,"cat,dog"\nc.jpg,\n'
TAGS = {"a.jpg": {"dog"}, "b.jpg": {"cat", "dog"}, "c.jpg": set()}
SAME_AS_CLEAN = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": "image;tags\na.jpg;dog\nb.jpg;cat,dog\nc.jpg;\n",
    "semicolons twice over": "image;tags\na.jpg;dog\nb.jpg;cat;dog\nc.jpg\n",
    "tabs": "image\ttags\na.jpg\tdog\nb.jpg\tcat, dog\nc.jpg\t\n",
    "bars": "image|tags\na.jpg|dog\nb.jpg|cat|dog\nc.jpg|\n",
    "separator line": "sep=;\nimage;tags\na.jpg;dog\nb.jpg;cat|dog\nc.jpg;\n",
    "empty rows": '\n,\nimage,tags\n\na.jpg,dog\n , \nb.jpg,"cat,dog"\nc.jpg,\n,\n\n',
    "title": "Pets, spring\nMade from my photos\n\n" + CLEAN,
    "title with a heading in it": "Image,list of May\n" + CLEAN,
    "title with an open quote": '"Pets\n' + CLEAN,
    "capitals": CLEAN.replace("image,tags", "Image,TAGS"),
    "other headings": CLEAN.replace("image,tags", "File name,Labels"),
    "spreadsheet": '\ufeffPets;;\r\nImage;Tags;\r\na.jpg;Dog;\r\n;;\r\nb.jpg;"cat;dog";\r\nc.jpg;;\r\n',
    "spaces": 'image , tags \n a.jpg , dog \nb.jpg, " cat , dog " \nc.jpg,  \n',
    "unquoted commas": CLEAN.replace('"', ""),
    "all quoted": '"image","tags"\n"a.jpg","dog"\n"b.jpg","cat;dog"\n"c.jpg",""\n',
    "line break in a cell": CLEAN.replace("cat,dog", "cat\ndog"),
    "repeated and empty tags": CLEAN.replace("cat,dog", "dog,,cat,dog,"),
    "columns swapped": 'tags,image\ndog,a.jpg\n"cat,dog",b.jpg\n,c.jpg\n',
    "other columns": ",image,tags,notes\n0,a.jpg,dog,blurred\n1,b.jpg,cat|dog,\n2,c.jpg,,sky\n",
    "table starts at B2": ",,\n,image,tags\n,a.jpg,dog\n,b.jpg,cat|dog\n,c.jpg,\n",
    "joined files": 'image,tags\na.jpg,dog\n\ufeffimage,tags\nb.jpg,"cat,dog"\nImage,Tags\nc.jpg,\n',
    "Python lists": "image,tags,\na.jpg,['dog'],\nb.jpg,\"['cat', 'dog']\",\nc.jpg,[],\n",
    "Python tuples": "image,tags\na.jpg,\"('dog',)\"\nb.jpg,\"('cat', 'dog')\"\nc.jpg,()\n",
    "background as a tag": CLEAN.replace("c.jpg,", "c.jpg,Background"),
    "rows for system files": CLEAN + ".DS_Store,\n._a.jpg,dog\nThumbs.db,\n",
    "one row per tag": "image,tag\nb.jpg,dog\na.jpg,dog\nb.jpg,cat\nc.jpg,\n",
    "one column per tag": "image,tag 1,tag 2\na.jpg,dog,\nb.jpg,cat,dog\nc.jpg,,\n",
    "one heading for each tag": "image,tag,tag\na.jpg,dog,\nb.jpg,cat,dog\nc.jpg,,\n",
    "flags": "image,dog,cat\na.jpg,1,0\nb.jpg,1,1\nc.jpg,0,0\n",
    "flags as decimals": "id;image;dog;cat\n1;a.jpg;1,00;0,00\n2;b.jpg;1.0;1e0\n3;c.jpg;0.0;0\n",
    "flags as words": "image,dog,cat\na.jpg,TRUE,FALSE\nb.jpg,yes,x\nc.jpg,no,\n",
}


@pytest.fixture
def root(tmp_path):
    add_photos(tmp_path, *TAGS)
    return tmp_path


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_variant_reads_as_the_clean_table(root, variant):
    fingerprint = open_folder(root, CLEAN).fingerprint()
    photo_set = open_folder(root, SAME_AS_CLEAN[variant])
    assert photo_set.classes == ("cat", "dog")
    assert tags_by_photo(photo_set) == TAGS
    assert photo_set.fingerprint() == fingerprint
    assert photo_set.faults.warnings == []


@pytest.mark.parametrize(
    "spellings",
    [
        ("Dog", "dog", " dog "),
        ("ｄｏｇ", "dog", "dog\u200b"),
        ("Hot  Dog", "hot dog", "hot\u00a0dog"),
        (unicodedata.normalize("NFD", "café"), "café", "CAFÉ"),
    ],
)
def test_spellings_are_one_class(root, spellings):
    photo_set = open_folder(root, "image,tags\na.jpg,{}\nb.jpg,{}\nc.jpg,{}\n".format(*spellings))
    assert photo_set.classes == (spellings[1],)
    assert all(tags_by_photo(photo_set).values())


@pytest.mark.parametrize("name", ["Na", "None", "007", "1.0", "true", "<b>", "=1+1", "${x}", "猫"])
@pytest.mark.parametrize("layout", ["a.jpg,{0}\nb.jpg,dog\nc.jpg,", "a.jpg,1,0\nb.jpg,0,1\nc.jpg,0,0"])
@pytest.mark.parametrize("listed", [False, True])
def test_any_tag_is_a_class_as_spelt(root, name, layout, listed):
    header = "image,tags\n" if "{0}" in layout else "image,{0},dog\n"
    photo_set = open_folder(root, (header + layout).format(name), f"{name}\ndog" if listed else None)
    assert tags_by_photo(photo_set) == {"a.jpg": {name}, "b.jpg": {"dog"}, "c.jpg": set()}


@pytest.mark.parametrize(
    "text",
    [
        "dog\nbird\ncat\n",
        "\ufeffdog\r\n\r\n  bird \r\ncat",
        "background\ndog\nbird\ncat\n",
        "__ignore__\n_background_\ndog\nbird\ncat\n",
    ],
)
def test_class_list_gives_the_order(root, text):
    photo_set = open_folder(root, CLEAN.replace("dog", "DOG"), text)
    assert photo_set.classes == ("dog", "bird", "cat")
    assert tags_by_photo(photo_set) == TAGS


def test_listed_class_may_hold_a_comma(root):
    photo_set = open_folder(root, 'image,tags\na.jpg,"tench, Tinca"\n', "tench, Tinca\ncarp")
    assert tags_by_photo(photo_set) == {"a.jpg": {"tench, Tinca"}}


def test_unlisted_tag_is_named_once_with_its_rows_and_the_nearest_class(root):
    photo_set = open_folder(root, "Pets\nimage,tags\n\na.jpg,dgo\nb.jpg,cat\nc.jpg,dgo\n", "cat\ndog\n")
    with pytest.raises(ValueError, match=r"^tags.csv, row 4: the tag 'dgo' .* class is 'dog'.* row 6\."):
        photo_set.split("train")


@pytest.mark.parametrize(
    ("table", "classes", "message"),
    [
        ("", None, "it is empty"),
        ("image,tags\n", None, "has a header but no rows"),
        ("a.jpg,dog\nb.jpg,cat\n", None, "the columns `image` and `tags`, but it starts with 'a.jpg,dog'"),
        ("image tags\na.jpg dog\n", None, "needs a header row"),
        ("image,animal\na.jpg,dog\n", None, "Beside the image it has 'animal'"),
        ("image,image,tags\na.jpg,b.jpg,dog\n", None, "two columns named 'image'"),
        ("image,tags\na.jpg,\n", None, "names no class"),
        ('image,tags\na.jpg,"dog\nb.jpg,cat\n', None, "row 2 cannot be read"),
        ("image,tags\na.jpg,dog\n,cat\n", None, "row 3 names no image"),
        ("image,tags,split\na.jpg,dog,cat,train\n", None, "row 2 has more cells than the header"),
        ("image,tags,split\na.jpg,dog,trian\n", None, "row 2: the split is 'trian'"),
        ("image,dog\na.jpg,1\nb.jpg,2\n", None, "row 3: the column 'dog' holds '2'"),
        ("image,dog,cat\na.jpg,1,maybe\n", "dog\ncat", "row 2: the column 'cat' holds 'maybe'"),
        ("image,dgo\na.jpg,1\n", "cat\ndog", "the column 'dgo' is not in"),
        ("image,tags\na.jpg,\x1b[2Jdog\n", None, r"'\x1b[2Jdog' holds a character that is not text"),
        (CLEAN, "cat\ndog\nDog\n", "lists the class 'Dog' twice"),
        (CLEAN, "\n", "classes.txt names no class"),
    ],
)
def test_fault_is_named(root, table, classes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        open_folder(root, table, classes).split("train")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encoding_is_named(root, encoding):
    (root / "tags.csv").write_text("image,tags\na.jpg,café\n", encoding=encoding)
    with pytest.raises(ValueError, match="tags.csv is not UTF-8 text.*CSV UTF-8"):
        open_folder(root)


def test_column_of_text_beside_flags_is_passed_over_with_a_warning(root):
    report = check_folder(root, "image,dog,place\na.jpg,1,park\nb.jpg,0,home\nc.jpg,1,\n")
    assert report.classes == ("dog",)
    assert "'place'" in the_one(report.warnings, "passed over")


def test_tags_0_and_1_get_a_warning(root):
    report = check_folder(root, "image,label\na.jpg,1\nb.jpg,0\nc.jpg,1\n")
    assert report.classes == ("0", "1")
    the_one(report.warnings, "read as two classes")
