"""A run never costs the user a file of theirs, nor an earlier model."""

import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from tests.run.runs import (
    STEPS,
    TINY,
    Launch,
    after_step,
    assert_same_training,
    checkpoint,
    contents,
    history,
    read_json,
    refusal,
    signal_self,
    train,
    write_photos,
)
from wsseg.cli.train import main
from wsseg.files import RECORD

pytestmark = pytest.mark.slow

USERS = ("notes.txt", "pictures/mine.png", "checkpoints/mine.ckpt", "wandb/notes.txt")
SHORT = ["overwrite=true", "trainer.max_steps=2"]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "first")


@pytest.fixture
def run(first):
    """A finished run, with files of the user's among its own."""
    shutil.copytree(first, "run")
    for name in USERS:
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text("mine")
    return Path("run")


def visible(folder):
    return {path: content for path, content in contents(folder).items() if "/." not in path.as_posix()}


@pytest.mark.parametrize("arguments", [["resume=run", "trainer.max_steps=14"], [*TINY, "out=run", *SHORT]])
def test_resume_and_overwrite_leave_the_users_files_and_nothing_stale(run, arguments):
    main(arguments)

    steps = checkpoint(run)["global_step"]
    assert steps == read_json(run / "metrics.json")["steps"] == int(history(run)[-1]["step"]) != STEPS
    assert [(run / name).read_text() for name in USERS] == ["mine"] * len(USERS)
    assert not [*run.glob("kept_*"), *run.glob(".unfinished*")]


def test_an_earlier_run_is_replaced_only_when_asked(run, capsys):
    before = contents(run)

    assert "overwrite=true" in refusal(capsys, *TINY, "out=run")
    assert "own teacher" in refusal(capsys, *TINY, "out=run", *SHORT, "teacher=run")
    assert contents(run) == before


@pytest.mark.parametrize("arguments", [["resume=run", "trainer.max_steps=14"], [*TINY, "out=run", *SHORT]])
def test_a_result_that_the_user_has_changed_stops_the_run(run, capsys, arguments):
    (run / "report.html").write_text("with my notes")
    before = contents(run)

    assert "report.html has been changed" in refusal(capsys, *arguments)
    assert contents(run) == before


@pytest.mark.parametrize("name", ["metrics.csv", "config.yaml", "checkpoints/last.ckpt"])
def test_resume_keeps_a_copy_of_the_runs_state_if_the_user_has_changed_it(run, name):
    (run / name).write_bytes(changed := (run / name).read_bytes() + b"\n")

    main(["resume=run", "trainer.max_steps=14"])

    [kept] = run.glob("kept_*")
    assert contents(kept) == {kept / name: changed}
    assert checkpoint(run)["global_step"] == 14


def test_another_programs_files_of_the_same_names_stop_the_run(capsys):
    Path("checkpoints").mkdir()
    for name in ("config.yaml", "checkpoints/last.ckpt", "provenance.json"):
        Path(name).write_text("{}")
    before = contents(".")

    assert "is not recorded as written by wsseg" in refusal(capsys, *TINY, "out=.", *SHORT)
    assert contents(".") == before


def test_an_image_that_proves_damaged_in_training_costs_no_earlier_run(capsys):
    arguments = [*write_photos(Path("photos")), "data.root=photos", "out=run", "trainer.max_steps=4"]
    Image.effect_noise((40, 30), 50).convert("RGB").save("photos/5.jpg", "PNG")
    main(arguments)
    before, image = contents("run"), Path("photos/5.jpg").read_bytes()
    Path("photos/5.jpg").write_bytes(image[:1000] + bytes(500) + image[1500:])

    assert "5.jpg" in refusal(capsys, *arguments, "overwrite=true")
    assert contents("run") == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_overwrite_that_is_cut_short_keeps_the_earlier_run_and_can_be_resumed(run, number):
    before = visible(run)
    launch = Launch(
        [*TINY, "out=run", "overwrite=true", "seed=1"], partial(after_step, 7, signal_self, number)
    )
    assert launch.wait() != 0 and visible(run) == before

    main(["resume=run"])

    assert_same_training(run, train("unbroken", "seed=1"))
    assert read_json(run / "metrics.json")["iou"] == read_json("unbroken/metrics.json")["iou"]
    assert not [*run.glob("kept_*"), *run.glob(".unfinished*")]


@pytest.mark.parametrize("arguments", [["resume=run", "trainer.max_steps=14"], [*TINY, "out=run", *SHORT]])
def test_in_a_run_of_an_earlier_release_files_are_moved_aside_and_not_deleted(run, arguments):
    (run / RECORD).unlink()
    (run / "report.html").write_text("with my notes")

    main(arguments)

    [kept] = run.glob("kept_*")
    assert (kept / "report.html").read_text() == "with my notes"
    assert "resume=run" in arguments or checkpoint(kept)["global_step"] == STEPS
    assert read_json(run / "metrics.json")["steps"] == checkpoint(run)["global_step"] != STEPS
    assert [(run / name).read_text() for name in USERS] == ["mine"] * len(USERS)


def test_overwrite_takes_the_earlier_runs_logs_away():
    pytest.importorskip("wandb")
    for _ in range(2):
        train("run", "logger=wandb", *SHORT)

    [log] = Path("run").glob("wandb/*run-*/*.wandb")
    assert len(list(Path("run").glob("wandb/cache/**/core-debug*"))) <= 1
    assert read_json("run/provenance.json")["run_id"] in log.name and not list(Path("run").glob("kept_*"))
