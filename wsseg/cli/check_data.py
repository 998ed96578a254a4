"""wsseg-check: one report of a data set's classes, splits and faults."""

from collections.abc import Sequence
from dataclasses import dataclass

from wsseg.cli.command import Command, Job, import_quickly
from wsseg.config.command import CommandSettings, Values, section, with_reader
from wsseg.config.data import DATA_SETTINGS

ABOUT = """Say how the data is read, count each class and split, and list every fault and unread file.

examples:
  wsseg-check data=folder data.root=photos
  wsseg-check data=folder data.root=photos decode=true
  wsseg-check data=folder data.root=scans data.table=labels.csv "data.negative_tags=[No Finding]"
  wsseg-check data=folder data.root=photos data.train_masks=cvat.zip
  wsseg-check data=voc data.root=VOCdevkit
  wsseg-check data=coco data.root=coco

For data=folder, data.root holds an export of YOLO, Roboflow, CVAT or Hugging Face, a set like MVTec AD,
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


def _run(job: Job[CheckSettings]) -> None:
    import_quickly("wsseg.data")
    from wsseg.data import check_dataset, open_dataset

    report = check_dataset(open_dataset(with_reader(job.settings.data)), decode=job.settings.decode)
    print(report, end="\n\n", flush=True)
    if report.errors:
        raise ValueError(
            f"The data is not ready for training: fix the {_counted(report.errors, 'error')} above."
        )
    caveat = f", with {_counted(report.warnings, 'warning')} worth a look" if report.warnings else ""
    print(f"The data is ready for training{caveat}.")


def _counted(messages: Sequence[str], noun: str) -> str:
    return f"{len(messages):,} {noun}{'s' if len(messages) > 1 else ''}"


main = Command("check", CheckSettings, _run, ABOUT)
