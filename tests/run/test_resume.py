"""Real processes, stopped by force or by request, must end as the unbroken run does."""

import os
import random
import shlex
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.run.runs import (
    ALL_PHASES,
    STEPS,
    TINY,
    TINY_VIT,
    Launch,
    after_step,
    assert_same_training,
    checkpoint,
    contents,
    fill_the_disk,
    history,
    kill_in_save,
    read_json,
    signal_group,
    signal_self,
    train,
    write_photos,
)
from wsseg.cli.train import main
from wsseg.training.run.provenance import fingerprint_teacher

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "unbroken")


@pytest.fixture
def finished(unbroken):
    return Path(shutil.copytree(unbroken, "run"))


def assert_ends_as(unbroken, run):
    assert_same_training(unbroken, run)
    # A row that spans a resume averages the steps since then.
    spanning = {launch["first_step"] + 1 for launch in read_json(f"{run}/provenance.json")["launches"]}
    for row, other in zip(history(unbroken), history(run), strict=True):
        assert row == other or (row["step"] == other["step"] and int(row["step"]) in spanning)
    assert read_json(f"{run}/metrics.json")["iou"] == read_json(unbroken / "metrics.json")["iou"]


def announce_step_and_never_end(step):
    threading.Thread(target=time.sleep, args=[600]).start()  # So that the kill cannot come too late.
    after_step(step, Path("reached").touch)


@pytest.mark.parametrize("seed", range(int(os.environ.get("WSSEG_RANDOM_KILLS", 2))))
def test_sigkill_at_a_random_moment_then_other_workers(unbroken, seed):
    draw = random.Random(seed)
    step, (workers, later_workers) = draw.randint(0, STEPS), draw.sample(range(3), 2)
    options = [f"data.num_workers={workers}", f"checkpoint.every_n_steps={draw.choice([1, 5])}"]
    launch = Launch([*TINY, "out=run", *options], partial(announce_step_and_never_end, step))
    launch.wait_until(Path("reached" if step else "run/config.yaml").exists)
    time.sleep(draw.uniform(0, 0.1))
    launch.send(signal.SIGKILL)
    assert launch.wait() == -signal.SIGKILL
    print("Killed after step", step, "with", os.listdir("run"), list(Path("run").glob("checkpoints/*")))

    main(["resume=run", f"data.num_workers={later_workers}"])

    assert_ends_as(unbroken, "run")


@pytest.mark.parametrize("save", [1, 2])
def test_sigkill_in_the_middle_of_a_save(unbroken, save):
    assert Launch([*TINY, "out=run"], partial(kill_in_save, save)).wait() == -signal.SIGKILL
    assert Path("run/checkpoints/.last.ckpt.partial").exists()
    run_id = read_json("run/provenance.json")["run_id"]

    main(["resume=run"])

    assert_ends_as(unbroken, "run")
    record = read_json("run/provenance.json")
    assert record["run_id"] == run_id
    assert [launch["first_step"] for launch in record["launches"]] == [0, 5 * (save - 1)]
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["last.ckpt"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_and_prints_the_command_that_resumes(unbroken, number):
    launch = Launch([*TINY, "out=my run", "data.num_workers=2"], partial(after_step, 7, signal_group, number))

    assert launch.wait() == 128 + number, launch.output
    assert checkpoint("my run")["global_step"] == 7
    assert "Traceback" not in launch.output
    main(shlex.split(launch.output.partition("To go on: wsseg-train")[2]))
    assert_ends_as(unbroken, "my run")


def press_ctrl_c_twice():
    signal_self(signal.SIGINT)
    signal_self(signal.SIGINT)


def test_a_second_ctrl_c_stops_at_once():
    launch = Launch([*TINY, "out=run"], partial(after_step, 7, press_ctrl_c_twice))

    assert launch.wait() == 130
    assert checkpoint("run")["global_step"] == 5 and "resume=run" in launch.output


def test_a_save_with_no_room_says_so_and_leaves_the_previous_checkpoint(unbroken):
    launch = Launch([*TINY, "out=run"], partial(after_step, 7, fill_the_disk))

    assert launch.wait() == 1
    assert "Could not write run/checkpoints/last.ckpt" in launch.output and "Traceback" not in launch.output
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["last.ckpt"]
    assert checkpoint("run")["global_step"] == 5
    main(["resume=run"])
    assert_ends_as(unbroken, "run")


def test_two_runs_cannot_write_to_one_folder(capsys):
    launch = Launch([*TINY, "out=run"], partial(after_step, 6, time.sleep, 600))
    try:
        launch.wait_until(Path("run/checkpoints/last.ckpt").exists)
        for arguments in (["resume=run"], [*TINY, "out=run", "overwrite=true"]):
            with pytest.raises(SystemExit):
                main(arguments)
            assert "Another run is writing to run" in capsys.readouterr().err
    finally:
        launch.send(signal.SIGKILL)
        launch.wait()
    assert checkpoint("run")["global_step"] == 5


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["seed=3", "data.batch_size=2"], ["seed was 0 and is now 3", "data.batch_size was 4 and is now 2"]),
        (["trainer.max_steps=6"], ["trainer.max_steps was 12 and is now 6"]),
        (["model=resnet18"], ["model.name was 'resnet_tiny' and is now 'resnet18'"]),
        (["data.num_train=11"], ["data.num_train was 10 and is now 11"]),
        (["data.background=false"], ["data.background was true and is now false"]),
        (["--config-dir=.", "experiment=mine"], ["seed was 0 and is now 8"]),
    ],
)
def test_contradictions_are_named_and_change_nothing(finished, capsys, overrides, named):
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text("# @package _global_\nseed: 8\n")
    before = contents(finished)

    with pytest.raises(SystemExit):
        main(["resume=run", *overrides])

    message = capsys.readouterr().err
    assert all(difference in message for difference in named)
    assert contents(finished) == before


def test_the_whole_first_command_may_be_given_again_and_a_finished_run_is_only_scored(unbroken, finished):
    saved = (finished / "checkpoints/last.ckpt").read_bytes()
    (finished / "metrics.json").unlink()

    train(finished, "resume=run/checkpoints/last.ckpt")

    assert (finished / "checkpoints/last.ckpt").read_bytes() == saved
    assert_ends_as(unbroken, finished)


def test_one_command_both_starts_a_run_and_goes_on_with_it(unbroken):
    train("run", "resume=run/", "trainer.max_time=00:00:00:00")
    train("run", "resume=run/", "trainer.max_time=null")

    assert [launch["first_step"] for launch in read_json("run/provenance.json")["launches"]] == [0, 1]
    assert_same_training(unbroken, "run")


def test_more_steps_come_with_a_notice_and_another_folder_leaves_the_first_alone(finished, capsys):
    before = contents(finished)

    main(["resume=run", "out=longer", "trainer.max_steps=14"])

    assert "trainer.max_steps goes from 12 to 14" in capsys.readouterr().out
    assert [int(row["step"]) for row in history("longer")] == list(range(2, 15, 2))
    assert contents(finished) == before


def test_a_checkpoint_alone_resumes_and_its_text_is_never_resolved(unbroken, monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    saved = checkpoint(train("stopped", "trainer.max_time=00:00:00:00"))
    saved["wsseg"]["config"]["logger"]["note"] = "\\${oc.env:SECRET} ${oc.env:SECRET}"
    torch.save(saved, "epoch=1.ckpt")

    main(["resume=epoch=1.ckpt", "out=run"])
    main(["resume=run", "trainer.max_time=null"])

    assert_same_training(unbroken, "run")
    assert checkpoint("run")["wsseg"]["config"]["logger"] == saved["wsseg"]["config"]["logger"]


def test_a_checkpoint_without_training_state_is_refused(unbroken, capsys):
    saved = checkpoint(unbroken)
    torch.save({key: saved[key] for key in ("wsseg", "state_dict")}, "weights.ckpt")

    with pytest.raises(SystemExit):
        main(["resume=weights.ckpt"])

    assert "cannot be resumed" in capsys.readouterr().err


def test_resume_is_exact_with_accumulated_and_clipped_gradients(unscored):
    options = ["trainer.accumulate_grad_batches=2", "trainer.gradient_clip_val=0.1", "trainer.max_steps=4"]
    whole = train("whole", *options)

    train("parts", *options, "trainer.max_time=00:00:00:00")
    main(["resume=parts", "trainer.max_time=null"])

    assert_same_training(whole, "parts")


@pytest.mark.parametrize("options", [["method.seeds=cpg"], TINY_VIT], ids=["resnet", "vit"])
def test_resume_is_exact_from_every_step_of_every_phase(options, unscored):
    options = [*options, *ALL_PHASES, "data.cache=true", "data.num_val=1", "trainer.max_steps=8"]
    whole = train("whole", *options)

    train("parts", *options, "trainer.max_time=00:00:00:00")
    for _ in range(7):
        main(["resume=parts"])

    assert_same_training(whole, "parts")


def test_a_teacher_keeps_the_fingerprint_that_the_first_release_gave_it():
    sample = Path(__file__).parents[1] / "inference" / "samples" / "format_1.ckpt"

    assert fingerprint_teacher(str(sample)) == "53936203ed1fc4ee"


def test_paths_from_the_working_folder_or_the_root_hold_in_another_folder(monkeypatch):
    arguments = [*write_photos(Path("photos")), "data.root=photos", "data.table=mine.csv", "out=run"]
    Path("photos/tags.csv").rename("mine.csv")
    for path, image in (("near.csv", "3.jpg"), ("photos/inner.csv", "5.jpg")):
        Path(path).write_text(f"image,class,x,y\n{image},cat,4,4")
    main([*arguments, "data.train_points=[near.csv,inner.csv]", "method.outline=none"])
    monkeypatch.chdir("run")

    main(["resume=.", "trainer.max_steps=3"])

    assert checkpoint(".")["global_step"] == 3
