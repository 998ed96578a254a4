"""The command that makes the suite's sets, on small repositories in the layouts of the public ones."""

import csv
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.suite.prepare.catalogue import SETS
from benchmarks.suite.prepare.command import main
from wsseg.data import open_dataset


@pytest.fixture
def published(monkeypatch):
    """Commits the pictures as a set's repository, and pins that commit. A later one deletes them."""

    def publish(name, pictures):
        folder = Path("copies", SETS[name].repository)
        for path, pixels in pictures.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / path)
        git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in ("init", "add .", "commit -m files", "rm -r .", "commit -m none", "rev-parse HEAD~"):
            output = subprocess.run([*git, *step.split()], check=True, capture_output=True, text=True).stdout
        for other, public in SETS.items():
            if public.repository == SETS[name].repository:
                monkeypatch.setitem(SETS, other, replace(public, commit=output.strip()))

    return publish


def steel():
    pictures = {}
    for number in range(90):
        mask = np.zeros((24, 32), np.uint8)
        mask[4:14, 6:20], mask[20, 30] = [1 + number // 3 % 3] * 2
        pictures |= {f"images/a/{number:02}.jpg": mask * 60, f"annotations/a/{number:02}.png": mask}
    return pictures


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.*")}


def test_a_url_and_a_local_copy_give_the_same_set(published, capsys):
    published("steel", steel())
    main(["out=a", "sets=[steel]", "source=copies/{owner}/{name}"])
    main(["out=b", "sets=[steel]", f"source={Path.cwd().as_uri()}/copies/{{owner}}/{{name}}"])
    assert contents("a") == contents("b")
    assert "NEU-Seg, by Dong" in capsys.readouterr().out

    images, labels = open_dataset({"name": "folder", "root": "a/steel"}), Path("a/train-labels/steel")
    train, val = images.split("train"), images.split("val")
    assert [record.name for record in val][:3] == ["images/00.jpg", "images/09.jpg", "images/12.jpg"]
    assert len(train) + len(val) == 30
    assert all(record.has_mask for record in val) and not any(record.has_mask for record in train)
    assert len(list(labels.rglob("*.png"))) == len(train)

    few, tags = (labels / "few.txt").read_text().split(), {record.name: record.tags for record in train}
    assert sorted(np.bincount([tags[name][0] for name in few])) == [3, 3, 4]
    assert [list(box.values())[2:] for box in table(labels / "boxes.csv")] == [["6", "4", "20", "14"]] * 10
    clicks = table(labels / "points.csv")
    assert len(clicks) == 60
    for click in clicks:
        is_inside = 6 <= int(click["x"]) < 20 and 4 <= int(click["y"]) < 14
        assert is_inside == (click["class"] != "background")


def test_glas_is_cut_and_tagged_by_oeems_protocol(published):
    image, mask = np.zeros((112, 200, 3), np.uint8), np.zeros((112, 200), np.uint8)
    mask[:, :61] = 255  # The second crop has 5 of its 112 columns in a gland, which is under 5%.
    pictures = {}
    for folder, name in (("train", "train_1"), ("val", "train_4"), ("test", "testA_1")):
        pictures[f"UAGlandSeg/train_out/glas/uagland/splits/{folder}_images/{name}.png"] = image
        pictures[f"UAGlandSeg/labels/{name}.png"] = mask
    published("glas", pictures)
    main(["out=sets", "sets=[glas,glas-dev]", "source=copies/{owner}/{name}"])

    rows = {
        name: [tuple(row.values()) for row in table(f"sets/{name}/tags.csv")] for name in ("glas", "glas-dev")
    }
    assert rows["glas-dev"] == [
        ("images/train_1_0_0.png", "gland;other", "train"),
        ("images/train_1_0_56.png", "other", "train"),
        ("images/train_1_0_88.png", "other", "train"),
        ("images/train_4.png", "gland;other", "val"),
    ]
    assert [row[0] for row in rows["glas"] if row[2] == "val"] == ["images/testA_1.png"]
    assert len(rows["glas"]) == 7
    assert np.array_equal(Image.open("sets/glas/masks/images/testA_1.png"), np.where(mask, 1, 2))


def test_a_failure_leaves_no_set_and_a_set_is_never_replaced(published):
    published("steel", steel())
    with pytest.raises(SystemExit, match="no set 'stel'"):
        main(["out=sets", "sets=[stel]"])
    with pytest.raises(SystemExit, match="Cannot read commit 9281626"):
        main(["out=sets", "sets=[steel,pets]", "source=copies/DHW-Master/NEU_Seg"])
    assert sorted(path.name for path in Path("sets").iterdir()) == ["steel", "train-labels"]
    Path("sets/steel/tags.csv").write_text("mine")
    main(["out=sets", "sets=[steel]", "source=nowhere"])
    assert Path("sets/steel/tags.csv").read_text() == "mine"
