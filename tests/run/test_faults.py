"""SIGTERM outside a step, a full disk, and systems that lack Linux's calls."""

import errno
import json
import os
import signal
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

from tests.run.runs import TINY, Launch, after_step, assert_same_training, checkpoint, train
from wsseg.training.run import signals

pytestmark = pytest.mark.slow


def be_quick():
    signals.SECONDS_FOR_A_STEP = signals.SECONDS_TO_UNWIND = 0.2


def wait_for_ever(stubborn, *_, **__):
    Path("waiting").touch()
    while True:
        try:
            time.sleep(600)
        except SystemExit:
            if not stubborn:
                raise


def hang_in(module, name, stubborn=False):
    be_quick()
    setattr(import_module(module), name, partial(wait_for_ever, stubborn))


def hang_in_a_step():
    be_quick()
    after_step(7, wait_for_ever, False)


@pytest.mark.parametrize(
    ("sabotage", "saved"),
    [
        (partial(hang_in, "wsseg.data", "check_dataset"), None),
        (partial(hang_in, "wsseg.data", "check_dataset", stubborn=True), None),
        (partial(hang_in, "wsseg.training.loader", "map_ahead"), None),
        (hang_in_a_step, 5),
        (partial(hang_in, "wsseg.training.run.launch", "calibrate_and_score"), 12),
    ],
    ids=["data check", "code that will not unwind", "cache fill", "long step", "scoring"],
)
def test_sigterm_ends_work_that_would_take_for_ever(sabotage, saved):
    launch = Launch([*TINY, "out=run", "data.cache=true"], sabotage)
    launch.wait_until(Path("waiting").exists)

    launch.send(signal.SIGTERM)

    assert launch.wait() == 143 and "Traceback" not in launch.output
    assert all(json.loads(path.read_bytes()) for path in Path().rglob("*.json"))
    assert (checkpoint("run")["global_step"] if Path("run/checkpoints").exists() else None) == saved


@pytest.mark.parametrize("name", ["provenance.json", "metrics.json"])
def test_a_full_disk_names_the_json_file_and_leaves_none_of_it(name, monkeypatch, capsys):
    def fsync(descriptor):
        if name in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(SystemExit):
        train("run", "trainer.max_steps=2")

    assert f"Could not write run/{name}: No space" in capsys.readouterr().err
    assert not list(Path("run").glob(f"*{name}*"))


def test_it_trains_to_the_same_bits_without_the_calls_that_windows_and_macos_lack(monkeypatch):
    options = ["trainer.max_steps=4", "data.cache=auto", "data.num_workers=null"]
    whole = train("whole", *options)
    for name in ("sysconf", "sched_getaffinity", "killpg", "setsid", "getuid"):
        monkeypatch.delattr(os, name)
    for name in ("pthread_sigmask", "sigwaitinfo", "alarm", "SIGKILL", "SIGHUP"):
        monkeypatch.delattr(signal, name)
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector._IS_WINDOWS", True)
    monkeypatch.setattr(signal, "valid_signals", lambda: {signal.SIGINT, signal.SIGTERM})

    assert_same_training(whole, train("run", *options))
