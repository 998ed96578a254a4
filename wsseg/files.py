"""The one rule for users' files, and writes that a kill or a full disk cannot tear.

A command replaces or deletes only files that wsseg recorded as its own and that are unchanged since, and
only once the new result is complete. Any other file in its way stops it before the work starts. Where that
is too late, or a kill left no time to record a file, the file is moved to a folder `kept_<date>_*`.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

RECORD = ".wsseg.json"
LOCK = ".wsseg.lock"  # It is emptied and deleted, so its name must be no other program's.
SECONDS_FOR_A_LOCK = 1  # The ranks of a killed run take a moment to follow it.

# For each folder that a command is writing to, a file that its threads and forked workers all append to.
_journals: dict[Path, BinaryIO] = {}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which then replaces `path` whole or not at all.

    The draft lies beside it, as a rename cannot cross file systems.
    """
    draft = path.with_name(f".{path.name}.partial")
    try:
        if not path.parent.is_dir():  # Even a failing mkdir locks the folder against other workers.
            path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        for folder, journal in list(_journals.items()):
            if path.is_relative_to(folder):
                entry = json.dumps([path.relative_to(folder).as_posix(), _digest(draft)])
                journal.write(f"{entry}\n".encode())
        draft.replace(path)
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        if not isinstance(error, OSError):
            raise
        kept = " The previous one is whole." if path.exists() else ""
        raise OSError(f"Could not write {path}: {error.strerror or error}.{kept}") from error


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """As `replacing`, and on the disk when the block ends."""
    with replacing(path) as draft, draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes) -> None:
    with writing_atomically(path) as file:
        file.write(content)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other commands out. The system lets go when the process ends, by any means."""
    if folder.is_file():
        raise NotADirectoryError(f"out='{folder}' is a file. Give a folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=SECONDS_FOR_A_LOCK)
    except Timeout:
        raise BlockingIOError(
            f"Another run is writing to {folder}. Wait for it to end, or choose another out=."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows keeps an open file, and filelock removes it there.
            os.unlink(lock.lock_file)
        lock.release()
        if is_new:
            with suppress(OSError):  # Only if nothing was written.
                folder.rmdir()


@contextmanager
def output_folder(
    path: Path, command: str, patterns: Collection[str], overwrite: bool = False
) -> Iterator["OutputFolder"]:
    """Lock `path` for one result of `command`, whose files match the glob `patterns`.

    Write them with `replacing`, under the folder's `work`. That is `path` itself, unless an earlier result
    lies there: then it is a draft, which takes that whole result's place if the block ends without an error.

    Example:
        >>> with output_folder(Path("out"), "predict", ["masks/**/*.png", "predictions.json"]) as folder:
        ...     (folder.work / "predictions.json").write_text("{}")
    """
    with locked(path):
        folder = OutputFolder(path, command)
        if not folder.check(patterns, overwrite):
            with folder.recording(), folder.journal():
                yield folder
            return
        folder.discard_draft()
        folder.work = folder.draft
        folder.work.mkdir()
        try:
            yield folder
        except BaseException:
            folder.discard_draft()
            raise
        folder.publish(patterns)


class OutputFolder:
    """A folder, and its record of what wsseg wrote there. Names are relative, with forward slashes."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.command = path, command
        self.work = path  # where the command is to write
        self.draft = path / f".unfinished-{command}"
        self._files: dict[str, tuple[str, str]] = {}  # for each name, its command and its digest
        self._writing: set[str] = set()  # commands that are at work here, or were killed at it
        self._noted: set[str] = set()
        self._kept: Path | None = None
        with suppress(OSError, ValueError, LookupError, TypeError):  # Without a record, nothing is ours.
            record = json.loads((path / RECORD).read_bytes())
            self._files = {name: (by, digest) for name, by, digest in record["files"] if _is_inside(name)}
            self._writing = set(record["writing"])

    def owns(self, name: str) -> bool:
        """Whether wsseg wrote this file, and it is unchanged."""
        return name in self._files and self._files[name][1] == _digest(self.path / name)

    def check(self, patterns: Collection[str], overwrite: bool, unrecorded_ok: bool = False) -> bool:
        """Whether an earlier result lies here. Raises a FileExistsError if it may not be replaced.

        With `unrecorded_ok`, the caller knows the folder as the command's, and files that the record lacks
        will be moved aside.
        """
        found = _find(self.path, patterns)
        for name in () if self.command in self._writing else found:
            if not self.owns(name) and (name in self._files or not unrecorded_ok):
                cause = "has been changed since it was" if name in self._files else "is not recorded as"
                raise FileExistsError(
                    f"{self.path / name} {cause} written by wsseg, so it is never replaced. "
                    "Move it away, or choose another out=."
                )
        earlier = found or self._earlier()
        if earlier and not overwrite:
            raise FileExistsError(
                f"'{self.path}' already holds {earlier[0]}. Choose another out=, or add overwrite=true."
            )
        return bool(earlier)

    @contextmanager
    def journal(self) -> Iterator[None]:
        """Note exactly what `replacing` writes here, so that nothing which a user saves meanwhile is ours."""
        with tempfile.TemporaryFile("a+b", buffering=0) as journal:
            _journals[self.path] = journal
            try:
                yield
            finally:
                del _journals[self.path]
                journal.seek(0)
                for name, digest in map(json.loads, journal.read().splitlines()):
                    self._files[name] = self.command, digest

    @contextmanager
    def recording(self, patterns: Collection[str] = ()) -> Iterator[None]:
        """Save the record however the block ends, with the matching files, which other libraries write."""
        before = {name: _stamp(self.path / name) for name in _find(self.path, patterns)}
        if self.command in self._writing:  # What a killed command rewrote was not changed by the user.
            self._files = {name: entry for name, entry in self._files.items() if self.owns(name)}
        self._writing.add(self.command)
        self._save()
        try:
            yield
        finally:
            for name in set(_find(self.path, patterns)) - self._noted:
                if _stamp(self.path / name) != before.get(name):
                    self.note(name)
            self._writing.remove(self.command)
            with suppress(OSError):  # On a full disk, the record stays as a kill would leave it.
                self._save()

    def note(self, name: str) -> None:
        """Take a finished file's digest now, so that a change made while the command runs is seen as one."""
        if self.work == self.path and (digest := _digest(self.path / name)):
            self._files[name] = self.command, digest
            self._noted.add(name)

    def write(self, name: str, content: bytes) -> None:
        """Write one file under `work`, and record it at once."""
        with writing_atomically(self.work / name) as file:
            file.write(content)
            if self.work == self.path:
                self._keep_unless_owned(name)
        self.note(name)
        self._save()

    def _save(self) -> None:
        files = [[name, *entry] for name, entry in sorted(self._files.items())]
        record = {"files": files, "writing": sorted(self._writing)}
        if any(record.values()):
            write_atomically(self.path / RECORD, json.dumps(record).encode())
        else:
            (self.path / RECORD).unlink(missing_ok=True)

    def publish(self, patterns: Collection[str]) -> None:
        """Put the draft in the place of the earlier result."""
        new = [name for name in _find(self.draft, ["**/*"]) if _is_file_or_link(self.draft / name)]
        stale = {*_find(self.path, patterns), *filter(self.owns, self._earlier())} - set(new)
        self.work = self.path
        with self.recording(), self.journal():
            for name in new:
                with replacing(self.path / name) as target:
                    shutil.move(self.draft / name, target)
                    self._keep_unless_owned(name)
            self._remove(stale)
        self.discard_draft()

    def discard_draft(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)

    def remove(self, patterns: Collection[str]) -> None:
        """Of the matching files under `work`, delete those that are wsseg's, and move the others aside."""
        if self.work == self.path:
            self._remove(_find(self.path, patterns))

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._keep_unless_owned(name)
            (self.path / name).unlink(missing_ok=True)
            self._files.pop(name, None)
            self._noted.discard(name)
            with suppress(OSError):  # Only empty folders go.
                for parent in Path(name).parents[:-1]:
                    (self.path / parent).rmdir()

    def copy_changed(self, names: Iterable[str]) -> None:
        """Before the command carries on in these files, copy aside those that the user has changed."""
        for name in names:
            if name in self._files and (self.path / name).is_file() and not self.owns(name):
                shutil.copy2(self.path / name, self._place_to_keep(name))

    def _keep_unless_owned(self, name: str) -> None:
        if os.path.lexists(self.path / name) and not self.owns(name):
            shutil.move(self.path / name, self._place_to_keep(name))

    def _place_to_keep(self, name: str) -> Path:
        if self._kept is None:
            self._kept = Path(tempfile.mkdtemp(prefix=time.strftime("kept_%Y-%m-%d_"), dir=self.path))
            shutil.copymode(self.path, self._kept)
            warnings.warn(f"Files that may be yours, such as {name}, are kept in {self._kept}.", stacklevel=1)
        (self._kept / name).parent.mkdir(parents=True, exist_ok=True)
        return self._kept / name

    def _earlier(self) -> list[str]:
        """What is left of the command's earlier result."""
        names = (name for name, (command, _) in self._files.items() if command == self.command)
        return [name for name in names if os.path.lexists(self.path / name)]


def _find(folder: Path, patterns: Collection[str]) -> list[str]:
    paths = {path for pattern in patterns for path in folder.glob(pattern)}
    # macOS leaves a `._` twin beside each file on a drive of another system.
    return sorted(path.relative_to(folder).as_posix() for path in paths if not path.name.startswith("._"))


def _is_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_file_or_link(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def _digest(path: Path) -> str | None:
    """Of the content alone, so that a folder's record holds for its copies. None for a folder, or nothing."""
    if path.is_symlink():
        return f"link to {os.readlink(path)}"
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:20]
    return None
