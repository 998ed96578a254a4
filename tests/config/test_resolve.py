import copy

import pytest

from wsseg.config.migrations import from_format_2, upgraded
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
    ("on_gpu", "labels", "untagged", "student", "switch", "steps", "batch_size"),
    [
        (True, ["masks"], 0, 0.5, 0.55, 1600, 8),
        (True, ["boxes", "points"], 0, 0.5, 0.55, 1600, 8),
        (True, ["masks"] * 50, 0.3, 0.333, 0.4, 2400, 8),
        (True, [], 0.3, 0.667, 0.778, 1200, 16),
        (True, [], 0.02, None, None, 800, 16),
        (False, ["masks"], 0.3, None, None, 500, 16),
    ],
)
def test_masks_or_untagged_images_bring_a_student_on_a_gpu(
    on_gpu, labels, untagged, student, switch, steps, batch_size
):
    config = resolve({"trainer": {}}, Facts(on_gpu, num_images=1000, labels=labels, untagged_share=untagged))
    method = config["method"]
    assert (method["teach_start"], method["switch_start"]) == (student, switch)
    assert (method["label_weight"], method["label_start"]) == ((1, student) if student else (0, 0))
    assert (config["trainer"]["max_steps"], config["data"]["batch_size"]) == (steps, batch_size)


def test_a_student_switches_only_if_there_is_a_background_or_the_user_asks():
    def start(background, **config):
        facts = Facts(True, labels=["masks"], background=background)
        return resolve(config, facts)["method"]["switch_start"]

    assert (start(True), start(False), start(True, inference={"background": False})) == (0.55, None, None)
    assert start(False, method={"switch_start": 0.8}) == 0.8


def test_masks_give_the_student_soft_targets_and_more_blocks_unless_the_user_says_otherwise():
    def student(labels, **keys):
        config = resolve({"method": keys}, Facts(True, labels=labels, untagged_share=0.5))
        assert resolve(config, Facts(True, labels=labels)) == config and not unread_keys(config)
        return config["method"]["teach_power"], config["method"]["frozen_share"]

    assert (student([]), student(["masks"])) == ((None, 0.5), (2, 0.25))
    assert student(["masks"], teach_power=None, frozen_share=0.5) == (None, 0.5)


def test_only_a_new_network_of_the_default_method_on_a_gpu_has_the_subpixel_layer():
    def has_layer(config, facts=GPU):
        return resolve(config, facts)["model"]["subpixel"]

    start = {"network": {"name": "dinov2_small"}, "config": {}}
    assert has_layer({}) and not has_layer({}, Facts(False)) and not has_layer({"method": {"name": "dinov2"}})
    assert not has_layer({}, Facts(True, init=start))
    assert has_layer({}, Facts(False, init=start | {"network": {"name": "dinov2_small", "subpixel": True}}))
    assert not has_layer(from_format_2({"method": {"seeds": "ensemble"}}))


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
