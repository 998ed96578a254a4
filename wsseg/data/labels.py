"""`data.train_masks`, `data.train_boxes` and `data.train_points`: labels to learn from, beside the tags."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from wsseg.config.data import DataSettings
from wsseg.data.classes import ClassList
from wsseg.data.dataset import PhotoSet
from wsseg.data.faults import LISTED, Faults, some_of
from wsseg.data.files import given_path, texts
from wsseg.data.label_matching import KINDS, read_labels
from wsseg.data.labels_folder import MARKER, SPLIT, LabelsFolder
from wsseg.data.names import FileIndex
from wsseg.data.records import LabelSource, Record, Split

_Records = Mapping[str, Record]


@dataclass
class _Matched(Faults):
    """All the labels, by their images' names."""

    sources: dict[str, LabelSource] = field(default_factory=dict)
    folder: LabelsFolder = field(default_factory=LabelsFolder)
    drawn: set[str] = field(default_factory=set)  # the images of `sources` that a person has worked on

    def add(self, name: str, **label: object) -> None:
        self.sources[name] = replace(self.sources.get(name, LabelSource()), **label)  # type: ignore[arg-type]


class UserLabels:
    """The labels that the `data.train_` keys name. Their faults are errors of the training split alone.

    Args:
        settings: The data's.
        may_be_gone: Pass over paths that do not exist, as a trained model needs none of its labels.
    """

    def __init__(self, settings: DataSettings, may_be_gone: bool) -> None:
        self._settings, self._matched, self._labels_all = settings, _Matched(), False
        self._paths: list[tuple[str, Path]] = []
        self._is_read = False
        for kind in KINDS:
            with (Faults() if may_be_gone else self._matched).collecting():
                for given in texts(getattr(settings, f"train_{kind}")):
                    self._paths.append((kind, given_path(f"train_{kind}", given, settings.root)))
        self.paths = [path for _, path in self._paths]

    def split_file(self) -> Path | None:
        """The split that a folder of `wsseg-label` keeps."""
        files = (path / SPLIT for path in self.paths if (path / MARKER).exists())
        return next(filter(Path.exists, files), None)

    def wishes(self, records: _Records, classes: Sequence[str]) -> list[dict[str, str]]:
        """The sides that the labels need: val for the masks that are kept for scoring, then train."""
        matched = self._match(records, classes)
        self._labels_all = matched.drawn >= records.keys()  # A score then matters more than a few labels.
        trained = () if self._labels_all else matched.drawn
        return [dict.fromkeys(matched.folder.scoring, "val"), dict.fromkeys(trained, "train")]

    def add_to(self, photo_set: PhotoSet) -> None:
        """Have its splits carry the labels, the corrected tags and the masks that are kept for scoring."""
        if not (self._paths or self._matched.errors):
            return
        read_split = photo_set.read_split

        @cache
        def labelled() -> dict[str, Split]:
            splits = {}
            for name in photo_set.split_names:
                with contextlib.suppress(ValueError, OSError):  # It is raised when the split is asked for.
                    split = read_split(name)
                    splits[name] = Split(list(split.errors), list(split.warnings), list(split.records))
            self._label(splits, photo_set.classes)
            return splits

        photo_set.read_split = lambda name: labelled().get(name) or read_split(name)

    def _label(self, splits: Mapping[str, Split], classes: Sequence[str]) -> None:
        train, val = splits.get("train", Split()), splits.get("val", Split())
        # Where names repeat between splits, a label to train on is the training image's.
        records = {record.name: record for split in (*splits.values(), train) for record in split.records}
        matched = self._match(records, classes)
        train.errors += matched.errors
        train.warnings += matched.warnings
        matched.folder.move_images(splits)
        for split in splits.values():
            split.records = list(map(matched.folder.corrected, split.records))
        scoring, sources = matched.folder.scoring, matched.sources
        val.records = [
            one.with_mask(scoring[one.name]) if one.name in scoring else one for one in val.records
        ]
        train.records = [
            replace(one, label_source=sources[one.name]) if one.name in sources else one
            for one in train.records
        ]

        unused = matched.drawn - {record.name for record in train.records}
        held_out = [
            f"{one.name} ({name})" for name in splits for one in splits[name].records if one.name in unused
        ]
        if held_out and self._labels_all:
            train.warnings.append(
                "Every image has labels to learn from. Those of the val images are not used."
            )
        elif held_out:
            train.errors.append(
                f"There are labels for images that are held out for scoring: {some_of(held_out, LISTED)}. "
                "Take those labels out, or mark their images train in a `split` column."
            )

    def _match(self, records: _Records, classes: Sequence[str]) -> _Matched:
        """Reads the labels, once."""
        matched = self._matched
        if self._is_read or not self._paths:
            return matched
        self._is_read = True
        known = ClassList(classes, "the data's classes")
        images = FileIndex(Path(self._settings.root or "the data"), records)
        for kind, path in self._paths:
            with matched.collecting():
                if (path / MARKER).is_file():
                    has_background = self._settings.background is not False
                    for name, mask in matched.folder.read(path, known, has_background).items():
                        matched.add(name, mask=mask, is_exact=True)
                    continue
                for name, label in read_labels(path, kind, records, images, known, matched).items():
                    matched.add(
                        name, **{"mask": label, "is_exact": False} if kind == "masks" else {kind: label}
                    )
        gone = {*matched.sources, *matched.folder.tags, *matched.folder.scoring}.difference(
            records, matched.folder.joined
        )
        matched.warn("There are labels for images that are not in the data: {}.", sorted(gone))

        # An export with blank masks for tagged images lists a whole project. Its blank masks say nothing.
        blank = {
            name
            for name in matched.sources.keys() - gone
            if _is_blank(matched.sources[name], records.get(name))
        }
        lists_all = any(records[name].tags for name in blank)
        matched.drawn = matched.sources.keys() - blank if lists_all else set(matched.sources)
        return matched


def _is_blank(source: LabelSource, record: Record | None) -> bool:
    if record and source.mask and not (source.is_exact or source.boxes or source.points):
        with contextlib.suppress(ValueError, OSError):  # The check names a bad mask.
            return not source.mask.draw(record.read_size).any()
    return False
