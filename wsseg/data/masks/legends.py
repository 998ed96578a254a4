"""Other tools' names for the values and colours of their masks, such as CVAT's labelmap.txt gives."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from wsseg.data.classes import ClassList, is_object_name
from wsseg.data.files import Bundle
from wsseg.data.masks import IGNORED, MASK_SUFFIXES, PALETTE, distinct_values

LABEL_MAP = "labelmap.txt"
# name:red,green,blue:parts:actions, where the colour may be left out
_LABEL = re.compile(
    r"(.+?)\s*:\s*(?:(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})(?::[^:]*:[^:]*|:?)|:[^:]*:[^:]*)"
)
_UNQUOTABLE = re.compile("^#|:")
_CLASS_MASK = re.compile(r"(?:.*/)?SegmentationClass/(.+)")


@dataclass(frozen=True)
class Legend:
    """Another tool's class name for each value, and for each colour, of its masks."""

    source: str
    classes: ClassList
    values: Mapping[int, str]
    colours: Mapping[tuple[int, ...], str]

    def apply(self, pixels: np.ndarray, palette: np.ndarray | None) -> np.ndarray:
        """(H, W) numbers or (H, W, 3) colours -> uint8 (H, W) in wsseg's numbering. Colours come first."""
        colours, numbers, places = distinct_levels(pixels, palette)
        if not colours and numbers in ([255], [0, 255]):  # White may be a class's colour.
            colours = [(number,) * 3 for number in numbers]
        names = [self.colours.get(colour) for colour in colours]
        if numbers and not (names and all(names)):
            by_number = {0: "background", IGNORED: "__ignore__", **self.values}
            names = [by_number.get(number) or self.colours.get((number,) * 3) for number in numbers]
        if None in names:
            raise ValueError(f"it holds {(numbers or colours)[names.index(None)]}, which {self.source} lacks")
        return np.array([self.classes.mask_value(str(name)) for name in names], np.uint8)[places]


def read_label_map(
    bundle: Bundle, classes: ClassList | None, negatives: frozenset[str] = frozenset()
) -> Legend | None:
    """What a labelmap.txt says of the masks' colours. With no `classes`, they are the file's own."""
    if not (file := next(iter(bundle.named(LABEL_MAP)), None)):
        return None
    path = bundle.root / file
    # The file cannot quote these characters, so `formats=[cvat]` replaces them.
    originals = {_UNQUOTABLE.sub("_", name): name for name in classes.names} if classes else {}
    values: dict[int, str] = {}
    colours: dict[tuple[int, ...], str] = {}
    for number, line in bundle.lines(file).items():
        match = _LABEL.fullmatch(line[:1000])
        if line.startswith("#") and not (match and match[2]):
            continue
        if match is None:
            raise ValueError(f"{path}, line {number} must be name:red,green,blue:: but is {line[:60]!r}.")
        colour = tuple(map(int, match.groups()[1:])) if match[2] else PALETTE[len(values) % 256]
        if colour in colours:
            raise ValueError(f"{path} gives {colours[colour]!r} and {match[1]!r} one colour. Change either.")
        values[len(values)] = colours[colour] = originals.get(match[1], match[1])
    if (0, 0, 0) not in colours and all(map(is_object_name, values.values())):
        values, colours[0, 0, 0] = dict(enumerate(["background", *values.values()])), "background"
    classes = classes or ClassList(filter(is_object_name, values.values()), str(path), negatives)
    return Legend(file, classes, values, colours)


def class_masks(bundle: Bundle) -> dict[str, str]:
    """The files in SegmentationClass/ by their names within it; if there is none, every image file."""
    names = bundle.ending(*MASK_SUFFIXES)
    within = {match[1]: name for name in names if (match := _CLASS_MASK.fullmatch(name))}
    return within or {name: name for name in names}


def distinct_levels(
    pixels: np.ndarray, palette: np.ndarray | None = None
) -> tuple[list[tuple[int, ...]], list[int], np.ndarray]:
    """A mask's distinct colours and numbers, where it has them, and each pixel's place among those.

    Greys have both. Colours are cut off once they are too many for a mask.
    """
    if pixels.ndim == 2:
        numbers = distinct_values(pixels)
        shown = [] if palette is None else palette[numbers].tolist()
        return list(map(tuple, shown)), numbers, np.searchsorted(numbers, pixels)
    packed = pixels[..., 0].astype(np.int32) << 16 | pixels[..., 1].astype(np.int32) << 8 | pixels[..., 2]
    codes = np.unique(packed)
    colours = [(code >> 16, code >> 8 & 255, code & 255) for code in codes[:257].tolist()]
    is_grey = all(red == green == blue for red, green, blue in colours)
    return list(colours), [colour[0] for colour in colours if is_grey], np.searchsorted(codes, packed)
