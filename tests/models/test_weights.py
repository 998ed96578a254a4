"""Pretrained weights from files, folders and the hub."""

import argparse
import json
import os
import socket
import subprocess
import sys

import pytest
import torch
import torchvision
from safetensors.torch import save_file

from wsseg.models import build_network, create_network
from wsseg.models.backbones.normalisation import saved_normalisation

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 14}


@pytest.fixture(scope="module")
def resnet():
    """A tiny ResNet's weights, with a classifier as published files have."""
    return build_network({"name": "resnet_tiny"}, 1).backbone.state_dict() | {"fc.weight": torch.ones(9, 64)}


def loaded_from(source):
    return create_network({"name": "resnet_tiny", "weights": source}, 2).backbone.state_dict()


def without_classifier(weights):
    return {name: weight for name, weight in weights.items() if name != "fc.weight"}


@pytest.mark.parametrize("source", ["w.pth", "folder/model.safetensors", "folder", "older"])
def test_files_and_folders_give_the_same_backbone(resnet, source):
    os.mkdir("folder"), os.mkdir("older")
    torch.save(resnet, "w.pth")
    torch.save(resnet, "older/pytorch_model.bin")
    save_file(resnet, "folder/model.safetensors")

    torch.testing.assert_close(loaded_from(source), without_classifier(resnet))


@pytest.mark.parametrize("prefix", ["", "module.", "model.backbone."])
@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict"])
def test_a_training_scripts_checkpoint_gives_its_backbone(resnet, key, prefix):
    state = {prefix + name: weight for name, weight in resnet.items()} | {"head.weight": torch.ones(1)}
    torch.save({"epoch": 3, key: state, "args": argparse.Namespace(lr=0.1)}, "run.pth")

    torch.testing.assert_close(loaded_from("run.pth"), without_classifier(resnet))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Dinov2", "Dinov2WithRegisters"])
def test_a_dinov2_classifier_gives_its_backbone(family):
    import transformers

    config = getattr(transformers, f"{family}Config")(**SIZES, image_size=56)
    theirs = getattr(transformers, f"{family}ForImageClassification")(config).eval()
    theirs.save_pretrained("saved")
    images = torch.randn(2, 3, 56, 56)

    ours = create_network({"name": "dinov2_small", "weights": "saved"}, 2).backbone(images)

    torch.testing.assert_close(ours.deep.flatten(2).mT, theirs.base_model(images).last_hidden_state[:, -16:])


@pytest.mark.slow
def test_a_dinov2_folder_brings_its_normalisation(working_folder):
    import transformers

    transformers.Dinov2Model(transformers.Dinov2Config(**SIZES, image_size=56)).save_pretrained("saved")
    (working_folder / "saved/preprocessor_config.json").write_text('{"image_mean": 0.53, "image_std": 0.26}')
    images = torch.rand(1, 3, 64, 64)

    network = create_network({"name": "dinov2_small", "weights": "saved"}, 2)
    reopened = build_network(network.spec, 2)
    reopened.load_state_dict(network.state_dict())

    expected = network.backbone((images - 0.53) / 0.26).deep
    for each in (network, reopened):
        torch.testing.assert_close(each.encode(images).deep, expected)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["saved", "saved/model.safetensors"])
def test_a_timm_folder_brings_its_normalisation(source):
    import timm
    from timm.models._hub import save_for_hf

    mean, std = (0.7, 0.6, 0.8), (0.2, 0.3, 0.1)
    theirs = timm.create_model("test_vit", pretrained_cfg_overlay={"mean": mean, "std": std}).eval()
    save_for_hf(theirs, "saved", safe_serialization=True)
    images = torch.rand(1, 3, 160, 160)

    network = create_network({"name": "timm/test_vit", "weights": source}, 2)
    reopened = build_network(network.spec, 2)
    reopened.load_state_dict(network.state_dict())

    expected = theirs.forward_features(torchvision.transforms.functional.normalize(images, mean, std))[:, 1:]
    for each in (network, reopened):
        torch.testing.assert_close(each.encode(images).deep.flatten(2).mT, expected)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}, ((0.1, 0.2, 0.3), (0.5, 0.5, 0.5))),
        ({"do_normalize": False, "image_mean": 0.5, "image_std": 0.5}, ((0, 0, 0), (1, 1, 1))),
        ({}, None),
    ],
)
def test_an_image_processor_gives_the_normalisation(working_folder, config, expected):
    (working_folder / "preprocessor_config.json").write_text(json.dumps(config))
    assert saved_normalisation(".") == expected


@pytest.mark.parametrize("std", [None, "wide", [1, 2], [1, 0, 1]])
def test_a_saved_normalisation_that_makes_no_sense_is_named(working_folder, std):
    (working_folder / "config.json").write_text(json.dumps({"mean": 0.5, "std": std}), encoding="utf-8-sig")
    with pytest.raises(ValueError, match="The backbone's std must be"):
        saved_normalisation(".")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Dinov2", "Dinov2WithRegisters"])
@pytest.mark.parametrize("shape", [(112, 112), (42, 56), (140, 126)])
def test_dinov2_gives_the_tokens_of_the_model_that_was_saved(family, shape):
    import transformers

    config = getattr(transformers, f"{family}Config")(**SIZES, image_size=112)
    theirs = getattr(transformers, f"{family}Model")(config).eval()
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.3)
    theirs.save_pretrained("saved")
    images = torch.randn(2, 3, *shape)

    ours = create_network({"name": "dinov2_small", "weights": "saved", "layers": [1, 2]}, 2).backbone(images)

    _, *states = theirs(images, output_hidden_states=True).hidden_states
    first, last = (theirs.layernorm(state)[:, -shape[0] * shape[1] // 14**2 :] for state in states)
    torch.testing.assert_close(ours.deep.flatten(2).mT, last, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.layers.flatten(2).mT, torch.cat([first, last], 2), rtol=1e-4, atol=1e-4)


def test_a_spec_from_before_antialiasing_keeps_resizing_without_it():
    vit = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_register_tokens": 4}
    embeddings = build_network({"name": "dinov2_small", "vit": vit}, 2).backbone.embeddings
    blank = torch.zeros(1, 3, 56, 56)

    added = embeddings(blank)[:, 5:] - embeddings.patch_embeddings["projection"].bias

    grid = embeddings.position_embeddings[:, 1:].mT.unflatten(2, (37, 37))
    torch.testing.assert_close(added, torch.nn.functional.interpolate(grid, 4, mode="bicubic").flatten(2).mT)


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("resnet18", "w.pth", "does not fit model=resnet18"),
        ("resnet_tiny", "cut.pth", "not a whole safetensors or PyTorch file"),
        ("resnet_tiny", "run.ckpt", "Use init=, resume= or teacher="),
        ("resnet_tiny", "other.pth", "holds no state dict"),
        ("resnet_tiny", "two.pth", "several times, under student. and teacher."),
        ("resnet_tiny", "weights/missing.pth", "there is no file or folder"),
        ("resnet_tiny", ".", "holds no model.safetensors"),
    ],
)
def test_wrong_weights_are_named(resnet, working_folder, name, source, message):
    torch.save(resnet, "w.pth")
    torch.save({"state_dict": resnet, "wsseg": {}}, "run.ckpt")
    torch.save({"epoch": 3}, "other.pth")
    torch.save({part + key: resnet[key] for part in ("student.", "teacher.") for key in resnet}, "two.pth")
    (working_folder / "cut.pth").write_bytes((working_folder / "w.pth").read_bytes()[:5000])

    with pytest.raises((ValueError, OSError), match=message):
        create_network({"name": name, "weights": source}, 2)


@pytest.mark.slow
def test_an_unreachable_hub_says_how_to_give_a_local_file(working_folder):
    code = "from wsseg.models.weights import read_weights; read_weights('timm/resnet18.a1_in1k')"
    with socket.socket() as closed:  # bound but not listening, so connections are refused
        closed.bind(("127.0.0.1", 0))
        environment = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        environment["HF_HUB_CACHE"] = str(working_folder)
        result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

    assert "model.weights=/path/to/model.safetensors" in result.stderr.splitlines()[-1]
    assert "Retrying" not in result.stderr
