"""A run's folder: its files, its lock, and writes that a kill or a full disk cannot tear."""

import contextlib
import itertools
import os
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout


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


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other commands out. The system lets go when the process ends, by any means."""
    if folder.is_file():
        raise NotADirectoryError(f"out='{folder}' is a file. Give a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=1)  # The ranks of a killed run take a moment to follow it.
    except Timeout:
        raise BlockingIOError(
            f"Another run is writing to {folder}. Wait for it to end, or choose another out=."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows keeps an open file, and filelock removes it there.
            os.unlink(lock.lock_file)
        lock.release()


@contextlib.contextmanager
def claim_folder(command: str, out: str | None, overwrite: bool, names: Sequence[str] = ()) -> Iterator[Path]:
    """Check, create and lock `out`, or a new folder. Other ranks than the first touch nothing."""
    if not is_first_rank():
        yield Path(out or f"outputs/{command}/{timestamp()}")
        return
    with locked(folder := Path(out or new_folder(command))):
        found = sorted(name for name in os.listdir(folder) if name != ".lock" and name in (names or [name]))
        if found and not overwrite:
            raise FileExistsError(
                f"'{folder}' already holds {found[0]}. Choose another out=, or add overwrite=true."
            )
        yield folder


class RunFolder:
    """Names what a run writes. Other files in the folder are never touched."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoint = self.path / "checkpoints" / "last.ckpt"
        self.config = self.path / "config.yaml"
        self.provenance = self.path / "provenance.json"
        self.history = self.path / "metrics.csv"
        self.scores = self.path / "metrics.json"
        self.report = self.path / "report.html"
        self.pictures = self.path / "pictures"
        self.wandb = self.path / "wandb"
        self.tensorboard = self.path / "tensorboard"

    @property
    def has_started(self) -> bool:
        return self.config.is_file() or self.checkpoint.is_file()

    @property
    def resume_argument(self) -> str:
        return shlex.quote(f"resume={self.path}")

    def _results(self) -> list[Path]:
        return [self.scores, self.report, self.pictures]

    def _outputs(self) -> list[Path]:
        logs = [self.history, self.wandb, self.tensorboard]
        # Provenance comes last, so that a folder that is half cleared is still known as a run's.
        return [self.checkpoint, self.config, *logs, *self._results(), self.provenance]

    def refuse_users_folders(self) -> None:
        """A `pictures` folder that no run made may well hold the user's photos."""
        if self.provenance.exists() or self.checkpoint.exists():
            return
        if found := [path for path in self._outputs() if path.is_dir()]:
            raise FileExistsError(
                f"{found[0]} was not made by a training run, and a run would replace it. Choose another out=."
            )

    def refuse_earlier_run(self) -> None:
        if found := [path for path in self._outputs() if path.exists()]:
            raise FileExistsError(
                f"{self.path} already holds {found[0].relative_to(self.path)} from an earlier run. Continue "
                f"it with {self.resume_argument}, replace it with overwrite=true, or choose another out=."
            )

    def remove_earlier_run(self) -> None:
        _remove(self._outputs())

    def remove_results(self) -> None:
        """Scores and pictures belong to one checkpoint, so they go when training goes on."""
        _remove(self._results())


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
