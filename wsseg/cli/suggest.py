"""wsseg-suggest: which training images to label next, and which tags to check."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from wsseg.cli.command import Command, Job, import_quickly
from wsseg.cli.evaluate import open_model_and_data
from wsseg.cli.stored_data import data_to_read
from wsseg.config.command import CheckpointKeys, DeviceKeys, OutputKeys, Values, section
from wsseg.config.data import DATA_SETTINGS
from wsseg.config.fields import Range

ABOUT = """
Rank a run's training images: label_next.csv lists those whose masks would teach the most, and
doubtful_tags.csv those whose tags are probably wrong. Each comes with a contact sheet.

examples:
  wsseg-suggest ckpt=outputs/run
  wsseg-suggest ckpt=outputs/run count=30 out=outputs/to_label
  wsseg-suggest ckpt=outputs/run data.train_masks=masks_so_far
"""


@dataclass(frozen=True, kw_only=True)
class SuggestSettings(DeviceKeys, OutputKeys, CheckpointKeys):
    data: Values = section(DATA_SETTINGS)
    """The run's own, unless `data=` or these keys say otherwise."""
    count: Annotated[int, Range(1, 2000)] = 10
    """How many images to label. Those that `data.train_*` has labels for are passed over."""


def _run(job: Job[SuggestSettings]) -> None:
    settings = job.settings
    import_quickly("wsseg.cli.model")
    from wsseg.evaluation.matching import in_model_order
    from wsseg.evaluation.suggestions import SUGGESTION_NAMES, write_suggestions
    from wsseg.ops import use_backend

    with use_backend(settings.ops):
        _, predictor, photo_set = open_model_and_data(job.config, data_to_read(settings.data, settings.ckpt))
        records = in_model_order(photo_set.split("train"), photo_set.classes, predictor.classes)
        if len(records) < 2:
            raise ValueError("The train split needs at least two images to compare.")
        with job.output(SUGGESTION_NAMES) as out:
            summary = write_suggestions(
                out.work, predictor.with_settings(sharpen=None), records, settings.count
            )
        print(summary.replace(str(out.work), str(out.path)))


main = Command("suggest", SuggestSettings, _run, ABOUT)
