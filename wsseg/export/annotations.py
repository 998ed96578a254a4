"""Predicted masks in the formats of labelling tools, detectors and maps."""

import importlib.util
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray
from PIL import Image

from wsseg.data import IGNORED, PALETTE
from wsseg.export.outlines import outline, run_lengths
from wsseg.files import replacing, write_atomically
from wsseg.inference.image_files import ImageFile
from wsseg.inference.outputs import HeatMaps, Output, Predicted

_COLOURS = np.array(PALETTE, np.uint8).reshape(-1, 3)
# Named, as GDAL would otherwise follow the links in a file that only looks like an image.
_GDAL_DRIVERS = {".tif": "GTiff", ".tiff": "GTiff", ".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}


class Coco(Output):
    """One annotation for each region, with its RLE and box. A category's id is its mask value."""

    patterns, package = ("coco.json",), "pycocotools"

    def write(self, image: Predicted) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        from pycocotools.mask import frPyObjects

        (height, width), regions = image.result.mask.shape, image.regions
        annotations = []
        for number, inside in enumerate(regions.crops()):
            x0, y0, x1, y1 = regions.corners[number].tolist()
            runs = {"size": [height, width], "counts": run_lengths(inside, x0, y0, (height, width))}
            annotation = {
                "category_id": int(regions.values[number]),
                "segmentation": runs | {"counts": frPyObjects(runs, height, width)["counts"].decode()},
                "area": int(regions.areas[number]),
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "iscrowd": 0,
                "score": round(float(regions.scores[number]), 4),
            }
            annotations.append(annotation)
        return {"file_name": image.file.name, "width": width, "height": height}, annotations

    def finish(self, parts: Sequence[tuple[ImageFile, Any]]) -> None:
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id, (_, (image, own)) in enumerate(parts, 1):
            images.append({"id": image_id} | image)
            numbered = enumerate(own, len(annotations) + 1)
            annotations += [{"id": number, "image_id": image_id} | each for number, each in numbered]
        categories = [{"id": k, "name": name, "supercategory": ""} for k, name in enumerate(self.classes, 1)]
        content = {
            "info": {"description": "Model-labelled by wsseg"},
            "licenses": [],
            "categories": categories,
        }
        content |= {"images": images, "annotations": annotations}
        write_atomically(self.out / "coco.json", json.dumps(content).encode())


class Yolo(Output):
    """One polygon for each region. Classes count from 0."""

    patterns = ("yolo/labels/**/*.txt", "yolo/data.yaml")

    def write(self, image: Predicted) -> None:
        regions, lines = image.regions, []
        for value, corners, inside in zip(regions.values, regions.corners, regions.crops(), strict=True):
            # A quarter into the pixel: readers that round and readers that truncate both come back to it.
            points = (outline(inside) + corners[:2] + 0.25) / image.result.mask.shape[::-1]
            lines.append(f"{value - 1} {' '.join(f'{each:.6f}' for each in points.flat)}\n")
        with replacing(self.out / f"yolo/labels/{image.file.stem}.txt") as draft:
            draft.write_bytes("".join(lines).encode())

    def finish(self, parts: Sequence[tuple[ImageFile, Any]]) -> None:
        settings = {"train": "images", "val": "images", "names": dict(enumerate(self.classes))}
        write_atomically(self.out / "yolo/data.yaml", yaml.safe_dump(settings, allow_unicode=True).encode())
        if twins := [file.name for file, _ in parts if file.stem == file.name and PurePath(file.name).suffix]:
            warnings.warn(
                f"YOLO cannot tell apart images that differ only in their extension, as {len(twins)} do. "
                f"Copy {twins[0]} to yolo/images/ as {twins[0]}{PurePath(twins[0]).suffix}, and the others "
                "likewise, or it will not find their labels.",
                stacklevel=1,
            )


class Cvat(Output):
    patterns = ("cvat.zip",)

    def write(self, image: Predicted) -> bytes:
        return _in_colours(image.result.mask)

    def finish(self, parts: Sequence[tuple[ImageFile, Any]]) -> None:
        _write_archive(self.out / "cvat.zip", self.classes, ((file.stem, png, None) for file, png in parts))


class GeoTiff(Output):
    """The mask of each image that has a place on the map, in that place."""

    patterns, package = ("geotiff/**/*.tif",), "rasterio"

    def write(self, image: Predicted) -> bool:
        import rasterio

        mask, no_data = image.result.mask, image.result.no_data
        if not (place := _place_on_map(image.file, mask.shape)):
            return False
        layout = {"height": mask.shape[0], "width": mask.shape[1], "count": 1, "dtype": "uint8"}
        if no_data is not None:
            mask, layout["nodata"] = np.where(no_data, np.uint8(IGNORED), mask), IGNORED
        with rasterio.MemoryFile() as memory:  # GDAL would only log a full disk
            with memory.open(
                driver="GTiff", photometric="palette", compress="deflate", **layout, **place
            ) as raster:
                raster.write_colormap(1, {k: (*colour, 255) for k, colour in enumerate(_COLOURS.tolist())})
                raster.write(mask, 1)
                raster.update_tags(classes=json.dumps(self.classes))
            write_atomically(self.out / f"geotiff/{image.file.stem}.tif", memory.read())
        return True

    def finish(self, parts: Sequence[tuple[ImageFile, Any]]) -> None:
        if unplaced := [file.name for file, is_placed in parts if not is_placed]:
            warnings.warn(
                f"{len(unplaced)} of {len(parts)} images, such as {unplaced[0]}, have no place on a map, "
                "and got no GeoTIFF.",
                stacklevel=1,
            )


FORMATS = {"maps": HeatMaps, "coco": Coco, "yolo": Yolo, "cvat": Cvat, "geotiff": GeoTiff}


def formats_named(names: Iterable[str]) -> list[type[Output]]:
    """Says before the work starts if a format is unknown, or lacks its package."""
    names = list(dict.fromkeys(name.lower() for name in names))
    for name in names:
        if name not in FORMATS:
            raise ValueError(f"formats: there is no '{name}'. Choose from {', '.join(FORMATS)}.")
        if (package := FORMATS[name].package) and importlib.util.find_spec(package) is None:
            raise ImportError(f"formats=[{name}] needs {package}: pip install {package}")
    return [FORMATS[name] for name in names]


def write_cvat(
    path: Path, classes: Sequence[str], items: Iterable[tuple[str, NDArray[np.uint8], bytes | None]]
) -> None:
    """Write CVAT's "Segmentation mask 1.1", in which each class of an image is one object.

    Args:
        path: Of the archive.
        classes: In mask order.
        items: For each image: a relative path with no extension, which no other has; its mask (H, W); and,
            if the archive is to hold the image too, its content as a JPEG or PNG.
    """
    _write_archive(path, classes, ((stem, _in_colours(mask), image) for stem, mask, image in items))


def _write_archive(
    path: Path, classes: Sequence[str], items: Iterable[tuple[str, bytes, bytes | None]]
) -> None:
    names = ["background"]
    for name in classes:
        plain = re.sub(r"^#|[:\r\n]", "_", name)  # labelmap.txt has no way to quote these
        while plain in names:
            plain += "_"
        if plain != name:
            warnings.warn(
                f"{path.name} cannot hold the class {name!r}, and calls it {plain!r}.", stacklevel=1
            )
        names.append(plain)
    labels = [f"{name}:{','.join(map(str, _COLOURS[value]))}::\n" for value, name in enumerate(names)]
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr("labelmap.txt", "".join(["# label:color_rgb:parts:actions\n", *labels]))
        stems = []
        for stem, mask, image in items:
            stems.append(stem := stem.encode(errors="backslashreplace").decode())
            for folder in ("SegmentationClass", "SegmentationObject"):
                archive.writestr(f"{folder}/{stem}.png", mask)
            if image is not None:
                archive.writestr(f"JPEGImages/{stem}.{'png' if image[1:4] == b'PNG' else 'jpg'}", image)
        archive.writestr("ImageSets/Segmentation/default.txt", "".join(f"{stem}\n" for stem in stems))


def _in_colours(mask: NDArray[np.uint8]) -> bytes:
    picture = Image.fromarray(mask)
    picture.putpalette(_COLOURS.tobytes())
    picture.convert("RGB").save(content := io.BytesIO(), "PNG", compress_level=1)
    return content.getvalue()


def _place_on_map(file: ImageFile, shape: tuple[int, ...]) -> dict[str, Any]:
    """What rasterio needs to put a raster where the image lies. Empty if it lies nowhere."""
    import rasterio

    if not (isinstance(file.source, Path) and (driver := _GDAL_DRIVERS.get(file.source.suffix.lower()))):
        return {}
    # Not `catch_warnings`, which is not safe in threads.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    try:
        with rasterio.open(file.source.resolve(), driver=driver) as source:
            points, points_crs = source.gcps
            if source.shape != shape:  # stored turned
                return {}
            if not source.transform.is_identity:
                return {"crs": source.crs, "transform": source.transform}
            if points:
                return {"crs": points_crs, "gcps": points}
            return {"rpcs": source.rpcs} if source.rpcs else {}
    except rasterio.RasterioIOError:
        return {}
