"""The configs of earlier releases, as today's settings with the same meaning."""

from collections.abc import Mapping
from typing import Any

from wsseg.config.presets import BACKBONES, CAM_METHOD

_NEW_IN_FORMAT_2 = ("dice_weight", "label_weight", "mirror_below", "feature_dropout")
_NEW_IN_FORMAT_3 = (
    *("stretch", "turn_share", "repeat_rare_tags", "tags_tune_backbone", "teach_smoothing_steps"),
    *("frozen_share", "restart_lr", "label_start", "label_share", "cpu_bfloat16", "outline", "kl_until"),
)
_IN_EVERY_RELEASED_METHOD = {"seeds", "spread_steps", "cpg_classes", "teach_rounds", "tag_weight_decay"}


def from_format_1(config: Mapping[str, Any]) -> dict[str, Any]:
    """To format 2. A config with no method is that of a bare network."""
    if "method" not in config:
        return dict(config)
    method = {key: CAM_METHOD[key] for key in _NEW_IN_FORMAT_2} | config["method"]
    return {**config, "method": method, "data": {"background": True} | config.get("data", {})}


def from_format_2(config: Mapping[str, Any]) -> dict[str, Any]:
    """To format 3. In format 2, the kind of seeds implied the refiners, and whether images were squares."""
    if "method" not in config:
        return dict(config)
    method, model = dict(config["method"]), dict(config.get("model", {}))
    implied = {key: CAM_METHOD[key] for key in _NEW_IN_FORMAT_3}
    if method.get("seeds") == "ensemble":
        implied |= {"name": "ensemble", "stretch": True, "repeat_rare_tags": True}
        refiners = ["colour", "contour", "correction"]
        method["switch_start"] = None  # Those seeds had a switch of their own.
    else:
        family, _ = BACKBONES.get(model.get("name", ""), ("resnet", None))
        implied["name"] = "dinov2" if method.get("freeze_backbone") else family
        refiners = ["colour"] if method.get("seeds") == "cpg" else ["walk", "colour"]
    if method.get("refiners") is None:
        method["refiners"] = refiners
    teach_start, switch_start = method.get("teach_start"), method.get("switch_start")
    if teach_start is not None and switch_start is not None and switch_start >= teach_start:
        method["switch_start"] = None  # It never started.
    return {**config, "method": implied | method, "model": {"subpixel": False} | model}


def upgraded(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config.yaml has no format number. A release's lists every key of its method, but no name for it."""
    method = config.get("method")
    if isinstance(method, Mapping) and "name" not in method and method.keys() >= _IN_EVERY_RELEASED_METHOD:
        return from_format_2(from_format_1(config))
    return dict(config)
