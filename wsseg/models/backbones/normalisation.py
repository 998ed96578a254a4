"""The mean and standard deviation by which a backbone's images are normalised."""

import contextlib
import reprlib
from typing import Any

import torch

from wsseg.models.weights import read_config

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]


def checked_normalisation(mean: Any, std: Any) -> Normalisation:
    """Three numbers each, from one or three."""
    mean, std = _per_band("mean", mean), _per_band("std", std)
    if min(std) <= 0:
        raise ValueError(f"The backbone's std must be above 0, but is {std}.")
    return mean, std


def saved_normalisation(source: str) -> Normalisation | None:
    """What timm or transformers saved beside the weights of a folder or a hub model, if anything."""
    config = read_config(source)
    config = config.get("pretrained_cfg", config)
    if "mean" in config and "std" in config:
        return checked_normalisation(config["mean"], config["std"])
    config = read_config(source, "preprocessor_config.json")
    if not config.get("do_normalize", True):
        return checked_normalisation(0.0, 1.0)
    if "image_mean" in config and "image_std" in config:
        return checked_normalisation(config["image_mean"], config["image_std"])
    return None


def _per_band(name: str, given: Any) -> tuple[float, ...]:
    with contextlib.suppress(TypeError, ValueError):
        values = torch.as_tensor(given, dtype=torch.float64, device="cpu").flatten()
        if len(values) in (1, 3) and values.isfinite().all():
            return tuple(values.expand(3).tolist())
    raise ValueError(f"The backbone's {name} must be one number or three, but is {reprlib.repr(given)}.")
