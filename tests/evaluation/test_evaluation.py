import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.inference.painted import CLASSES, Painted, colour_reader, scene
from wsseg.data import Box
from wsseg.evaluation.localizing import LOCALIZATION_SCORES
from wsseg.evaluation.matching import find_files, in_model_order
from wsseg.evaluation.scoring import evaluate

LEFT, RIGHT = (0, 0, 16, 32), (48, 0, 64, 32)


def test_a_perfect_model_gets_every_score_in_full():
    records = [scene("a", {0: LEFT}), scene("b", {1: RIGHT, 0: LEFT}), scene("c", {})]
    scores = evaluate(colour_reader(), records, localization=LOCALIZATION_SCORES).as_dict()
    totals = {key: value for key, value in scores.items() if isinstance(value, float)}
    assert len(totals) == 8
    assert totals == pytest.approx(dict.fromkeys(totals, 100), abs=0.5)
    assert scores["iou"] == {"background": 100, "red": 100, "green": 100, "blue": None}
    assert scores["area_error"] == {"red": 0, "green": 0, "blue": None}
    assert (
        scores["iou_images"] == {"red": 2, "green": 1, "blue": 0} and scores["iou_interval"]["blue"] is None
    )
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores


def test_mistakes_worked_by_hand():
    # In the second photo the model sees red on the left, where the labels have green on the right.
    records = [scene("a", {0: LEFT}), scene("b", {1: RIGHT}, seen={0: LEFT})]
    scores = evaluate(colour_reader(), records, "test", localization=["corloc", "pointing_game"]).as_dict()
    assert scores["confusion"] == [[2560, 512, 0, 0], [0, 512, 0, 0], [512, 0, 0, 0], [0, 0, 0, 0]]
    assert scores["miou"] == pytest.approx((500 / 7 + 50 + 0) / 3)
    assert scores["foreground_miou"] == 25
    assert scores["tag_ap"] == {"red": 50, "green": 50, "blue": None}
    assert scores["corloc_true_tags_per_class"] == {"red": 100, "green": 0, "blue": None}
    assert scores["corloc_true_tags"] == scores["pointing_game_true_tags"] == 50
    assert scores["pxap_true_tags"] is scores["max_box_acc_true_tags_best_threshold"] is None
    assert (scores["protocol"]["split"], scores["protocol"]["photos"]) == ("test", 2)


def test_without_a_background_only_the_classes_count():
    halves = {0: (0, 0, 32, 32), 1: (32, 0, 64, 32)}
    records = [scene("a", halves, seen={0: halves[0], 1: RIGHT})]  # a quarter is found as nothing
    scores = evaluate(colour_reader(), records, background=False).as_dict()
    assert scores["miou"] == scores["foreground_miou"] == 75
    assert (scores["iou"]["background"], scores["warnings"]) == (None, [])
    assert evaluate(colour_reader(), records).as_dict()["miou"] == 50
    [warning] = evaluate(colour_reader(background=False), [scene("a", {0: LEFT})]).warnings()
    assert "75.0% of the true pixels are 0" in warning


def test_regions_are_counted_on_images_that_show_a_class():
    speckled = scene("a", {0: LEFT, 1: RIGHT})
    speckled.photo[:, 8:16] = 0
    records = [speckled, scene("b", {0: LEFT})] + [scene("empty", {})] * 3
    assert evaluate(colour_reader(), records).as_dict()["median_regions"] == {"predicted": 2.5, "true": 1.5}


def ignoring_its_objects(record):
    return replace(record, mask=(record.mask > 0).byte() * 255)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (scene("a", {}), "Score images that show a class"),
        (ignoring_its_objects(scene("a", {0: LEFT}, seen={})), "255 are ignored"),
        (ignoring_its_objects(scene("a", {0: (0, 0, 64, 32)})), "255 are ignored"),
    ],
)
def test_masks_without_objects_give_no_miou(record, cause):
    scores = evaluate(colour_reader(), [record])
    values = scores.as_dict()
    assert {values["miou"], values["foreground_miou"], *values["iou"].values()} == {None}
    [warning] = values["warnings"]
    assert cause in warning and warning in scores.summary()


def test_a_class_that_no_mask_shows_and_blank_predictions_are_flagged():
    records = [scene("a", {0: LEFT}, seen={}), ignoring_its_objects(scene("b", {1: LEFT}, seen={}))]
    lacking, blank = evaluate(colour_reader(), records).warnings()
    assert "No true mask shows green" in lacking and "Every predicted mask is empty" in blank


def test_corloc_averages_over_classes_and_skips_photos_with_only_difficult_objects():
    hard = replace(scene("d", {1: RIGHT}, seen={}), boxes=(Box(1, *RIGHT, difficult=True),))
    records = [scene("a", {0: LEFT}), scene("b", {0: LEFT}, seen={0: RIGHT}), scene("c", {1: RIGHT}), hard]
    assert evaluate(colour_reader(), records, localization=["corloc"]).as_dict()["corloc_true_tags"] == 75


def test_true_tags_never_reach_the_masks():
    records = [scene("a", {0: LEFT}, seen={0: LEFT, 1: RIGHT})]
    untagged = [replace(records[0], tags=())]
    scores = [
        evaluate(colour_reader(), split, localization=["corloc"]).as_dict() for split in (records, untagged)
    ]
    assert scores[0]["confusion"] == scores[1]["confusion"]
    assert scores[0]["iou"]["green"] == 0


def test_pseudo_labels_keep_to_the_true_tags():
    scores = evaluate(colour_reader(), [scene("a", {0: LEFT}, seen={0: LEFT, 1: RIGHT})], true_tags=True)
    metrics = scores.as_dict()
    assert (metrics["miou"], metrics["trust"], metrics["decisions"]) == (100, None, None)
    assert metrics["protocol"]["true_tags"] and "true tags" in scores.summary()


def test_a_dropped_tag_leaves_the_mask_but_is_still_localized():
    predictor, records = colour_reader(min_tag_probability=0.9), [scene("a", {0: LEFT})]
    scores = evaluate(predictor, records, localization=["corloc"]).as_dict()
    assert (scores["iou"]["red"], scores["corloc_true_tags"]) == (0, 100)
    assert scores["confusion"] == evaluate(predictor, records).as_dict()["confusion"]


def test_tags_alone_give_tag_scores_and_the_worst_photo():
    records = [scene(str(number), {0: LEFT}) for number in range(3)] + [scene("wrong", {1: LEFT}, seen={})]
    scores = evaluate(colour_reader(), [replace(record, mask=None, boxes=None) for record in records])
    values = scores.as_dict()
    assert values["miou"] is values["confusion"] is None
    assert values["tag_map"] == 62.5
    assert next(example.name for example in scores.examples if example.group == "worst") == "wrong"
    assert sorted(example.name for example in scores.examples) == ["0", "1", "2", "wrong"]


def test_photos_without_masks_count_for_tags_only():
    records = [scene("a", {0: LEFT}), replace(scene("b", {1: LEFT}, seen={2: LEFT}), mask=None)]
    scores = evaluate(colour_reader(), records)
    assert (scores.as_dict()["miou"], scores.as_dict()["tag_map"]) == (100, 75)
    assert scores.as_dict()["iou_images"] == {"red": 1, "green": 0, "blue": 0}
    assert "2 images, 1 with masks" in scores.summary()
    assert [example.name for example in scores.examples] == ["a"]


def test_classes_are_matched_by_name():
    record = scene("a", {0: LEFT, 1: RIGHT}, seen={2: LEFT, 0: RIGHT})
    record.mask[0] = 255
    records = in_model_order([record], ["Blue", "red"], CLASSES)
    scores = evaluate(colour_reader(), records, localization=["corloc"]).as_dict()
    assert scores["miou"] == scores["tag_map"] == scores["corloc_true_tags"] == 100
    assert np.sum(scores["confusion"]) == 31 * 64
    with pytest.raises(ValueError, match="'gren' is not in the checkpoint's classes.*'green'"):
        in_model_order([record], ["gren"], CLASSES)


def test_faults_are_named():
    record = scene("a.jpg", {0: LEFT})
    with pytest.raises(ValueError, match="mask of a.jpg is 8x4, but the upright image is 64x32"):
        evaluate(colour_reader(), [replace(record, mask=torch.zeros((4, 8), dtype=torch.uint8))])
    with pytest.raises(ValueError, match="no images"):
        evaluate(colour_reader(), [])
    with pytest.raises(ValueError, match="Choose from corloc"):
        evaluate(colour_reader(), [record], localization=["boxes"])
    broken = colour_reader()
    broken.network.gain.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="a.jpg"):
        evaluate(broken, [record])


@pytest.mark.slow
def test_no_mask_or_map_is_kept():
    image = torch.zeros((3, 256, 256), dtype=torch.uint8)
    record = Painted("a", (0,), image, image[0] + 1)

    def peak(count):
        tracemalloc.start()
        evaluate(colour_reader(), [record] * count, localization=["corloc"])
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    evaluate(colour_reader(), [record], localization=["corloc"])  # one-off allocations
    # Keeping each image's mask would take 64 KiB an image, and its map 16 KiB or more.
    assert peak(90) - peak(30) < 60 * 12 * 1024


@pytest.mark.gpu
def test_the_gpu_gives_the_cpus_scores():
    records = [scene("a", {0: LEFT}), scene("b", {1: RIGHT, 0: LEFT}), scene("c", {1: RIGHT}, seen={0: LEFT})]
    predictor = colour_reader(min_tag_probability=0.1)
    expected = evaluate(predictor, records, localization=["corloc"]).as_dict()
    predictor.network.cuda()
    assert evaluate(predictor, records, localization=["corloc"]).as_dict() == expected


@pytest.mark.parametrize(
    ("photos", "files"),
    [
        (["a.jpg", "b.c.JPG"], ["a.png", "b.c.PNG"]),
        (["a.jpg", "a.png"], ["a.jpg.png", "a.png.png"]),
        (["x/1.jpg", "y/1.jpg"], ["masks/x/1.png", "masks/y/1.png"]),
        (["images/a.jpg", "images/b.jpg"], ["a.png", "b.png"]),
    ],
)
def test_mask_files_are_found(tmp_path, photos, files):
    for name in (*files, "other.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = find_files(tmp_path, [Painted(name, ()) for name in photos], ".png")
    assert found == {photo: tmp_path / name for photo, name in zip(photos, files, strict=True)}


def test_missing_and_ambiguous_mask_files_are_named(tmp_path):
    (tmp_path / "a.png").touch()
    with pytest.raises(FileNotFoundError, match="lacks 2 of the 3 masks: b.png, c.png"):
        find_files(tmp_path, [Painted(f"{name}.jpg", ()) for name in "abc"], ".png")
    with pytest.raises(ValueError, match="a.jpg or of a.webp"):
        find_files(tmp_path, [Painted("a.jpg", ()), Painted("a.webp", ())], ".png")
