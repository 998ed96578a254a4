"""A labelling tool's export, as a folder, a file or a zip archive: whose it is, and its annotations."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from posixpath import splitext

from wsseg.data.classes import ClassList
from wsseg.data.faults import Faults
from wsseg.data.files import Bundle, parse_json, parse_xml
from wsseg.data.formats.annotation import Annotation
from wsseg.data.formats.coco import load_coco, read_coco_labels
from wsseg.data.formats.coordinates import read_coordinates, read_sheet
from wsseg.data.formats.cvat import LABEL_MAP, class_masks, read_cvat_xml, read_label_map
from wsseg.data.formats.labelme import read_labelme
from wsseg.data.formats.qupath import features_in, read_geojson
from wsseg.data.formats.voc import read_voc_xml
from wsseg.data.formats.yolo import read_yolo_labels
from wsseg.data.limits import MAX_JSON_BYTES, MAX_XML_BYTES
from wsseg.data.mask_files import Legend, MaskFile
from wsseg.data.masks import MASK_SUFFIXES, PALETTE
from wsseg.data.sheets import sheet_of

_PREDICTIONS = "predictions.json"
_DOCUMENTS = (".json", ".geojson", ".xml")
_CLASS_LISTS = (".yaml", ".yml", ".names", "classes.txt", LABEL_MAP)  # Each stands for its export.
_LABEL_STUDIO_BRUSH = re.compile(r"(.*/)?task-\d+-annotation-\d+-")

Annotations = dict[str, Annotation]


def read_export(path: Path, kind: str, classes: ClassList, faults: Faults) -> Annotations:
    """By the images' names as the export writes them. `kind` is "masks", "boxes" or "points"."""
    if path.is_file() and path.name.lower().endswith(_CLASS_LISTS):
        path = path.parent
    if path.is_file() and not path.name.lower().endswith((".zip", *_DOCUMENTS, *MASK_SUFFIXES)):
        return read_coordinates(path, kind, classes, faults)
    is_one_file = path.is_file() and path.suffix.lower() != ".zip"
    with contextlib.closing(Bundle(path.parent, [path.name]) if is_one_file else Bundle(path)) as bundle:
        if kind == "masks" and (named := _masks_with_names(bundle, path, classes, faults)):
            return named
        if (annotations := read_yolo_labels(bundle, classes, faults)) is not None:
            return annotations
        before = len(faults.errors)
        if (annotations := _documents(bundle, kind, classes, faults)) or len(faults.errors) > before:
            return annotations
        if any(map(_LABEL_STUDIO_BRUSH.match, bundle.names)):
            raise ValueError(
                f"{path} is Label Studio's export of brush labels, whose files do not name their images. "
                "Export the project as JSON, and give that file."
            )
        others = [name for name in bundle.names if not name.lower().endswith((*MASK_SUFFIXES, *_DOCUMENTS))]
        faults.warn(f"data.train_{kind}: files that are not labels are left out: {{}}.", others)
        return _mask_files(bundle, class_masks(bundle), classes, None)


def _masks_with_names(bundle: Bundle, path: Path, classes: ClassList, faults: Faults) -> Annotations | None:
    """Mask files whose classes a file names, in the export or in the folder above its masks."""
    above = Bundle(
        path.parent, [name for name in (_PREDICTIONS, LABEL_MAP) if (path.parent / name).is_file()]
    )
    for holder in (bundle, above) if path.name in ("masks", "SegmentationClass") else (bundle,):
        if _PREDICTIONS in holder.names:
            folder = "masks/" if holder is bundle else ""
            names = {
                name.removeprefix(folder): name for name in bundle.ending(".png") if name.startswith(folder)
            }
            faults.warnings.append(
                f"data.train_masks are a model's own predictions, unless you corrected {path}."
            )
            return _mask_files(bundle, names, classes, _legend_of_predictions(holder, classes))
        for label_map in holder.named(LABEL_MAP):
            return _mask_files(
                bundle, class_masks(bundle), classes, read_label_map(holder, label_map, classes)
            )
    return None


def _legend_of_predictions(bundle: Bundle, classes: ClassList) -> Legend:
    """A prediction's masks count the model's classes."""
    path = bundle.root / _PREDICTIONS
    document = parse_json(bundle.read(_PREDICTIONS, MAX_JSON_BYTES), path)
    if not isinstance(document, dict) or not isinstance(document.get("classes"), list):
        raise ValueError(f"{path} lists no classes, so the values of its masks are not known.")
    values = dict(enumerate(map(str, document["classes"]), 1))
    return Legend(
        _PREDICTIONS,
        classes,
        values,
        {PALETTE[value % 256]: name for value, name in {0: "background", **values}.items()},
    )


def _mask_files(
    bundle: Bundle, names: Mapping[str, str], classes: ClassList, legend: Legend | None
) -> Annotations:
    return {
        written: Annotation(
            bundle.root / name,
            mask=MaskFile(
                bundle.root / name,
                len(classes.names),
                None,
                legend,
                bundle.read(name) if bundle.archive else None,
            ),
            has_regions=True,
        )
        for written, name in names.items()
    }


def _documents(bundle: Bundle, kind: str, classes: ClassList, faults: Faults) -> Annotations:
    annotations: Annotations = {}
    for name in bundle.ending(*_DOCUMENTS):
        with faults.collecting():
            if (more := _document(bundle, name, kind, classes, faults)) is None:
                text = (
                    f"{bundle.root / name} is not an export of COCO, CVAT, Label Studio, LabelMe, "
                    "QuPath or VOC"
                )
                if len(bundle.names) == 1:
                    raise ValueError(f"{text}.")
                faults.warnings.append(f"{text}, and is left out.")
            for image, annotation in (more or {}).items():
                if image in annotations and not (annotation.is_blank() or annotations[image].is_blank()):
                    raise ValueError(f"{bundle.root / name} labels {image}, as another file does.")
                if image not in annotations or not annotation.is_blank():
                    annotations[image] = annotation
    return annotations


def _document(bundle: Bundle, name: str, kind: str, classes: ClassList, faults: Faults) -> Annotations | None:
    path, stem = bundle.root / name, splitext(name)[0]
    if name.lower().endswith(".xml"):
        element = parse_xml(bundle.read(name, MAX_XML_BYTES), path)
        if element.tag == "annotation":
            return {stem: read_voc_xml(element, path, classes)}
        return read_cvat_xml(element, path, classes, faults) if element.tag == "annotations" else None
    content = bundle.read(name, MAX_JSON_BYTES)
    if b'"categories"' in content and b'"images"' in content and b'"shapes"' not in content:
        return read_coco_labels(load_coco(path, content), path, classes, faults)
    document = parse_json(content, path)
    if isinstance(document, dict) and "shapes" in document:
        return {stem: read_labelme(document, path, classes)}
    if (features := features_in(document)) is not None:
        return {stem: read_geojson(features, path, classes, faults)}
    return read_sheet(sheet_of(document, path), kind, classes, faults) if isinstance(document, list) else None
