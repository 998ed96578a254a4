"""All that a rank needs to carry out a run, as values that can be sent to another process."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsseg.training.datamodule import TaggedDataModule
from wsseg.training.run.hardware import Hardware


@dataclass(frozen=True)
class Plan:
    config: dict[str, Any]  # complete, with no word of `out`, `overwrite` or `resume`
    config_yaml: str
    hardware: Hardware
    data: TaggedDataModule
    fingerprints: dict[str, str]  # of the splits "train" and "val"
    part: Callable[[str], Any]  # builds what a key of the config gives by `_target_`, if anything
    out: Path | None  # None: a new folder
    overwrite: bool
    resumed_checkpoint: Path | None
    resumed_folder: Path | None  # where the earlier launches' logs are
    notices: list[str]  # of what has changed since the run that it resumes
    program: str  # how the user starts the command
    arguments: tuple[str, ...]
    sweep: str | None
