"""Forked processes that read photos and write masks. At a GPU's pace, threads hold the interpreter too long.

Pixels pass through shared memory, and files go out a few at a time: pipes and tasks are slow too.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import multiprocessing
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from wsseg.data import photo_size
from wsseg.inference.finishing import Finished
from wsseg.inference.images import Photo, Reader
from wsseg.inference.outputs import ImageWriter, Written
from wsseg.inference.photo_files import PhotoFile
from wsseg.inference.transfers import upload
from wsseg.inference.views import Shape
from wsseg.inference.workers import in_order, serve_parent

_MAX_PROCESSES = 12  # each takes a while to fork, and more only wait for their parent
_TASK_FILES = 8
_TASKS_AHEAD = 15  # of reading, and of writing
_SLOTS = _TASK_FILES * (_TASKS_AHEAD + 1)  # for photos, and for masks; no more are ever in use
_SLOT_BYTES = 3 * 2**20  # only what is written to takes memory
_PHOTOS, _MASKS = 0, 1

Pixels = NDArray[np.uint8]
_Read = tuple[tuple[int, ...], Shape]  # the shape of the pixels in a slot, and the image's own
_Write = tuple[PhotoFile, int, Pixels | tuple[int, ...], list[float]]  # the pixels, or their shape in a slot

_inherited: Processes  # in a worker


class Processes:
    """A context. It must be entered before any thread is started, as it forks."""

    def __init__(self, reader: Reader, writer: ImageWriter) -> None:
        self.reader, self.writer = reader, writer
        memory = mmap.mmap(-1, 2 * _SLOTS * _SLOT_BYTES)
        self._slots = np.frombuffer(memory, np.uint8).reshape(2, _SLOTS, _SLOT_BYTES)

    def __enter__(self) -> Self:
        count = min(_MAX_PROCESSES, os.cpu_count() or 1)
        # A fresh process would spend seconds importing torch.
        self._workers = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (self,))
        self._workers.submit(os.getpid)  # the first task starts them all
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown(cancel_futures=True)

    def slot(self, kind: int, number: int, shape: tuple[int, ...]) -> Pixels:
        return self._slots[kind, number % _SLOTS, : math.prod(shape)].reshape(shape)

    def read(self, paths: Sequence[Path], device: torch.device) -> Iterator[Photo | Path]:
        """Each photo on `device`. One that is large, faulty or worth a warning is left to the caller."""
        tasks = (
            (self._workers.submit(_read, start, paths[start : start + _TASK_FILES]), 0)
            for start in range(0, len(paths), _TASK_FILES)
        )
        results = in_order(tasks, _TASKS_AHEAD, early=False)
        for number, found in enumerate(itertools.chain.from_iterable(results)):
            if found is None:
                yield paths[number]
            else:
                pixels = torch.from_numpy(self.slot(_PHOTOS, number, found[0])).permute(2, 0, 1)
                yield Photo(pixels.clone() if device.type == "cpu" else upload(pixels, device), found[1])

    def write(self, results: Iterable[tuple[PhotoFile, Finished]]) -> Iterator[Written]:
        def tasks() -> Iterator[tuple[Future[list[Written | OSError]], int]]:
            some: list[_Write] = []
            for number, (file, (_, mask, confidence, tags)) in enumerate(results):
                shape, fits = (2, *mask.shape), 2 * mask.size <= _SLOT_BYTES
                pixels = np.stack([mask, confidence], out=self.slot(_MASKS, number, shape) if fits else None)
                some.append((file, number, shape if fits else pixels, tags.tolist()))
                if len(some) == _TASK_FILES or not fits:
                    yield self._workers.submit(_write, some), mask.size
                    some = []
            yield self._workers.submit(_write, some), 0

        for entry in itertools.chain.from_iterable(in_order(tasks(), _TASKS_AHEAD)):
            if isinstance(entry, OSError):
                raise entry
            yield entry


def _read(start: int, paths: Sequence[Path]) -> list[_Read | None]:
    found: list[_Read | None] = [None] * len(paths)
    for index, path in enumerate(paths):
        with contextlib.suppress(ValueError, OSError, ImportError, Warning), warnings.catch_warnings():
            warnings.simplefilter("error")
            shape = photo_size(path)
            if 3 * math.prod(shape) <= _SLOT_BYTES * _inherited.reader.reduction(path, shape) ** 2:
                pixels = _inherited.reader.read_file(path, shape).pixels.permute(1, 2, 0).numpy()
                _inherited.slot(_PHOTOS, start + index, pixels.shape)[...] = pixels
                found[index] = pixels.shape, shape
    return found


def _write(some: list[_Write]) -> list[Written | OSError]:
    """What was written, up to the first fault, so that the tables can list it."""
    entries: list[Written | OSError] = []
    try:
        for file, number, given, tags in some:
            mask, confidence = _inherited.slot(_MASKS, number, given) if isinstance(given, tuple) else given
            entries.append(_inherited.writer.write(file, mask, confidence, tags))
    except OSError as error:
        entries.append(error)
    return entries


def _start(processes: Processes) -> None:
    global _inherited
    _inherited = processes
    serve_parent()
