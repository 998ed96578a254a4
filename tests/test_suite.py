import csv
import importlib.util
import json
from pathlib import Path

import pytest

from benchmarks.suite import rows
from benchmarks.suite.command import main
from benchmarks.suite.tables import write_tables
from tests.datasets import write_folder

TINY = (
    "overrides=model=resnet_tiny data.crop_size=32 data.batch_size=4 trainer.max_steps=2 data.num_workers=0"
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
    return json.loads(Path("suite/results.json").read_bytes())


def test_our_rows_run_through_the_commands(root):
    results = results_of(root, TINY, "rows=[suggested,boxes,flipped]", "count=2", "flipped=0.2")
    assert list(results) == ["tags/toy/0", "suggested/toy/0", "boxes/toy/0", "flipped/toy/0"]
    own = json.loads(Path("suite/runs/tags/toy/0/run/metrics.json").read_bytes())
    assert f"| wsseg, tags | {own['foreground_miou']:.1f} |" in Path("suite/tables.md").read_text("utf-8")
    assert len(list(Path("suite/runs/suggested/toy/0/masks").rglob("*.png"))) == 2
    assert results["flipped/toy/0"]["flips"] == 4


def test_only_what_is_missing_changed_or_failed_runs_again(root, monkeypatch):
    ran = []

    def ours(settings, task, folder):
        ran.append(task.key)
        return {"foreground_miou": 10 / task.seed}

    monkeypatch.setattr(rows, "_ours", ours)
    with pytest.raises(SystemExit, match="failed: tags/toy/0$"):
        results_of(root, "rows=[tags]", "seeds=[0,1]")
    for variant in ("a=1", "a=1", "a=2"):
        results_of(root, "rows=[tags,mine]", "seeds=[1]", f"variants.mine={variant}")
    assert ran == ["tags/toy/0", "tags/toy/1", "tags+mine/toy/1", "tags+mine/toy/1"]
    for mistake, message in (
        ("rows=[tag]", "no row 'tag'"),
        ("no_background=[tyo]", "no set"),
        ("job=2", "job"),
    ):
        with pytest.raises(SystemExit, match=message):
            results_of(root, mistake)


def test_tables_average_seeds_then_sets():
    def entry(row, name, seed, iou):
        facts = {"device": "CPU", "jobs": 1, "seconds": 1, "background": True}
        return {
            "row": row,
            "set": name,
            "seed": seed,
            "foreground_miou": iou,
            "iou": {"": 9, "a": iou},
            **facts,
        }

    entries = [
        ("tags", "x", 0, 10),
        ("tags", "x", 1, 20),
        ("tags", "y", 0, 75),
        ("masks", "x", 0, 50),
    ]
    tables = write_tables({str(one): entry(*one) for one in entries})
    assert "| wsseg, tags | 15.0 | 75.0 | **45.0** | 1 to 2 |" in tables
    assert "| wsseg, tags and the few masks | 50.0 | – | – | 1 |" in tables


@pytest.mark.parametrize(
    ("row", "package"),
    [("gradcam", "pytorch_grad_cam"), ("patchcore", "anomalib"), ("unet_few", "segmentation_models_pytorch")],
)
def test_peers_are_scored_by_our_scorer(root, row, package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    tiny = ("peer_encoder=resnet18", "peer_weights=null", "peer_side=64", "peer_steps=3")
    result = results_of(root, f"rows=[{row}]", *tiny)[f"{row}/toy/0"]
    assert 0 <= result["foreground_miou"] <= 100 and result["median_regions"]["true"] >= 1
