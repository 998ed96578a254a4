import csv
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.inference.networks import DINOV2, RESNET, save_checkpoint
from wsseg.cli.suggest import main
from wsseg.data import PALETTE, write_mask

CLASSES = ("red", "=1+1", "blue")
WRONG = {"3.png": ("", "red", "add"), "4.png": ("=1+1;blue", "blue", "remove")}


@pytest.fixture(scope="module")
def ckpt(tmp_path_factory):
    """Thirty squares in the colour of their tag, but for two wrong tags."""
    root = tmp_path_factory.mktemp("squares")
    rows = [("image", "tags", "split")]
    for number in range(30):
        pixels = np.random.default_rng(number).integers(80, 90, (48, 64, 3), np.uint8)
        pixels[8:40, number : number + 32, number % 3] = 240
        Image.fromarray(pixels).save(root / f"{number}.png")
        rows.append((f"{number}.png", WRONG.get(f"{number}.png", CLASSES[number % 3 :])[0], "train"))
    with (root / "tags.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    config = {"data": {"name": "folder", "root": str(root)}}
    return save_checkpoint(tmp_path_factory.mktemp("model") / "model.ckpt", RESNET, CLASSES, config)


def suggestions(ckpt, *arguments):
    main([f"ckpt={ckpt}", "out=next", "overwrite=true", *arguments])
    tables = (Path("next", name).read_text("utf-8-sig") for name in ("label_next.csv", "doubtful_tags.csv"))
    return [list(csv.DictReader(table.splitlines())) for table in tables]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_every_class_is_asked_for_and_wrong_tags_come_first(ckpt, device):
    to_label, doubtful = suggestions(ckpt, "count=3", f"device={device}")
    assert {tag.lstrip("'") for row in to_label for tag in row["tags"].split("; ")} == set(CLASSES)
    assert len(to_label) == 3 and len({row["image"] for row in doubtful}) == len(doubtful) == 30
    first = {row["image"]: (row["tag"], row["change"]) for row in doubtful[:2]}
    assert first == {name: fault[1:] for name, fault in WRONG.items()}
    assert not any(cell.startswith("=") for row in to_label + doubtful for cell in row.values())
    with Image.open("next/label_next.jpg") as few, Image.open("next/doubtful_tags.jpg") as many:
        assert many.width > few.width and many.height > few.height


@pytest.mark.slow
def test_images_with_labels_are_not_asked_for_again(ckpt, capsys):
    [first], _ = suggestions(ckpt, "count=1")
    assert "raise count=" in capsys.readouterr().out
    write_mask(Path("drawn", first["image"]), np.eye(48, 64))
    rest, _ = suggestions(ckpt, "count=99", "data.train_masks=drawn")
    assert len(rest) == 29 and first["image"] not in [row["image"] for row in rest]


def test_the_archive_for_cvat_holds_each_image_with_a_draft_of_its_own_tags(ckpt):
    to_label, _ = suggestions(ckpt, "count=3", "formats=[cvat]", "data.background=false")
    with zipfile.ZipFile("next/cvat.zip") as archive:
        stems = archive.read("ImageSets/Segmentation/default.txt").decode().split()
        assert [f"{stem}.png" for stem in stems] == [row["image"] for row in to_label]
        for row in to_label:
            with Image.open(archive.open(f"JPEGImages/{row['image']}")) as image:
                assert image.size == (64, 48)
            with Image.open(archive.open(f"SegmentationClass/{row['image']}")) as draft:
                colours = {colour for _, colour in draft.getcolors()}
            assert colours <= {
                tuple(PALETTE[1 + CLASSES.index(tag.lstrip("'"))]) for tag in row["tags"].split("; ")
            }


@pytest.mark.slow
@pytest.mark.parametrize("layers", [[], [1]])
def test_stored_features_give_the_same_suggestions(ckpt, layers, monkeypatch, tmp_path):
    monkeypatch.setenv("WSSEG_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("WSSEG_FEATURE_CACHE_GB", "1")
    config = torch.load(ckpt, weights_only=True)["wsseg"]["config"]
    save_checkpoint("vit.ckpt", DINOV2 | {"layers": layers}, CLASSES, config)
    first, stored = suggestions("vit.ckpt", "device=cpu"), set(tmp_path.rglob("*"))
    assert suggestions("vit.ckpt", "device=cpu") == first
    assert len(stored) > 30 and set(tmp_path.rglob("*")) == stored


@pytest.mark.slow
def test_a_tiled_model_is_asked_tile_by_tile(ckpt):
    checkpoint = torch.load(ckpt, weights_only=True)
    checkpoint["wsseg"]["inference"]["tile"] = 48
    torch.save(checkpoint, "tiled.ckpt")
    _, doubtful = suggestions("tiled.ckpt")
    assert {row["image"] for row in doubtful[:2]} == set(WRONG)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "'ckpt' is required"),
        (["ckpt={}", "count=0"], "from 1 to 2,000"),
        (["ckpt={}", "count=few"], "whole number"),
        (["ckpt={}", "data=shapes"], "not in the checkpoint's classes"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(ckpt, capsys, arguments, message):
    with pytest.raises(SystemExit):
        main([*(argument.format(ckpt) for argument in arguments), "out=next"])
    assert message in capsys.readouterr().err and not Path("next").exists()
