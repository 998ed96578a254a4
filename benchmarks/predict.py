"""The predict command's work, from JPEG files to mask PNGs and predictions.json: one scale, no overlays."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image

import wsseg
from benchmarks.harness import Bench, Disagreement, Row
from wsseg.config.inference import InferenceSettings
from wsseg.data import read_mask, read_photo
from wsseg.inference.folder import predict_files
from wsseg.inference.image_files import ImageFile, list_images
from wsseg.inference.outputs import Masks, PredictionRun, Tables
from wsseg.inference.predictor import Predictor
from wsseg.inference.views import resize_photo
from wsseg.models import build_network
from wsseg.workers import map_ahead

NETWORKS = ["resnet50", "dinov2_base"]
PHOTOS = 4096  # in a pass, which also starts and stops the workers
WARM_UP_SHARE = 8  # one photo in so many; cuDNN plans each view shape when it first meets it
CLASSES = [f"class {number}" for number in range(1, 21)]
CLASSES_SHOWN = 3  # the maps of all are computed
OBJECT_SHARE = 0.3
SHAPES = [(375, 500)] * 5 + [(333, 500), (333, 500), (500, 375), (500, 333), (400, 500), (281, 500)]


def generate_photos(folder: Path, count: int, shrink: int) -> None:
    """Patches of colour with grain, in VOC's commonest shapes."""
    folder.mkdir()
    for number in range(count):
        path = folder / f"{number:04}.jpg"
        if number >= 4 * len(SHAPES):
            path.write_bytes((folder / f"{number % (4 * len(SHAPES)):04}.jpg").read_bytes())
            continue
        shape = [side // shrink for side in SHAPES[number % len(SHAPES)]]
        pixels = F.interpolate(torch.rand(1, 3, 6, 6), shape, mode="bicubic")[0] + 0.05 * torch.randn(
            3, *shape
        )
        Image.fromarray((pixels.clamp(0, 1) * 255).byte().permute(1, 2, 0).numpy()).save(path, quality=90)


@torch.no_grad()
def random_predictor(name: str, size: int, files: list[ImageFile], device: torch.device) -> Predictor:
    """Random weights, set so that masks hold a few classes: empty ones are too cheap to box and write."""
    network = build_network({"name": name}, len(CLASSES)).to(device).to(memory_format=torch.channels_last)
    photos = torch.stack(
        [resize_photo(read_photo(str(file.source)), (size, size), device) for file in files[:8]]
    )
    for module in network.modules():
        if hasattr(module, "running_mean"):
            module.momentum = 1.0  # type: ignore[assignment]
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        logits, _ = network.train()(photos.contiguous(memory_format=torch.channels_last))
    shift = torch.full((len(CLASSES), 1, 1), -20.0, device=device)
    shift[:CLASSES_SHOWN] = -logits[:, :CLASSES_SHOWN].float().amax(dim=1).quantile(1 - OBJECT_SHARE)
    network.register_forward_hook(lambda _network, _inputs, outputs: (outputs[0] + shift, outputs[1]))
    return Predictor(network.eval(), CLASSES, InferenceSettings(size))


def predictors(bench: Bench, size: int, files: list[ImageFile]) -> Iterator[Predictor]:
    if bench.ckpt:
        yield wsseg.load(bench.ckpt, bench.device).with_settings(size=size, scales=(1.0,), flip=False)
        return
    for name in ["resnet_tiny"] if bench.small else NETWORKS:
        yield random_predictor(name, size, files, bench.device)


def check_masks(predictor: Predictor, files: list[ImageFile], out: Path) -> float:
    """Compare some written masks with single predictions. Returns the share of their pixels on objects."""
    shares = []
    for file in files[:: len(files) // 16 + 1]:
        written = read_mask(out / f"masks/{file.stem}.png").numpy()
        if (written == predictor.predict(str(file.source)).mask).mean() < 0.99:
            raise Disagreement(f"The mask of {file.name} differs from that of predicting it alone.")
        shares.append(float((written > 0).mean()))
    return sum(shares) / len(shares)


def time_pass(predictor: Predictor, files: list[ImageFile], out: Path) -> float:
    start = time.perf_counter()
    predict_files(run := PredictionRun(predictor, out), files, [Masks, Tables])
    if run.failures:
        raise ValueError(next(iter(run.failures.values())))
    return time.perf_counter() - start


def model_rate(predictor: Predictor, files: list[ImageFile]) -> float:
    """Images a second from pixels in memory to masks in memory."""
    inputs = list(map_ahead(predictor.reader.read, [file.source for file in files]))
    start = time.perf_counter()
    return sum(1 for _ in predictor.drafts(inputs, ordered=False, record=True)) / (
        time.perf_counter() - start
    )


def run(bench: Bench) -> Iterator[Row]:
    if bench.warm:
        return
    size, count = 64 if bench.small else 448, PHOTOS if bench.on_gpu and not bench.small else 8
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(bench.photos or Path(scratch, "photos"))
        if bench.photos is None:
            generate_photos(source, count, shrink=8 if bench.small else 1)
        files = list_images(source / "JPEGImages" if (source / "JPEGImages").is_dir() else source)[:count]

        for number, predictor in enumerate(predictors(bench, size, files)):
            warm_up = time_pass(predictor, files[::WARM_UP_SHARE], Path(scratch, str(number)))
            outs = [Path(scratch, f"{number}-{attempt}") for attempt in range(min(bench.repeats, 3))]
            passes = [time_pass(predictor, files, out) for out in outs]
            notes: dict[str, float | str] = {
                "warm-up s": warm_up,
                "model photos/s": model_rate(predictor, files),
                "object share": check_masks(predictor, files, outs[0]),
            }
            kind = "real" if bench.photos else "generated"
            name, weights = predictor.network.spec["name"], "trained" if bench.ckpt else "random"
            title = f"JPEG to mask PNG, {name} at {size} with {weights} weights, {len(files)} {kind} photos"
            yield Row(title, "photos/s", len(files) / statistics.median(passes), notes=notes)
