"""Images, tags and masks: one reader for each layout, all giving the same records.

`__all__` is public. The other names here serve the rest of wsseg, which imports no module below this one.
"""

# ruff: noqa: F401
from wsseg.data.check import check_dataset, predicted_truth
from wsseg.data.classes import ClassList, printable
from wsseg.data.files import fold, walk
from wsseg.data.limits import MAX_CLASSES
from wsseg.data.listing import summary
from wsseg.data.mask_files import MaskFile, with_white_unless_numbered
from wsseg.data.masks import (
    IGNORED,
    PALETTE,
    distinct_values,
    mask_names,
    read_mask,
    require_fit,
    write_mask,
    write_prediction,
)
from wsseg.data.pairing import masks_among
from wsseg.data.photo_set import PhotoSet
from wsseg.data.photos import find_photos, is_photo, photo_from_array, photo_from_pil, photo_size, read_photo
from wsseg.data.pixel_check import sampled_pixel_warnings
from wsseg.data.pixels import PixelFormat
from wsseg.data.readers import open_dataset
from wsseg.data.records import Box, FileRecord, Labels, Point, Record, Split, some_of
from wsseg.data.report import Report

__all__ = [
    "IGNORED",
    "PALETTE",
    "Box",
    "PhotoSet",
    "PixelFormat",
    "Record",
    "Report",
    "check_dataset",
    "find_photos",
    "mask_names",
    "open_dataset",
    "photo_from_pil",
    "photo_size",
    "read_mask",
    "read_photo",
    "write_mask",
]
