"""A run's folder: its files, and how a launch takes it without harm to an earlier run or a user's files."""

import contextlib
import itertools
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from wsseg.files import OutputFolder, locked

CHECKPOINT, CONFIG, REQUESTED = "checkpoints/last.ckpt", "config.yaml", "requested.yaml"
PROVENANCE, HISTORY, SPLIT = "provenance.json", "metrics.csv", "split.json"
_STATE = (CHECKPOINT, CONFIG, REQUESTED, PROVENANCE, HISTORY, SPLIT)  # what a resumed run carries on
_WANDB = ("*run-*/**/*", "cache/**/*", "latest-run", "debug*.log")
_LOGS = (*(f"wandb/{pattern}" for pattern in _WANDB), "tensorboard/events.out.*")


def is_first_rank() -> bool:
    """Whether this is rank 0, from what torchrun, Lightning and SLURM set before a process group exists."""
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    return all(os.environ.get(name, "0") == "0" for name in ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def timestamp() -> str:
    return time.strftime("%Y-%m-%d_%H-%M-%S")


def new_folder(command: str) -> Path:
    """Create outputs/<command>/<time>, with a number if another launch has that name."""
    first = Path("outputs", command, timestamp())
    first.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (folder := first if number == 1 else first.with_name(f"{first.name}_{number}")).mkdir()
            break
    return folder


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoint, self.config = self.path / CHECKPOINT, self.path / CONFIG
        self.requested, self.provenance = self.path / REQUESTED, self.path / PROVENANCE
        self.history = self.path / HISTORY

    @property
    def has_started(self) -> bool:
        return self.config.is_file() or self.checkpoint.is_file()

    @property
    def is_a_runs(self) -> bool:
        """Other programs write a config.yaml and a last.ckpt too."""
        return self.provenance.is_file() and b'"launches"' in self.provenance.read_bytes()


class Resumed(NamedTuple):
    """What `resume=` names. For a new run, nothing."""

    folder: Path | None = None  # None for a checkpoint that is not some run's last one
    checkpoint: Path | None = None  # None for a run that was killed before its first save
    out: Path | None = None  # where it ends: `folder`, or the one whose earlier run it is to replace

    @property
    def config_file(self) -> Path | None:
        return path if self.folder and (path := self.folder / CONFIG).is_file() else None

    def goes_on_in(self, out: Path) -> bool:
        return self.out is not None and out.exists() and out.samefile(self.out)


def find_resumed(path: Path) -> Resumed:
    """In a folder, an `overwrite=true` run that was cut short comes before the run that it is to replace."""
    places = [(OutputFolder(path, "train").draft, path), (path, path)]
    places += [(out, out) for out in path.parents[:2] if path in (out / CHECKPOINT, out / "checkpoints")]
    for folder, out in ((RunFolder(folder), out) for folder, out in places):
        if folder.has_started:
            return Resumed(folder.path, folder.checkpoint if folder.checkpoint.is_file() else None, out)
    if not path.exists():
        raise FileNotFoundError(f"resume: there is no file or folder '{path}'.")
    if not path.is_file():
        raise FileNotFoundError(
            f"resume: '{path}' holds neither {CHECKPOINT} nor {CONFIG}. "
            "Give the folder of a run that has started, or a checkpoint."
        )
    return Resumed(checkpoint=path)


def resume_argument(out: Path) -> str:
    return shlex.quote(f"resume={out}")


def check_out(out: Path, overwrite: bool, resumed: Resumed, models: Mapping[str, str | None]) -> None:
    """Refuse what can be refused before the slow imports. `models` are the paths of the run's own sources."""
    if not out.exists():
        return
    with locked(out):
        if resumed.goes_on_in(out):
            return
        _holds_earlier_run(OutputFolder(out, "train"), _STATE, overwrite)
    replaced = [path.resolve() for path in (out, out / "checkpoints", out / CHECKPOINT)]
    for key, path in models.items():
        if path and Path(path).resolve() in replaced and (out / CHECKPOINT).exists():
            raise ValueError(f"The run would overwrite its own {key} in {out}. Choose another out=.")


@contextlib.contextmanager
def claimed(out: Path, overwrite: bool, resumed: Resumed, results: tuple[str, ...]) -> Iterator[OutputFolder]:
    """Lock `out` for a launch whose scores and report match `results`.

    A run that is to replace another is written to a draft, which takes its place when the block has ended
    well. If it is cut short, a draft with a checkpoint stays, and can be resumed.
    """
    files = (*_STATE, *results)
    with locked(out):
        output = OutputFolder(out, "train")
        if resumed.goes_on_in(out):
            replaces = resumed.folder != resumed.out
            output.check(files if replaces else results, overwrite=True, unrecorded_ok=True)
        elif replaces := _holds_earlier_run(output, files, overwrite):
            output.discard_draft()
        if not replaces:
            with output.recording((*files, *_LOGS)):
                output.copy_changed((CHECKPOINT, HISTORY))
                yield output
            return
        output.work = output.draft
        try:
            yield output
        except BaseException:
            if not (output.draft / CHECKPOINT).exists():
                output.discard_draft()
            raise
        output.publish(files)


def _holds_earlier_run(output: OutputFolder, files: tuple[str, ...], overwrite: bool) -> bool:
    """Earlier releases kept no record of a run's files, so those are moved aside and not deleted."""
    is_a_runs = RunFolder(output.path).is_a_runs
    if is_a_runs and not overwrite:
        raise FileExistsError(
            f"{output.path} already holds an earlier run. Continue it with {resume_argument(output.path)}, "
            "replace it with overwrite=true, or choose another out=."
        )
    return output.check(files, overwrite, unrecorded_ok=is_a_runs)
