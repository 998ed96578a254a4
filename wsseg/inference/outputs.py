"""The files that the predict command writes. Other tools' formats are in `wsseg.export.annotations`."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from wsseg.data import Record, read_quietly, write_prediction
from wsseg.files import replacing, write_atomically
from wsseg.inference.image_files import PREDICTIONS, ImageFile
from wsseg.inference.overlay import draw_overlay
from wsseg.inference.prediction import Result, ranked
from wsseg.inference.predictor import Predictor
from wsseg.inference.regions import Regions
from wsseg.inference.spreadsheet import csv_lines, write_csv

_MAX_JPEG_SIDE = 50_000  # the format ends at 65,500, and the legend needs room


@dataclasses.dataclass
class PredictionRun:
    """One run of the command: what it was asked, and how it has gone so far."""

    predictor: Predictor
    out: Path
    pixel_size: float | None = None
    true_tags: bool = False
    failures: dict[str, str] = dataclasses.field(default_factory=dict)  # by the images' names
    is_complete: bool = False


class Predicted(NamedTuple):
    file: ImageFile
    result: Result
    regions: Regions
    pixels: Tensor | None  # uint8 (3, H, W), if they are at hand
    maps: NDArray[np.float16] | None  # (C, H, W), if an output needs them
    written: dict[str, str | None]  # the mask's and the overlay's file, as their outputs name them


class Output:
    """One kind of result."""

    patterns: ClassVar[tuple[str, ...]]  # of the files that it may write
    package: ClassVar[str | None] = None  # an optional one that it needs
    needs_maps: ClassVar[bool] = False

    def __init__(self, run: PredictionRun) -> None:
        self.run, self.out, self.classes = run, run.out, run.predictor.classes

    def write(self, image: Predicted) -> Any:
        """In a worker, in any order: write the image's own files, and return its part of the common ones."""

    def finish(self, parts: Sequence[tuple[ImageFile, Any]]) -> None:
        """However the run ends: write the common files, for the images that are done, in their order."""


class Masks(Output):
    patterns = ("masks/**/*.png",)

    def write(self, image: Predicted) -> None:
        image.written["mask"] = name = f"masks/{image.file.stem}.png"
        write_prediction(self.out / name, image.result.mask)


class Overlays(Output):
    patterns = ("overlays/**/*.jpg",)

    def write(self, image: Predicted) -> None:
        if (pixels := image.pixels) is None:
            source = image.file.source
            pixels = (
                source.read_photo()
                if isinstance(source, Record)
                else read_quietly(source, self.run.predictor.pixels)
            )
        image.written["overlay"] = name = f"overlays/{image.file.stem}.jpg"
        with replacing(self.out / name) as draft:
            draw_overlay(pixels, image.result.mask, self.classes, _MAX_JPEG_SIDE).save(
                draft, "JPEG", quality=90
            )


class HeatMaps(Output):
    patterns, needs_maps = ("maps/**/*.npy",), True

    def write(self, image: Predicted) -> None:
        assert image.maps is not None
        with replacing(self.out / f"maps/{image.file.stem}.npy") as draft, draft.open("wb") as file:
            np.save(file, image.maps)


class Tables(Output):
    """Goes last, as it names the others' files. Workers make the text, to spare the main thread."""

    patterns = (PREDICTIONS, "predictions.csv", "regions.csv")

    def __init__(self, run: PredictionRun) -> None:
        super().__init__(run)
        self._write_json([])  # if the process is killed, this says that the masks are not all there

    def write(self, image: Predicted) -> tuple[str, str, str]:
        return (
            json.dumps(self._entry(image)),
            csv_lines(self._class_rows(image)),
            csv_lines(self._region_rows(image)),
        )

    def finish(self, parts: Sequence[tuple[ImageFile, Any]]) -> None:
        entries, class_rows, region_rows = ([part[column] for _, part in parts] for column in range(3))
        in_pixels = ["pixels"] if self.run.pixel_size else []
        header = ["image", "class", "probability", "area", "regions", "present", "area_share", *in_pixels]
        write_csv(self.out / "predictions.csv", header, "".join(class_rows))
        header = ["image", "class", "score", "area", "area_share", "x0", "y0", "x1", "y1", *in_pixels]
        write_csv(self.out / "regions.csv", header, "".join(region_rows))
        self._write_json(entries)

    def _entry(self, image: Predicted) -> dict[str, Any]:
        result, (height, width) = image.result, image.result.mask.shape
        boxes = image.regions.boxes(self.classes, self.run.predictor.settings.view_area((height, width)))
        return {
            "image": image.file.name,
            "width": width,
            "height": height,
            **image.written,
            "tags": {name: round(p, 4) for name, p in ranked(self.classes, result.tags.tolist()).items()},
            "present": dict(zip(self.classes, result.present.tolist(), strict=True)),
            "boxes": [box._asdict() | {"score": round(box.score, 4)} for box in boxes],
        }

    def _class_rows(self, image: Predicted) -> Iterable[Sequence[object]]:
        result, regions, total = image.result, image.regions, image.result.data_pixels
        counts = np.bincount(regions.values, minlength=len(self.classes) + 1)[1:]
        columns: list[NDArray[Any]] = [
            result.tags,
            regions.areas_by_class(len(self.classes)),
            counts,
            result.present,
        ]
        for name, tag, pixels, count, present in zip(
            self.classes, *(each.tolist() for each in columns), strict=True
        ):
            area, share, *in_pixels = self._sizes(pixels, total)
            yield image.file.name, name, round(tag, 4), area, count, int(present), share, *in_pixels

    def _region_rows(self, image: Predicted) -> Iterable[Sequence[object]]:
        regions, total = image.regions, image.result.data_pixels
        columns: list[NDArray[Any]] = [regions.values, regions.scores, regions.areas, regions.corners]
        for value, score, pixels, corners in zip(*(each.tolist() for each in columns), strict=True):
            area, share, *in_pixels = self._sizes(pixels, total)
            yield image.file.name, self.classes[value - 1], round(score, 4), area, share, *corners, *in_pixels

    def _sizes(self, pixels: int, total: int) -> tuple[float, ...]:
        """The area, its share of the image and, if the area is in another unit, its pixels."""
        share, side = float(f"{pixels / total:.6g}"), self.run.pixel_size
        return (float(f"{pixels * side**2:.10g}"), share, pixels) if side else (pixels, share)

    def _write_json(self, entries: Iterable[str]) -> None:
        def listed(entries: Iterable[str]) -> str:
            return "[" + ", ".join(f"\n{entry}" for entry in entries) + "]"  # a line for each image

        run = self.run
        parts = {
            "classes": json.dumps(self.classes),
            "settings": json.dumps(run.predictor.settings.as_dict()),
            "pixel_size": json.dumps(run.pixel_size),
            "true_tags": json.dumps(run.true_tags),
            "photos": listed(entries),
            "failed": listed(
                json.dumps({"image": name, "error": text}) for name, text in run.failures.items()
            ),
            "complete": json.dumps(run.is_complete),
        }
        text = ", ".join(f'"{key}": {value}' for key, value in parts.items())
        write_atomically(self.out / PREDICTIONS, f"{{{text}}}\n".encode())
