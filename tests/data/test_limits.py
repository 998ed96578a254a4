"""Input past a limit is refused by name, by a process with too little memory to load it."""

import json
import os
import struct
import subprocess
import sys
import zlib

import pytest

from tests.data.files import add_photos, open_folder
from tests.datasets import write_coco, write_voc
from wsseg.data import check_dataset, limits

CHECK_UNDER_A_CAP = """
import json, resource, sys
from wsseg.data import check_dataset, open_dataset

mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 150 * 2**20,) * 2)
messages = {}
for case, settings in json.loads(sys.argv[1]).items():
    try:
        check_dataset(open_dataset(settings)).raise_for_errors()
    except ValueError as error:
        messages[case] = str(error)
print(json.dumps(messages))
"""


def png_header(width, height):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def coco_with(image, segmentation):
    return json.dumps(
        {
            "categories": [{"id": 1, "name": "disc"}],
            "images": [{"id": 1, "file_name": "val_00000.jpg", "height": 32, "width": 32} | image],
            "annotations": [{"image_id": 1, "category_id": 1, "segmentation": segmentation}],
        }
    )


def table(rows):
    return "image,tags\n" + "".join(f"a.png,{tags}\n" for tags in rows)


XML, JSON = "Annotations/val_00000.xml", "annotations/instances_val2017.json"
TABLE_BYTES, JSON_BYTES = limits.MAX_BYTES["a table or list"], limits.MAX_BYTES["a JSON file"]
MANY = [f"c{number}" for number in range(limits.MAX_CLASSES + 1)]
# The layout, the file, its content or its size, and the message.
CASES = {
    "pixels": ("folder", "a.png", png_header(20_000, 12_501), "the limit is 250 megapixels"),
    "side": ("folder", "a.png", png_header(10**8, 1), "200,000 pixels a side"),
    "memory": ("folder", "a.png", png_header(15_800, 15_800), "past this process's memory limit"),
    "missing": ("folder", "tags.csv", table(["a"]) + "b.png,a\n" * 10**6, "1,000,000 rows"),
    "far more pixels": ("folder", "a.png", png_header(10**6, 10**6), "limit of 250 megapixels"),
    "mask's pixels": ("folder", "masks/a.png", png_header(10**5, 10**5), "limit of 250 megapixels"),
    "tags": ("folder", "tags.csv", table(MANY), "more than 254 classes"),
    "columns": ("folder", "tags.csv", ",".join(["image", *MANY]) + "\na.png,1", "more than 254 classes"),
    "listed classes": ("folder", "classes.txt", "\n".join(MANY), "more than 254 classes"),
    "class name": ("folder", "tags.csv", table(["x" * 201]), "limit of 200 characters"),
    "rows": ("folder", "tags.csv", table([]) + "a,b\n" * limits.MAX_ROWS, "limit of 2,000,000 rows"),
    "line": ("folder", "tags.csv", TABLE_BYTES, "past the limit of 4,000,000 characters"),
    "table": ("folder", "tags.csv", TABLE_BYTES + 1, "a table or list is 256 MiB"),
    "list": ("voc", "ImageSets/Segmentation/val.txt", 2**32, "a table or list is 256 MiB"),
    "XML": ("voc", XML, 2**32, "an XML file is 64 MiB"),
    "XML entities": ("voc", XML, '<!DOCTYPE a [<!ENTITY b "c">]><annotation/>', "defines XML entities"),
    "JSON": ("coco", JSON, JSON_BYTES + 1, "a JSON file is 1024 MiB"),
    "JSON depth": ("coco", JSON, "[" * 10**6, "not valid JSON"),
    "COCO's size": ("coco", JSON, coco_with({"width": 10**9}, [[0, 0, 9, 0, 9, 9]]), "is 1000000000x32"),
    "outline": ("coco", JSON, coco_with({}, [[0, 0, 99, 99] * 20_000]), "limit of 2,000,000 pixels"),
}


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    settings = {}
    for case, (layout, name, content, _) in CASES.items():
        root = tmp_path_factory.mktemp("limit")
        if layout == "folder":
            add_photos(root, "a.png")
            open_folder(root, table(["dog"]))
        else:
            {"voc": write_voc, "coco": write_coco}[layout](root, num_train=1, num_val=1, num_classes=1)
        (root / name).parent.mkdir(exist_ok=True)
        if isinstance(content, int):
            os.truncate(root / name, content)  # Sparse: it takes no room on the disk.
        else:
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        settings[case] = {"name": layout, "root": str(root)}
    command = [sys.executable, "-c", CHECK_UNDER_A_CAP, json.dumps(settings)]
    # Each thread's own heap would count against a cap on address space.
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"MALLOC_ARENA_MAX": "1"}
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
@pytest.mark.parametrize("case", CASES)
def test_refusal_names_the_limit(refusals, case):
    assert CASES[case][-1] in refusals[case]


def test_input_at_the_limits_is_read(tmp_path):
    (tmp_path / "a.png").write_bytes(png_header(20_000, 12_500))
    names = [*MANY[:253], "x" * limits.MAX_CLASS_NAME]
    photo_set = open_folder(tmp_path, table([*names, "c1|" * 3333 + "|"]))
    assert len(photo_set.split("train")[0].tags) == 254
    assert check_dataset(photo_set).errors == []
