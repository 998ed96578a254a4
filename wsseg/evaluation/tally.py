"""What scoring keeps of each image, and of a whole split."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsseg.checkpoint import without_absolute_paths
from wsseg.data import Record
from wsseg.evaluation.training_set import tag_matrix
from wsseg.inference.regions import Regions
from wsseg.metrics.counts import Counts
from wsseg.metrics.segmentation import class_pixels, confusion_matrix, mean_iou


@dataclass
class ImageResult:
    """What was predicted for one image, on the CPU. A folder of masks or heat maps gives only those."""

    index: int
    record: Record
    shape: tuple[int, int]
    mask: NDArray[np.uint8] | None = None  # (H, W)
    evidence: NDArray[np.float32] | None = None  # (C, 3), as `wsseg.inference.presence.EVIDENCE`
    present: NDArray[np.bool_] | None = None  # (C,)
    class_maps: dict[int, NDArray[np.float32]] = field(default_factory=dict)  # (h, w) for each true tag

    def read_truth(self) -> NDArray[np.uint8] | None:
        """The true mask (H, W), with 255 on the pixels that are not scored."""
        if (mask := self.record.read_mask()) is None:
            return None
        if mask.shape != self.shape:
            raise ValueError(
                f"The true mask of {self.record.name} is {mask.shape[1]}x{mask.shape[0]}, "
                f"but the upright image is {self.shape[1]}x{self.shape[0]}."
            )
        return mask.numpy()


class MaskCounts(NamedTuple):
    """One predicted mask against its true mask."""

    cells: Counts  # (K,): the flat indices of the confusion matrix's cells that are not 0
    counts: Counts  # (K,)
    regions: tuple[int, int] | None  # predicted and true, if the true mask shows a class
    has_ignored: bool


class ImageCounts(NamedTuple):
    """What is kept of an `ImageResult`: a few numbers for each class."""

    evidence: NDArray[np.float32] | None
    present: NDArray[np.bool_] | None
    mask: MaskCounts | None


def count_image(result: ImageResult, truth: NDArray[np.uint8] | None, num_classes: int) -> ImageCounts:
    if truth is None or result.mask is None:
        return ImageCounts(result.evidence, result.present, None)
    confusion = confusion_matrix(truth, result.mask, num_classes)
    cells = np.flatnonzero(confusion)
    regions = (len(Regions(result.mask)), len(Regions(truth))) if confusion[1:].any() else None
    counts = MaskCounts(cells, confusion.flat[cells], regions, bool(confusion.sum() < truth.size))
    return ImageCounts(result.evidence, result.present, counts)


class Tally:
    """The counts of a split's N images as arrays, in the records' order.

    Attributes:
        tags: bool (N, C), the true ones.
        evidence, present: (N, C, 3) and bool (N, C), or None if there was no model.
        has_mask, has_ignored: bool (N,): whether a mask was scored, and whether some of its pixels were not.
        pixels: (N, C, 3), as `class_pixels`; 0 for an image with no mask.
        miou: (N,), each image's own; NaN for an image with no mask.
        confusion: (C + 1, C + 1), over all the masks.
        regions: (M, 2): predicted and true regions of each image whose true mask shows a class.
    """

    def __init__(
        self, records: Sequence[Record], counts: Sequence[ImageCounts], num_classes: int, background: bool
    ) -> None:
        self.background = background  # false: it takes no part in the means
        self.names = without_absolute_paths([record.name for record in records])
        self.tags = tag_matrix(records, num_classes)
        self.evidence = self.present = None
        if counts and counts[0].evidence is not None:
            self.evidence = np.array([image.evidence for image in counts])
            self.present = np.array([image.present for image in counts])

        masks = {index: image.mask for index, image in enumerate(counts) if image.mask}
        self.has_mask = np.array([image.mask is not None for image in counts], dtype=bool)
        self.has_ignored = np.array(
            [bool(image.mask and image.mask.has_ignored) for image in counts], dtype=bool
        )
        self.regions = np.array([mask.regions for mask in masks.values() if mask.regions]).reshape(-1, 2)
        self.confusion = np.zeros((num_classes + 1, num_classes + 1), np.int64)
        self.pixels = np.zeros((len(counts), num_classes, 3), np.int64)
        self.miou = np.full(len(counts), np.nan)
        for index, mask in masks.items():
            confusion = np.zeros_like(self.confusion)
            confusion.flat[mask.cells] = mask.counts
            self.confusion += confusion
            self.pixels[index], self.miou[index] = class_pixels(confusion), mean_iou(confusion, background)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def has_objects(self) -> bool:
        """Without a true object, a model that finds nothing would be perfect."""
        return bool(self.confusion[1:].any())

    @property
    def shown(self) -> NDArray[np.bool_]:
        """(N, C): the classes in each true mask."""
        return self.pixels[..., 1] > 0
