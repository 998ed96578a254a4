"""Hydra's own launchers and sweepers, and the command inside a user's Hydra app."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.run.runs import PATIENCE, TINY, checkpoint, read_json
from wsseg.cli.train import main, train

pytestmark = pytest.mark.slow

SHORT = [*TINY, "trainer.max_steps=2"]


def test_submitits_local_launcher_runs_a_job_in_a_process_of_its_own():
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")

    main(["-m", *SHORT, "hydra/launcher=submitit_local", "seed=range(3,4)", "out=a (1)=é"])

    assert sorted(os.listdir("a (1)=é")) == [".submitit", "0"] and os.listdir() == ["a (1)=é"]
    assert checkpoint("a (1)=é/0")["wsseg"]["config"]["seed"] == 3
    assert "completed successfully" in next(Path("a (1)=é").glob(".submitit/*/*.out")).read_text()


@pytest.mark.parametrize("in_a_file", [False, True])
def test_optuna_finds_the_best_val_score(in_a_file):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    Path("experiment").mkdir()
    Path("experiment/tune.yaml").write_text(
        "# @package _global_\ndefaults: [override /hydra/sweeper: optuna]\n"
        "hydra: {sweeper: {params: {method.mask_lr: 'interval(0.001,0.1)'}}}"
    )
    search = ["-cd", ".", "experiment=tune"]
    if not in_a_file:
        search = ["hydra/sweeper=optuna", "method.mask_lr=interval(0.001,0.1)"]

    main(["-m", *SHORT, *search, "hydra.sweeper.n_trials=3", "hydra.sweeper.direction=maximize", "out=sweep"])

    scores = {
        checkpoint(job)["wsseg"]["config"]["method"]["mask_lr"]: read_json(job / "metrics.json")["miou"]
        for job in Path("sweep").glob("[012]")
    }
    found = yaml.safe_load(Path("sweep/optimization_results.yaml").read_bytes())
    assert len(scores) == 3
    assert found["best_value"] == max(scores.values()) == scores[found["best_params"]["method.mask_lr"]]


def test_the_call_raises_and_works_twice():
    with pytest.raises(FileNotFoundError, match="nowhere"):
        train("nowhere")
    with pytest.raises(ValueError, match="Did you mean 'seed'"):
        train(overrides=["sed=1"])

    models = [train(out=out, overrides=SHORT) for out in (Path("first"), None)]

    assert models[0].classes == models[1].classes == tuple(checkpoint("first")["wsseg"]["classes"])


def test_the_call_leaves_a_users_hydra_app_as_it_was():
    Path("conf").mkdir()
    Path("conf/train.yaml").write_text("mine: 1")
    Path("app.py").write_text(f"""
import hydra
from wsseg.cli.train import train

@hydra.main("conf", "train", version_base="1.2")
def main(config):
    train(out=f"run{{config.mine}}", overrides={SHORT})
    again = hydra.compose("train", return_hydra_config=True)
    print("still", again.mine, again.hydra.job.name, again.hydra.runtime.version_base)

main()
""")

    done = subprocess.run(
        [sys.executable, "app.py", "-m", "mine=1,2"], capture_output=True, text=True, timeout=PATIENCE
    )

    assert done.returncode == 0, done.stderr
    assert done.stdout.count("still 1 app 1.2") == 2 and checkpoint("run2")["global_step"] == 2
