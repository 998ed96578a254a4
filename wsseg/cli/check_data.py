"""wsseg-check: one report of a data set's classes, splits and faults."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from wsseg.cli.command import Command, Job
from wsseg.config.command import CommandSettings, Values, section, with_reader
from wsseg.config.data import DATA_SETTINGS
from wsseg.config.fields import PositiveCount
from wsseg.files import output_folder

ABOUT = """Say how the data is read, count each class and split, and list every fault and unread file.

examples:
  wsseg-check data.root=photos
  wsseg-check data.root=photos decode=true
  wsseg-check data.root=scans data.table=labels.csv "data.negative_tags=[No Finding]"
  wsseg-check data.root=photos data.train_masks=cvat.zip draw=look
  wsseg-check data=voc data.root=VOCdevkit
  wsseg-check data=coco data.root=coco

With no other data=, data.root holds an export of YOLO, Roboflow, CVAT or Hugging Face, a set like MVTec AD,
one folder for each class, or images with a tags.csv:
  image,tags
  garden/001.jpg,"cat,dog"
  garden/002.jpg,
"""


@dataclass(frozen=True, kw_only=True)
class CheckSettings(CommandSettings):
    data: Values = section(DATA_SETTINGS)
    """The data set, as `wsseg-train` takes it."""
    decode: bool = False
    """Also decode every image in full, which finds damage in the middle of a file but is slower."""
    draw: str | None = None
    """A folder to draw the labels into, over their images: those to learn from, and those to score against.
    It replaces the pictures that an earlier check drew there."""
    draw_count: PositiveCount = 50
    """The most pictures of each of the two kinds."""


def _run(job: Job[CheckSettings]) -> None:
    from wsseg.data import check_dataset, open_dataset
    from wsseg.data.check.pictures import PICTURES, draw_labels

    settings = job.settings
    images = open_dataset(with_reader(settings.data))
    report = check_dataset(images, decode=settings.decode)
    print(report, end="\n\n", flush=True)
    if settings.draw is not None:
        patterns = [f"{name}/**/*.jpg" for name in PICTURES]
        with output_folder(Path(settings.draw).expanduser(), "check", patterns, overwrite=True) as folder:
            count = draw_labels(images, folder.work, settings.draw_count)
        print(f"Drew the labels of {count:,} images in {folder.path}.")
    if report.errors:
        raise ValueError(
            f"The data is not ready for training: fix the {_counted(report.errors, 'error')} above."
        )
    caveat = f", with {_counted(report.warnings, 'warning')} worth a look" if report.warnings else ""
    print(f"The data is ready for training{caveat}.")


def _counted(messages: Sequence[str], noun: str) -> str:
    return f"{len(messages):,} {noun}{'s' if len(messages) > 1 else ''}"


main = Command("check", CheckSettings, _run, ABOUT)
