import csv
import importlib.util
import json
from pathlib import Path

import pytest
import torch
import yaml

from benchmarks.suite import rows, tasks
from benchmarks.suite.command import main
from benchmarks.suite.tables import write_tables
from benchmarks.suite.variants import ABLATIONS
from tests.datasets import write_folder
from wsseg.training import stages

TINY = (
    "overrides=model=resnet_tiny data.crop_size=32 data.batch_size=4 trainer.max_steps=2 data.num_workers=0"
)
TINY_VIT = (
    "overrides=model=dinov2_small model.weights=null data.crop_size=56 data.num_workers=0 "
    "model.vit={hidden_size:32,num_hidden_layers:2,num_attention_heads:2}"
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """One set, with the masks of its training images kept apart."""
    root = tmp_path_factory.mktemp("sets")
    write_folder(root / "toy", masks=("train", "val"), num_train=20)
    labels = root / "train-labels/toy"
    (labels / "masks/photos").mkdir(parents=True)
    for path in list((root / "toy/masks/photos").glob("train_*")):
        path.rename(labels / "masks/photos" / path.name)
    with (root / "toy/tags.csv").open() as file:
        few = [row for row in csv.DictReader(file) if row["tags"]][:3]
    (labels / "few.txt").write_text("".join(f"{row['image']}\n" for row in few))
    for name, heading, place in (("points", "x,y", "16,16"), ("boxes", "x0,y0,x1,y1", "2,2,30,30")):
        lines = [f"{row['image']},{tag},{place}\n" for row in few for tag in row["tags"].split(",")]
        (labels / f"{name}.csv").write_text(f"image,class,{heading}\n" + "".join(lines))
    return root


def results_of(root, *arguments):
    main([f"root={root}", "out=suite", *arguments])
    paths = Path("suite").glob("*/*/*/result.json")
    return {"/".join(path.parts[1:4]): json.loads(path.read_bytes()) for path in paths}


@pytest.mark.slow
def test_our_rows_run_through_the_commands(root):
    results = results_of(root, TINY, "rows=[suggested,boxes+no_kl,flipped]", "count=2", "flipped=0.2")
    assert len(results["suggested/toy/0"]["labelled"]) == 2 and results["flipped/toy/0"]["flips"] == 4
    assert results["flipped/toy/0"]["foreground_miou"] is not None
    kept = Path("suite/boxes+no_kl/toy/0")
    config, metrics = (
        yaml.safe_load((kept / "config.yaml").read_bytes()),
        (kept / "metrics.json").read_bytes(),
    )
    assert config["method"]["kl_weight"] == 0 and config["data"]["train_boxes"]
    assert results["boxes+no_kl/toy/0"]["plain_foreground_miou"] == json.loads(metrics)["foreground_miou"]
    assert (kept / "per_image.csv").exists() and not list(Path("suite").rglob("*.ckpt"))


@pytest.mark.slow
def test_a_kept_run_still_finds_its_masks(root):
    results_of(root, TINY, "rows=[masks]", "keep_runs=true")
    config = yaml.safe_load(Path("suite/masks/toy/0/work/run/config.yaml").read_bytes())
    assert len(list(Path(config["data"]["train_masks"]).rglob("*.png"))) == 3


@pytest.mark.slow
def test_stages_are_scored_with_no_training(root):
    results = results_of(root, TINY, "rows=[stages_masks]")
    assert [stage["name"] for stage in results["stages_masks/toy/0"]["stages"]] == ["seeds", "walk", "colour"]
    assert "Trained" not in Path("suite/stages_masks/toy/0/log.txt").read_text("utf-8")
    assert "| tags and the few masks: 3. colour |" in Path("suite/tables.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("row", ["stages", "stages_masks"])
def test_each_ablation_changes_the_pseudo_labels(root, monkeypatch, row):
    maps, masks_of = [], stages._masks
    monkeypatch.setattr(stages, "_masks", lambda own, *rest: maps.append(own[-1]) or masks_of(own, *rest))
    names = [row, *(f"{row}+{name}" for name in ABLATIONS[row])]
    results_of(root, TINY_VIT, f"rows=[{','.join(names)}]")
    whole, *ablated = torch.stack(maps).chunk(len(names))
    assert [name for name, own in zip(names[1:], ablated, strict=True) if torch.equal(own, whole)] == []


def test_more_masks_are_the_few_and_then_seeded_tagged_images(root, monkeypatch):
    def train(experiment, train_masks):
        assert len(list(train_masks.rglob("*.png"))) == 8
        return {"foreground_miou": 1}

    monkeypatch.setattr(rows, "_MANY_MASKS", 8)
    monkeypatch.setattr(rows.Experiment, "train", train)
    first, again = (results_of(root, "rows=[masks_50]", "seeds=[0,1]", "redo=true") for _ in range(2))
    chosen = [first[f"masks_50/toy/{seed}"]["labelled"] for seed in (0, 1)]
    assert chosen[0] == again["masks_50/toy/0"]["labelled"] != chosen[1]
    assert chosen[0][:3] == chosen[1][:3] == (root / "train-labels/toy/few.txt").read_text().split()
    with (root / "toy/tags.csv").open() as file:
        assert set(chosen[0]) <= {row["image"] for row in csv.DictReader(file) if row["tags"]}


def test_no_tag_of_a_scored_image_reaches_the_published_figure(monkeypatch):
    calibration = {"foreground_miou_cross_validated": 50, "foreground_miou_without_rule": 40}
    monkeypatch.setattr(tasks, "run_row", lambda _: {"foreground_miou": 60, "calibration": calibration})
    for name in ("toy", "glas"):
        Path("sets", name).mkdir(parents=True)
    results_of("sets", "rows=[tags,masks]")
    tables = Path("suite/tables.md").read_text("utf-8")
    assert tables.index("| wsseg, tags | 50.0 | **50.0** | 40.0 | 1 |") < tables.index("| 60.0 | **60.0** |")


def test_only_what_is_missing_changed_or_failed_runs_again(root, monkeypatch):
    ran = []

    def run_row(experiment):
        ran.append(experiment.task.key)
        return {"foreground_miou": 10 / experiment.task.seed}

    monkeypatch.setattr(tasks, "run_row", run_row)
    with pytest.raises(SystemExit, match="failed: tags/toy/0$"):
        results_of(root, "rows=[tags]", "seeds=[0,1]")
    for variant in ("a=1 b=[1,2]", "a=1 b=[1,2]", "a=2"):
        results_of(root, "rows=[tags,mine]", "seeds=[1]", f"variants.mine={variant}")
    results_of(root, "rows=[boxes]", "seconds=1e-9")
    assert ran == ["tags/toy/0", "tags/toy/1", "tags+mine/toy/1", "tags+mine/toy/1"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("rows=[tag]", "no row 'tag'"),
        ("rows=[unet_few+no_kl]", "no row"),
        ("sets=[tyo]", "no set"),
        ("job=2", "jobs"),
    ],
)
def test_mistakes_are_named(root, mistake, message):
    with pytest.raises(SystemExit, match=message):
        results_of(root, mistake)


def test_tables_average_seeds_then_sets():
    def result(row, name, seed, iou):
        figures = {"foreground_miou": iou, "plain_foreground_miou": iou, "iou": {"": 9, "a": iou}}
        return {"row": row, "set": name, "seed": seed, "device": "CPU", "jobs": 1, "seconds": 1, **figures}

    runs = [("tags", "x", 0, 10), ("tags", "x", 1, 20), ("tags", "y", 0, 75), ("masks", "x", 0, 50)]
    tables = write_tables([result(*run) for run in runs])
    assert "| wsseg, tags | 15.0 | 75.0 | **45.0** | 1 to 2 |" in tables
    assert "| wsseg, tags and the few masks | 50.0 | – | – | 1 |" in tables


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "package"),
    [
        ("gradcam", "pytorch_grad_cam"),
        ("patchcore", "anomalib"),
        ("unet_few", "segmentation_models_pytorch"),
        ("dinov2_few", "wsseg"),
    ],
)
def test_peers_are_scored_by_our_scorer(root, row, package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    networks = (
        "peer_encoder=resnet18",
        "peer_weights=null",
        "peer_dinov2=dinov2_small",
        "peer_dinov2_weights=null",
    )
    side = f"peer_side={28 if row == 'dinov2_few' else 64}"
    result = results_of(root, f"rows=[{row}]", *networks, side, "peer_steps=3")[f"{row}/toy/0"]
    assert 0 <= result["foreground_miou"] <= 100 and result["median_regions"]["true"] >= 1
