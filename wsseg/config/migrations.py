"""The configs of earlier releases, as today's settings with the same meaning."""

from collections.abc import Mapping
from typing import Any

from wsseg.config.presets import BACKBONES, CAM_METHOD, METHODS

_NEW_IN_FORMAT_2 = ("dice_weight", "label_weight", "mirror_below", "feature_dropout")
_IN_EVERY_RELEASED_METHOD = {"seeds", "spread_steps", "cpg_classes", "teach_rounds", "tag_weight_decay"}


def from_format_1(config: Mapping[str, Any]) -> dict[str, Any]:
    """To format 2. A config with no method is that of a bare network."""
    if "method" not in config:
        return dict(config)
    return {**config, "method": {key: CAM_METHOD[key] for key in _NEW_IN_FORMAT_2} | config["method"]}


def from_format_2(config: Mapping[str, Any]) -> dict[str, Any]:
    """To format 3. In format 2, the kind of seeds implied the refiners, and whether images were squares."""
    if "method" not in config:
        return dict(config)
    method, seeds = dict(config["method"]), config["method"].get("seeds")
    if seeds == "ensemble":
        implied: dict[str, Any] = {"name": "ensemble", "refiners": ["colour", "contour", "correction"]}
        method["switch_start"] = None  # That switch is gone.
    else:
        family = BACKBONES.get(config.get("model", {}).get("name"), ("resnet",))[0]
        name = "dinov2" if method.get("freeze_backbone") else family
        implied = {"name": name, "refiners": ["colour"] if seeds == "cpg" else METHODS[name]["refiners"]}
    if method.get("refiners") is None:
        method["refiners"] = implied["refiners"]
    teach_start, switch_start = method.get("teach_start"), method.get("switch_start")
    if teach_start is not None and switch_start is not None and switch_start >= teach_start:
        method["switch_start"] = None  # It never started.
    return {**config, "method": {**implied, "stretch": seeds == "ensemble", **method}}


def upgraded(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config.yaml has no format number. A release's lists every key of its method, but no name for it."""
    method = config.get("method")
    is_released = isinstance(method, Mapping) and "name" not in method
    if is_released and method.keys() >= _IN_EVERY_RELEASED_METHOD:  # type: ignore[union-attr]
        return from_format_2(from_format_1(config))
    return dict(config)
