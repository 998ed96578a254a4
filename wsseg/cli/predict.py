"""The command that turns images into masks, overlays, tags, boxes and measurements."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from wsseg.cli.command import Command, Job, import_quickly
from wsseg.cli.stored_data import data_to_read
from wsseg.config.command import CheckpointKeys, DeviceKeys, OutputKeys, Values, section
from wsseg.config.data import DATA_SETTINGS, PixelSettings
from wsseg.config.fields import Positive
from wsseg.config.inference import InferenceSettings
from wsseg.progress import say

if TYPE_CHECKING:
    from wsseg.inference.image_files import ImageFile
    from wsseg.inference.predictor import Predictor

ABOUT = """
Predict masks, overlays, tags, boxes and areas for an image, a folder of images, or a split of a run's data.

examples:
  wsseg-predict ckpt=runs/pets input=cat.jpg
  wsseg-predict ckpt=runs/pets input="holiday photos" out=predictions
  wsseg-predict ckpt=runs/pets split=train true_tags=true overlays=false out=pseudo_labels
  wsseg-predict ckpt=runs/fields input=mosaic.tif tile=512 pixel_size=0.5 formats=[geotiff,coco]
"""


@dataclass(frozen=True, kw_only=True)
class PredictSettings(DeviceKeys, OutputKeys, CheckpointKeys):
    inputs: ClassVar = ("input",)

    input: str | None = None
    """An image, or a folder with images in any sub-folders."""
    split: str | None = None
    """In place of `input`: `train`, `val` or `test`, of the run's data or of what `data` names."""
    true_tags: bool = False
    """With `split`, limit each image's mask to its true tags. That gives pseudo-labels."""
    overlays: bool = True
    """Also write each image with its mask and a legend."""
    formats: tuple[str, ...] | None = ()
    """Also write any of `maps`, `coco`, `yolo`, `cvat` and `geotiff`, as in `[coco,cvat]`."""
    pixel_size: Positive | None = None
    """The side of a pixel in a unit of yours, such as 0.05 for mm. Areas are then in that unit squared."""
    data: Values = section(DATA_SETTINGS)
    """With `split`: changes to the run's data, such as `data.root`, or other data."""
    pixels: Values = section(PixelSettings, flat=True, without=("tiff_alpha",))
    """For images of another bit depth, or with other bands, than those that the model was trained on."""
    inference: Values = section(InferenceSettings, flat=True)
    """Test-time settings. null keeps the value that the checkpoint was scored with."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input is None and self.split is None:
            raise ValueError(
                "'input' is required: give an image or a folder, or else a split= of the run's data."
            )
        if self.input is not None and (self.split or self.true_tags or self.data):
            raise ValueError(
                "input= has no tags or splits, so it goes with none of split, true_tags and data. "
                "For a tagged folder, give data=folder data.root=<folder> split=train in its place."
            )


def _run(job: Job[PredictSettings]) -> None:
    import_quickly("wsseg.cli.model")
    from wsseg.cli.model import open_model
    from wsseg.data import printable
    from wsseg.export.annotations import formats_named
    from wsseg.inference import image_files, outputs
    from wsseg.inference.folder import predict_files
    from wsseg.ops import backend_for, use_backend

    settings = job.settings
    kinds: list[type[outputs.Output]] = (
        [outputs.Masks, outputs.Overlays] if settings.overlays else [outputs.Masks]
    )
    kinds += [*formats_named(settings.formats or ()), outputs.Tables]
    files = image_files.list_images(Path(settings.input)) if settings.input else []
    with use_backend(settings.ops):
        predictor, files = (open_model(job.config, settings.device)[1], files) if files else _open_split(job)
        if settings.out is not None:
            image_files.check_destination(files, Path(settings.out))
        backend_for(predictor.device)  # builds the kernels, or says why not, before the work starts
        with job.output([pattern for kind in kinds for pattern in kind.patterns]) as out:
            run = outputs.PredictionRun(predictor, out.work, settings.pixel_size, settings.true_tags)
            predict_files(run, files, kinds)
            for failure in run.failures.values():
                say(printable(failure), sys.stderr)
            done = len(files) - len(run.failures)
            unread = f"{len(run.failures)} of {len(files)} images could not be read. They are named above."
            if run.failures and not done:  # which must not cost an earlier result
                raise ValueError(unread)

    say(f"Predicted {done} of {len(files)} images. The results are in {out.path}")
    if run.failures:
        raise ValueError(unread)


def _open_split(job: Job[PredictSettings]) -> tuple["Predictor", list["ImageFile"]]:
    from wsseg.cli.evaluate import open_model_and_data
    from wsseg.data import sampled_pixel_warnings
    from wsseg.evaluation.matching import in_model_order
    from wsseg.inference.image_files import list_records

    settings = job.settings
    data = data_to_read(settings.data, settings.ckpt) | settings.pixels
    _, predictor, dataset = open_model_and_data(job.config, data)
    predictor.pixels = replace(dataset.pixels, brightness=None)  # These images are read as in scoring.
    records = dataset.split(str(settings.split))
    sampled_pixel_warnings(dataset, records)  # refuses another bit depth
    if not settings.true_tags:
        return predictor, list_records(records, [None] * len(records))
    renumbered = in_model_order(records, dataset.classes, predictor.classes)
    return predictor, list_records(records, [record.tags for record in renumbered])


main = Command("predict", PredictSettings, _run, ABOUT)
