"""The test-time settings that a checkpoint stores, so that prediction gives the masks that were scored."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

MAX_VIEW_SIDE = 4096
MAX_SCALES = 8
MAX_REFINE_ITERATIONS = 100
MIN_TILE, MAX_TILE = 16, 2**16


@dataclasses.dataclass(frozen=True)
class InferenceSettings:
    """How a network's outputs become a mask.

    Attributes:
        size: the long side, in pixels, at which the network sees a photo at scale 1.
        scales: multiples of `size`; their probabilities are averaged.
        flip: also average over mirrored views.
        refine: move the maps' edges onto the photo's colour edges.
        refine_iterations: steps of that refinement.
        threshold: a pixel is background unless its likeliest class is above this.
        min_tag_probability: classes whose tag probability is lower are left out of the mask.
        background: false where every pixel belongs to a class. The likeliest class then always wins.
        tile: see the image in overlapping windows of this many of its own pixels. 0 stands for None.
        sharpen: "sam" snaps the mask to SAM's segments. False and "none" stand for None.
        min_region: regions and holes under this share of the image, or of a tile, take the label around them.
        stretch: views are squares, whatever the image's aspect ratio.
    """

    size: int
    scales: tuple[float, ...] = (1.0,)
    flip: bool = False
    refine: bool = False
    refine_iterations: int = 10
    threshold: float = 0.5
    min_tag_probability: float = 0.0
    background: bool = True
    tile: int | None = None
    sharpen: str | None = None
    min_region: float = 0.0
    stretch: bool = False

    def __post_init__(self) -> None:
        # Values are stored as built-in types: a NumPy scalar would make the checkpoint unloadable.
        plain = {
            "size": _integer("size", self.size, 1, MAX_VIEW_SIDE),
            "scales": _scales(self.scales),
            "flip": _boolean("flip", self.flip),
            "refine": _boolean("refine", self.refine),
            "refine_iterations": _integer(
                "refine_iterations", self.refine_iterations, 0, MAX_REFINE_ITERATIONS
            ),
            "threshold": _probability("threshold", self.threshold),
            "min_tag_probability": _probability("min_tag_probability", self.min_tag_probability),
            "background": _boolean("background", self.background),
            "tile": None if self.tile in (None, 0) else _integer("tile", self.tile, MIN_TILE, MAX_TILE),
            "sharpen": _sharpener(self.sharpen),
            "min_region": _probability("min_region", self.min_region),
            "stretch": _boolean("stretch", self.stretch),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        if self.size * max(self.scales) > MAX_VIEW_SIDE:
            raise ValueError(
                f"size {self.size} at scale {max(self.scales):g} is past the limit of {MAX_VIEW_SIDE} "
                "pixels. Scales are factors, such as scales=[0.75,1,1.5]."
            )

    @property
    def cutoff(self) -> float:
        """What a pixel's likeliest class must exceed. With no background, every probability does."""
        return self.threshold if self.background else -1.0

    @property
    def refines(self) -> bool:
        return self.refine and self.refine_iterations > 0

    def view_area(self, shape: tuple[int, int]) -> int:
        """How many pixels of an image of `shape` the network sees at once: what makes a region small."""
        return math.prod(min(side, self.tile or side) for side in shape)

    def least_region(self, shape: tuple[int, int]) -> float:
        return self.min_region * self.view_area(shape)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> InferenceSettings:
        """Settings from plain values. A value of None stands for the default."""
        names = [field.name for field in dataclasses.fields(cls)]
        for key in values:
            if key not in names:
                raise ValueError(f"Unknown setting {reprlib.repr(key)}. Choose from {', '.join(names)}.")
        arguments: dict[str, Any] = {"size": None, **_given(values)}  # a missing size is refused by name
        return cls(**arguments)

    def as_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON, YAML and a checkpoint."""
        return {**dataclasses.asdict(self), "scales": list(self.scales)}

    def updated(self, overrides: Mapping[str, Any]) -> InferenceSettings:
        """A copy with some values replaced. A value of None keeps the present one."""
        return self.from_dict({**self.as_dict(), **_given(overrides)})


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a command's config that are test-time settings."""
    return {field.name: config.get(field.name) for field in dataclasses.fields(InferenceSettings)}


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _refusal(name: str, value: object, expected: str) -> ValueError:
    return ValueError(f"{name} must be {expected}, but is {reprlib.repr(value)}.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _integer(name: str, value: Any, low: int, high: int) -> int:
    if not (_is_number(value) and low <= value <= high and isinstance(value, Integral)):
        raise _refusal(name, value, f"a whole number from {low} to {high}")
    return int(value)


def _boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _refusal(name, value, "true or false")
    return value


def _probability(name: str, value: Any) -> float:
    if not (_is_number(value) and 0 <= value <= 1):
        raise _refusal(name, value, "a number from 0 to 1")
    return float(value)


def _sharpener(value: object) -> str | None:
    if value not in (None, False, "none", "sam"):
        raise _refusal("sharpen", value, "sam or none")
    return "sam" if value == "sam" else None


def _scales(value: Any) -> tuple[float, ...]:
    scales = [value] if _is_number(value) else value
    if not (
        isinstance(scales, Sequence)
        and 1 <= len(scales) <= MAX_SCALES
        and all(_is_number(scale) and 0 < scale <= MAX_VIEW_SIDE for scale in scales)
    ):
        raise _refusal("scales", value, f"1 to {MAX_SCALES} positive factors, such as [0.75,1,1.5]")
    return tuple(float(scale) for scale in scales)
