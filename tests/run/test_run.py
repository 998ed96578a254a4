"""The train command from start to score: its files, its refusals and its stops."""

import errno
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml
from PIL import Image

from tests.run.runs import (
    SCRIPT,
    STEPS,
    TINY,
    assert_same_training,
    checkpoint,
    history,
    read_json,
    refusal,
    train,
    write_photos,
)
from wsseg.cli import evaluate
from wsseg.cli.train import main, requested_config
from wsseg.training.module import WeakSegmenter

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "café (1) epoch=1 ${x}")


def test_evaluating_the_checkpoint_gives_the_runs_own_score(run):
    evaluate.main([f"ckpt={run}", "out=again", "device=cpu"])

    own, again = read_json(run / "metrics.json"), read_json("again/metrics.json")
    for key in ("miou", "iou", "tag_map"):
        assert own[key] == again[key] is not None
    assert own["steps"] == STEPS and own["train_seconds"] > 0 and own["peak_gpu_memory_mib"] is None
    assert list((run / "pictures").glob("*.jpg")) and (run / "report.html").is_file()


def test_each_logged_step_has_losses_switch_figures_and_areas_and_the_last_has_the_score(run):
    rows = history(run)

    assert [int(row["step"]) for row in rows] == list(range(2, STEPS + 1, 2))
    for prefix in ("loss", "switch", "area"):
        assert any(name.startswith(prefix) and value for name, value in rows[-1].items())
    assert float(rows[-1]["val/miou"]) == read_json(run / "metrics.json")["miou"]


def test_the_run_records_what_it_was_made_from(run):
    record, config = read_json(run / "provenance.json"), yaml.safe_load((run / "config.yaml").read_bytes())

    [launch] = record["launches"]
    assert launch["command"].startswith("wsseg-train model=resnet_tiny")
    assert launch["packages"]["torch"] in torch.__version__
    assert (launch["ops"], launch["precision"], launch["device"][:3]) == ("reference", "32-true", "CPU")
    if (Path(__file__).parents[2] / ".git").exists():
        assert re.fullmatch("[0-9a-f]{40}", launch["git"]["commit"])
    assert record["data_fingerprint"]["train"] == checkpoint(run)["wsseg_run"]["train_fingerprint"]
    assert config == checkpoint(run)["wsseg"]["config"]
    assert (config["method"]["name"], config["inference"]["size"]) == ("scratch", 32)


def test_what_the_user_set_is_kept_apart_and_trains_the_same_run(run):
    requested = requested_config(run)

    assert "method" not in requested and "out" not in requested and requested["inference"] == {"size": 32}
    main(["--config-dir", str(run), "--config-name", "requested", "out=again"])
    assert_same_training(run, "again")


def test_the_documented_command_repeats_a_run_with_any_number_of_workers(run):
    main(["--config-dir", str(run), "--config-name", "config", "out=again", "data.num_workers=2"])

    assert_same_training(run, "again")
    assert history(run) == history("again")


def test_seed_zero_seeds_and_another_seed_differs(run):
    torch.manual_seed(123)
    assert_same_training(run, train("zero", "seed=0"))
    with pytest.raises(AssertionError):
        assert_same_training(run, train("one", "seed=1"))


def test_a_default_run_saves_its_last_step_and_says_where_things_are(capsys):
    main([*TINY, "trainer.max_steps=7", "data.num_train=3"])

    [run] = Path("outputs/train").iterdir()
    printed = capsys.readouterr()
    assert checkpoint(run)["global_step"] == 7
    assert [row["step"] for row in history(run)] == ["2", "4", "6", "7"]
    assert "Method: scratch" in printed.out and "\r" not in printed.out + printed.err
    assert "mIoU" in printed.out and printed.out.endswith(f"Report: {run / 'report.html'}\n")


@pytest.mark.parametrize("shown", [True, False])
def test_progress_gives_the_steps_the_time_left_and_the_loss(capsys, monkeypatch, shown):
    monkeypatch.setattr("wsseg.progress.SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr("wsseg.progress.SECONDS_BETWEEN_BARS", 0.002)
    train("run", f"trainer.enable_progress_bar={shown}")

    assert bool(re.search(r"Training: \d+/12 steps, \d+:\d\d left, loss", capsys.readouterr().err)) == shown


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=-1", "seed must be a whole number"),
        ("data.batch_size=0", "data.batch_size must be"),
        ("data.cache=maybe", "data.cache must be"),
        ("checkpoint.every_n_steps=0", "checkpoint.every_n_steps must be"),
        ("trainer.max_steps=-1", "trainer.max_steps must be"),
        ("trainer.max_time=5", "DD:HH:MM:SS"),
        ("trainer.precision=8", "trainer.precision must be"),
        ("trainer.precision=16", "needs a GPU"),
        ("trainer.devices=0", "a number of processes"),
        ("trainer.accelerator=tpu", "trainer.accelerator must be"),
        ("trainer.strategy=fsdp", "trainer.strategy must be"),
        ("trainer.num_nodes=2", "torchrun or srun"),
        ("trainer.devices=5", "at least 5"),
        ("+trainer.max_epochs=3", "set trainer.max_steps"),
        ("+trainer.speed=3", "unexpected keyword argument 'speed'"),
        ("inference.threshold=2", "threshold must be"),
        ("ops=fast", "ops must be"),
        ("ops=cuda", "needs a GPU"),
        ("resume=.", "holds neither"),
        ("resume=nowhere", "no file or folder 'nowhere'"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(capsys, override, message):
    assert message in refusal(capsys, *TINY, override)
    assert os.listdir() == []


def test_bad_photos_are_all_listed_before_the_first_step(capsys):
    arguments = write_photos(Path("photos"))
    Path("photos/3.jpg").write_bytes(b"")
    Path("photos/0.jpg").unlink()

    message = refusal(capsys, *arguments, "data.root=photos", "out=run")

    assert "3.jpg" in message and "0.jpg" in message and not Path("run").exists()


def test_a_fresh_process_checks_the_data_beside_its_imports_and_trains_the_same(run):
    done = subprocess.run([sys.executable, SCRIPT, *TINY, "out=fresh"], capture_output=True, text=True)

    assert done.returncode == 0 and "Warning: " in done.stderr, done.stderr  # of its few images
    assert_same_training(run, "fresh")


def test_data_may_move_between_launches_but_not_change(capsys, monkeypatch):
    root = Path("my ${photos} (é)=1")
    main([*write_photos(root), f"data.root={root}", "out=run"])
    assert read_json("run/metrics.json")["miou"] is None and "mAP" in capsys.readouterr().out

    monkeypatch.chdir("run")
    main(["resume=.", "trainer.max_steps=3"])
    moved = (".." / root).rename("../moved")
    assert "data.root" in refusal(capsys, "resume=.")
    main(["resume=.", f"data.root={moved}", "trainer.max_steps=4"])
    assert checkpoint(".")["global_step"] == 4

    Image.new("RGB", (40, 30), "white").save(moved / "5.jpg")
    assert "not those that the run began with" in refusal(capsys, "resume=.", "trainer.max_steps=5")


def test_a_teacher_must_have_the_datas_classes_and_stay_the_same(run, capsys):
    assert "teacher must have the data's classes" in refusal(
        capsys, *TINY, f"teacher={run}", "data.num_classes=3"
    )

    pupil = train("pupil", f"teacher={run}", "trainer.max_steps=2")

    assert read_json(pupil / "provenance.json")["teacher_fingerprint"]
    other = shutil.copytree(pupil, "other")
    assert "teacher is not the one" in refusal(capsys, "resume=pupil", f"teacher={other}")


def test_max_time_ends_with_a_checkpoint_and_a_score_and_the_run_can_go_on(run, capsys):
    short = train("short", "trainer.max_time=00:00:00:00")

    assert checkpoint(short)["global_step"] == read_json(short / "metrics.json")["steps"] == 1
    assert "To go on: wsseg-train resume=short" in capsys.readouterr().out
    main(["resume=short", "trainer.max_time=null"])
    assert_same_training(run, short)


@pytest.mark.parametrize(
    ("bad_step", "spoil", "message"),
    [
        (7, lambda loss: loss * torch.nan, "loss was not finite at step 7"),
        (
            10,
            lambda loss: loss + (loss - loss.detach()).abs().sqrt(),
            "weights were not finite after step 10",
        ),
    ],
)
def test_a_non_finite_step_stops_the_run_and_leaves_the_last_good_checkpoint(
    capsys, monkeypatch, bad_step, spoil, message
):
    step = WeakSegmenter.training_step

    def spoilt_step(module, batch, batch_idx):
        loss = step(module, batch, batch_idx)
        return spoil(loss) if module.global_step + 1 == bad_step else loss

    monkeypatch.setattr(WeakSegmenter, "training_step", spoilt_step)

    printed = refusal(capsys, *TINY, "out=run")

    assert message in printed and "last good checkpoint is run/checkpoints/last.ckpt" in printed
    saved = checkpoint("run")
    assert saved["global_step"] == 5
    assert all(tensor.isfinite().all() for tensor in saved["state_dict"].values() if torch.is_tensor(tensor))


def test_saving_needs_no_rename_from_the_temporary_folder(monkeypatch):
    replace, renames = Path.replace, []

    def replace_within_a_folder(source, target):
        renames.append(Path(target).name)
        if source.parent != Path(target).parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_within_a_folder)
    monkeypatch.setattr(tempfile, "tempdir", str(Path("nowhere").absolute()))

    train("run", "trainer.max_steps=2")

    assert "last.ckpt" in renames and os.listdir("run/checkpoints") == ["last.ckpt"]


@pytest.mark.parametrize("option", ["cuda_graph=false", "benchmark=true", "sync_batchnorm=false"])
def test_options_for_gpus_and_ranks_change_nothing_on_one_cpu(run, option):
    assert_same_training(run, train("other", f"trainer.{option}"))


def test_weights_in_bfloat16_train_resume_and_are_scored():
    whole = train("whole", "trainer.precision=bf16-true", "trainer.max_steps=4")
    train("parts", "trainer.precision=bf16-true", "trainer.max_steps=4", "trainer.max_time=00:00:00:00")
    main(["resume=parts", "trainer.max_time=null"])

    assert_same_training(whole, "parts")
    assert read_json(whole / "metrics.json")["miou"] > 0


def test_a_compiled_model_follows_the_eager_loss_curve_with_no_graph_breaks(run, monkeypatch):
    # Generating C++ would take most of a minute. The GPU tests run the whole compiler.
    compile_whole = Mock(side_effect=partial(torch.compile, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr(torch, "compile", compile_whole)

    compiled = train("compiled", "model.compile=true")

    assert compile_whole.called
    losses, eager = ([float(row["loss"]) for row in history(each)] for each in (compiled, run))
    assert losses == pytest.approx(eager, rel=1e-3)
