"""Every model, method and experiment option, through the train command on tiny data."""

import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.datasets import write_coco, write_voc
from tests.run.runs import TINY, TINY_VIT, checkpoint, history, read_json, train, write_masks
from wsseg.cli.train import main
from wsseg.config.method import MethodSettings

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[2] / "configs"
# Every phase takes a step, and every class is seeded.
SHORT = ["trainer.max_steps=5", "method.teach_start=0.8", "method.switch_tau=0", "model.head_channels=16"]
ON_FILES = [key for key in TINY if not re.match(r"model=|data\.(size|num_[tvc])", key)]

# For each key of the method, a value that must change the weights.
METHOD_CHANGES = {
    "tag_loss": "margin",
    "background_weight": 1,
    "background_share": 0.6,
    "background_border_bias": 3,
    "seeds": "cpg",
    "cpg_classes": 1,
    "spread_steps": 2,
    "mask_start": 0,
    "switch_start": "null",
    "switch_rounds": 1,
    "switch_tau": 1,
    "switch_min_loss": 0,
    "refine_iterations": 0,
    "high": 0.95,
    "low": 0.05,
    "kl_weight": 0,
    "cross_entropy_weight": 0,
    "dice_weight": 1,
    "feature_dropout": 0.5,
    "refiners": "[]",
    "extra_losses": f"{{mine:{{_target_:{__name__}.SmallLogits}}}}",
    "mirror_below": 100,
    "label_weight": 0.1,
    "teach_start": "null",
    "teach_rounds": 2,
    "teach_scales": "[0.5,1.5]",
    "teach_refine_iterations": 0,
    "freeze_backbone": "true",
    "photo_scale": 1.5,
    "zoom": "[0.5,2]",
    "flip": "false",
    "colour_jitter": 0,
    "tag_lr": 0.01,
    "mask_lr": 0.01,
    "backbone_lr": 0,
    "weight_decay": 1,
    "tag_weight_decay": 1,
    "name": "taught",
    "turn_share": 1,
    "tags_tune_backbone": "false",
    "frozen_share": 0.5,
    "average_rate": 1,
    "average_weight": 0,
    "kl_until": 0,
    "teach_smoothing_steps": 3,
    "teach_least_peak": 1,
    "teach_power": 2,
    "label_start": 0.5,
    "label_share": 0.5,
    "restart_lr": 0.5,
}
# These need other images than square shapes, another machine, or a network that has learnt something.
# tests/training and tests/method have them, but for `cpu_bfloat16`.
ELSEWHERE = {
    "stretch",
    "repeat_rare_tags",
    "repeat_power",
    "repeat_most",
    "cpu_bfloat16",
    "switch_growth",
    "switch_least_size",
    "switch_least_peak",
    "size_most_factor",
    "size_prior_images",
    "size_images",
}
# Keys that matter only beside another.
METHOD_CONTEXT = {
    "background_share": ["method.background_weight=1"],
    "background_border_bias": ["method.background_weight=1"],
    "kl_until": ["method.teach_start=0.3"],
    "cpg_classes": ["method.seeds=cpg", "data.num_classes=3"],
    "mirror_below": [*TINY_VIT, "method=dinov2"],
    **dict.fromkeys(("label_weight", "label_start", "label_share"), ["data.train_masks=masks"]),
    **dict.fromkeys(
        ("average_rate", "average_weight"),
        ["method.teach_start=0.3", "method.high=0.6", "method.low=0.4"],
    ),
}
METHOD_BASE = [
    *SHORT,
    "trainer.max_steps=10",
    "method.mask_start=0.2",
    "method.switch_start=0.5",
    "method.mask_lr=0.03",
    "method.high=0.3",
    "method.low=0.1",
]


class SmallLogits(torch.nn.Module):
    def forward(self, step):
        return step.mask_logits.square().mean()


def weights(run):
    return {
        name: value for name, value in checkpoint(run)["state_dict"].items() if name.startswith("network")
    }


def differ(first, second):
    return any(not torch.equal(value, second[name]) for name, value in first.items())


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain") / "run", *METHOD_BASE)


def test_every_key_of_the_method_has_a_case():
    # tests/training has the keys about outlines, which need SAM.
    keys = {key for key in MethodSettings().as_dict() if not key.startswith("outline")}
    assert METHOD_CHANGES.keys() | ELSEWHERE == keys


@pytest.mark.parametrize("key", METHOD_CHANGES)
def test_each_method_key_changes_what_is_learnt(plain, key, unscored):
    context = METHOD_CONTEXT.get(key, [])
    if "data.train_masks=masks" in context:
        write_masks(3)
    before = train("before", *METHOD_BASE, *context) if context else plain

    run = train("run", *METHOD_BASE, *context, f"method.{key}={METHOD_CHANGES[key]}")

    assert differ(weights(run), weights(before))


@pytest.mark.parametrize(
    "options",
    [
        ["model=resnet18", "model.weights=null", "model.stride=8", "model.norm=abn_leaky"],
        ["model=resnet50", "model.weights=null", "model.pooling=topk", "model.top_percent=20"],
        ["model=resnet101", "model.weights=null", "model.norm=batchnorm", "model.smoothing_steps=1"],
        [*TINY_VIT, "model.pooling=ngwp", "model.norm=batchnorm"],
        [*TINY_VIT[1:], "model=dinov2_base"],
    ],
    ids=["resnet18", "resnet50", "resnet101", "dinov2_small", "dinov2_base"],
)
def test_each_model_trains_and_its_checkpoint_names_it(options):
    run = train("run", *SHORT, "data.batch_size=2", *options)

    network = checkpoint(run)["wsseg"]["network"]
    for key, value in (option.split("=") for option in options):
        key = "name" if key == "model" else key.removeprefix("model.")
        assert key in ("weights", "vit", "data.crop_size") or str(network[key]) == value
    assert math.isfinite(read_json(run / "metrics.json")["miou"])
    shutil.rmtree(run)


@pytest.mark.parametrize("experiment", sorted(path.stem for path in (CONFIGS / "experiment").glob("*.yaml")))
def test_each_experiment_runs_on_its_layout(experiment):
    root = (write_coco if experiment.startswith("coco") else write_voc)(Path("data"), num_train=4, num_val=2)
    if "sbd" in experiment:
        lists = root / "ImageSets" / "Segmentation"
        (lists / "train.txt").rename(lists / "train_aug.txt")
    common = [
        *ON_FILES,
        f"data.root={root}",
        "trainer.max_steps=4",
        "data.batch_size=2",
        "model.weights=null",
    ]
    tiny = TINY_VIT[1:] if "dinov2" in experiment else ["model.name=resnet_tiny"]
    if experiment == "glas":
        tiny = [*TINY_VIT[1:], "data.name=voc", "data.tile=0"]
    if "mobile" in experiment:
        tiny = ["model.name=timm/test_efficientnet"]
    if experiment.endswith("taught"):
        main([*common, *TINY_VIT[1:], "experiment=voc_dinov2", "out=teacher"])
        tiny.append("teacher=teacher")

    main([*common, *tiny, f"experiment={experiment}", "out=run"])

    assert read_json("run/metrics.json")["steps"] == 4 and float(history("run")[-1]["loss_kl"]) > 0


def test_the_training_images_masks_and_boxes_change_no_weight():
    root = write_voc(Path("voc"))
    arguments = [*ON_FILES, *SHORT, "model=resnet_tiny", "data=voc", f"data.root={root}"]
    main([*arguments, "out=before"])
    masks = list((root / "SegmentationClass").glob("train_*.png"))
    for path in masks:
        Image.open(path).copy().transpose(Image.Transpose.ROTATE_180).save(path)
        boxes = root / "Annotations" / f"{path.stem}.xml"
        moved = re.sub(r"max>\d+<", "max>2<", re.sub(r"min>\d+<", "min>1<", boxes.read_text()))
        boxes.write_text(moved)

    main([*arguments, "out=after"])

    assert len(masks) == 12 and not differ(weights("after"), weights("before"))
