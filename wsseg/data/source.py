"""What the layouts of `data=folder` are given, and what each gives back."""

import fnmatch
import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from posixpath import basename, dirname, join, splitext

from wsseg.config.data import FolderData
from wsseg.data.classes import ClassList, class_key, in_natural_order, negative_keys
from wsseg.data.faults import Faults, summary
from wsseg.data.files import Bundle, fold, given_path, read_lines, texts
from wsseg.data.formats.annotation import DOCUMENTS
from wsseg.data.images import IMAGE_SUFFIXES, is_photo
from wsseg.data.labels_folder import MARKER
from wsseg.data.masks.legends import LABEL_MAP, Legend, class_masks, read_label_map
from wsseg.data.masks.pairing import doubtful_masks, find_masks, owners_of_mask
from wsseg.data.names import FileIndex, holds_results
from wsseg.data.run_split import RunSplit
from wsseg.data.splits import Entry
from wsseg.files import RECORD

NATURAL_ORDER = "in alphabetical order, with numbers by their value"
# Results with no record of their files: the one that marks them, and how the names of the others start.
_RESULTS = {
    "predictions.json": "predictions. masks/ overlays/ coco.json yolo/ cvat.zip geotiff/",
    "metrics.json": "metrics.json report.html pictures/",
    "label_next.csv": "label_next doubtful_tags",
}


@dataclass
class Layout:
    """What a layout says of the images. Those with no entry are left out, with a warning."""

    classes: ClassList
    entries: dict[str, Entry]
    tags: str  # where they came from, in words
    cure: str  # for an image with no entry, in words
    order: str = NATURAL_ORDER
    from_masks: Collection[str] = ()  # the entries whose masks, if they have any, give their tags
    legend: Legend | None = None
    folders_are_tags: bool = False
    has_table: bool = False


class Source(Bundle):
    """The files in `data.root`, so that whatever no layout takes can be named.

    Attributes:
        images: For the layout to account for.
        masks: By the name that each one's image is looked up by.
        unread: The other files, until a layout takes them.
        unused: In words, what is understood not to be data.
        is_old_run: The images of a run of format 1 or 2 are asked for. Those dropped some folders by their
            names, took unfilled rows for negatives, and took copies in class folders for two images.
    """

    def __init__(
        self, root: Path, settings: FolderData, labels: Sequence[Path], run: RunSplit | None, is_old_run: bool
    ) -> None:
        super().__init__(root)
        self.is_old_run = is_old_run
        self.settings, self.run, self.faults, self.unused = settings, run, Faults(), list[str]()
        self._drop(_results(self), "results")
        for pattern in texts(settings.ignore):
            if not self._drop(_matching(self.names, pattern), "data.ignore"):
                self.faults.warnings.append(f"data.ignore: nothing in {root} is named {pattern!r}.")
        for path in [*labels, root / "outputs", root / "overlays"] if is_old_run else labels:
            self._drop(_labels_in(self, path.resolve()))
        self._drop({name for name in self.names if "SegmentationObject/" in name}, "masks of single objects")
        self.images = [name for name in self.names if is_photo(root, name)]
        self.unread = set(self.names).difference(self.images)
        self.mask_folder = None if settings.masks is None else given_path("masks", settings.masks, root)
        self.masks = self._set_masks_apart(self.mask_folder)

        self.negatives, self.seen_tags, self.listed = negative_keys(settings.negative_tags), set[str](), None
        if file := self.at_root("classes.txt"):
            self.listed = ClassList(read_lines(self.take(file)), str(root / file), self.negatives)
        self._known = set(map(class_key, self.listed.names if self.listed else run.classes if run else ()))

    def _drop(self, names: set[str], reason: str = "") -> bool:
        self.names = [name for name in self.names if name not in names]
        self.pass_over(names if reason else (), reason)
        return bool(names)

    def _set_masks_apart(self, folder: Path | None) -> dict[str, Path]:
        if folder and not folder.is_dir():
            raise NotADirectoryError(f"data.masks: {folder} is a file. Give a folder of masks.")
        given = {key: folder / name for key, name in class_masks(Bundle(folder)).items()} if folder else {}
        taken = set(map(self.shown, given.values()))
        found = find_masks(self.root, sorted({*self.images, *self.ending(".mat")} - taken))
        self.unread -= found.keys() | taken
        images = [name for name in self.images if name not in found and name not in taken]
        # Scoring against a model's own masks would flatter it, so only the user can vouch for these.
        doubtful = {name for name, written in found.items() if holds_results(dirname(written))}
        doubtful.update(doubtful_masks(self.root, images))
        self.images = [name for name in images if name not in doubtful]
        self.faults.warn_of_files(
            "Files that look like masks, but may be predicted ones, are left out: {}. "
            "If they are true masks, give their own folder as data.masks; if not, name them in data.ignore.",
            doubtful,
        )
        if folder:
            self.pass_over(found, "masks outside data.masks")
            return given
        return {written: self.root / name for name, written in found.items() if name not in doubtful}

    def pass_over(self, names: Collection[str], reason: str) -> None:
        if names:
            self.unused.append(f"{summary(names)} ({reason})")

    @cached_property
    def owners(self) -> dict[str, Sequence[str]]:
        """For each of `masks`, the images that it may belong to. A layout settles `images` first."""
        images = FileIndex(self.root, self.images)
        return {written: owners_of_mask(splitext(written)[0], images) for written in self.masks}

    def take(self, name: str | Path) -> Path:
        """Account for a file, which may lie anywhere."""
        self.unread.discard(self.shown(self.root / name))
        return self.root / name

    def take_as_images(self, masks: Collection[str]) -> None:
        self.masks = {name: file for name, file in self.masks.items() if name not in masks}
        self.images = sorted([*self.images, *masks])
        self.faults.warn("These look like masks, but have rows, so are images: {}.", sorted(masks))

    def lines(self, name: str) -> dict[int, str]:
        self.unread.discard(name)
        return super().lines(name)

    def images_in(self, path: str) -> list[str]:
        """The images in a folder, or those that a text file lists."""
        if not (path.endswith(".txt") and path in self.names):
            return [name for name in self.images if name.startswith(f"{path}/")]
        images = FileIndex(self.root, self.images)
        found = {line: images.owners(line) for line in self.lines(path).values()}
        if lost := [line for line in found if len(found[line]) != 1]:
            self.faults.errors.append(f"{self.root / path} has names that fit no one image: {summary(lost)}.")
        return [names[0] for names in found.values() if names]

    def shown(self, path: Path) -> str:
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def at_root(self, *file_names: str) -> str | None:
        """The first of these unread files, given in lower case, that lies in the root itself."""
        present = {name.lower(): name for name in sorted(self.unread) if "/" not in name}
        return next((present[name] for name in file_names if name in present), None)

    def label_map(self, classes: ClassList | None) -> Legend | None:
        """What a labelmap.txt, in or beside `data.masks` or else in the data, says of the masks' colours."""
        if not self.mask_folder:
            return read_label_map(self, classes) if self.masks else None
        for folder in (self.mask_folder, self.mask_folder.parent):
            if (folder / LABEL_MAP).is_file():
                return read_label_map(Bundle(self.take(folder / LABEL_MAP).parent, [LABEL_MAP]), classes)
        return None

    def is_listed(self, name: str) -> bool:
        """Whether classes.txt, or else the run, has this class. If so, no rule overrides that."""
        return class_key(name) in self._known

    def classes(self, names: Iterable[str], origin: object, *, in_order: bool = False) -> ClassList:
        """Those of classes.txt, or else these, without the negative tags."""
        names = list(names)
        self.seen_tags.update(map(class_key, names))
        if not in_order:
            names = in_natural_order(names, self.run.classes if self.run and self.run.chose_order else ())
        return self.listed or ClassList(names, str(origin), self.negatives)


def _results(source: Source) -> set[str]:
    """What wsseg wrote. It is known by its own files, and never by a folder's name."""
    root, starts, recorded = source.root, [], set()
    for name in source.ending(MARKER, ".wandb", "/config.yaml", *_RESULTS):
        folder, _, file = name.rpartition("/")
        is_run = file == "config.yaml" and (root / folder / "checkpoints").exists()
        if folder and (is_run or file == MARKER or file.endswith(".wandb")):
            starts.append(f"{folder}/")
        elif file in _RESULTS and (file != "metrics.json" or _is_a_score(root / name)):
            starts += [join(folder, start) for start in _RESULTS[file].split()]
    if "masks/" in starts and (root / "masks").is_dir():
        text = "masks/ lies beside a predictions.json, so it is not scored against."
        source.faults.warnings.append(f"{text} If its masks are true, give data.masks=masks.")
    for place in {above for path in set(map(dirname, source.names)) for above in Path(path, RECORD).parents}:
        with suppress(OSError, ValueError, LookupError, TypeError):
            files = json.loads((root / place / RECORD).read_bytes())["files"]
            recorded |= {(place / name).as_posix() for name, *_ in files}
    return {name for name in source.names if name in recorded or name.startswith(tuple(starts))}


def _is_a_score(metrics: Path) -> bool:
    with suppress(OSError), metrics.open("rb") as file:
        return (metrics.parent / "report.html").exists() or b'"tag_map"' in file.read(1024)
    return False


def _matching(names: Iterable[str], pattern: str) -> set[str]:
    """The files that a pattern of `data.ignore` names, or that lie in a folder that it names."""
    text = fold(pattern.replace("\\", "/")).removeprefix("./").rstrip("/")
    wildcard = re.compile(fnmatch.translate(text))

    @cache
    def matches(path: str) -> bool:
        return bool(path) and (path == text or bool(wildcard.match(path)) or matches(dirname(path)))

    return {name for name in names if matches(fold(name))}


def _labels_in(source: Source, path: Path) -> set[str]:
    """The files that `data.train_masks` or its like reads at `path`."""
    if not path.is_relative_to(source.root.resolve()):
        return set()
    inner = path.relative_to(source.root.resolve()).as_posix()
    within = {name for name in source.names if inner in (name, ".") or name.startswith(f"{inner}/")}
    if inner in (".", "masks"):  # These hold more than labels to train on.
        return {name for name in within if name.endswith(DOCUMENTS)}
    if not any(name.endswith((*DOCUMENTS, ".txt")) for name in within) or (path / LABEL_MAP).exists():
        return within
    # Such files may lie beside the data's own images, or beside copies of them.
    elsewhere = {basename(name) for name in source.names if name not in within}
    images = {name for name in within if name.lower().endswith(IMAGE_SUFFIXES)}
    return within - {name for name in images if basename(name) not in elsewhere}
