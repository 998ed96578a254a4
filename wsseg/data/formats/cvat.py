"""CVAT's own XML. Its "Segmentation mask" is read as mask files with a label map."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from wsseg.data.classes import ClassList
from wsseg.data.faults import Faults, parsing
from wsseg.data.formats.annotation import Annotation, ellipse, rotated
from wsseg.data.limits import require_pixels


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
            for shape in image:
                if shape.tag != "tag":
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
