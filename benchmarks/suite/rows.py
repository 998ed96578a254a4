"""What each row runs. Our own go through the commands, as a user's would."""

import csv
import functools
import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback
from PIL import Image

from benchmarks.suite.settings import ROWS, VOC, Peer, SuiteSettings, Task
from wsseg.cli import suggest, train
from wsseg.data import PhotoSet, Record, open_dataset
from wsseg.evaluation.matching import find_files
from wsseg.training.stages import StageScorer

Metrics = dict[str, Any]  # as in metrics.json

_MANY_MASKS = 50
# None of these changes what is learnt or scored.
_QUICK = (
    "logger=csv",
    "trainer.enable_progress_bar=false",
    f"checkpoint.every_n_steps={10**9}",
)


class WithoutOptimizer(Callback):
    """No run is resumed, and after fine-tuning AdamW's state is half of the checkpoint."""

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["optimizer_states"] = []


class OnlyStages(StageScorer):
    """Leaves the command once the stages are scored, before it saves and scores an untrained network."""

    def on_train_end(self, trainer: Any, module: Any) -> None:
        stages = [stage.as_dict(module.classes) for stage in self.stages]
        raise _Scored({"foreground_miou": stages[-1]["foreground_miou"], "stages": stages})


class _Scored(Exception):
    """Carries the metrics."""


@dataclass(frozen=True)
class Experiment:
    """A task, with its set and a folder to work in."""

    settings: SuiteSettings
    task: Task
    scratch: Path

    @property
    def run(self) -> Path:
        return self.scratch / "run"

    @property
    def labels(self) -> Path:
        return self.settings.labels_of(self.task.set)

    @property
    def data(self) -> dict[str, str]:
        is_voc = self.task.set == VOC and self.settings.voc
        return {"name": "voc" if is_voc else "folder", "root": str(self.settings.root_of(self.task.set))}

    @functools.cached_property
    def images(self) -> PhotoSet:
        return open_dataset(self.data)

    def few(self) -> list[str]:
        return [line for line in (self.labels / "few.txt").read_text("utf-8-sig").splitlines() if line]

    def masks_of(self, names: Iterable[str] | None) -> dict[str, Path]:
        """The mask files of the named training images, or of all."""
        records = {record.name: record for record in self.images.split("train")}
        return find_files(self.labels / "masks", [records[name] for name in names or records], ".png")

    def train(self, **data: object) -> Metrics:
        """wsseg-train, with these keys of `data`."""
        keys = self.data | data
        arguments = [f"data={keys.pop('name')}", *(f"data.{key}={value}" for key, value in keys.items())]
        # Left to itself, a run would cache less when others hold memory, and so train in another order.
        arguments += ["data.cache=true"] if self.settings.jobs > 1 else []
        arguments += [*_QUICK, f"out={self.run}", "overwrite=true", f"seed={self.task.seed}"]
        if self.task.scores_stages:  # No mirror image is seen, so none need be cached.
            arguments += [
                _callback(OnlyStages),
                f"data.masks={self.labels / 'masks'}",
                "method.mirror_below=0",
            ]
        else:
            arguments.append(_callback(WithoutOptimizer))
        try:
            train.main([*arguments, *self.settings.overrides_of(self.task)])
        except _Scored as scored:
            return dict(scored.args[0])
        return dict(json.loads((self.run / "metrics.json").read_bytes()))

    def train_with_masks(self, names: Sequence[str]) -> Metrics:
        for path in self.masks_of(names).values():
            _copy(path, self.scratch / path.relative_to(self.labels))
        return self.train(train_masks=self.scratch / "masks") | {"labelled": list(names)}

    def suggest(self, table: str) -> list[str]:
        """The images in a table of wsseg-suggest, for the latest run."""
        out = self.scratch / "suggest"
        suggest.main([f"ckpt={self.run}", f"out={out}", f"count={self.settings.count}"])
        with (out / table).open(encoding="utf-8-sig", newline="") as file:
            return [row["image"] for row in csv.DictReader(file)]


def run_row(experiment: Experiment) -> Metrics:
    if peer := ROWS[experiment.task.base].peer:
        return _peer(experiment, peer)
    row, labels = experiment.task.base.removeprefix("stages_"), experiment.labels
    match row:
        case "points" | "boxes":
            return experiment.train(**{f"train_{row}": labels / f"{row}.csv"})
        case "masks":
            return experiment.train_with_masks(experiment.few())
        case "masks_50":
            names = dict.fromkeys([*experiment.few(), *_in_random_order(experiment)])
            return experiment.train_with_masks(list(names)[:_MANY_MASKS])
        case "all_masks":
            return experiment.train(train_masks=labels / "masks")
        case "random":
            return experiment.train_with_masks(_in_random_order(experiment)[: experiment.settings.count])
        case "suggested":
            experiment.train()
            return experiment.train_with_masks(experiment.suggest("label_next.csv"))
        case "flipped":
            return _flipped(experiment)
    return experiment.train()


def _in_random_order(experiment: Experiment) -> list[str]:
    """The training images, with the untagged ones last: nobody would outline an image that shows nothing."""
    records = experiment.images.split("train")
    shuffled = [
        records[index] for index in np.random.default_rng(experiment.task.seed).permutation(len(records))
    ]
    return [record.name for record in sorted(shuffled, key=lambda record: not record.tags)]


def _flipped(experiment: Experiment) -> Metrics:
    """Train on a copy of the set with wrong tags, and count those in the first tenth of suggest's list."""
    images, root = experiment.images, experiment.scratch / "data"
    records, generator = images.split("train"), np.random.default_rng(experiment.task.seed)
    flips = _flips(records, len(images.classes), experiment.settings.flipped, generator)
    rows = [("image", "tags", "split")]
    for split in ("train", "val"):
        for index, record in enumerate(images.split(split)):
            path: Path = record.path  # type: ignore[attr-defined]
            name = f"{split}_{index}{path.suffix}"
            _copy(path, root / name)
            tags = flips.get(index, record.tags) if split == "train" else record.tags
            rows.append((name, ";".join(images.classes[tag] for tag in tags), split))
            if split == "val" and (mask := record.read_mask()) is not None:
                (root / "masks").mkdir(exist_ok=True)
                Image.fromarray(mask.numpy()).save(root / "masks" / f"{split}_{index}.png")
    with (root / "tags.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    (root / "classes.txt").write_text("\n".join(images.classes), encoding="utf-8")

    metrics = experiment.train(name="folder", root=root, background=str(images.background).lower())
    first = experiment.suggest("doubtful_tags.csv")[: max(1, len(records) // 10)]
    found = {rows[1 + index][0] for index in flips}.intersection(first)
    return metrics | {"flips": len(flips), "flips_found": 100 * len(found) / len(flips)}


def _flips(
    records: Sequence[Record], num_classes: int, share: float, generator: np.random.Generator
) -> dict[int, list[int]]:
    """By index, the wrong tags of some images. In turn, one loses a tag and the next gains one."""
    flips: dict[int, list[int]] = {}
    for index in generator.permutation(len(records)).tolist():
        tags = set(records[index].tags)
        if choices := sorted(set(range(num_classes)) - tags if len(flips) % 2 else tags):
            flips[index] = sorted(tags ^ {int(generator.choice(choices))})
        if len(flips) >= max(1, round(share * len(records))):
            break
    return flips


def _callback(kind: type[Callback]) -> str:
    return f"callbacks={{_target_:{kind.__module__}.{kind.__name__}}}"


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _peer(experiment: Experiment, peer: Peer) -> Metrics:
    from benchmarks.peers import classifier, common, supervised

    settings, task = experiment.settings, experiment.task
    recipe = common.Recipe(**settings.recipe_of_peer(peer))
    data = common.open_set(settings.root_of(task.set), recipe.side)
    if peer.method == "patchcore" and data.tags.any(dim=1).all():  # It needs untagged images.
        return {"foreground_miou": None}
    methods = {
        "gradcam": classifier.grad_cam,
        "patchcore": classifier.patchcore,
        "unet": supervised.unet,
        "dinov2": supervised.dinov2,
    }
    masks = experiment.masks_of(None if task.base.endswith("_all") else experiment.few())
    return methods[peer.method](data, recipe, task.seed, masks)
