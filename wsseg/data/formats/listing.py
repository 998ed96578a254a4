"""Every file under `data.root`, so that whatever no reader takes can be named."""

import fnmatch
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from posixpath import basename, dirname, join, splitext

from wsseg.data.faults import LISTED, Faults, some_of, summary
from wsseg.data.files import Bundle, fold, walk
from wsseg.data.images import IMAGE_SUFFIXES, is_photo
from wsseg.data.labels_folder import MARKER
from wsseg.data.records import Record
from wsseg.files import RECORD

# A file that marks a folder as wsseg's, and how the names of the results beside it start.
_RESULTS = {
    "predictions.json": (
        "predictions.json",
        "predictions.csv",
        "masks/",
        "overlays/",
        "coco.json",
        "yolo/",
        "cvat.zip",
        "geotiff/",
    ),
    "metrics.json": ("metrics.json", "report.html", "pictures/"),
    "label_next.csv": ("label_next", "doubtful_tags"),
}
_NOTES = re.compile(
    r"(.*/)?((readme|licen[cs]e|citation)[^/]*|[^/]*\.(md|py|ipynb|sh|cache|msk)|obj\.data|DICOMDIR)", re.I
)


class Listing(Bundle):
    """`images` are for the readers to account for; other files are `unread` until one takes them.

    `unused` names what is understood not to be data: wsseg's own results, notes, and `data.ignore`.
    """

    def __init__(self, root: Path, ignore: Sequence[str], labels: Iterable[Path], faults: Faults) -> None:
        self.root, self.faults = root, faults
        self.unused: list[str] = []
        names = self._without_results(walk(root))
        for pattern in ignore:
            names = self._without_ignored(names, pattern)
        for path in labels:
            names = _without_labels(names, root, path)
        super().__init__(root, names)
        self.images = [name for name in names if is_photo(root, name)]
        self.unread = set(names).difference(self.images)

    def take(self, name: str | Path) -> Path:
        """Account for a file, which may lie anywhere."""
        self.unread.discard(self.shown(self.root / name))
        return self.root / name

    def shown(self, path: Path) -> str:
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def at_root(self, *file_names: str) -> str | None:
        """The first of these unread files, given in lower case, that lies in the root itself."""
        present = {name.lower(): name for name in sorted(self.unread) if "/" not in name}
        return next((present[name] for name in file_names if name in present), None)

    def text(self, name: str) -> str:
        self.unread.discard(name)
        return super().text(name)

    def other_types(self) -> str:
        """For the error about a folder with no images."""
        others = [name for name in self.unread if not name.lower().endswith((".csv", ".tsv", ".txt"))]
        return f" It has {summary(others)}. Convert images to PNG or TIFF." if others else ""

    def name_the_rest(self) -> None:
        notes = sorted(filter(_NOTES.fullmatch, self.unread))
        self.unused += [f"{some_of(notes)} (not data)"] if notes else []
        if rest := self.unread.difference(notes):
            self.faults.warnings.append(
                f"Files that are not read: {summary(rest)}. Name a table of tags with data.table, masks with "
                "data.masks, labels to learn from with data.train_masks, and the rest with data.ignore."
            )

    def _without_results(self, names: list[str]) -> list[str]:
        """Results among the images are known by their own files, never by a folder's name."""
        starts = tuple(sorted({start for name in names for start in self._results_marked_by(name)}))
        if "masks/" in starts and (self.root / "masks").is_dir():
            self.faults.warnings.append(
                "masks/ lies beside a predictions.json, so it holds predicted masks, and is not used for "
                "scoring. If they are true masks, give data.masks=masks."
            )
        ours = {next(filter(name.startswith, starts)) for name in names if name.startswith(starts)}
        names = [name for name in names if not name.startswith(starts)]
        recorded = _recorded(self.root, names).intersection(names)
        found = [some_of(sorted(ours), LISTED), summary(recorded)]
        self.unused += [f"{', '.join(filter(None, found))} (results)"] if any(found) else []
        return [name for name in names if name not in recorded]

    def _results_marked_by(self, name: str) -> Iterator[str]:
        folder, _, file_name = name.rpartition("/")
        if folder and (file_name == MARKER or file_name.endswith(".wandb") or _is_run(self.root, name)):
            yield f"{folder}/"
        elif file_name in _RESULTS and (file_name != "metrics.json" or _is_a_score(self.root / name)):
            yield from (join(folder, start) for start in _RESULTS[file_name])

    def _without_ignored(self, names: list[str], pattern: str) -> list[str]:
        text = fold(pattern.replace("\\", "/")).removeprefix("./").rstrip("/")
        wildcard = re.compile(fnmatch.translate(text))

        @cache
        def is_ignored(path: str) -> bool:
            return bool(path) and (path == text or bool(wildcard.match(path)) or is_ignored(dirname(path)))

        kept = [name for name in names if not is_ignored(fold(name))]
        if len(kept) == len(names):
            self.faults.warnings.append(f"data.ignore: nothing in {self.root} is named {pattern!r}.")
        else:
            self.unused.append(f"{pattern} (data.ignore)")
        return kept


def name_unlisted(root: Path, read: Sequence[str], keys: str, records: Sequence[Record]) -> str:
    """The files that are named after none of the records, and whose names start with none of `read`."""
    stems = {splitext(basename(record.name))[0] for record in records}
    rest = [
        name
        for name in walk(root)
        if not name.startswith(tuple(read)) and splitext(basename(name))[0] not in stems
    ]
    return f"{summary(rest)} (not in {keys})" if rest else ""


def _is_run(root: Path, name: str) -> bool:
    return name.endswith("/config.yaml") and (root / dirname(name) / "checkpoints").exists()


def _is_a_score(metrics: Path) -> bool:
    with suppress(OSError), metrics.open("rb") as file:
        return (metrics.parent / "report.html").exists() or b'"tag_map"' in file.read(1024)
    return False


def _recorded(root: Path, names: Sequence[str]) -> set[str]:
    """The files that a command has recorded as its own."""
    folders = {
        "/".join(path.split("/")[:depth])
        for path in set(map(dirname, names))
        for depth in range(path.count("/") + 2)
    }
    found = set()
    for folder in folders:
        with suppress(OSError, ValueError, LookupError, TypeError):
            found |= {
                join(folder, entry[0]) for entry in json.loads((root / folder / RECORD).read_bytes())["files"]
            }
    return found


def _without_labels(names: list[str], root: Path, path: Path) -> list[str]:
    """The files that `data.train_masks` and its like name are read by those keys."""
    path, root = path.resolve(), root.resolve()
    if not path.is_relative_to(root):
        return names
    inner = path.relative_to(root).as_posix()
    within = {name for name in names if inner in (name, ".") or name.startswith(f"{inner}/")}
    documents = {name for name in within if name.endswith((".json", ".geojson", ".xml"))}
    if inner in (".", "masks"):  # These hold more than labels to train on.
        within = documents
    elif (
        path.is_dir()
        and (documents or any(name.endswith(".txt") for name in within))
        and not (path / "labelmap.txt").exists()
    ):
        # Such files may lie beside the data's own images, or beside copies of them.
        elsewhere = {basename(name) for name in names if name not in within}
        within -= {
            name
            for name in within
            if name.lower().endswith(IMAGE_SUFFIXES) and basename(name) not in elsewhere
        }
    return [name for name in names if name not in within]
