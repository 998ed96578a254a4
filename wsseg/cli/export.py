"""The command that turns a checkpoint into an ONNX file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

from wsseg.cli.command import Command, Job, import_quickly
from wsseg.config.command import CheckpointKeys, OutputKeys, Values, section
from wsseg.config.data import PixelSettings
from wsseg.config.inference import InferenceSettings

if TYPE_CHECKING:
    from torch import Tensor

    from wsseg.data import PixelFormat

ABOUT = """
Export a checkpoint as model.onnx: images of any size in, the masks of wsseg-predict out.

examples:
  wsseg-export ckpt=runs/pets out=shipped
  wsseg-export ckpt=runs/pets out=quick scales=1 flip=false refine=false
  wsseg-export ckpt=runs/pets out=small precision=int8 images=photos
"""

_SAMPLES = 32

Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True)
class ExportSettings(OutputKeys, CheckpointKeys):
    inputs: ClassVar = ("images",)

    precision: Literal["fp32", "fp16", "int8"] = "fp32"
    """Of the network."""
    images: str | None = None
    """Typical images, to calibrate int8 and to measure the change in masks. null: the run's own."""
    pixels: Values = section(PixelSettings, flat=True, without=("tiff_alpha",))
    """For images of another bit depth, or with other bands, than those that the model was trained on."""
    inference: Values = section(InferenceSettings, flat=True, without=("tile", "sharpen"))
    """Test-time settings. null keeps the value that the checkpoint was scored with."""


def _run(job: Job[ExportSettings]) -> None:
    import_quickly("wsseg.cli.model")
    from wsseg.cli.model import open_model
    from wsseg.export.onnx import NOT_IN_GRAPH, export_onnx, require_onnx

    config, precision = job.config, job.settings.precision
    require_onnx()
    import_quickly("wsseg.export.tracing")
    checkpoint, predictor = open_model(config, "cpu", **NOT_IN_GRAPH)
    images: Iterator[Tensor] = iter(())
    if job.settings.images is not None or precision != "fp32":
        images = _sample(job.settings.images, checkpoint, predictor.pixels)
    with job.output(["model.onnx"]) as out:
        change = export_onnx(predictor, out.work / "model.onnx", precision, images)
    path = out.path / "model.onnx"

    settings = " ".join(f"{key}={value}" for key, value in predictor.settings.as_dict().items())
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB), with {settings.lower().replace(', ', ',')}")
    stored = checkpoint["wsseg"]["inference"]
    if left_out := [f"{key}={stored[key]}" for key in NOT_IN_GRAPH if stored.get(key)]:
        print(f"The graph leaves out the checkpoint's {' and '.join(left_out)}, which wsseg-predict applies.")
    if change and change.objects is None:
        print(
            f"Nothing is found in the {change.images} images, so no change was measured. Give other images=."
        )
    elif change:
        print(
            f"Against PyTorch in fp32, on {change.images} images, {precision} changes {change.pixels:.2%} of "
            f"all pixels, and {change.objects:.2%} of those on objects."
        )


def _sample(images: str | None, checkpoint: Mapping[str, Any], pixels: PixelFormat) -> Iterator[Tensor]:
    """Some images from under `images`, or else of those that the run trained on."""
    from wsseg.data import RunSplit, open_dataset, read_image
    from wsseg.inference.image_files import list_images

    if images is not None:
        return (read_image(str(file.source), pixels).image for file in _spread(list_images(Path(images))))
    try:
        data = checkpoint["wsseg"]["config"]["data"]
        records = open_dataset(data, pixels, RunSplit.from_checkpoint(checkpoint)).split("train")
    except (KeyError, ValueError, OSError) as error:
        raise ValueError(
            "fp16 and int8 are measured on images, and the run's own cannot be read here. "
            "Add images=<a folder of typical images>."
        ) from error
    return (record.read_photo() for record in _spread(records))


def _spread(items: Sequence[Item]) -> list[Item]:
    count = min(_SAMPLES, len(items))
    return [items[index * len(items) // count] for index in range(count)]


main = Command("export", ExportSettings, _run, ABOUT)
