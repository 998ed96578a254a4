"""Running the network on a stream of images, in batches of views that share a shape."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from wsseg.inference.pipeline import Pipeline, mean_of
from wsseg.inference.transfers import upload
from wsseg.inference.views import STRIP_VALUES, Shape, resize_photos, shape_of

# On a GPU, a photo waits for others of its shape until so much is held.
_WAIT_BYTES = 2**30  # of photos and what is kept for them
_WAIT_PHOTOS = 512  # where results must keep their order
_BATCH_VIEWS = 32
_GPU_BYTES_PER_BATCH_PIXEL = 2**13  # larger cards are faster, and need larger batches to keep them busy
_STACK_VALUES_PER_BATCH_PIXEL = 16  # in the float copies and the maps of a stack of photos

# cuDNN's attention builds a new plan for each sequence length, which costs more than a folder of photos.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Seen(NamedTuple):
    """N photos, and what the network made of them."""

    numbers: list[int]  # their places in the stream
    stacks: list[Tensor]  # the photos, in uint8 stacks (n, 3, H, W) of one shape each
    logits: list[Tensor]  # (N, flips, C, h, w) for each scale
    tags: Tensor  # (N, C)

    def parts(self) -> Iterator[Seen]:
        """One for each stack."""
        stop = 0
        for stack in self.stacks:
            rows = slice(stop, stop := stop + len(stack))
            yield Seen(self.numbers[rows], [stack], [scale[rows] for scale in self.logits], self.tags[rows])


def look_in_order(
    pipeline: Pipeline, num_classes: int, photos: Iterable[Tensor], device: torch.device
) -> Iterator[Seen]:
    """As `look_at`, but one photo at a time, each in its turn."""
    settings = pipeline.settings
    view_pixels = sum((settings.size * scale) ** 2 for scale in settings.scales) * (1 + settings.flip)
    kept_bytes = max(4 * num_classes * view_pixels / 16, _WAIT_BYTES / _WAIT_PHOTOS)  # logits, at stride 4
    ready: dict[int, Seen] = {}
    turn = 0
    for batch in look_at(pipeline, num_classes, photos, device, kept_bytes):
        singles = [photo for stack in batch.stacks for photo in stack.split(1)]
        ready.update(zip(batch.numbers, batch._replace(stacks=singles).parts(), strict=True))
        while turn in ready:
            yield ready.pop(turn)
            turn += 1


def look_at(
    pipeline: Pipeline,
    num_classes: int,
    photos: Iterable[Tensor],
    device: torch.device,
    kept_bytes: float = 0,
) -> Iterator[Seen]:
    """Run uint8 photos (3, H, W) in batches, each as soon as it is full. Nothing here waits for the GPU.

    `kept_bytes` is for a caller who holds each result until its turn: that much for it, besides the photo.
    """
    pixels, settings = _batch_pixels(device), pipeline.settings
    # By the shapes of their views, oldest first: the bytes that came before them, and the photos by number.
    waiting: dict[tuple[Shape, ...], tuple[float, dict[int, Tensor]]] = {}
    taken = passed = 0.0

    def held() -> float:
        return taken - (next(iter(waiting.values()))[0] if kept_bytes else passed)

    def slots(shape: Shape) -> int:
        """A power of two, so that the batches of all scales fill up together."""
        count = min(_BATCH_VIEWS, pixels // (shape[0] * shape[1])) // (1 + settings.flip)
        return 1 << max(0, count.bit_length() - 1)

    @functools.lru_cache
    def batch_for(photo_shape: Shape) -> tuple[tuple[Shape, ...], int]:
        """The shapes of such a photo's views, and how many photos fill their batches."""
        shapes = tuple(pipeline.view_shape(photo_shape, scale) for scale in settings.scales)
        return shapes, max(map(slots, shapes))

    @torch.no_grad()
    def run(shapes: tuple[Shape, ...]) -> Seen:
        nonlocal passed
        members = dict(sorted(waiting.pop(shapes)[1].items(), key=lambda member: member[1].shape))
        stacks = list(_stacks(members.values(), _STACK_VALUES_PER_BATCH_PIXEL * pixels // (3 + num_classes)))
        passed += sum(map(Tensor.numel, stacks))
        with evaluating(pipeline.network, device):
            by_scale = [_look(pipeline, stacks, shape, slots(shape), device) for shape in shapes]
        logits, tags = zip(*by_scale, strict=True)
        return Seen(list(members), stacks, list(logits), mean_of(tags))

    for number, photo in enumerate(photos):
        shapes, full = batch_for(shape_of(photo))
        members = waiting.setdefault(shapes, (taken, {}))[1]
        members[number] = upload(photo, device)
        taken += photo.numel() + kept_bytes
        if len(members) == full:
            yield run(shapes)
        while waiting and held() >= _WAIT_BYTES:
            yield run(next(iter(waiting)))
    yield from map(run, list(waiting))


def _stacks(photos: Iterable[Tensor], most_pixels: int) -> Iterator[Tensor]:
    """Neighbours of one shape, stacked, so that they share the launches before and after the network."""
    for shape, group in itertools.groupby(photos, Tensor.size):
        count = max(1, most_pixels // shape[1:].numel()) if shape.numel() <= STRIP_VALUES else 1
        alike = list(group)
        for start in range(0, len(alike), count):
            some = alike[start : start + count]
            yield torch.stack(some) if len(some) > 1 else some[0][None]


def _look(
    pipeline: Pipeline, stacks: list[Tensor], shape: Shape, slots: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """`pipeline.look` at the photos' views of `shape`, `slots` at a time.

    That size follows from the shape and the card, and short batches are filled with repeats. So a photo
    meets the same kernels whatever its company, and cuDNN plans each shape once.
    """
    views = [resize_photos(stack, shape, device) for stack in stacks]
    count = sum(map(len, views))
    repeats = views[0][:1].expand(-count % slots, -1, -1, -1)
    logits, tags = zip(*map(pipeline.look, torch.cat([*views, repeats]).split(slots)), strict=True)
    return torch.cat([*logits[:-1], logits[-1][: slots - len(repeats)]]), torch.cat(tags)[:count]


@contextlib.contextmanager
def evaluating(network: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Eval mode and one precision per device, whatever a surrounding training run has set."""
    modules = list(network.modules())
    training = [module for module in modules if module.training]
    benchmark = torch.backends.cudnn.benchmark
    bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    try:
        for module in training:
            module.training = False
        torch.backends.cudnn.benchmark = False  # it would time every algorithm on every view shape
        with (
            torch.autocast(device.type, torch.bfloat16, enabled=bfloat16),
            sdpa_kernel(_ATTENTION),
            depthwise_without_cudnn(modules) if device.type == "cuda" else contextlib.nullcontext(),
        ):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        for module in training:
            module.training = True


@contextlib.contextmanager
def depthwise_without_cudnn(layers: Iterable[torch.nn.Module]) -> Iterator[None]:
    """cuDNN compiles a kernel for each depthwise layer, which takes seconds at each new view shape."""
    was_enabled = torch.backends.cudnn.enabled

    def setting(enabled: bool) -> Callable[..., None]:
        return lambda *_: setattr(torch.backends.cudnn, "enabled", enabled)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, torch.nn.Conv2d) and 1 < layer.groups == layer.in_channels:
                hooks.enter_context(layer.register_forward_pre_hook(setting(False)))
                hooks.enter_context(layer.register_forward_hook(setting(was_enabled), always_call=True))
        yield


def _batch_pixels(device: torch.device) -> int:
    """The most in one batch. The CPU gains nothing from batches, and without them repeats itself exactly."""
    if device.type != "cuda":
        return 0
    return int(torch.cuda.get_device_properties(device).total_memory) // _GPU_BYTES_PER_BATCH_PIXEL
