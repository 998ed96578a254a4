"""What the layouts of `data=folder` are given, and what each gives back."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wsseg.config.data import FolderData
from wsseg.data.classes import ClassList, class_key, in_natural_order, negative_keys
from wsseg.data.faults import Faults, summary
from wsseg.data.files import Bundle, given_path, texts
from wsseg.data.formats.cvat import LABEL_MAP, read_label_map
from wsseg.data.formats.listing import Listing
from wsseg.data.formats.pairing import join_parts, pair_masks, set_masks_apart
from wsseg.data.mask_files import ANY_VALUE, Legend, MaskFile
from wsseg.data.names import FileIndex
from wsseg.data.run_split import RunSplit
from wsseg.data.splits import Entry

NATURAL_ORDER = "in alphabetical order, with numbers by their value"


@dataclass
class Reading:
    classes: ClassList
    entries: dict[str, Entry]
    tags: str  # where they came from, in words
    order: str = NATURAL_ORDER
    boxes_are_fractions: bool = False
    folders_are_tags: bool = False
    has_table: bool = False


class Source:
    """A folder's files, sorted into images and masks. A layout accounts for each image."""

    def __init__(
        self, root: Path, settings: FolderData, labels: Sequence[Path], run: RunSplit | None, is_own_run: bool
    ) -> None:
        self.root, self.settings, self.run, self.faults = root, settings, run, Faults()
        self.is_own_run = is_own_run  # Its very split is asked for, and not one that builds on it.
        # Formats 1 and 2 dropped some folders by their names, took unfilled rows for negatives, and took
        # copies in class folders for two images. Their runs must find the images that they were trained on.
        self.keeps_faults = is_own_run and run is not None and run.sides is None
        dropped = [root / name for name in ("outputs", "overlays") if self.keeps_faults]
        self.listing = listing = Listing(root, texts(settings.ignore), [*labels, *dropped], self.faults)
        self.negatives = negative_keys(settings.negative_tags)
        self.seen_tags: set[str] = set()
        self.white_up_to = ANY_VALUE if settings.binary_masks else 0  # as in a MaskFile
        class_file = listing.at_root("classes.txt")
        self.listed = ClassList.from_file(listing.take(class_file), self.negatives) if class_file else None
        self._known = set(map(class_key, self.listed.names if self.listed else run.classes if run else ()))
        self.mask_folder = None if settings.masks is None else given_path("masks", settings.masks, root)
        if self.mask_folder and not self.mask_folder.is_dir():
            raise NotADirectoryError(f"data.masks: {self.mask_folder} is a file. Give a folder of masks.")
        self.images, self.mask_files = set_masks_apart(listing, self.mask_folder)
        self.tagged: Collection[str] = ()  # A layout may say so before it asks for `masks`.

    @cached_property
    def masks(self) -> dict[str, dict[str, Path]]:
        """Each image's share of `mask_files`."""
        return pair_masks(self.mask_files, FileIndex(self.root, self.images), self.tagged, self.faults)

    def mask_of(self, name: str, classes: ClassList, legend: Legend | None = None) -> MaskFile:
        count = len(classes.names)
        files = {
            written: MaskFile(path, count, 1 if count == 1 else None, legend, white_up_to=self.white_up_to)
            for written, path in self.masks[name].items()
        }
        return join_parts(name, files, classes)

    def label_map(self, classes: ClassList | None) -> Legend | None:
        """What a labelmap.txt, in or beside `data.masks` or else in the data, says of the masks' colours."""
        for folder in (self.mask_folder, self.mask_folder.parent) if self.mask_folder else ():
            if (folder / LABEL_MAP).is_file():
                return read_label_map(
                    Bundle(self.listing.take(folder / LABEL_MAP).parent, ()), LABEL_MAP, classes
                )
        names = self.listing.named(LABEL_MAP) if self.mask_files and not self.mask_folder else []
        return read_label_map(self.listing, names[0], classes) if names else None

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

    def leave_out(self, names: Collection[str], reason: str, cure: str) -> None:
        """Name the images whose tags are not known. `cure` says how to mark them as showing nothing."""
        if names:
            self.faults.warnings.append(
                f"Images {reason} are left out: {summary(names)}. "
                f"If they show none of the classes, {cure}; if they are not data, give data.ignore."
            )
