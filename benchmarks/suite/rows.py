"""Carry out one task of the suite. Our own rows go through the commands, as a user's would."""

from __future__ import annotations

import contextlib
import csv
import gc
import json
import shutil
import time
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.suite.settings import PEERS, VOC, Settings, Task
from wsseg.cli import suggest, train
from wsseg.data import PhotoSet, Record, open_dataset
from wsseg.evaluation.matching import find_files

_KEPT = ("foreground_miou", "miou", "tag_map", "iou", "median_regions", "warnings", "train_seconds")


def run_task(settings: Settings, task: Task) -> dict[str, Any]:
    """The task's entry in results.json. If it fails, the entry has only `error`: the end of its log."""
    folder, start = settings.folder_of(task), time.monotonic()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    log = folder / "log.txt"
    with (
        log.open("w", encoding="utf-8") as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        try:
            run = _peer if task.base in PEERS else _flipped if task.base == "flipped" else _ours
            result = run(settings, task, folder)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code != 1:  # a signal
                raise
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            result = None
    gc.collect()
    torch.cuda.empty_cache()
    if result is None:
        return {"error": log.read_text(encoding="utf-8")[-1500:]}
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return {**result, "seconds": round(time.monotonic() - start, 1), "device": device, "jobs": settings.jobs}


def _open(settings: Settings, task: Task) -> PhotoSet:
    return open_dataset({"name": _layout(settings, task), "root": str(settings.root_of(task.set))})


def _layout(settings: Settings, task: Task) -> str:
    return "voc" if task.set == VOC and settings.voc else "folder"


def _masks(
    settings: Settings, task: Task, records: Sequence[Record], names: Iterable[str] | None
) -> dict[str, Path]:
    """The mask files of the named training images, or of all."""
    if names is not None:
        by_name = {record.name: record for record in records}
        records = [by_name[name] for name in names]
    return find_files(settings.labels_of(task.set) / "masks", records, ".png")


def _few(settings: Settings, task: Task) -> list[str]:
    lines = (settings.labels_of(task.set) / "few.txt").read_text(encoding="utf-8-sig").splitlines()
    return [line.strip() for line in lines if line.strip()]


def _train(settings: Settings, task: Task, folder: Path, *arguments: str) -> dict[str, Any]:
    background = ["data.background=false"] if task.set in settings.no_background else []
    fixed = [f"out={folder / 'run'}", f"seed={task.seed}", "logger=csv", "trainer.enable_progress_bar=false"]
    train.main([*fixed, *background, *arguments, *settings.overrides_of(task)])
    return dict(json.loads((folder / "run/metrics.json").read_bytes()))


def _suggest(run: Path, out: Path, table: str, *arguments: str) -> list[str]:
    suggest.main([f"ckpt={run}", f"out={out}", *arguments])
    with (out / table).open(encoding="utf-8-sig", newline="") as file:
        return [row["image"] for row in csv.DictReader(file)]


def _ours(settings: Settings, task: Task, folder: Path) -> dict[str, Any]:
    labels, extra = settings.labels_of(task.set), {}
    arguments = [f"data={_layout(settings, task)}", f"data.root={settings.root_of(task.set)}"]
    if task.base in ("points", "boxes"):
        arguments.append(f"data.train_{task.base}={labels / f'{task.base}.csv'}")
    elif task.base == "all_masks":
        arguments.append(f"data.train_masks={labels / 'masks'}")
    elif task.base != "tags":
        records = _open(settings, task).split("train")
        extra["labelled"] = _images_to_label(settings, task, folder, records)
        for path in _masks(settings, task, records, extra["labelled"]).values():
            _copy(path, folder / path.relative_to(labels))
        arguments.append(f"data.train_masks={folder / 'masks'}")
    metrics = _train(settings, task, folder, *arguments)
    if task.base != "tags":
        shutil.rmtree(folder / "run/checkpoints")
    return {
        **{key: metrics.get(key) for key in _KEPT},
        **extra,
        "background": task.set not in settings.no_background,
    }


def _images_to_label(settings: Settings, task: Task, folder: Path, records: Sequence[Record]) -> list[str]:
    if adviser := task.adviser(settings):
        run = settings.folder_of(adviser) / "run"
        return _suggest(run, folder / "suggest", "label_next.csv", f"count={settings.count}")
    if task.base == "random":  # nobody would outline an image that shows nothing
        tagged = [record.name for record in records if record.tags]
        return [str(name) for name in np.random.default_rng(task.seed).permutation(tagged)[: settings.count]]
    return _few(settings, task)


def _flipped(settings: Settings, task: Task, folder: Path) -> dict[str, Any]:
    """Train on a copy in which some images lose a tag, and as many gain one. See where suggest lists them."""
    photo_set, generator = _open(settings, task), np.random.default_rng(task.seed)
    records, classes = photo_set.split("train"), photo_set.classes
    names = [f"{index}{record.path.suffix}" for index, record in enumerate(records)]  # type: ignore[attr-defined]
    tags = [set(record.tags) for record in records]
    flips: dict[str, str] = {}
    for index in generator.permutation(len(records)).tolist():
        if len(flips) >= max(1, round(settings.flipped * len(records))):
            break
        kind = ("removed", "added")[len(flips) % 2]
        if choices := sorted(tags[index] if kind == "removed" else set(range(len(classes))) - tags[index]):
            tags[index] ^= {int(generator.choice(choices))}
            flips[names[index]] = kind
    for record, name in zip(records, names, strict=True):
        _copy(record.path, folder / "data" / name)  # type: ignore[attr-defined]
    with (folder / "data/tags.csv").open("w", encoding="utf-8", newline="") as file:
        rows = (
            [name, ";".join(classes[tag] for tag in sorted(own)), "train"]
            for name, own in zip(names, tags, strict=True)
        )
        csv.writer(file).writerows([["image", "tags", "split"], *rows])
    _train(settings, task, folder, "data=folder", f"data.root={folder / 'data'}")
    first = _suggest(folder / "run", folder / "suggest", "doubtful_tags.csv")[: max(1, len(records) // 10)]
    for used in ("data", "run/checkpoints"):
        shutil.rmtree(folder / used)
    found = [flips[name] for name in first if name in flips]
    return {
        "flips": len(flips),
        "flips_found": 100 * len(found) / len(flips),
        "found_by_kind": {kind: found.count(kind) for kind in ("removed", "added")},
    }


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _peer(settings: Settings, task: Task, folder: Path) -> dict[str, Any]:
    from benchmarks.peers import classifier, common, unet

    recipe = common.Recipe(
        settings.peer_encoder, settings.peer_weights, settings.peer_side, settings.peer_steps
    )
    data = common.open_set(settings.root_of(task.set), task.set not in settings.no_background, recipe.side)
    if task.base == "patchcore" and data.tags.any(dim=1).all():
        return {"foreground_miou": None}
    masks = {}
    if settings.labels_of(task.set).is_dir():
        masks = _masks(settings, task, data.train, None if task.base == "unet_all" else _few(settings, task))
    peer = {"gradcam": classifier.grad_cam, "patchcore": classifier.patchcore}.get(task.base, unet.unet)
    metrics = peer(data, recipe, task.seed, masks)
    return {key: metrics[key] for key in (*_KEPT, "threshold") if metrics.get(key) is not None}
