import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wsseg
from tests.inference.networks import RESNET, clouds, save_checkpoint, to_pil
from wsseg.cli.predict import main
from wsseg.inference import batches, finishing, folder, images, outputs, processes
from wsseg.inference import old_workers as workers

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
    assert "1/1" in capsys.readouterr().err


def test_settings_are_the_checkpoints_unless_typed():
    add_photos("cat.jpg")
    written = predict("input=cat.jpg", "scales=[1,1.5]", "refine=true", "overlays=false", "ops=reference")
    expected = wsseg.load("epoch=1.ckpt", scales=(1, 1.5), refine=True)
    assert written["settings"] == expected.settings.as_dict() and written["settings"]["flip"]
    assert np.array_equal(Image.open("out/masks/cat.png"), expected.predict("cat.jpg").mask)
    assert written["photos"][0]["overlay"] is None and not Path("out/overlays").exists()


def test_no_output_overwrites_another(monkeypatch):
    monkeypatch.setattr(folder, "_WRITES_AHEAD", 3)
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
def test_the_processes_that_serve_a_gpu_write_what_threads_do(capsys, monkeypatch, overlays):
    add_photos(*(f"photos/{number:02}.jpg" for number in range(24)))
    Path("photos/11.jpg").write_bytes(Path("photos/11.jpg").read_bytes()[:-300])
    Path("photos/12.jpg").write_bytes(b"")
    add_photos("photos/05.jpg", shape=(64, 48))
    add_photos("photos/07.jpg", shape=(96, 128))  # too large for a slot
    Image.new("RGBA", (64, 48)).save("photos/clear.png")
    monkeypatch.setattr(batches, "_batch_pixels", lambda device: 2**15)  # batches, as on a GPU
    assert "2 of 25" in refusal(capsys, "input=photos", f"overlays={overlays}")
    names = [entry["image"] for entry in results()["photos"]]
    assert names == sorted(names)
    expected = contents(Path("out").rename("threads"))

    monkeypatch.setattr(folder, "_processes_pay", lambda *_: True)
    for name, value in {"_TASK_FILES": 2, "_SLOTS": 2, "_FILE_BYTES": 3 * 48 * 64}.items():
        monkeypatch.setattr(processes, name, value)
    said = refusal(capsys, "input=photos", f"overlays={overlays}")
    assert "2 of 25" in said and "taken for transparency" in said
    assert contents("out") == {Path("out", *path.parts[1:]): data for path, data in expected.items()}
    assert multiprocessing.active_children() == []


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
        (["input=cats.jpg"], "cats.jpg"),
        (["input=empty"], "holds no photos"),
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
    monkeypatch.setattr(folder, "_processes_pay", lambda *_: fork)
    monkeypatch.setattr(outputs, "write_prediction", fill_the_disk)
    assert "No space left" in refusal(capsys, "input=photos")
    assert not results()["complete"] and [entry["image"] for entry in results()["photos"]] == ["a.jpg"]


def test_reading_ahead_is_bounded_in_pixels(monkeypatch):
    add_photos(*(f"photos/{number}.jpg" for number in range(20)))
    reads, lead = [], []
    read_photo = images.read_photo
    monkeypatch.setattr(workers, "_MAX_PENDING_PIXELS", 2 * 48 * 64)
    monkeypatch.setattr(images, "read_photo", lambda path, _: reads.append(path) or read_photo(path))
    monkeypatch.setattr(outputs, "write_prediction", lambda *_: lead.append(len(reads) - len(lead)))
    predict("input=photos", "overlays=false", "device=cpu")
    assert len(lead) == 20 and max(lead) <= 6


def test_sigterm_ends_the_run_and_the_tables_list_what_is_done(monkeypatch):
    add_photos(*(f"photos/{number:02}.jpg" for number in range(30)))
    labelled, label_pixels = [], finishing.label_pixels

    def label_and_signal(*arguments):
        labelled.append(results())  # whole at any moment
        if len(labelled) == 10:
            signal.raise_signal(signal.SIGTERM)
        return label_pixels(*arguments)

    monkeypatch.setattr(finishing, "label_pixels", label_and_signal)
    monkeypatch.setattr(folder, "_WRITES_AHEAD", 1)
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as stop:
        predict("input=photos")
    assert stop.value.code == 143 and signal.getsignal(signal.SIGTERM) == handler
    assert not results()["complete"] and len(results()["photos"]) in (8, 9)
    assert len(Path("out/predictions.csv").read_bytes().splitlines()) == 1 + 3 * len(results()["photos"])
    assert not list(Path("out").rglob("*.partial"))


def test_specks_are_removed_as_they_are_from_python():
    add_photos("cat.jpg", shape=(96, 128))
    predict("input=cat.jpg", "min_region=0.08")
    cleaned = wsseg.load("epoch=1.ckpt", min_region=0.08).predict("cat.jpg").mask
    assert np.array_equal(Image.open("out/masks/cat.png"), cleaned)
    assert not np.array_equal(cleaned, wsseg.load("epoch=1.ckpt").predict("cat.jpg").mask)
