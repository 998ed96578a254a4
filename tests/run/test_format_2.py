"""Run folders of wsseg 0.2 open, are scored, resume and run again.

tests/training/samples/format_2 holds what that release (ec3b9b8) made on a CPU. "finished" ran the default
method to its end, with the masks beside it. "ensemble" and "cam" were stopped by SIGTERM after step 7 of 12.
Each provenance.json has its command. With them are the release's masks for six images, and the weights with
which it ended "cam". Never remake them: they stand for the folders that users hold.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import wsseg
from tests.run.runs import checkpoint, contents, history, read_json, refusal
from wsseg.cli import evaluate
from wsseg.cli.train import main

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[1] / "training" / "samples" / "format_2"
RUNS = {"finished": [f"data.train_masks={SAMPLES / 'masks'}"], "ensemble": [], "cam": []}


def assert_scores_as_the_release_did(folder):
    then, now = (read_json(Path(each, "metrics.json")) for each in (SAMPLES / "finished", folder))
    assert now["miou"] == pytest.approx(then["miou"], abs=0.3)
    assert now["tag_map"] == pytest.approx(then["tag_map"])


@pytest.mark.parametrize("name", RUNS)
def test_it_gives_the_releases_masks(name):
    stored, model = np.load(SAMPLES / "predictions.npz"), wsseg.load(SAMPLES / name, "cpu")

    masks = np.stack([model.predict(image).mask for image in stored["images"]])

    # Other CPUs round otherwise, which may move a pixel at an edge.
    assert (masks != stored[name]).sum() <= 0.02 * min((stored[name] > 0).sum(), (stored[name] == 0).sum())


def test_evaluating_a_finished_run_gives_its_score_though_its_labels_are_gone():
    evaluate.main([f"ckpt={SAMPLES / 'finished'}", "out=scores", "device=cpu"])

    assert_scores_as_the_release_did("scores")


def test_resuming_a_finished_run_scores_it_again_and_loses_no_file():
    run = Path(shutil.copytree(SAMPLES / "finished", "run"))
    before = contents(run)

    main(["resume=run", *RUNS["finished"]])

    assert_scores_as_the_release_did(run)
    assert contents(run)[run / "checkpoints/last.ckpt"] == before[run / "checkpoints/last.ckpt"]
    del before[run / "metrics.csv"]  # which gains columns
    assert set(before.values()) <= set(contents(run).values())


def test_a_stopped_run_of_the_default_method_goes_on_through_init(capsys):
    run = Path(shutil.copytree(SAMPLES / "ensemble", "run"))
    before = contents(run)

    assert "init=" in refusal(capsys, "resume=run") and contents(run) == before
    main(["--config-dir=run", "--config-name=config", "init=run", "out=on", "trainer.max_steps=2"])

    old, new = (wsseg.load(each, "cpu").network.backbone.state_dict() for each in (run, "on"))
    torch.testing.assert_close(new, old)
    assert checkpoint("on")["global_step"] == 2


def test_a_stopped_run_of_another_method_ends_as_it_did_under_the_release():
    shutil.copytree(SAMPLES / "cam", "run")

    main(["resume=run"])

    end = load_file(SAMPLES / "cam_end.safetensors")
    stop, own = (wsseg.load(each, "cpu").network.state_dict() for each in (SAMPLES / "cam", "run"))
    for part in ("backbone", "tag_head", "mask_head"):
        keys = [key for key in end if key.startswith(part) and "running" not in key]
        way, miss = (
            torch.cat([(one[key] - end[key]).flatten() for key in keys]).norm() for one in (stop, own)
        )
        assert miss < 0.02 * way, part
    assert [int(row["step"]) for row in history("run")] == [2, 4, 6, 8, 10, 12]


@pytest.mark.parametrize("name", ["finished", "cam"])
def test_its_config_runs_again_with_every_value_that_it_set(name):
    main(["--config-dir", str(SAMPLES / name), "--config-name", "config", "out=again", *RUNS[name]])

    saved, again = (
        yaml.safe_load(Path(run, "config.yaml").read_bytes()) for run in (SAMPLES / name, "again")
    )
    changed = {
        f"{group}.{key}"
        for group in ("data", "model", "method", "trainer", "inference")
        for key, value in saved[group].items()
        if value is not None and again[group][key] != value
    }
    # The network states all its sizes, and the default seeds no longer have a switch of their own.
    assert changed <= {
        "model.vit",
        *(["data.train_masks", "method.switch_start"] if name == "finished" else []),
    }
    assert checkpoint("again")["global_step"] == 12
