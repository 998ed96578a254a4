"""CVAT's exports: its own XML, and "Segmentation mask", whose labelmap.txt names the masks' colours."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from wsseg.data.classes import ClassList, is_object_name
from wsseg.data.faults import Faults, parsing
from wsseg.data.files import Bundle
from wsseg.data.formats.annotation import Annotation, ellipse, rotated
from wsseg.data.limits import require_pixels
from wsseg.data.masks import MASK_SUFFIXES, PALETTE
from wsseg.data.masks.files import Legend

LABEL_MAP = "labelmap.txt"
# name:red,green,blue:parts:actions, where the colour may be left out
_LABEL = re.compile(
    r"(.+?)\s*:\s*(?:(\d{1,3})\s*,\s*(\d{1,3})\s*,\s*(\d{1,3})(?::[^:]*:[^:]*|:?)|:[^:]*:[^:]*)"
)
_UNQUOTABLE = re.compile("^#|:")
_CLASS_MASK = re.compile(r"(?:.*/)?SegmentationClass/(.+)")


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


def read_cvat_xml(document: Element, path: Path, classes: ClassList, faults: Faults) -> dict[str, Annotation]:
    """The export "CVAT for images", by the images' names as it writes them."""
    if document.find("track") is not None:
        raise ValueError(f'{path} is CVAT\'s export for video. Export the task as "CVAT for images".')
    annotations = {}
    for image in document.findall("image"):
        name = image.get("name", "")
        with faults.collecting(), parsing(f"{path}, image {name!r}"):
            size = int(image.attrib["height"]), int(image.attrib["width"])
            annotations[name] = annotation = Annotation(Path(f"{path}: {name}"), size)
            for shape in (shape for shape in image if shape.tag != "tag"):
                _add(annotation, classes.mask_value(shape.attrib["label"]), shape, *size)
    return annotations


def _add(annotation: Annotation, value: int, shape: Element, height: int, width: int) -> None:
    def numbers(*names: str) -> list[float]:
        return [float(number) for name in names for number in re.split("[,;]", shape.attrib[name])]

    if shape.tag == "box":
        annotation.add_box(value, numbers("xtl", "ytl", "xbr", "ybr"), shape.get("rotation"))
    elif shape.tag == "ellipse":
        outline = ellipse(*numbers("cx", "cy", "rx", "ry"))
        annotation.add_polygon(value, rotated(outline, shape.get("rotation")))
    elif shape.tag == "polygon":
        annotation.add_polygon(value, numbers("points"))
    elif shape.tag in ("points", "polyline"):  # A line has no area, so its corners serve as clicks.
        annotation.add_points(value, numbers("points"))
    elif shape.tag == "mask":  # Its runs go along the rows of its box, and start outside it.
        require_pixels(width, height, "the image")
        left, top, across, down, *runs = map(int, numbers("left", "top", "width", "height", "rle"))
        margins = [(top, height - top - down), (left, width - left - across)]
        if sum(runs) != across * down or np.min(margins) < 0:
            raise ValueError("a mask's runs do not fit its box, or its box the image")
        patch = (np.arange(len(runs)) % 2 > 0).repeat(runs).reshape(down, across)
        annotation.add_region(value, np.pad(patch, margins))
    else:
        raise ValueError(f"a <{shape.tag}> cannot be read. Draw polygons, masks, ellipses, boxes or points")
