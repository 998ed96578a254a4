"""The folder that `wsseg-label` writes, and that `data.train_masks` reads.

    wsseg-labels.json    {"classes": [...], "tags": {"<image>": ["crack"], ...}}: the corrected tags
    split.json           the first run's split
    masks/<image>.png    to train on; value k is classes[k - 1], and 255 is unlabelled
    scoring/<image>.png  for scoring, and never trained on
    joined/...           images from outside the data set, which train once they have tags

An image's name keeps its extension: the mask of `a/b.jpg` is `masks/a/b.jpg.png`.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from wsseg.data.classes import ClassList
from wsseg.data.faults import parsing
from wsseg.data.files import parse_json, walk
from wsseg.data.mask_files import Legend, MaskFile
from wsseg.data.records import Record

MARKER, SPLIT, MASKS, SCORING, JOINED = "wsseg-labels.json", "split.json", "masks", "scoring", "joined"


@dataclass(frozen=True)
class LabelsFolder:
    """Each by its image's name."""

    tags: dict[str, tuple[int, ...]]
    masks: dict[str, MaskFile]
    scoring: dict[str, MaskFile]
    joined: dict[str, Path]
    judged: set[int]  # the classes that `tags` speak of. The data may have gained others since.

    def corrected(self, record: Record) -> Record:
        if record.name not in self.tags:
            return record
        return replace(record, tags=tuple(sorted({*self.tags[record.name], *set(record.tags) - self.judged})))


def read_labels_folder(folder: Path, classes: ClassList, has_background: bool) -> LabelsFolder:
    marker = parse_json((folder / MARKER).read_bytes(), folder / MARKER)
    with parsing(folder / MARKER):
        names = list(map(str, marker["classes"]))
        values = {image: set(map(classes.mask_value, tags)) for image, tags in marker.get("tags", {}).items()}
    tags = {
        image: tuple(sorted(value - 1 for value in own if 0 < value <= len(classes.names)))
        for image, own in values.items()
    }
    legend = Legend(
        MARKER, classes, dict(enumerate(["background" if has_background else "__ignore__", *names])), {}
    )
    judged = {label for label in map(classes.index, names) if label is not None}

    def files(name: str) -> list[str]:
        return walk(folder / name) if (folder / name).is_dir() else []

    def masks(name: str) -> dict[str, MaskFile]:
        return {
            file.removesuffix(".png"): MaskFile(folder / name / file, len(classes.names), legend=legend)
            for file in files(name)
            if file.endswith(".png")
        }

    joined = [f"{JOINED}/{file}" for file in files(JOINED)]
    return LabelsFolder(
        tags, masks(MASKS), masks(SCORING), {name: folder / name for name in joined if name in tags}, judged
    )
