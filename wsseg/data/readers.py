"""From a `data` config to its data set."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from wsseg.config.data import CocoData, FileData, FolderData, ShapesData, VocData, data_settings
from wsseg.data.dataset import PhotoSet
from wsseg.data.folder import open_folder
from wsseg.data.formats.coco import open_coco
from wsseg.data.formats.voc import open_voc
from wsseg.data.images.pixels import PixelFormat
from wsseg.data.labels import UserLabels
from wsseg.data.run_split import RunSplit
from wsseg.data.shapes import open_shapes
from wsseg.workers import without_garbage_collection


def open_dataset(
    settings: Mapping[str, Any], pixels: PixelFormat | None = None, split: RunSplit | None = None
) -> PhotoSet:
    """Open the data set that a plain `data` config describes.

    Args:
        settings: The `data.*` keys, with the reader as "name". Those left out take their defaults.
        pixels: A checkpoint's format, to read the images with instead of measuring their range.
            `range` and `bands` among the settings still win.
        split: A run's own, from `RunSplit.from_checkpoint`. Its images keep their sides, and its classes
            their order, wherever the data does not give them.

    Example:
        >>> records = open_dataset({"name": "folder", "root": "plates"}).split("train")
    """
    data = data_settings(settings)
    labels = UserLabels(data, may_be_gone=pixels is not None, has_run=split is not None)
    # Readers make many small objects, which set off passes over all of torch's that find nothing.
    with without_garbage_collection():
        match data:
            case FolderData():
                photo_set = open_folder(data, labels, split)
            case VocData():
                photo_set = open_voc(data)
            case CocoData():
                photo_set = open_coco(data, split.classes if split else ())
            case ShapesData():
                photo_set = open_shapes(data)
        photo_set.read_split = without_garbage_collection()(photo_set.read_split)
        labels.add_to(photo_set)
    photo_set.tile = data.tile or None
    photo_set.is_old_run = split is not None and split.sides is None
    if data.background != "auto" or photo_set.is_old_run:  # Formats 1 and 2 never inferred it.
        photo_set.given_background = data.background is not False
    photo_set.given_pixels, photo_set.measures_pixels = pixels or PixelFormat(), pixels is None
    if isinstance(data, FileData):
        given = photo_set.given_pixels.with_keys(data.range, data.bands)
        photo_set.given_pixels = replace(given, tiff_alpha=given.tiff_alpha or data.tiff_alpha)
    return photo_set
