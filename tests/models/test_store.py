"""The feature cache saves work, and never changes a result."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from wsseg.models import build_network
from wsseg.models.store import FeatureStore

VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56}
IMAGES = torch.randint(256, (6, 3, 42, 56), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def network(layers=(1,), **vit):
    torch.manual_seed(0)
    return build_network({"name": "dinov2_small", "vit": VIT | vit, "layers": list(layers)}, 2).eval()


def run(images=IMAGES, model=None, **arguments):
    """A new store's tokens, and how many of the images it computed."""
    model, widths = model or network(), []
    with model.backbone.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[2:])):
        return FeatureStore(model).tokens(images, **arguments), widths.count(images.shape[2:])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("WSSEG_CACHE_DIR", raising=False)
    monkeypatch.delenv("WSSEG_FEATURE_CACHE_GB", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/wsseg/features"


@pytest.fixture
def expected(monkeypatch, folder):
    with monkeypatch.context() as patch:
        patch.setenv("WSSEG_FEATURE_CACHE_GB", "0")
        tokens, _ = run()
    assert not folder.exists()
    return tokens


def test_an_image_is_computed_once_and_gets_the_same_bits_in_any_batch(expected):
    first, computed = run(IMAGES[[4, 1]].contiguous(memory_format=torch.channels_last))
    assert torch.equal(first, expected[[4, 1]]) and computed == 2

    second, computed = run()
    assert torch.equal(second, expected) and computed == 4
    assert (second.shape, second.dtype) == ((6, 3, 4, 64), torch.float16)


@pytest.mark.parametrize("name", ["dinov2_small", "resnet_tiny"])
def test_encode_gives_the_networks_own_features(name):
    model = network() if name == "dinov2_small" else build_network({"name": name}, 2).eval()
    image = (IMAGES[:1] / 255).contiguous(memory_format=torch.channels_last)
    own = torch.no_grad()(model.encode)(image)

    for _ in range(2):
        torch.testing.assert_close(FeatureStore(model).encode(image), own, rtol=0, atol=0)


def test_a_change_to_pixels_weights_or_settings_is_computed_anew():
    run()
    tuned, renormalised, new_heads, pixels = network(), network(), network(), IMAGES.clone()
    tuned.backbone.encoder["layer"][0].mlp["fc1"].weight.data[0, 0] += 1e-6
    renormalised.mean += 0.01
    new_heads.tag_head.classifier.weight.data += 1
    pixels[0, 0, 0, 0] += 1

    for model in (tuned, renormalised, network(layers=[2]), network(num_attention_heads=4)):
        assert run(model=model)[1] == 6
    assert run(dtype=torch.float32)[1] == run(IMAGES.view(6, 3, 56, 42))[1] == 6
    with torch.autocast("cpu"):
        assert run()[1] == 6
    assert (run(pixels)[1], run(model=new_heads)[1]) == (1, 0)


def test_damaged_files_are_computed_again_and_replaced(expected, folder):
    run()
    cut, flipped, empty, swapped, whole, _ = sorted(folder.iterdir())
    cut.write_bytes(cut.read_bytes()[:-2])
    flipped.write_bytes(flipped.read_bytes()[:-2] + b"\x01\x7c")
    empty.write_bytes(b"")
    shutil.copy(whole, swapped)

    tokens, computed = run()

    assert torch.equal(tokens, expected) and computed == 4 and run()[1] == 0


@pytest.mark.parametrize("fault", ["a file in its place", "a full disk"])
def test_a_cache_that_cannot_be_written_is_done_without(expected, folder, monkeypatch, fault):
    if fault == "a full disk":
        usage = shutil.disk_usage(".")._replace(free=10**6)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    else:
        folder.parents[1].write_text("")

    assert torch.equal(run()[0], expected) and run()[1] == 6


def test_the_cap_drops_the_least_recently_used_and_keeps_part_of_a_larger_set(expected, folder, monkeypatch):
    run(255 - IMAGES[:2])
    (folder / "notes.txt").touch()
    old = list(folder.glob("*.tokens"))
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    monkeypatch.setenv("WSSEG_FEATURE_CACHE_GB", str(4.5 * old[0].stat().st_size / 1e9))

    assert torch.equal(run()[0], expected)
    assert len(list(folder.glob("*.tokens"))) == 4 and not any(path.exists() for path in old)
    assert run()[1] == 2 and (folder / "notes.txt").exists()


def test_stores_can_share_a_folder_that_is_too_small(expected, monkeypatch):
    monkeypatch.setenv("WSSEG_FEATURE_CACHE_GB", "5e-6")
    models, orders = [network() for _ in range(8)], [torch.randperm(6) for _ in range(8)]

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda model, order: run(IMAGES[order], model)[0], models, orders)

    assert all(torch.equal(tokens, expected[order]) for tokens, order in zip(results, orders, strict=True))


@pytest.mark.parametrize("text", ["10GB", "-1", "nan"])
def test_a_bad_cap_is_named(monkeypatch, text):
    monkeypatch.setenv("WSSEG_FEATURE_CACHE_GB", text)
    with pytest.raises(ValueError, match="WSSEG_FEATURE_CACHE_GB must be a number of gigabytes"):
        FeatureStore(network())
