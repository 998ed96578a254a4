"""Which image files are masks, and whose."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from posixpath import basename, dirname, splitext

from wsseg.data.classes import ClassList
from wsseg.data.faults import Faults, some_of, summary
from wsseg.data.files import Bundle, fold, spread
from wsseg.data.formats.cvat import class_masks
from wsseg.data.formats.listing import Listing
from wsseg.data.images import photo_size
from wsseg.data.mask_files import MaskFile, looks_like_mask
from wsseg.data.names import (
    IMAGE_MARK,
    MASK_MARK,
    FileIndex,
    holds_masks,
    holds_results,
    only_one,
    own_folders,
)

_PROBED = 5
_LOSSLESS = ((".png", ".mat"), (".bmp", ".gif"), (".tif", ".tiff"))
_PART_NUMBER = re.compile(r"_?\d+$")


def set_masks_apart(listing: Listing, given: Path | None) -> tuple[list[str], dict[str, Path]]:
    """The images, and each mask by the name that its image is looked up by.

    `data.masks` holds masks. Elsewhere a name only raises the question, and the pixels answer it.
    """
    root = listing.root
    masks = {written: given / name for written, name in class_masks(Bundle(given)).items()} if given else {}
    taken = set(map(listing.shown, masks.values()))
    files = sorted({*listing.images, *listing.ending(".mat")} - taken)
    if objects := {name for name in files if "SegmentationObject/" in name}:
        listing.unused.append(f"{summary(objects)} (masks of single objects)")
    found, doubtful = _find_masks(root, [name for name in files if name not in objects])
    listing.unread -= found.keys() | taken
    # Scoring against a model's own masks would flatter it, so only the user can vouch for these.
    doubtful |= {name for name, written in found.items() if holds_results(dirname(written))}
    images = sorted(set(listing.images).difference(found, taken, objects, doubtful))
    if doubtful:
        listing.faults.warnings.append(
            f"Files that look like masks, but may be predicted ones, are left out: {summary(doubtful)}. "
            "If they are true masks, give their own folder as data.masks; if not, name them in data.ignore."
        )
    if given and found:
        listing.unused.append(f"{summary(found)} (masks outside data.masks)")
    return images, masks if given else {
        written: root / name for name, written in found.items() if name not in doubtful
    }


def masks_among(root: Path, names: Sequence[str]) -> list[str]:
    """The files that look like masks, and are named after another of the files."""
    found, _ = _find_masks(root, names)
    images = FileIndex(root, (name for name in names if name not in found))
    return _if_masks(
        root, sorted(name for name, written in found.items() if _owners(splitext(written)[0], images))
    )


def owner_of(stem: str, images: FileIndex, tagged: Collection[str] = ()) -> str | None:
    """The image of the mask with this name. Of several namesakes, only one of `tagged` can have a mask."""
    names = _owners(stem, images)
    return only_one(stem, [name for name in names if name in tagged] or names)


def _owners(stem: str, images: FileIndex) -> list[str]:
    """By the mask's name or, if it is one part in a folder of them, by that folder's."""
    folder = dirname(stem)
    folder = dirname(folder) if holds_masks(basename(folder)) else folder
    names = [stem, folder, f"{folder}/{basename(folder)}"] if folder else [stem]
    return next(filter(None, map(images.owners, names)), [])


def pair_masks(
    masks: Mapping[str, Path], images: FileIndex, tagged: Collection[str], faults: Faults
) -> dict[str, dict[str, Path]]:
    """Each image's share of `masks`."""
    found: dict[str, dict[str, Path]] = defaultdict(dict)
    for written, path in masks.items():
        try:
            found[owner_of(splitext(written)[0], images, tagged) or ""][written] = path
        except ValueError as error:
            faults.errors.append(f"{path}: {error}")
    if strays := found.pop("", None):
        shown = [
            (path.relative_to(images.root) if path.is_relative_to(images.root) else path).as_posix()
            for path in strays.values()
        ]
        faults.warnings.append(
            f"Masks that match no image's name are left out: {summary(shown)}. "
            "The mask of a/b.jpg is masks/a/b.png, or a/b_mask.png."
        )
    return dict(found)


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
        stem, suffix = splitext(written)
        is_in_own_folder = fold(splitext(basename(image))[0]) in fold(dirname(written)).split("/")
        series[own_class].add(dirname(written) if is_in_own_folder else (_PART_NUMBER.sub("", stem), suffix))
    if any(len(alike) > 1 for alike in series.values()) or (None in series and len(series) > 1):
        shown = some_of([str(part.path) for part in parts])
        raise ValueError(
            f"{image} has several masks: {shown}. Keep one, or choose with data.masks or data.ignore."
        )
    return replace(parts[0], parts=tuple(parts[1:])) if parts[1:] else parts[0]


def _find_masks(root: Path, files: Sequence[str]) -> tuple[dict[str, str], set[str]]:
    """Each mask with the name that its image is looked up by, and the files that may be predicted masks."""
    groups = defaultdict(list)
    for name in files:
        groups[_mask_folder(name.rpartition("/")[0])].append(name)
    images = groups.pop("", [])
    found: dict[str, str] = {}
    for folder, names in groups.items():
        # masks/ may be a class, such as face masks, but not beside a table.
        if fold(folder) == "masks" and (_if_masks(root, names, share=0) or any(root.glob("[Tt]ags.[ct]sv"))):
            found |= {name: name.partition("/")[2] for name in names}
        elif _if_masks(root, names):
            found |= {name: name for name in names}
        else:
            images += names
    stems = defaultdict(list)
    for name in images:
        stems[name.rpartition(".")[0]].append(name)
    found |= {name: name for name in _masks_beside(root, stems)}
    return found, set(_doubtful(root, [name for name in images if name not in found], stems))


@lru_cache(maxsize=4096)
def _mask_folder(folder: str) -> str:
    """The path down to the first folder that is named like one of masks, or ""."""
    parts = folder.split("/")
    return next(("/".join(parts[: end + 1]) for end, part in enumerate(parts) if holds_masks(part)), "")


def _masks_beside(root: Path, stems: Mapping[str, list[str]]) -> list[str]:
    """Such as `a_mask.png`, or an `a.png` beside `a.jpg`."""
    marked = set(filter(MASK_MARK.search, stems))
    unmarked = stems.keys() | {IMAGE_MARK.sub("", stem) for stem in stems} if marked else set()
    if not any(MASK_MARK.sub("", stem) in unmarked for stem in marked):
        marked = {stem for stem in marked if stem.lower().endswith("mask")}
    masks = _if_masks(root, [name for stem in sorted(marked) for name in stems[stem]])
    pairs = [alike for alike in stems.values() if len(alike) > 1]
    if any(_have_one_size(root, alike) for alike in spread(pairs, _PROBED)):
        kinds = (
            [name for alike in pairs for name in alike if name.lower().endswith(end)] for end in _LOSSLESS
        )
        masks += next(filter(None, (_if_masks(root, twins) for twins in kinds)), [])
    return masks


def _doubtful(root: Path, images: Sequence[str], stems: Mapping[str, list[str]]) -> Iterator[str]:
    """Masks that are named after images: with an unknown ending, as `a_unet.png`, or in an unknown folder."""
    series: dict[str, dict[str, str]] = defaultdict(dict)  # each file's image, or ""
    tops = defaultdict(list)
    for name in images:
        stem = name.rpartition(".")[0]
        owner, _, ending = stem.replace("-", "_").rpartition("_")
        if ending.isalpha() and stem[: len(owner)] in stems:
            series[ending][name] = stems[stem[: len(owner)]][0]
        tops[name.partition("/")[0] + "/" if "/" in name else ""].append(name)
    for top, names in tops.items():
        if top and all(name.lower().endswith(".png") for name in names) and _if_masks(root, names):
            others = {splitext(basename(name))[0]: name for name in images if not name.startswith(top)}
            series[top] = {name: others.get(splitext(basename(name))[0], "") for name in names}
    for owners in (owners for owners in series.values() if all(owners.values())):
        masks = _if_masks(root, sorted(owners))
        yield from [] if _if_masks(root, [owners[name] for name in masks]) else masks


def _have_one_size(root: Path, names: list[str]) -> bool:
    with contextlib.suppress(ValueError, OSError):  # The check names the file.
        return len({photo_size(root / name) for name in names if not name.lower().endswith(".mat")}) == 1
    return True


def _if_masks(root: Path, names: list[str], share: float = 0.5) -> list[str]:
    """All the names, if more than that share of a sample of them look like masks."""
    sample = spread(names, _PROBED)
    return names if sum(looks_like_mask(root / name) for name in sample) > share * len(sample) else []
