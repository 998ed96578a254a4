"""Images, tags and masks: one reader for each layout, all giving the same records.

`readers.open_dataset` is the way in. For `data=folder`, which `folder` reads, the steps are:

    source       lists the files, and sets masks and wsseg's own results apart
    formats/     one of its layouts gives each image's tags; `tables/` reads a table for it
    masks/       pairs the masks with their images, and later reads them
    splits       puts each image in train or val; `run_split` keeps an earlier run's choice
    labels       adds the masks, boxes and points to learn from, which `formats/exports` reads

The result is a `dataset.PhotoSet` of `records`, which decode their files through `images/` when asked.
`check/` then reports what is wrong with it.

`__all__` is public. The other names here serve the rest of wsseg, which imports no module below this one.
"""

# ruff: noqa: F401
from wsseg.data.check import check_dataset
from wsseg.data.check.files import predicted_truth, sampled_pixel_warnings
from wsseg.data.check.report import Report
from wsseg.data.classes import ClassList
from wsseg.data.dataset import PhotoSet
from wsseg.data.faults import printable, some_of, summary
from wsseg.data.files import fold, walk
from wsseg.data.images import (
    Decoded,
    find_photos,
    is_photo,
    photo_from_pil,
    photo_size,
    read_image,
    read_photo,
    read_quietly,
)
from wsseg.data.images.pixels import PixelFormat
from wsseg.data.limits import MAX_CLASSES
from wsseg.data.masks import (
    IGNORED,
    PALETTE,
    distinct_values,
    mask_names,
    require_fit,
    write_mask,
    write_prediction,
)
from wsseg.data.masks.files import MaskFile, read_mask, with_white_unless_numbered
from wsseg.data.masks.pairing import masks_among
from wsseg.data.readers import open_dataset
from wsseg.data.records import Box, FileRecord, Labels, Point, Record, Split
from wsseg.data.run_split import RunSplit

__all__ = [
    "IGNORED",
    "PALETTE",
    "Box",
    "PhotoSet",
    "PixelFormat",
    "Record",
    "Report",
    "RunSplit",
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
