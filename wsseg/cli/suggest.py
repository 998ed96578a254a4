"""wsseg-suggest: which training images to label next, and which tags to check."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from wsseg.cli.command import Command, Job, import_quickly
from wsseg.cli.evaluate import open_model_and_data
from wsseg.cli.stored_data import data_to_read
from wsseg.config.command import CheckpointKeys, DeviceKeys, OutputKeys, Values, section
from wsseg.config.data import DATA_SETTINGS
from wsseg.config.fields import Range
from wsseg.progress import say

ABOUT = """
Rank a run's training images: label_next.csv lists those whose masks would teach the most, and
doubtful_tags.csv those whose tags are probably wrong. Each comes with a contact sheet.

examples:
  wsseg-suggest ckpt=outputs/run
  wsseg-suggest ckpt=outputs/run count=30 formats=[cvat] out=outputs/to_label
  wsseg-suggest ckpt=outputs/run data.train_masks=masks_so_far
"""


@dataclass(frozen=True, kw_only=True)
class SuggestSettings(DeviceKeys, OutputKeys, CheckpointKeys):
    data: Values = section(DATA_SETTINGS)
    """The run's own, unless `data=` or these keys say otherwise."""
    count: Annotated[int, Range(1, 2000)] = 10
    """How many images to label. Those that `data.train_*` has labels for are passed over."""
    formats: tuple[Literal["cvat"], ...] = ()
    """`[cvat]` also writes cvat.zip: the images to label, each with the model's mask as a draft."""


def _run(job: Job[SuggestSettings]) -> None:
    settings = job.settings
    import_quickly("wsseg.cli.model")
    from wsseg.data import printable
    from wsseg.evaluation import suggestions
    from wsseg.evaluation.matching import in_model_order
    from wsseg.ops import use_backend

    with use_backend(settings.ops):
        data = data_to_read(settings.data, settings.ckpt)
        checkpoint, predictor, dataset = open_model_and_data(job.config, data)
        side = checkpoint["wsseg"]["config"].get("data", {}).get("crop_size")
        records = in_model_order(dataset.split("train"), dataset.classes, predictor.classes)
        if len(records) < 2:
            raise ValueError("The train split needs at least two images to compare.")
        with job.output(
            [*suggestions.SUGGESTION_NAMES, *[suggestions.ARCHIVE] * bool(settings.formats)]
        ) as out:
            chosen = suggestions.write_suggestions(out.work, predictor, records, settings.count, side)
            if settings.formats and chosen:
                suggestions.write_archive(out.work / suggestions.ARCHIVE, predictor, chosen)

    if not chosen:
        say("Every training image has labels already.")
    else:
        say(f"Label these {len(chosen):,} images next: {out.path / 'label_next.csv'} (and .jpg)")
        if left_out := suggestions.classes_left_out(predictor.classes, records, chosen):
            say(f"  They leave out {printable(left_out)}: raise count=.")
        if settings.formats:
            say(f"  Import them into CVAT as 'Segmentation mask 1.1': {out.path / suggestions.ARCHIVE}")
    say(f"Check the tags from the top of {out.path / 'doubtful_tags.csv'} (and .jpg)")


main = Command("suggest", SuggestSettings, _run, ABOUT)
