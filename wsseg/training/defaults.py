"""What a run uses where the user leaves the choice open, from Python and from the command alike."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from wsseg.method.settings import PART_KEYS, Method
from wsseg.models.defaults import CONFIGS, read_option


class Recipe(NamedTuple):
    crop_size: int
    batch_size: int
    epochs: int
    least_steps: int
    most_steps: int


# By the model's family, or "ensemble" for those seeds, and by whether it trains on a GPU.
RECIPES = {
    ("ensemble", True): Recipe(448, 16, 7, 800, 40_000),
    ("ensemble", False): Recipe(224, 16, 7, 500, 3_000),
    ("dinov2", True): Recipe(448, 32, 10, 1_000, 20_000),
    ("dinov2", False): Recipe(224, 16, 10, 600, 3_000),
    ("resnet", True): Recipe(320, 32, 13, 1_000, 40_000),
    ("resnet", False): Recipe(160, 16, 10, 600, 3_000),
    ("scratch", True): Recipe(64, 32, 10, 600, 20_000),
    ("scratch", False): Recipe(64, 32, 10, 600, 3_000),
}
# Test-time settings by family. DINOv2's patches are coarse, so it sees images larger than in training.
_MAGNIFICATION = {"dinov2": 1.25, "ensemble": 1.25}
# The lower scale is that of training: a fine pattern of one size can be lost at any other.
_FINE_SCALES = [0.8, 1.0]
_INFERENCE: dict[str, dict[str, Any]] = {
    "dinov2": {"refine_iterations": 5, "min_tag_probability": 0.1},
    "ensemble": {"scales": _FINE_SCALES, "refine_iterations": 3, "stretch": True},
    "resnet": {"threshold": 0.4, "min_tag_probability": 0.2},
    "scratch": {"min_tag_probability": 0.1},
}
# What ensemble seeds choose between, once they have measured the classes. The tag head overlooks small
# things, the mask head finds too little of them, and their outlines lie within a patch.
FOR_SMALL_THINGS = {
    "min_tag_probability": 0.0,
    "threshold": 0.3,
    "refine_iterations": 3,
    "scales": _FINE_SCALES,
}
FOR_LARGE_THINGS = {
    "min_tag_probability": 0.1,
    "threshold": 0.5,
    "refine_iterations": 1,
    "scales": [0.8, 1.25],
}


def preset_names() -> list[str]:
    return sorted(path.stem for path in (CONFIGS / "method").glob("*.yaml") if path.stem != "auto")


def preset(name: str) -> dict[str, Any]:
    """The values of configs/method/<name>.yaml, over those of the files that it builds on."""
    if name not in preset_names():
        raise ValueError(f"There is no method {name!r}. The options are: {', '.join(preset_names())}.")
    return read_option("method", name)


def default_model(on_gpu: bool) -> str:
    return "dinov2_base" if on_gpu else "dinov2_small"


def default_method(family: str, has_teacher: bool, changes: Mapping[str, Any] | None = None) -> str:
    """The preset for a family of backbones. `changes` are the keys of the method that the user has set."""
    if has_teacher:
        return "taught" if family == "resnet" else family
    changes = changes or {}
    keeps_ensemble = (
        changes.get("seeds") in (None, "ensemble") and changes.get("freeze_backbone") is not False
    )
    return "ensemble" if family == "dinov2" and keeps_ensemble else family


def choose_method(
    method: str | Mapping[str, Any] | Method | None, seeds: object, family: str, has_teacher: bool
) -> Method:
    """The method for these arguments of `WeakSegmenter`."""
    if isinstance(method, Mapping) and "name" in method:
        method = Method.from_config({key: method[key] for key in method.keys() - {"name", "stretch"}})
    if not isinstance(method, Method):
        changes = method if isinstance(method, Mapping) else {}
        for key in (*PART_KEYS, "seeds"):
            if not isinstance(changes.get(key), str | None):
                raise ValueError(f"Give {key} as an argument of its own, not as a key of method.")
        given = changes if seeds is None else {**changes, "seeds": seeds}
        name = method if isinstance(method, str) else default_method(family, has_teacher, given)
        method = Method.from_config({**preset(name), **changes})
    return dataclasses.replace(method, seeds=seeds) if isinstance(seeds, str) else method


def kind_of(family: str, seeds: object) -> str:
    """The key of a run's defaults."""
    return "ensemble" if seeds == "ensemble" else family


def default_inference(family: str, crop_size: int, method: Mapping[str, Any]) -> dict[str, Any]:
    kind = kind_of(family, method["seeds"])
    size = round(crop_size * method["photo_scale"] * _MAGNIFICATION.get(kind, 1))
    return {"size": size, "scales": [1.0], "flip": False, "refine": True, **_INFERENCE[kind]}


def fill_defaults(config: dict[str, Any], family: str, num_images: int, on_gpu: bool) -> None:
    """Replace the nulls of a train command's config that mean "choose for me"."""
    data, recipe = config["data"], RECIPES[kind_of(family, config["method"]["seeds"]), on_gpu]
    _fill(data, {"crop_size": recipe.crop_size, "batch_size": recipe.batch_size})
    steps = recipe.epochs * num_images // max(1, data["batch_size"]) // 100 * 100
    _fill(config["trainer"], {"max_steps": min(max(steps, recipe.least_steps), recipe.most_steps)})
    inference = default_inference(family, data["crop_size"], config["method"])
    if config["method"]["seeds"] == "ensemble":
        inference |= dict.fromkeys(FOR_SMALL_THINGS)
    _fill(config["inference"], inference)


def _fill(section: dict[str, Any], values: Mapping[str, Any]) -> None:
    section.update({key: value for key, value in values.items() if section.get(key) is None})
