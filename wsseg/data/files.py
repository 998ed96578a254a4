"""Finding users' files, telling copies, and reading the text ones."""

import hashlib
import io
import json
import os
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

from wsseg.data.faults import parsing
from wsseg.data.limits import MAX_LINE, MAX_ROWS, require_bytes

_SYSTEM_NAMES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_SYSTEM_NAMES |= {"Thumbs.db", "desktop.ini"}
_SAMPLE_BYTES = 1024

Item = TypeVar("Item")
Key = TypeVar("Key")


def fold(text: str) -> str:
    """One spelling for names that differ only in letter case or in how a letter or space is encoded."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())


def texts(given: object) -> list[str]:
    """The value of a key that takes one text, a list of them, or null."""
    return list(map(str, given)) if isinstance(given, list | tuple) else [] if given is None else [str(given)]


def spread(items: Sequence[Item], most: int) -> Sequence[Item]:
    """An evenly spaced sample."""
    return items[:: len(items) // most + 1]


def first_found(results: Iterable[Item | None]) -> Item | None:
    """The first that is neither None nor empty. Those after it are not computed."""
    return next(filter(None, results), None)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def stem_of(name: str) -> str:
    """`a/b.jpg` gives `b`."""
    return os.path.splitext(name.rpartition("/")[2])[0]


def is_system_name(name: str) -> bool:
    """Whether a file or folder with this name is hidden, or kept by an operating system."""
    return name in _SYSTEM_NAMES or (name.startswith(".") and name not in (".", ".."))


def existing_folder(root: str | None, holds: str) -> Path:
    """`data.root` as a folder; `holds` says, for the error, what should be in it."""
    if not root:
        raise ValueError(f"Give data.root=<the folder that holds {holds}>.")
    if not (folder := Path(root).expanduser().absolute()).is_dir():
        fault = "is a file" if folder.exists() else "does not exist"
        raise FileNotFoundError(f"data.root: {folder} {fault}. Give the folder that holds {holds}.")
    return folder


def given_path(key: str, given: str, root: str | Path | None) -> Path:
    """The file or folder that `data.<key>` names: absolute, or from the working folder, or from `root`."""
    path = Path(given).expanduser()
    places = [path, Path(root).expanduser() / path] if root else [path]
    # What belongs to the data set itself is looked for in it first.
    for place in filter(Path.exists, places[::-1] if key in ("table", "masks") else places):
        return place.absolute()
    raise FileNotFoundError(f"data.{key}: {path} does not exist{', here or in data.root' if root else ''}.")


def walk(folder: Path, suffixes: Collection[str] | None = None) -> list[str]:
    """Sorted relative names of the files with these suffixes, or any, without hidden and system files.

    Links to folders are followed, except round a loop.
    """
    names = []
    pending = [(str(folder), "", frozenset({os.path.realpath(folder)}))]
    while pending:
        directory, prefix, ancestors = pending.pop()
        with os.scandir(directory) as entries:
            for entry in entries:
                if is_system_name(entry.name):
                    continue
                # A link that leads nowhere counts as a file, so that it is reported as missing.
                if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
                    if (target := os.path.realpath(entry.path)) not in ancestors:
                        pending.append((entry.path, f"{prefix}{entry.name}/", ancestors | {target}))
                elif suffixes is None or os.path.splitext(entry.name)[1].lower() in suffixes:
                    names.append(prefix + entry.name)
    return sorted(names)


def sample_digest(path: str | Path) -> str:
    """A cheap stand-in for a file's content: its length and a kilobyte from its start, middle and end."""
    with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256(b"%d" % size)
        for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _whole_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_copies(paths: Mapping[Item, str | Path]) -> list[list[Item]]:
    """The keys of each set of identical files. Only those that seem alike are read whole."""
    groups = [list(paths)]
    for test in (os.path.getsize, sample_digest, _whole_digest):
        alike = defaultdict(list)
        for key in chain.from_iterable(groups):
            with suppress(OSError):  # The check names a missing file.
                alike[test(paths[key])].append(key)
        groups = [group for result, group in alike.items() if result and len(group) > 1]
    return groups


def read_file(path: Path, kind: str = "a table or list") -> bytes:
    """`kind` is one of `limits.MAX_BYTES`."""
    require_bytes(path.stat().st_size, kind, path)
    return path.read_bytes()


def read_lines(path: Path, content: bytes | None = None) -> Iterator[str]:
    """The lines of a table or list, or of its `content`, with their line ends."""
    if content is None:
        require_bytes(path.stat().st_size, "a table or list", path)
    with path.open("rb") if content is None else io.BytesIO(content) as file:
        if sum(chunk.count(b"\n") for chunk in iter(partial(file.read, MAX_LINE), b"")) > MAX_ROWS:
            raise ValueError(f"{path} is past the limit of {MAX_ROWS:,} rows.")
        file.seek(0)
        yield from _decoded(io.TextIOWrapper(file, "utf-8-sig", newline=""), path)


def _decoded(file: io.TextIOWrapper, path: Path) -> Iterator[str]:
    try:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise ValueError(f"{path}, line {number} is past the limit of {MAX_LINE:,} characters.")
            yield line
    except UnicodeDecodeError:
        cure = 'Save it with that encoding ("CSV UTF-8" in a spreadsheet).'
        raise ValueError(f"{path} is not UTF-8 text. {cure}") from None


def parse_json(content: str | bytes, where: object, **options: Any) -> Any:
    with parsing(f"{where} is not valid JSON"):
        return json.loads(content, **options)


def parse_xml(content: bytes, path: Path) -> ElementTree.Element:
    if b"<!ENTITY" in content.replace(b"\0", b""):  # They can expand a small file without bound.
        raise ValueError(f"{path} defines XML entities, which an annotation may not.")
    with parsing(f"{path} is not valid XML", ElementTree.ParseError):
        return ElementTree.fromstring(content.lstrip())


class Bundle:
    """The files of a folder or a zip archive, by their sorted relative names. It is read where it lies."""

    def __init__(self, root: Path, names: Iterable[str] | None = None) -> None:
        self.root, self.archive, self._unpacked = root, None, 0
        if root.is_file():
            with parsing(f"{root} is not a zip archive, or is cut short", zipfile.BadZipFile):
                self.archive = zipfile.ZipFile(root)
            entries = [entry for entry in self.archive.infolist() if not entry.is_dir()]
            self._members = {entry.filename.replace("\\", "/"): entry for entry in entries}
            names = [name for name in self._members if not any(map(is_system_name, name.split("/")))]
        self.names = sorted(walk(root) if names is None else names)

    @staticmethod
    def top_of(folder: Path) -> "Bundle":
        """Without the files in its sub-folders."""
        return Bundle(folder, [path.name for path in folder.iterdir() if path.is_file()])

    def named(self, *file_names: str) -> list[str]:
        """The files with one of these names, given in lower case, in any folder: the shallowest first."""
        found = [name for name in self.ending(*file_names) if name.rpartition("/")[2].lower() in file_names]
        return sorted(found, key=lambda name: name.count("/"))

    def ending(self, *suffixes: str) -> list[str]:
        return [name for name in self.names if name.lower().endswith(suffixes)]

    def read(self, name: str, kind: str = "a table or list") -> bytes:
        if self.archive is None:
            return read_file(self.root / name, kind)
        self._unpacked += self._members[name].file_size
        require_bytes(self._members[name].file_size, kind, self.root / name)
        require_bytes(self._unpacked, "the labels in an archive", self.root)
        damage = (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError)
        with parsing(f"{self.root / name} cannot be unpacked", *damage):
            return self.archive.read(self._members[name])

    def lines(self, name: str) -> dict[int, str]:
        """Those that hold anything, stripped, by their numbers."""
        lines = map(str.strip, read_lines(self.root / name, self.read(name)))
        return {number: line for number, line in enumerate(lines, 1) if line}

    def close(self) -> None:
        if self.archive:
            self.archive.close()
