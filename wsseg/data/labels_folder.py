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
from wsseg.data.masks import IGNORED
from wsseg.data.masks.files import MaskFile
from wsseg.data.masks.legends import Legend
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
                values = map(classes.mask_value, tags)
                self.tags[image] = {value - 1 for value in values if 0 < value < IGNORED}
        self.judged |= {label for label in map(classes.index, names) if label is not None}
        legend = Legend(MARKER, classes, dict(enumerate(names)), {})

        def masks(name: str) -> dict[str, MaskFile]:
            files = walk(folder / name, [".png"]) if (folder / name).is_dir() else []
            count = len(classes.names)
            return {file[:-4]: MaskFile(folder / name / file, count, legend=legend) for file in files}

        joined = walk(folder / JOINED) if (folder / JOINED).is_dir() else []
        self.joined |= {name: folder / name for file in joined if (name := f"{JOINED}/{file}") in self.tags}
        self.scoring |= masks(SCORING)
        return masks(MASKS)

    def apply(self, splits: Mapping[str, Split]) -> None:
        """Images with masks for scoring go to val. Those that joined train, but for copies of val's."""
        train, val = splits.get("train", Split()), splits.get("val", Split())
        moving = self.scoring.keys() - {record.name for record in val.records}
        val.records += [record for record in train.records if record.name in moving]
        train.records = [record for record in train.records if record.name not in moving]
        for index, record in enumerate(val.records):
            if record.name in self.scoring:
                val.records[index] = replace(record, mask=self.scoring[record.name])  # type: ignore[call-arg]
        if self.joined:
            held_out = [record for name in splits if name != "train" for record in splits[name].records]
            paths = {record.name: record.path for record in held_out if isinstance(record, FileRecord)}
            copies = [set(group) for group in find_copies(paths | self.joined)]
            leaks = {name for group in copies if group & paths.keys() for name in group - paths.keys()}
            train.warn("Images that joined are copies of held-out ones, and are left out: {}.", sorted(leaks))
            joining = sorted(self.joined.keys() - leaks)
            train.records += [FileRecord(name, (), self.joined[name]) for name in joining]
        for split in splits.values():
            split.records = list(map(self.corrected, split.records))

    def corrected(self, record: Record) -> Record:
        if record.name not in self.tags:
            return record
        return replace(record, tags=tuple(sorted(self.tags[record.name] | set(record.tags) - self.judged)))
