"""Every run's scores on the same val images, which grow in number as the user labels."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wsseg.data import IGNORED
from wsseg.labelling.items import Item
from wsseg.labelling.memo import Memo
from wsseg.labelling.runs import Run, Runs
from wsseg.labelling.spans import Mask
from wsseg.labelling.store import LabelFolder
from wsseg.metrics.counts import Counts
from wsseg.metrics.intervals import Difference, Estimate, compare_pixels, estimate_from_pixels
from wsseg.metrics.segmentation import class_pixels, confusion_matrix

_OWN_MASKS = 50  # of those that came with the data: every run must predict each one's image
_REMEMBERED = 20_000  # counts, of one run on one image

Sample = frozenset[tuple[Item, int]]  # images, each with its mask's revision


class Table(NamedTuple):
    """The estimates of each run that has been measured, by class."""

    estimates: dict[Run, list[Estimate]]
    sample: Sample  # that they rest on
    waiting: int  # predictions still to be made


class Scoreboard:
    def __init__(self, items: Sequence[Item], folder: LabelFolder, runs: Runs, background: bool) -> None:
        self._folder, self._runs, self._background = folder, runs, background
        self._held_out = {item.key: item for item in items if item.kind == "scoring"}
        self._own = [item for item in self._held_out.values() if item.record.has_mask][:_OWN_MASKS]
        self._tags = {tag for item in self._held_out.values() for tag in item.record.tags}
        self._counts = Memo(self._count, _REMEMBERED)
        self._estimates = Memo(lambda run, sample: estimate_from_pixels(self._pixels(run, sample)), 64)
        self._caught_up: set[Run] = set()

    @property
    def held_out(self) -> list[Item]:
        return list(self._held_out.values())

    def sample(self) -> list[Item]:
        """The val images that have a finished mask."""
        done = (key for key, entry in self._folder.entries().items() if entry.status == "done")
        drawn = [self._held_out[key] for key in done if key in self._held_out]
        return sorted({*drawn, *self._own}, key=lambda item: item.id)

    def truth(self, item: Item) -> Mask | None:
        if self._folder.entry(item).status == "done":
            drawn = self._folder.read_mask(item)
            return drawn if self._background else np.where(drawn, drawn, IGNORED)  # 0 is then unlabelled
        mask = item.record.read_mask()
        return None if mask is None else mask.numpy()

    def chores(self) -> Iterator[Callable[[], object]]:
        """The counts that are missing, run by run, as opening a model is slow."""
        for run in reversed(self._runs.finished()):
            for item in self.sample():
                if not self._counts.begun(run, item, revision := self._folder.revision(item)):
                    yield functools.partial(self._counts, run, item, revision)

    def table(self) -> Table:
        """An image counts for no run if it cannot count for all, so that the runs compare."""
        sample = [(item, self._folder.revision(item)) for item in self.sample()]
        counted = {
            run: {each for each in sample if self._counts.peek(run, *each) is not None}
            for run in self._runs.finished()
        }
        waiting = {run: sum(not self._counts.begun(run, *each) for each in sample) for run in counted}
        # A new round joins once it has caught up, so that the earlier scores stay in view.
        self._caught_up |= {run for run in counted if not waiting[run]}
        shown = [run for run in counted if run in self._caught_up] or list(counted)[-1:]
        common = frozenset(sample).intersection(*(counted[run] for run in shown))
        return Table({run: self._estimates(run, common) for run in shown}, common, sum(waiting.values()))

    def in_words(self, estimates: Sequence[Estimate], waiting: int) -> list[str]:
        """An unmeasured class asks for more labels only if those would help."""

        def words(tag: int, estimate: Estimate) -> str:
            if not estimate.images and tag not in self._tags:
                return "not measured: on no val image"
            return "measuring…" if waiting and not estimate.images else str(estimate)

        return [words(*each) for each in enumerate(estimates)]

    def gains(self, table: Table) -> list[Difference]:
        """By class, of the table's last run over the one before it. Empty with a single run."""
        pixels = [self._pixels(run, table.sample) for run in list(table.estimates)[-2:]]
        return compare_pixels(*reversed(pixels))[0] if len(pixels) == 2 else []

    def _count(self, run: Run, item: Item, _revision: int) -> Counts | None:
        """(C, 3), or None where the run has trained on this image."""
        if self._runs.trained_on(run, item) or (truth := self.truth(item)) is None:
            return None
        return class_pixels(confusion_matrix(truth, self._runs.mask(run, item), len(self._folder.classes)))

    def _pixels(self, run: Run, sample: Sample) -> Counts:
        """(N, C, 3)."""
        counts = [self._counts(run, *each) for each in sorted(sample, key=lambda each: each[0].id)]
        return np.array(counts, np.int64).reshape(-1, len(self._folder.classes), 3)
