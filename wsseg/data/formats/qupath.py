"""QuPath's GeoJSON: one file for each image, in its pixels."""

from pathlib import Path
from typing import Any

from wsseg.data.classes import ClassList
from wsseg.data.faults import Faults, parsing
from wsseg.data.formats.annotation import Annotation


def features_in(document: Any) -> list[Any] | None:
    """QuPath writes a collection, a list of features, or a lone one. None for any other document."""
    features = document.get("features", [document]) if isinstance(document, dict) else document
    is_list = isinstance(features, list) and all(isinstance(one, dict) for one in features)
    return features if is_list and all("geometry" in one for one in features) else None


def read_geojson(features: list[Any], path: Path, classes: ClassList, faults: Faults) -> Annotation:
    annotation, unclassified = Annotation(path), 0
    with parsing(path):
        for feature in features:
            classification = (feature.get("properties") or {}).get("classification") or {}
            if name := classification.get("name") or ": ".join(classification.get("names", ())):
                _add(annotation, classes.mask_value(name), feature["geometry"])
            else:
                unclassified += 1
    if unclassified == len(features) > 0:
        raise ValueError(f"{path} gives no object a class. In QuPath, set each annotation's classification.")
    if unclassified:
        faults.warnings.append(f"{path}: {unclassified:,} objects have no classification, and are left out.")
    return annotation


def _add(annotation: Annotation, value: int, geometry: dict[str, Any]) -> None:
    kind = geometry["type"]
    if kind == "GeometryCollection":
        for part in geometry["geometries"]:
            _add(annotation, value, part)
        return
    for part in geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]:
        if kind.endswith("Polygon"):
            annotation.add_polygon(value, *part)
        else:  # A line has no area, so its corners serve as clicks.
            annotation.add_points(value, part)
