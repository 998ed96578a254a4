"""All that a rank needs to carry out a run, as values that can be sent to another process."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsseg.config.command import Values
from wsseg.data import PhotoSet
from wsseg.training.datamodule import TaggedDataModule
from wsseg.training.run.folder import Resumed
from wsseg.training.run.hardware import Hardware


@dataclass(frozen=True)
class Plan:
    config: Values  # resolved
    requested: Values  # what the user set
    hardware: Hardware
    data: TaggedDataModule
    images: PhotoSet
    fingerprints: dict[str, str]  # of the splits "train" and "val"
    part: Callable[[str], Any]  # builds what a key of the config gives by `_target_`, if anything
    to_yaml: Callable[[Values], str]
    out: Path | None  # None: a new folder
    overwrite: bool
    resumed: Resumed
    notices: list[str]  # of what has changed since the run that it resumes
    program: str  # how the user starts the command
    arguments: tuple[str, ...]
    sweep: str | None
