"""Awkward data through the real commands."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import wsseg
from tests.data.files import add_photos
from tests.datasets import save_photo, tiny_shapes
from wsseg.cli import evaluate, predict, train
from wsseg.data import PALETTE, write_mask
from wsseg.data.masks import is_prediction

SMALL_RUN = [
    *(
        "data=folder",
        "data.root=set",
        "out=run",
        "model=resnet_tiny",
        "logger=csv",
        "trainer.accelerator=cpu",
    ),
    *("data.crop_size=32", "data.num_workers=0"),
]


def read_miou(folder):
    return json.loads(Path(folder, "metrics.json").read_text())["miou"]


@pytest.mark.slow
def test_one_class_trains_and_untagged_photos_come_out_as_background():
    # The second shape is left untagged, so these negatives are as cluttered as the tagged photos.
    source, rows = tiny_shapes(num_train=200, num_val=40, num_classes=2), ["image,tags,split"]
    for split in ("train", "val"):
        for record in source.split(split):
            save_photo(Path("set", record.name), record.read_photo())
            rows.append(f"{record.name},{'disc' if 0 in record.tags else ''},{split}")
    Path("set/tags.csv").write_text("\n".join(rows))
    train.main([*SMALL_RUN, "data.batch_size=16", "trainer.max_steps=200"])

    model = wsseg.load("run")
    on_discs, on_untagged = [], []
    for record in source.split("val"):
        found = model.predict(Path("set", record.name)).mask == 1
        if 0 in record.tags:
            on_discs.append(found[record.read_mask().numpy() == 1].mean())
        else:
            on_untagged.append(found.mean())
    assert np.mean(on_discs) > 0.5
    assert np.mean(on_untagged) < 0.02


@pytest.mark.slow
def test_photos_of_every_kind_train_and_get_masks_that_fit():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photos = {
        "a/1.jpg": Image.new("L", (1, 1)),
        "b/1.jpg": Image.new("CMYK", (200, 10)),
        "b/1.png": Image.new("RGBA", (10, 200)),
        "b/café au lait.v2.PNG": Image.new("P", (33, 17)),
        "a/deep.png": Image.new("I;16", (20, 30)),
    }
    for name, image in photos.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        image.save(Path("set", name))
    Image.new("RGB", (40, 20)).save("set/a/turned.JPG", exif=exif)
    train.main([*SMALL_RUN, "data.batch_size=3", "trainer.max_steps=2"])
    predict.main(["ckpt=run", "input=set", "out=guess"])

    masks = Path("guess/masks")
    assert {path.relative_to(masks).as_posix(): Image.open(path).size for path in masks.rglob("*.png")} == {
        "a/1.png": (1, 1),
        "b/1.jpg.png": (200, 10),
        "b/1.png.png": (10, 200),
        "b/café au lait.v2.png": (33, 17),
        "a/deep.png": (20, 30),
        "a/turned.png": (20, 40),
    }
    assert all(map(is_prediction, masks.rglob("*.png")))


@pytest.mark.parametrize("form", ["palette", "index", "black and white", "colours"])
def test_each_form_of_mask_gives_the_same_score(form):
    add_photos(Path("set"), "a.jpg")
    Path("set/tags.csv").write_text("image,tags,split\na.jpg,crack,val\n")
    truth, guess = np.zeros((2, 6, 8), np.uint8)
    truth[:, :4], guess[:, :2] = 1, 1
    write_mask("guess/a.png", guess)
    write_mask("set/masks/a.png", truth)
    others = {"index": truth, "black and white": truth * 255, "colours": np.array(PALETTE, np.uint8)[truth]}
    if form in others:
        Image.fromarray(others[form]).save("set/masks/a.png")
    evaluate.main(["predictions=guess", "data=folder", "data.root=set", "out=scores"])
    assert read_miou("scores") == pytest.approx(100 * (4 / 6 + 2 / 4) / 2, abs=0.01)
