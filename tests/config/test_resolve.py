import copy

import pytest

from wsseg.config.migrations import upgraded
from wsseg.config.presets import METHODS
from wsseg.config.resolve import Facts, resolve, unread_keys

GPU, CPU = Facts(on_gpu=True, num_images=1000), Facts(on_gpu=False, num_images=1000)


def flat(config):
    return {f"{group}.{key}": value for group, keys in config.items() for key, value in keys.items()}


@pytest.mark.parametrize(
    ("key", "part"),
    [("seeds", "cam"), ("seeds", "cpg"), ("seeds", {"_target_": "mine.Seeds"}), ("refiners", ["walk"])],
)
@pytest.mark.parametrize("model", ["dinov2_base", "resnet50"])
def test_swapping_a_part_changes_only_that_part(model, key, part):
    usual = flat(resolve({"model": {"name": model}}, GPU))
    swapped = flat(resolve({"model": {"name": model}, "method": {key: part}}, GPU))
    assert swapped == usual | {f"method.{key}": part}


def test_what_the_user_set_wins():
    given = {
        "model": {"smoothing_steps": 2, "weights": None},
        "method": {"teach_start": None, "high": 0.9},
        "data": {"batch_size": 3},
        "trainer": {"max_steps": 7},
        "inference": {"threshold": 0.5, "stretch": False},
    }
    before = copy.deepcopy(given)
    assert flat(given).items() <= flat(resolve(given, GPU)).items()
    assert given == before


@pytest.mark.parametrize("name", METHODS)
def test_a_resolved_config_has_nothing_open_and_stays_on_any_machine(name):
    config = resolve({"method": {"name": name}, "data": {"crop_size": "auto"}}, GPU)
    assert "auto" not in flat(config).values()
    assert resolve(config, CPU) == config == upgraded(config)


@pytest.mark.parametrize(
    ("config", "facts", "model", "method"),
    [
        ({}, GPU, "dinov2_base", "ensemble"),
        ({}, CPU, "dinov2_small", "ensemble"),
        ({"data": {"name": "shapes"}}, GPU, "resnet_tiny", "scratch"),
        ({"teacher": "run"}, CPU, "dinov2_small", "dinov2"),
        ({"teacher": "run", "model": {"name": "resnet18"}}, CPU, "resnet18", "taught"),
        ({"method": {"freeze_backbone": False}}, CPU, "dinov2_small", "dinov2"),
        ({"model": {"backbone": {"_target_": "mine.Net"}}}, Facts(True, "scratch"), "custom", "scratch"),
        ({}, Facts(True, init={"network": {"name": "resnet18"}, "config": {}}), "resnet18", "resnet"),
    ],
)
def test_the_method_follows_the_backbone(config, facts, model, method):
    resolved = resolve(config, facts)
    assert (resolved["model"]["name"], resolved["method"]["name"]) == (model, method)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"hihg": 0.5}, "Did you mean 'method.high'"),
        ({"low": 0.9}, "must not be above method.high"),
        ({"zoom": [2, 1]}, "method.zoom"),
        ({"refiners": ["crf"]}, "walk, colour, contour or correction"),
        ({"name": "mine"}, "method.name must be ensemble"),
    ],
)
def test_a_wrong_setting_is_named(method, message):
    with pytest.raises(ValueError, match=message):
        resolve({"method": method}, GPU)


@pytest.mark.parametrize(
    ("on_gpu", "labels", "untagged", "has_student"),
    [
        (True, ["masks"], 0, True),
        (True, [], 0.02, False),
        (True, [], 0.3, True),
        (True, ["boxes", "points"], 0, True),
        (False, ["masks"], 0.3, False),
    ],
)
def test_masks_or_untagged_images_bring_a_student_on_a_gpu(on_gpu, labels, untagged, has_student):
    config = resolve({"trainer": {}}, Facts(on_gpu, num_images=1000, labels=labels, untagged_share=untagged))
    method, steps = config["method"], config["trainer"]["max_steps"]
    found = (
        method["teach_start"],
        method["switch_start"],
        method["label_weight"],
        method["label_start"],
        steps,
    )
    assert found == (
        (0.667, 0.7 if labels else 0.778, 1, 0.667, 1200)
        if has_student
        else (None, None, 0, 0, 800 if on_gpu else 500)
    )


def test_masks_give_the_student_soft_targets_and_more_blocks_unless_the_user_says_otherwise():
    def student(labels, **keys):
        config = resolve({"method": keys}, Facts(True, labels=labels, untagged_share=0.5))
        assert resolve(config, Facts(True, labels=labels)) == config and not unread_keys(config)
        return config["method"]["teach_power"], config["method"]["frozen_share"]

    assert (student([]), student(["masks"])) == ((None, 0.5), (2, 0.25))
    assert student(["masks"], teach_power=None, frozen_share=0.5) == (None, 0.5)


def test_many_labels_lengthen_the_student():
    config = resolve({"trainer": {}}, Facts(True, num_images=1000, labels=["masks"] * 50))
    assert (config["method"]["teach_start"], config["trainer"]["max_steps"]) == (0.5, 1600)


def test_a_student_is_not_smoothed_unless_the_user_asks():
    def steps(model, labels):
        return resolve({"model": model}, Facts(True, labels=labels))["model"]["smoothing_steps"]

    assert (steps({}, []), steps({}, ["masks"]), steps({"smoothing_steps": 3}, ["masks"])) == (6, 0, 3)


def test_keys_that_do_nothing_are_named():
    def named(**method):
        return {line.split()[0] for line in unread_keys(resolve({"method": method}, GPU))}

    keys = {"backbone_lr": 1e-3, "colour_jitter": 0.5, "zoom": [1, 2]}
    assert named(**keys) == {f"method.{key}" for key in keys}
    assert named(cpg_classes=3, refiners=["walk"], refine_iterations=5) == {
        "method.cpg_classes",
        "method.refine_iterations",
    }
    assert not any(
        [named(**keys, teach_start=0.5), named(seeds="cam"), *(named(name=name) for name in METHODS)]
    )
