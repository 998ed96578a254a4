"""`data=voc`: PASCAL VOC's own layout, with SBD's lists and masks or CVAT's label map, or SBD's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from posixpath import splitext
from xml.etree.ElementTree import Element

from wsseg.config.data import VocData
from wsseg.data.classes import ClassList, negative_keys
from wsseg.data.dataset import PhotoSet
from wsseg.data.faults import parsing, some_of
from wsseg.data.files import Bundle, child, existing_folder, parse_xml, read_lines, texts, walk
from wsseg.data.formats.annotation import Annotation, rectangle, rotated
from wsseg.data.formats.cvat import LABEL_MAP, read_label_map
from wsseg.data.formats.listing import name_unlisted
from wsseg.data.images import IMAGE_SUFFIXES
from wsseg.data.limits import MAX_XML_BYTES, require_size
from wsseg.data.mask_files import MaskFile, with_white
from wsseg.data.masks import classes_in, read_sbd
from wsseg.data.records import Box, FileRecord, Split

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
_LIST_FOLDERS = ("ImageSets/Segmentation", "ImageSets/SegmentationAug", "ImageSets/Main")
_IMAGE_IN_LINE = re.compile(r"JPEGImages/(.+?\.\w+)(?:[\s,;]|$)", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d*\.?\d+([eE][-+]?\d+)?")
# As in ImageSets/Main's lists for one class. The tags still come from the XML.
_ID_WITH_NUMBERS = re.compile(r"(\S+)(?:\s+-?\d+)+")


@dataclass(frozen=True, kw_only=True)
class VocRecord(FileRecord):
    """Its boxes are read when they are asked for: from its XML, or from SBD's mask of objects."""

    objects_path: Path | None
    class_list: ClassList

    def read_boxes(self) -> list[Box] | None:
        if (path := self.objects_path) is None:
            return None
        if path.suffix.lower() == ".mat":
            return _sbd_boxes(path, self.class_list)
        return read_voc_xml(_load(path), path, self.class_list).boxes


def open_voc(settings: VocData) -> PhotoSet:
    folder = _year_folder(existing_folder(settings.root, "JPEGImages and ImageSets"))
    reader = _VocReader(folder, texts(settings.mask_folders), negative_keys(settings.negative_tags))
    lists = {"train": str(settings.train_list), "val": str(settings.val_list)}
    read = [
        "ImageSets/",
        "classes.txt",
        LABEL_MAP,
        *(f"{name.removesuffix('.txt')}.txt" for name in lists.values()),
    ]
    return PhotoSet(
        reader.classes.names,
        lambda split: reader.read(split, lists.get(split, split)),
        origin={
            "Data": str(folder),
            "Tags": "the objects in Annotations/" if (folder / "Annotations").is_dir() else "the masks",
            "Splits": f"the lists {lists['train']} and {lists['val']}",
        },
        name_unread=partial(name_unlisted, folder, read, "data.train_list or data.val_list"),
    )


def is_sbd(folder: Path) -> bool:
    return (folder / "img").is_dir() and any(folder.glob("cls/*.mat"))


def find_sbd(root: Path) -> Path | None:
    """SBD's own `dataset` folder, from itself or from up to two folders above."""
    return next(filter(is_sbd, (root, root / "dataset", root / "benchmark_RELEASE/dataset")), None)


def _year_folder(root: Path) -> Path:
    """The folder with JPEGImages in it, from that folder, from VOCdevkit or from the one above."""
    for pattern in ("", "VOC2012/", "VOCdevkit/VOC2012/", "*/", "VOCdevkit/*/"):
        found = sorted(path.parent for path in root.glob(f"{pattern}JPEGImages"))
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"{root} holds several VOC sets. Give one as data.root: {some_of(list(map(str, found)))}."
            )
    if sbd := find_sbd(root):
        return sbd
    raise FileNotFoundError(
        f"{root} has no JPEGImages folder, so it is not in VOC's layout. For tagged images, use data=folder."
    )


class _VocReader:
    def __init__(self, folder: Path, mask_folders: Sequence[str], negatives: frozenset[str]) -> None:
        self.folder = folder
        self.image_folder = folder / ("img" if is_sbd(folder) else "JPEGImages")
        self.mask_folders = [folder / str(name) for name in [*mask_folders, *["cls"] * is_sbd(folder)]]
        class_file, label_map = child(folder, "classes.txt"), child(folder, LABEL_MAP)
        listed = ClassList.from_file(class_file, negatives) if class_file else None
        self.legend = (
            read_label_map(Bundle(folder, ()), label_map.name, listed, negatives) if label_map else None
        )
        usual = ClassList(VOC_CLASSES, "VOC's 20 classes (list your own in classes.txt)", negatives)
        self.classes = self.legend.classes if self.legend else listed or usual

    @cached_property
    def images(self) -> dict[str, str]:
        return _by_id(self.image_folder, IMAGE_SUFFIXES)

    @cached_property
    def objects(self) -> dict[str, str]:
        return _by_id(self.folder / "inst", [".mat"])

    @cached_property
    def annotations(self) -> dict[str, str]:
        return _by_id(self.folder / "Annotations", [".xml"])

    @cached_property
    def masks(self) -> dict[str, Path]:
        """The first folder that has an image's mask wins, so SBD's never replace VOC's own."""
        return {
            image_id: folder / name
            for folder in reversed(self.mask_folders)
            for image_id, name in _by_id(folder, [".png", ".mat"]).items()
        }

    def read(self, split_name: str, list_name: str) -> Split:
        list_path, split, records = self._find_list(list_name), Split(), {}
        for image_id, line in self._read_ids(list_path).items():
            with split.collecting():
                if image_id not in self.images:
                    raise ValueError(
                        f"{list_path}, line {line}: {self.image_folder.name} has no image {image_id!r}."
                    )
                records[image_id] = self._record(image_id)
        files = {image_id: file for image_id, record in records.items() if (file := record.mask_file)}
        masks = with_white(files, {image_id: records[image_id].tags for image_id in files})
        split.records = [replace(record, mask=masks.get(image_id)) for image_id, record in records.items()]
        if split_name == "train":
            without_xml = [image_id for image_id in records if image_id not in self.annotations]
            split.warn("Training images with no XML take their tags from masks: {}.", without_xml)
        return split

    def _find_list(self, name: str) -> Path:
        file_name = name if name.lower().endswith(".txt") else f"{name}.txt"
        places = [self.folder / folder / file_name for folder in (*_LIST_FOLDERS, "")]
        if name == file_name:
            places.append(Path(name).expanduser())
        for path in places:
            if path.is_file():
                return path
        known = sorted(
            {path.stem for folder in _LIST_FOLDERS[:2] for path in (self.folder / folder).glob("*.txt")}
        )
        hint = f" It has: {some_of(known, 10)}." if known else ""
        raise FileNotFoundError(f"{self.folder / _LIST_FOLDERS[0]} has no list {file_name}.{hint}")

    def _read_ids(self, list_path: Path) -> dict[str, int]:
        """Each id with its first line. A line holds an id, a file name, or an image's and a mask's path."""
        ids: dict[str, int] = {}
        for number, line in enumerate(read_lines(list_path), 1):
            entry = line.strip().replace("\\", "/")
            match = _IMAGE_IN_LINE.search(entry) or _ID_WITH_NUMBERS.fullmatch(entry)
            if match and entry not in self.images:
                entry = match[1]
            stem, suffix = splitext(entry)
            if entry not in self.images and suffix.lower() in IMAGE_SUFFIXES:
                entry = stem
            if entry:
                ids.setdefault(entry, number)
        return ids

    def _record(self, image_id: str) -> VocRecord:
        name, count, tags = self.images[image_id], len(self.classes.names), set[int]()
        mask = MaskFile(self.masks[image_id], count, legend=self.legend) if image_id in self.masks else None
        objects = self.folder / "inst" / self.objects[image_id] if image_id in self.objects else None
        if image_id in self.annotations:
            objects = self.folder.joinpath("Annotations", self.annotations[image_id])
            document = _load(objects)
            with parsing(objects):
                tags = {value - 1 for value, _ in _objects(document, self.classes)}
        elif mask is None:
            raise FileNotFoundError(
                f"{self.folder / 'Annotations' / image_id}.xml is missing: {name} has no tags."
            )
        if mask and (
            image_id not in self.annotations or self.legend
        ):  # CVAT's XML lists boxes, but no polygons.
            tags.update(classes_in(mask.where_white_is(1 if count == 1 else None).draw()))
        path = self.image_folder / name
        return VocRecord(name, tuple(sorted(tags)), path, mask, objects_path=objects, class_list=self.classes)


def _sbd_boxes(path: Path, classes: ClassList) -> list[Box]:
    from scipy.ndimage import find_objects

    objects, values = read_sbd(path)
    if not all(0 < value <= len(classes.names) for value in values):
        raise ValueError(f"{path} has a category outside 1 to {len(classes.names)}.")
    return [
        Box(value - 1, extent[1].start, extent[0].start, extent[1].stop, extent[0].stop)
        for value, extent in zip(values, find_objects(objects), strict=False)
        if extent
    ]


def _by_id(folder: Path, suffixes: Sequence[str]) -> dict[str, str]:
    names = walk(folder, suffixes) if folder.is_dir() else []
    # Later names win, so `x.jpg` is the image even if an `x.png` lies beside it.
    return {splitext(name)[0]: name for name in sorted(names, key=lambda name: name.endswith(".jpg"))}


def read_voc_xml(document: Element, path: Path, classes: ClassList) -> Annotation:
    annotation = Annotation(path)
    with parsing(path):
        for value, item in _objects(document, classes):
            edges = [item.findtext(f"bndbox/{edge}", "") for edge in ("xmin", "ymin", "xmax", "ymax")]
            numbers = [float(edge) for edge in edges if _NUMBER.fullmatch(edge.strip())]
            if len(numbers) < 4 or numbers[0] > numbers[2] or numbers[1] > numbers[3]:
                raise ValueError(f"a <bndbox> needs numbers with xmin <= xmax and ymin <= ymax, not {edges}")
            # VOC counts pixels from 1 and includes both ends. The rotation is CVAT's.
            corners = rectangle(max(numbers[0] - 1, 0), max(numbers[1] - 1, 0), *numbers[2:])
            corners = rotated(corners, item.findtext("attributes/attribute[name='rotation']/value"))
            annotation.add_box(
                value, corners, item.findtext("difficult", "").strip().lower() in ("1", "true")
            )
    return annotation


def _load(path: Path) -> Element:
    require_size(path, MAX_XML_BYTES, "an XML file")
    return parse_xml(path.read_bytes(), path)


def _objects(document: Element, classes: ClassList) -> list[tuple[int, Element]]:
    """Each object's mask value and element, the "difficult" ones included."""
    if document.tag != "annotation":
        raise ValueError(f"it starts with <{document.tag}>, and a VOC annotation with <annotation>")
    items = document.findall("object")  # Not `iter`: a person's hands and head are not objects.
    if not all(item.findtext("name", "").strip() for item in items):
        raise ValueError("it has an <object> with no <name>")
    values = [classes.mask_value(item.findtext("name", "")) for item in items]
    return [
        (value, item) for value, item in zip(values, items, strict=True) if 0 < value <= len(classes.names)
    ]
