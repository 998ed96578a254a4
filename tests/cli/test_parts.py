"""A user's own parts, callbacks and loggers, given to the train command by `_target_`."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.run.runs import TINY, assert_same_training, checkpoint, history, read_json, train
from wsseg.cli import evaluate, export, predict, suggest
from wsseg.cli import train as command
from wsseg.cli.train import main

pytestmark = pytest.mark.slow

LIGHTNING = "lightning.pytorch"
MINE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Conv2d(3, width, 8, 8), nn.ReLU())

class Seeds(nn.Module):
    def forward(self, step):
        return step.class_logits.sigmoid()

class Refiner(nn.Module):
    def forward(self, step, maps):
        return maps**2

class Loss(nn.Module):
    def __init__(self, fails=None):
        super().__init__()
        self.fails = fails
        if fails == "early":
            raise ValueError("my own mistake")

    def forward(self, step):
        if self.fails:
            raise ValueError("my own mistake")
        return step.mask_logits.square().mean()
"""
LOSS = "method.extra_losses.small._target_=mine.Loss"


@pytest.fixture(autouse=True)
def mine(monkeypatch, working_folder):
    Path("mine.py").write_text(MINE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def test_every_part_comes_from_the_config_and_the_run_resumes_from_its_folder(capsys):
    parts = [
        *(key for key in TINY if not key.startswith("model=")),
        "+model.backbone={_target_:mine.Net,width:16}",
        "method.seeds._target_=mine.Seeds",
        "method.refiners=[{_target_:mine.Refiner}]",
        LOSS,
        "trainer.max_steps=4",
    ]
    model = command.train(out="whole", overrides=parts)
    main([*parts, "out=parts", "trainer.max_time=00:00:00:00"])
    main(["resume=parts", "trainer.max_time=null"])

    assert model.predict(torch.zeros(3, 20, 30, dtype=torch.uint8)).mask.shape == (20, 30)
    assert float(history("whole")[-1]["small"]) > 0
    assert checkpoint("whole")["wsseg"]["network"]["name"] == "custom"
    assert_same_training("whole", "parts")

    del sys.modules["mine"]
    Image.new("RGB", (30, 20)).save("a.png")
    for opener, arguments in ((evaluate, []), (predict, ["input=a.png"]), (export, []), (suggest, [])):
        with pytest.raises(SystemExit):
            opener.main(["ckpt=whole", *arguments])
        assert "backbone._target_=" in capsys.readouterr().err and "mine" not in sys.modules
    named = ["ckpt=whole", "backbone._target_=mine.Net", "backbone.width=16"]
    evaluate.main([*named, "out=again", "trust=false", "localization=[]"])
    predict.main([*named, "input=a.png", "out=seen"])
    assert read_json("again/metrics.json")["confusion"] == read_json("whole/metrics.json")["confusion"]
    assert np.array_equal(Image.open("seen/masks/a.png"), model.predict("a.png").mask)


def test_a_checkpoints_own_config_imports_nothing(capsys):
    shutil.copy(train("run", LOSS, "trainer.max_steps=2") / "checkpoints/last.ckpt", "alone.ckpt")
    del sys.modules["mine"]

    with pytest.raises(SystemExit):
        main(["resume=alone.ckpt", "out=more"])
    main([*TINY[1:], "init=alone.ckpt", "out=fresh", "trainer.max_steps=2"])

    assert "a checkpoint runs no code" in capsys.readouterr().err and "mine" not in sys.modules
    main(["resume=alone.ckpt", "out=more", LOSS, "trainer.max_steps=3"])
    assert checkpoint("more")["global_step"] == 3


@pytest.mark.parametrize(("when", "devices"), [("early", 1), ("late", 1), ("late", 2)])
def test_an_error_in_a_part_shows_its_traceback(capsys, when, devices):
    with pytest.raises(SystemExit):
        train("run", LOSS, f"method.extra_losses.small.fails={when}", f"trainer.devices={devices}")

    printed = capsys.readouterr().err
    assert 'mine.py", line' in printed and "my own mistake" in printed


def test_a_target_that_does_not_exist_gets_one_line(capsys):
    with pytest.raises(SystemExit):
        train("run", "method.seeds._target_=mine.Seedz")

    [line] = capsys.readouterr().err.partition("Error: ")[2].splitlines()
    assert "method.seeds" in line and "Seedz" in line and not Path("run").exists()


@pytest.mark.parametrize("argument", ["callbacks=early", "method.refiners=[crf]", "callbacks.best.mode=max"])
def test_a_part_without_a_target_is_refused(capsys, argument):
    with pytest.raises(SystemExit):
        train("run", argument)

    assert re.search("needs a _target_|a mapping", capsys.readouterr().err)


def test_model_checkpoint_keeps_the_best_step_and_changes_no_weight():
    best = f"{{_target_:{LIGHTNING}.callbacks.ModelCheckpoint,monitor:val/miou,mode:max,filename:best}}"

    run = train("run", f"callbacks.best={best}", "+trainer.val_check_interval=3")

    scores = {int(row["step"]): float(row["val/miou"]) for row in history(run) if row["val/miou"]}
    saved = torch.load(run / "checkpoints/best.ckpt", weights_only=True)
    assert list(scores) == [3, 6, 9, 12] and saved["global_step"] == max(scores, key=scores.get)
    assert_same_training(run, train("plain"))


def test_early_stopping_ends_the_run_with_a_checkpoint_and_a_score_and_a_logger_gets_it_all():
    stop = f"{{_target_:{LIGHTNING}.callbacks.EarlyStopping,monitor:val/miou,mode:max,min_delta:100}}"
    logger = f"{{_target_:{LIGHTNING}.loggers.CSVLogger,save_dir:logs}}"
    arguments = [key for key in TINY if key != "logger=csv"]

    main([*arguments, f"callbacks=[{stop}]", f"logger={logger}", "out=run"])

    assert checkpoint("run")["global_step"] == read_json("run/metrics.json")["steps"] == 4
    [table] = Path("logs").rglob("metrics.csv")
    assert {"loss", "val/miou"} <= set(table.read_text().splitlines()[0].split(","))
    assert not Path("run/wandb").exists()


@pytest.mark.parametrize("key", ["model", "model.name"])
def test_any_timm_model_by_name(key):
    main(
        ["-m", *TINY[1:], f"{key}=timm/test_convnext", "model.weights=null", "trainer.max_steps=2", "out=run"]
    )

    assert checkpoint("run/0")["wsseg"]["network"]["name"] == "timm/test_convnext"


def test_callbacks_that_watch_val_work_on_two_ranks_and_across_a_resume():
    best = f"{{_target_:{LIGHTNING}.callbacks.ModelCheckpoint,monitor:val/miou,mode:max,filename:best}}"
    train("run", f"callbacks.best={best}", "trainer.devices=2", "trainer.max_steps=2")

    main(["resume=run", "trainer.max_steps=4"])

    assert [row["step"] for row in history("run") if row["val/miou"]] == ["1", "2", "3", "4"]
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]
