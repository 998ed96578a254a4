"""Where in large images their tags belong: multiple-instance learning by nearest neighbours.

A place shows a class if it is unlike every place of the images without the tag, and like some place of
another image with it. No image is compared with itself, so nothing can be learnt by heart.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.method.protocols import draw_balanced

_WINDOWS_AT_ONCE, _PLACES_AT_ONCE = 16, 1024
_UNUSUAL, _RANDOM = 4, 2  # places that are kept of a window, of each kind
_COLOUR_CELLS = 16  # along a window's side
_WIDTH = 128  # of tokens after a random projection
_BANK_IMAGES, _BANK_PLACES = 256, 32_768
_TAGGED_WEIGHT = 0.5  # what being like tagged images counts for, beside being unlike the others


class Descriptors(NamedTuple):
    """P places of an image, as the backbone or as colour statistics see them."""

    at: Tensor  # (P, 2): y and x in the image's pixels
    values: Tensor  # (P, D)
    oddness: Tensor  # (P,): how unlike the rest of its image a place is


class Scored(NamedTuple):
    at: Tensor  # (P, 2)
    scores: Tensor  # (P, C): above 1 a place shows the class, and below 0 it does not


def describe_places(
    image: Tensor,
    windows: Tensor,
    encode: Callable[[list[Tensor]], tuple[Tensor, Tensor]],
    generator: torch.Generator,
) -> list[Descriptors]:
    """The two kinds of descriptors of an image (3, H, W) through `windows` (W, 4), each as y0, x0, y1 and x1.

    `encode` turns uint8 crops into canvases (N, 3, S, S) from 0 to 1, and their features (N, D, h, w).
    Colours serve where it is untrained.
    """
    parts = []
    for some in windows.tensor_split(-(-len(windows) // _WINDOWS_AT_ONCE)):
        canvases, tokens = encode([image[:, y0:y1, x0:x1] for y0, x0, y1, x1 in some.tolist()])
        grids = (_projected(tokens.float()), _colours(canvases))
        parts.append([_few_places(grid, some, generator) for grid in grids])
    return [Descriptors(*map(torch.cat, zip(*kind, strict=True))) for kind in zip(*parts, strict=True)]


def score_places(
    described: Sequence[Sequence[Descriptors]], tags: Tensor, device: torch.device, generator: torch.Generator
) -> list[Scored]:
    """Each image's places, from its `describe_places` and the tags (N, C).

    A class is scored by the kind that best tells which images have its tag. If all have, every place has it.
    """
    chosen = draw_balanced(tags.float(), _BANK_IMAGES, generator)
    raw = [_contrasts(kind, tags, chosen, device, generator) for kind in zip(*described, strict=True)]
    scores = [[torch.full_like(one, -torch.inf) for one in kind] for kind in raw]
    highest = torch.stack([torch.stack([one.amax(dim=0) for one in kind]) for kind in raw])  # (kinds, N, C)
    for label, tagged in enumerate(tags.T):
        if tagged.all() or not tagged.any():
            for one in scores[0]:
                one[:, label] = torch.inf
            continue
        with_tag, without = highest[:, tagged, label], highest[:, ~tagged, label]
        ordered = torch.searchsorted(without.sort().values, with_tag.contiguous()) / without.shape[1]
        gap = (with_tag.mean(dim=1) - without.mean(dim=1)) / highest[..., label].std(dim=1).clamp(min=1e-9)
        best = int((ordered.mean(dim=1) + 0.01 * gap).argmax())
        low = without[best].median()
        high = torch.maximum(without[best].quantile(0.9), (low + with_tag[best].median()) / 2)
        for one, contrast in zip(scores[best], raw[best], strict=True):
            one[:, label] = (contrast[:, label] - low) / (high - low).clamp(min=1e-6)
    return [
        Scored(torch.cat([kind.at for kind in image]), torch.cat(parts))
        for image, *parts in zip(described, *scores, strict=True)
    ]


def _projected(tokens: Tensor) -> Tensor:
    axes = torch.randn(tokens.shape[1], _WIDTH, generator=torch.Generator().manual_seed(0)) / _WIDTH**0.5
    return F.normalize(tokens.permute(0, 2, 3, 1), dim=3) @ axes.to(tokens.device)


def _colours(images: Tensor) -> Tensor:
    """(N, 3, S, S) -> (N, cells, cells, 12): each channel's mean, spread, highest and lowest value."""
    mean, square = (F.adaptive_avg_pool2d(planes, _COLOUR_CELLS) for planes in (images, images**2))
    high, low = (F.adaptive_max_pool2d(planes, _COLOUR_CELLS) for planes in (images, -images))
    spread = (square - mean**2).clamp(min=0).sqrt()
    return torch.cat([mean, spread, (high - mean) / 2, (low + mean) / 2], dim=1).permute(0, 2, 3, 1)


def _few_places(grid: Tensor, windows: Tensor, generator: torch.Generator) -> Descriptors:
    """Of each window's values (N, h, w, D), the oddest, for small things, and random ones, for large."""
    count, height, width, _ = grid.shape
    values, every = grid.flatten(1, 2), grid.flatten(0, 2)
    usual = every[torch.randperm(len(every), generator=generator)[: min(512, len(every) // 8 + 1)]]
    distances = torch.cdist(every, usual).topk(min(8, len(usual)), largest=False).values
    oddness = distances.mean(dim=1).view(count, -1).cpu()
    drawn = torch.randint(height * width, (count, _RANDOM), generator=generator)
    kept = torch.cat([oddness.topk(min(_UNUSUAL, height * width)).indices, drawn], dim=1)
    shares = (torch.stack([kept // width, kept % width], dim=2) + 0.5) / torch.tensor([height, width])
    at = windows[:, None, :2] + shares * (windows[:, None, 2:] - windows[:, None, :2])
    rows = torch.arange(count)[:, None]
    return Descriptors(
        at.flatten(0, 1), values[rows, kept].flatten(0, 1).half().cpu(), oddness[rows, kept].flatten()
    )


def _contrasts(
    kind: Sequence[Descriptors],
    tags: Tensor,
    chosen: Tensor,
    device: torch.device,
    generator: torch.Generator,
) -> list[Tensor]:
    """(P, C) for each image, against a bank of the oddest and of random places of the `chosen` images."""
    half = min(_BANK_PLACES // len(chosen), 2 * max(len(image.at) for image in kind)) // 2
    rows = []
    for image in (kind[index] for index in chosen.tolist()):
        oddest = image.oddness.argsort(descending=True)[torch.arange(half) % len(image.at)]
        rows.append(
            image.values[torch.cat([oddest, torch.randint(len(image.at), (half,), generator=generator)])]
        )
    bank, tagged = torch.cat(rows).to(device).float(), tags[chosen].T.to(device)  # (B * n, D), (C, B)

    def contrast(values: Tensor, others: Tensor) -> Tensor:
        nearest = torch.cdist(values.to(device).float(), bank).view(len(values), len(chosen), -1).amin(dim=2)
        unlike, like = (_two_nearest(nearest, side & others.to(device)) for side in (~tagged, tagged))
        return (unlike - _TAGGED_WEIGHT * like).cpu()

    return [
        torch.cat([contrast(some, chosen != index) for some in image.values.split(_PLACES_AT_ONCE)])
        for index, image in enumerate(kind)
    ]


def _two_nearest(distances: Tensor, counted: Tensor) -> Tensor:
    """(P, B) and (C, B) -> (P, C), or 0 if no image counts. One wrongly tagged image cannot hide a class."""
    two = distances[:, None].masked_fill(~counted, torch.inf).topk(min(2, counted.shape[1]), largest=False)
    return two.values.nan_to_num(posinf=torch.nan).nanmean(dim=2).nan_to_num()
