"""Makes a `Backbone` of any module that returns maps, by running it on blank images."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.models.backbones.normalisation import checked_normalisation
from wsseg.models.features import MASK_STRIDE, Backbone, Features

_PROBE_SIZE = (224, 224)  # a multiple of every usual stride and patch size
_FINEST_STRIDE = 8  # affinities hold the square of the deep map's size
_COARSEST_STRIDE = 16
_LARGEST_MULTIPLE = 64


class ProbedBackbone(Backbone):
    """The coarsest of `model`'s maps is `deep`, the one before it `middle`, and one at stride 4 `detail`.

    A model that takes only one size sees every image resized to that.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self._only_size: tuple[int, ...] | None = None
        published = getattr(model, "pretrained_cfg", {})  # timm's data config
        mean = _declared(model, "mean", published.get("mean", self.mean))
        std = _declared(model, "std", published.get("std", self.std))
        self.mean, self.std = checked_normalisation(mean, std)

        size = tuple(published.get("input_size", _PROBE_SIZE)[-2:])
        maps = self._probe(*size)
        self._strides = [_stride(size[0], each.shape[2]) for each in maps]
        *finer, self._deep = order = sorted(range(len(maps)), key=self._strides.__getitem__)
        self.channels, self.stride = maps[self._deep].shape[1], self._strides[self._deep]
        between = [i for i in finer if MASK_STRIDE < self._strides[i] <= _COARSEST_STRIDE]
        self._middle = between[-1] if between else self._deep
        self._detail = next((i for i in reversed(order) if self._strides[i] <= MASK_STRIDE), None)
        self.detail_channels = 0 if self._detail is None else maps[self._detail].shape[1]
        if self.stride < _FINEST_STRIDE:
            self.stride *= math.ceil(_FINEST_STRIDE / self.stride)
        elif self.stride > self._strides[self._middle] == _COARSEST_STRIDE:
            self.stride = _COARSEST_STRIDE
        self._find_sizes(size)

    @property
    def size_multiple(self) -> int:
        return self._multiple

    def forward(self, images: Tensor) -> Features:
        maps = self._maps(images)
        deep, middle = (self._at(self.stride, maps, index, images) for index in (self._deep, self._middle))
        detail = None if self._detail is None else self._at(MASK_STRIDE, maps, self._detail, images)
        return Features(deep, detail, middle)

    def _at(self, stride: int, maps: list[Tensor], index: int, images: Tensor) -> Tensor:
        """One of the maps at that stride. No choice here depends on a size, so one export serves them all."""
        factor, rest = divmod(stride, self._strides[index])
        if self._is_exact and not rest:
            return maps[index] if factor == 1 else F.avg_pool2d(maps[index], factor)
        size = [(side + stride - 1) // stride for side in images.shape[2:]]
        return F.interpolate(maps[index], size, mode="bilinear").to(maps[index].dtype)

    def _maps(self, images: Tensor) -> list[Tensor]:
        if self._only_size is not None:
            images = F.interpolate(images, self._only_size, mode="bilinear")
        output = self.model(images)
        if isinstance(output, Mapping):
            output = list(output.values())
        maps = list(output) if isinstance(output, list | tuple) else [output]
        if not maps or not all(isinstance(each, Tensor) and each.dim() == 4 for each in maps):
            found = [tuple(each.shape) if isinstance(each, Tensor) else type(each).__name__ for each in maps]
            raise ValueError(
                "A backbone must return a map (N, D, h, w) or a list of maps, but for images "
                f"{tuple(images.shape)}, {type(self.model).__name__} returned {found}. "
                "Leave out its pooling and classifier, and reshape tokens to a grid."
            )
        channels_come_last = getattr(self.model, "output_fmt", None) == "NHWC"  # as timm declares it
        return [each.permute(0, 3, 1, 2) for each in maps] if channels_come_last else maps

    def _probe(self, height: int, width: int) -> list[Tensor]:
        """The maps of a blank image. The model's statistics and modes, and the random state, stay."""
        modes = {module: module.training for module in self.model.modules()}
        state = itertools.chain(self.model.parameters(), self.model.buffers())
        like = next((each for each in state if each.is_floating_point()), torch.zeros((), device="cpu"))
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]), like.device:
                self.model.eval()
                return self._maps(torch.zeros(1, 3, height, width, dtype=like.dtype))
        finally:
            for module, mode in modes.items():
                module.training = mode

    def _find_sizes(self, known_size: tuple[int, ...]) -> None:
        """Find the least multiple at which the maps are exactly the image's size over their strides."""
        least = math.lcm(self.stride, self._strides[self._deep])
        working = []
        for multiple in (least << doublings for doublings in range(4)):
            if multiple > max(least, _LARGEST_MULTIPLE):
                break
            height, width = 5 * multiple, 7 * multiple
            try:
                maps = self._probe(height, width)
            except (AssertionError, RuntimeError, ValueError):
                continue
            sizes = [(height / stride, width / stride) for stride in self._strides]
            if [each.shape[2:] for each in maps] == sizes:
                self._multiple, self._is_exact = multiple, True
                return
            working.append(multiple)
        self._multiple, self._is_exact = min(working, default=self.stride), False
        self._only_size = None if working else known_size


def _stride(side: int, cells: int) -> int:
    """Where layers lose a border or round a size up, the stride is the nearest power of two."""
    is_whole = side % cells == 0 and side // cells <= 32
    return side // cells if is_whole else 2 ** max(0, round(math.log2(side / cells)))


def _declared(model: nn.Module, name: str, default: Any) -> Any:
    given = getattr(model, name, None)
    return default if given is None or callable(given) else given
