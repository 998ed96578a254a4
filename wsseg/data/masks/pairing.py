"""Which image files are masks, and whose. A name only raises the question, and the pixels answer it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from posixpath import basename, dirname, splitext

import numpy as np

from wsseg.data.classes import ClassList
from wsseg.data.faults import some_of, unless_faulty
from wsseg.data.files import first_found, fold, grouped, spread, stem_of
from wsseg.data.images import photo_size
from wsseg.data.images.decoders import open_image
from wsseg.data.masks.files import MaskFile
from wsseg.data.masks.legends import distinct_levels
from wsseg.data.names import IMAGE_MARK, MASK_MARK, FileIndex, holds_masks, own_folders

_PROBED = 5
_LOSSLESS = ((".png", ".mat"), (".bmp", ".gif"), (".tif", ".tiff"))
_PART_NUMBER = re.compile(r"_?\d+(?=\.\w+$)")


def find_masks(root: Path, files: Sequence[str]) -> dict[str, str]:
    """The masks among the files, each with the name that its image is looked up by."""
    found: dict[str, str] = {}
    for folder, names in grouped(files, lambda name: _mask_folder(name.rpartition("/")[0])).items():
        # masks/ may be a class, such as face masks, but not beside a table.
        if fold(folder) == "masks" and (any(root.glob("[Tt]ags.[ct]sv")) or _if_masks(root, names, share=0)):
            found |= {name: name.partition("/")[2] for name in names}
        elif folder:
            found |= {name: name for name in _if_masks(root, names)}
    stems = grouped((name for name in files if name not in found), lambda name: name.rpartition(".")[0])

    marked = sorted(filter(MASK_MARK.search, stems))  # such as `a_mask.png`
    unmarked = {*stems, *(IMAGE_MARK.sub("", stem) for stem in stems)} if marked else set()
    if not any(MASK_MARK.sub("", stem) in unmarked for stem in marked):
        marked = [stem for stem in marked if stem.lower().endswith("mask")]
    beside = _if_masks(root, [name for stem in marked for name in stems[stem]])

    twins = [alike for alike in stems.values() if len(alike) > 1]  # such as `a.png` beside `a.jpg`
    if any(_have_one_size(root, alike) for alike in spread(twins, _PROBED)):
        files = [name for alike in twins for name in alike]
        kinds = ([name for name in files if name.lower().endswith(suffixes)] for suffixes in _LOSSLESS)
        beside += first_found(_if_masks(root, names) for names in kinds) or []
    return found | {name: name for name in beside}


def doubtful_masks(root: Path, images: Sequence[str]) -> Iterator[str]:
    """Masks that are named after images: with an unknown ending, as `a_unet.png`, or in an unknown folder."""
    by_stem = grouped(sorted(images), stem_of)
    series: dict[str, dict[str, str]] = defaultdict(dict)  # by ending or top folder: each file's image, or ""
    for stem, names in by_stem.items():
        start, _, ending = stem.replace("-", "_").rpartition("_")
        if ending.isalpha() and (owners := by_stem.get(stem[: len(start)])):
            series[ending] |= dict.fromkeys(names, owners[0])
        for name in names:
            if top := name[: name.find("/") + 1]:
                others = [other for other in (names[0], names[-1]) if not other.startswith(top)]
                series[top][name] = others[0] if others and name.lower().endswith(".png") else ""
    for image_of in series.values():
        masks = _if_masks(root, sorted(image_of)) if all(image_of.values()) else []
        if not _if_masks(root, [image_of[name] for name in masks]):
            yield from masks


def masks_among(root: Path, names: Sequence[str]) -> list[str]:
    """The files that look like masks, and are named after another of the files."""
    found = find_masks(root, names)
    images = FileIndex(root, (name for name in names if name not in found))
    return _if_masks(root, sorted(name for name in found if owners_of_mask(splitext(found[name])[0], images)))


def owners_of_mask(stem: str, images: FileIndex) -> Sequence[str]:
    """By the mask's name or, if it is one part in a folder of them, by that folder's."""
    folder = dirname(stem)
    folder = dirname(folder) if holds_masks(basename(folder)) else folder
    names = [stem, folder, f"{folder}/{basename(folder)}"] if folder else [stem]
    return first_found(map(images.owners, names)) or []


def foreign_folders(written: str, image: str) -> list[str]:
    """The folders of a mask that its image does not lie in. One may name the mask's class."""
    return [folder for folder in own_folders(dirname(written)) if folder not in own_folders(dirname(image))]


def join_parts(image: str, files: Mapping[str, MaskFile], classes: ClassList) -> MaskFile:
    """One mask from an image's files: numbered ones, those in its own folder, or one for each class."""
    parts, series = [], defaultdict(set)
    for written, file in files.items():
        folders = [] if file.legend else foreign_folders(written, image)
        labels = (classes.index(name) for folder in folders for name in (folder, folder.replace("_", " ")))
        own_class = next((label + 1 for label in labels if label is not None), None)
        parts.append(replace(file, own_class=own_class) if own_class else file)
        is_in_own_folder = fold(stem_of(image)) in fold(dirname(written)).split("/")
        series[own_class].add(dirname(written) if is_in_own_folder else _PART_NUMBER.sub("", written))
    if any(len(alike) > 1 for alike in series.values()) or (None in series and len(series) > 1):
        shown = some_of([str(part.path) for part in parts])
        raise ValueError(f"{image} has several masks: {shown}. Keep one, or give data.masks or data.ignore.")
    return parts[0].joined(*parts[1:]) if parts[1:] else parts[0]


@lru_cache(maxsize=4096)
def _mask_folder(folder: str) -> str:
    """The path down to the first folder that is named like one of masks, or ""."""
    parts = folder.split("/")
    return next(("/".join(parts[: end + 1]) for end, part in enumerate(parts) if holds_masks(part)), "")


def _have_one_size(root: Path, names: list[str]) -> bool:
    with unless_faulty():
        return len(set(map(photo_size, map(root.joinpath, names)))) == 1
    return True


def _if_masks(root: Path, names: list[str], share: float = 0.5) -> list[str]:
    """All the names, if more than that share of a sample of them look like masks."""
    sample = spread(names, _PROBED)
    return names if sum(_looks_like_mask(root / name) for name in sample) > share * len(sample) else []


def _looks_like_mask(path: Path) -> bool:
    """Whether a file holds a few flat colours, or black and white with soft edges, as no photograph does."""
    with unless_faulty(), open_image(path) as decoder:
        values = decoder.read().values
        small = np.nan_to_num(values[:: len(values) // 128 + 1, :: values.shape[1] // 128 + 1, :3])
        levels = small.max(2) if small.shape[2] > 2 else small[..., 0]
        if small.shape[2] > 2 and np.ptp(small, axis=2).max() > 16:
            return small.dtype == np.uint8 and 1 < len(distinct_levels(small)[0]) <= min(32, levels.size // 8)
        is_two_tone = small.dtype == np.uint8 and np.mean((levels < 8) | (levels > 247)) > 0.75
        return bool(is_two_tone) or len(np.unique(levels)) <= min(12, levels.size // 8)
    return path.suffix.lower() == ".mat"
