"""Predicted masks in the formats of labelling tools, detectors and maps."""

from __future__ import annotations

import importlib.util
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import Image

from wsseg.data import PALETTE
from wsseg.export.outlines import outlines, run_lengths
from wsseg.files import replacing, write_atomically
from wsseg.inference.outputs import Results, Written
from wsseg.inference.photo_files import FORMAT_OUTPUTS
from wsseg.inference.regions import class_regions

_PACKAGES = {"coco": "pycocotools", "geotiff": "rasterio"}
_COLOURS = np.array(PALETTE).reshape(-1, 3).tolist()


def checked_formats(given: object) -> list[str]:
    """The formats that `formats=` names. Says before the work starts if one is unknown or lacks a package."""
    names = given if isinstance(given, list) else [] if given is None else [given]
    formats = list(dict.fromkeys(str(name).lower() for name in names))
    for name in formats:
        if name not in _WRITERS:
            raise ValueError(f"formats: there is no '{name}'. Choose from {', '.join(_WRITERS)}.")
        if name in _PACKAGES and importlib.util.find_spec(_PACKAGES[name]) is None:
            raise ImportError(f"formats=[{name}] needs {_PACKAGES[name]}: pip install {_PACKAGES[name]}")
    return formats


def write_formats(results: Results, formats: Sequence[str]) -> None:
    """Write the masks of a finished prediction again, in each of `formats`."""
    for name in formats:
        _WRITERS[name](results, results.out / FORMAT_OUTPUTS[name])


def _write_coco(results: Results, path: Path) -> None:
    """One annotation for each region, with its RLE and box. A category's id is its mask value."""
    from pycocotools import mask as coco_mask

    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, image in enumerate(results.images, 1):
        height, width = image.shape
        images.append({"id": number, "file_name": image.file.name, "width": width, "height": height})
        scores = {(box.label, *box[2:]): round(box.score, 4) for box in image.boxes}
        for regions in class_regions(_mask(results, image)):
            for inside, (x0, y0, x1, y1) in regions.crops():
                runs = {"size": [height, width], "counts": run_lengths(inside, x0, y0, image.shape)}
                encoded = coco_mask.frPyObjects(runs, height, width)
                annotation = {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": regions.value,
                    "segmentation": {"size": [height, width], "counts": encoded["counts"].decode()},
                    "area": int(inside.sum()),
                    "bbox": [x0, y0, x1 - x0, y1 - y0],
                    "iscrowd": 0,
                    "score": scores.get((results.classes[regions.value - 1], x0, y0, x1, y1), 0.0),
                }
                annotations.append(annotation)
    content = {
        "info": {"description": "Model-labelled by wsseg"},
        "licenses": [],
        "categories": [
            {"id": value, "name": name, "supercategory": ""} for value, name in enumerate(results.classes, 1)
        ],
        "images": images,
        "annotations": annotations,
    }
    write_atomically(path, json.dumps(content).encode())


def _write_yolo(results: Results, folder: Path) -> None:
    """One polygon for each region. Classes count from 0."""
    for image in results.images:
        lines = []
        for regions in class_regions(_mask(results, image)):
            for polygon in outlines(regions.numbers > 0):
                # A quarter into the pixel: readers that round and readers that truncate both come back to it.
                points = (polygon + regions.corner + 0.25) / image.shape[::-1]
                lines.append(f"{regions.value - 1} {' '.join(f'{value:.6f}' for value in points.flat)}\n")
        with replacing(folder / "labels" / f"{image.file.stem}.txt") as draft:
            draft.write_bytes("".join(lines).encode())
    settings = {"train": "images", "val": "images", "names": dict(enumerate(results.classes))}
    write_atomically(folder / "data.yaml", yaml.safe_dump(settings, allow_unicode=True).encode())


def _write_cvat(results: Results, path: Path) -> None:
    """CVAT's "Segmentation mask 1.1". Each class of an image is one object."""
    names = ["background"]
    for name in results.classes:
        plain = re.sub(r"^#|[:\r\n]", "_", name)  # labelmap.txt has no way to quote these
        while plain in names:
            plain += "_"
        if plain != name:
            warnings.warn(
                f"{path.name} cannot hold the class {name!r}, and calls it {plain!r}.", stacklevel=2
            )
        names.append(plain)
    labels = [f"{name}:{','.join(map(str, _COLOURS[value]))}::\n" for value, name in enumerate(names)]
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr("labelmap.txt", "".join(["# label:color_rgb:parts:actions\n", *labels]))
        stems = [image.file.stem.encode(errors="backslashreplace").decode() for image in results.images]
        archive.writestr("ImageSets/Segmentation/default.txt", "".join(f"{stem}\n" for stem in stems))
        for stem, image in zip(stems, results.images, strict=True):
            with Image.open(results.out / image.file.mask) as mask:
                mask.convert("RGB").save(content := io.BytesIO(), "PNG")
            for folder in ("SegmentationClass", "SegmentationObject"):
                archive.writestr(f"{folder}/{stem}.png", content.getvalue())


def _write_geotiff(results: Results, folder: Path) -> None:
    """The mask of each image that has a place on the map, in that place."""
    import rasterio

    unplaced = []
    for image in results.images:
        if not (place := _place_on_map(image)):
            unplaced.append(image.file.name)
            continue
        height, width = image.shape
        layout = {"height": height, "width": width, "count": 1, "dtype": "uint8", "compress": "deflate"}
        with rasterio.MemoryFile() as memory:  # GDAL would only log a full disk
            with memory.open(driver="GTiff", photometric="palette", **layout, **place) as raster:
                raster.write_colormap(1, {value: (*colour, 255) for value, colour in enumerate(_COLOURS)})
                raster.write(_mask(results, image), 1)
                raster.update_tags(classes=json.dumps(results.classes))
            write_atomically(folder / f"{image.file.stem}.tif", memory.read())
    if unplaced:
        warnings.warn(
            f"{len(unplaced)} of {len(results.images)} images, such as {unplaced[0]}, have no place on a "
            "map, and got no GeoTIFF.",
            stacklevel=2,
        )


def _place_on_map(image: Written) -> dict[str, Any]:
    """What rasterio needs to put a raster where the image lies. Empty if it lies nowhere."""
    import rasterio

    if not image.file.path.name.lower().endswith((".tif", ".tiff", ".jpg", ".jpeg", ".png")):
        return {}
    # The driver is named, as GDAL would otherwise follow the links in a file that only looks like an image.
    driver = {"t": "GTiff", "j": "JPEG", "p": "PNG"}[image.file.path.suffix.lower()[1]]
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            rasterio.open(image.file.path.resolve(), driver=driver) as source,
        ):
            points, points_crs = source.gcps
            if source.shape != image.shape:  # stored turned
                return {}
            if not source.transform.is_identity:
                return {"crs": source.crs, "transform": source.transform}
            return (
                {"crs": points_crs, "gcps": points}
                if points
                else {"rpcs": source.rpcs}
                if source.rpcs
                else {}
            )
    except rasterio.RasterioIOError:
        return {}


def _mask(results: Results, image: Written) -> NDArray[np.uint8]:
    with Image.open(results.out / image.file.mask) as mask:
        return np.asarray(mask)


_WRITERS: dict[str, Callable[[Results, Path], None]] = {
    "coco": _write_coco,
    "yolo": _write_yolo,
    "cvat": _write_cvat,
    "geotiff": _write_geotiff,
}
