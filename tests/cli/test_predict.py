import csv
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import wsseg
from tests.inference.networks import RESNET, clouds, make_checkpoint, save_checkpoint, to_pil
from wsseg import workers
from wsseg.cli.predict import main
from wsseg.inference import batches, images, masks, outputs, stream

CLASSES = ("<b>", "=1+1", 'café "${x}"')


@pytest.fixture(autouse=True)
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint("epoch=1.ckpt", RESNET, CLASSES, flip=True)


def add_photos(*paths, shape=(48, 64)):
    for seed, path in enumerate(paths):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        to_pil(clouds(*shape, seed)).save(path)


def predict(*arguments, out="out"):
    main(["ckpt=epoch=1.ckpt", f"out={out}", *arguments])
    return results(out)


def results(out="out"):
    return json.loads(Path(out, "predictions.json").read_text())


def refusal(capsys, *arguments, **keywords):
    with pytest.raises(SystemExit) as stop:
        predict(*arguments, **keywords)
    assert stop.value.code == 1
    return capsys.readouterr().err


def contents(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def test_a_single_photo_gives_what_python_gives(capsys):
    add_photos("cat.jpg")
    written = predict("input=cat.jpg")
    expected = wsseg.load("epoch=1.ckpt").predict("cat.jpg")
    [entry] = written["photos"]
    assert (written["classes"], written["failed"], written["complete"]) == (list(CLASSES), [], True)
    assert (entry["image"], entry["width"], entry["height"]) == ("cat.jpg", 64, 48)
    assert (entry["mask"], entry["overlay"]) == ("masks/cat.png", "overlays/cat.jpg")
    with Image.open("out/masks/cat.png") as mask, Image.open("out/overlays/cat.jpg") as overlay:
        assert mask.mode == "P" and np.array_equal(mask, expected.mask) and expected.mask.any()
        assert overlay.height > 48
    assert entry["tags"] == pytest.approx(expected.tags, abs=1e-4)
    assert entry["boxes"] == [{**box._asdict(), "score": round(box.score, 4)} for box in expected.boxes]
    assert "Predicted 1 of 1" in capsys.readouterr().out


def test_settings_are_the_checkpoints_unless_typed():
    add_photos("cat.jpg")
    written = predict("input=cat.jpg", "scales=[1,1.5]", "refine=true", "overlays=false", "ops=reference")
    expected = wsseg.load("epoch=1.ckpt", scales=(1, 1.5), refine=True)
    assert written["settings"] == expected.settings.as_dict() and written["settings"]["flip"]
    assert np.array_equal(Image.open("out/masks/cat.png"), expected.predict("cat.jpg").mask)
    assert written["photos"][0]["overlay"] is None and not Path("out/overlays").exists()


def test_no_output_overwrites_another():
    masks = {
        "a/1.jpg": "a/1.png",
        "b/1.jpg": "b/1.png",
        "x.jpg": "x.jpg.png",
        "x.png": "x.png.png",
        "é (1).v2.JPG": "é (1).v2.png",
        "masks/face.jpg": "masks/face.png",
    }
    add_photos(*(f"photos/{name}" for name in masks))
    Path("photos/.DS_Store").write_text("")
    Path("photos/._x.jpg").write_text("")
    before = contents("photos")
    entries = predict("input=photos")["photos"]
    assert {entry["image"]: entry["mask"].removeprefix("masks/") for entry in entries} == masks
    assert set(contents("out/overlays")) == {Path("out", entry["overlay"]) for entry in entries}
    assert len(contents("out/overlays")) == len(masks)
    model = wsseg.load("epoch=1.ckpt")
    for name, mask in masks.items():
        assert np.array_equal(Image.open(f"out/masks/{mask}"), model.predict(f"photos/{name}").mask)
    assert contents("photos") == before


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize("overlays", ["true", "false"])
@pytest.mark.slow
def test_the_processes_that_serve_a_gpu_write_what_threads_do(capsys, monkeypatch, overlays):
    add_photos(*(f"photos/{number:02}.jpg" for number in range(24)))
    Path("photos/11.jpg").write_bytes(Path("photos/11.jpg").read_bytes()[:-300])
    Path("photos/12.jpg").write_bytes(b"")
    add_photos("photos/05.jpg", shape=(64, 48))
    add_photos("photos/07.jpg", shape=(96, 128))  # too large for a process
    Image.new("RGBA", (64, 48)).save("photos/clear.png")
    for number in range(12):  # 42113 is GDAL's tag for no-data
        gappy = clouds(48, 64).permute(1, 2, 0).numpy() * (np.arange(64) > 4 * number)[:, None]
        tifffile.imwrite(f"photos/gap_{number:02}.tif", gappy, extratags=[(42113, "s", 0, "0")])
    monkeypatch.setattr(batches, "_batch_pixels", lambda device: 2**15)  # batches, as on a GPU
    assert "2 of 37" in refusal(capsys, "input=photos", f"overlays={overlays}")
    names = [entry["image"] for entry in results()["photos"]]
    assert names == sorted(names)
    expected = contents(Path("out").rename("threads"))

    monkeypatch.setattr(stream, "_processes_pay", lambda *_: True)
    for name, value in {"_TASK_IMAGES": 2, "_TASKS_AHEAD": 2, "_MOST_PIXELS": 48 * 64}.items():
        monkeypatch.setattr(stream, name, value)
    said = refusal(capsys, "input=photos", f"overlays={overlays}")
    assert "2 of 37" in said and "taken for transparency" in said
    assert contents("out") == {Path("out", *path.parts[1:]): data for path, data in expected.items()}


def test_odd_photos_get_masks_that_fit():
    Path("photos").mkdir()
    photo = to_pil(clouds(30, 40))
    for mode, suffix in (("L", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png"), ("RGB", "png")):
        photo.convert(mode).save(f"photos/{mode}.{suffix}")
    Image.fromarray(np.asarray(photo.convert("L")) * np.uint16(257)).save("photos/deep.png")
    photo.convert("L").save("photos/shallow.png")
    photo.resize((1, 1)).save("photos/dot.png")
    photo.resize((200, 10)).save("photos/band.png")
    entries = {Path(entry["image"]).stem: entry for entry in predict("input=photos")["photos"]}
    assert len(entries) == 9
    for entry in entries.values():
        assert Image.open(f"out/{entry['mask']}").size == Image.open(f"photos/{entry['image']}").size
    assert entries["deep"]["tags"] == entries["shallow"]["tags"]
    assert entries["RGBA"]["boxes"] == entries["RGB"]["boxes"]


@pytest.mark.parametrize(
    "name", ["café.jpg", "IMG (1).jpg", "[a]=b,c.jpg", "${x}.jpg", "2024_01/a.jpg", "~/a.jpg"]
)
def test_paths_are_taken_as_typed(name, monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    add_photos(os.path.expanduser(name))
    [entry] = predict(f"input={name.removesuffix('/a.jpg')}", out="1e3")["photos"]
    assert entry["image"] == Path(name).name


def test_unreadable_photos_are_named_and_the_rest_are_done(capsys):
    add_photos("photos/a.jpg", "photos/cut.jpg", "photos/z.jpg")
    Path("photos/cut.jpg").write_bytes(Path("photos/cut.jpg").read_bytes()[:-300])
    Path("photos/empty.jpg").write_bytes(b"")
    Path("photos/text.png").write_text("not a photo")
    message = refusal(capsys, "input=photos")
    bad = ["cut.jpg", "empty.jpg", "text.png"]
    assert all(name in message for name in bad) and "3 of 5" in message and "Traceback" not in message
    assert [entry["image"] for entry in results()["failed"]] == bad
    assert [entry["image"] for entry in results()["photos"]] == ["a.jpg", "z.jpg"]
    assert np.array_equal(
        Image.open("out/masks/z.png"), wsseg.load("epoch=1.ckpt").predict("photos/z.jpg").mask
    )


def test_earlier_results_are_replaced_only_when_asked(capsys):
    add_photos("cat.jpg")
    predict("input=cat.jpg")
    before = contents("out")
    assert "overwrite=true" in refusal(capsys, "input=cat.jpg", "threshold=1")
    assert contents("out") == before
    Path("empty.jpg").touch()
    assert "1 of 1" in refusal(capsys, "input=empty.jpg", "overwrite=true") and contents("out") == before
    assert predict("input=cat.jpg", "threshold=1", "overwrite=true")["photos"][0]["boxes"] == []


def test_masks_of_a_data_set_or_an_earlier_run_are_not_taken_for_photos():
    add_photos("photos/cat.jpg", "photos/masks/cat.png")
    Path("photos/tags.csv").write_text("image,tags\ncat.jpg,cat\n")
    for out in ("photos/first", "photos/second"):
        assert [entry["image"] for entry in predict("input=photos", out=out)["photos"]] == ["cat.jpg"]


def test_the_users_files_are_never_replaced(capsys):
    add_photos("mine/masks/a.png", "set/a.jpg", "set/masks/a.png")
    Path("set/tags.csv").write_text("image,tags\na.jpg,cat\n")
    predict("input=set/a.jpg", out="earlier")
    before = contents(".")
    assert "another out=" in refusal(capsys, "input=earlier/overlays", "overwrite=true", out="earlier")
    assert "another out=" in refusal(capsys, "input=set/a.jpg", "overwrite=true", out="mine")
    assert "another out=" in refusal(capsys, "input=set", "overwrite=true", out="set")
    assert contents(".") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "'input' is required"),
        (["input=null"], "'input' is required"),
        (["input=cat.jpg", "true_tags=true"], "input= has no tags"),
        (["split=train"], "Say which data"),
        (["input=cats.jpg"], "cats.jpg"),
        (["input=empty"], "holds no images"),
        (["input=cat.jpg", "ckpt=cat.jpg"], "not a wsseg checkpoint"),
        (["input=cat.jpg", "scales=[448]"], "factors"),
        (["input=cat.jpg", "device=tpu"], "device must be"),
        (["input=cat.jpg", "ops=fast"], "fast"),
        (["input=cat.jpg", "ops=cuda", "device=cpu"], "needs a GPU"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(capsys, arguments, message):
    add_photos("cat.jpg")
    Path("empty").mkdir()
    assert message in refusal(capsys, *arguments)
    assert not Path("out").exists()


@pytest.mark.parametrize("fork", [False, True])
def test_a_failed_write_stops_the_run_and_leaves_valid_json(capsys, monkeypatch, fork):
    def fill_the_disk(path, mask):
        if path.name == "b.png":
            raise OSError(28, "No space left on device")

    add_photos("photos/a.jpg", "photos/b.jpg", "photos/c.jpg")
    monkeypatch.setattr(stream, "_processes_pay", lambda *_: fork)
    monkeypatch.setattr(stream, "_TASK_IMAGES", 1)
    monkeypatch.setattr(outputs, "write_prediction", fill_the_disk)
    assert "No space left" in refusal(capsys, "input=photos")
    assert not results()["complete"] and [entry["image"] for entry in results()["photos"]] == ["a.jpg"]


def test_reading_ahead_is_bounded_in_pixels(monkeypatch):
    add_photos(*(f"photos/{number}.jpg" for number in range(20)))
    reads, lead = [], []
    read_image = images.read_image
    monkeypatch.setattr(workers, "_BYTES_AHEAD", 1)
    monkeypatch.setattr(images, "read_image", lambda *arguments: reads.append(0) or read_image(*arguments))
    monkeypatch.setattr(outputs, "write_prediction", lambda *_: lead.append(len(reads) - len(lead)))
    predict("input=photos", "overlays=false", "device=cpu")
    assert len(lead) == 20 and max(lead) <= 2


def test_sigterm_ends_the_run_and_the_tables_list_what_is_done(monkeypatch):
    add_photos(*(f"photos/{number:02}.jpg" for number in range(30)))
    labelled, label_pixels = [], masks.label_pixels

    def label_and_signal(*arguments):
        labelled.append(results())  # whole at any moment
        if len(labelled) == 10:
            signal.raise_signal(signal.SIGTERM)
        return label_pixels(*arguments)

    monkeypatch.setattr(masks, "label_pixels", label_and_signal)
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stop:
        predict("input=photos")
    assert stop.value.code == 143 and signal.getsignal(signal.SIGTERM) == handler
    assert not results()["complete"] and len(results()["photos"]) in (7, 8, 9)
    assert len(Path("out/predictions.csv").read_bytes().splitlines()) == 1 + 3 * len(results()["photos"])
    assert not list(Path("out").rglob("*.partial"))


def test_specks_are_removed_as_they_are_from_python():
    add_photos("cat.jpg", shape=(96, 128))
    predict("input=cat.jpg", "min_region=0.08")
    cleaned = wsseg.load("epoch=1.ckpt", min_region=0.08).predict("cat.jpg").mask
    assert np.array_equal(Image.open("out/masks/cat.png"), cleaned)
    assert not np.array_equal(cleaned, wsseg.load("epoch=1.ckpt").predict("cat.jpg").mask)


def table(name, out="out"):
    with open(f"{out}/{name}.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_tables_hold_pythons_answers_and_areas_in_real_units():
    add_photos("cat.png", shape=(96, 128))
    checkpoint = make_checkpoint(RESNET, CLASSES)
    checkpoint["wsseg"]["presence"] = {"rules": [None, [0, 0, 0, -9], None], "fitted_on": ""}
    torch.save(checkpoint, "epoch=1.ckpt")
    [entry] = predict("input=cat.png", "pixel_size=0.5")["photos"]
    expected, regions = wsseg.load("epoch=1.ckpt").predict("cat.png"), table("regions")
    assert entry["present"] == expected.present == dict(zip(CLASSES, [True, False, True], strict=True))
    for value, (name, row) in enumerate(zip(CLASSES, table("predictions"), strict=True), 1):
        pixels, own = (
            (expected.mask == value).sum(),
            [each for each in regions if each["class"] == row["class"]],
        )
        assert (row["present"], int(row["pixels"]), float(row["area"])) == (
            str(int(pixels > 0)),
            pixels,
            pixels / 4,
        )
        assert float(row["area_share"]) == pytest.approx(expected.area_share[name], abs=1e-6)
        assert len(own) == int(row["regions"]) and sum(float(each["area"]) for each in own) == pixels / 4
    corners = {tuple(int(row[key]) for key in ("x0", "y0", "x1", "y1")) for row in regions}
    assert {box[2:] for box in expected.boxes} <= corners


@pytest.mark.parametrize("tile", [0, 40])
def test_heat_maps_are_the_probabilities(tile):
    add_photos("photos/a/cat.png")
    predict("input=photos", "formats=[maps]", f"tile={tile}")
    expected = wsseg.load("epoch=1.ckpt", tile=tile).predict("photos/a/cat.png").probabilities
    np.testing.assert_allclose(np.load("out/maps/a/cat.npy"), expected, atol=1e-3)


def test_a_split_with_its_true_tags_gives_pseudo_labels():
    add_photos(*(f"set/{number}.png" for number in range(4)))
    Path("set/tags.csv").write_text(
        "image,tags,split\n0.png,c;a,train\n1.png,b,train\n2.png,,train\n3.png,a,val"
    )
    save_checkpoint("epoch=1.ckpt", RESNET, ["c", "b", "a"], {"data": {"name": "folder", "root": "set"}})
    written = predict("split=train", "true_tags=true")
    assert written["true_tags"] and [entry["image"] for entry in written["photos"]] == [
        "0.png",
        "1.png",
        "2.png",
    ]
    model = wsseg.load("epoch=1.ckpt")
    for entry, tags in zip(written["photos"], (["c", "a"], ["b"], []), strict=True):
        mask = np.asarray(Image.open(f"out/{entry['mask']}"))
        assert [name for name, is_present in entry["present"].items() if is_present] == tags
        assert np.array_equal(mask, model.predict(f"set/{entry['image']}", tags).mask)
        assert mask.any() == bool(tags) and not np.array_equal(
            mask, model.predict(f"set/{entry['image']}").mask
        )
    assert len(predict("split=val", "data=shapes", "data.num_val=2", out="other")["photos"]) == 2


def test_overwriting_drops_another_models_masks_and_spares_corrected_ones(capsys):
    add_photos("photos/a.jpg", "photos/b.jpg")
    predict("input=photos", "formats=[maps]")
    predict("input=photos/a.jpg", "overwrite=true")
    assert [path.name for path in Path("out/masks").iterdir()] == ["a.png"] and not Path("out/maps").exists()
    Image.new("L", (64, 48)).save("out/masks/a.png")
    before = contents("out")
    assert "masks/a.png has been changed" in refusal(capsys, "input=photos", "overwrite=true")
    assert contents("out") == before


def test_true_masks_beside_another_tools_predictions_are_kept(capsys):
    add_photos("cat.png", "out/masks/cat.png")
    Path("out/predictions.json").write_text('[{"image_id": 1}]')
    before = contents("out")
    assert (
        "never replaced" in refusal(capsys, "input=cat.png", "overwrite=true") and contents("out") == before
    )
