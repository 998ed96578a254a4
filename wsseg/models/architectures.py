"""Networks built from a checkpoint's spec, or from a run's `model` config."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from wsseg.config.model import CUSTOM, PRETRAINED
from wsseg.config.presets import MODELS, published_weights
from wsseg.models.backbones.dinov2 import Dinov2, published_name
from wsseg.models.backbones.normalisation import checked_normalisation, saved_normalisation
from wsseg.models.backbones.probed import ProbedBackbone
from wsseg.models.backbones.resnet import ResNet
from wsseg.models.backbones.timm_models import is_timm, timm_backbone
from wsseg.models.features import Backbone
from wsseg.models.network import Network
from wsseg.models.spec import RESNETS, backbone_family, completed
from wsseg.models.weights import load_weights, read_config, read_weights
from wsseg.nn import revert_batchnorm
from wsseg.nn.abn_convert import fuse_norms

_NOT_IN_SPEC = ("weights", "compile", "backbone")
_OF_A_NAMED_BACKBONE = ("weights", "stride", "vit", "layers")


def build_network(spec: Mapping[str, Any], num_classes: int, backbone: nn.Module | None = None) -> Network:
    """The network that `spec` describes, with random weights. Nothing is downloaded.

    Args:
        spec: A `Network.spec`. Keys that it leaves out take their defaults.
        num_classes: The number of classes, without the background.
        backbone: The user's module, for a spec whose name is "custom".

    Example:
        network = build_network({"name": "resnet18"}, 3)
        mask_logits, tag_logits = network(torch.rand(2, 3, 64, 64))  # (2, 3, 16, 16), (2, 3)
    """
    spec = completed(spec)
    _check_own(spec, backbone)
    return _assemble(spec, num_classes, _backbone(spec, backbone))


def create_network(
    model_config: Mapping[str, Any], num_classes: int, backbone: nn.Module | None = None
) -> Network:
    """The network of a run's `model` config, with the backbone weights that it names.

    Args:
        model_config: The keys of `model`. `weights` is "pretrained", a file, a folder, a hub
            name, or None for random weights. Keys left open for a timm model or a user's go by its family.
        num_classes: The number of classes, without the background.
        backbone: A module that takes the place of the named backbone. It maps images (N, 3, H, W) to a map
            (N, D, h, w) or a list of maps, and may declare the `mean` and `std` that it wants taken off them.

    Example:
        network = create_network({"name": "timm/convnext_tiny", "weights": "pretrained"}, 20)
    """
    config = {key: value for key, value in model_config.items() if value is not None}
    if backbone is not None and config.get("name") != CUSTOM:
        config = {key: config[key] for key in config if key not in _OF_A_NAMED_BACKBONE} | {"name": CUSTOM}
    name, source = config.get("name", ""), config.get("weights")
    if source == PRETRAINED:
        source = published_weights(name)
    if name == CUSTOM or is_timm(name):
        family = backbone_family(name, source) if backbone is None else backbone_family(backbone)
        config = {
            key: value for key, value in MODELS[family].items() if key != "stride" or is_timm(name)
        } | config
    wants_middle = config.get("layers") == "middle" and config.pop("layers")
    spec = completed({key: value for key, value in config.items() if key not in _NOT_IN_SPEC})
    _check_own(spec, backbone)
    if source is None or is_timm(name):
        spec = _with_middle_layers(spec) if wants_middle else spec
        return _assemble(spec, num_classes, _backbone(spec, backbone, source))

    if name != CUSTOM and source != published_weights(name) and (found := saved_normalisation(source)):
        spec["normalisation"] = [list(values) for values in found]
    weights = read_weights(source)
    if "vit" in spec:
        weights = {published_name(key): tensor for key, tensor in weights.items()}
        spec = _with_published_sizes(spec, read_config(source), weights)
        spec = _with_middle_layers(spec) if wants_middle else spec
        with torch.device("meta"):  # drawing random weights would take a second
            made = _backbone(spec)
        made.to_empty(device="cpu")
    else:
        made = _backbone(spec, backbone)
    load_weights(made if backbone is None else backbone, weights, source, name)
    return _assemble(spec, num_classes, made)


def _with_published_sizes(
    spec: dict[str, Any], published: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> dict[str, Any]:
    vit = {key: published.get(key, value) for key, value in spec["vit"].items()}
    registers = weights.get("embeddings.register_tokens")
    vit["num_register_tokens"] = 0 if registers is None else registers.shape[1]
    vit["antialias"] = registers is not None  # as the published models were trained
    return completed({**spec, "vit": vit})


def _with_middle_layers(spec: dict[str, Any]) -> dict[str, Any]:
    depth = spec["vit"]["num_hidden_layers"] if "vit" in spec else 0
    return {**spec, "layers": sorted({depth // 2, 3 * depth // 4})} if depth > 1 else spec


def _check_own(spec: Mapping[str, Any], own: nn.Module | None) -> None:
    if spec["name"] == CUSTOM and not isinstance(own, nn.Module):
        raise ValueError(
            "This model has a custom backbone, whose code no checkpoint holds. "
            "Give a module of the same class, as in wsseg.load(path, backbone=MyNet())."
        )
    if spec["name"] != CUSTOM and own is not None:
        raise ValueError(f"This model's backbone is {spec['name']}, not a custom one. Leave backbone= out.")


def _backbone(spec: Mapping[str, Any], own: nn.Module | None = None, source: str | None = None) -> Backbone:
    """Only timm loads weights as it builds, from `source`."""
    if own is not None:
        return own if isinstance(own, Backbone) else ProbedBackbone(own)
    if is_timm(spec["name"]):
        return timm_backbone(spec["name"], spec["stride"], spec.get("layers", ()), source)
    if "vit" in spec:
        return Dinov2(spec["vit"], spec.get("layers", ()))
    return ResNet(**RESNETS[spec["name"]], stride=spec["stride"])


def _assemble(spec: dict[str, Any], num_classes: int, backbone: Backbone) -> Network:
    if "normalisation" in spec:
        backbone.mean, backbone.std = checked_normalisation(*spec["normalisation"])
    # Another library or the user may change the normalisation of a backbone that had to be probed.
    network = Network(backbone, num_classes, spec, saves_normalisation=isinstance(backbone, ProbedBackbone))
    if spec["norm"] == "batchnorm":
        revert_batchnorm(network.mask_head)
    elif spec["name"] != CUSTOM:  # a user's module stays as it is
        fuse_norms(backbone, activation="leaky_relu" if spec["norm"] == "abn_leaky" else None)
    return network
