"""A labelling tool's export, as a folder, a file or a zip archive: whose it is, and its annotations."""

import contextlib
import json
import re
from pathlib import Path
from posixpath import splitext

from wsseg.data.classes import ClassList
from wsseg.data.faults import Faults, parsing
from wsseg.data.files import Bundle, first_found, parse_json, parse_xml
from wsseg.data.formats.annotation import DOCUMENTS, Annotation, Shape
from wsseg.data.formats.coco import CocoFile
from wsseg.data.formats.coordinates import headings_for, read_coordinates
from wsseg.data.formats.cvat import read_cvat_xml
from wsseg.data.formats.label_studio import is_label_studio, read_label_studio
from wsseg.data.formats.labelme import read_labelme
from wsseg.data.formats.qupath import features_in, read_geojson
from wsseg.data.formats.voc import read_voc_xml
from wsseg.data.formats.yolo import find_yolo_names, label_files, read_yolo_file
from wsseg.data.masks import IGNORED, MASK_SUFFIXES, PALETTE
from wsseg.data.masks.files import MaskFile
from wsseg.data.masks.legends import LABEL_MAP, Legend, class_masks, read_label_map
from wsseg.data.tables import Sheet, open_sheet, sheet_of

_PREDICTIONS = "predictions.json"
_CLASS_LISTS = (".yaml", ".yml", ".names", "classes.txt", LABEL_MAP)  # Each stands for its export.
_LABELS_FOLDER = re.compile(r"(?:^|/)labels/", re.IGNORECASE)
_LABEL_STUDIO_BRUSH = re.compile(r"(.*/)?task-\d+-annotation-\d+-")

Annotations = dict[str, Annotation]


def read_export(path: Path, kind: str, classes: ClassList, faults: Faults) -> Annotations:
    """By the images' names as the export writes them. `kind` is "masks", "boxes" or "points"."""
    if path.is_file() and path.name.lower().endswith(_CLASS_LISTS):
        path = path.parent
    if path.is_file() and not path.name.lower().endswith((".zip", *DOCUMENTS, *MASK_SUFFIXES)):
        return _table(open_sheet(path, headings_for(kind)), kind, classes, faults)
    is_one_file = path.is_file() and path.suffix.lower() != ".zip"
    with contextlib.closing(Bundle(path.parent, [path.name]) if is_one_file else Bundle(path)) as bundle:
        # The file that names the classes may lie beside the folder that was given.
        is_inner = path.name in ("masks", "SegmentationClass", "labels") and path.is_dir()
        holders = [bundle, Bundle.top_of(path.parent)] if is_inner else [bundle]
        if (
            kind == "masks"
            and bundle.ending(*MASK_SUFFIXES)
            and (named := _named_masks(holders, classes, faults))
        ):
            return named
        before = len(faults.errors)
        annotations = _yolo(holders, classes, faults) or _documents(bundle, kind, classes, faults)
        if annotations or len(faults.errors) > before:
            return annotations
        if any(map(_LABEL_STUDIO_BRUSH.match, bundle.names)):
            raise ValueError(
                f"{path} is Label Studio's export of brush labels, whose files do not name their images. "
                "Export the project as JSON, and give that file."
            )
        others = [name for name in bundle.names if not name.lower().endswith((*MASK_SUFFIXES, *DOCUMENTS))]
        faults.warn(f"data.train_{kind}: files that are not labels are left out: {{}}.", others)
        return _mask_files(bundle, class_masks(bundle), classes, None)


def _named_masks(holders: list[Bundle], classes: ClassList, faults: Faults) -> Annotations | None:
    """The mask files of the first of `holders`, if a predictions.json or a label map names their values."""
    bundle = holders[0]
    for holder in holders:
        if _PREDICTIONS in holder.names and (holder is bundle or bundle.root.name == "masks"):
            faults.warnings.append(f"{bundle.root} holds a model's predictions, unless you corrected them.")
            with parsing(f"{holder.root / _PREDICTIONS} lists no classes, so its masks cannot be read"):
                listed = json.loads(holder.read(_PREDICTIONS, "a JSON file"))["classes"]
                values = dict(enumerate(["background", *map(str, listed)]))
                colours: dict = {PALETTE[value]: name for value, name in values.items()}
            folder = "masks/" if holder is bundle else ""
            names = {one.removeprefix(folder): one for one in bundle.ending(".png") if one.startswith(folder)}
            return _mask_files(bundle, names, classes, Legend(_PREDICTIONS, classes, values, colours))
        if legend := read_label_map(holder, classes):
            return _mask_files(bundle, class_masks(bundle), classes, legend)
    return None


def _mask_files(bundle: Bundle, names: dict, classes: ClassList, legend: Legend | None) -> Annotations:
    annotations = {}
    for written, name in names.items():
        content = bundle.read(name) if bundle.archive else None
        mask = MaskFile(bundle.root / name, len(classes.names), legend=legend, content=content)
        annotations[written] = Annotation(mask.path, shapes=[Shape(IGNORED, None, is_region=True)], mask=mask)
    return annotations


def _yolo(holders: list[Bundle], classes: ClassList, faults: Faults) -> Annotations:
    bundle, annotations = holders[0], Annotations()
    files = list(filter(_LABELS_FOLDER.search, label_files(bundle))) or label_files(bundle)
    holders = holders if bundle.root.name == "labels" else [bundle]
    names = first_found(map(find_yolo_names, holders))
    if names:
        for file in files:
            with faults.collecting():
                stem = splitext(_LABELS_FOLDER.sub("/", file, count=1).lstrip("/"))[0]
                annotations[stem] = read_yolo_file(bundle, file, names, classes)
    elif files and files == bundle.names:
        raise ValueError(f"{bundle.root} holds YOLO labels, but no data.yaml or classes.txt names them.")
    return annotations


def _documents(bundle: Bundle, kind: str, classes: ClassList, faults: Faults) -> Annotations:
    annotations: Annotations = {}
    for name in bundle.ending(*DOCUMENTS):
        with faults.collecting():
            if (more := _document(bundle, name, kind, classes, faults)) is None:
                text = f"{bundle.root / name} is not from COCO, CVAT, Label Studio, LabelMe, QuPath or VOC."
                (faults.warnings if bundle.names[1:] else faults.errors).append(text)
            for image, annotation in (more or {}).items():
                if image not in annotations or not annotations[image].kinds():
                    annotations[image] = annotation
                elif annotation.kinds():
                    raise ValueError(f"{bundle.root / name} labels {image}, as another file does.")
    return annotations


def _document(bundle: Bundle, name: str, kind: str, classes: ClassList, faults: Faults) -> Annotations | None:
    path, stem = bundle.root / name, splitext(name)[0]
    if name.lower().endswith(".xml"):
        element = parse_xml(bundle.read(name, "an XML file"), path)
        if element.tag == "annotation":
            return {stem: read_voc_xml(element, path, classes)}
        return read_cvat_xml(element, path, classes, faults) if element.tag == "annotations" else None
    content = bundle.read(name, "a JSON file")
    if b'"categories"' in content and b'"images"' in content and b'"shapes"' not in content:
        return CocoFile(path, content).annotations(classes, faults)
    document = parse_json(content, path)
    if isinstance(document, dict) and "shapes" in document:
        return {stem: read_labelme(document, path, classes)}
    if (features := features_in(document)) is not None:
        return {stem: read_geojson(features, path, classes, faults)}
    return _table(sheet_of(document, path), kind, classes, faults) if isinstance(document, list) else None


def _table(sheet: Sheet, kind: str, classes: ClassList, faults: Faults) -> Annotations:
    if is_label_studio(sheet):
        return read_label_studio(sheet, classes, faults)
    return read_coordinates(sheet, kind, classes, faults)
