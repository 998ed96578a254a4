"""The models that the page compares: the first run's, and each finished round's."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from wsseg.checkpoint import find_checkpoint
from wsseg.data import read_mask, write_prediction
from wsseg.evaluation.training_set import trained_on, training_set_in
from wsseg.inference.predictor import Predictor
from wsseg.labelling.items import Item
from wsseg.labelling.memo import Memo
from wsseg.labelling.spans import Mask
from wsseg.labelling.store import LabelFolder

ROUNDS = "rounds"
_CACHE = ".cache"

OpenModel = Callable[[Path], tuple[Mapping[str, Any], Predictor]]  # a checkpoint's content, and its model


class Run(NamedTuple):
    key: str  # changes with the checkpoint's file
    title: str
    checkpoint: Path
    masks: int | None  # how many of the page's masks it trained on, if it is a round


class Model(NamedTuple):
    predictor: Predictor
    caching: Predictor  # the same, but rounds that share a frozen backbone share its features
    crop_size: int | None  # in training


class Runs:
    """Each run's mask of any image, predicted once and kept on the disk.

    Attributes:
        lock: Held while a model works.
    """

    def __init__(self, folder: LabelFolder, checkpoint: Path, open_model: OpenModel) -> None:
        self._folder, self._open_model = folder, open_model
        self._training_sets: dict[Run, dict[str, Tensor] | None] = {}
        self.lock = threading.RLock()
        self.model = Memo(self._load, 2)
        if not any(run.checkpoint.samefile(checkpoint) for run in self.finished()):
            folder.add_run(checkpoint.resolve())

    def finished(self) -> list[Run]:
        """Oldest first. A round has finished once it is scored, even if the server was killed meanwhile."""
        runs: dict[Path, Run] = {}
        for listed in self._folder.runs:
            path = (self._folder.path.resolve() / listed["path"]).resolve()
            is_round = listed["masks"] is not None
            if (path / "metrics.json" if is_round else path).exists():
                checkpoint = find_checkpoint(path)
                status = checkpoint.stat()
                key = f"{status.st_size:x}-{status.st_mtime_ns:x}"
                title = f"Round {path.name}" if is_round else _run_name(checkpoint)
                runs[checkpoint] = Run(key, title, checkpoint, listed["masks"])
        return list(runs.values())

    def find(self, key: str | None) -> Run:
        """The run with this key, or else the latest."""
        if not (runs := self.finished()):
            raise FileNotFoundError("The model's checkpoint is gone. Start wsseg-label again.")
        return next((run for run in runs if run.key == key), runs[-1])

    def mask(self, run: Run, item: Item, tags: tuple[int, ...] | None = None) -> Mask:
        """With `tags`, only those classes may enter it."""
        name = hashlib.blake2b(f"{item.record.photo_digest()} {tags}".encode(), digest_size=8).hexdigest()
        path = self._folder.path / _CACHE / run.key / f"{item.id}-{name}.png"
        try:
            return read_mask(path, white_is_class=False).numpy()
        except (OSError, ValueError):
            image = item.record.read_photo()
        with self.lock:
            [result] = self.model(run).caching.segment([image], true_tags=None if tags is None else [tags])
            write_prediction(path, result.mask)
        return result.mask

    def trained_on(self, run: Run, item: Item) -> bool:
        if run not in self._training_sets:
            self.model(run)
        training_set = self._training_sets[run]
        return training_set is not None and bool(trained_on([item.record], training_set)[0])

    def _load(self, run: Run) -> Model:
        checkpoint, predictor = self._open_model(run.checkpoint)
        self._training_sets[run] = training_set_in(checkpoint)
        data = checkpoint["wsseg"]["config"].get("data") or {}
        return Model(predictor, predictor.with_feature_store(), data.get("crop_size"))


def _run_name(checkpoint: Path) -> str:
    return checkpoint.parent.parent.name if checkpoint.parent.name == "checkpoints" else checkpoint.stem
