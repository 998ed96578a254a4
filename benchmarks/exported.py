"""CPU time of exported graphs in onnxruntime, on one thread, for a photo with one class to refine."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks.harness import Bench, Row
from benchmarks.predict import CLASSES, generate_photos
from wsseg.config.inference import InferenceSettings
from wsseg.config.resolve import Facts, resolve
from wsseg.export.onnx import require_onnx
from wsseg.inference.predictor import Predictor
from wsseg.models import create_network
from wsseg.models.spec import backbone_family

# Each model's changes to its default config, and its default iterations of refinement.
MODELS = {
    "timm/mobilenetv3_large_100.ra_in1k": ({"head_channels": 128}, 10),  # as in voc_mobile_taught
    "resnet18": ({}, 10),
    "dinov2_small": ({}, 3),
}


def milliseconds(graphs: list[bytes], photos: np.ndarray, repeats: int) -> list[float]:
    """The graphs take turns, after two rounds in which onnxruntime lays out its memory."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(each, options, ["CPUExecutionProvider"]) for each in graphs]
    timings: list[list[float]] = [[] for _ in graphs]
    for _ in range(2 + repeats):
        for session, times in zip(sessions, timings, strict=True):
            start = time.thread_time()
            session.run(["mask"], {"photos": photos})
            times.append((time.thread_time() - start) * 1e3)
    return [statistics.median(times[-repeats:]) for times in timings]


def run(bench: Bench) -> Iterator[Row]:
    if bench.warm:
        return
    require_onnx()
    from wsseg.export.tracing import join, trace_parts

    with tempfile.TemporaryDirectory() as scratch:
        source = Path(bench.photos, "JPEGImages") if bench.photos else Path(scratch, "photos")
        if not bench.photos:
            generate_photos(source, 1, shrink=1)
        photo = Image.open(min(source.iterdir())).convert("RGB").resize((500, 375))
    photos = np.ascontiguousarray(np.asarray(photo, np.float32).transpose(2, 0, 1)[None] / 255)

    for name, (changes, iterations) in {"resnet_tiny": ({}, 1)}.items() if bench.small else MODELS.items():
        network = create_network(_default_model(name) | changes | {"weights": None}, len(CLASSES)).eval()
        # No class passes this threshold, so the graph refines the likeliest alone.
        settings = [
            InferenceSettings(448, refine=True, refine_iterations=n, threshold=1) for n in (0, iterations)
        ]
        graphs = [join(*trace_parts(Predictor(network, CLASSES, each), torch.float), {}) for each in settings]
        plain, refined = milliseconds([each.SerializeToString() for each in graphs], photos, bench.repeats)
        notes: dict[str, float | str] = {
            f"with {iterations} iterations ms": refined,
            "refinement's share": 1 - plain / refined,
        }
        yield Row(f"ONNX graph, {name} at 448 with random weights, refine=false", "ms", plain, notes=notes)


def _default_model(name: str) -> dict[str, Any]:
    return resolve({"model": {"name": name}}, Facts(on_gpu=True, family=backbone_family(name)))["model"]
