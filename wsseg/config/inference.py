"""The test-time settings that a checkpoint stores, so that prediction gives the masks that were scored."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from wsseg.config.fields import Fraction, Positive, Range, Settings

MAX_VIEW_SIDE = 4096
MIN_TILE, MAX_TILE = 16, 2**16


@dataclasses.dataclass(frozen=True)
class InferenceSettings(Settings):
    """How a network's outputs become a mask."""

    size: Annotated[int, Range(1, MAX_VIEW_SIDE)]
    """The long side, in pixels, at which the network sees an image or a window at scale 1."""
    scales: Annotated[tuple[Positive, ...], Range(1, 8)] = (1.0,)
    """Factors of `size`, one for each view. The views' probabilities are averaged."""
    flip: bool = False
    """Also average over each view's mirror image."""
    refine: bool = False
    """Move the maps' edges onto the image's colour edges."""
    refine_iterations: Annotated[int, Range(0, 100)] = 10
    """Steps of that refinement."""
    threshold: Fraction = 0.5
    """A pixel is background unless the probability of its likeliest class is above this."""
    min_tag_probability: Fraction | None = None
    """Leave out the classes whose tag probability is lower. If set, it replaces the fitted presence rules."""
    background: bool = True
    """False where every pixel belongs to a class: the likeliest class then always wins."""
    tile: Annotated[int, Range(MIN_TILE, MAX_TILE)] | Literal[0] | None = None
    """See the image in overlapping windows of this many of its own pixels. 0 sees it whole."""
    sharpen: Literal["sam", "none", False] | None = None
    """`sam` snaps the mask to SAM's segments."""
    min_region: Fraction = 0.0
    """Regions and holes under this share of the image, or of a window, take the label around them."""
    stretch: bool = False
    """Resize every image to a square, whatever its aspect ratio."""
    miss_cost: Positive = 1.0
    """How many false alarms are as bad as one miss. A higher cost calls classes present more often."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # In an override None means "as stored", so these two have other spellings of "off".
        object.__setattr__(self, "tile", self.tile or None)
        object.__setattr__(self, "sharpen", "sam" if self.sharpen == "sam" else None)
        if self.size * max(self.scales) > MAX_VIEW_SIDE:
            raise ValueError(
                f"size {self.size} at scale {max(self.scales):g} is past the limit of {MAX_VIEW_SIDE} "
                "pixels. Scales are factors, such as scales=[0.75,1,1.5]."
            )

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """A value of None stands for the default."""
        return super().from_dict(_given(values))

    def updated(self, overrides: Mapping[str, Any]) -> Self:
        """A copy with some values replaced. A value of None keeps the present one."""
        return self.from_dict(self.as_dict() | _given(overrides))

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


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a command's config that are test-time settings."""
    return {field.name: config.get(field.name) for field in dataclasses.fields(InferenceSettings)}


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
