"""PASCAL VOC's XML files, and `data=voc`: its layout, with SBD's lists and masks or CVAT's label map."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from posixpath import splitext
from xml.etree.ElementTree import Element

from wsseg.config.data import VocData
from wsseg.data.classes import ClassList, negative_keys
from wsseg.data.dataset import PhotoSet, name_unlisted
from wsseg.data.faults import parsing, some_of
from wsseg.data.files import (
    Bundle,
    existing_folder,
    first_found,
    parse_xml,
    read_file,
    read_lines,
    texts,
    walk,
)
from wsseg.data.formats.annotation import Annotation
from wsseg.data.images import IMAGE_SUFFIXES
from wsseg.data.masks import IGNORED, classes_in
from wsseg.data.masks.files import MaskFile, read_sbd, with_white
from wsseg.data.masks.legends import LABEL_MAP, read_label_map
from wsseg.data.records import Box, FileRecord, Split

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
# Where the images lie, from data.root. The last three are SBD's.
_IMAGE_FOLDERS = [f"{top}JPEGImages" for top in ("", "VOC2012/", "VOCdevkit/VOC2012/", "*/", "VOCdevkit/*/")]
_IMAGE_FOLDERS += ["img", "dataset/img", "benchmark_RELEASE/dataset/img"]
_LIST_FOLDERS = ("ImageSets/Segmentation", "ImageSets/SegmentationAug", "ImageSets/Main", "")
# In a list's line: an image's path beside its mask's, or an id with numbers, as in ImageSets/Main.
_IMAGE_IN_LINE = re.compile(r".*JPEGImages/(.+?\.\w+)(?:[\s,;].*)?|(\S+)(?:\s+-?\d+)+", re.IGNORECASE)


def read_voc_xml(document: Element, path: Path, classes: ClassList) -> Annotation:
    annotation = Annotation(path)
    for value, item in _objects(document, path, classes):
        with parsing(f"{path}: a <bndbox> needs numbers with xmin <= xmax and ymin <= ymax"):
            edges = [item.findtext(f"bndbox/{edge}", "") for edge in ("xmin", "ymin", "xmax", "ymax")]
            x0, y0, x1, y1 = map(float, edges)
            degrees = item.findtext("attributes/attribute[name='rotation']/value")  # CVAT's
            is_hard = item.findtext("difficult", "").strip().lower() in ("1", "true")
            # VOC counts pixels from 1 and includes both ends. A turned box may start outside the image.
            start = (x0 - 1, y0 - 1) if float(degrees or 0) else (max(x0 - 1, 0), max(y0 - 1, 0))
            annotation.add_box(value, (*start, x1, y1), degrees, is_hard=is_hard)
    return annotation


def _objects(document: Element, path: Path, classes: ClassList) -> list[tuple[int, Element]]:
    """Each object's mask value and element, the "difficult" ones included."""
    with parsing(path):
        if document.tag != "annotation":
            raise ValueError(f"it starts with <{document.tag}>, and a VOC annotation with <annotation>")
        items = document.findall("object")  # Not `iter`: a person's hands and head are not objects.
        if not all(item.findtext("name", "").strip() for item in items):
            raise ValueError("it has an <object> with no <name>")
        objects = [(classes.mask_value(item.findtext("name", "")), item) for item in items]
    return [(value, item) for value, item in objects if 0 < value < IGNORED]


def open_voc(settings: VocData) -> PhotoSet:
    reader = _VocReader(_image_folder(existing_folder(settings.root, "JPEGImages and ImageSets")), settings)
    lists = {"train": str(settings.train_list), "val": str(settings.val_list)}
    read = [f"{name.removesuffix('.txt')}.txt" for name in lists.values()]
    read += ["ImageSets/", "classes.txt", LABEL_MAP]
    origin = {"Data": str(reader.root), "Tags": "the objects in Annotations/" if reader.xmls else "the masks"}
    return PhotoSet(
        reader.classes.names,
        lambda split: reader.read(split, lists.get(split, split)),
        origin=origin | {"Splits": f"the lists {lists['train']} and {lists['val']}"},
        name_unread=partial(name_unlisted, reader.root, read, "data.train_list or data.val_list"),
    )


def _image_folder(root: Path) -> Path:
    found = first_found(sorted(root.glob(pattern)) for pattern in _IMAGE_FOLDERS)
    if not found:
        raise FileNotFoundError(f"{root} has no JPEGImages folder. For tagged images, use data=folder.")
    if len(found) > 1:
        years = some_of([str(path.parent) for path in found])
        raise ValueError(f"{root} holds several VOC sets. Give one as data.root: {years}.")
    return found[0]


class _VocReader:
    def __init__(self, image_folder: Path, settings: VocData) -> None:
        self.root, self.image_folder = image_folder.parent, image_folder
        self.images = _by_id([image_folder], IMAGE_SUFFIXES)
        self.xmls = _by_id([self.root / "Annotations"], [".xml"])
        self.instances = _by_id([self.root / "inst"], [".mat"])
        mask_folders = texts(settings.mask_folders) + (["cls"] if image_folder.name == "img" else [])
        self.masks = _by_id([self.root / name for name in mask_folders], [".png", ".mat"])

        top, negatives, listed = Bundle.top_of(self.root), negative_keys(settings.negative_tags), None
        for name in top.named("classes.txt"):
            listed = ClassList(read_lines(self.root / name), str(self.root / name), negatives)
        self.legend = read_label_map(top, listed, negatives)
        usual = ClassList(VOC_CLASSES, "VOC's 20 classes (list your own in classes.txt)", negatives)
        self.classes = self.legend.classes if self.legend else listed or usual

    def read(self, split_name: str, list_name: str) -> Split:
        path, split, records = self._find_list(list_name), Split(), {}
        for number, line in enumerate(read_lines(path), 1):
            if (image_id := self._id_in(line.strip().replace("\\", "/"))) and image_id not in records:
                with split.collecting():
                    if image_id not in self.images:
                        raise ValueError(f"{path}, line {number}: there is no image {image_id!r}.")
                    records[image_id] = self._record(image_id)
        files = {image_id: file for image_id, record in records.items() if (file := record.mask_file)}
        masks = with_white(files, {image_id: records[image_id].tags for image_id in files})
        split.records = [replace(record, mask=masks.get(image_id)) for image_id, record in records.items()]
        without_xml = sorted(records.keys() - self.xmls.keys()) if split_name == "train" else []
        split.warn("Training images with no XML take their tags from masks: {}.", without_xml)
        return split

    def _find_list(self, name: str) -> Path:
        file_name = name if name.lower().endswith(".txt") else f"{name}.txt"
        places = [self.root / folder / file_name for folder in _LIST_FOLDERS]
        for path in filter(Path.is_file, [*places, Path(name).expanduser()] if name == file_name else places):
            return path
        known = sorted({path.stem for path in self.root.glob("ImageSets/Segmentation*/*.txt")})
        hint = f" It has: {some_of(known, 10)}." if known else ""
        raise FileNotFoundError(f"{self.root / _LIST_FOLDERS[0]} has no list {file_name}.{hint}")

    def _id_in(self, line: str) -> str:
        if line not in self.images and (match := _IMAGE_IN_LINE.fullmatch(line)):
            line = match[1] or match[2]
        has_extension = line not in self.images and line.lower().endswith(IMAGE_SUFFIXES)
        return splitext(line)[0] if has_extension else line

    def _record(self, image_id: str) -> FileRecord:
        path, xml, count = self.images[image_id], self.xmls.get(image_id), len(self.classes.names)
        mask = MaskFile(self.masks[image_id], count, legend=self.legend) if image_id in self.masks else None
        if not (xml or mask):
            raise FileNotFoundError(f"{self.root / 'Annotations' / image_id}.xml is missing: it has no tags.")
        tags = {value - 1 for value, _ in _objects(_load(xml), xml, self.classes)} if xml else set()
        if mask and (self.legend or not xml):  # CVAT's XML lists boxes, but no polygons.
            tags.update(classes_in(mask.where_white_is(1 if count == 1 else None).draw()))
        objects = xml or self.instances.get(image_id)
        boxes = partial(_read_boxes, objects, self.classes) if objects else None
        name = path.as_posix().removeprefix(f"{self.image_folder.as_posix()}/")
        return FileRecord(name, tuple(sorted(tags)), path, mask, boxes)


def _by_id(folders: Sequence[Path], suffixes: Sequence[str]) -> dict[str, Path]:
    """The first folder wins, so SBD's masks never replace VOC's own; and `x.jpg` wins over `x.png`."""
    return {
        splitext(name)[0]: folder / name
        for folder in filter(Path.is_dir, reversed(folders))
        for name in sorted(walk(folder, suffixes), key=lambda name: name.endswith(".jpg"))
    }


def _load(path: Path) -> Element:
    return parse_xml(read_file(path, "an XML file"), path)


def _read_boxes(path: Path, classes: ClassList) -> list[Box]:
    """From an XML file, or from SBD's mask of objects."""
    if path.suffix.lower() != ".mat":
        return list(read_voc_xml(_load(path), path, classes).boxes())
    from scipy.ndimage import find_objects

    objects, values = read_sbd(path)
    if not all(0 < value <= len(classes.names) for value in values):
        raise ValueError(f"{path} has a category outside 1 to {len(classes.names)}.")
    extents = zip(values, find_objects(objects), strict=False)
    return [Box(value - 1, at[1].start, at[0].start, at[1].stop, at[0].stop) for value, at in extents if at]
