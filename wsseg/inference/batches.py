"""Running the network on a stream of images, in batches of views that share a shape."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from wsseg.inference.evaluating import evaluating
from wsseg.inference.images import Input
from wsseg.inference.pipeline import Pipeline
from wsseg.inference.transfers import downloaded, upload
from wsseg.inference.views import STRIP_VALUES, Shape, resize_photos, shape_of
from wsseg.ops.kernels.backend import uses_kernels
from wsseg.ops.recording import Recorder

# On a GPU, an image waits for others of its shape until so much is held.
_WAIT_BYTES = 2**30  # of images and what is kept for them
_WAIT_IMAGES = 512  # where results must keep their order
_BATCH_VIEWS = 32
_BATCHES_AHEAD = 2  # so that one slow turn of the host does not leave the GPU idle
_SORTED_IMAGES = 384  # among which alike ones are brought together, where results need not keep their order
_GPU_BYTES_PER_BATCH_PIXEL = 2**13  # larger cards are faster, and need larger batches to keep them busy
_STACK_VALUES_PER_BATCH_PIXEL = 16  # in the float copies and the maps of a stack of images

Shapes = tuple[Shape, ...]  # of an image's views, one for each scale


class Stack(NamedTuple):
    """N images of one shape, which share the launches before and after the network."""

    numbers: list[int]  # their places in the stream
    inputs: list[Input]
    images: Tensor  # uint8 (N, 3, H, W)


class Seen(NamedTuple):
    """What the network made of a stack."""

    stack: Stack
    logits: list[Tensor]  # (N, flips, C, h, w) for each scale
    evidence: NDArray[np.float32]  # (N, C, 3)
    allowed: NDArray[np.bool_]  # (N, C), as `allowed_in` gives


@dataclasses.dataclass
class Batcher:
    """Runs each batch as soon as it is full, and keeps the next ones queued while the last is taken apart.

    A batch's size follows from its views' shape and the card, and a short one is filled with repeats. So an
    image meets the same kernels whatever its company, and cuDNN plans each shape once.
    """

    pipeline: Pipeline
    device: torch.device
    ordered: bool = True  # otherwise an image of a rare shape holds up no others
    record: bool = False  # CUDA graphs pay on a long stream

    def __post_init__(self) -> None:
        self._pixels = _batch_pixels(self.device)
        self._look: Callable[[Tensor], tuple[Tensor, Tensor]] = self.pipeline.look
        network = self.pipeline.network
        # Another's backbone, or a reference op, may wait for the GPU, or choose its path by the values.
        is_safe = getattr(getattr(network, "backbone", None), "replay_safe", False)
        if self.record and is_safe and uses_kernels(next(network.parameters())):
            self._look = Recorder(self.pipeline.look)

    def see(self, inputs: Iterable[Input]) -> Iterator[Seen]:
        # The rules speak of whole images, so with tiles they wait until all windows are seen.
        by_rules = not self.pipeline.settings.tile
        ready: dict[int, Seen] = {}
        turn = 0
        batches = itertools.starmap(self._run, self._batches(inputs))
        for pinned, (stacks, logits) in downloaded(batches, _BATCHES_AHEAD):
            evidence, images = pinned.numpy().copy(), [image for stack in stacks for image in stack.inputs]
            allowed = allowed_in(self.pipeline, images, evidence, by_rules)
            sizes = [len(stack.numbers) for stack in stacks]
            on_cpu = (np.split(each, np.cumsum(sizes[:-1], dtype=int)) for each in (evidence, allowed))
            parts = zip(stacks, *on_cpu, *(scale.split(sizes) for scale in logits), strict=True)
            for stack, own_evidence, own_allowed, *own_logits in parts:
                place = stack.numbers[0] if self.ordered else turn
                ready[place] = Seen(stack, own_logits, own_evidence, own_allowed)
                while seen := ready.pop(turn, None):
                    turn += len(seen.evidence)
                    yield seen

    def _batches(self, inputs: Iterable[Input]) -> Iterator[tuple[Shapes, dict[int, Input], bool]]:
        """The inputs by their numbers, with their pixels on the device, in groups that share their views.

        The flag marks a stream of one image, as from `predict`, which a full batch would slow down.
        """
        settings = self.pipeline.settings
        view_pixels = sum((settings.size * scale) ** 2 for scale in settings.scales) * (1 + settings.flip)
        logit_bytes = 4 * self.pipeline.num_classes * view_pixels / 16  # at stride 4
        kept_bytes = max(logit_bytes, _WAIT_BYTES / _WAIT_IMAGES) if self.ordered else 0
        waiting: dict[Shapes, dict[int, Input]] = {}  # oldest first
        held: dict[Shapes, float] = {}  # the bytes that wait for each group

        @functools.lru_cache
        def batch_for(shape: Shape) -> tuple[Shapes, int]:
            shapes = tuple(self.pipeline.view_shape(shape, scale) for scale in settings.scales)
            return shapes, max(map(self._slots, shapes))

        def release(shapes: Shapes, is_alone: bool = False) -> tuple[Shapes, dict[int, Input], bool]:
            del held[shapes]
            return shapes, waiting.pop(shapes), is_alone

        numbered = enumerate(inputs) if self.ordered or not self._pixels else _alike_together(inputs)
        count = 0
        for number, image in numbered:
            count += 1
            shapes, full = batch_for(shape_of(image.pixels))
            waiting.setdefault(shapes, {})[number] = image._replace(pixels=upload(image.pixels, self.device))
            held.setdefault(shapes, 0)
            for group in held if self.ordered else [shapes]:  # in order, all that come later wait too
                held[group] += image.pixels.numel() + kept_bytes
            if len(waiting[shapes]) == full:
                yield release(shapes)
            while waiting and (max if self.ordered else sum)(held.values()) >= _WAIT_BYTES:
                yield release(next(iter(waiting)))
        yield from (release(shapes, is_alone=count == 1) for shapes in list(waiting))

    def _run(
        self, shapes: Shapes, members: dict[int, Input], is_alone: bool
    ) -> tuple[Tensor, tuple[list[Stack], tuple[Tensor, ...]]]:
        stacks = list(self._stacks(members))
        with evaluating(self.pipeline.network, self.device, self.pipeline.settings.stretch):
            by_scale = [
                self._look_at(stacks, shape, 1 if is_alone else self._slots(shape)) for shape in shapes
            ]
        logits, tags = zip(*by_scale, strict=True)
        return self.pipeline.evidence(logits, tags), (stacks, logits)

    def _stacks(self, members: dict[int, Input]) -> Iterator[Stack]:
        def kind(number: int) -> tuple[Shape, Shape]:
            return _kind(members[number])

        most_pixels = _STACK_VALUES_PER_BATCH_PIXEL * self._pixels // (3 + self.pipeline.num_classes)
        groups: list[list[int]] = []
        for number in members if self.ordered else sorted(members, key=kind):
            (height, width), last = kind(number)[0], groups[-1] if groups else []
            is_alike = (
                last and kind(last[-1]) == kind(number) and (last[-1] == number - 1 or not self.ordered)
            )
            if (
                is_alike
                and (len(last) + 1) * height * width <= most_pixels
                and 3 * height * width <= STRIP_VALUES
            ):
                last.append(number)
            else:
                groups.append([number])
        for numbers in groups:
            pixels = [members[number].pixels for number in numbers]
            images = torch.stack(pixels) if len(pixels) > 1 else pixels[0][None]
            inputs = [members[n]._replace(pixels=image) for n, image in zip(numbers, images, strict=True)]
            yield Stack(numbers, inputs, images)

    def _look_at(self, stacks: list[Stack], shape: Shape, slots: int) -> tuple[Tensor, Tensor]:
        views = [resize_photos(stack.images, shape, self.device) for stack in stacks]
        count = sum(map(len, views))
        batches = torch.cat([*views, views[0][:1].expand(-count % slots, -1, -1, -1)]).split(slots)
        outputs = [
            [each[: count - number * slots].clone() for each in self._look(batch)]  # a graph reuses its own
            for number, batch in enumerate(batches)
        ]
        logits, tags = map(torch.cat, zip(*outputs, strict=True)) if len(outputs) > 1 else outputs[0]
        return logits, tags

    def _slots(self, shape: Shape) -> int:
        """How many images fill a batch. A power of two, so that those of all scales fill up together."""
        count = min(_BATCH_VIEWS, self._pixels // (shape[0] * shape[1])) // (1 + self.pipeline.settings.flip)
        return 1 << max(0, count.bit_length() - 1)


def allowed_in(
    pipeline: Pipeline, inputs: Sequence[Input], evidence: NDArray[np.float32], by_rules: bool = True
) -> NDArray[np.bool_]:
    """`Pipeline.allowed` (N, C), except that true tags decide where they are given."""
    allowed = pipeline.allowed(torch.from_numpy(evidence), by_rules).numpy()
    for row, image in zip(allowed, inputs, strict=True):
        if image.true_tags is not None:
            row[:] = False
            row[list(image.true_tags)] = True
    return allowed


def _kind(image: Input) -> tuple[Shape, Shape]:
    return shape_of(image.pixels), image.size  # they differ in a reduced JPEG


def _alike_together(inputs: Iterable[Input]) -> Iterator[tuple[int, Input]]:
    """As `enumerate`, in an order that makes large stacks. Each stack costs the host as much as one image."""
    runs: dict[tuple[Shape, Shape], list[tuple[int, Input]]] = {}  # oldest first
    held = 0.0  # as a share of what may wait

    def share_of(image: Input) -> float:
        return max(1 / _SORTED_IMAGES, 4 * image.pixels.numel() / _WAIT_BYTES)

    def release(kind: tuple[Shape, Shape]) -> list[tuple[int, Input]]:
        nonlocal held
        held -= sum(share_of(image) for _, image in runs[kind])
        return runs.pop(kind)

    for number, image in enumerate(inputs):
        runs.setdefault(kind := _kind(image), []).append((number, image))
        held += share_of(image)
        if len(runs[kind]) == _BATCH_VIEWS:
            yield from release(kind)
        while held > 1:
            yield from release(next(iter(runs)))
    yield from itertools.chain.from_iterable(runs.values())


def _batch_pixels(device: torch.device) -> int:
    """The most in one batch. The CPU gains nothing from batches, and without them repeats itself exactly."""
    if device.type != "cuda":
        return 0
    return int(torch.cuda.get_device_properties(device).total_memory) // _GPU_BYTES_PER_BATCH_PIXEL
