"""Predict a folder of images: workers read and write files while one thread feeds the network."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from wsseg.inference.finishing import Finished
from wsseg.inference.images import Photo
from wsseg.inference.old_workers import in_order, pool
from wsseg.inference.outputs import ImageWriter, Results, Written
from wsseg.inference.photo_files import PhotoFile
from wsseg.inference.predictor import Predictor
from wsseg.inference.processes import Processes

_LEAST_PHOTOS_TO_FORK = 256
_WRITES_AHEAD = 256


def predict_photos(
    predictor: Predictor, files: Sequence[PhotoFile], out: Path, *, overlays: bool, progress: bool = True
) -> Results:
    """Write masks, overlays, predictions.json and predictions.csv under `out`."""
    writer = ImageWriter(out, predictor.classes, predictor.settings, predictor.pixels, overlays)
    forks = _processes_pay(predictor.device, len(files))
    paths = [file.path for file in files]
    with (
        Results(writer, files) as results,
        Processes(predictor.reader, writer) if forks else contextlib.nullcontext() as processes,
        pool() as threads,
        tqdm(total=len(files), desc="Predicting", unit="photo", disable=not progress) as bar,
    ):
        read: list[PhotoFile] = []

        def readable() -> Iterator[Photo]:
            photos = predictor.read(processes.read(paths, predictor.device) if processes else paths)
            for file, photo in zip(files, photos, strict=True):
                if isinstance(photo, Exception):
                    results.failures[file.name] = str(photo)
                    bar.update()
                else:
                    read.append(file)
                    yield photo

        def write_on_threads(finished: Iterable[tuple[PhotoFile, Finished]]) -> Iterator[Written]:
            tasks = (
                (threads.submit(writer.write, file, mask, confidence, tags.tolist()), mask.size)
                for file, (_, mask, confidence, tags) in finished
            )
            return in_order(tasks, _WRITES_AHEAD)

        write = processes.write if processes else write_on_threads
        finished = predictor.finish(readable(), many=forks)
        for entry in write((read[result.number], result) for result in finished):
            results.images.append(entry)
            bar.update()
    return results


def _processes_pay(device: torch.device, photos: int) -> bool:
    """Only a GPU outruns threads, and Linux alone forks safely."""
    return device.type == "cuda" and photos >= _LEAST_PHOTOS_TO_FORK and sys.platform == "linux"
