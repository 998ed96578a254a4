"""What the server writes in labels=, and what training then reads."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks.labeller.command import main as play
from tests.labelling.bench import HEIGHT, TRAIN, VAL, WIDTH, draw, save_model, stored, truth
from wsseg.cli.label import main
from wsseg.data import open_dataset, write_mask
from wsseg.labelling.spans import paint, to_spans

STROKE = {"spans": [10, 5, 2]}


def as_trained(split="train"):
    images = open_dataset({"name": "folder", "root": "data", "train_masks": "labels"})
    return {record.name: record for record in images.split(split)}


def labelled():
    return {name: one.read_labels().mask.numpy() for name, one in as_trained().items() if one.has_labels}


@given(arrays(np.uint8, (5, 7), elements=st.sampled_from([0, 1, 254, 255])))
def test_spans_carry_any_mask(mask):
    again = np.full_like(mask, 255)
    paint(again, to_spans(mask, skip=255), 254)
    assert np.array_equal(again, mask)


def test_a_draft_is_no_label_until_it_is_accepted(desk):
    first = desk.listed("next")[0]
    desk.finish_chores()
    draft = desk.get("images/{}/draft", of=first)["spans"]
    assert draft and labelled() == {}

    desk.change(first, edit=STROKE)
    [mask] = labelled().values()
    assert mask.ravel()[10:15].tolist() == [2] * 5 and (mask == 255).sum() == mask.size - 5

    desk.change(first, edit={"accepted": draft, "status": "done"})
    expected = np.zeros_like(mask)
    paint(expected, draft + STROKE["spans"], 3)
    assert np.array_equal(labelled()[first], expected)


def test_tags_follow_a_finished_mask_and_come_back_without_it(desk):
    before = {path: path.read_bytes() for path in Path("data").iterdir()}
    desk.label("00.png", np.zeros((HEIGHT, WIDTH), np.uint8))
    desk.change("01.png", tags=["blue", "red"])
    assert [as_trained()[name].tags for name in TRAIN[:3]] == [(), (0, 2), (2,)]
    assert not labelled()["00.png"].any()

    desk.change("00.png", edit={"spans": [0, HEIGHT * WIDTH, 255], "status": "open"})
    desk.change("01.png", tags=None)
    assert [as_trained()[name].tags for name in TRAIN[:3]] == [(0,), (1,), (2,)] and labelled() == {}
    assert {path: path.read_bytes() for path in Path("data").iterdir()} == before


def test_a_mask_for_scoring_has_no_draft_counts_only_when_finished_and_steers_nothing(desk):
    assert desk.get("images/{}/draft", of="24.png")["spans"] == []
    desk.change("24.png", edit=STROKE)
    assert not as_trained("val")["24.png"].has_mask

    desk.label("24.png")
    record = as_trained("val")["24.png"]
    assert set(record.read_mask().unique().tolist()) == {0, 1, 2} and record.tags == (0,)
    assert (list(as_trained()), list(as_trained("val")), labelled()) == (TRAIN, VAL, {})
    assert desk.request("POST", "images/{}/changes", {"id": "1", "tags": []}, of="24.png").status_code == 400


def test_labels_keep_a_split_that_wsseg_made(start):
    table = Path("data/tags.csv")
    table.write_text("\n".join(row.rpartition(",")[0] for row in table.read_text().splitlines()))
    desk = start()
    held_out = desk.listed("scoring")
    desk.label(held_out[0])
    desk.label(desk.listed("next")[0])
    assert sorted(held_out) == list(as_trained("val"))


def test_a_new_start_goes_on_where_the_last_ended(start):
    desk = start()
    first, second, *_, last = desk.listed("next")
    desk.label(first)
    desk.change(second, edit={"status": "skipped"})
    desk.change(last, edit=STROKE)
    desk = start()
    assert desk.listed("next")[0] == last and not {first, second} & set(desk.listed("next"))
    assert desk.listed("done") == [last, second, first]
    assert desk.get("images/{}", of=last)["spans"] == STROKE["spans"]

    Path(f"labels/masks/{first}.png").unlink()
    assert start().listed("done") == [last, second]


def test_strokes_from_several_tabs_add_up_and_a_repeated_one_undoes_nothing(desk):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: desk.change("00.png", edit={"spans": [row * WIDTH, WIDTH, 1]}), range(8)))
    desk.change("00.png", id="sent twice", edit={"spans": [0, 1, 2]})
    desk.change("00.png", edit={"spans": [0, 1, 3]})
    desk.change("00.png", id="sent twice", edit={"spans": [0, 1, 2]})
    assert desk.get("images/{}", of="00.png")["spans"] == [0, 1, 3, 1, 8 * WIDTH - 1, 1]


@pytest.mark.parametrize(
    "body",
    [
        {"edit": {"spans": [0, HEIGHT * WIDTH + 1, 1]}},
        {"edit": {"spans": [-1, 1, 1]}},
        {"edit": {"spans": [0, 1, 4]}},
        {"edit": {"spans": [0, 1]}},
        {"edit": {"spans": [0, "1", 1]}},
        {"edit": {"status": "finished"}},
        {"tags": ["purple"]},
    ],
)
def test_a_bad_change_is_refused_and_loses_nothing(desk, body):
    desk.label("00.png")
    assert desk.request("POST", "images/{}/changes", {"id": "1", **body}, of="00.png").status_code == 400
    assert np.array_equal(stored("labels/masks/00.png.png"), truth("00.png"))


def test_a_full_disk_is_told_and_the_change_can_be_sent_again(desk, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refuse)
        response = desk.request("POST", "images/{}/changes", {"id": "1", "edit": STROKE}, of="00.png")
    assert response.status_code == 500 and "No space left" in response.text
    desk.change("00.png", id="1", edit=STROKE)
    assert list(labelled()) == ["00.png"]


def test_untagged_images_join_once_they_have_tags_or_a_mask(start):
    Path("new/deep").mkdir(parents=True)
    for name in ("40.png", "deep/41.png", "42.png"):
        draw(name).save(f"new/{name}")
    shutil.copy("data/24.png", "new/held out.png")
    desk = start(untagged="new")
    masked, tagged, begun = names = ["joined/new/40.png", "joined/new/deep/41.png", "joined/new/42.png"]
    assert set(desk.listed("untagged")) == set(names)
    desk.label(masked)
    desk.change(tagged, tags=["green"])
    desk.change(begun, edit=STROKE)

    shutil.rmtree("new")
    assert {name: one.tags for name, one in as_trained().items() if name not in TRAIN} == {
        masked: (0,),
        tagged: (1,),
    }
    assert list(labelled()) == [masked]
    assert start().listed("untagged") == [begun]


def test_another_image_of_a_joined_ones_name_gets_its_own_label(start):
    Path("new").mkdir()
    draw("40.png").save("new/a.png")
    start(untagged="new").change("joined/new/a.png", tags=["red"])
    draw("41.png").save("new/a.png")
    desk = start(untagged="new")
    [other] = desk.listed("untagged")
    desk.change(other, tags=["green"])
    assert np.array_equal(as_trained()["joined/new/a.png"].read_photo().permute(1, 2, 0), draw("40.png"))
    assert as_trained()[other].tags == (1,)


def refusal(capsys, *keys):
    with pytest.raises(SystemExit):
        main(["ckpt=model.ckpt", "open=false", "port=0", *keys])
    return capsys.readouterr().err


def test_a_folder_of_the_users_is_left_alone(project, capsys):
    assert "wsseg-label did not write it" in refusal(capsys, "labels=data")
    assert not list(Path("data").glob("*.json"))


@pytest.mark.slow
def test_one_server_works_on_a_folder(desk, capsys):
    assert "Another wsseg-label works on labels" in refusal(capsys)


def test_labels_are_not_mixed_with_another_projects(start):
    start().label("00.png")
    marker = Path("labels/wsseg-labels.json")
    good = json.loads(marker.read_text())
    for content, cause in [
        (json.dumps(good | {"classes": ["cat"]}), "other classes"),
        (json.dumps(good | {"format": 2}), "newer wsseg"),
        ("{", "is damaged"),
    ]:
        marker.write_text(content)
        with pytest.raises(ValueError, match=cause):
            start()
        assert marker.read_text() == content


def test_a_mask_is_not_passed_on_to_another_image_of_the_same_name(start):
    start().label("00.png")
    draw("41.png").save("data/00.png")
    with pytest.raises(ValueError, match="holds the labels of other images"):
        start()


def test_generated_images_take_labels_too(start):
    data = {"name": "shapes", "num_classes": 3, "num_train": 4, "num_val": 2, "size": 16}
    save_model("shapes.ckpt", classes=open_dataset(data).classes)
    desk = start(ckpt="shapes.ckpt", data=data)
    for item in desk.session.items.values():
        desk.session.folder.edit(item, [0, 256, 2 if item.kind == "train" else 3], "done")
    images = open_dataset(data | {"train_masks": "labels"})
    assert all((record.read_labels().mask == 2).all() for record in images.split("train"))
    assert all((record.read_mask() == 3).all() for record in images.split("val"))


def test_the_scripted_user_corrects_the_drafts_within_its_prompts(project, capsys):
    for name in TRAIN:
        write_mask(f"truth/{name}", truth(name))
    keys = ["ckpt=model.ckpt", "truth=truth", "count=4", "device=cpu"]
    play([*keys, "prompts=0", "labels=drafts"])
    play([*keys, "prompts=2"])
    assert len(labelled()) == 4 and "corrected 100.0" in capsys.readouterr().out
    for name, mask in labelled().items():
        assert np.array_equal(mask, truth(name))
        assert not np.array_equal(stored(f"drafts/masks/{name}.png"), mask)
