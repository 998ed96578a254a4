"""Six kinds of evidence of where a class is, all learnt from frozen tokens and tags.

Each fails somewhere: a CAM on classes that fill the border, a probe on a backdrop that goes with the tag,
regression on anatomy that goes with it, and novelty on classes that look alike.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.method.seeds.labelled import Labelled
from wsseg.method.seeds.probes import fit_cam, fit_probe
from wsseg.method.settings import Method
from wsseg.method.targets import stretch
from wsseg.models.heads import against_background
from wsseg.ops import best_matches

_WIDTH = 256  # of a layer's tokens after PCA
_TOKENS_FOR_PCA = 100_000
_NEAREST_NEGATIVES = 3
_SAME_IMAGE = 0.995  # a mean best match that only the image itself reaches


class Tokens(NamedTuple):
    """N images' tokens, channels last."""

    deep: Tensor  # (N, h, w, D): the backbone's last
    joint: Tensor  # (N, h, w, J): every layer's, centred and reduced, with unit length in all

    def rows(self, index: Tensor) -> "Tokens":
        return Tokens(self.deep[index], self.joint[index])


class Evidence(NamedTuple):
    """Maps (N, C, h, w) from 0 to 1."""

    cam: Tensor  # of a tag head that also learns a background
    probe: Tensor  # of a linear probe on all layers, trained through each image's top tokens
    contrast: Tensor  # of such a probe on tokens less their image's mean, which holds what they all share
    ridge: Tensor  # how much better a token matches in images with the tag, other tags being equal
    rare_ridge: Tensor  # the same on whitened tokens, in which rare patterns count as much as common ones
    novelty: Tensor  # how unlike a token is to all those in images without the tag


class Projection:
    """PCA of tokens (..., D), fitted to a sample. Its results have unit length."""

    def __init__(self, sample: Tensor, width: int = _WIDTH, whiten: bool = False) -> None:
        rows = sample.flatten(0, -2)
        rows = rows[:: (len(rows) // _TOKENS_FOR_PCA) | 1].float()  # An odd stride visits every column.
        self.mean = rows.mean(dim=0)
        rows = F.normalize(rows - self.mean, dim=1)
        # On the host, since loading the GPU's solver takes longer than solving.
        variances, axes = torch.linalg.eigh((rows.T @ rows / len(rows)).cpu())
        axes = axes / variances.clamp(min=1e-6).sqrt() if whiten else axes
        self.axes = axes[:, -width:].to(rows.device)

    def __call__(self, tokens: Tensor) -> Tensor:
        # `out` rounds once, and spares a float32 copy.
        centred = torch.sub(tokens, self.mean, out=tokens.new_empty(tokens.shape))
        reduced = centred @ self.axes.to(tokens.dtype)
        lengths = torch.linalg.vector_norm(reduced, dim=-1, keepdim=True, dtype=torch.float32)
        return reduced.div_(lengths.clamp_(min=1e-12))


class Reducer:
    """A backbone's layers, each (N, h, w, D) and the deepest last -> `Tokens`. It is fitted to a few."""

    def __init__(self, layers: list[Tensor]) -> None:
        self.width = min(_WIDTH, max(8, layers[0].shape[3] // len(layers)), layers[0].shape[3])
        self._projections = [Projection(layer, self.width) for layer in layers]

    def __call__(self, layers: list[Tensor]) -> Tokens:
        reduced = [project(layer) for project, layer in zip(self._projections, layers, strict=True)]
        return Tokens(layers[-1], torch.cat(reduced, dim=3) / math.sqrt(len(layers)))


class Sample(NamedTuple):
    """The images that evidence is learnt from."""

    tokens: Tokens
    tags: Tensor  # (N, C)
    labelled: Labelled | None = None  # the first L of them
    images: Tensor | None = None  # with labels: the first M, for M >= L, as `labelled` has its own


def draw_images(tags: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Up to `count` rows of tags (N, C), drawn so that rare tags, and rare absences of a tag, show."""
    tags = tags.cpu()
    groups = torch.cat([tags, 1 - tags, 1 - tags.amax(dim=1, keepdim=True)], dim=1)
    chances = (groups / groups.sum(dim=0).clamp(min=1)).amax(dim=1)
    return torch.multinomial(chances, min(count, len(tags)), generator=generator)


class Witnesses:
    """Learns from a `Sample`, and then gives the `Evidence` for any images. `width` is the `Reducer`'s."""

    def __init__(
        self, sample: Sample, method: Method, width: int, bank_size: int, generator: torch.Generator
    ) -> None:
        tokens, tags = sample.tokens, sample.tags
        self._width, self._whiten = width, Projection(tokens.joint, width, whiten=True)
        self._cam = fit_cam(tokens.deep, tags, sample.labelled, method, generator)
        self._probe = fit_probe(tokens.joint, tags, sample.labelled, generator)
        self._contrast = fit_probe(tokens.joint, tags, sample.labelled, generator, centred=True)

        chosen = draw_images(tags, bank_size, generator).to(tags.device)
        self._banks = self._spaces(tokens.joint[chosen])
        self._bank_tags = tags[chosen]  # (B, C)
        centred = (self._bank_tags - self._bank_tags.mean(dim=0)).cpu()
        gram = centred.T @ centred + torch.eye(centred.shape[1])
        self._regression = torch.linalg.solve(gram, centred.T).T.to(tags.device)  # (B, C)
        self.is_everywhere = self._bank_tags.amin(dim=0) > 0  # (C,)

    def __call__(self, tokens: Tokens, tags: Tensor) -> Evidence:
        logits = self._cam(tokens.deep).masked_fill(tags[:, :, None, None] == 0, -1e4)
        cam = stretch(against_background(logits))
        deep, whitened = map(_other_matches, self._spaces(tokens.joint), self._banks)
        ridges = [(matches @ self._regression).mT for matches in (deep, whitened)]
        matched = [stretch(maps.unflatten(2, cam.shape[2:])) for maps in (*ridges, self._novelty(deep, tags))]
        # A tag that is on every image has nothing to be told from, and only the CAM's background remains.
        everywhere = self.is_everywhere[:, None, None]
        probes = [stretch(probe(tokens.joint).sigmoid()) for probe in (self._probe, self._contrast)]
        return Evidence(cam, *(torch.where(everywhere, cam, maps) for maps in (*probes, *matched)))

    def _spaces(self, joint: Tensor) -> tuple[Tensor, Tensor]:
        """The deepest layer's tokens and all layers' whitened ones, each (N, hw, width) with unit length."""
        joint = joint.flatten(1, 2)
        dtype = torch.float16 if joint.is_cuda else torch.float32  # bf16 has too few digits for matches
        return F.normalize(joint[..., -self._width :].float(), dim=2).to(dtype), self._whiten(joint).to(dtype)

    def _novelty(self, matches: Tensor, tags: Tensor) -> Tensor:
        """Best matches (N, hw, B) -> (N, C, hw), for the tagged classes alone."""
        novelty = matches.new_zeros(*tags.shape, matches.shape[1])
        images = torch.arange(len(tags), device=tags.device)
        for classes in tags.topk(max(1, int(tags.sum(dim=1).max())), dim=1).indices.T:
            negatives = matches.masked_fill(self._bank_tags.T[classes][:, None] > 0, -1)
            nearest = _highest(negatives, min(_NEAREST_NEGATIVES, matches.shape[2]))
            novelty[images, classes] = 1 - nearest.mean(dim=2)
        return novelty


def _highest(values: Tensor, count: int) -> Tensor:
    """`values.topk(count, dim=2).values`, overwriting them. On a GPU, topk takes several times as long."""
    found = []
    for _ in range(count):
        value, place = values.max(dim=2, keepdim=True)
        values.scatter_(2, place, -math.inf)
        found.append(value)
    return torch.cat(found, dim=2)


def _other_matches(tokens: Tensor, bank: Tensor) -> Tensor:
    """(N, hw, B) in float32. An image's match with itself says nothing, and becomes its usual match."""
    matches = best_matches(tokens, bank).float()
    is_itself = matches.mean(dim=1, keepdim=True) > _SAME_IMAGE
    return torch.where(is_itself, matches.mean(dim=2, keepdim=True), matches)
