"""The files that the predict command writes: masks, overlays, predictions.json and predictions.csv."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from wsseg.config.inference import InferenceSettings
from wsseg.data import PixelFormat
from wsseg.data.masks import write_prediction
from wsseg.data.photos import read_quietly
from wsseg.files import replacing, write_atomically
from wsseg.inference.overlay import draw_overlay
from wsseg.inference.photo_files import PREDICTIONS, TABLE, PhotoFile
from wsseg.inference.predictor import ranked
from wsseg.inference.regions import Box, absorb_specks, measure
from wsseg.inference.spreadsheet import csv_lines, write_csv

_MAX_JPEG_SIDE = 50_000  # the format ends at 65,500, and the legend needs room


class Written(NamedTuple):
    """What is known of an image whose files are written."""

    file: PhotoFile
    shape: tuple[int, int]
    entry: str  # its part of predictions.json
    rows: str  # and of predictions.csv

    @property
    def boxes(self) -> list[Box]:
        return [Box(**box) for box in json.loads(self.entry)["boxes"]]


@dataclasses.dataclass(frozen=True)
class ImageWriter:
    """The work on each image that follows the network's, for a thread or a process."""

    out: Path
    classes: tuple[str, ...]
    settings: InferenceSettings
    pixels: PixelFormat
    overlays: bool

    def write(
        self, file: PhotoFile, mask: NDArray[np.uint8], confidence: NDArray[np.uint8], tags: list[float]
    ) -> Written:
        shape = mask.shape[0], mask.shape[1]
        mask = absorb_specks(mask, self.settings.least_region(shape))
        write_prediction(self.out / file.mask, mask)
        if self.overlays:  # decoding again costs a worker little, and spares the main thread the handing over
            picture = draw_overlay(read_quietly(file.path, self.pixels), mask, self.classes, _MAX_JPEG_SIDE)
            with replacing(self.out / file.overlay) as draft:
                picture.save(draft, "JPEG", quality=90)
        regions = measure(mask, confidence)
        boxes = regions.boxes(self.classes, self.settings.view_area(shape))
        rounded = {name: round(probability, 4) for name, probability in ranked(self.classes, tags).items()}
        entry = {
            "image": file.name,
            "width": shape[1],
            "height": shape[0],
            "mask": file.mask,
            "overlay": file.overlay if self.overlays else None,
            "tags": rounded,
            "boxes": [{**box._asdict(), "score": round(box.score, 4)} for box in boxes],
        }
        areas, counts = (
            np.bincount(regions.values - 1, weights, len(self.classes)).astype(np.int64).tolist()
            for weights in (regions.areas, None)
        )
        rows = (
            (file.name, name, rounded[name], *size)
            for name, *size in zip(self.classes, areas, counts, strict=True)
        )
        return Written(file, shape, json.dumps(entry), csv_lines(rows))


class Results:
    """Collects what the two tables hold. As a context, it writes them however the run ends."""

    def __init__(self, writer: ImageWriter, files: Sequence[PhotoFile]) -> None:
        self.out, self.classes, self._writer = writer.out, writer.classes, writer
        self._places = {file.name: place for place, file in enumerate(files)}
        self.images: list[Written] = []
        self.failures: dict[str, str] = {}

    def __enter__(self) -> Self:
        self._write_json(complete=False)  # marks the masks as ours, even if the process is killed
        return self

    def __exit__(self, fault: type[BaseException] | None, *_: object) -> None:
        self.images.sort(key=lambda image: self._places[image.file.name])
        rows = "".join(image.rows for image in self.images)
        write_csv(self.out / TABLE, ("image", "class", "probability", "area", "regions"), rows)
        self._write_json(complete=fault is None)

    def _write_json(self, complete: bool) -> None:
        def listed(entries: Iterable[str]) -> str:
            return "[" + ", ".join(f"\n{entry}" for entry in entries) + "]"  # a line for each image

        failed = (json.dumps({"image": name, "error": error}) for name, error in self.failures.items())
        parts = {
            "classes": json.dumps(self.classes),
            "settings": json.dumps(self._writer.settings.as_dict()),
            "photos": listed(image.entry for image in self.images),
            "failed": listed(failed),
            "complete": json.dumps(complete),
        }
        text = ", ".join(f'"{key}": {value}' for key, value in parts.items())
        write_atomically(self.out / PREDICTIONS, f"{{{text}}}\n".encode())
