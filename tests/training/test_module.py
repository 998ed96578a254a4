"""Each training path lowers its loss, and caches change nothing."""

import statistics

import pytest
import torch

from tests.run.runs import TINY_VIT, checkpoint, history, read_json, train

LONGER = ["trainer.max_steps=80", "trainer.log_every_n_steps=5", "checkpoint.every_n_steps=null"]
EASY = [
    *LONGER,
    "data.num_train=64",
    "data.num_classes=4",
    "data.num_val=16",
    "data.batch_size=8",
    "data.cache=true",
    "model.head_channels=32",
]


def assert_falls(run, column):
    values = [float(row[column]) for row in history(run) if row[column]]
    assert statistics.mean(values[-2:]) < 0.8 * statistics.mean(values[:2]), values


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("teacher") / "run", *EASY, "method.teach_start=0.8", "trainer.max_steps=200"
    )


@pytest.mark.slow
def test_cam_seeds_the_switch_and_self_teaching(teacher):
    assert_falls(teacher, "loss_tags")
    assert_falls(teacher, "loss_kl")
    assert any(row["switch/share"] == "1.0" for row in history(teacher))


@pytest.mark.slow
def test_gradient_seeds():
    run = train("run", *EASY, "method.seeds=cpg", "method.switch_tau=0.3", "method.switch_start=null")

    assert_falls(run, "loss_kl")


@pytest.mark.slow
def test_dinov2():
    run = train("run", *EASY, *TINY_VIT, "method.tag_weight_decay=0", "method.tag_lr=0.03")

    assert_falls(run, "loss_tags")
    assert_falls(run, "loss_kl")


@pytest.mark.slow
def test_a_pupil_learns_its_teachers_masks(teacher):
    run = train("run", *EASY, f"teacher={teacher}", "seed=1")

    assert_falls(run, "loss_kl")
    assert read_json(run / "metrics.json")["miou"] > 60


@pytest.mark.slow
def test_features_and_labels_are_the_same_cached_or_computed():
    options = [*TINY_VIT, "method.teach_start=0.8", "data.num_train=8"]

    cached, computed = (
        train(f"cache_{cache}", *options, f"data.cache={cache}") for cache in ("true", "false")
    )

    torch.testing.assert_close(checkpoint(cached)["state_dict"], checkpoint(computed)["state_dict"])
