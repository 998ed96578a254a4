"""A network's plain description, its spec. It may come from a stranger's checkpoint, so it is checked."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from torch import nn

from wsseg.config.fields import Range, Settings
from wsseg.config.model import CUSTOM, PRETRAINED, Family, ModelSettings
from wsseg.config.presets import BACKBONES, MODELS
from wsseg.models.backbones.timm_models import is_timm, is_transformer, published_config

RESNETS: dict[str, dict[str, Any]] = {
    "resnet_tiny": {"depths": (1, 1), "bottleneck": False, "width": 32},
    "resnet18": {"depths": (2, 2, 2, 2), "bottleneck": False, "width": 64},
    "resnet50": {"depths": (3, 4, 6, 3), "bottleneck": True, "width": 64},
    "resnet101": {"depths": (3, 4, 23, 3), "bottleneck": True, "width": 64},
}
_VITS = {
    "dinov2_small": {"hidden_size": 384, "num_attention_heads": 6},
    "dinov2_base": {"hidden_size": 768, "num_attention_heads": 12},
}
_DEFAULTS = {
    "norm": "abn",
    "pooling": "topk",
    "top_percent": 1,
    "head_channels": 256,
    "subpixel": False,
    "smoothing_steps": 0,
    "smoothing_area": 0.0,
}
_LEAST_PRETRAINED_PARAMETERS = 1_000_000


@dataclass(frozen=True)
class _Vit(Settings):
    """Named as in DINOv2's published config.json."""

    section: ClassVar[str] = "model.vit"

    hidden_size: Annotated[int, Range(4, 2048)]
    num_attention_heads: Annotated[int, Range(1, 64)]
    num_hidden_layers: Annotated[int, Range(1, 64)] = 12
    mlp_ratio: Annotated[int, Range(1, 8)] = 4
    patch_size: Annotated[int, Range(4, 64)] = 14
    image_size: Annotated[int, Range(4, 2048)] = 518
    num_register_tokens: Annotated[int, Range(0, 64)] = 0
    antialias: bool = False  # when position embeddings are resized

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size % self.num_attention_heads or self.image_size < self.patch_size:
            raise ValueError("model.vit: the heads must divide hidden_size, and a patch must fit image_size.")


def backbone_family(backbone: str | nn.Module, weights: object = PRETRAINED) -> Family:
    """Which defaults suit a backbone.

    "dinov2" is for a pretrained transformer's frozen features, "resnet" for a pretrained CNN (or a
    transformer in stages) that is fine-tuned, and "scratch" for a network that starts from random weights. A
    module may declare its `family`; otherwise it counts as pretrained from a million parameters up.
    """
    if isinstance(backbone, nn.Module):
        size = sum(each.numel() for each in backbone.parameters() if not nn.parameter.is_lazy(each))
        is_new = weights is None or size < _LEAST_PRETRAINED_PARAMETERS
        family: Any = getattr(backbone, "family", "scratch" if is_new else "resnet")
        if family not in MODELS:
            raise ValueError(f"A backbone's family must be one of {', '.join(MODELS)}, but is {family!r}.")
        return family
    _check_name(backbone)
    if is_timm(backbone):
        return "scratch" if weights is None else "dinov2" if is_transformer(backbone) else "resnet"
    return BACKBONES[backbone][0] if backbone in BACKBONES else "resnet"


def completed(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The checked spec, with the keys that its backbone takes. Those left out or null get plain defaults."""
    given = {key: value for key, value in spec.items() if value is not None}
    _check_name(name := given.get("name"))
    defaults: dict[str, Any] = {"name": name, **_DEFAULTS}
    if name in RESNETS or is_timm(name):
        defaults["stride"] = 16
    if name in _VITS:
        defaults["vit"] = {}
    optional = ["normalisation", *(["layers"] if name in _VITS or is_timm(name) else [])]
    for key, value in given.items():
        if key not in (*defaults, *optional) or value in ("auto", "middle"):
            raise ValueError(f"A {name} takes no model.{key}={reprlib.repr(value)}.")

    given = defaults | given
    checked = ModelSettings.from_dict({key: given[key] for key in given if key != "normalisation"}).as_dict()
    done = {key: checked.get(key, value) for key, value in given.items()}
    if name in _VITS:
        done["vit"] = _Vit.from_dict(_VITS[name] | done["vit"]).as_dict()
    layers, depth = done.get("layers", []), done.get("vit", {}).get("num_hidden_layers", 64)
    if layers != sorted(set(layers)) or max(layers, default=0) > depth:
        raise ValueError(f"model.layers must list blocks from 1 to {depth} in rising order, but is {layers}.")
    return done


def _check_name(name: Any) -> None:
    names = (*BACKBONES, CUSTOM)
    if is_timm(name):
        published_config(name)
    elif name not in names:
        raise ValueError(
            f"model.name must be one of {', '.join(names)} or timm/<name>, but is {reprlib.repr(name)}."
        )
