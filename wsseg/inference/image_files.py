"""Which images the predict command reads, and what their results are called."""

import functools
import re
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wsseg.data import FileRecord, Record, is_photo, mask_names, masks_among, summary, walk

PREDICTIONS = "predictions.json"

_PICTURE_FOLDERS = ("masks", "overlays", "geotiff")  # of results
_TAG_TABLE = "tags.csv"
_NO_IMAGE = re.compile(r"\.(txt|md|[ct]sv|jsonl?|xml|ya?ml|html|zip|ckpt|mat|tfw|prj)$", re.IGNORECASE)


class ImageFile(NamedTuple):
    source: Path | Record
    name: str  # relative to the input folder
    stem: str  # a relative path with no extension, which no other image has
    true_tags: Collection[int] | None = None


def list_images(source: Path) -> list[ImageFile]:
    """The image `source`, or the images under that folder, without a data set's or an earlier run's masks."""
    if source.is_dir():
        holds_masks = functools.cache(_holds_masks)
        files = [
            name
            for name in walk(source)
            if not any(holds_masks(source / parent) for parent in Path(name).parents[:-1])
        ]
        names = [name for name in files if is_photo(source, name)]
        if others := [name for name in set(files).difference(names) if not _NO_IMAGE.search(name)]:
            warnings.warn(
                f"Files of a type that is not read are passed over: {summary(others)}.", stacklevel=2
            )
        if masks := set(masks_among(source, names)):
            names = [name for name in names if name not in masks]
            warnings.warn(
                f"The masks of other images are passed over: {summary(masks)}. "
                "If they are images, give their own folder.",
                stacklevel=2,
            )
        if not names:
            raise ValueError(f"{source} holds no images, such as .jpg or .png files.")
    else:
        source, names = source.parent, [source.name]
    return _named([source / name for name in names], names)


def list_records(records: Sequence[Record], true_tags: Sequence[Collection[int] | None]) -> list[ImageFile]:
    sources = [record.path if isinstance(record, FileRecord) else record for record in records]
    files = _named(sources, [record.name for record in records])
    return [file._replace(true_tags=own) for file, own in zip(files, true_tags, strict=True)]


def check_destination(files: Sequence[ImageFile], out: Path) -> None:
    """Refuse a folder where results would replace the images themselves, or pass for true masks."""
    if (out / _TAG_TABLE).exists():
        raise ValueError(f"out='{out}' is a data set, whose masks/ is for true masks. Choose another out=.")
    folders = [(out / name).resolve() for name in _PICTURE_FOLDERS if (out / name).exists()]
    for file in files if folders else ():
        if isinstance(file.source, Path) and any(map(file.source.resolve().is_relative_to, folders)):
            raise ValueError(f"{file.source} lies where the results would be written. Choose another out=.")


def _named(sources: Sequence[Any], names: list[str]) -> list[ImageFile]:
    # A table may name an image by an absolute path, or one above its own folder.
    inner = ["/".join(part for part in name.split("/") if part not in ("", "..")) for name in names]
    stems = [mask.removesuffix(".png") for mask in mask_names(inner)]
    return list(map(ImageFile, sources, names, stems))


def _holds_masks(folder: Path) -> bool:
    is_result = folder.name in _PICTURE_FOLDERS and (folder.parent / PREDICTIONS).is_file()
    return is_result or (folder.name == "masks" and (folder.parent / _TAG_TABLE).is_file())
