import time

import pytest

from wsseg import progress as module
from wsseg.progress import Progress, progress, say, showing_progress


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(module, "SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(module, "SECONDS_BETWEEN_BARS", 0.005)


def wait_for(text, capsys):
    shown, deadline = "", time.monotonic() + 20
    while text not in shown and time.monotonic() < deadline:
        time.sleep(0.005)
        shown += capsys.readouterr().err
    return shown


def test_a_log_gets_lines_of_the_innermost_task_during_one_long_step(capsys):
    with showing_progress(), Progress("Working"):
        for number in progress(range(2), "Reading"):
            shown = wait_for(f"Reading: {number}/2 images", capsys)
        assert "Reading: 1/2 images" in shown and "\r" not in shown
        assert "so far" in wait_for("so far", capsys)


def test_a_terminal_gets_a_bar_that_other_lines_clear(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with showing_progress(), Progress("Reading", 4, done=2):
        assert "\rReading: [##########          ] 2/4 images" in wait_for("images", capsys)
        say("A note")
        assert "\r" + " " * 40 in capsys.readouterr().err


def test_calls_from_python_are_quiet(capsys):
    for _ in progress(range(2), "Reading"):
        time.sleep(0.02)
    assert capsys.readouterr() == ("", "")


def test_the_time_left_follows_the_share_of_work_and_not_the_count(monkeypatch):
    now = share = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    task = Progress("Training", 1000, "steps")
    task.restart_clock(lambda: share)
    now, share, task.done = 400, 0.1, 500
    assert task.line() == "Training: 500/1,000 steps, 1:00:00 left"
