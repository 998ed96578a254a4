"""What the page shows of an image, and the thread that prepares it before the user gets there."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from wsseg.inference.sam import load_sam
from wsseg.labelling.items import Item
from wsseg.labelling.memo import Memo
from wsseg.labelling.outlining import Outliner
from wsseg.labelling.pictures import small_picture, whole_picture
from wsseg.labelling.runs import Run, Runs
from wsseg.labelling.spans import Mask
from wsseg.labelling.store import LabelFolder
from wsseg.labelling.worklist import AHEAD

Chore = Callable[[], object]

_KEPT = 2 * AHEAD + 2  # images: enough for two tabs, and for going back
_THUMBNAIL_SIDE = 160
_SECONDS_IDLE = 1


class Studio:
    """Each attribute here is a function that computes on first use, in whichever thread asks first."""

    def __init__(self, folder: LabelFolder, runs: Runs) -> None:
        self._folder, self._runs = folder, runs
        self._device = runs.model(runs.find(None)).predictor.device
        self._ahead: Sequence[Item] = ()
        self._for_masks = True
        self.image = Memo(lambda item: item.record.read_photo(), AHEAD + 1)
        self.picture = Memo(lambda item: whole_picture(self.image(item)), _KEPT)
        self.thumbnail = Memo(lambda item: small_picture(item.record.read_photo(), _THUMBNAIL_SIDE), 512)
        self.outliner = Memo(self._outliner, _KEPT)
        self._draft = Memo(runs.mask, _KEPT)
        self._sam = Memo(lambda: load_sam(self._device), 1)
        self.sam_fault: str | None = None

    def start_loading_sam(self) -> None:
        """In a thread of its own, as a download must hold up nothing else."""
        threading.Thread(target=self._load_sam, daemon=True).start()

    @property
    def has_sam(self) -> bool:
        return self._sam.peek() is not None

    def drafting_run(self, item: Item) -> Run:
        """The latest, unless the user has begun to correct an earlier one's draft."""
        entry = self._folder.entry(item)
        return self._runs.find(entry.draft if entry.status != "done" else None)

    def draft(self, run: Run, item: Item, for_masks: bool = True) -> Mask:
        """Blank for scoring: a true mask that began as the model's own would flatter it."""
        if item.kind == "scoring":
            return np.zeros(item.record.read_size(), np.uint8)
        return self._draft(run, item, self._allowed(item, for_masks))

    def look_ahead(self, items: Sequence[Item], for_masks: bool) -> None:
        """The image on the screen, and those that come after it."""
        self._ahead, self._for_masks = items[:AHEAD], for_masks

    def chores(self) -> Iterator[Chore]:
        for item in self._ahead:
            if not self.picture.begun(item):
                yield functools.partial(self.picture, item)
            draft = self.drafting_run(item), item, self._allowed(item, self._for_masks)
            if item.kind != "scoring" and not self._draft.begun(*draft):
                yield functools.partial(self._draft, *draft)
            if self._for_masks and self.has_sam and not self.outliner.begun(item):
                yield functools.partial(self.outliner, item)

    def _allowed(self, item: Item, for_masks: bool) -> tuple[int, ...] | None:
        """A draft keeps to the image's tags. To check the tags, the user sees all that the model finds."""
        tags = self._folder.entry(item).tags
        if not for_masks or (tags is None and item.kind == "joined"):
            return None
        return item.record.tags if tags is None else tuple(map(self._folder.classes.index, tags))

    def _outliner(self, item: Item) -> Outliner:
        self._sam()
        # While a model records a CUDA graph, nothing else may use the GPU.
        return Outliner(
            self.image(item), self._device, self._runs.lock if self._device.type == "cuda" else None
        )

    def _load_sam(self) -> None:
        try:
            with self._runs.lock if self._device.type == "cuda" else contextlib.nullcontext():
                self._sam()
        except Exception as error:
            self.sam_fault = str(error)


class Background(threading.Thread):
    """Does the first of `chores()`, again and again. So the most urgent work waits for one chore at most."""

    def __init__(self, chores: Callable[[], Iterator[Chore]]) -> None:
        super().__init__(daemon=True)
        self._chores, self._woken, self._stopping = chores, threading.Event(), False

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopping = True
        self.wake()
        self.join()

    def run(self) -> None:
        while not self._stopping:
            self._woken.clear()
            chore = None
            try:
                if chore := next(self._chores(), None):
                    chore()
            except Exception as error:  # A memo keeps it too, for the page.
                warnings.warn(str(error) or repr(error), stacklevel=1)
            if chore is None:
                self._woken.wait(_SECONDS_IDLE)
