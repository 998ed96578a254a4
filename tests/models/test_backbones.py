"""One contract for timm's families and for users' own modules."""

import copy
import json

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from wsseg.config.resolve import Facts, resolve
from wsseg.models import build_network, create_network
from wsseg.models.spec import backbone_family

TIMM = {
    "test_resnet": "resnet",
    "test_efficientnet": "resnet",
    "test_convnext": "resnet",
    "mobilenetv3_small_050": "resnet",
    "swin_tiny_patch4_window7_224": "resnet",
    "dla46_c": "resnet",  # has only features_only
    "levit_128s": "resnet",  # takes one size only
    "test_vit": "dinov2",  # published for one size
}


class Pyramid(nn.Module):
    mean, std = (0.5, 0.4, 0.3), 0.25

    def __init__(self, levels=4, padding=1):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8 if n else 3, 8, 3, 2, padding), nn.BatchNorm2d(8), nn.ReLU())
            for n in range(levels)
        )

    def forward(self, x):
        return [x := stage(x) for stage in self.stages]


class Hourglass(Pyramid):
    """Its stride is 2, and yet it needs sides that are multiples of 16."""

    def forward(self, x):
        first, *_, last = super().forward(x)
        return {"out": first + F.interpolate(last, scale_factor=8)}


OWN = {
    "pyramid": (Pyramid, 16, 16),
    "stride 32": (lambda: Pyramid(5), 16, 32),
    "no padding": (lambda: Pyramid(3, padding=0), 8, 8),
    "hourglass": (Hourglass, 8, 16),
    "patches of 14": (lambda: nn.Conv2d(3, 8, 14, 14), 14, 14),
    "stride 1": (lambda: nn.Conv2d(3, 8, 1), 8, 8),
    "channels last": (lambda: timm.create_model("swin_tiny_patch4_window7_224", **SMALL_SWIN), 16, 16),
}
SMALL_SWIN = {"features_only": True, "embed_dim": 24, "depths": (1, 1, 1, 1)}


def check_contract(network, rebuild):
    backbone, multiple = network.backbone, network.size_multiple
    for height, width in ((4 * multiple, 5 * multiple), (3 * multiple, 3 * multiple)):
        images = torch.rand(2, 3, height, width)
        features, (masks, tags) = network.encode(images), network(images)
        grid, fine = (height // backbone.stride, width // backbone.stride), (-(-height // 4), -(-width // 4))
        assert features.deep.shape == (2, backbone.channels, *grid)
        assert features.middle is None or features.middle.shape[2:] == grid
        assert features.detail is None or features.detail.shape == (2, backbone.detail_channels, *fine)
        assert masks.shape == (2, 3, *fine) and tags.shape == (2, 3)
    (masks.square().mean() + tags.sum()).backward()
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.requires_grad)

    spec = json.loads(json.dumps(network.spec))
    with torch.device("meta"):  # as a checkpoint's weights are checked
        assert rebuild(spec).state_dict().keys() == network.state_dict().keys()
    again = rebuild(spec)
    again.load_state_dict(network.state_dict())
    torch.testing.assert_close(again.eval()(images), network.eval()(images))


@pytest.mark.parametrize("name", TIMM)
@pytest.mark.slow
def test_timm_models_keep_the_contract(name):
    network = create_network({"name": f"timm/{name}", "weights": None, "smoothing_steps": 1}, 3)

    check_contract(network, lambda spec: build_network(spec, 3))
    assert backbone_family(f"timm/{name}") == TIMM[name]
    assert network.std.flatten().tolist() == pytest.approx(timm.get_pretrained_cfg(name).std)


@pytest.mark.parametrize("kind", OWN)
def test_plain_modules_keep_the_contract(kind):
    make, stride, multiple = OWN[kind]
    network, other = create_network({"smoothing_steps": 1}, 3, backbone=make()), make()

    assert (network.spec["name"], network.backbone.stride, network.size_multiple) == (
        "custom",
        stride,
        multiple,
    )
    check_contract(network, lambda spec: build_network(spec, 3, backbone=other))


def test_a_users_module_is_left_as_it_is_and_gets_its_own_normalisation():
    own = Pyramid()
    own.stages[0].eval()
    before, images = copy.deepcopy(own), torch.rand(2, 3, 32, 32)

    network = create_network(resolve({"model": {"name": "resnet50"}}, Facts(False))["model"], 3, backbone=own)

    assert [(type(m), m.training) for m in own.modules()] == [(type(m), m.training) for m in before.modules()]
    torch.testing.assert_close(own.state_dict(), before.state_dict())
    expected = before((images - torch.tensor(own.mean).view(3, 1, 1)) / own.std)
    torch.testing.assert_close(
        network.encode(images)[:3], (expected[3], expected[1], F.avg_pool2d(expected[2], 2))
    )


def test_a_module_that_returns_no_map_is_told_so():
    with pytest.raises(ValueError, match=r"must return a map .* Flatten returned \[\(1, 150528\)\]"):
        create_network({}, 3, backbone=nn.Flatten())


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet", "dla46_c"])
def test_timm_weights_come_from_a_file_and_must_fit(name):
    theirs = timm.create_model(name, num_classes=7).state_dict()
    save_file(theirs, "w.safetensors")

    ours = create_network({"name": f"timm/{name}", "weights": "w.safetensors"}, 2).backbone.model

    loaded = getattr(ours, "timm", ours).state_dict()
    torch.testing.assert_close(loaded, {key: theirs[key] for key in loaded})
    with pytest.raises(ValueError, match="does not fit model=timm/test_convnext"):
        create_network({"name": "timm/test_convnext", "weights": "w.safetensors"}, 2)


def test_layers_of_a_timm_transformer_pass_through_its_final_norm():
    backbone = build_network({"name": "timm/test_vit", "layers": [2, 4]}, 2).backbone
    vit, images = backbone.model.timm, torch.randn(1, 3, 48, 64)

    features = backbone(images)

    expected = vit.get_intermediate_layers(images, [1, 3], reshape=True, norm=True)
    torch.testing.assert_close(features.layers, torch.cat(expected, dim=1))
    torch.testing.assert_close(features.deep.flatten(2).mT, vit.forward_features(images)[:, 1:])


def test_defaults_follow_the_family():
    assert backbone_family("timm/test_vit") == "dinov2"
    assert create_network({"name": "timm/test_vit", "weights": None}, 1).spec["head_channels"] == 64
    assert backbone_family("timm/test_vit", None) == backbone_family(Pyramid()) == "scratch"
    assert backbone_family(nn.Conv2d(1000, 1000, 1)) == "resnet"
