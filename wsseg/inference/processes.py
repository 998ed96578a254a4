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
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.data import photo_size
from wsseg.inference.finishing import Finished
from wsseg.inference.images import Photo, Reader
from wsseg.inference.old_workers import in_order, serve_parent
from wsseg.inference.outputs import ImageWriter, Written
from wsseg.inference.photo_files import PhotoFile
from wsseg.inference.views import Shape

_MAX_PROCESSES = 12  # each takes a while to fork, and more only wait for their parent
_TASK_FILES = 16  # handing a task over takes the interpreter from the thread that feeds the GPU
_SLOTS = 16  # for tasks of reading, and of writing; each holds a task's pixels, one image after another
_FILE_BYTES = 3 * 2**20  # only what is written to takes memory
_PHOTOS, _MASKS = 0, 1

Pixels = NDArray[np.uint8]
_Read = tuple[tuple[int, ...], Shape]  # the shape of the pixels in a slot, and the image's own
_Write = tuple[PhotoFile, Pixels | tuple[int, ...], list[float]]  # the pixels, or their shape in a slot

_inherited: Processes  # in a worker


class Processes:
    """A context. It must be entered before any thread is started, as it forks."""

    def __init__(self, reader: Reader, writer: ImageWriter) -> None:
        self.reader, self.writer = reader, writer
        memory = mmap.mmap(-1, 2 * _SLOTS * _TASK_FILES * _FILE_BYTES)
        self._slots = np.frombuffer(memory, np.uint8).reshape(2, _SLOTS, -1)

    def __enter__(self) -> Self:
        count = min(_MAX_PROCESSES, os.cpu_count() or 1)
        # A fresh process would spend seconds importing torch.
        self._workers = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (self,))
        self._workers.submit(os.getpid)  # the first task starts them all
        self._carriers = ThreadPoolExecutor(2 * _SLOTS)  # one waits on each task, and copies its pixels
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._carriers.shutdown()

    def slot(self, kind: int, task: int) -> Pixels:
        return self._slots[kind, task % _SLOTS]

    def read(self, paths: Sequence[Path], device: torch.device) -> Iterator[Photo | Path]:
        """Each photo on `device`. One that is large, faulty or worth a warning is left to the caller."""

        def carry(task: int, some: Sequence[Path]) -> tuple[Sequence[Path], list[_Read | None], Tensor]:
            found = self._workers.submit(_read, task, some).result()
            size = sum(math.prod(each[0]) for each in found if each)
            pixels = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
            pixels.numpy()[...] = self.slot(_PHOTOS, task)[:size]
            return some, found, pixels

        tasks = (
            (self._carriers.submit(carry, task, paths[start : start + _TASK_FILES]), 0)
            for task, start in enumerate(range(0, len(paths), _TASK_FILES))
        )
        for some, found, pixels in in_order(tasks, _SLOTS - 1, early=False):
            sizes = [math.prod(each[0]) if each else 0 for each in found]
            # Copies, since a photo that waits for others of its shape would hold its whole task's.
            parts = torch.ops.aten.split_with_sizes_copy(pixels.to(device, non_blocking=True), sizes)
            for path, each, part in zip(some, found, parts, strict=True):
                if each is None:
                    yield path
                else:
                    (height, width, bands), shape = each
                    yield Photo(part.as_strided((bands, height, width), (1, width * bands, bands)), shape)

    def write(self, results: Iterable[tuple[PhotoFile, Finished]]) -> Iterator[Written]:
        def carry(task: int, some: list[tuple[PhotoFile, Finished]]) -> list[Written | OSError]:
            room, orders = self.slot(_MASKS, task), list[_Write]()
            for file, (_, mask, confidence, tags) in some:
                shape, size = (2, *mask.shape), 2 * mask.size
                fits = size <= _FILE_BYTES
                pixels = np.stack([mask, confidence], out=room[:size].reshape(shape) if fits else None)
                orders.append((file, shape if fits else pixels, tags.tolist()))
                room = room[size * fits :]
            return self._workers.submit(_write, task, orders).result()

        def tasks() -> Iterator[tuple[Future[list[Written | OSError]], int]]:
            some, numbers = [], itertools.count()
            for result in results:
                some.append(result)
                if len(some) == _TASK_FILES or 2 * result[1].mask.size > _FILE_BYTES:
                    yield self._carriers.submit(carry, next(numbers), some), result[1].mask.size
                    some = []
            yield self._carriers.submit(carry, next(numbers), some), 0

        for entry in itertools.chain.from_iterable(in_order(tasks(), _SLOTS - 1)):
            if isinstance(entry, OSError):
                raise entry
            yield entry


def _read(task: int, paths: Sequence[Path]) -> list[_Read | None]:
    found: list[_Read | None] = [None] * len(paths)
    room = _inherited.slot(_PHOTOS, task)
    for index, path in enumerate(paths):
        with contextlib.suppress(ValueError, OSError, ImportError, Warning), warnings.catch_warnings():
            warnings.simplefilter("error")
            shape = photo_size(path)
            if 3 * math.prod(shape) <= _FILE_BYTES * _inherited.reader.reduction(path, shape) ** 2:
                pixels = _inherited.reader.read_file(path, shape).pixels.permute(1, 2, 0).numpy()
                room[: pixels.size].reshape(pixels.shape)[...] = pixels
                found[index], room = (pixels.shape, shape), room[pixels.size :]
    return found


def _write(task: int, some: list[_Write]) -> list[Written | OSError]:
    """What was written, up to the first fault, so that the tables can list it."""
    entries: list[Written | OSError] = []
    room = _inherited.slot(_MASKS, task)
    try:
        for file, given, tags in some:
            if isinstance(given, tuple):
                given, room = room[: math.prod(given)].reshape(given), room[math.prod(given) :]
            mask, confidence = given
            entries.append(_inherited.writer.write(file, mask, confidence, tags))
    except OSError as error:
        entries.append(error)
    return entries


def _start(processes: Processes) -> None:
    global _inherited
    _inherited = processes
    serve_parent()
