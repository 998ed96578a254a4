"""Predict many images: workers read them and use their results, while the main thread feeds the network.

At a GPU's pace, threads hold the interpreter too long, so there the workers are processes.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.data import Record
from wsseg.inference.images import UNREADABLE, Input, Source
from wsseg.inference.prediction import Result, cleaned
from wsseg.inference.predictor import Predictor
from wsseg.inference.transfers import pinned
from wsseg.workers import CAN_FORK, Workers

_LEAST_TO_FORK = 64
_TASK_IMAGES = 16  # handing a task over takes the interpreter from the thread that feeds the GPU
_TASK_PIXELS = 2**22  # in the masks of one task
_MOST_PIXELS = 2**20  # that an image must keep, if a process is to read it; threads do as well on larger ones
_TASKS_AHEAD = 24

Outcome = TypeVar("Outcome")

# The pixels of a task's images, one after another; and each image, with the (h, w) of its pixels.
_Packed = tuple[Tensor, list[tuple[Input, tuple[int, int]] | None]]


class Finished(NamedTuple):
    """An image's result, as a worker gets it."""

    place: int  # among the stream's images
    result: Result
    pixels: Tensor | None  # uint8 (3, H, W), if they are at hand
    maps: NDArray[Any] | None  # what `Stream.take_maps` gave


@dataclasses.dataclass
class Stream(Generic[Outcome]):
    """Images on their way through a predictor.

    Attributes:
        finish: Runs in a worker, so what it changes in memory may be lost. Its outcome should be small.
        fail: Is given the place and the error of each image that cannot be read.
        true_tags: For each image, the indices of the only classes that may enter its mask.
        take_maps: Brings to the CPU what `finish` needs of `Result.maps`, given the place and the image too.
        record: Whether the network runs as CUDA graphs.
    """

    predictor: Predictor
    images: Sequence[Path | Record]
    finish: Callable[[Finished], Outcome]
    fail: Callable[[int, Exception], None]
    true_tags: Sequence[Collection[int] | None] | None = None
    take_maps: Callable[[int, Input, Tensor], NDArray[Any]] | None = None
    record: bool = False

    def __post_init__(self) -> None:
        self._device, self._reader = self.predictor.device, self.predictor.reader
        self._forks = _processes_pay(self._device, len(self.images))

    def outcomes(self) -> Generator[Outcome, None, None]:
        """In any order. Once this has ended or is closed, no worker is at work."""
        ahead = _TASKS_AHEAD if self._device.type == "cuda" else 2
        with Workers(forked=[self._read, self._finish] if self._forks else []) as workers:
            try:
                tasks = self._tasks(self._drafts(workers))
                yield from itertools.chain.from_iterable(workers.map(self._finish, tasks, ahead, _bytes_in))
            finally:
                workers.wind_down()  # so that no file is left half written

    # In the main thread

    def _drafts(self, workers: Workers) -> Iterator[Finished]:
        predictor, take_maps = self.predictor, self.take_maps
        sources = self._from_processes(workers) if self._forks else self.images
        waiting: dict[int, tuple[int, Input | None]] = {}  # by their numbers among the readable images
        numbers = itertools.count()

        def readable() -> Iterator[Input]:
            for place, image in enumerate(self._reader.read_ahead(sources, self._device)):
                if isinstance(image, Exception):
                    self.fail(place, image)
                else:
                    image = image._replace(true_tags=self.true_tags[place] if self.true_tags else None)
                    waiting[next(numbers)] = place, image if take_maps or not self._forks else None
                    yield image

        for result in predictor.drafts(readable(), maps=bool(take_maps), ordered=False, record=self.record):
            place, image = waiting.pop(result.number)
            maps = take_maps(place, image, result.maps) if take_maps else None  # type: ignore[arg-type]
            # A process decodes the image again, which spares the main thread the handing over.
            pixels = image.pixels if image and image.is_as_stored and not self._forks else None
            yield Finished(place, result._replace(maps=None), pixels, maps)

    def _tasks(self, drafts: Iterable[Finished]) -> Iterator[list[Finished]]:
        task, pixels = [], 0
        for done, draft in enumerate(drafts):
            task.append(draft)
            pixels += draft.result.mask.size
            most = min(_TASK_IMAGES, (len(self.images) - done) // _TASK_IMAGES)  # so that all end together
            if not self._forks or len(task) >= most or pixels >= _TASK_PIXELS:
                yield task
                task, pixels = [], 0
        yield task

    def _from_processes(self, workers: Workers) -> Iterator[Source]:
        """Each image on the device. One that is large or faulty is left to the caller."""

        def keep(packed: _Packed) -> _Packed:
            pixels, found = packed[0], [each and (_with_own_no_data(each[0]), each[1]) for each in packed[1]]
            if self._device.type != "cuda":
                return pixels.clone(), found
            with torch.cuda.device(self._device):
                return pinned(pixels), found

        starts, images = range(0, len(self.images), _TASK_IMAGES), iter(self.images)
        for pixels, found in workers.map(self._read, starts, _TASKS_AHEAD, keep=keep):
            sizes = [3 * math.prod(each[1]) if each else 0 for each in found]
            # Copies, since an image that waits for others of its shape would hold its whole task's.
            parts = torch.ops.aten.split_with_sizes_copy(pixels.to(self._device, non_blocking=True), sizes)
            for each, part, unread in zip(found, parts, images, strict=False):
                if each is None:
                    yield unread
                else:
                    image, (height, width) = each
                    yield image._replace(pixels=part.as_strided((3, height, width), (1, 3 * width, 3)))

    # In a worker

    def _read(self, start: int) -> _Packed:
        """One array for all the pixels, so that each step of their way to the GPU is taken once."""
        arrays, found = [np.empty(0, np.uint8)], list[Any]()
        for source in self.images[start : start + _TASK_IMAGES]:
            found.append(None)
            with contextlib.suppress(*UNREADABLE):  # the main thread meets the same fault, in its turn
                if math.prod(self._reader.least_size(source)) <= _MOST_PIXELS:
                    image = self._reader.read(source)
                    arrays.append(image.pixels.permute(1, 2, 0).numpy())
                    found[-1] = image._replace(pixels=None), arrays[-1].shape[:2]  # type: ignore[arg-type]
        return torch.from_numpy(np.concatenate(arrays, axis=None)), found

    def _finish(self, task: list[Finished]) -> list[Outcome]:
        settings = self.predictor.settings
        return [self.finish(draft._replace(result=cleaned(draft.result, settings))) for draft in task]


def _with_own_no_data(image: Input) -> Input:
    return image if image.no_data is None else image._replace(no_data=image.no_data.copy())


def _bytes_in(task: list[Finished]) -> int:
    return sum(5 * each.result.mask.size + (0 if each.maps is None else each.maps.nbytes) for each in task)


def _processes_pay(device: torch.device, count: int) -> bool:
    return device.type == "cuda" and count >= _LEAST_TO_FORK and CAN_FORK
