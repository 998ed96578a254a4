from dataclasses import replace

import numpy as np
import pytest

from benchmarks import estimates
from tests.inference.painted import colour_reader, scene
from wsseg.evaluation.comparison import compare
from wsseg.evaluation.finished_run import calibrate_and_score
from wsseg.evaluation.report import write_results
from wsseg.evaluation.scoring import evaluate
from wsseg.inference import batches, stream

LEFT, RIGHT = (0, 0, 16, 32), (48, 0, 64, 32)


def stained(name, objects):
    """With a faint red stain, which the model takes for red, though with little confidence."""
    record = scene(name, objects)
    record.photo[0, 8:24, 24:40] = 140
    return record


def images(prefix, count=10):
    return [
        *(scene(f"{prefix} red {n}", {0: LEFT}) for n in range(count)),
        *(stained(f"{prefix} green {n}", {1: RIGHT}) for n in range(count)),
        *(stained(f"{prefix} clean {n}", {}) for n in range(count)),
    ]


TRAIN, VAL = images("train"), images("val")


@pytest.fixture(scope="module")
def finished():
    return calibrate_and_score(colour_reader(), TRAIN, VAL)


def test_false_masks_go_and_true_ones_stay(finished):
    presence, scores = finished
    metrics = scores.as_dict()
    assert metrics["foreground_miou"] == metrics["calibration"]["foreground_miou_cross_validated"] == 100
    assert metrics["calibration"]["foreground_miou_without_rule"] == 75
    assert metrics["calibration"]["false_alarms_without_rule"] == {"red": 20, "green": 0, "blue": 0}
    red, blue = metrics["decisions"]["red"], metrics["decisions"]["blue"]
    assert (red["misses"], red["false_alarms"], red["images_with_tag"], red["cross_validated"]) == (
        0,
        0,
        10,
        True,
    )
    assert presence["rules"][2] is None and blue["rule"] == "pixels in the mask"
    assert "these images' tags" in metrics["protocol"]["presence"]


@pytest.mark.parametrize(
    "settings", [{}, {"background": False}, {"min_region": 0.2}, {"miss_cost": 50}, {"tile": 32}]
)
@pytest.mark.slow
def test_the_saved_model_gets_the_runs_scores(settings):
    model = colour_reader(**settings)
    presence, scores = calibrate_and_score(model, TRAIN, VAL)
    ours, again = scores.as_dict(), evaluate(model.with_presence(presence), VAL).as_dict()
    assert (
        any(presence["rules"])
        and calibrate_and_score(model.with_presence(presence), TRAIN, VAL)[0] == presence
    )
    assert [ours[key] == again[key] for key in ("confusion", "decisions", "iou_interval")] == [True] * 3
    assert np.array(ours["confusion"])[:, 0].any() == model.settings.background


def test_the_processes_that_serve_a_gpu_score_as_threads_do(monkeypatch):
    def scored():
        presence, scores = calibrate_and_score(colour_reader(), TRAIN, VAL)
        located = evaluate(colour_reader(), VAL, localization=["pointing_game", "pxap"])
        pictures = [(one.name, one.prediction.tobytes()) for one in scores.examples]
        return presence, scores.as_dict(), located.as_dict(), pictures

    monkeypatch.setattr(batches, "_batch_pixels", lambda device: 2**14)
    expected = scored()
    monkeypatch.setattr(stream, "_processes_pay", lambda *_: True)
    assert scored() == expected


def test_masks_never_steer_the_rule(finished):
    assert (
        calibrate_and_score(colour_reader(), TRAIN, [replace(one, mask=None) for one in VAL])[0]
        == finished[0]
    )


def test_new_images_judge_the_stored_rule(finished):
    model = colour_reader().with_presence(finished[0])
    red = evaluate(model, [stained("a", {0: (24, 8, 40, 24)}), stained("b", {})]).as_dict()["decisions"][
        "red"
    ]
    assert (red["misses"], red["false_alarms"], red["cross_validated"]) == (1, 0, False)
    keen = evaluate(model.with_settings(miss_cost=100), VAL).as_dict()
    assert keen["decisions"]["red"]["false_alarms"] == 20 and keen["iou"]["red"] == 50


def test_blank_tags_and_the_users_own_filter_leave_the_masks_as_they_were():
    presence, scores = calibrate_and_score(colour_reader(), TRAIN, [replace(one, tags=()) for one in VAL])
    assert not any(presence["rules"]) and scores.as_dict()["foreground_miou"] == 75
    presence, scores = calibrate_and_score(colour_reader(min_tag_probability=0), TRAIN, VAL)
    assert presence is None and scores.as_dict()["foreground_miou"] == 75


def verdicts(train, val, **settings):
    return calibrate_and_score(colour_reader(**settings), train, val)[1].as_dict()["trust"]


def test_only_a_measured_class_is_ok():
    val = [scene(f"{n}", {0: LEFT, 1: RIGHT}, seen={0: LEFT, 1: (48, 0, 64, 2)}) for n in range(5)]
    assert [one["verdict"] for one in verdicts(TRAIN, val).values()] == ["ok", "doubtful", "not measured"]
    _, scores = calibrate_and_score(colour_reader(), TRAIN, [replace(one, mask=None) for one in val])
    assert {one["verdict"] for one in scores.as_dict()["trust"].values()} == {"not measured"}
    assert set(scores.as_dict()["iou_interval"].values()) == {None}
    assert "not measured" in scores.summary() and "wsseg-label 'ckpt=my run'" in scores.summary("my run")


def test_images_that_the_model_trained_on_do_not_vouch_for_it():
    _, scores = calibrate_and_score(colour_reader(), TRAIN, [*TRAIN[:5], scene("new", {1: LEFT})])
    assert (
        scores.as_dict()["protocol"]["photos_trained_on"] == 5
        and "trained on 5 of these 6" in scores.summary()
    )
    assert scores.as_dict()["trust"]["red"]["verdict"] == "not measured"


def test_facts_about_the_tags_are_named_until_a_score_outweighs_them():
    train = [scene(f"{n}", {0: LEFT, 1: RIGHT} if n < 4 else {0: LEFT}) for n in range(20)]
    failed = [one["failed"] for one in verdicts(train, []).values()]
    assert failed == [["everywhere"], ["few_images", "never_alone"], ["few_images"]]
    assert verdicts(train, [], background=False)["green"]["failed"] == ["few_images"]
    val = [scene(f"val {n}", {0: LEFT, 1: RIGHT}) for n in range(5)]
    assert [one["failed"] for one in verdicts(train, val).values()] == [[], [], ["few_images"]]


def test_tags_that_suggest_no_background_name_the_key():
    val = [replace(one, mask=None) for one in VAL[5:15]]
    assert "data.background=false" in evaluate(colour_reader(), val).summary()
    assert "data.background=false" not in evaluate(colour_reader(), VAL[5:15]).summary()


def test_two_models_are_compared_by_class_name(finished):
    baseline = evaluate(colour_reader(), VAL)
    baseline.protocol["ckpt"] = "earlier"
    found = compare(finished[1], baseline)
    assert found["iou_difference"] == {"red": 50, "green": 0, "blue": None}
    assert 0 < found["foreground_miou_difference_interval"][0] < found["foreground_miou_difference"] == 25


def test_loggers_get_the_intervals_and_mistakes(finished):
    figures = finished[1].figures()
    assert figures["val/iou_low/red"] < figures["val/iou/red"] == figures["val/foreground_miou"] == 100
    assert figures["val/false_alarms/red"] == 0 and "val/iou/blue" not in figures


def test_the_benchmark_needs_only_a_runs_files(finished, tmp_path):
    write_results(tmp_path, finished[1])
    found = estimates.figures(tmp_path)
    assert (found["Errors: present"], found["Interval holds"], found["With no rule"]) == (0, 100, 75)
    assert found["Errors: area > 0"] == found["Errors: probability > 0.5"] == pytest.approx(100 / 3)
    assert "| Cross-fitted | 100.0 | 100.0 |" in estimates.table([tmp_path])
