"""Converted timm models against the originals."""

import copy
import pickle
import warnings

import pytest
import timm
import torch
from torch import nn

from tests.nn.test_abn_convert import as_if_pretrained, assert_same_step
from tests.ops.abn_cases import assert_near, saved_bytes
from wsseg.nn import InPlaceABN, convert_batchnorm, revert_batchnorm

SMALL_RESNET = {"layers": (1, 2, 1, 1), "channels": (64, 16, 16, 16)}
# The name, what makes it small, and how many batch norms stay.
MODELS = [
    ("resnet18", SMALL_RESNET, 0),
    ("resnet50", SMALL_RESNET, 0),
    ("resnet26d", SMALL_RESNET, 0),
    ("seresnet50", SMALL_RESNET, 9),  # the last norm of 5 blocks, and 4 shortcuts
    ("test_efficientnet", {}, 0),
    ("mobilenetv2_035", {}, 0),
    ("mobilenetv3_small_050", {}, 0),
    ("regnety_002", {}, 0),
    ("densenet121", {"growth_rate": 8, "block_config": (2, 2, 2, 2)}, 0),
]


def create(name, **settings):
    torch.manual_seed(0)
    return as_if_pretrained(timm.create_model(name, num_classes=5, **settings), tiny_scales=False).double()


@pytest.mark.parametrize(("name", "settings", "left"), MODELS, ids=[name for name, *_ in MODELS])
@pytest.mark.slow
def test_converted_and_reverted_models_equal_the_original(device, name, settings, left):
    plain = create(name, **settings).to(device)
    images = torch.randn(3, 3, 64, 48, dtype=torch.float64, device=device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours = convert_batchnorm(copy.deepcopy(plain))

    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in ours.modules()) == left
    assert [f"{left} batch norms left" in str(each.message) for each in caught] == [True] * bool(left)
    assert list(ours.state_dict()) == list(plain.state_dict())
    assert saved_bytes(lambda: ours(images))[0] < 0.9 * saved_bytes(lambda: plain(images))[0]
    ours = pickle.loads(pickle.dumps(ours))
    assert_same_step(ours, plain, images, 1e-7)
    assert_same_step(ours.eval(), plain.eval(), images, 1e-7)
    assert repr(revert_batchnorm(ours)) == repr(plain)
    assert not any(layer.training for layer in ours.modules())
    assert_same_step(ours, plain, images, 1e-7)


def test_features_only_gives_the_same_maps():
    plain, images = create("resnet18", features_only=True, **SMALL_RESNET), torch.randn(2, 3, 64, 64).double()
    ours = convert_batchnorm(copy.deepcopy(plain))

    assert isinstance(ours.bn1, InPlaceABN)
    for got, expected in zip(ours(images), plain(images), strict=True):
        assert_near(got, expected, 1e-9)


def test_an_unknown_activation_is_left_and_named():
    with pytest.warns(UserWarning, match="such as 'bn1': it is followed by Mish"):
        convert_batchnorm(create("test_efficientnet", act_layer=nn.Mish))
