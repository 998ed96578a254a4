"""Run folders of the first release open, resume and run again.

samples/format_1 holds three runs that the release (989c4b5) made on a CPU, each stopped by SIGTERM before its
twelfth and last step, and the weights with which the release then ended them. Each provenance.json has its
command. Never remake them: they stand for the folders that users hold.
"""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import wsseg
from tests.run.runs import checkpoint, history
from tests.training.fits import assert_same_weights, trainer
from wsseg.cli.train import main

SAMPLES = Path(__file__).parent / "samples" / "format_1"
RUNS = {"resnet": [], "vit": [], "taught": [f"teacher={SAMPLES / 'vit'}"]}


def assert_ends_as_the_release_did(network, name, share=0.02):
    """Other CPUs round otherwise, so the bound is a share of the way that the release went after the stop."""
    end, stop, own = (
        load_file(SAMPLES / f"{name}_end.safetensors"),
        wsseg.load(SAMPLES / name).network,
        network,
    )
    for part in ("backbone", "tag_head", "mask_head"):
        keys = [key for key in end if key.startswith(part) and "running" not in key]
        way, miss = (
            torch.cat([(one.state_dict()[key].cpu() - end[key]).flatten() for key in keys]).norm()
            for one in (stop, own)
        )
        assert miss < share * way, part


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_stopped_run_goes_on_as_it_did_under_the_release(name):
    shutil.copytree(SAMPLES / name, "run")

    main(["resume=run", *RUNS[name]])

    assert_ends_as_the_release_did(wsseg.load("run").network, name)
    assert [int(row["step"]) for row in history("run")] == [2, 4, 6, 8, 10, 12]


def test_a_stock_trainer_opens_and_resumes_its_checkpoint():
    path = SAMPLES / "vit" / "checkpoints" / "last.ckpt"
    module = wsseg.WeakSegmenter.load_from_checkpoint(path)
    assert_same_weights(module, wsseg.load(path, "cpu"))
    data = wsseg.TaggedDataModule(checkpoint(SAMPLES / "vit")["wsseg"]["config"]["data"])

    trainer(max_steps=12).fit(module, data, ckpt_path=path)

    assert_ends_as_the_release_did(module.network, "vit")


@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_its_config_runs_again_with_every_value_kept(name):
    main(["--config-dir", str(SAMPLES / name), "--config-name", "config", "out=again"])

    saved, again = (
        yaml.safe_load((run / "config.yaml").read_bytes()) for run in (SAMPLES / name, Path("again"))
    )
    assert saved["model"].pop("vit", {}).items() <= (again["model"]["vit"] or {}).items()
    for group in ("data", "model", "method", "trainer", "inference"):
        assert {key: value for key, value in saved[group].items() if value is not None}.items() <= again[
            group
        ].items()
    assert checkpoint("again")["global_step"] == 12
    if name == "resnet":  # A transformer's random weights came from a library, and are drawn otherwise now.
        assert_ends_as_the_release_did(wsseg.load("again").network, name, share=0.3)
