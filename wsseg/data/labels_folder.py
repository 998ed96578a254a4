"""The folder that `wsseg-label` writes, and that `data.train_masks` reads.

    wsseg-labels.json    {"classes": [...], "tags": {"<image>": ["crack"], ...}}: the corrected tags
    split.json           the first run's split
    masks/<image>.png    to train on; value k is classes[k - 1], and 255 is unlabelled
    scoring/<image>.png  for scoring, and never trained on
    joined/...           images from outside the data set, which train once they have tags

An image's name keeps its extension: the mask of `a/b.jpg` is `masks/a/b.jpg.png`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from wsseg.data.classes import ClassList
from wsseg.data.faults import parsing
from wsseg.data.files import find_copies, parse_json, walk
from wsseg.data.mask_files import Legend, MaskFile
from wsseg.data.masks import IGNORED
from wsseg.data.records import FileRecord, Record, Split

MARKER, SPLIT, MASKS, SCORING, JOINED = "wsseg-labels.json", "split.json", "masks", "scoring", "joined"


@dataclass
class LabelsFolder:
    """What such folders hold beside the masks to train on, by the images' names."""

    tags: dict[str, set[int]] = field(default_factory=dict)
    scoring: dict[str, MaskFile] = field(default_factory=dict)
    joined: dict[str, Path] = field(default_factory=dict)
    judged: set[int] = field(default_factory=set)  # `tags` say nothing of classes that came later.

    def read(self, folder: Path, classes: ClassList, has_background: bool) -> dict[str, MaskFile]:
        """Take in one more folder. Gives its masks to train on."""
        marker = parse_json((folder / MARKER).read_bytes(), folder / MARKER)
        with parsing(folder / MARKER):
            names = ["background" if has_background else "__ignore__", *map(str, marker["classes"])]
            for image, tags in marker.get("tags", {}).items():
                self.tags[image] = {
                    value - 1 for value in map(classes.mask_value, tags) if 0 < value < IGNORED
                }
        self.judged |= {label for label in map(classes.index, names) if label is not None}
        legend = Legend(MARKER, classes, dict(enumerate(names)), {})

        def files(name: str) -> dict[str, Path]:
            return {
                file: folder / name / file
                for file in (walk(folder / name) if (folder / name).is_dir() else ())
            }

        def masks(name: str) -> dict[str, MaskFile]:
            pngs = {file[:-4]: path for file, path in files(name).items() if file.endswith(".png")}
            return {image: MaskFile(path, len(classes.names), legend=legend) for image, path in pngs.items()}

        joined = {f"{JOINED}/{file}": path for file, path in files(JOINED).items()}
        self.joined |= {name: path for name, path in joined.items() if name in self.tags}
        self.scoring |= masks(SCORING)
        return masks(MASKS)

    def corrected(self, record: Record) -> Record:
        if record.name not in self.tags:
            return record
        return replace(record, tags=tuple(sorted(self.tags[record.name] | set(record.tags) - self.judged)))

    def move_images(self, splits: Mapping[str, Split]) -> None:
        """Images with masks for scoring go to val. Those that joined train, but for copies of val's."""
        train, val = splits.get("train", Split()), splits.get("val", Split())
        moving = self.scoring.keys() - {record.name for record in val.records}
        val.records += [record for record in train.records if record.name in moving]
        train.records = [record for record in train.records if record.name not in moving]
        if not self.joined:
            return
        held_out = [record for name in splits if name != "train" for record in splits[name].records]
        paths = {record.name: record.path for record in held_out if isinstance(record, FileRecord)}
        leaks = {
            name
            for group in find_copies(paths | self.joined)
            if not paths.keys().isdisjoint(group)
            for name in group
        }
        train.warn(
            "Images that joined are copies of held-out ones, and are left out: {}.",
            sorted(leaks - paths.keys()),
        )
        train.records += [
            FileRecord(name, (), self.joined[name]) for name in sorted(self.joined.keys() - leaks)
        ]
