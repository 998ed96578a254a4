"""The command that turns photos into masks, overlays, tags and boxes."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from wsseg.cli.command import Command, Job, import_quickly
from wsseg.config.command import CheckpointKeys, DeviceKeys, OutputKeys, Values, section
from wsseg.config.inference import InferenceSettings

ABOUT = """
Predict masks, overlays, tags and boxes for a photo or a folder of photos.

examples:
  wsseg-predict ckpt=runs/pets input=cat.jpg
  wsseg-predict ckpt=runs/pets input="holiday photos" out=predictions
  wsseg-predict ckpt=runs/pets input=photos scales=1 flip=false refine=false overlays=false
  wsseg-predict ckpt=runs/fields input=mosaic.tif tile=512 formats=[geotiff,coco]
"""
_ALWAYS_WRITTEN = ("masks/**/*.png", "predictions.json", "predictions.csv")
_FORMAT_FILES = {
    "coco": ["coco.json"],
    "yolo": ["yolo/labels/**/*.txt", "yolo/data.yaml"],
    "cvat": ["cvat.zip"],
    "geotiff": ["geotiff/**/*.tif"],
}


@dataclass(frozen=True, kw_only=True)
class PredictSettings(DeviceKeys, OutputKeys, CheckpointKeys):
    inputs: ClassVar = ("input",)

    input: str
    """An image, or a folder with images in any sub-folders."""
    overlays: bool = True
    """Also write each image with its mask and a legend."""
    formats: tuple[str, ...] | None = ()
    """Also write any of `coco`, `yolo`, `cvat` and `geotiff`, as in `[coco,cvat]`."""
    inference: Values = section(InferenceSettings, flat=True)
    """Test-time settings. null keeps the value that the checkpoint was scored with."""


def _run(job: Job[PredictSettings]) -> None:
    import_quickly("wsseg.cli.model")
    from wsseg.cli.model import open_model
    from wsseg.data.classes import printable
    from wsseg.export.annotations import checked_formats, write_formats
    from wsseg.inference import folder, photo_files
    from wsseg.ops import backend_for, use_backend

    settings = job.settings
    formats = checked_formats(list(settings.formats or ()))
    files = photo_files.list_photos(Path(settings.input))
    if settings.out is not None:
        photo_files.check_destination(files, Path(settings.out), formats)
    patterns = [*_ALWAYS_WRITTEN, *(pattern for name in formats for pattern in _FORMAT_FILES[name])]
    patterns += ["overlays/**/*.jpg"] if settings.overlays else []
    with use_backend(settings.ops):
        predictor = open_model(job.config, settings.device)[1]
        backend_for(predictor.device)  # builds the kernels, or says why not, before the work starts
        with job.output(patterns) as out:
            results = folder.predict_photos(predictor, files, out.work, overlays=settings.overlays)
            write_formats(results, formats)

    failures = results.failures
    print(f"Predicted {len(files) - len(failures)} of {len(files)} photos. The results are in {out.path}")
    if failures:
        print(*map(printable, failures.values()), sep="\n", file=sys.stderr)
        raise ValueError(f"{len(failures)} of {len(files)} photos could not be read. They are named above.")


main = Command("predict", PredictSettings, _run, ABOUT)
