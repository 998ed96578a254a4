"""The `method` config as a checked value. docs/config.md explains each key."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

PART_KEYS = ("refiners", "extra_losses")
_CHOICES = {"tag_loss": ("bce", "margin"), "seeds": ("cam", "cpg", "ensemble")}
_FRACTIONS = (
    "mask_start",
    "switch_start",
    "teach_start",
    "switch_tau",
    "high",
    "low",
    "colour_jitter",
    "background_share",
)
_POSITIVE = ("cpg_classes", "switch_rounds", "teach_rounds", "photo_scale")
_OPTIONAL = ("switch_start", "switch_min_loss", "teach_start")


@dataclasses.dataclass(frozen=True)
class Method:
    tag_loss: str
    background_weight: float
    background_share: float
    background_border_bias: float
    seeds: str
    cpg_classes: int
    spread_steps: int
    mask_start: float
    switch_start: float | None
    switch_rounds: int
    switch_tau: float
    switch_min_loss: float | None
    refine_iterations: int
    high: float
    low: float
    kl_weight: float
    cross_entropy_weight: float
    teach_start: float | None
    teach_rounds: int
    teach_scales: list[float]
    teach_refine_iterations: int
    freeze_backbone: bool
    photo_scale: float
    zoom: list[float]
    flip: bool
    colour_jitter: float
    tag_lr: float
    mask_lr: float
    backbone_lr: float
    weight_decay: float
    tag_weight_decay: float
    dice_weight: float = 0.0
    label_weight: float = 1.0
    mirror_below: int = 0
    feature_dropout: float = 0.0

    @property
    def stretches(self) -> bool:
        """Whether images are stretched to squares. Padding would be evidence of what goes with a shape."""
        return self.seeds == "ensemble"

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Method":
        """Parts that `config` gives by `_target_` are left out: the module takes those as objects.

        A field's default serves the configs that were saved before it existed.
        """
        config = {key: value for key, value in config.items() if key not in PART_KEYS}
        if isinstance(config.get("seeds"), Mapping):
            config["seeds"] = "cam"
        fields = dataclasses.fields(cls)
        names = [field.name for field in fields]
        required = {field.name for field in fields if field.default is dataclasses.MISSING}
        if odd := sorted(config.keys() - set(names) | required - config.keys()):
            problem = "is missing" if odd[0] in names else "is not a key"
            raise ValueError(f"method.{odd[0]} {problem}. The method's keys: {', '.join(names)}.")
        return cls(**config)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if expected := _complaint(field.name, field.type, value):
                raise ValueError(f"method.{field.name} must be {expected}, but is {value!r}.")
        if self.low > self.high:
            raise ValueError(f"method.low ({self.low}) must not be above method.high ({self.high}).")
        if len(self.zoom) != 2 or self.zoom[0] > self.zoom[1]:
            raise ValueError(f"method.zoom must be [least, most], but is {self.zoom}.")
        if self.kl_weight == self.cross_entropy_weight == self.dice_weight == 0:
            raise ValueError(
                "method.kl_weight and method.cross_entropy_weight are both 0. Raise one of them."
            )


def _complaint(name: str, kind: object, value: Any) -> str | None:
    """What the value should have been, if it is wrong."""
    if value is None and name in _OPTIONAL:
        return None
    if name in _CHOICES:
        return None if value in _CHOICES[name] else " or ".join(_CHOICES[name])
    if kind is bool:
        return None if isinstance(value, bool) else "true or false"
    if kind == list[float]:
        fits = (
            isinstance(value, list | tuple) and value and all(_is_number(item) and item > 0 for item in value)
        )
        return None if fits else "a list of positive numbers"
    if not _is_number(value) or (kind is int and not isinstance(value, int)):
        return "a whole number" if kind is int else "a number"
    if name in _FRACTIONS:
        return None if 0 <= value <= 1 else "from 0 to 1"
    if name == "feature_dropout":
        return None if 0 <= value < 1 else "at least 0 and under 1"
    if name in _POSITIVE:
        return None if value > 0 else "above 0"
    return None if value >= 0 else "0 or more"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
