"""Any model of timm's registry as a backbone. timm is imported only when one is asked for."""

import contextlib
import difflib
import functools
import re
import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wsseg.models.backbones.normalisation import saved_normalisation
from wsseg.models.backbones.probed import ProbedBackbone
from wsseg.models.features import Backbone, Features
from wsseg.models.weights import load_weights, read_weights

PREFIX = "timm/"
# With no colon or slash, timm cannot take a name for a hub repository or a folder.
_NAME = re.compile(r"timm/\w[\w.-]{0,199}", re.ASCII)


def is_timm(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def published_config(name: str) -> Any:
    """timm's record of the model's weights and data config. The name must be in timm's own registry."""
    import timm

    model = name.removeprefix(PREFIX)
    if _NAME.fullmatch(name) and timm.is_model(model):
        with contextlib.suppress(RuntimeError):  # an unknown tag
            return timm.models.get_pretrained_cfg(model) or timm.models.PretrainedCfg()
    near = difflib.get_close_matches(model[:200], [*timm.list_models(), *timm.list_pretrained()], n=3)
    raise ValueError(
        f"model.name: timm {timm.__version__} has no model {reprlib.repr(model)}. "
        + (f"The nearest: {', '.join(PREFIX + each for each in near)}. " if near else "")
        + "timm.list_models() gives all names; weights from elsewhere go in model.weights."
    )


@functools.cache
def is_transformer(name: str) -> bool:
    """Whether all of the model's blocks work on one grid of tokens."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        return _has_one_grid(_create(name, 32))


def timm_backbone(name: str, stride: int, layers: Sequence[int], weights: str | None) -> Backbone:
    """`weights` is None, `name` itself for the published ones, or a source for `read_weights`."""
    try:
        backbone = _backbone(name, stride, layers, weights)
    except RuntimeError:
        if torch.get_default_device().type != "meta":
            raise
        with torch.device("cpu"):  # a model that reads a tensor's values cannot be probed on the meta device
            backbone = _backbone(name, stride, layers, weights)
    if weights is not None and weights != name and (normalisation := saved_normalisation(weights)):
        backbone.mean, backbone.std = normalisation
    return backbone


def _backbone(name: str, stride: int, layers: Sequence[int], weights: str | None) -> Backbone:
    model = _create(name, stride, **(_published_weights(name) if weights == name else {}))
    if weights is not None and weights != name:
        _load_strictly(model, weights, name)
    if layers and not _has_one_grid(model):
        raise ValueError(f"model.layers is for transformers with one grid of tokens, and {name} is not one.")
    if not hasattr(model, "forward_intermediates"):
        return ProbedBackbone(_create(name, stride, features_only=True, **_loading(model.state_dict())))
    if not _has_one_grid(model):
        has_norm = "hiera" not in type(model).__name__.lower()  # these refuse to apply theirs
        return ProbedBackbone(_Intermediates(model, None, has_norm))
    depth = len(model.feature_info)
    if max(layers, default=0) > depth:
        raise ValueError(f"model.layers must be from 1 to {depth} for {name}, but is {list(layers)}.")
    if isinstance(positions := getattr(model, "pos_embed", None), nn.Parameter):
        positions.requires_grad_(False)  # bicubic resizing has no deterministic backward
    return _Tokens(_Intermediates(model, sorted({block - 1 for block in (*layers, depth)})), len(layers))


class _Intermediates(nn.Module):
    """timm's `features_only` drops the final norm, which a transformer's tokens need."""

    def __init__(self, model: Any, indices: list[int] | None, norm: bool = True) -> None:
        super().__init__()
        model.prune_intermediate_layers([-1], prune_norm=not norm, prune_head=True)
        self.timm, self.indices, self.norm, self.pretrained_cfg = model, indices, norm, model.pretrained_cfg

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.timm.forward_intermediates(
            images, indices=self.indices, norm=self.norm, intermediates_only=True
        )


class _Tokens(ProbedBackbone):
    def __init__(self, model: nn.Module, num_layers: int) -> None:
        super().__init__(model)
        self._num_layers, self.detail_channels = num_layers, 0

    def forward(self, images: Tensor) -> Features:
        maps = self._maps(images)
        tokens = [self._at(self.stride, maps, index, images) for index in range(len(maps))]
        layers = torch.cat(tokens[: self._num_layers], dim=1) if self._num_layers else None
        return Features(tokens[-1], layers=layers)


def _has_one_grid(model: Any) -> bool:
    stages = getattr(model, "feature_info", ())
    return hasattr(model, "forward_intermediates") and len({stage["reduction"] for stage in stages}) == 1


def _published_weights(name: str) -> dict[str, Any]:
    """The arguments that make timm load them."""
    published = published_config(name)
    if not published.has_weights:
        raise ValueError(f"timm has no weights for {name}. Set model.weights to a file, or to null.")
    if not (published.hf_hub_id or "").startswith(PREFIX) or published.hf_hub_filename:
        return {"pretrained": True}
    # Ours gives up sooner than timm on a hub that is down.
    return _loading(read_weights(published.hf_hub_id))


def _loading(weights: dict[str, Tensor]) -> dict[str, Any]:
    return {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": weights}}


def _load_strictly(model: Any, source: str, name: str) -> None:
    """timm itself passes over missing weights whenever it drops a classifier."""
    classifiers = model.pretrained_cfg.get("classifier") or ()
    dropped = (classifiers,) if isinstance(classifiers, str) else tuple(classifiers)
    load_weights(model, read_weights(source), source, name, skip=dropped)


def _create(name: str, stride: int, **arguments: Any) -> Any:
    """The model with the first option that its family takes: to run at any size, or to dilate."""
    import timm

    options: list[dict[str, Any]] = [{"output_stride": stride}]
    if published_config(name).fixed_input_size:
        options = [{"strict_img_size": False}, {"dynamic_img_size": True}]
    create = functools.partial(timm.create_model, name.removeprefix(PREFIX), num_classes=0, **arguments)
    for option in options:
        with contextlib.suppress(TypeError, AssertionError, ValueError):
            return create(**option)
    try:
        return create()
    except RuntimeError as error:
        raise ValueError(f"timm cannot make a backbone of {name}: {error}") from error
