"""Several ranks, as real gloo processes on the CPU."""

import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from tests.run.runs import (
    PATIENCE,
    SCRIPT,
    STEPS,
    TINY,
    Launch,
    after_step,
    assert_same_training,
    checkpoint,
    fill_the_disk,
    history,
    read_json,
    sabotaged,
    signal_self,
    train,
)
from wsseg.cli import evaluate
from wsseg.cli.train import main
from wsseg.training.run import ranks as run_module
from wsseg.training.run.ranks import run_on_local_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "unbroken", "trainer.devices=2")


@pytest.fixture
def on_ranks(monkeypatch):
    """Run `sabotage` first in some ranks of the next launch."""

    def arrange(ranks, sabotage):
        def launch(job, size):
            monkeypatch.setattr(run_module, "run_on_local_ranks", run_on_local_ranks)
            return run_on_local_ranks(partial(sabotaged, sabotage, ranks, job), size)

        monkeypatch.setattr(run_module, "run_on_local_ranks", launch)

    return arrange


def test_five_photos_score_the_same_on_one_two_and_three_ranks(unbroken):
    evaluate.main([f"ckpt={unbroken}", "out=one", "device=cpu"])
    main([f"resume={unbroken}", "out=three", "trainer.devices=3"])

    one, two, three = (read_json(f"{run}/metrics.json")["confusion"] for run in ("one", unbroken, "three"))
    assert one == two == three
    assert read_json(unbroken / "provenance.json")["launches"][0]["ranks"] == 2


def forbid_writing(folder):
    def audit(event, arguments):
        writes = event in ("os.mkdir", "os.rename", "os.remove") or (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        assert not (writes and str(arguments[0]).startswith(folder)), f"{event} {arguments}"

    sys.addaudithook(audit)


def test_only_rank_zero_writes_and_statistics_and_figures_cover_the_whole_batch(on_ranks, tmp_path):
    on_ranks([1], partial(forbid_writing, str(tmp_path)))
    switch_at_once = ["method.mask_start=0", "method.switch_start=0", "method.switch_tau=0"]
    options = ["trainer.max_steps=1", "data.batch_size=5", *switch_at_once]

    uneven = checkpoint(train(tmp_path / "three", "trainer.devices=3", *options))["state_dict"]
    alone = checkpoint(train("one", *options))["state_dict"]

    statistics = [name for name in alone if name.endswith(("running_mean", "running_var"))]
    assert statistics
    for name in statistics:
        torch.testing.assert_close(uneven[name], alone[name], rtol=1e-3, atol=1e-4)
    [pooled], [whole] = history(tmp_path / "three"), history("one")
    figures = [name for name in whole if name.startswith("switch/")]
    assert figures
    for name in figures:
        assert float(pooled[name]) == pytest.approx(float(whole[name]), rel=1e-3)


def test_a_killed_rank_ends_the_run_and_resume_is_exact(unbroken, on_ranks, capsys):
    on_ranks([1], partial(after_step, 8, signal_self, signal.SIGKILL))
    with pytest.raises(SystemExit):
        train("run", "trainer.devices=2")
    assert "Rank 1 ended with status -9" in capsys.readouterr().err
    assert checkpoint("run")["global_step"] == 5

    main(["resume=run", "data.num_workers=1"])

    assert_same_training(unbroken, "run")
    assert [row["step"] for row in history("run")] == [row["step"] for row in history(unbroken)]
    assert history("run")[-3:] == history(unbroken)[-3:]


def test_sigterm_to_one_rank_stops_all_after_the_same_step(unbroken, on_ranks):
    on_ranks([1], partial(after_step, 7, signal_self, signal.SIGTERM))
    with pytest.raises(SystemExit) as caught:
        train("run", "trainer.devices=2")
    assert (caught.value.code, checkpoint("run")["global_step"]) == (143, 7)

    main(["resume=run"])

    assert_same_training(unbroken, "run")


def test_sigterm_to_the_command_reaches_its_ranks():
    def signal_once_it_trains():
        deadline = time.monotonic() + PATIENCE
        while not Path("run/checkpoints/last.ckpt").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        if callable(signal.getsignal(signal.SIGTERM)):
            signal_self(signal.SIGTERM)

    threading.Thread(target=signal_once_it_trains, daemon=True).start()
    with pytest.raises(SystemExit) as caught:
        train("run", "trainer.devices=2", "trainer.max_steps=5000")

    assert caught.value.code == 143 and 5 <= checkpoint("run")["global_step"] < 5000


def test_a_mistake_found_by_the_ranks_is_reported_once(capsys):
    with pytest.raises(SystemExit):
        train("run", "trainer.devices=2", "inference.threshold=2")

    assert capsys.readouterr().err.count("threshold must be") == 1


def fill_the_disk_and_keep_stderr(log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    after_step(1, fill_the_disk)


def test_a_full_disk_on_two_ranks_gives_one_message_and_no_traceback(on_ranks, capsys):
    on_ranks([0, 1], partial(fill_the_disk_and_keep_stderr, Path("ranks.log").absolute()))

    with pytest.raises(SystemExit):
        train("run", "trainer.devices=2")

    assert "Could not write run/checkpoints/last.ckpt" in capsys.readouterr().err
    assert "Traceback" not in Path("ranks.log").read_text()


def test_a_sweep_on_two_ranks_has_one_folder_for_each_job():
    main(["--multirun", *TINY, "trainer.devices=2", "trainer.max_steps=2", "seed=0,1", "out=sweep"])

    assert sorted(os.listdir("sweep")) == ["0", "1"] and os.listdir() == ["sweep"]
    assert [checkpoint(f"sweep/{job}")["wsseg"]["config"]["seed"] for job in (0, 1)] == [0, 1]


def test_torchrun_gives_the_same_bits_in_one_folder(unbroken):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [*torchrun, *rendezvous, SCRIPT, *TINY], capture_output=True, text=True, timeout=PATIENCE
    )

    assert done.returncode == 0, done.stderr
    assert done.stdout.count(f"Trained {STEPS} steps") == 1
    [run] = Path("outputs/train").iterdir()
    assert_same_training(unbroken, run)


def become_srun_task(node, port):
    """`srun -N2 -n2` inside salloc: no --ntasks-per-node, and a job name that Lightning takes for a shell."""
    counts = {"NTASKS": 2, "STEP_NUM_TASKS": 2, "NNODES": 2}
    place = {"JOB_NAME": "interactive", "JOB_ID": 1, "PROCID": node, "NODEID": node, "LOCALID": 0}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in (counts | place).items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def test_two_tasks_with_sruns_variables_for_two_nodes_give_the_same_bits(unbroken):
    port = find_free_network_port()

    tasks = [
        Launch([*TINY, "out=run", "resume=run"], partial(become_srun_task, node, port)) for node in (0, 1)
    ]

    assert [task.wait() for task in tasks] == [0, 0], [task.output for task in tasks]
    assert "mIoU" in tasks[0].output and "mIoU" not in tasks[1].output
    assert_same_training(unbroken, "run")
