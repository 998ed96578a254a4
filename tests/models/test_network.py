"""One contract for every backbone, and the heads on cases worked by hand."""

import math

import pytest
import torch
import torchvision

from wsseg.models import Features, build_network
from wsseg.models.backbones import dinov2
from wsseg.models.heads import MaskHead, TagHead
from wsseg.nn import InPlaceABN

TINY_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SPECS = [
    {"name": "resnet_tiny", "stride": 8},
    {"name": "resnet18", "stride": 8, "norm": "abn_leaky"},
    {"name": "resnet18", "norm": "batchnorm"},
    {"name": "resnet50"},
    pytest.param({"name": "resnet101", "stride": 8}, marks=pytest.mark.slow),
    {"name": "dinov2_small", "vit": TINY_VIT},
    {"subpixel": True, "name": "dinov2_small", "vit": TINY_VIT},
    {"name": "dinov2_base", "vit": {**TINY_VIT, "num_register_tokens": 4}, "norm": "batchnorm"},
]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: "-".join(map(str, spec.values()))[:24])
def test_a_backbone_gives_what_it_declares_and_every_weight_learns(spec):
    network = build_network({**spec, "head_channels": 16}, 3)
    backbone, stride = network.backbone, network.size_multiple
    images = torch.rand(2, 3, 2 * stride, 3 * stride)

    features = network.encode(images)
    masks, tags = network(images)
    (masks.square().mean() + tags.sum()).backward()

    assert stride == spec.get("stride", 14 if "vit" in spec else 16)
    assert features.deep.shape == (2, backbone.channels, 2, 3)
    assert (0 if features.detail is None else features.detail.shape[1]) == backbone.detail_channels
    assert masks.shape == (2, 3, math.ceil(stride / 2), math.ceil(3 * stride / 4)) and tags.shape == (2, 3)
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.requires_grad)
    has_abn = any(isinstance(layer, InPlaceABN) for layer in network.modules())
    assert has_abn == (spec.get("norm") != "batchnorm")
    build_network(network.spec, 3).load_state_dict(network.state_dict())


def test_only_the_subpixel_layer_lets_equal_patches_draw_a_pattern():
    torch.manual_seed(0)
    features, images = Features(torch.randn(1, 8, 1, 1).expand(1, 8, 8, 8)), torch.zeros(1, 3, 128, 128)
    plain, fine = (MaskHead(8, 0, 32, 1, subpixel=subpixel).eval() for subpixel in (False, True))
    torch.nn.init.normal_(fine.subpixel.weight)

    flat, pattern = (head(features, images)[0, 0, 8:24, 8:24] for head in (plain, fine))

    assert flat.std() < 1e-6 and pattern.std() > 1e-3
    torch.testing.assert_close(pattern, pattern[:4, :4].repeat(4, 4))


def test_the_resnet_is_torchvisions_with_dilation_in_place_of_stride():
    theirs = torchvision.models.resnet50(replace_stride_with_dilation=[False, False, True]).eval()
    ours = build_network({"name": "resnet50"}, 1).backbone.eval()
    ours.load_state_dict(theirs.state_dict(), strict=False)
    images = torch.randn(1, 3, 64, 48)

    expected = torch.nn.Sequential(*list(theirs.children())[:-2])(images)

    torch.testing.assert_close(ours(images).deep, expected, rtol=1e-4, atol=1e-3)


def head_of_one_class(pooling, top_percent=1):
    head = TagHead(1, 1, pooling, top_percent)
    torch.nn.init.ones_(head.classifier.weight)
    return head


def test_top_k_averages_a_share_of_the_pixels_that_are_not_padding():
    shares = torch.tensor([0.9, 0.5, 0.3, 0.1, 0.99, 0.99, 0.99, 0.99])
    deep = (shares.logit() + 1).view(1, 1, 2, 4)  # the background's logit is 1
    valid = torch.tensor([True, False]).view(1, 1, 2, 1).expand(1, 1, 2, 4)

    _, padded = head_of_one_class("topk", 50)(deep, valid)
    _, cut = head_of_one_class("topk", 50)(deep[:, :, :1])

    assert padded.sigmoid().item() == pytest.approx(0.7, abs=1e-5)
    assert cut.item() == pytest.approx(padded.item())


def test_ngwp_on_four_undecided_pixels():
    _, tag_logit = head_of_one_class("ngwp")(torch.ones(1, 1, 2, 2))

    assert tag_logit.item() == pytest.approx(2 / 3 + 0.5**3 * math.log(0.51))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "os.system"}, "model.name must be one of dinov2_small, dinov2_base"),
        ({"name": "timm/hf-hub:someone/model"}, "has no model 'hf-hub:someone/model'"),
        ({"name": "timm/local-dir:."}, "has no model 'local-dir:.'"),
        ({"name": "timm/resnet18.no_such_tag"}, "has no model"),
        ({"name": "timm/convnext_tinny"}, "The nearest: timm/convnext_tiny"),
        ({"name": "custom"}, r"wsseg.load\(path, backbone=MyNet\(\)\)"),
        ({"name": "dinov2_small", "layers": [6, 13]}, "model.layers must list blocks from 1 to 12"),
        ({"name": "timm/test_vit", "layers": [7]}, "model.layers must be from 1 to 6"),
        ({"name": "timm/test_resnet", "layers": [1]}, "model.layers is for transformers"),
        ({"name": "resnet18", "stride": 32}, "model.stride must be 8 or 16"),
        ({"name": "resnet18", "head_channels": 12}, "a multiple of 8"),
        ({"name": "resnet18", "top_percent": True}, "model.top_percent must be a whole number"),
        ({"name": "resnet18", "_target_": "x"}, "takes no model._target_"),
        ({"name": "dinov2_small", "vit": {"hidden_size": 10**9}}, "model.vit.hidden_size must be"),
        ({"name": "dinov2_small", "vit": {"hidden_size": 32}}, "the heads must divide hidden_size"),
    ],
)
def test_a_bad_description_is_named(spec, message):
    with pytest.raises(ValueError, match=message):
        build_network(spec, 2)


def test_dinov2_keeps_the_order_of_weights_by_which_runs_know_their_teacher():
    block = build_network({"name": "dinov2_small", "vit": TINY_VIT}, 1).backbone.encoder["layer"][0]

    assert " ".join(name.removesuffix(".weight") for name in block.state_dict() if "bias" not in name) == (
        "norm1 attention.attention.query attention.attention.key attention.attention.value "
        "attention.output.dense layer_scale1.lambda1 norm2 mlp.fc1 mlp.fc2 layer_scale2.lambda1"
    )


@pytest.mark.parametrize("layers", [None, [1]])
@pytest.mark.slow
def test_features_compile_with_and_without_layers(layers):
    vit = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    network = build_network({"name": "dinov2_small", "vit": vit, "layers": layers, "head_channels": 8}, 2)
    images = torch.rand(1, 3, 28, 28)

    features = torch.compile(network.encode, backend="eager", fullgraph=True)(images)

    assert (features.layers is None) == (layers is None)
    torch.testing.assert_close(features, network.encode(images))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def folding(request, monkeypatch):
    """A small DINOv2 that takes its folded blocks under autocast, on the CPU too, and images for it."""
    torch.manual_seed(0)
    spec = {"name": "dinov2_small", "vit": {**TINY_VIT, "num_register_tokens": 2}, "layers": [1]}
    backbone = build_network(spec, 2).backbone.to(request.param)
    for name, weight in backbone.named_parameters():
        if "lambda" in name or "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    monkeypatch.setattr(dinov2, "_FOLDING_DEVICES", (request.param,))
    return backbone, torch.randn(2, 3, 28, 42, device=request.param)


def test_dinov2_without_gradients_lies_closer_to_float32_than_with_them(folding):
    backbone, images = folding
    exact = backbone(images)
    with torch.autocast(images.device.type, torch.bfloat16):
        half, mixed = torch.no_grad()(backbone)(images), backbone(images)

    assert mixed.deep.requires_grad and half.deep.dtype == half.layers.dtype == torch.float32
    assert (half.deep - exact.deep).norm() < (mixed.deep - exact.deep).norm()
    torch.testing.assert_close(half.layers, exact.layers, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    "frozen", [(), ("embeddings", "encoder.layer.0"), ("",)], ids=["none", "early", "all"]
)
def test_dinov2_in_mixed_precision_has_the_gradients_of_float32(folding, frozen):
    backbone, images = folding
    for name in frozen:
        backbone.get_submodule(name).requires_grad_(False)
    # Softmax ignores a shift of all keys, so their bias has a gradient of 0, and only noise to compare.
    leaves = [p for name, p in backbone.named_parameters() if p.requires_grad and "key.bias" not in name]
    leaves = leaves or [images.requires_grad_()]
    weights = torch.randn(2, 32, 2, 3, device=images.device)

    def gradients(is_mixed):
        with torch.autocast(images.device.type, torch.bfloat16, enabled=is_mixed):
            features = backbone(images)
        return torch.autograd.grad(((features.deep + features.layers) * weights).sum(), leaves)

    for mixed, exact in zip(gradients(True), gradients(False), strict=True):
        assert (mixed - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("shape", [(3, 37), (45, 2)])
def test_the_gpus_way_of_resizing_dinov2s_positions_gives_the_same_values(antialias, shape):
    vit = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "antialias": antialias}
    embeddings = build_network({"name": "dinov2_small", "vit": vit}, 2).backbone.embeddings
    grid = torch.randn(1, 8, 37, 37)
    expected = embeddings._resized(grid, *shape)
    torch.testing.assert_close(embeddings._resized_by_products(grid, *shape), expected, rtol=0, atol=1e-4)
