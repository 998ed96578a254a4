"""What every reader gives: records of images, with their tags, masks and labels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from wsseg.data.faults import Faults
from wsseg.data.files import sample_digest
from wsseg.data.images import as_tensor, photo_size, read_bands
from wsseg.data.images.decoders import open_image
from wsseg.data.images.pixels import PixelFormat
from wsseg.data.masks import IGNORED, require_fit
from wsseg.data.masks.drawings import Drawing
from wsseg.data.masks.files import MaskFile

if TYPE_CHECKING:
    from torch import Tensor


class Box(NamedTuple):
    """A true object's extent.

    Attributes:
        label: Its class, counted from 0.
        x0, y0, x1, y1: Pixel edges in the upright image: x1 and y1 lie just outside the object.
        difficult: A class with only such objects on an image is not scored there.

    Example:
        >>> widths = [box.x1 - box.x0 for box in record.read_boxes() or ()]
    """

    label: int
    x0: float
    y0: float
    x1: float
    y1: float
    difficult: bool = False


class Point(NamedTuple):
    """A click on a pixel. `value` is as in a mask: 0 is background, and classes count from 1."""

    value: int
    x: float
    y: float


@dataclass(frozen=True)
class Labels:
    """What the user gave a training image beyond its tags, in the upright image's pixels.

    Attributes:
        mask: uint8 (H, W), in which 255 is unlabelled; or None.
        boxes: All the image's objects, so that () says it has none; or None.
        points: Its clicks.
    """

    mask: Tensor | None = None
    boxes: tuple[Box, ...] | None = None
    points: tuple[Point, ...] = ()


# Of `LabelSource`, by the kind of label. The fullest comes first.
LABEL_FIELDS = {"masks": "mask", "boxes": "boxes", "points": "points"}
MaskSource = MaskFile | Drawing  # a mask that is not read yet


@dataclass(frozen=True)
class LabelSource:
    """`Labels` whose mask is not read yet."""

    mask: MaskSource | None = None
    boxes: tuple[Box, ...] | None = None
    points: tuple[Point, ...] = ()
    has_background: bool = True

    @property
    def kind(self) -> str | None:
        """Of its fullest label."""
        return next((kind for kind, name in LABEL_FIELDS.items() if getattr(self, name)), None)


@dataclass(frozen=True)
class Record(ABC):
    """One image of a split. Its files are read on demand, and its mask and boxes are for scoring only.

    Attributes:
        name: Its path within the data.
        tags: Sorted indices into `PhotoSet.classes`.

    Example:
        >>> record = photo_set.split("val")[0]
        >>> image, mask = record.read_photo(), record.read_mask()
    """

    name: str
    tags: tuple[int, ...]
    label_source: LabelSource | None = field(default=None, kw_only=True)
    # A blank mask that a tool exported for it. That is no label, but runs' fingerprints cover it.
    undrawn_mask: MaskSource | None = field(default=None, kw_only=True)

    @property
    def has_labels(self) -> bool:
        return self.label_source is not None

    def read_labels(self) -> Labels | None:
        """What `data.train_masks`, `data.train_boxes` and `data.train_points` give this image to train on."""
        if (source := self.label_source) is None:
            return None
        height, width = size = self.read_size()
        mask = None
        if source.mask:
            values = source.mask.draw(lambda: size)
            require_fit(source.mask.path, values.shape, size)
            if not source.has_background:
                values[values == 0] = IGNORED
            mask = as_tensor(self._without_no_data(values))
        boxes = source.boxes and tuple(
            box._replace(x0=max(box.x0, 0), y0=max(box.y0, 0), x1=min(box.x1, width), y1=min(box.y1, height))
            for box in source.boxes
        )
        return Labels(mask, boxes, source.points)

    def read_size(self) -> tuple[int, int]:
        """The upright (H, W)."""
        _, height, width = self.read_photo().shape
        return height, width

    @property
    def has_mask(self) -> bool:
        return False

    @property
    def mask_file(self) -> MaskFile | None:
        return None

    @abstractmethod
    def read_photo(self) -> Tensor:
        """The upright image, uint8 (3, H, W)."""

    def read_mask(self) -> Tensor | None:
        """The true mask, uint8 (H, W), if there is one. It is 255 where the image has no data."""
        return None

    def read_boxes(self) -> Sequence[Box] | None:
        """The true boxes: None if they are not known, empty if the image shows no object."""
        return None

    @abstractmethod
    def photo_digest(self) -> str:
        """Cheap, and independent of where the image is kept."""

    def mask_digest(self) -> str:
        return ""

    def _without_no_data(self, mask: np.ndarray) -> np.ndarray:
        return mask


Boxes = Sequence[Box] | Callable[[], Sequence[Box]] | None  # A function reads them when they are asked for.


@dataclass(frozen=True)
class FileRecord(Record):
    path: Path
    mask: MaskSource | None = None
    boxes: Boxes = None
    pixels: PixelFormat = field(default=PixelFormat(), kw_only=True)
    # Of a record from a file of annotations: the (H, W) that it states, and that file's digest.
    labelled_size: tuple[int, int] | None = field(default=None, kw_only=True)
    annotations_digest: str = field(default="", kw_only=True)

    @property
    def has_mask(self) -> bool:
        return self.mask is not None

    @property
    def mask_file(self) -> MaskFile | None:
        return self.mask if isinstance(self.mask, MaskFile) else None

    def read_photo(self) -> Tensor:
        return as_tensor(read_bands(self.path, self.pixels).as_rgb(self.pixels, fill=True))

    def read_size(self) -> tuple[int, int]:
        return photo_size(self.path)

    def read_mask(self) -> Tensor | None:
        return as_tensor(self._without_no_data(self.mask.draw(self.read_size))) if self.mask else None

    def read_boxes(self) -> Sequence[Box] | None:
        return self.boxes() if callable(self.boxes) else self.boxes

    def photo_digest(self) -> str:
        return sample_digest(self.path)

    def mask_digest(self) -> str:
        if self.annotations_digest and not self.mask_file:
            return self.annotations_digest
        return self.mask.digest() if self.mask else ""

    def _without_no_data(self, mask: np.ndarray) -> np.ndarray:
        if not self.name.lower().endswith((".jpg", ".jpeg", ".png")):  # They declare none.
            with open_image(self.path) as decoder:
                may_lack_data = decoder.header.may_lack_data
            no_data = read_bands(self.path, self.pixels).no_data if may_lack_data else None
            if no_data is not None and no_data.shape == mask.shape:
                mask[no_data] = IGNORED
        return mask


@dataclass
class Split(Faults):
    records: list[Record] = field(default_factory=list)
