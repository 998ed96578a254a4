"""data.tile: which windows get which tags, and runs on them."""

import lightning as L
import numpy as np
import pytest
import torch
from PIL import Image

import wsseg
from tests.training.fits import TINY_VIT, assert_same_weights, fit, segmenter, shapes, trainer
from tests.training.mosaics import write_mosaics
from wsseg.data import FileRecord


@pytest.fixture(scope="module")
def mosaics(tmp_path_factory):
    root = tmp_path_factory.mktemp("large") / "mosaics"
    return root, write_mosaics(root, size=(200, 300), stain=(10, 14), count=(12, 4))


def data_of(root, **changes):
    return wsseg.TaggedDataModule(root, **{"tile": 32, "batch_size": 8, "num_workers": 0, **changes})


class Windows(L.Callback):
    def on_train_start(self, trainer, module):
        self.records = trainer.datamodule.loader.records


def windows_of(data, **changes):
    fit(segmenter(data.classes, **changes), data, max_steps=2, callbacks=[seen := Windows()])
    return seen.records


def part(mask, window):
    y0, x0, y1, x1 = window.edges
    return mask[y0:y1, x0:x1]


@pytest.mark.slow
def test_a_tag_goes_only_to_the_windows_that_show_it(mosaics):
    root, masks = mosaics
    data = data_of(root)
    windows = windows_of(data)
    tagged = [window for window in windows if window.tags]
    assert all(part(masks[window.name], window).any() for window in tagged)
    assert all(part(masks[window.name], window).sum() < 20 for window in windows if not window.tags)
    assert {window.name for window in tagged} == {record.name for record in data.train_records if record.tags}
    assert len(windows) == 3 * len(tagged) and len(data.train_records) == 12


@pytest.mark.slow
def test_small_stains_are_found(tmp_path):
    masks = write_mosaics(tmp_path, size=(300, 400), stain=(18, 24), count=(12, 2))
    module = segmenter(["stain"], method=None, crop_size=64)
    fit(module, data_of(tmp_path, tile=64), max_steps=200)
    found, truth = module.eval().predictor().predict(tmp_path / "13.png").mask > 0, masks["13.png"] > 0
    assert (found & truth).sum() / (found | truth).sum() > 0.5


def test_the_command_trains_on_windows_and_its_checkpoint_keeps_the_tile(tmp_path):
    small = ["model=resnet_tiny", "trainer.max_steps=2", "data.batch_size=4", "data.crop_size=32"]
    data = ["data=shapes", "data.size=32", "data.num_train=8", "data.num_val=2", "data.tile=24"]
    assert wsseg.train(None, tmp_path / "run", [*small, *data]).settings.tile == 24
    saved = torch.load(tmp_path / "run/checkpoints/last.ckpt")
    assert len(saved["TaggedDataModule"]["windows"]) > len(saved["wsseg_images"]["digests"]) == 8


@pytest.mark.parametrize("backbone", ["resnet_tiny", "dinov2_small"])
@pytest.mark.slow
def test_a_resumed_fit_has_the_same_windows_and_weights(mosaics, tmp_path, backbone):
    vit = {"model": TINY_VIT, "method": None, "crop_size": 28} if backbone == "dinov2_small" else {}
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    whole, resumed = (segmenter(["stain"], backbone, **vit) for _ in range(2))
    fit(whole, data_of(mosaics[0], tile=64), callbacks=[saver])
    again = trainer(max_steps=6, limit_val_batches=1)
    again.fit(resumed, data_of(mosaics[0], tile=64), ckpt_path=tmp_path / "step=3.ckpt")
    assert_same_weights(whole, resumed)
    assert "val/miou" in again.callback_metrics and wsseg.load(tmp_path / "step=3.ckpt").settings.tile == 64


@pytest.mark.parametrize("kind", ["masks", "boxes", "points"])
@pytest.mark.slow
def test_labels_overrule_the_search_and_move_with_their_window(mosaics, tmp_path, kind):
    """The label marks a spot that looks like any other."""
    spot = np.zeros((200, 300), np.uint8)
    spot[100:106, 158:164] = 1
    (tmp_path / "masks").mkdir()
    Image.fromarray(spot).save(tmp_path / "masks/01.png")
    (tmp_path / "boxes.csv").write_text("image,class,x0,y0,x1,y1\n01.png,stain,158,100,164,106\n")
    (tmp_path / "points.csv").write_text("image,class,x,y\n01.png,stain,160,102\n")
    data = data_of(mosaics[0], **{f"train_{kind}": tmp_path / (kind if kind == "masks" else f"{kind}.csv")})
    windows = [window for window in windows_of(data) if window.has_labels]
    assert any(window.tags for window in windows)
    for window in windows:
        labels, inside = window.read_labels(), part(spot, window)
        assert bool(window.tags) == inside.any()
        assert labels.mask is None or np.array_equal(labels.mask, inside)
        assert all(inside[int(point.y), int(point.x)] for point in labels.points)
        if kind == "boxes":
            assert sum((box.y1 - box.y0) * (box.x1 - box.x0) for box in labels.boxes) == inside.sum()


@pytest.mark.slow
def test_an_image_is_decoded_once_for_the_search_and_once_for_the_cache(mosaics, monkeypatch):
    data, read, names = data_of(mosaics[0], cache=True), FileRecord.read_photo, []
    monkeypatch.setattr(FileRecord, "read_photo", lambda record: names.append(record.name) or read(record))
    windows_of(data)
    assert max(map(names.count, names)) == 2


@pytest.mark.parametrize("count", [1, 10])
@pytest.mark.parametrize("background", [True, False])
def test_every_tag_keeps_a_window_and_no_window_gains_one(count, background):
    data = shapes(tile=20, background=background)
    data.train_records = images = [record for record in data.train_records if record.tags][:count]
    windows = windows_of(data)
    for image in images:
        assert {tag for window in windows if window.name == image.name for tag in window.tags} == {
            *image.tags
        }


def test_images_that_fit_in_a_tile_train_as_without_one():
    modules = [segmenter(shapes().classes) for _ in range(2)]
    for module, tile in zip(modules, (None, 32), strict=True):
        torch.manual_seed(0)
        fit(module, shapes(tile=tile))
    assert_same_weights(*modules)


@pytest.mark.parametrize("tile", [8, -1, 32.5, True, "big"])
def test_a_bad_tile_is_refused(tile):
    with pytest.raises(ValueError, match="data.tile must be a whole number from 16"):
        shapes(tile=tile)
