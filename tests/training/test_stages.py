"""wsseg-evaluate stages=true, with parts whose maps are known."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from wsseg.cli import evaluate, train

pytestmark = pytest.mark.slow

PARTS = f"{__name__}."
OWN = [
    f"seeds={{_target_:{PARTS}Bright}}",
    f"refiners=[{{_target_:{PARTS}Same}},{{_target_:{PARTS}OnlyGreen}}]",
]
TINY_VIT = [
    "model=dinov2_small",
    "model.weights=null",
    "model.vit={hidden_size:32,num_hidden_layers:2,num_attention_heads:2}",
    "model.head_channels=16",
    "data.crop_size=56",
]


class Bright(nn.Module):
    """Takes both the green and the red square for the class."""

    def forward(self, step):
        return step.images.amax(dim=1, keepdim=True).gt(0.5).float()


class Same(nn.Module):
    def forward(self, step, maps):
        return maps


class OnlyGreen(nn.Module):
    def forward(self, step, maps):
        return maps * nn.functional.adaptive_avg_pool2d(step.images[:, 1:2], maps.shape[2:]).gt(0.5)


class Recorder(nn.Module):
    """Static seeds that note the features to which they are fitted."""

    is_static = True
    seen = []

    def fit(self, data):
        self.seen.append(next(data.steps(torch.arange(2))).features.clone())

    def forward(self, step):
        return step.tags[:, :, None, None].expand(-1, -1, 4, 4)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Wide images. The tagged ones show a green square, which is the class, and a red one of its size."""
    root, rows = tmp_path_factory.mktemp("squares"), [("image", "tags", "split")]
    for folder in ("data", "masks", "few"):
        (root / folder).mkdir()
    for number in range(12):
        image, mask = np.full((32, 64, 3), number, np.uint8), np.zeros((32, 64), np.uint8)
        if number % 2:
            image[8:24, 8:24, 1] = image[8:24, 40:56, 0] = 255
            mask[8:24, 8:24] = 1
        Image.fromarray(image).save(root / f"data/{number}.png")
        for folder in ("masks", "few") if number == 1 else ("masks",):
            Image.fromarray(mask).save(root / folder / f"{number}.png")
        rows.append((f"{number}.png", "green" * (number % 2), "val" if number > 9 else "train"))
    with (root / "data/tags.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return root


def trained(root, out, *arguments):
    small = ["trainer.max_steps=4", "data.batch_size=4", "data.num_workers=0", "logger=csv"]
    train.main([f"data.root={root / 'data'}", f"out={out}", *small, *arguments])
    return out


def scored(root, run, *arguments):
    keys = ["split=train", "true_tags=true", "stages=true", f"data.masks={root / 'masks'}", "localization=[]"]
    evaluate.main([f"ckpt={run}", "out=scores", "overwrite=true", *keys, *arguments])
    return json.loads(Path("scores/metrics.json").read_bytes())


@pytest.fixture(scope="module")
def run(root):
    """Its method pads images, so that half of each canvas is not the image."""
    own = [f"method.{argument}" for argument in OWN]
    return trained(root, root / "run", "model=resnet_tiny", f"data.train_masks={root / 'few'}", *own)


def test_each_stage_is_scored_blind_to_the_users_labels(root, run, capsys):
    metrics = scored(root, run, *OWN)
    seeds, same, refined, network = metrics["stages"]
    assert (seeds["name"], refined["name"]) == ("seeds", f"{PARTS}OnlyGreen")
    assert seeds["foreground_miou"] == seeds["iou"]["green"] == pytest.approx(50, abs=2)
    assert same["iou"] == seeds["iou"]  # In training, the one mask would have ruled its red square out.
    assert refined["foreground_miou"] > 90
    assert network["foreground_miou"] == metrics["foreground_miou"]
    assert f"{refined['foreground_miou']:.2f}" in capsys.readouterr().out


def test_labels_that_are_gone_are_not_passed_over(root, run, capsys):
    (root / "few").rename(root / "moved")
    try:
        with pytest.raises(SystemExit):
            scored(root, run, *OWN)
        assert "data.train_masks" in capsys.readouterr().err
        assert scored(root, run, *OWN, f"data.train_masks={root / 'moved'}")["stages"]
    finally:
        (root / "moved").rename(root / "few")


def test_seeds_are_fitted_on_the_backbone_that_the_run_started_from(root):
    seeds = f"seeds={{_target_:{PARTS}Recorder}}"
    tuned = ["method.teach_start=0.25", "method.backbone_lr=0.1", "seed=3"]
    metrics = scored(root, trained(root, "tuned", *TINY_VIT, f"method.{seeds}", *tuned), seeds, "refiners=[]")
    in_training, again = Recorder.seen
    assert torch.equal(in_training, again)
    assert [stage["name"] for stage in metrics["stages"]] == ["seeds", "trained network"]
    assert metrics["stages"][0]["foreground_miou"] == pytest.approx(100 / 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "seeds of your own"),
        ([*OWN, "split=val"], "needs split=train true_tags=true"),
        ([*OWN, "stages=false"], "no effect without stages=true"),
        ([*OWN, "data.masks=null"], "Give data.masks="),
    ],
)
def test_what_cannot_be_scored_is_named(root, run, arguments, message, capsys):
    with pytest.raises(SystemExit):
        scored(root, run, *arguments)
    assert message in capsys.readouterr().err
