"""A set as a tagged folder. The training images' masks lie apart, where no run finds them unasked."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks.suite.prepare.catalogue import PublicSet
from benchmarks.suite.prepare.samples import Mask, Sample, Split, lot, read_indices
from wsseg.workers import map_ahead

LABELS = "train-labels"

_JPEG_QUALITY = 80
_LEAST_FEW, _FEW_PER_CLASS = 10, 2
_CLICKS_PER_CLASS = 3
_CLICK_MARGIN = 8  # pixels from the edge, or half as far as the deepest pixel if that is less
_LEAST_BOX_AREA = 16


class _Entry(NamedTuple):
    image: str  # as the tables name it
    mask: Path
    split: Split
    tags: list[int]  # mask values


def write_set(public: PublicSet, files: Path, folder: Path, labels: Path) -> tuple[int, int]:
    """From the repository's `files`. Returns the numbers of training and of val images."""
    for path in (folder / "images", folder / "masks/images", labels / "masks/images"):
        path.mkdir(parents=True)

    def save(sample: Sample) -> _Entry:
        image = f"images/{sample.name}{public.suffix}"
        mask = (folder if sample.split == "val" else labels) / "masks/images" / f"{sample.name}.png"
        options = {"quality": _JPEG_QUALITY, "optimize": True} if public.suffix == ".jpg" else {}
        sample.image.save(folder / image, **options)  # type: ignore[arg-type]
        Image.fromarray(sample.mask).save(mask, optimize=True)
        shares = np.bincount(sample.mask.ravel(), minlength=256) / sample.mask.size
        tags = [value for value in range(1, len(public.classes) + 1) if shares[value] > public.tag_above]
        return _Entry(image, mask, sample.split, tags)

    entries, names = list(map_ahead(save, public.read(files))), ("background", *public.classes)
    rows = ((one.image, ";".join(names[tag] for tag in one.tags), one.split) for one in entries)
    _write_table(folder / "tags.csv", [("image", "tags", "split"), *rows])
    _write_table(folder / "classes.txt", zip(public.classes))
    train = [entry for entry in entries if entry.split == "train"]
    if public.has_few:
        _write_few(_choose_few(train, len(public.classes)), names, labels)
    return len(train), len(entries) - len(train)


def _choose_few(train: Sequence[_Entry], num_classes: int) -> list[_Entry]:
    """In a fixed random order, the next image that shows the class which has been seen least."""
    waiting = sorted(train, key=lambda entry: (lot(f"draw{Path(entry.image).stem}"), entry.image))
    few, seen = [], Counter[int]()
    for _ in range(max(_LEAST_FEW, _FEW_PER_CLASS * num_classes)):
        wanted = min(range(1, num_classes + 1), key=seen.__getitem__)
        few.append(next(entry for entry in waiting if wanted in entry.tags))
        waiting.remove(few[-1])
        seen.update(few[-1].tags)
    return sorted(few)


def _write_few(few: Sequence[_Entry], names: Sequence[str], labels: Path) -> None:
    generator, clicks, boxes = np.random.default_rng(0), [], []
    for entry in few:
        mask = read_indices(entry.mask)
        for value in (0, *entry.tags):
            clicks += [(entry.image, names[value], *point) for point in _clicks(mask, value, generator)]
        for value in entry.tags:
            boxes += [(entry.image, names[value], *corners) for corners in _boxes(mask, value)]
    _write_table(labels / "few.txt", ([entry.image] for entry in few))
    _write_table(labels / "points.csv", [("image", "class", "x", "y"), *clicks])
    _write_table(labels / "boxes.csv", [("image", "class", "x0", "y0", "x1", "y1"), *boxes])


def _clicks(mask: Mask, value: int, generator: np.random.Generator) -> list[tuple[int, int]]:
    """As (x, y), well inside the class's regions."""
    if value not in mask:
        return []
    depth = ndimage.distance_transform_edt(np.pad(mask == value, 1))[1:-1, 1:-1]
    rows, columns = np.nonzero(depth >= min(_CLICK_MARGIN, depth.max() / 2))
    return [(columns[at], rows[at]) for at in generator.integers(len(rows), size=_CLICKS_PER_CLASS)]


def _boxes(mask: Mask, value: int) -> Iterator[tuple[int, int, int, int]]:
    regions, _ = ndimage.label(mask == value, structure=np.ones((3, 3)))
    for rows, columns in ndimage.find_objects(regions):
        if regions[rows, columns].size >= _LEAST_BOX_AREA:
            yield columns.start, rows.start, columns.stop, rows.stop


def _write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
