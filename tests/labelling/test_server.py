"""Who the server answers, and what it offers: lists, pictures, SAM, scores and rounds."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import wsseg
from tests.labelling.bench import SUCCEEDS, TOKEN, TRAIN, VAL, draw, stored, tags_of, truth, until
from wsseg.data import open_dataset, write_mask
from wsseg.evaluation.training_set import describe_training_set
from wsseg.labelling import pictures, studio
from wsseg.labelling.outlining import Outliner, Prompts, superseded
from wsseg.labelling.spans import to_spans


def test_every_route_needs_the_token(desk):
    client = desk.app.test_client()
    rules = [rule for rule in desk.app.url_map.iter_rules() if rule.endpoint != "static"]
    assert len(rules) > 10
    for rule in rules:
        path = rule.rule.replace("<image>", desk.ids["00.png"])
        for method, token in ((method, token) for method in rule.methods for token in ("", "secre", "é")):
            assert client.open(path, method=method, query_string={"token": token}).status_code == 403


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1:8731", None, 200),
        ("localhost:9000", "http://localhost:9000", 200),  # a tunnel's other port
        ("[::1]:9000", "http://[::1]:9000", 200),
        ("example.org:8731", None, 403),
        ("localhost.example.org", None, 403),
        ("localhost:8731", "http://example.org", 403),
        ("localhost:8731", "http://localhost:3000", 403),
        ("localhost:8731", "null", 403),
    ],
)
def test_other_hosts_and_origins_are_refused(desk, host, origin, status):
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    response = desk.app.test_client().get(f"/api/project?token={TOKEN}", headers=headers)
    assert response.status_code == status and "Access-Control-Allow-Origin" not in response.headers


def test_no_request_can_name_a_file(desk):
    for path in (
        "static/../server.py",
        "static/%2e%2e/server.py",
        "api/images/00.png/picture",
        "data/tags.csv",
    ):
        assert desk.app.test_client().get(f"/{path}?token={TOKEN}").status_code == 404


def test_every_class_is_asked_for_first_and_every_third_image_is_for_scoring(desk):
    asked = []
    for _ in range(9):
        asked.append(desk.listed("next")[0])
        desk.label(asked[-1])
    assert [name in VAL for name in asked] == [False, False, True] * 3
    assert {tuple(tags_of(name)) for name in (asked[0], asked[1], asked[3])} == {
        ("red",),
        ("green",),
        ("blue",),
    }


def test_the_survey_finds_a_wrong_tag_and_keeps_the_prepared_images_in_place(start):
    table = Path("data/tags.csv")
    table.write_text(table.read_text().replace("04.png,red", "04.png,"))
    desk = start()
    first = desk.listed("next")
    desk.finish_chores()
    assert desk.listed("next")[:3] == first[:3]
    [worst, *_] = desk.get("state", list="doubtful")["list"]
    assert (worst["name"], worst["doubt"]["value"], worst["doubt"]["change"]) == ("04.png", 1, "add")
    desk.change("04.png", tags=["red"])
    assert "04.png" not in desk.listed("doubtful") and desk.listed("checked") == ["04.png"]


def test_search_finds_no_val_image(desk):
    assert sorted(desk.listed("search", search="2.PNG")) == ["02.png", "12.png", "22.png"]


def test_an_unreadable_image_is_named_and_can_be_skipped(desk):
    first = desk.listed("next")[0]
    Path("data", first).write_bytes(b"broken")
    desk.finish_chores()
    assert first in desk.request("GET", "images/{}/picture", of=first).text
    desk.change(first, edit={"status": "skipped"})
    assert first not in desk.listed("next") and desk.get("state")["compared"] == len(TRAIN) - 1


def test_images_are_shown_upright_and_in_their_range(start):
    levels = np.linspace(0, 65535, 48 * 64).astype(np.uint16).reshape(48, 64)
    Image.fromarray(levels).save("data/00.png")
    exif = Image.Exif()
    exif[274] = 6
    draw("01.png").save("data/01.png", "JPEG", exif=exif)
    desk = start()
    deep, turned = (
        stored(io.BytesIO(desk.request("GET", "images/{}/picture", of=name).data)) for name in TRAIN[:2]
    )
    assert np.abs(deep[..., 0] - levels / 257).max() <= 1
    assert turned.shape[:2] == (64, 48) and desk.get("images/{}", of="01.png")["height"] == 64


def test_an_image_that_browsers_cannot_draw_is_refused():
    with pytest.raises(ValueError, match="past the page's limit"):
        pictures.whole_picture(torch.zeros(3, 1, 20_000, dtype=torch.uint8))


def test_sam_outlines_an_object_and_prefers_the_size_of_the_last(desk):
    def region(**prompts):
        return desk.request("POST", "images/{}/outline", prompts, of="00.png").json["region"]

    block, everything = to_spans(truth("00.png")), [0, 48 * 64, 1]
    assert region(clicks=[[20, 20, 1]]) == region(box=[8, 8, 36, 32]) == block
    assert (
        region(clicks=[[20, 20, 1]], choice=1) == region(clicks=[[20, 20, 1]], usual_area=2500) == everything
    )


def test_a_redrawn_object_takes_its_spill_away_and_an_added_part_does_not():
    draft = np.zeros((10, 30), np.uint8)
    draft[:, :10], draft[:, 10:12], draft[:, 25:] = 1, 2, 1
    columns = np.indices(draft.shape)[1]
    assert np.array_equal(superseded(draft, 1, (columns > 4) & (columns < 12)), columns < 10)
    assert superseded(draft, 1, (columns > 8) & (columns < 20)) is None


def test_small_things_in_large_images_get_a_window(project):
    outliner = Outliner(torch.zeros(3, 1500, 2000, dtype=torch.uint8), torch.device("cpu"))
    whole, small = (0, 0, 2000, 1500), (1000, 700, 1020, 720)
    assert outliner.closer_window(Prompts(box=(500, 500, 1200, 900), view=whole)) is None
    assert outliner.closer_window(Prompts(((5, 5, 1),), view=(0, 0, 500, 300))) == (0, 0, 550, 550)
    assert outliner.closer_window(prompts := Prompts(box=small, view=whole)) == (882, 582, 1138, 838)
    outliner.look_closer(prompts)
    assert outliner.closer_window(prompts) is None and outliner.outline(prompts).sum() == 256 * 256
    assert outliner.outline(Prompts(((5, 5, 1),), view=whole)).all()


def test_without_sam_the_page_is_told_why(desk, monkeypatch):
    def refuse(device):
        raise OSError("No weights here.")

    monkeypatch.setattr(studio, "load_sam", refuse)
    with desk.session.working():
        assert until(lambda: desk.get("state")["sam"]["fault"]) == "No weights here."
        assert desk.get("images/{}/draft", of="00.png")["spans"]


def red_scores(desk):
    desk.finish_chores()
    return [run["scores"][0] for run in desk.get("results")["runs"]]


def test_scores_are_those_of_the_val_masks_and_follow_each_change(desk):
    assert desk.get("state")["scores"] == ["not measured: label 5 more"] * 3
    for name in [*VAL, "00.png"]:
        desk.label(name)
    assert desk.get("state")["scores"] == ["measuring…"] * 3
    model = wsseg.load("model.ckpt")
    found = np.stack([model.predict(f"data/{name}").mask == 1 for name in VAL])
    true = np.stack([truth(name) == 1 for name in VAL])
    [score] = red_scores(desk)
    assert score["iou"] == pytest.approx(100 * (found & true).sum() / (found | true).sum())
    assert score["low"] < score["iou"] < score["high"] and score["images"] == 3
    desk.change("24.png", edit={"spans": [0, 48 * 64, 1]})
    assert red_scores(desk)[0]["iou"] < score["iou"] - 10


def test_masks_that_came_with_the_data_score_and_are_not_asked_for(start):
    write_mask("data/masks/24.png", truth("24.png"))
    desk = start()
    assert red_scores(desk)[0]["images"] == 1 and set(desk.listed("scoring")) == set(VAL[1:])


def test_an_image_that_any_model_trained_on_counts_for_none(start):
    desk = start()
    for name in ("24.png", "28.png"):
        desk.label(name)
    [record] = [
        one for one in open_dataset({"name": "folder", "root": "data"}).split("val") if one.name == "24.png"
    ]
    torch.save(torch.load("model.ckpt") | {"wsseg_images": describe_training_set([record], 3)}, "other.ckpt")
    desk = start(ckpt="other.ckpt")
    assert [score["images"] for score in red_scores(desk)] == [1, 1]
    assert desk.get("results")["leftOut"] == 1


def ended(desk):
    return until(
        lambda: (state := desk.get("state")["round"])["state"] not in ("running", "cancelling") and state
    )


def test_a_round_reads_a_copy_of_the_labels_and_can_be_cancelled(desk):
    desk.train_with("print('Training: 300/1,200 steps, 0:12 left', file=sys.stderr); time.sleep(60)")
    desk.label("00.png")
    desk.request("POST", "round")
    desk.label("01.png")
    desk.change("00.png", edit={"spans": [0, 1, 3]})
    assert until(lambda: desk.get("state")["round"]["share"]) == 0.25
    assert "still training" in desk.request("POST", "round").text
    assert [path.name for path in Path("labels/rounds/1.labels/masks").iterdir()] == ["00.png.png"]
    assert np.array_equal(stored("labels/rounds/1.labels/masks/00.png.png"), truth("00.png"))
    desk.request("DELETE", "round")
    assert ended(desk)["state"] == "cancelled" and len(desk.get("results")["runs"]) == 1


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (
            "print('Warning: few'); sys.exit('Error: The data has 2 errors:\\n  a\\n  b')",
            "Error: The data has 2 errors:\n  a\n  b",
        ),
        ("print('Working: 0:01 so far'); sys.exit(3)", "It ended with status 3."),
        ("1 / 0", "ZeroDivisionError: division by zero"),
        (
            "import os; os.kill(os.getpid(), 9)",
            "The system ended it with signal 9, as it does when memory runs out.",
        ),
    ],
)
def test_a_failed_round_shows_its_cause(desk, script, cause):
    desk.train_with(script)
    desk.request("POST", "round")
    assert ended(desk)["cause"] == cause


def test_a_finished_round_drafts_the_next_images_but_not_one_that_is_begun(start):
    desk = start()
    desk.train_with(SUCCEEDS)
    desk.label("24.png")
    desk.change("00.png", edit={"spans": [0, 1, 1], "draft": desk.get("images/{}/draft", of="00.png")["run"]})
    for number in (1, 2):
        desk.request("POST", "round")
        assert ended(desk) == {"number": number, "state": "finished"}
    desk = start(ckpt="labels/rounds/1")
    assert [desk.get("images/{}/draft", of=name)["title"] for name in TRAIN[:2]] == ["model", "Round 2"]
    assert [score["images"] for score in red_scores(desk)] == [1, 1, 1]
    assert [gain["difference"] for gain in desk.get("results")["gains"]] == [0, None, None]
    assert str(Path.cwd()) not in json.dumps(json.loads(Path("labels/wsseg-labels.json").read_text()))
