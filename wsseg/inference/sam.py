"""Snapping masks to the segments of SAM 2 (Ravi et al. 2024), which was itself trained on masks."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.inference.evaluating import evaluating
from wsseg.inference.views import resize_photo
from wsseg.models.weights import download

SIDE = 1024  # at which the published models see an image

_SOURCE_VARIABLE, _DEFAULT_SOURCE = "WSSEG_SAM", "facebook/sam2.1-hiera-tiny"
_FILES = ("config.json", "model.safetensors")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_GRID = 16
_MIN_QUALITY, _MIN_STABILITY, _MIN_COVER = 0.7, 0.8, 0.6
_GPU_BYTES_PER_POINT = 2**28  # the decoder takes a tenth of this
_CPU_POINTS = 8


def load_sam(device: torch.device) -> Any:
    """The model that the environment names, or the default. It is read once."""
    return _load(os.environ.get(_SOURCE_VARIABLE) or _DEFAULT_SOURCE, device)


@torch.no_grad()
def sharpen(image: Tensor, maps: Tensor, threshold: float) -> Tensor:
    """Maps (C, h, w) of the uint8 `image` (3, H, W), changed so that their mask follows SAM's segments.

    A segment takes the label, background included, that covers most of it. Where segments overlap, the
    smallest decides. A pixel that changes its label gets the probabilities 1 and 0.
    """
    best, winner = maps.max(dim=0)
    before = (winner + 1) * (best > threshold)
    values = before.unique()
    if len(values) == 1:
        return maps
    covers = (before.flatten()[:, None] == values).float()  # (hw, V)
    after, smallest = before, torch.full(before.shape, torch.inf, device=maps.device)
    for logits in _segments(image, maps.device):
        inside = F.interpolate(logits[None], before.shape, mode="bilinear")[0] > 0  # (S, h, w)
        votes = inside.flatten(1).float() @ covers
        areas, (most, winner) = votes.sum(dim=1), votes.max(dim=1)
        areas = areas.masked_fill(most < _MIN_COVER * areas, torch.inf)
        area, segment = torch.where(inside, areas[:, None, None], torch.inf).min(dim=0)
        after = torch.where(area < smallest, values[winner][segment], after)
        smallest = torch.minimum(area, smallest)
    certain = after == torch.arange(1, len(maps) + 1, device=maps.device)[:, None, None]
    return torch.where(after == before, maps, certain.float())


def _segments(image: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Batches of logits (S, 256, 256): the good and stable segments that a grid of points prompts."""
    model = load_sam(device)
    side = model.config.prompt_encoder_config.image_size
    mean, std = torch.tensor([MEAN, STD], device=device)[..., None, None]
    with evaluating(model, device):
        embeddings = model.get_image_embeddings(
            ((resize_photo(image, (side, side), device) - mean) / std)[None]
        )
    line = (torch.arange(_GRID, device=device) + 0.5) * (side / _GRID)
    on_gpu = device.type == "cuda"
    count = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_POINT if on_gpu else 0
    for points in torch.cartesian_prod(line, line).split(max(_CPU_POINTS, count)):
        with evaluating(model, device):
            found = model(
                image_embeddings=embeddings, input_points=points[None, :, None], multimask_output=True
            )
        logits, quality = found.pred_masks[0].flatten(0, 1), found.iou_scores.flatten()
        stability = (logits > 1).sum(dim=(1, 2)) / (logits > -1).sum(dim=(1, 2))
        if len(kept := logits[(quality > _MIN_QUALITY) & (stability > _MIN_STABILITY)]):
            yield kept.float()


@functools.lru_cache(maxsize=1)
def _load(source: str, device: torch.device) -> Any:
    from transformers import Sam2Config, Sam2Model  # which takes seconds
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()  # which would run into the commands' own
    folder = Path(source).expanduser()
    try:
        if not folder.is_dir():
            folder, _ = (download(source, name).parent for name in _FILES)
        # The published files describe the video model, whose further weights are passed over.
        config = Sam2Config.from_json_file(folder / _FILES[0])
        with torch.random.fork_rng(devices=[]):
            model, report = Sam2Model.from_pretrained(
                folder, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
        if report["missing_keys"]:
            raise ValueError("its weights are another model's")
    except Exception as error:  # transformers, the hub and safetensors each have their own
        raise OSError(
            f"Could not load SAM 2 from '{source}' ({type(error).__name__}). "
            f"Set {_SOURCE_VARIABLE} to a folder that holds {' and '.join(_FILES)} of {_DEFAULT_SOURCE}."
        ) from error
    return model.to(device).eval()
