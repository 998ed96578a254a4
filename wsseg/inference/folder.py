"""Predict many files: workers read and write them, while the main thread feeds the network.

At a GPU's pace, threads hold the interpreter too long, so there the workers are processes.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.data import photo_size
from wsseg.inference.image_files import ImageFile
from wsseg.inference.images import UNREADABLE, Input, Source
from wsseg.inference.outputs import Output, Predicted, PredictionRun
from wsseg.inference.prediction import Result, cleaned
from wsseg.inference.regions import Regions
from wsseg.inference.transfers import pinned
from wsseg.progress import Progress
from wsseg.workers import CAN_FORK, Workers, map_ahead

_LEAST_FILES_TO_FORK = 128
_TASK_FILES = 16  # handing a task over takes the interpreter from the thread that feeds the GPU
_TASK_PIXELS = 2**22  # in the masks of one task
_MOST_PIXELS = 2**20  # that an image must keep, if a process is to read it; threads do as well on larger ones
_TASKS_AHEAD = 16


class _Draft(NamedTuple):
    place: int  # among the files
    result: Result
    pixels: Tensor | None
    maps: NDArray[np.float16] | None


class _Written(NamedTuple):
    place: int
    parts: list[Any]  # one for each output


# The pixels of a task's images, one after another; and each image, with the (h, w) of its pixels.
_Packed = tuple[Tensor, list[tuple[Input, tuple[int, int]] | None]]


def predict_files(
    run: PredictionRun,
    files: Sequence[ImageFile],
    kinds: Sequence[type[Output]],
) -> None:
    """Write these `kinds` of output. A file that cannot be read goes into the run's failures."""
    job = _Job(run, files, [kind(run) for kind in kinds])
    written: list[_Written] = []
    with (
        contextlib.ExitStack() as cleanup,
        Workers(forked=[job.read, job.write] if job.forks else []) as workers,
        Progress("Predicting", len(files)) as task,
    ):
        cleanup.callback(job.finish, written)
        ahead = _TASKS_AHEAD if job.device.type == "cuda" else 2
        try:
            tasks = job.tasks(job.drafts(workers))
            for done in itertools.chain.from_iterable(workers.map(job.write, tasks, ahead, _bytes_in)):
                written.append(done)
                task.done = len(written) + len(run.failures)
        finally:
            workers.wind_down()  # so that no file is left half written
        run.is_complete = True


class _Job:
    def __init__(self, run: PredictionRun, files: Sequence[ImageFile], outputs: list[Output]) -> None:
        self.run, self.files, self.outputs = run, files, outputs
        self.device, self.reader = run.predictor.device, run.predictor.reader
        self.forks = _processes_pay(self.device, len(files))

    # In the main thread

    def drafts(self, workers: Workers) -> Iterator[_Draft]:
        predictor, needs_maps = self.run.predictor, any(output.needs_maps for output in self.outputs)
        sources = self._from_processes(workers) if self.forks else (file.source for file in self.files)
        waiting: dict[int, tuple[int, Input | None]] = {}  # by their numbers in the stream
        numbers = itertools.count()

        def readable() -> Iterator[Input]:
            for index, image in enumerate(self.reader.read_ahead(sources, self.device)):
                if isinstance(image, Exception):
                    self.run.failures[self.files[index].name] = str(image)
                else:
                    image = image._replace(true_tags=self.files[index].true_tags)
                    waiting[next(numbers)] = index, image if needs_maps or not self.forks else None
                    yield image

        is_long = self.forks or bool(predictor.settings.tile)
        for result in predictor.drafts(readable(), maps=needs_maps, ordered=False, record=is_long):
            index, image = waiting.pop(result.number)
            maps = predictor.full_maps(image, result.maps, torch.float16) if image and needs_maps else None
            # A process decodes the image again, which spares the main thread the handing over.
            pixels = image.pixels if image and not (self.forks or image.reduced_from) else None
            yield _Draft(index, result._replace(maps=None), pixels, maps)

    def tasks(self, drafts: Iterable[_Draft]) -> Iterator[list[_Draft]]:
        task, pixels = [], 0
        for draft in drafts:
            task.append(draft)
            pixels += draft.result.mask.size
            if not self.forks or len(task) == _TASK_FILES or pixels >= _TASK_PIXELS:
                yield task
                task, pixels = [], 0
        yield task

    def finish(self, written: list[_Written]) -> None:
        written.sort(key=lambda done: done.place)
        for column, output in enumerate(self.outputs):
            output.finish([(self.files[done.place], done.parts[column]) for done in written])

    def _from_processes(self, workers: Workers) -> Iterator[Source]:
        """Each image on the device. One that is large or faulty is left to the caller."""

        def pin(packed: _Packed) -> _Packed:
            with torch.cuda.device(self.device):
                return pinned(packed[0]), packed[1]

        starts = range(0, len(self.files), _TASK_FILES)
        tasks = workers.map(self.read, starts, _TASKS_AHEAD)
        files = iter(self.files)
        for pixels, found in map_ahead(pin, tasks, 1, ahead=1) if self.device.type == "cuda" else tasks:
            sizes = [3 * math.prod(each[1]) if each else 0 for each in found]
            # Copies, since an image that waits for others of its shape would hold its whole task's.
            parts = torch.ops.aten.split_with_sizes_copy(pixels.to(self.device, non_blocking=True), sizes)
            for each, part, file in zip(found, parts, files, strict=False):
                yield (
                    each[0]._replace(pixels=part.view(*each[1], 3).permute(2, 0, 1)) if each else file.source
                )

    # In a worker

    def read(self, start: int) -> _Packed:
        """One array for all the pixels, so that each step of their way to the GPU is taken once."""
        arrays, found = [np.empty(0, np.uint8)], list[Any]()
        for file in self.files[start : start + _TASK_FILES]:
            found.append(None)
            with contextlib.suppress(*UNREADABLE):  # the main thread meets the same fault, in its turn
                path = file.source
                if (
                    isinstance(path, Path)
                    and math.prod(self.reader.least_size(path, photo_size(path))) <= _MOST_PIXELS
                ):
                    image = self.reader.read(path)
                    arrays.append(image.pixels.permute(1, 2, 0).numpy())
                    found[-1] = image._replace(pixels=torch.empty(0)), arrays[-1].shape[:2]
        return torch.from_numpy(np.concatenate(arrays, axis=None)), found

    def write(self, task: list[_Draft]) -> list[_Written]:
        written = []
        for index, draft, pixels, maps in task:
            result = cleaned(draft, self.run.predictor.settings)
            names: dict[str, str | None] = {"mask": None, "overlay": None}
            regions = Regions(result.mask, result.confidence)
            image = Predicted(self.files[index], result, regions, pixels, maps, names)
            parts = [output.write(image) for output in self.outputs]
            written.append(_Written(index, parts))
        return written


def _bytes_in(task: list[_Draft]) -> int:
    return sum(
        5 * draft.result.mask.size + (0 if draft.maps is None else draft.maps.nbytes) for draft in task
    )


def _processes_pay(device: torch.device, count: int) -> bool:
    return device.type == "cuda" and count >= _LEAST_FILES_TO_FORK and CAN_FORK
