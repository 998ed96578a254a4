import csv
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
import torch.distributed as dist
from PIL import Image

from tests.datasets import write_coco, write_folder
from wsseg.checkpoint import describe
from wsseg.cli import predict
from wsseg.cli.evaluate import main
from wsseg.config.inference import InferenceSettings
from wsseg.data import PixelFormat, find_photos, open_dataset, write_mask
from wsseg.evaluation.training_set import describe_training_set
from wsseg.models import build_network

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/evaluate.py"
SHAPES = {"name": "shapes", "root": None, "size": 32, "num_train": 3, "num_val": 5, "num_classes": 3}
PHOTOS = open_dataset(SHAPES)
QUICK = ("localization=[corloc,pointing_game,pxap]", "device=cpu")


def save_checkpoint(path, data):
    """Random weights, with a threshold that makes the masks neither empty nor full."""
    torch.manual_seed(0)
    network = build_network({"name": "resnet_tiny"}, len(PHOTOS.classes)).eval()
    with torch.no_grad():
        logits, _ = network(torch.stack([record.read_photo() for record in PHOTOS.split("val")]) / 255)
    settings = InferenceSettings(size=32, threshold=logits.sigmoid().amax(dim=1).median().item())
    weights = {f"network.{name}": value for name, value in network.state_dict().items()}
    torch.save(
        {"state_dict": weights, "wsseg": describe(network.spec, PHOTOS.classes, settings, {"data": data})},
        path,
    )
    return path


@pytest.fixture(scope="module")
def ckpt(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model") / "epoch=1 (é).ckpt", SHAPES)


@pytest.fixture
def voc(working_folder):
    """The validation shapes in VOC's layout, under a name that looks like an interpolation."""
    root = working_folder / "${oc.env:HOME} [1]"
    for folder in ("JPEGImages", "ImageSets/Segmentation"):
        (root / folder).mkdir(parents=True)
    for number, record in enumerate(PHOTOS.split("val")):
        Image.fromarray(record.read_photo().permute(1, 2, 0).numpy()).save(root / f"JPEGImages/{number}.png")
        write_mask(root / f"SegmentationClass/{number}.png", record.read_mask())
    (root / "classes.txt").write_text("\n".join(PHOTOS.classes))
    (root / "ImageSets/Segmentation/val.txt").write_text("0\n1\n2\n3\n4\n")
    return root


def read_metrics(out):
    return json.loads(Path(out, "metrics.json").read_bytes())


def metrics_of(*arguments):
    main([*arguments, "out=scores", "overwrite=true"])
    return read_metrics("scores")


def error_of(capsys, *arguments):
    with pytest.raises(SystemExit) as caught:
        main([*arguments, "out=scores"])
    assert caught.value.code == 1
    return capsys.readouterr().err


def test_a_checkpoint_alone_is_enough(ckpt, capsys):
    metrics = metrics_of(f"ckpt={ckpt}")
    assert 0 < metrics["miou"] < 100
    assert None not in [value for key, value in metrics.items() if "true_tags" in key]
    assert list(metrics["iou"]) == ["background", *PHOTOS.classes]
    assert metrics["protocol"]["data"] == SHAPES
    assert list(metrics["trust"]) == list(PHOTOS.classes)
    assert (metrics["protocol"]["ckpt"], metrics["protocol"]["photos"]) == (os.path.relpath(ckpt), 5)
    assert f"{metrics['miou']:.2f}" in capsys.readouterr().out
    assert Path("scores/report.html").is_file()
    assert "overwrite=true" in error_of(capsys, f"ckpt={ckpt}", "split=train")
    assert read_metrics("scores") == metrics


@pytest.mark.slow
def test_a_baseline_is_scored_on_the_same_images_with_its_own_settings(ckpt, capsys):
    alone = metrics_of(f"ckpt={ckpt}", *QUICK)
    same = metrics_of(f"ckpt={ckpt}", f"baseline={ckpt}", *QUICK)["baseline"]
    assert (same["foreground_miou_difference"], same["foreground_miou_difference_interval"]) == (0, [0, 0])
    metrics = metrics_of(f"ckpt={ckpt}", f"baseline={ckpt}", "threshold=0.99", *QUICK)
    baseline, (low, high) = metrics["baseline"], metrics["baseline"]["foreground_miou_difference_interval"]
    assert baseline["iou"] == alone["iou"] != metrics["iou"]
    assert baseline["foreground_miou_difference"] == pytest.approx(
        metrics["foreground_miou"] - alone["foreground_miou"]
    )
    assert low < baseline["foreground_miou_difference"] < high
    assert "Against baseline" in capsys.readouterr().out and "Against" in Path(
        "scores/report.html"
    ).read_text("utf-8")


def test_pseudo_labels_hold_only_their_images_tags(ckpt):
    plain, limited = (
        metrics_of(f"ckpt={ckpt}", "split=train", f"true_tags={on}", *QUICK) for on in ("false", "true")
    )
    assert limited["protocol"]["true_tags"] and limited["confusion"] != plain["confusion"]
    rows = list(csv.DictReader(Path("scores/per_image.csv").read_text("utf-8").splitlines()))
    assert {row["tagged"] for row in rows if row["predicted_pixels"] != "0"} == {"1"}


def test_masks_that_predictions_json_does_not_list_are_refused(voc, ckpt, capsys):
    predict.main([f"ckpt={ckpt}", f"input={voc / 'JPEGImages/0.png'}", "out=predicted", "device=cpu"])
    for number in range(1, 5):
        shutil.copy(voc / f"SegmentationClass/{number}.png", "predicted/masks")
    for folder in ("predicted", "predicted/masks"):
        assert "does not list 1.png, 2.png" in error_of(
            capsys, f"predictions={folder}", "data=voc", f"data.root={voc}"
        )


@pytest.mark.slow
def test_the_runs_own_split_is_scored_also_for_a_baseline(ckpt):
    data = {"name": "folder", "root": str(write_folder(Path("images"), masks=(), split_column=False))}
    held_out = open_dataset({**data, "val_fraction": 0.5})
    checkpoint = torch.load(save_checkpoint("run.ckpt", data), weights_only=True)
    torch.save({**checkpoint, "wsseg_split": held_out.split_record()}, "run.ckpt")
    metrics = metrics_of("ckpt=run.ckpt", f"baseline={ckpt}", *QUICK)
    assert metrics["protocol"]["photos"] == len(held_out.split("val")) != len(open_dataset(data).split("val"))
    assert metrics["baseline"]["tag_map"] == metrics["tag_map"]


@pytest.mark.slow
def test_typed_settings_replace_the_checkpoints(ckpt):
    arguments = (f"ckpt={ckpt}", "localization=[]", "split=train", "data.num_train=2")
    plain = metrics_of(*arguments)
    changed = metrics_of(*arguments, "scales=[1,2]", "flip=true", "refine=true", "ops=reference")
    expected = {**plain["protocol"]["inference"], "scales": [1, 2], "flip": True, "refine": True}
    assert changed["protocol"]["inference"] == expected
    assert changed["protocol"]["photos"] == 2
    assert changed["confusion"] != plain["confusion"]
    assert plain["corloc_true_tags"] is None


@pytest.mark.slow
def test_the_checkpoints_data_path_stays_text_and_may_move(voc, ckpt, capsys):
    expected = metrics_of(f"ckpt={ckpt}", *QUICK)["confusion"]
    assert metrics_of(f"ckpt={ckpt}", "data=voc", f"data.root={voc}", *QUICK)["confusion"] == expected
    save_checkpoint("voc.ckpt", {"name": "voc", "root": str(voc)})
    assert metrics_of("ckpt=voc.ckpt", *QUICK)["confusion"] == expected
    voc.rename("moved")
    assert "data.root=<folder>" in error_of(capsys, "ckpt=voc.ckpt")
    assert metrics_of("ckpt=voc.ckpt", "data.root=moved", *QUICK)["confusion"] == expected


def test_a_folder_with_tags_alone_gets_tag_scores_and_pictures(ckpt, capsys):
    data = ("data=folder", f"data.root={write_folder(Path('photos'), masks=())}")
    metrics = metrics_of(f"ckpt={ckpt}", *data)
    assert [key for key, value in metrics.items() if isinstance(value, float)] == ["tag_map"]
    assert len(list(Path("scores/pictures").iterdir())) == 4
    assert "no true masks" in error_of(capsys, "predictions=photos", "overwrite=true", *data)


@pytest.mark.slow
def test_deep_images_are_read_with_the_checkpoints_range(ckpt):
    for folder, gain, kind in (("plain", 1, np.uint8), ("deep", 16, np.uint16)):
        for number, record in enumerate(PHOTOS.split("val")):
            write_mask(f"{folder}/masks/{number}.png", record.read_mask())
            Image.fromarray((record.read_photo()[1].numpy() // 2).astype(kind) * gain).save(
                f"{folder}/{number}.png"
            )
        rows = [
            f"{n}.png,{';'.join(PHOTOS.classes[tag] for tag in one.tags)}\n"
            for n, one in enumerate(PHOTOS.split("val"))
        ]
        Path(folder, "tags.csv").write_text("image,tags\n" + "".join(rows))
    checkpoint = torch.load(ckpt, weights_only=True)
    checkpoint["wsseg"]["pixels"] = PixelFormat(range=(0, 255 * 16)).as_dict()
    torch.save(checkpoint, "deep.ckpt")
    common = ("ckpt=deep.ckpt", "data=folder", "split=all", "trust=false", *QUICK)
    plain, deep = (metrics_of(*common, f"data.root={folder}") for folder in ("plain", "deep"))
    assert (deep["confusion"], deep["pxap_true_tags"]) == (plain["confusion"], plain["pxap_true_tags"])


@pytest.mark.slow
def test_a_folder_kept_apart_is_scored_whole(ckpt):
    root = write_folder(Path("photos"), masks=())
    data = (f"ckpt={ckpt}", "data=folder", f"data.root={root}", *QUICK)
    assert metrics_of(*data, "split=all")["protocol"]["photos"] == len(find_photos(root))
    assert metrics_of(f"ckpt={ckpt}", "split=all", *QUICK)["protocol"]["photos"] == 3 + 5


@pytest.mark.slow
def test_coco_gets_the_scores_of_the_same_photos_in_a_folder(ckpt):
    pytest.importorskip("pycocotools")
    coco = metrics_of(f"ckpt={ckpt}", "data=coco", f"data.root={write_coco(Path('coco'))}", *QUICK)
    folder = metrics_of(f"ckpt={ckpt}", "data=folder", f"data.root={write_folder(Path('photos'))}", *QUICK)
    assert coco["tag_ap"] == folder["tag_ap"]
    assert coco["miou"] == pytest.approx(folder["miou"], abs=1)
    assert coco["corloc_true_tags"] is not None
    assert folder["corloc_true_tags"] is None


@pytest.mark.slow
def test_predicted_masks_get_the_checkpoints_score(voc, ckpt):
    predict.main([f"ckpt={ckpt}", f"input={voc / 'JPEGImages'}", "out=predicted", "device=cpu"])
    from_files = metrics_of("predictions=predicted", "data=voc", f"data.root={voc}")
    assert from_files["confusion"] == metrics_of(f"ckpt={ckpt}", *QUICK)["confusion"]
    assert from_files["tag_map"] is from_files["protocol"]["inference"] is None


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
def test_another_tools_masks_in_any_encoding(voc, mode):
    Path("theirs").mkdir()
    for path in (voc / "SegmentationClass").iterdir():
        with Image.open(path) as mask:
            saved = Image.fromarray(np.array(mask)) if mode == "L" else mask.convert(mode)
            saved.save(Path("theirs", path.name))
    assert metrics_of("predictions=theirs", "data=voc", f"data.root={voc}")["miou"] == 100


@pytest.mark.slow
def test_masks_are_read_in_the_class_order_of_their_predictions_json(voc, capsys):
    for number, record in enumerate(PHOTOS.split("val")):
        write_mask(f"theirs/masks/{number}.png", np.array([0, 3, 2, 1])[record.read_mask().numpy()])
    data = ("data=voc", f"data.root={voc}")
    assert metrics_of("predictions=theirs", *data)["miou"] < 100
    Path("theirs/predictions.json").write_text(json.dumps({"classes": PHOTOS.classes[::-1]}))
    assert metrics_of("predictions=theirs", *data)["miou"] == 100
    assert metrics_of("predictions=theirs/masks", *data)["miou"] == 100
    Path("theirs/predictions.json").write_text('{"classes": ["cat"')
    assert "predictions.json is not valid JSON" in error_of(
        capsys, "predictions=theirs", "overwrite=true", *data
    )


def test_black_and_white_masks_take_their_class_from_the_one_tag_with_a_warning(voc):
    arguments = ("predictions=theirs", "data=voc", f"data.root={voc}")
    Path("theirs").mkdir()
    for number in range(5):
        truth = np.zeros((32, 32), np.uint8)
        truth[:8] = 1 + number % 3
        write_mask(voc / f"SegmentationClass/{number}.png", truth)
        Image.fromarray((truth > 0) * np.uint8(255)).save(f"theirs/{number}.png")
    metrics = metrics_of(*arguments)
    assert metrics["miou"] == 100 and "flatters" in metrics["warnings"][0]
    for number in range(5):  # a tool that abstains gains nothing
        write_mask(f"theirs/{number}.png", np.full((32, 32), 255))
    metrics = metrics_of(*arguments)
    assert metrics["foreground_miou"] == 0 and "Every predicted mask is empty" in metrics["warnings"][0]


def test_without_a_background_a_released_model_predicts_none(ckpt):
    metrics = metrics_of(f"ckpt={ckpt}", "data.background=false", "localization=[]")
    assert metrics["miou"] == metrics["foreground_miou"] and metrics["iou"]["background"] is None
    assert not np.array(metrics["confusion"])[:, 0].any()


def test_heat_maps_of_any_range_are_scored_for_localization(voc, capsys):
    arguments = ("predictions=theirs", "data=voc", f"data.root={voc}")
    Path("theirs").mkdir()
    for number, record in enumerate(PHOTOS.split("val")):
        maps = record.read_mask().numpy() == np.arange(1, 4)[:, None, None]
        np.save(f"theirs/{number}.npy", 40.0 * maps - 25)
    metrics = metrics_of(*arguments)
    assert metrics["pointing_game_true_tags"] == 100 and metrics["pxap_true_tags"] > 95
    assert (metrics["miou"], metrics["warnings"]) == (None, [])
    number = next(number for number, record in enumerate(PHOTOS.split("val")) if record.tags)
    np.save(f"theirs/{number}.npy", np.zeros((8, 8), np.uint8))
    assert metrics_of(*arguments)["pointing_game_true_tags"] < 100
    for content, message in [(np.zeros((4, 8, 8)), "(3, h, w)"), ({1: 2}, "plain array"), (np.nan, "finite")]:
        np.save(f"theirs/{number}.npy", content)
        assert message in error_of(capsys, *arguments, "overwrite=true")


@pytest.mark.slow
def test_images_that_the_model_trained_on_are_flagged(ckpt, capsys):
    checkpoint = torch.load(ckpt, weights_only=True)
    torch.save({**checkpoint, "wsseg_images": describe_training_set(PHOTOS.split("train"), 3)}, "new.ckpt")
    torch.save({**checkpoint, "wsseg_run": {"train_fingerprint": PHOTOS.fingerprint(["train"])}}, "old.ckpt")
    assert metrics_of("ckpt=new.ckpt", *QUICK)["protocol"]["photos_trained_on"] == 0
    for name in ("new.ckpt", "old.ckpt"):
        [warning] = metrics_of(f"ckpt={name}", "split=all", "trust=false", *QUICK)["warnings"]
        assert "trained on 3 of these 8" in warning
        assert warning in capsys.readouterr().out and warning in Path("scores/report.html").read_text("utf-8")


def test_bad_predictions_are_named(voc, capsys):
    arguments = ("predictions=theirs", "data=voc", f"data.root={voc}")
    shutil.copytree(voc / "SegmentationClass", "theirs")
    write_mask("theirs/3.png", np.zeros((8, 9)))
    assert "3.png is 9x8" in error_of(capsys, *arguments)
    write_mask("theirs/3.png", np.full((32, 32), 9))
    assert "3.png holds the value 9" in error_of(capsys, *arguments)
    Path("theirs/3.png").unlink()
    assert "lacks 1 of the 5 masks: 3.png" in error_of(capsys, *arguments)
    assert not Path("scores/metrics.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give one of ckpt="),
        (["ckpt={}", "predictions=."], "Give one of ckpt="),
        (["predictions=."], "data=voc"),
        (["predictions=.", "data=shapes", "flip=true"], "no effect"),
        (["ckpt={}", "split=tset"], "tset"),
        (["ckpt={}", "data.num_vall=2"], "Did you mean 'data.num_val'?"),
        (["ckpt={}", "data.num_classes=4"], "not in the checkpoint's classes"),
        (["ckpt={}", "localization=boxes"], "each corloc"),
        (["ckpt={}", "scales=[0]"], "scales must be"),
        (["ckpt={}", "ops=fast"], "reference"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(ckpt, capsys, arguments, message):
    assert message in error_of(capsys, *(argument.format(ckpt) for argument in arguments))
    assert not Path("scores").exists()


@pytest.mark.slow
def test_torchrun_with_two_ranks_gives_each_job_of_a_sweep_one_ranks_result(ckpt):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [f"ckpt={ckpt}", *QUICK, "--multirun", "data.num_val=5,1", "out=sweep"]
    result = subprocess.run(
        [*launcher, *loopback, SCRIPT, *arguments], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Scores on val") == 2
    assert sorted(path.name for path in Path("sweep").iterdir()) == ["0", "1"]
    assert read_metrics("sweep/0") == metrics_of(f"ckpt={ckpt}", *QUICK)
    assert read_metrics("sweep/1") == metrics_of(f"ckpt={ckpt}", *QUICK, "data.num_val=1")


def exit_codes_of_three_ranks(store, *arguments):
    def rank_main(rank):
        pytest.MonkeyPatch().setenv("RANK", str(rank))
        dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=3)
        try:
            main(arguments)
        finally:
            dist.destroy_process_group()

    ranks = [multiprocessing.get_context("fork").Process(target=rank_main, args=(rank,)) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    return [process.exitcode for process in ranks]


@pytest.mark.slow
def test_three_ranks_give_one_ranks_files(ckpt, tmp_path):
    assert exit_codes_of_three_ranks(tmp_path / "store", f"ckpt={ckpt}", *QUICK, "out=three") == [0, 0, 0]
    assert read_metrics("three") == metrics_of(f"ckpt={ckpt}", *QUICK)
    assert Path("three/report.html").read_bytes() == Path("scores/report.html").read_bytes()


@pytest.mark.slow
def test_a_bad_photo_on_one_rank_stops_them_all(voc, ckpt, tmp_path):
    (voc / "JPEGImages/1.png").write_bytes(b"")
    arguments = (f"ckpt={ckpt}", "data=voc", f"data.root={voc}", *QUICK, "out=three")
    assert exit_codes_of_three_ranks(tmp_path / "store", *arguments) == [1, 1, 1]
    assert not Path("three/metrics.json").exists()


def test_a_split_of_another_bit_depth_is_refused_until_its_range_is_given(capsys, ckpt, voc):
    data = [f"ckpt={ckpt}", "data=voc", f"data.root={voc}", "split=val"]
    expected = metrics_of(*data, *QUICK)["confusion"]
    for path in list(voc.glob("JPEGImages/*.png")):
        tifffile.imwrite(path.with_suffix(".tif"), np.asarray(Image.open(path), np.uint16) * 16)
        path.unlink()

    assert "data.range" in error_of(capsys, *data, "overwrite=true")
    with pytest.raises(SystemExit):
        predict.main(data)
    assert "data.range" in capsys.readouterr().err
    assert metrics_of(*data, *QUICK, "data.range=[0,4080]")["confusion"] == expected
