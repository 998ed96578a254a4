import json
import os
import socket
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import wsseg
from tests.inference.networks import (
    CLASSES,
    DINOV2,
    RESNET,
    clouds,
    make_checkpoint,
    maps_of,
    save_checkpoint,
    trained_network,
)
from wsseg.checkpoint import FORMAT_VERSION, describe, read_checkpoint, write_checkpoint
from wsseg.config.inference import InferenceSettings
from wsseg.inference.loading import load_predictor, open_checkpoint
from wsseg.inference.predictor import Predictor
from wsseg.models import create_network


@pytest.mark.parametrize("spec", [RESNET, DINOV2], ids=["resnet", "dinov2"])
def test_a_checkpoint_alone_gives_the_same_predictions_with_no_network(spec, monkeypatch):
    save_checkpoint("model.ckpt", spec, flip=True, threshold=0.4)
    expected = Predictor(trained_network(spec), CLASSES, InferenceSettings(64, flip=True, threshold=0.4))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("loading used the network"))
    random_state = torch.get_rng_state()
    loaded = wsseg.load("model.ckpt", device="cpu")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (loaded.classes, loaded.settings) == (CLASSES, expected.settings)
    torch.testing.assert_close(
        maps_of(loaded, [clouds(40, 60)]), maps_of(expected, [clouds(40, 60)]), rtol=0, atol=0
    )


def test_a_run_folder_stands_for_its_last_checkpoint(monkeypatch):
    Path("run/checkpoints").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match="holds no checkpoints"):
        wsseg.load("run")
    with pytest.raises(FileNotFoundError, match="No checkpoint at nowhere"):
        wsseg.load("nowhere")
    save_checkpoint("run/checkpoints/last.ckpt")
    monkeypatch.setenv("HOME", os.getcwd())
    for path in ("run", Path("run/checkpoints"), "~/run"):
        assert wsseg.load(path).classes == CLASSES


def test_the_folders_of_a_stock_trainer_open_their_newest_checkpoint():
    folder = Path("root/lightning_logs/version_0/checkpoints")
    folder.mkdir(parents=True)
    os.utime(save_checkpoint(folder / "epoch=9-step=10.ckpt", size=32), (0, 0))
    for path in (folder, *folder.parents[:3]):
        assert wsseg.load(path).settings.size == 32
    save_checkpoint(folder / "epoch=10-step=11.ckpt", size=48)
    with pytest.warns(UserWarning, match="2 checkpoints.*epoch=10"):
        assert wsseg.load("root").settings.size == 48


def test_a_users_backbone_is_asked_for_and_filled():
    def backbone(width=8):
        return torch.nn.Sequential(torch.nn.Conv2d(3, width, 8, 8), torch.nn.BatchNorm2d(width))

    network = create_network({"head_channels": 32}, 3, backbone())
    weights = {f"network.{name}": weight for name, weight in network.state_dict().items()}
    settings = InferenceSettings(64)
    torch.save({"state_dict": weights, "wsseg": describe(network.spec, CLASSES, settings, {})}, "own.ckpt")
    with pytest.raises(ValueError, match="own.ckpt cannot be opened.*backbone=MyNet"):
        open_checkpoint("own.ckpt")
    with pytest.raises(ValueError, match="cannot be opened.*shape"):
        open_checkpoint("own.ckpt", backbone(16))
    fresh, photos = backbone(), [clouds(40, 60)]
    loaded = load_predictor(open_checkpoint("own.ckpt", fresh), "cpu", backbone=fresh)
    torch.testing.assert_close(
        maps_of(loaded, photos), maps_of(Predictor(network, CLASSES, settings), photos)
    )


def test_settings_and_device_can_be_chosen_and_are_checked():
    save_checkpoint("model.ckpt", flip=True, refine=True)
    assert wsseg.load("model.ckpt", refine=False, scales=[1, 2]).settings == InferenceSettings(
        64, (1, 2), True
    )
    with pytest.raises(ValueError, match="Unknown key 'flips'"):
        wsseg.load("model.ckpt", flips=True)
    for device in ("tpu", "meta", "cuda:99"):
        with pytest.raises(ValueError, match=f"device.*{device}"):
            wsseg.load("model.ckpt", device)


def test_only_plain_values_are_written():
    for value in (Path("data"), np.float32(1), print):
        with pytest.raises(TypeError):
            describe(RESNET, CLASSES, InferenceSettings(64), {"data": {"root": value}})


@pytest.mark.parametrize("kept", [0, 1e-5, 0.5, 0.9999])
def test_a_truncated_file_is_called_so(kept):
    content = save_checkpoint(Path("model.ckpt")).read_bytes()
    Path("model.ckpt").write_bytes(content[: int(kept * len(content))])
    with pytest.raises(ValueError, match="model.ckpt is truncated or damaged"):
        wsseg.load("model.ckpt")


def test_a_changed_weight_is_noticed():
    checkpoint = make_checkpoint()
    torch.save(checkpoint, "model.ckpt")
    content = bytearray(Path("model.ckpt").read_bytes())
    content[content.index(next(iter(checkpoint["state_dict"].values())).numpy().tobytes())] ^= 1
    Path("model.ckpt").write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        wsseg.load("model.ckpt")


def test_foreign_files_are_called_so():
    Path("text").write_text("version https://git-lfs")
    torch.save({"state_dict": {"weight": torch.ones(1)}}, "lightning")
    torch.save(torch.ones(1), "tensor")
    torch.save(torch.nn.Linear(1, 1), "module")
    torch.save({}, "legacy", _use_new_zipfile_serialization=False)
    for name, compression in (("stored", zipfile.ZIP_STORED), ("zipped", zipfile.ZIP_DEFLATED)):
        with zipfile.ZipFile(name, "w", compression) as archive:
            archive.writestr("notes.txt", "text")
    for name in os.listdir():
        with pytest.raises(ValueError, match=f"^{name} is .*not a wsseg checkpoint"):
            wsseg.load(name)


def test_a_newer_format_asks_for_an_upgrade():
    torch.save({"wsseg": {"format_version": FORMAT_VERSION + 1}}, "model.ckpt")
    with pytest.raises(ValueError, match=f"format {FORMAT_VERSION + 1}.*Upgrade"):
        wsseg.load("model.ckpt")


def test_a_pickled_call_is_not_made():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    torch.save({**make_checkpoint(), "extra": MakesAFolder()}, "model.ckpt")
    with pytest.raises(ValueError, match="could run code"):
        wsseg.load("model.ckpt")
    assert not Path("made").exists()


def test_interpolations_and_targets_stay_text():
    classes = ("${oc.env:HOME}", "<b>", "007")
    config = {"data": {"root": "${oc.env:HOME}"}, "model": {"_target_": "os.mkdir", "path": "made"}}
    save_checkpoint("model.ckpt", RESNET, classes, config)
    assert set(wsseg.load("model.ckpt").predict(clouds(20, 20)).tags) == set(classes)
    assert read_checkpoint("model.ckpt")["wsseg"]["config"] == config
    assert not Path("made").exists()


def test_paths_are_absolute_only_beside_the_runs_config():
    near, far = Path("images").absolute(), Path(os.devnull).with_name("secret") / "masks"
    config = {"data": {"root": str(near), "train_masks": [str(far)], "tag_separator": "/", "tag": "/m/01g"}}
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/config.yaml").write_text(json.dumps(config))
    save_checkpoint("run/checkpoints/last.ckpt", config=config)
    assert read_checkpoint("run")["wsseg"]["config"] == config

    write_checkpoint(Path("sent.ckpt"), read_checkpoint("run"))
    for path in (Path("sent.ckpt"), Path("run/checkpoints/last.ckpt")):
        assert os.getcwdb() not in path.read_bytes() and b"secret" not in path.read_bytes()
    sent = read_checkpoint("sent.ckpt")["wsseg"]["config"]["data"]
    assert sent == config["data"] | {"root": "images", "train_masks": [".../masks"]}


def nested_in_itself():
    values = []
    values += [values, values]
    return {"values": values}


@pytest.mark.parametrize(
    "entries",
    [
        {"format_version": "1"},
        {"classes": []},
        {"classes": ["a", "a", "b"]},
        {"classes": ["a", "b"]},
        {"classes": [str(number) for number in range(255)]},
        {"inference": {"size": 10**6}},
        {"inference": None},
        {"presence": {"rules": [[1.0] * 4], "fitted_on": ""}},
        {"presence": {"rules": [[1.0], None, None], "fitted_on": ""}},
        {"config": {"tensor": torch.ones(1)}},
        {"config": nested_in_itself()},
        {"network": {}},
        {"network": {"name": "os.system"}},
        {"network": {"name": ["resnet18"]}},
        {"network": {"name": "resnet101"}},
        {"network": {**RESNET, "_target_": "os.mkdir"}},
        {"network": {**RESNET, "head_channels": 10**9}},
        {"network": {**RESNET, "head_channels": -1}},
        {"network": {**RESNET, "stride": "16"}},
        {"network": {**DINOV2, "vit": {"num_hidden_layers": 10**9}}},
        {"network": {**DINOV2, "vit": {"hidden_size": 10**9}}},
        {"network": {**DINOV2, "vit": {"_attn_implementation": "a/b"}}},
    ],
    ids=lambda entries: next(iter(entries)),
)
def test_an_absurd_description_is_refused(entries):
    checkpoint = make_checkpoint()
    checkpoint["wsseg"].update(entries)
    torch.save(checkpoint, "model.ckpt")
    with pytest.raises(ValueError, match="model.ckpt is not a valid wsseg checkpoint"):
        wsseg.load("model.ckpt")


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: None,
        lambda weight: weight.to("meta"),
        lambda weight: torch.zeros(()).expand(weight.shape),
        lambda weight: weight * torch.nan,
    ],
    ids=["none", "meta", "expanded", "nan"],
)
def test_weights_that_are_absent_or_not_finite_are_refused(change):
    checkpoint = make_checkpoint()
    checkpoint["state_dict"] = {name: change(weight) for name, weight in checkpoint["state_dict"].items()}
    torch.save(checkpoint, "model.ckpt")
    with pytest.raises(ValueError, match="its weight"):
        wsseg.load("model.ckpt")


@pytest.mark.gpu
def test_a_checkpoint_saved_from_the_gpu_loads_on_either_device():
    checkpoint = make_checkpoint()
    checkpoint["state_dict"] = {name: weight.cuda() for name, weight in checkpoint["state_dict"].items()}
    torch.save(checkpoint, "model.ckpt")
    on_gpu, on_cpu = wsseg.load("model.ckpt"), wsseg.load("model.ckpt", "cpu")
    assert (on_gpu.device.type, on_cpu.device.type) == ("cuda", "cpu")
    assert (on_gpu.predict(clouds(48, 64)).mask == on_cpu.predict(clouds(48, 64)).mask).mean() > 0.95


def test_stored_features_spare_the_backbone_and_change_no_mask(monkeypatch, tmp_path):
    monkeypatch.setenv("WSSEG_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("WSSEG_FEATURE_CACHE_GB", "1")
    model, images = wsseg.load(save_checkpoint("model.ckpt", DINOV2), "cpu"), [clouds(40, 60)]
    expected, storing, calls = maps_of(model, images), model.with_feature_store(), []
    torch.testing.assert_close(maps_of(storing, images), expected, rtol=0, atol=0)
    model.network.backbone.register_forward_hook(lambda *_: calls.append(None))
    torch.testing.assert_close(maps_of(storing, images), expected, rtol=0, atol=0)
    assert not calls
