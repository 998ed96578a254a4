"""One sitting at the page: its parts, and what it is told of them."""

import contextlib
import functools
import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from wsseg.data import IGNORED
from wsseg.labelling.items import Item
from wsseg.labelling.memo import Memo
from wsseg.labelling.pictures import COLOURS, small_picture
from wsseg.labelling.runs import OpenModel, Run, Runs
from wsseg.labelling.scores import Scoreboard
from wsseg.labelling.spans import to_spans
from wsseg.labelling.store import LabelFolder
from wsseg.labelling.studio import Background, Chore, Studio
from wsseg.labelling.training import TrainCommand, Trainer
from wsseg.labelling.worklist import Worklist

_COMPARED, _COMPARED_SIDE = 8, 420  # val images that are shown before and after


class Session:
    """The labels, the models and the lists of one server.

    Args:
        items: In a random order.
        checkpoint: The model to start from.
        background: False where every pixel belongs to a class.
    """

    def __init__(
        self,
        folder: LabelFolder,
        items: Sequence[Item],
        checkpoint: Path,
        open_model: OpenModel,
        train_command: TrainCommand,
        background: bool = True,
    ) -> None:
        self.folder, self.background = folder, background
        self.items = {item.id: item for item in items}
        self.runs = Runs(folder, checkpoint, open_model)
        self.worklist = Worklist(items, folder, self.runs)
        self.scoreboard = Scoreboard(items, folder, self.runs, background)
        self.studio = Studio(folder, self.runs)
        self.trainer = Trainer(folder, train_command)
        self.overlay = Memo(self._overlay, 16 * _COMPARED)
        self._kinds = Counter(item.kind for item in items)
        self._compared = sorted(self.scoreboard.held_out, key=lambda item: not item.record.tags)[:_COMPARED]
        self._background = Background(self.chores)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Within the block, a thread prepares images, scores and suggestions. Its end cancels a round."""
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, threads // 2))  # so that half of the cores are free for clicks
        self.studio.start_loading_sam()
        self._background.start()
        try:
            yield
        finally:
            self.trainer.cancel()
            self._background.stop()
            torch.set_num_threads(threads)

    def project(self) -> dict[str, Any]:
        """What stays the same while the server runs."""
        return {
            "id": self.folder.id,
            "labels": str(self.folder.path),
            "classes": self.folder.classes,
            "colours": COLOURS,
            "background": self.background,
            "images": dict(self._kinds),
        }

    def state(self, list_name: str, search: str, shown: Item | None, for_masks: bool) -> dict[str, Any]:
        """What a page polls for. Where it is decides what is prepared next."""
        listed = self.worklist.named(list_name, search)
        after = listed[listed.index(shown) + 1 :] if shown in listed else listed
        self.studio.look_ahead([shown, *after] if shown else after, for_masks)
        self._background.wake()
        table, counts = self.scoreboard.table(), self.counts()
        latest = list(table.estimates.values())[-1:]
        return {
            "list": list(map(self.describe, listed)),
            "revision": shown and self.folder.revision(shown),
            "prepared": bool(shown and self.studio.outliner.peek(shown)),
            "sam": {"ready": self.studio.has_sam, "fault": self.studio.sam_fault},
            "counts": counts,
            "newMasks": counts["masks"] - (self.runs.find(None).masks or 0),
            "compared": self.worklist.ranking.compared,
            "round": self.trainer.describe(),
            "scores": self.scoreboard.in_words(latest[0], table.waiting) if latest else [],
        }

    def counts(self) -> dict[str, int]:
        found: Counter[str] = Counter()
        for key, entry in self.folder.entries().items():
            is_scoring = key.startswith("scoring:")
            found["scoring" if is_scoring else "masks"] += entry.status == "done"
            found["skipped"] += is_scoring and entry.status == "skipped"
            found["tags"] += entry.tags is not None
        return {name: found[name] for name in ("masks", "scoring", "skipped", "tags")}

    def describe(self, item: Item) -> dict[str, Any]:
        entry, doubt = self.folder.entry(item), self.worklist.ranking.doubts.get(item)
        return {
            "id": item.id,
            "name": item.name,
            "kind": item.kind,
            "status": entry.status,
            "started": entry.drawn is not None,
            "tags": self.folder.tags(item),
            "givenTags": [self.folder.classes[tag] for tag in item.record.tags],
            "checked": entry.tags is not None,
            "doubt": doubt and {"value": doubt.label + 1, "change": doubt.change, "doubt": doubt.doubt},
        }

    def sheet(self, item: Item) -> dict[str, Any]:
        """`describe`, with what the user has drawn."""
        revision = self.folder.revision(item)  # first, so that a change meanwhile is fetched again
        mask = self.folder.read_mask(item)
        height, width = mask.shape
        drawn = {"width": width, "height": height, "spans": to_spans(mask, IGNORED), "revision": revision}
        return self.describe(item) | drawn

    def results(self) -> dict[str, Any]:
        table = self.scoreboard.table()
        runs = []
        for run in self.runs.finished():
            estimates = table.estimates.get(run, [])
            texts = self.scoreboard.in_words(estimates, table.waiting)
            scores = [one._asdict() | {"text": text} for one, text in zip(estimates, texts, strict=True)]
            runs.append({"key": run.key, "title": run.title, "masks": run.masks, "scores": scores})
        sample = self.scoreboard.sample()
        compared = [
            {
                "id": item.id,
                "name": item.name,
                "revision": self.folder.revision(item) if item in sample else None,
            }
            for item in self._compared
        ]
        return {
            "runs": runs,
            "images": len(table.sample),
            "gains": [gain._asdict() for gain in self.scoreboard.gains(table)],
            "waiting": table.waiting,
            "leftOut": 0 if table.waiting else len(sample) - len(table.sample),
            "compared": compared,
            "unscored": bool(self.worklist.named("scoring")),
            "ship": shlex.join(["wsseg-export", f"ckpt={os.path.relpath(self.runs.find(None).checkpoint)}"]),
        }

    def truth_picture(self, item: Item) -> tuple[bytes, str]:
        return small_picture(item.record.read_photo(), _COMPARED_SIDE, self.scoreboard.truth(item))

    def _overlay(self, run: Run, item: Item) -> tuple[bytes, str]:
        return small_picture(item.record.read_photo(), _COMPARED_SIDE, self.runs.mask(run, item))

    def chores(self) -> Iterator[Chore]:
        """The work that can be done ahead, the most urgent first."""
        yield from self.studio.chores()
        yield from self.scoreboard.chores()
        runs, ranking = self.runs.finished(), self.worklist.ranking
        for run in runs[-2:] if len(runs) > 1 else ():
            for item in self._compared:
                if not self.overlay.begun(run, item):
                    yield functools.partial(self.overlay, run, item)
        # A round has better use for the cores, and its model will survey anew.
        if ranking.has_work(runs[-1]) and not self.trainer.is_running:
            yield functools.partial(ranking.step, runs[-1])
