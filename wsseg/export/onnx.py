"""Write a predictor as one ONNX file, and check that file against it."""

from __future__ import annotations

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
from wsseg.data.photos import photo_from_array
from wsseg.files import write_atomically
from wsseg.inference.pipeline import Pipeline
from wsseg.inference.predictor import Predictor
from wsseg.inference.views import resize_photo, shape_of, working_shape

PRECISIONS = ("fp32", "fp16", "int8")
NOT_IN_GRAPH: dict[str, Any] = {"tile": None, "sharpen": None, "min_region": 0.0}  # settings, as they are off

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
    predictor: Predictor, path: Path, precision: str = "fp32", photos: Iterable[Tensor] = ()
) -> Change | None:
    """Write the network of a predictor on the CPU, with its test-time settings but `NOT_IN_GRAPH` around it.

    The uint8 `photos` (3, H, W) measure the change in masks. For int8, every other one calibrates instead.
    """
    require_onnx()
    import onnx
    import onnxruntime

    from wsseg.export.precision import quantised
    from wsseg.export.tracing import trace_network, trace_pipeline

    predictor = predictor.with_settings(**NOT_IN_GRAPH)
    samples = [_reduced(photo, predictor.settings.size) for photo in photos]
    network = trace_network(predictor.network, torch.float16 if precision == "fp16" else torch.float32)
    if precision == "int8":
        pipeline = Pipeline(predictor.network, predictor.settings)
        shapes = [(photo, pipeline.view_shape(shape_of(photo), 1)) for photo in samples[::2]]
        network = quantised(network, (resize_photo(*pair, predictor.device)[None] for pair in shapes))
        samples = samples[1::2] or samples
    model = trace_pipeline(predictor, network)
    metadata: dict[str, Any] = {"classes": predictor.classes, "settings": predictor.settings.as_dict()}
    if predictor.pixels.range or predictor.pixels.bands:
        metadata["pixels"] = predictor.pixels.as_dict()
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    content = model.SerializeToString()

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # on a CPU, it warns of each fp16 constant that it cannot fold
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    _verify(session, predictor, _TOLERANCE if precision == "fp32" else 1)
    change = _measure(session, predictor, samples) if samples else None
    write_atomically(path, content)
    return change


def _verify(session: Any, predictor: Predictor, tolerance: float) -> None:
    """A trace can go wrong silently with a new version of PyTorch, so try it on a shape it has not seen."""
    import onnxruntime

    generator = torch.Generator().manual_seed(0)
    values = _as_input(
        torch.randint(256, (3, 90, 60), dtype=torch.uint8, generator=generator), predictor.pixels
    )
    theirs = session.run(["maps", "tags"], {"photos": values})
    photo = photo_from_array(values[0].transpose(1, 2, 0), predictor.pixels)
    [ours] = predictor.with_settings(refine=False).maps([photo])
    for expected, found in zip(ours, theirs, strict=True):
        error = (expected - torch.from_numpy(found[0])).abs().max().item()
        if not error <= tolerance:
            raise FloatingPointError(
                f"The exported graph's probabilities are off by {error:.3g}, so it was not written. Use "
                f"precision=fp32, or versions other than torch {torch.__version__} and "
                f"onnxruntime {onnxruntime.__version__}."
            )


def _measure(session: Any, predictor: Predictor, photos: Sequence[Tensor]) -> Change:
    changed = objects = pixels = 0
    for photo, result in zip(photos, predictor.label(photos), strict=True):
        [[theirs]] = session.run(["mask"], {"photos": _as_input(photo, predictor.pixels)})
        ours = result.mask.numpy()
        changed += int((ours != theirs).sum())
        objects += int(np.count_nonzero(ours | theirs))
        pixels += ours.size
    return Change(len(photos), changed / pixels, changed / objects if objects else None)


def _reduced(photo: Tensor, size: int) -> Tensor:
    """No larger than the maps, which is all that a comparison needs."""
    return resize_photo(photo, working_shape(shape_of(photo), size), photo.device).mul_(255).round_().byte()


def _as_input(photo: Tensor, pixels: PixelFormat) -> NDArray[np.float32]:
    """Values (1, bands, H, W) that the graph reads as the uint8 `photo`."""
    low, high = pixels.range or (0, 1)
    bands = [band - 1 for band in pixels.bands or (1, 2, 3)]
    values = np.full((1, max(bands) + 1, *shape_of(photo)), low, np.float32)
    values[0, bands] = low + photo[: len(bands)].numpy() * ((high - low) / 255)
    return values
