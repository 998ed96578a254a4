"""Each feature as people run it: with the defaults, in a new process, beside another checkout."""

import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from benchmarks.harness import Bench, Row
from benchmarks.settings import FeatureGroup
from wsseg.ops.kernels.build import cache_folder

HERE = Path(__file__).resolve().parents[1]
GENERATED = {"small": (40, (224, 224)), "large": (400, (775, 522))}  # images, and their size
TILE, TILED_IMAGES = 112, 4
# With small=true: a model that needs no download, and learns nothing.
_TINY = [
    "model=dinov2_small",
    "model.weights=null",
    "model.vit={hidden_size:32,num_hidden_layers:2,num_attention_heads:2}",
    "data.crop_size=28",
    "data.batch_size=2",
    "trainer.max_steps=4",
]
_TRAIN = "import sys, wsseg; wsseg.train(sys.argv[1], out=sys.argv[2], overrides=sys.argv[3:])"
_PREDICT = """import pathlib, sys, wsseg
model = wsseg.load(sys.argv[1], **({"tile": int(sys.argv[3])} if sys.argv[3:] else {}))
for prediction in model.predict_many(sorted(pathlib.Path(sys.argv[2]).iterdir())): prediction.mask
"""
_WARM_UP = """import torch, wsseg.ops
wsseg.WeakSegmenter, wsseg.ops.backend_for("cuda" if torch.cuda.is_available() else "cpu")
"""


class Feature(NamedTuple):
    group: FeatureGroup
    name: str
    arguments: list[str]  # of `python`, where {checkout} stands for the checkout's folder
    cache: str = "shared"  # Features that name the same one find what earlier ones have cached.
    error: str | None = None  # what its message must say, if it is meant to fail


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    first_line: float
    longest_silence: float
    miou: float | None


@dataclass(frozen=True)
class Checkout:
    """A copy of wsseg, with an empty folder for its outputs and its caches."""

    source: Path
    folder: Path
    on_gpu: bool

    def time(self, feature: Feature) -> Timing:
        """Its output goes to a pipe, as it would to a log."""
        command = [
            sys.executable,
            *(each.replace("{checkout}", str(self.source)) for each in feature.arguments),
        ]
        environment, lines = self._environment(feature.cache), []
        earlier_scores, before = self._scores(), os.times()
        moments = [time.perf_counter()]
        with subprocess.Popen(
            command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            for line in process.stdout or ():
                moments.append(time.perf_counter())
                lines.append(line.decode(errors="replace"))
        moments.append(time.perf_counter())
        after, output = os.times(), "".join(lines)
        if bool(process.returncode) != bool(feature.error) or (feature.error or "") not in output:
            raise ChildProcessError(f"'{feature.name}' went wrong in {self.source}:\n{output[-2000:]}")
        gaps = [later - earlier for earlier, later in itertools.pairwise(moments)]
        cpu = after.children_user + after.children_system - before.children_user - before.children_system
        scores = [
            json.loads(path.read_bytes())["foreground_miou"] for path in self._scores() - earlier_scores
        ]
        return Timing(sum(gaps), cpu, gaps[0], max(gaps), scores[0] if scores else None)

    def _scores(self) -> set[Path]:
        return set(self.folder.glob("*/metrics.json"))

    def _environment(self, cache_name: str) -> dict[str, str]:
        cache, kernels = self.folder / "caches" / cache_name, cache_folder() / "kernels"
        if not cache.exists():
            cache.mkdir(parents=True)
            kernels.mkdir(parents=True, exist_ok=True)
            (cache / "kernels").symlink_to(kernels)  # They are built once for a machine.
        paths = [str(self.source), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        python_path = os.pathsep.join(os.path.abspath(path) for path in paths)
        environment = os.environ | {"PYTHONPATH": python_path, "WSSEG_CACHE_DIR": str(cache)}
        if self.source != HERE:
            environment.pop("WSSEG_KERNEL_LIBRARY", None)  # which is of our sources
        return environment if self.on_gpu else environment | {"CUDA_VISIBLE_DEVICES": ""}


def features(root: Path, inputs: Path, train_keys: Sequence[str], ckpt: str | None) -> list[Feature]:
    """In the order that they run. `inputs` is an empty folder, for what they read besides the set."""
    with open(root / "tags.csv", newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    images = [root / row["image"] for row in rows]
    one, few, many = (_linked(images[:count], inputs / f"first-{count}") for count in (1, TILED_IMAGES, None))
    _write_table(inputs / "changed.csv", _with_two_tags_swapped(rows))
    data, model = ["data=folder", f"data.root={root}"], str(Path(ckpt).absolute()) if ckpt else "first"

    def command(name: str, *keys: str) -> list[str]:
        return [f"{{checkout}}/scripts/{name}.py", *keys]

    def predict(folder: Path, *keys: str) -> list[str]:
        return command("predict", f"ckpt={model}", f"input={folder}", f"out=masks-{folder.name}", *keys)

    def mistyped(name: str, *keys: str) -> Feature:
        return Feature(
            "keys", f"{name}.py, a wrong key", command(name, *keys, "treshold=1"), error="treshold"
        )

    train = command("train", *data, *train_keys)
    suggest = command("suggest", f"ckpt={model}", *data)
    first_run = [] if ckpt else [Feature("train", "wsseg-train", [*train, "out=first"])]
    count, tiled = len(images), f"{TILED_IMAGES} images with tile={TILE}"
    changed = f"data.table={inputs / 'changed.csv'}"
    return [
        *first_run,
        Feature("again", "wsseg-train again, with other tags", [*train, changed, "out=second"]),
        Feature("suggest", "wsseg-suggest", [*suggest, "out=suggested"]),
        Feature("suggest", "wsseg-suggest again", [*suggest, "out=suggested-again"]),
        Feature("evaluate", "wsseg-evaluate", command("evaluate", f"ckpt={model}", *data, "out=scores")),
        Feature("export", "wsseg-export", command("export", f"ckpt={model}", "out=exported")),
        Feature("predict", "wsseg-predict, 1 image", predict(one)),
        Feature("predict", f"wsseg-predict, {count} images", predict(many)),
        Feature("predict", "predict_many, 1 image", ["-c", _PREDICT, model, str(one)]),
        Feature("predict", f"predict_many, {count} images", ["-c", _PREDICT, model, str(many)]),
        Feature("tiled", f"wsseg-predict, {tiled}", predict(few, f"tile={TILE}")),
        Feature("tiled", f"predict_many, {tiled}", ["-c", _PREDICT, model, str(few), str(TILE)]),
        Feature("python", "wsseg.train", ["-c", _TRAIN, str(root), "python", *train_keys], cache="python"),
        mistyped("train", *data),
        mistyped("check_data", *data),
        mistyped("predict", f"ckpt={model}", f"input={one}"),
        *(mistyped(name, f"ckpt={model}") for name in ("suggest", "evaluate", "export")),
    ]


def run(bench: Bench) -> Iterator[Row]:
    if bench.warm:
        return
    sources = [HERE, *([Path(bench.against).expanduser().absolute()] if bench.against else [])]
    if not (sources[-1] / "scripts/train.py").is_file():
        raise FileNotFoundError(f"against: '{bench.against}' is not a checkout of wsseg.")
    train_keys, failures = [*(_TINY if bench.small else []), *bench.train_keys], []
    with tempfile.TemporaryDirectory() as scratch:
        for root in _sets(bench, Path(scratch)):
            inputs, *folders = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(1 + len(sources)))
            checkouts = [Checkout(*pair, bench.on_gpu) for pair in zip(sources, folders, strict=True)]
            chosen = _chosen(features(root, inputs, train_keys, bench.ckpt), bench.features)
            for checkout in checkouts:  # for Python's bytecode, the system's file cache and the kernels
                checkout.time(Feature("python", "importing wsseg", ["-c", _WARM_UP]))
            for feature in chosen:
                try:
                    yield _row(f"{root.name}: {feature.name}", *(each.time(feature) for each in checkouts))
                except ChildProcessError as error:
                    failures.append(error)
    if failures:
        raise ExceptionGroup("Some features failed.", failures)


def _chosen(all_features: list[Feature], groups: Sequence[str]) -> list[Feature]:
    needed = {*groups, "train"} if set(groups) - {"python"} else set(groups)  # They need its model.
    return [feature for feature in all_features if not groups or feature.group in needed]


def _row(name: str, ours: Timing, other: Timing | None = None) -> Row:
    labels = {"cpu_seconds": "CPU s", "first_line": "first line s", "longest_silence": "longest silence s"}
    notes: dict[str, float | str] = {}
    for field, label in (labels | {"miou": "foreground mIoU"}).items():
        values = [getattr(timing, field, None) for timing in (ours, other)]
        if values[0] is not None:
            notes[label] = " against ".join(f"{value:.1f}" for value in values if value is not None)
    return Row(name, "s", ours.seconds, notes=notes, other=other.seconds if other else None)


def _sets(bench: Bench, scratch: Path) -> list[Path]:
    if bench.sets:
        return [Path(root).expanduser().absolute() for root in bench.sets]
    sizes = {"tiny": (12, (128, 120))} if bench.small else GENERATED
    return [_generated(scratch / name, count, size) for name, (count, size) in sizes.items()]


def _generated(root: Path, count: int, size: tuple[int, int]) -> Path:
    """Mottled JPEGs, half of them with a red disc, and masks for the quarter that is val."""
    generator, rows = np.random.default_rng(0), []
    ys, xs = np.ogrid[: size[1], : size[0]]
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    for number in range(count):
        has_disc, split = number % 2 == 0, "val" if number // 2 % 4 == 0 else "train"
        mottle = Image.fromarray(generator.integers(60, 160, (12, 12, 3), dtype=np.uint8)).resize(size)
        x, y, radius = generator.uniform((0.2, 0.2, 0.1), (0.8, 0.8, 0.2)) * (*size, min(size))
        mask = ((xs - x) ** 2 + (ys - y) ** 2 < radius**2) & has_disc
        image = np.where(mask[..., None], np.array([220, 40, 40], np.uint8), np.asarray(mottle))
        Image.fromarray(image).save(root / f"images/{number}.jpg")
        if split == "val":
            Image.fromarray(mask.astype(np.uint8)).save(root / f"masks/{number}.png")
        rows.append({"image": f"images/{number}.jpg", "tags": "disc" if has_disc else "", "split": split})
    _write_table(root / "tags.csv", rows)
    return root


def _with_two_tags_swapped(rows: list[dict[str, str]]) -> list[dict[str, str]]:
    rows = [dict(row) for row in rows]
    first, *others = (row for row in rows if row.get("split", "train") == "train")
    second = next((row for row in others if row["tags"] != first["tags"]), first)
    first["tags"], second["tags"] = second["tags"], first["tags"]
    return rows


def _write_table(path: Path, rows: list[dict[str, str]]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def _linked(images: Sequence[Path], folder: Path) -> Path:
    folder.mkdir()
    for number, image in enumerate(images):
        (folder / f"{number}{image.suffix}").symlink_to(image)
    return folder
