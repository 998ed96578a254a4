"""The loggers, with their real clients, read back from the files that they wrote."""

import importlib.util
import json
import os
import signal
import socket
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
from PIL import Image

from tests.run.runs import TINY, Launch, after_step, read_json, signal_self, train
from wsseg.cli.train import main
from wsseg.training.run.callbacks import FiniteGuard

pytestmark = pytest.mark.slow


def wandb_records(folder):
    """For each launch, oldest first, the records of its .wandb file."""
    from wandb.proto.wandb_internal_pb2 import Record

    launches = []
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        launches.append([Record.FromString(entry) for entry in leveldb_entries(path.read_bytes())])
    return launches


def leveldb_entries(content):
    """Blocks of 32 KiB hold pieces with a 7-byte header: checksum, length, and 1 or 4 if an entry ends."""
    at, entry = 7, b""
    while at + 7 <= len(content):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        entry += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield entry
            entry = b""


def run_record(records):
    return next(record.run for record in records if record.HasField("run"))


def logged(records):
    rows = (record.history.item for record in records if record.HasField("history"))
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows
    ]


@pytest.fixture
def home(monkeypatch, tmp_path):
    """A user who has never used wandb."""
    pytest.importorskip("wandb")
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_wandb_is_the_default_writes_only_under_out_and_keeps_its_id_on_resume(home, capfd):
    main([*(key for key in TINY if key != "logger=csv"), "out=run", "trainer.max_time=00:00:00:00"])
    main(["resume=run", "trainer.max_time=null"])

    first, second = wandb_records("run")
    assert run_record(first).run_id == run_record(second).run_id == read_json("run/provenance.json")["run_id"]
    config = {item.key: item.value_json for record in second for item in record.config.update}
    assert json.loads(config["data"])["batch_size"] == 4
    rows = logged(second)
    assert [row["trainer/global_step"] for row in rows if "learning_rate" in row] == [2, 4, 6, 8, 10, 12]
    names = {name for row in rows for name in row}
    for prefix in ("loss", "switch", "area", "val/iou/", "val/masks"):
        assert any(name.startswith(prefix) for name in names), prefix
    assert [row["val/miou"] for row in rows if "val/miou" in row] == [read_json("run/metrics.json")["miou"]]
    assert list(Path("run").glob("wandb/offline-run-*/files/media/images/mask/val/*.png"))
    time.sleep(1)
    main(["resume=run"])  # A finished run is only scored again.
    assert logged(wandb_records("run")[2]) == []
    assert os.listdir() == ["run"] and os.listdir(home) == []
    assert "wandb" not in capfd.readouterr().err


def test_wandb_overlays_of_wide_and_tall_photos_have_the_one_size_that_wandb_records(home):
    Path("photos/masks").mkdir(parents=True)
    rows = ["image,tags,split"]
    for index, size in enumerate([(64, 40), (40, 64)] * 4):
        Image.new("RGB", size, (30 * index, 90, 0)).save(f"photos/{index}.png")
        Image.new("L", size, index % 2).save(f"photos/masks/{index}.png")
        rows.append(f"{index}.png,{'dog' * (index % 2)},{'val' if index < 2 else 'train'}")
    Path("photos/tags.csv").write_text("\n".join(rows))
    data = ["data=folder", "data.root=photos", "data.crop_size=32", "data.num_workers=0"]

    main([*data, "model=resnet_tiny", "trainer.accelerator=cpu", "trainer.max_steps=2", "out=run"])

    [row] = [row for row in logged(wandb_records("run")[0]) if "val/masks.width" in row]
    files = list(Path("run").glob("wandb/offline-run-*/files/media/images/**/*.png"))
    assert {Image.open(path).size for path in files} == {(row["val/masks.width"], row["val/masks.height"])}
    assert row["val/masks.count"] == 2


def test_each_job_of_a_sweep_has_its_own_folder_and_wandb_run_in_one_group(home):
    main(["--multirun", *TINY, "logger=wandb", "trainer.max_steps=2", "seed=0,1", "out=sweep"])

    first, second = (run_record(wandb_records(f"sweep/{job}")[0]) for job in (0, 1))
    assert first.run_id != second.run_id
    assert first.run_group == second.run_group != ""


@pytest.mark.parametrize("keys", [[], ["logger.project=typed", "logger.run_name=typed too"]])
def test_wandbs_variables_name_the_run_unless_keys_do_and_hold_on_resume(home, monkeypatch, keys):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_PROJECT", "plates")
        patch.setenv("WANDB_NAME", "first try")
        train("run", "logger=wandb", "trainer.max_steps=2", *keys)
    main(["resume=run"])

    names = {(run.project, run.display_name) for run in map(run_record, wandb_records("run"))}
    assert names == {("typed", "typed too") if keys else ("plates", "first try")}


def test_online_with_no_key_is_an_error_and_not_a_prompt(home, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(SystemExit):
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        train("run", "logger=wandb", "logger.offline=false")

    assert "WANDB_API_KEY" in capsys.readouterr().err and os.listdir() == []


def test_tensorboard_shows_each_step_once_after_a_kill():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    launch = Launch(
        [*TINY, "logger=tensorboard", "out=run"], partial(after_step, 9, signal_self, signal.SIGKILL)
    )
    assert launch.wait() == -signal.SIGKILL
    time.sleep(1)  # TensorBoard orders its files by the second in which they were opened.

    main(["resume=run"])

    board = events.EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in board.Scalars("learning_rate")] == [2, 4, 6, 8, 10, 12]
    assert board.Scalars("val/miou")[0].value == pytest.approx(read_json("run/metrics.json")["miou"])
    assert board.Tags()["images"] and "config/text_summary" in board.Tags()["tensors"]


def test_a_missing_logger_package_is_named_with_its_install_command(capsys, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "tensorboard" else find_spec(name, *rest),
    )

    with pytest.raises(SystemExit):
        train("run", "logger=tensorboard")

    assert "pip install tensorboard" in capsys.readouterr().err


@pytest.mark.parametrize("offline", ["true", "false"])
def test_wandb_mode_disabled_writes_and_sends_nothing(home, monkeypatch, offline):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    for name in ("init", "login"):
        monkeypatch.setattr(f"wandb.{name}", Mock(side_effect=AssertionError))

    train("run", "logger=wandb", f"logger.offline={offline}", "trainer.max_steps=2")

    assert (
        not Path("run/wandb").exists() and os.listdir(home) == [] and os.environ["WANDB_MODE"] == "disabled"
    )


def test_under_a_sweeps_agent_it_trains_as_that_sweeps_run(home, monkeypatch):
    agents = {"SWEEP_ID": "s1", "RUN_ID": "r1", "PROJECT": "theirs", "MODE": "offline"}
    for name, value in agents.items():
        monkeypatch.setenv(f"WANDB_{name}", value)

    train("run", "logger=wandb", "--trainer.max_steps=2", "--seed=1")

    run = run_record(wandb_records("run")[0])
    assert (run.run_id, run.sweep_id, run.project) == ("r1", "s1", "theirs")
    assert read_json("run/provenance.json")["run_id"] == "r1"


def test_a_sweeps_run_is_not_forced_offline(home, monkeypatch):
    modes = []
    monkeypatch.setenv("WANDB_SWEEP_ID", "s1")
    monkeypatch.setattr("wandb.login", Mock(return_value=True))
    monkeypatch.setattr("wandb.init", lambda **_: modes.append(os.environ["WANDB_MODE"]) or 1 / 0)

    with pytest.raises(ZeroDivisionError):
        train("run", "logger=wandb")

    assert modes == ["online"]


def test_an_offline_run_that_is_resumed_logs_no_step_twice(home, monkeypatch):
    keep_loss = FiniteGuard.on_train_batch_end
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FiniteGuard, "on_train_batch_end", keep_loss)
        after_step(9, divmod, 1, 0)
        train("run", "logger=wandb")
    time.sleep(1)  # wandb names a launch's folder by the second.

    main(["resume=run"])

    rows = [row for launch in wandb_records("run") for row in logged(launch)]
    assert (
        [row["_step"] for row in rows] == [row["trainer/global_step"] for row in rows] == [2, 4, 6, 8, 10, 12]
    )


def test_the_callers_own_wandb_run_gets_the_figures_and_stays_open(home, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        theirs = wandb.init(mode="offline", dir="theirs")
        train("run", "logger=wandb", "trainer.max_steps=2")
        assert wandb.run is theirs
        theirs.finish()
    finally:
        wandb.teardown()

    assert any("val/miou" in row for row in logged(wandb_records("theirs")[0]))
