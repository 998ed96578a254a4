"""What a check found, and how it reads on a terminal."""

import unicodedata
from dataclasses import dataclass, field
from typing import NamedTuple

from wsseg.data.faults import Faults, printable


class SplitCounts(NamedTuple):
    photos: int
    untagged: int
    with_mask: int
    per_class: list[int]


@dataclass
class Report(Faults):
    """What `check_dataset` found. Printed, it is the page that `wsseg-check` shows.

    Attributes:
        errors, warnings: One message each.
        classes: In the order of their values in masks.
        counts: By split, its images: all, with no tag, with a mask, and of each class.
        origin: How the files were understood, in words.

    Example:
        >>> report = check_dataset(photo_set)
        >>> report.counts["train"].per_class
        [130, 140]
    """

    classes: tuple[str, ...] = ()
    counts: dict[str, SplitCounts] = field(default_factory=dict)
    origin: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        """How the data was read, its images per class and split, the warnings, and last the errors."""
        facts = dict(self.origin)
        if (val := self.counts.get("val")) and val.photos:
            masks = f"tags, and mIoU on the masks of {val.with_mask:,} of {val.photos:,} val images"
            facts["Scores"] = masks if val.with_mask else "tags only, as no val image has a mask"
        sections = [
            [f"{label + ':':<9}{printable(text)}" for label, text in facts.items()],
            self._table() if self.counts else [],
            [f"Warning: {message}" for message in self.warnings],
            [f"Error: {message}" for message in self.errors],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _table(self) -> list[str]:
        """A class's number is its value in masks."""
        splits = self.counts.values()
        classes = [
            (f"{label + 1:>3} {name}", [split.per_class[label] for split in splits])
            for label, name in enumerate(self.classes)
        ]
        totals = [
            ("    no tags", [split.untagged for split in splits]),
            ("    with a mask", [split.with_mask for split in splits]),
            ("    all images", [split.photos for split in splits]),
        ]
        width = max(_columns(label) for label, _ in classes + totals)

        def line(label: str, cells: list[str]) -> str:
            return label + " " * (width - _columns(label)) + "".join(f"{cell:>10}" for cell in cells)

        rows = [line(label, [f"{count:,}" for count in counts]) for label, counts in classes + totals]
        heading = line("    class", list(self.counts))
        rule = "-" * len(heading)
        return [heading, rule, *rows[: len(classes)], rule, *rows[len(classes) :]]


def _columns(text: str) -> int:
    """The text's width on a terminal, where a Chinese character takes two columns and an accent none."""
    letters = [letter for letter in text if not unicodedata.combining(letter)]
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in letters)
