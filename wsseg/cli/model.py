"""The model that a command's `ckpt`, `backbone` and test-time settings name."""

from collections.abc import Mapping
from typing import Any

from torch import device as Device

from wsseg.checkpoint import read_checkpoint
from wsseg.cli.parts import build_part
from wsseg.config.inference import settings_in
from wsseg.inference.loading import has_custom_backbone, open_predictor
from wsseg.inference.predictor import Predictor


def open_model(
    config: Mapping[str, Any], device: str | Device, **settings: Any
) -> tuple[dict[str, Any], Predictor]:
    """The checkpoint and its predictor. Only the user names code to import: the checkpoint never does."""
    backbone = build_part(config, "backbone")
    if backbone is None and has_custom_backbone(read_checkpoint(config["ckpt"], lazily=True)["wsseg"]):
        raise ValueError(
            f"{config['ckpt']} has a custom backbone, whose code no checkpoint holds. Name its class again, "
            "with any arguments that it had in training: backbone._target_=my_package.MyNet backbone.width=64"
        )
    overrides = settings_in(config) | {key: config.get(key) for key in ("range", "bands")} | settings
    return open_predictor(config["ckpt"], device, overrides, backbone)
