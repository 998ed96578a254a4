"""Predict many files, and write their results."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.inference.image_files import ImageFile
from wsseg.inference.images import Input
from wsseg.inference.outputs import Output, Predicted, PredictionRun
from wsseg.inference.regions import Regions
from wsseg.inference.stream import Finished, Stream
from wsseg.progress import Progress

_LEAST_TO_RECORD = 128


def predict_files(run: PredictionRun, files: Sequence[ImageFile], kinds: Sequence[type[Output]]) -> None:
    """Write these `kinds` of output. A file that cannot be read goes into the run's failures."""
    outputs = [kind(run) for kind in kinds]

    def write(finished: Finished) -> tuple[int, list[Any]]:
        place, result, pixels, maps = finished
        regions = Regions(result.mask, result.confidence)
        image = Predicted(files[place], result, regions, pixels, maps, {"mask": None, "overlay": None})
        return place, [output.write(image) for output in outputs]

    def fail(place: int, error: Exception) -> None:
        run.failures[files[place].name] = str(error)

    def full_maps(_: int, image: Input, maps: Tensor) -> NDArray[np.float16]:
        return run.predictor.full_maps(image, maps, torch.float16)

    take_maps = full_maps if any(output.needs_maps for output in outputs) else None
    sources, true_tags = [file.source for file in files], [file.true_tags for file in files]
    is_long = len(files) >= _LEAST_TO_RECORD or bool(run.predictor.settings.tile)
    stream = Stream(run.predictor, sources, write, fail, true_tags, take_maps, record=is_long)
    written: dict[int, list[Any]] = {}  # for each place, each output's part
    try:
        with Progress("Predicting", len(files)) as task, contextlib.closing(stream.outcomes()) as outcomes:
            for place, parts in outcomes:
                written[place] = parts
                task.done = len(written) + len(run.failures)
        run.is_complete = True
    finally:
        for column, output in enumerate(outputs):
            output.finish([(files[place], written[place][column]) for place in sorted(written)])
