"""Write a predictor as one ONNX file, and check that file against it."""

import importlib.util
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.data import PixelFormat
from wsseg.files import writing_atomically
from wsseg.inference.predictor import Predictor
from wsseg.inference.views import resize_photo, shape_of, working_shape
from wsseg.progress import Progress, progress
from wsseg.workers import without_garbage_collection

NOT_IN_GRAPH: dict[str, Any] = {"tile": 0, "sharpen": "none"}  # settings, as they are off

_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_TOLERANCE = 0.01  # on probabilities; rounding gives a hundredth of this, a wrong graph far more


class Change(NamedTuple):
    """How a graph's masks differ from PyTorch's in float32."""

    images: int
    pixels: float  # the share of all pixels whose label changed
    objects: float | None  # the same, of the pixels that either mask gives a class, if there are any


def require_onnx() -> None:
    for name in _PACKAGES:
        if importlib.util.find_spec(name) is None:
            raise ImportError(
                f"Export needs {name}: pip install {' '.join(_PACKAGES)} "
                '(or, in a clone: pip install ".[onnx]")'
            )


def export_onnx(
    predictor: Predictor, path: Path, precision: str = "fp32", images: Iterable[Tensor] = ()
) -> Change | None:
    """Write the network of a predictor on the CPU, with its test-time settings but `NOT_IN_GRAPH` around it.

    The uint8 `images` (3, H, W) measure the change in masks. For int8, every other one calibrates instead.
    """
    require_onnx()
    import onnxruntime

    predictor = predictor.with_settings(**NOT_IN_GRAPH)
    samples = [_reduced(image, predictor.settings.size) for image in images]
    unseen = (samples[1::2] or samples) if precision == "int8" else samples
    with Progress("Tracing the model"), without_garbage_collection():
        content = _traced(predictor, precision, samples[::2])
    with writing_atomically(path) as draft:
        draft.write(content)
        draft.flush()
        with Progress("Checking the graph in onnxruntime"):
            options = onnxruntime.SessionOptions()
            options.log_severity_level = 3  # on a CPU, it warns of each fp16 constant that it cannot fold
            options.intra_op_num_threads = torch.get_num_threads()
            session = onnxruntime.InferenceSession(draft.name, options, providers=["CPUExecutionProvider"])
            _verify(session, predictor, _TOLERANCE if precision == "fp32" else 1)
        return _measure(session, predictor, unseen) if unseen else None


def _traced(predictor: Predictor, precision: str, calibration: Sequence[Tensor]) -> bytes:
    from wsseg.export import tracing

    around, network = tracing.trace_parts(predictor, torch.half if precision == "fp16" else torch.float)
    if precision == "int8":
        from wsseg.export.precision import quantised

        only = tracing.only_view_shape(predictor)
        shapes = [only or predictor.pipeline.view_shape(shape_of(image), 1) for image in calibration]
        views = (
            resize_photo(*pair, predictor.device)[None] for pair in zip(calibration, shapes, strict=True)
        )
        network = quantised(network, views)
    metadata: dict[str, Any] = {"classes": predictor.classes, "settings": predictor.settings.as_dict()}
    if predictor.pixels.range or predictor.pixels.bands:
        metadata["pixels"] = predictor.pixels.as_dict()
    texts = {key: json.dumps(value) for key, value in metadata.items()}
    return tracing.join(around, network, texts).SerializeToString()


def _verify(session: Any, predictor: Predictor, tolerance: float) -> None:
    """A trace can go wrong silently with a new version of PyTorch, so try it on a shape it has not seen."""
    import onnxruntime

    image = torch.randint(256, (3, 90, 60), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    if len(predictor.pixels.bands or "RGB") == 1:
        image = image[:1].expand(3, -1, -1)
    [maps], [tags] = session.run(["maps", "tags"], {"photos": _as_input(image, predictor.pixels)})
    [ours] = predictor.with_settings(refine=False).segment([image], maps=True)
    our_maps = np.asarray(ours.maps) * ours.allowed[:, None, None]
    error = np.maximum(np.abs(our_maps - maps).max(), np.abs(ours.tags - tags).max())
    if not error <= tolerance:
        raise FloatingPointError(
            f"The exported graph's probabilities are off by {error:.3g}, so it was not written. Use "
            f"precision=fp32, or versions other than torch {torch.__version__} and "
            f"onnxruntime {onnxruntime.__version__}."
        )


def _measure(session: Any, predictor: Predictor, images: Sequence[Tensor]) -> Change:
    changed = objects = pixels = 0
    for image, ours in zip(progress(images, "Comparing masks"), predictor.segment(images), strict=True):
        [[theirs]] = session.run(["mask"], {"photos": _as_input(image, predictor.pixels)})
        changed += int((ours.mask != theirs).sum())
        objects += int(np.count_nonzero(ours.mask | theirs))
        pixels += theirs.size
    return Change(len(images), changed / pixels, changed / objects if objects else None)


def _reduced(image: Tensor, size: int) -> Tensor:
    """No larger than the maps, which is all that a comparison needs."""
    return resize_photo(image, working_shape(shape_of(image), size), image.device).mul_(255).round_().byte()


def _as_input(image: Tensor, pixels: PixelFormat) -> NDArray[np.float32]:
    """Values (1, bands, H, W) that the graph reads as the uint8 `image`."""
    low, high = pixels.range or (0, 1)
    bands = [band - 1 for band in pixels.bands or (1, 2, 3)]
    values = np.full((1, max(bands) + 1, *shape_of(image)), low, np.float32)
    values[0, bands] = low + image[: len(bands)].numpy() * ((high - low) / 255)
    return values
